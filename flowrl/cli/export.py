"""`flowrl export`."""

from __future__ import annotations

from collections.abc import Sequence

from flowrl.cli.arguments import path_argument
from flowrl.cli.saved_policy import find_policy, make_parser
from flowrl.errors import ConfigError, printable
from flowrl.runs.files import write_atomically
from flowrl.runs.paths import promises_other_format


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("export", "Writes a run's policy to one file, for flowrl.load_policy.")
    parser.add_argument("out", metavar="OUT", type=path_argument, help="A new file, such as policy.flowrl.")
    given = parser.parse_args(arguments)
    if promises_other_format(given.out, ".flowrl", ".zip"):
        raise ConfigError(
            f"{given.out}: flowrl cannot write the format that {given.out.suffix} stands for, only its own, which "
            f"flowrl.load_policy reads; name the file {given.out.with_suffix('.flowrl')}"
        )
    if given.out.exists():
        raise ConfigError(f"{given.out} exists; name a new file")
    file, _ = find_policy(given)
    try:
        given.out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(given.out, file.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot write {given.out}: {error.strerror}") from None
    print(printable(f"Wrote {given.out}, from {file.parents[1]}"))
