import os
import stat
import subprocess
import sys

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
