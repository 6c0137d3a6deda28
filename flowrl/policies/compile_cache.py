"""Keeps compiled code on disk, so that a plan which has run before starts sooner."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import logging
import os
import pathlib
import platform
import stat
import warnings

import jax

from flowrl.policies import jax_compat

logger = logging.getLogger("flowrl")

VARIABLE = "FLOWRL_CACHE_DIR"
MAX_BYTES = 256 * 2**20
MIN_COMPILE_S = 0.1
_LIMIT_OPTION = "jax_compilation_cache_max_size"
_MIN_COMPILE_OPTION = "jax_persistent_cache_min_compile_time_secs"


@functools.cache
def use_compile_cache() -> None:
    """Turns JAX's persistent cache on, unless the user has already chosen a folder for it."""
    if jax.config.values["jax_compilation_cache_dir"] is not None or (folder := cache_folder()) is None:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if not _user_set_limit():
        # Given a limit, JAX takes one lock for every read and write, for which many workers would queue.
        trim(folder)
        atexit.register(trim, folder)
        # Without the lock a reader can meet a half-written entry. JAX then compiles the function itself.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry", UserWarning)
    if jax.config.values[_MIN_COMPILE_OPTION] == 1:  # JAX's default.
        jax.config.update(_MIN_COMPILE_OPTION, MIN_COMPILE_S)
    jax_compat.reset_compile_cache()  # It may have concluded that there is none.


def trim(folder: pathlib.Path) -> None:
    """Deletes the entries that were used longest ago, down to `MAX_BYTES`. Other processes may do so meanwhile."""
    entries = []
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):
                found = path.stat()
                entries.append((max(found.st_atime, found.st_mtime), found.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES or not size:  # A full disk leaves empty entries, which JAX would never replace.
            with contextlib.suppress(OSError):
                path.unlink()


def _user_set_limit() -> bool:
    """The value -1, for no limit, is also JAX's default, so only the variable shows that it was chosen."""
    return jax.config.values[_LIMIT_OPTION] != -1 or _LIMIT_OPTION.upper() in os.environ


def cache_folder() -> pathlib.Path | None:
    """This user's folder for this kind of processor, or None if the cache is off or cannot be trusted."""
    if (chosen := os.environ.get(VARIABLE)) == "off" or not hasattr(os, "getuid"):
        return None
    try:
        root = pathlib.Path(chosen or pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flowrl"))
        root = root.expanduser().absolute()
        # JAX's own eviction fails on entries that were written without a limit, so the two kinds stay apart.
        folder = root / f"compiled-{_processor()}{'' if _user_set_limit() else '-unlocked'}"
        for path in (root, folder):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # What is in it gets run, so nobody else may be able to put anything there.
            if (found := path.stat()).st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                logger.warning("compiled code is not cached, because others can write to %s; set %s", path, VARIABLE)
                return None
    except (OSError, RuntimeError) as error:  # A read-only or missing home is common in containers.
        logger.log(logging.WARNING if chosen else logging.DEBUG, "compiled code is not cached: %s", error)
        return None
    return folder if os.access(folder, os.W_OK) else None


def _processor() -> str:
    """What compiled code depends on, and JAX's own keys leave out.

    Machines may share a home folder, and code for one processor can crash another. Code for one thread stays on one.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    described = [f"{platform.machine()} {os.environ.get('PJRT_NPROC', cores)}", platform.node()]
    if (listing := pathlib.Path("/proc/cpuinfo")).exists():
        first = listing.read_text().partition("\n\n")[0].splitlines()
        described[1:] = [line for line in first if line.startswith(("flags", "Features"))] or described[1:]
    return hashlib.sha256("".join(described).encode()).hexdigest()[:12]
