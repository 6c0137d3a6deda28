"""Carries the user's own modules to nodes that cannot see the driver's folders.

A module is local if it is found through an entry of `sys.path` outside Python's own installation: the
script's folder, the current directory, `PYTHONPATH` or an editable install. A library that an installer put
in such a folder is not local. What travels is each local module or package that the driver has imported, and each
that those name in an `import`, even inside a function.
"""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.metadata
import logging
import os
import pathlib
import pickle
import re
import shutil
import site
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator
from typing import TypeAlias

logger = logging.getLogger("flowrl")

MAX_DATA_FILE_BYTES = 10_000_000
MAX_DATA_BYTES = 100_000_000
"""Limits for the files inside packages that are not source code, such as a simulator's assets."""

_ON_EVERY_NODE = {"flowrl", "flowrl_plans", "ray", "__main__"}  # The script's own objects travel by value.
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_MARKS_OF_OTHER_FOLDERS = ("pyvenv.cfg", "conda-meta", "metrics.jsonl")

Sources: TypeAlias = dict[str, dict[str, bytes]]
"""For each folder on `sys.path`, in order, the files by their paths below it."""


def collect() -> Sources:
    """Reads the local modules that this process uses, or may."""
    roots = _local_roots()
    libraries = {root: _libraries_in(root) for root in roots}
    sources: Sources = {str(root): {} for root in roots}
    wanted = {name.partition(".")[0] for name in list(sys.modules)}
    if (script := getattr(sys.modules.get("__main__"), "__file__", None)) and os.path.isfile(script):
        wanted |= _imports(pathlib.Path(script).read_bytes())
    seen, data_bytes, too_large = set(_ON_EVERY_NODE), 0, []
    while wanted := wanted - seen:
        seen.add(name := wanted.pop())
        for root, path in _files_of(name, [root for root in roots if name not in libraries[root]]):
            if path.suffix != ".py":
                size = path.stat().st_size
                if size > MAX_DATA_FILE_BYTES or data_bytes + size > MAX_DATA_BYTES:
                    too_large.append(path)
                    continue
                data_bytes += size
            sources[str(root)][path.relative_to(root).as_posix()] = content = path.read_bytes()
            if path.suffix == ".py":
                wanted |= _imports(content)
    if too_large:
        logger.warning("%d large files are not sent to other nodes, such as %s", len(too_large), too_large[0])
    return {root: files for root, files in sources.items() if files}


def install(sources: Sources) -> None:
    """Makes them importable here: from their own folder if this node sees the same files, or else from a copy."""
    folders = [root if _holds(root, files) else _copy_of(files) for root, files in sources.items()]
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    importlib.invalidate_caches()


def _local_roots() -> list[pathlib.Path]:
    paths = sysconfig.get_paths()
    installed = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    installed += [*site.getsitepackages(), site.getusersitepackages()]
    own = [pathlib.Path(path).resolve() for path in installed]
    roots = dict.fromkeys(pathlib.Path(entry).resolve() for entry in sys.path if isinstance(entry, str))
    others = [root for root in roots if root.is_dir() and not any(root.is_relative_to(path) for path in own)]
    return [root for root in others if root.name not in _LIBRARY_FOLDERS and root.suffix != ".egg"]


def _libraries_in(root: pathlib.Path) -> set[str]:
    """The top-level names that an installer has put in a folder, as `pip install --target` does."""
    # An egg-info without this list lies beside a project's own sources.
    eggs = [listing.parent for listing in root.glob("*.egg-info/installed-files.txt")]
    names = set()
    for record in (*root.glob("*.dist-info"), *eggs):
        library = importlib.metadata.Distribution.at(record)
        lines = f"{library.read_text('RECORD') or ''}\n{library.read_text('top_level.txt') or ''}".split()
        names |= {re.split(r"[-/.,]", entry)[0] for entry in lines or [record.name]}
    return names


def _files_of(name: str, roots: list[pathlib.Path]) -> Iterator[tuple[pathlib.Path, pathlib.Path]]:
    """The files that `import name` would use, each with its root."""
    if not name.isidentifier():
        return
    module = sys.modules.get(name)
    places = [getattr(module, "__dict__", {}).get("__file__"), *getattr(module, "__dict__", {}).get("__path__", ())]
    folders = {pathlib.Path(place).parent.resolve() for place in places if isinstance(place, str)}
    for root in roots:
        if module is not None and root not in folders:
            continue  # It came from elsewhere, and a folder here only has the same name.
        if (root / name).is_dir():
            yield from ((root, path) for path in _walk(root / name, in_package=False))
        for path in sorted(root.glob(f"{name}.*")):
            if path.is_file() and (path.name == f"{name}.py" or path.suffix in (".so", ".pyd")):
                yield root, path


def _walk(folder: pathlib.Path, *, in_package: bool) -> Iterator[pathlib.Path]:
    """All files of a regular package. Of a folder without `__init__.py`, which may hold anything, only code."""
    if not os.access(folder, os.R_OK) or any((folder / mark).exists() for mark in _MARKS_OF_OTHER_FOLDERS):
        return
    in_package = in_package or (folder / "__init__.py").exists()
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir():
            if not (path.is_symlink() and folder.resolve().is_relative_to(path.resolve())):
                yield from _walk(path, in_package=in_package)
        elif path.is_file() and (in_package or path.suffix in (".py", ".so")) and os.access(path, os.R_OK):
            yield path


def _imports(source: bytes) -> set[str]:
    """The top-level names that some source imports, anywhere in it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return set()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _holds(root: str, files: dict[str, bytes]) -> bool:
    try:
        return all(pathlib.Path(root, name).read_bytes() == content for name, content in files.items())
    except OSError:
        return False


def _copy_of(files: dict[str, bytes]) -> str:
    """A folder with these files, which a node's actors share. It lies in a folder that only this user can enter."""
    cache = pathlib.Path(tempfile.gettempdir(), f"flowrl-modules-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    if (status := cache.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        cache = pathlib.Path(tempfile.mkdtemp(prefix="flowrl-modules-"))
    folder = cache / hashlib.sha256(pickle.dumps(sorted(files.items()))).hexdigest()[:24]
    if _holds(str(folder), files):
        return str(folder)
    draft = pathlib.Path(tempfile.mkdtemp(dir=cache))
    for name, content in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(content)
    try:
        draft.rename(folder)
    except OSError:  # Another actor was quicker, or a cleaner has removed part of an earlier copy.
        if not _holds(str(folder), files):
            return str(draft)
        shutil.rmtree(draft)
    return str(folder)
