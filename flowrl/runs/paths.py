"""Checks the paths that users give: that they are local, and that a suffix does not promise another format."""

from __future__ import annotations

import logging
import os
import pathlib
import re

from flowrl.errors import ConfigError, quoted

logger = logging.getLogger("flowrl")

# pathlib turns `s3://bucket` into `s3:/bucket`, so the well-known schemes are also refused with one slash.
_URL = re.compile(
    r"\s*(([a-z][\w+.-]*::?)+//|(s3[an]?|gc?s|az|abfss?|wasbs?|hdfs|oss|r2|hf|https?|s?ftp|ssh|file):/)", re.IGNORECASE
)
_MODEL_SUFFIXES = (
    ".onnx .ort .pt .pt2 .pth .ckpt .torchscript .safetensors .npy .npz .h5 .hdf5 .keras .pb .tflite .gguf .mlmodel "
    ".mlpackage .engine .trt .msgpack .pkl .pickle .joblib"
)
_OTHER_SUFFIXES = (
    ".flowrl .json .jsonl .yaml .yml .toml .xml .csv .parquet .html .png .jpg .svg .pdf .gif .mp4 .webm .zip .tar .gz "
    ".tgz .bz2 .xz .zst .7z .pftrace .perfetto-trace .prof"
)
FORMAT_SUFFIXES = frozenset(f"{_MODEL_SUFFIXES} {_OTHER_SUFFIXES}".split())
"""Suffixes from which other programs conclude what a file holds."""


def local_path(name: str, value: str | os.PathLike[str]) -> pathlib.Path:
    """The path that the argument `name` gives, with `~` expanded.

    Raises `ConfigError` for a URL, and for a path that the system cannot look up. It need not exist.
    """
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name} must be a path, not {quoted(value)}")
    text = os.fspath(value)
    if _URL.match(text):
        raise ConfigError(
            f"{name}: {text} is a URL, and flowrl reads and writes only local files; "
            "give a local or mounted path, and copy to or from the URL yourself"
        )
    path = pathlib.Path(os.path.expanduser(text))
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise ConfigError(f"{name}: cannot use {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"{name}: {quoted(text)} holds a character that no path can have") from None
    # pathlib drops the dot of `./s3:/a`, which would then look like a URL to the next check.
    return path.absolute() if _URL.match(str(path)) else path


def promises_other_format(path: pathlib.Path, *own: str) -> bool:
    """Whether the path's suffix stands for a format, and is none of the `own` suffixes."""
    return path.suffix.lower() in FORMAT_SUFFIXES.difference(own)


def trace_path(value: str | os.PathLike[str]) -> pathlib.Path:
    """Perfetto goes by a file's content, so a trace under a wrong suffix still opens, and gets only a warning."""
    path = local_path("trace", value)
    if promises_other_format(path, ".json"):
        logger.warning("the trace %s will hold plain JSON, not what %s stands for; end it in .json", path, path.suffix)
    return path
