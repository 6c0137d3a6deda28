import os
import stat
import subprocess
import sys
import warnings

import jax
import pytest

from flowrl.policies import compile_cache
from flowrl.policies.compile_cache import cache_folder

COMPILE_TWICE = """
import jax, jax.numpy as jnp
from flowrl.policies import compile_cache
compile_cache.MIN_COMPILE_S = 0
jnp.ones(2) + 1  # The user's own code may have compiled something first.
compile_cache.use_compile_cache()
events = []
jax.monitoring.register_event_listener(events.append)
for _ in range(2):
    jax.clear_caches()
    print(jax.jit(lambda x: x * 7)(6.0), sum(event.endswith("cache_hits") for event in events))
"""


def test_code_that_was_compiled_once_is_loaded_the_next_time(tmp_path):
    env = {**os.environ, "FLOWRL_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", COMPILE_TWICE], env=env, text=True)
    assert printed.split() == ["42.0", "0", "42.0", "1"]
    assert list(tmp_path.glob("compiled-*/*"))


def test_the_default_folder_is_private_to_the_user(tmp_path, monkeypatch):
    monkeypatch.delenv("FLOWRL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = cache_folder()
    assert (folder.parent, stat.S_IMODE(folder.stat().st_mode)) == (tmp_path / "flowrl", 0o700)


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLOWRL_CACHE_DIR", str(tmp_path))
    tmp_path.chmod(0o777)
    assert cache_folder() is None
    assert "others can write" in caplog.text


def test_it_can_be_off_and_a_folder_that_cannot_be_made_stops_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLOWRL_CACHE_DIR", "off")
    assert (cache_folder(), caplog.text) == (None, "")
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLOWRL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cache_folder() is None
    assert "not cached" in caplog.text


@pytest.fixture
def turn_on(tmp_path, monkeypatch):
    """Turns the cache on as in a new process with this limit, and returns JAX's settings, leaving the real ones."""

    def turn_on(limit):
        values = {**jax.config.values, "jax_compilation_cache_dir": None, "jax_compilation_cache_max_size": limit}
        config = type("Config", (), {"values": values, "update": staticmethod(values.__setitem__)})
        monkeypatch.setattr(compile_cache, "jax", type("Jax", (), {"config": config}))
        with warnings.catch_warnings():
            compile_cache.use_compile_cache.__wrapped__()
        return values

    monkeypatch.setenv("FLOWRL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 25)
    return turn_on


def test_without_a_lock_the_entries_used_longest_ago_are_deleted_down_to_the_limit(turn_on):
    folder = cache_folder()
    for name, size, read_at, written_at in [
        ("old", 10, 2, 2),
        ("read", 10, 9, 1),
        ("new", 10, 3, 3),
        ("empty", 0, 9, 9),
    ]:
        (folder / name).write_bytes(bytes(size))
        os.utime(folder / name, (read_at, written_at))
    assert turn_on(-1)["jax_compilation_cache_max_size"] == -1  # With any other, JAX locks.
    assert {path.name for path in folder.iterdir()} == {"read", "new"}


@pytest.mark.parametrize("limit", [10**10, 1000, 0, -1])
def test_the_users_limit_stands_in_a_folder_of_its_own(limit, turn_on, monkeypatch):
    unlocked = cache_folder()
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", str(limit))
    (entry := cache_folder() / "entry").write_bytes(bytes(100))
    values = turn_on(limit)
    assert (values["jax_compilation_cache_max_size"], entry.exists()) == (limit, True)
    assert values["jax_compilation_cache_dir"] == str(entry.parent) != str(unlocked)
