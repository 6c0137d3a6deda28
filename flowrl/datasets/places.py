"""Where a dataset lies: under Minari's root if it is named by an id, and otherwise at its path."""

from __future__ import annotations

import importlib
import os
import pathlib
import re
from typing import TypeAlias

from flowrl.errors import ConfigError, quoted, suggest

DatasetName: TypeAlias = str | os.PathLike[str]

DATA, METADATA = "data", "metadata.json"
_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


def require_minari() -> None:
    """Raises `ConfigError` unless Minari is installed with its HDF5 storage."""
    try:
        for module in ("minari", "h5py"):
            importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            "a dataset needs flowrl's extra 'offline'; install it from your clone: "
            "pip install '/path/to/flowrl[offline]'"
        ) from error


def as_id(name: DatasetName) -> str | None:
    """The name, if it is a Minari id such as `cartpole/expert-v0`. A path that looks like one begins with `./`."""
    return name if isinstance(name, str) and _ID.fullmatch(name) else None


def folder_for(name: DatasetName) -> pathlib.Path:
    """The folder that a dataset of this name is written to."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name) or "\0" in os.fspath(name):
        raise ConfigError(f"a dataset is named by a Minari id or a folder's path, not by {quoted(name)}")
    if "://" in os.fspath(name):
        raise ConfigError(f"{name} is a URL, and flowrl downloads no datasets; give a local id or path")
    return _root() / name if as_id(name) else pathlib.Path(os.path.expanduser(name))


def new_folder(name: DatasetName) -> pathlib.Path:
    """Where to write a dataset of this name. Raises `ConfigError` if that would replace or hide another."""
    path = folder_for(name).absolute()
    if os.path.lexists(path):
        raise ConfigError(f"{path} already exists, and a dataset is never overwritten; choose another name")
    if (given := as_id(name)) and DATA in given.split("/"):
        raise ConfigError(
            f"{name} counts as a Minari id, and with a namespace called {DATA!r} Minari could no longer list its "
            f"datasets; choose another namespace, or write ./{name} for a folder"
        )
    for outer in path.parents[: given.count("/") if given else 0]:
        if os.path.isfile(outer / DATA / METADATA):
            raise ConfigError(f"{name} would lie inside the dataset {outer}, where Minari would not list it")
    return path


def find_data(name: DatasetName) -> pathlib.Path:
    """The folder that holds a dataset's metadata. An id that Minari's root lacks is also tried as a path."""
    folder = folder_for(name)
    for candidate in (folder / DATA, folder, pathlib.Path(name, DATA)):
        if os.path.isfile(candidate / METADATA):
            return candidate.absolute()
    if os.path.exists(folder):
        raise ConfigError(
            f"{folder} is not a Minari dataset: it has no {DATA}/{METADATA}; "
            "flowrl.write_dataset makes a dataset of NumPy arrays"
        )
    if not as_id(name):
        raise ConfigError(
            f"there is no dataset at {folder.absolute()}; give a dataset's folder, or an id such as name-v0"
        )
    local = [path.parents[1].relative_to(_root()).as_posix() for path in _root().glob(f"**/{DATA}/{METADATA}")]
    raise ConfigError(
        f"there is no dataset {name} in {_root()}; {suggest(str(name), local).removesuffix('?')}. flowrl downloads "
        f"nothing: `minari download {name}` fetches a public dataset, and MINARI_DATASETS_PATH names another folder"
    )


def _root() -> pathlib.Path:
    """Minari's own function for this also makes the folder, which reading must not do."""
    return pathlib.Path(os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets")))
