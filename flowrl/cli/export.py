"""`flowrl export`."""

from __future__ import annotations

import pathlib
from collections.abc import Sequence

from flowrl.cli.arguments import path_argument, write_output
from flowrl.cli.saved_policy import PolicyArguments, make_parser
from flowrl.errors import ConfigError, printable
from flowrl.runs.export.exported import policy_entry
from flowrl.runs.paths import promises_other_format
from flowrl.runs.saving.checkpoints import find_checkpoint


class _Arguments(PolicyArguments):
    out: pathlib.Path


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("export", "Writes a run's policy to one file, for flowrl.load_policy.")
    parser.add_argument("out", metavar="OUT", type=path_argument, help="A new file, such as policy.flowrl.")
    given = parser.parse_args(arguments, _Arguments())
    if promises_other_format(given.out, ".flowrl", ".zip"):
        raise ConfigError(
            f"{given.out}: flowrl cannot write the format that {given.out.suffix} stands for, only its own, which "
            f"flowrl.load_policy reads; name the file {given.out.with_suffix('.flowrl')}"
        )
    if given.out.exists():
        raise ConfigError(f"{given.out} exists; name a new file")
    checkpoint = find_checkpoint(given.run_dir, best=given.best)
    file = checkpoint.path / policy_entry(checkpoint, given.policy)["file"]
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    write_output(given.out, content)
    print(printable(f"Wrote {given.out}, from {file.parents[1]}"))
