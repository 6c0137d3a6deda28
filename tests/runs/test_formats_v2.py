"""What version 2 of a checkpoint added still opens, whole. The files are from `make_saved_v2.py`."""

import json
import pathlib
import shutil

import numpy as np
import pytest

import flowrl
from flowrl.runs.saving.checkpoint import FORMAT_VERSION
from flowrl.runs.saving.checkpoints import find_checkpoint
from tests.runs.make_saved_v2 import PLANS, RUNS
from tests.runs.test_formats import MOVE_ON, stored_plan, stored_values
from tests.tiers import quick_only

V2 = pathlib.Path(__file__).parent / "saved" / "v2"
ADDED = {
    "hindsight": ["env_wrappers", "info_fields", "episode", "next", "mlp/layers/0/kernel_sigma"],
    "statistics": ["critic/mlps/0/input_norms/0/mean"],
    "operators": ["worker_env_params", "statistics", "WholeEpisodes"],
    "offline": ["no_env", "draws"],
    "mixed": ["MixDataset"],
}


@pytest.mark.parametrize("name", ADDED)
def test_there_is_an_example_of_each_addition_in_the_newest_version(name):
    manifest = find_checkpoint(V2 / name).manifest
    assert manifest["format_version"] == FORMAT_VERSION
    assert [key for key in ADDED[name] if f'"{key}"' not in json.dumps(manifest)] == []


@pytest.mark.parametrize("name", quick_only((*RUNS, *PLANS), "operators"))
def test_all_of_a_checkpoint_is_taken_up_and_saved_again(name, tmp_path, caplog):
    run_dir = shutil.copytree(V2 / name, tmp_path / name)
    plan = PLANS[name]() if name in PLANS else stored_plan(run_dir)
    with flowrl.start(plan, run_dir=run_dir, resume=True, checkpoint_replay=True) as run:
        run.save()
    assert not caplog.messages
    after = stored_values(run_dir)
    for path, value in stored_values(V2 / name).items():
        if path.endswith("/priority"):  # They pass through a power and its inverse.
            np.testing.assert_allclose(after[path], value, err_msg=path)
        elif not path.endswith((*MOVE_ON, "/rows/episode")):  # Replay numbers its episodes anew.
            np.testing.assert_array_equal(after[path], value, err_msg=path, strict=True)
