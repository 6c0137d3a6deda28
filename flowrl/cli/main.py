"""The entry point: picks the command, and turns errors into messages and exit statuses."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import select
import sys
import traceback
from collections.abc import Sequence

from flowrl.errors import ConfigError, FlowrlError, printable, suggest

COMMANDS = {
    "train": "Train a plan: flowrl train ppo --env CartPole-v1 --stop-return 450",
    "eval": "Play episodes with a run's policy: flowrl eval RUN_DIR",
    "record": "Write episodes of a run's policy as a Minari dataset: flowrl record RUN_DIR cartpole/expert-v0",
    "plot": "Draw runs' learning curves, with seeds grouped: flowrl plot RUN_DIR...",
    "export": "Write a run's policy to one file, as ONNX or for flowrl.load_policy: flowrl export RUN_DIR OUT",
    "check-env": "Say what is wrong with an env, and how to mend it: flowrl check-env my_envs:Maze",
    "graph": "Draw a plan without starting it: flowrl graph apex",
    "league": "Show the ratings and win table of a run's league: flowrl league RUN_DIR",
    "plans": "List the plans and presets that are installed: flowrl plans",
}

EXIT_STATUSES = {
    0: "done",
    1: "failed",
    2: "usage or config error",
    129: "SIGHUP",
    130: "SIGINT",
    141: "SIGPIPE",
    143: "SIGTERM",
}

USAGE = """\
usage: flowrl COMMAND ...

Distributed reinforcement learning as short dataflow plans.

{commands}

`flowrl COMMAND --help` explains a command, and `flowrl train PLAN --help` lists a plan's settings.
`flowrl --version` prints the version. Set FLOWRL_TRACEBACK=1 to see an error's whole traceback.
Exit status: {statuses}.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns one of `EXIT_STATUSES`. On SIGTERM or SIGHUP it raises `SystemExit`."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell must not end a run.
    logger, handler = logging.getLogger("flowrl"), _Warnings()
    logger.addHandler(handler)
    try:
        if name in ("", "-h", "--help", "help"):
            print(_usage(), end="", file=sys.stdout if name else sys.stderr)
            return 0 if name else 2
        if name == "--version":
            from importlib.metadata import version  # Loading it would double the time that the help takes.

            print(f"flowrl {version('flowrl')}")
            return 0
        if name not in COMMANDS:
            raise ConfigError(f"unknown command {name!r}; {suggest(name, COMMANDS)}")
        _run(name, rest, owns_process=arguments is None)
    except BrokenPipeError:
        if not _reader_has_left():
            raise
        return 141  # The command was cut short, so nobody knows whether it would have succeeded.
    except FlowrlError as error:
        if os.environ.get("FLOWRL_TRACEBACK"):
            raise
        usage_error = isinstance(error, ConfigError)
        _tell(f"error: {' '.join(str(error).split()) if usage_error else error}{_users_frames(error)}")
        return 2 if usage_error else 1
    except KeyboardInterrupt:
        _tell("interrupted")
        return 130
    finally:
        logger.removeHandler(handler)
        if arguments is None and _reader_has_left():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python's flush at exit would fail too.
    return 0


def _usage() -> str:
    commands = "\n".join(f"  {command:11}{summary}" for command, summary in COMMANDS.items())
    statuses = ", ".join(f"{status} {meaning}" for status, meaning in EXIT_STATUSES.items())
    return USAGE.format(commands=commands, statuses=statuses)


def _run(name: str, arguments: Sequence[str], *, owns_process: bool) -> None:
    # Imported only now, so that the help is quick. Plans load JAX.
    from flowrl.runs.stopping.watchdog import stopping

    def command() -> None:
        importlib.import_module(f"flowrl.cli.{name.replace('-', '_')}").run(arguments)

    with stopping(owns_process=owns_process) as stop:
        stop.attempt(command, limit_s=0.0)  # A run lifts this limit while it has something to save.


def _reader_has_left() -> bool:
    """Whether the output is a pipe that nobody reads any more, as after `| head`."""
    output = select.poll()
    output.register(1, select.POLLERR)
    return bool(output.poll(0))


def _users_frames(error: FlowrlError) -> str:
    """The lines of the user's code behind an error, unless its message points to them."""
    from flowrl.dataflow.failure import is_users, user_frames

    cause = error.__cause__
    while isinstance(cause, FlowrlError):
        cause = cause.__cause__
    frames = [] if cause is None else [frame for frame in user_frames(cause) if is_users(frame.filename)]
    if not frames or frames[-1].filename in str(error):
        return ""
    return "\n" + "".join(traceback.format_list(frames)).rstrip()


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(f"{record.levelname.lower()}: {record.getMessage()}")


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # A log on a full disk must not end the run.
        # Looked up each time, because the live display swaps stderr in order to print above itself.
        print(f"flowrl: {printable(message)}", file=sys.stderr)
