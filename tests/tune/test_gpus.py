"""A trial keeps to the GPUs that it has reserved."""

import os
import subprocess
import sys
import types

import pytest
import ray

from flowrl.tune import _trial

SWEEP = """
import os, sys
import jax, ray, flowrl, flowrl.tune
from ray import tune
from tests.tune.toys import ToyConfig, plan

def looking(config):
    def look(item):
        import jax
        print("SEES", repr(os.environ.get("CUDA_VISIBLE_DEVICES")), jax.config.jax_platforms, file=open(path, "w"))
        return item
    return plan(config) | flowrl.Map(look)

path = sys.argv[1] + "/seen"
with flowrl.RayExecutor():
    for gpus in (0, 1):
        trainable = flowrl.tune.trainable(looking, ToyConfig(), report_every_s=0.05, driver_gpus=gpus)
        run_config = tune.RunConfig(stop={"training_iteration": 1}, storage_path=sys.argv[1], verbose=0)
        tune.Tuner(trainable, run_config=run_config).fit()
        print(open(path).read())
"""


@pytest.mark.parametrize(("reserved", "visible", "platforms"), [([], "", "cpu"), (["1"], "1", "cuda")])
def test_a_trial_without_gpus_hides_them_from_jax_even_once_that_is_loaded(reserved, visible, platforms, monkeypatch):
    settings = {"jax_platforms": "cuda"}
    monkeypatch.setitem(
        sys.modules, "jax", types.SimpleNamespace(config=types.SimpleNamespace(update=settings.__setitem__))
    )
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": ",".join(reserved or "01"), "JAX_PLATFORMS": "cuda"})
    context = types.SimpleNamespace(get_accelerator_ids=lambda: {"GPU": reserved, "TPU": []})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    _trial._keep_to_reserved_gpus()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
    assert os.environ["JAX_PLATFORMS"] == settings["jax_platforms"] == platforms


@pytest.mark.slow
def test_under_tune_on_a_ray_with_logical_gpus(tmp_path, pytestconfig):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "0,1", "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    env.pop("JAX_PLATFORMS", None)
    command = [sys.executable, "-c", SWEEP, str(tmp_path)]
    done = subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True, capture_output=True, text=True)
    seen = [line for line in done.stdout.splitlines() if line.startswith("SEES")]
    assert seen == ["SEES '' cpu", "SEES '0' None"]
    assert (done.stdout + done.stderr).count("the trials train on the CPU") == 1
