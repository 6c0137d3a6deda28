"""A resume with other `info_fields` than the run had."""

import shutil

import pytest

import flowrl
from flowrl.testing import fake_batches
from flowrl_plans import DQNConfig, dqn
from tests.runs.test_formats import V1
from tests.runs.test_formats_v2 import V2


@pytest.mark.parametrize(
    ("saved", "settings"),
    [
        (V1 / "prioritized", {"info_fields": ("cost",), "normalize_obs": True}),
        (V2 / "hindsight", {"env": "flowrl/BitFlip-v1", "env_kwargs": {"bits": 3}, "quantiles": 2, "noisy": True}),
    ],
    ids=["added", "removed"],
)
def test_saved_replay_with_other_fields_is_refused_before_the_start(saved, settings, tmp_path):
    run_dir, plan = shutil.copytree(saved, tmp_path / "run"), dqn(DQNConfig(hidden_sizes=(4,), **settings))
    with pytest.raises(flowrl.ConfigError, match=r"the saved rows have the info_fields \[.*\], but this plan has"):
        flowrl.start(plan, run_dir=run_dir, resume=True)


def test_rows_that_were_kept_with_other_fields_do_not_reach_the_new_buffer():
    first, second = fake_batches(2)
    restarted = tuple(origin._replace(restart=1) for origin in second.origins)
    fields = {**second.fields, "cost": second.reward, "has_info": {"cost": second.valid}}
    batches = list(flowrl.NStepReturns(n=3, gamma=0.5)([first, flowrl.Batch(**fields, origins=restarted)]))
    assert ["cost" in batch for batch in batches] == [False, True, True]
