"""`flowrl export`."""

from __future__ import annotations

import pathlib
from collections.abc import Sequence

from flowrl.cli.arguments import path_argument, write_output
from flowrl.cli.evaluation.saved_policy import PolicyArguments, make_parser
from flowrl.errors import ConfigError, printable
from flowrl.runs.export.exported import policy_entry
from flowrl.runs.export.policy_file import PolicyFile
from flowrl.runs.extras import import_extra
from flowrl.runs.paths import promises_other_format
from flowrl.runs.saving.checkpoints import find_checkpoint

ONNX = ".onnx"


class _Arguments(PolicyArguments):
    out: pathlib.Path


def run(arguments: Sequence[str]) -> None:
    parser = make_parser(
        "export",
        "Writes a run's policy to one file, either as an ONNX model or in flowrl's own format, which "
        "flowrl.load_policy reads. To convert a file of flowrl's format to ONNX, give that file as RUN_DIR.",
    )
    parser.add_argument(
        "out",
        metavar="OUT",
        type=path_argument,
        help="A new file. The suffix .onnx chooses ONNX, which needs the onnx extra, and .flowrl or .zip chooses "
        "flowrl's format. The suffix of another format, such as .pt, .npz or .safetensors, is refused.",
    )
    given = parser.parse_args(arguments, _Arguments())
    if promises_other_format(given.out, ".flowrl", ".zip", ONNX):
        raise ConfigError(
            f"{given.out}: flowrl cannot write the format that {given.out.suffix} stands for, only ONNX and its own, "
            f"which flowrl.load_policy reads; name the file {given.out.with_suffix(ONNX)} or "
            f"{given.out.with_suffix('.flowrl')}"
        )
    if given.out.exists():
        raise ConfigError(f"{given.out} exists; name a new file")
    if given.out.suffix.lower() == ONNX:
        _write_onnx(given)
        return
    file = _in_checkpoint(given)
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    write_output(given.out, content)
    print(printable(f"Wrote {given.out}, from {file.parents[1]}"))


def _in_checkpoint(given: _Arguments) -> pathlib.Path:
    checkpoint = find_checkpoint(given.run_dir, best=given.best)
    name: str = policy_entry(checkpoint, given.policy)["file"]
    return checkpoint.path / name


def _write_onnx(given: _Arguments) -> None:
    for module in ("onnx", "onnxruntime"):
        import_extra(module, extra="onnx", purpose="export to ONNX")
    from flowrl.runs.export.onnx.checked import to_onnx

    file = source = given.run_dir
    if not file.is_file():
        file = _in_checkpoint(given)
        source = file.parents[1]
    elif given.best or given.policy is not None:
        raise ConfigError(f"--best and --policy choose within a run's folder, but {file} is one file")
    model = to_onnx(PolicyFile.read(file))
    write_output(given.out, model.content)
    agreement = f", to within {model.error:.1g} of their range" if model.error else ""
    lines = [
        f"Wrote {given.out}, from {source}",
        *(f"  input  {one}" for one in model.inputs),
        *(f"  output {one}" for one in model.outputs),
        f"On random observations, onnxruntime gave the policy's greedy actions{agreement}.",
    ]
    print(printable("\n".join(lines)))
