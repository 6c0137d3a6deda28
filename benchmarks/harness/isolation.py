"""Runs a command in a network namespace of its own, where only loopback exists.

    python isolation.py COMMAND [ARGUMENT...]

A stock Ray listens on every interface and queries cloud metadata addresses. Here it can reach neither. This needs
Linux, and either root or unprivileged user namespaces. Without them it exits, and the command is not run.
"""

from __future__ import annotations

import ctypes
import fcntl
import functools
import os
import socket
import struct
import sys

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 0x1
_REQUEST = struct.Struct("16sH22x")


def isolated(command: list[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, *command]


@functools.cache
def why_unavailable() -> str | None:
    """None if commands can be isolated on this machine."""
    import subprocess

    trial = subprocess.run(isolated([sys.executable, "-S", "-c", ""]), capture_output=True, text=True)
    return None if trial.returncode == 0 else trial.stderr.strip() or f"exit status {trial.returncode}"


def _enter() -> None:
    if sys.platform != "linux":
        raise OSError("network namespaces need Linux")
    unshare, user, group = ctypes.CDLL(None, use_errno=True).unshare, os.getuid(), os.getgid()
    if unshare(_NEW_NETWORK):
        if unshare(_NEW_USER | _NEW_NETWORK):
            raise OSError(f"{os.strerror(ctypes.get_errno())}; it takes root, or unprivileged user namespaces")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    with socket.socket() as handle:

        def flags(name: str) -> int:
            return int(_REQUEST.unpack(fcntl.ioctl(handle, _GET_FLAGS, _REQUEST.pack(name.encode(), 0)))[1])

        fcntl.ioctl(handle, _SET_FLAGS, _REQUEST.pack(b"lo", flags("lo") | _UP))
        if (up := [name for _, name in socket.if_nameindex() if flags(name) & _UP]) != ["lo"]:
            raise OSError(f"these interfaces are up: {', '.join(up)}")


if __name__ == "__main__":
    try:
        _enter()
    except OSError as error:
        sys.exit(f"cannot make a loopback-only network namespace: {error}")
    os.execv(sys.argv[1], sys.argv[1:])
