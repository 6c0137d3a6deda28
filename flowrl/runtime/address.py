"""Checks a cluster's address. Given a wrong one, Ray itself retries for minutes."""

from __future__ import annotations

import ipaddress
import os
import socket

from flowrl.errors import ConfigError

TIMEOUT_S = 5.0
_HTTP2_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS_FRAME = 4
_HINT = "give the address that `ray start --head` printed, such as head-node:6379, or auto"


def job_address() -> str | None:
    """The cluster of the Ray job that this process is the entrypoint of, if it is one."""
    return (os.environ.get("RAY_ADDRESS") or "auto") if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `host:port`."""
    if "://" in address:
        raise ConfigError(f"cannot attach to {address}: the driver must run on one of the cluster's nodes; {_HINT}")
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(f"{address!r} is not a cluster's address; {_HINT}")
    return host.strip("[]"), int(port)


def check_answers(address: str) -> None:
    """Raises `ConfigError` unless something there speaks gRPC, as a cluster's head does."""
    try:
        with socket.create_connection(split_address(address), TIMEOUT_S) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_HELLO)
            with connection.makefile("rb") as reply:
                header = reply.read(4)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"no Ray cluster answers at {address} ({reason}); {_HINT}") from None
    if header[3:] != bytes([_SETTINGS_FRAME]):
        raise ConfigError(f"what answers at {address} is not a Ray cluster's head (its dashboard, perhaps); {_HINT}")


def is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def same_address(one: str, other: str) -> bool:
    """Whether two addresses name one port of one host."""
    (host, port), (other_host, other_port) = split_address(one), split_address(other)
    try:
        return port == other_port and bool(_ips(host) & _ips(other_host))
    except OSError:
        return False


def _ips(host: str) -> set[object]:
    return {entry[4][0] for entry in socket.getaddrinfo(host, None)}
