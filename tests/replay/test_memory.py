import re
import types

import gymnasium as gym
import numpy as np
import psutil
import pytest

import flowrl
from flowrl import Batch, ConfigError, ReplayBuffer, StoreToReplay, WiringError
from flowrl.cli.main import main
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.replay import memory
from flowrl.runtime.executor import RayExecutor
from flowrl.testing import FakeWorkers

ATARI = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)


@pytest.fixture
def one_gigabyte(monkeypatch):
    monkeypatch.setattr(memory, "machine_bytes", lambda: 10**9)


def storing(replay, space=ATARI):
    spaces = flowrl.Spaces(space, gym.spaces.Discrete(4))
    workers = type("Spaced", (FakeWorkers,), {"spaces": spaces})()
    fragments = flowrl.ParallelRollouts(workers, fragment_length=40) | flowrl.SyncGather()
    return (fragments | Sequences(20) if replay.sequence_length else fragments) | StoreToReplay(replay)


@pytest.mark.usefixtures("one_gigabyte")
@pytest.mark.parametrize("space", [ATARI, gym.spaces.Dict(screen=gym.spaces.Tuple([ATARI, gym.spaces.Discrete(3)]))])
@pytest.mark.parametrize("options", [{}, {"num_shards": 2}, {"sequence_length": 40, "priority_alpha": 0.6}])
def test_a_buffer_that_cannot_fit_is_refused_with_a_capacity_that_can(options, space):
    with pytest.raises(WiringError, match=r"capacity=1000000 needs at least 7\.3 GB .* has 1\.0 GB") as refusal:
        storing(ReplayBuffer(1_000_000, **options), space).check()
    fitting = int(re.search(r"capacity=(\d+) would fit", str(refusal.value))[1])
    assert 90_000 <= fitting <= 100_000
    storing(ReplayBuffer(fitting, **options), space).check()


@pytest.mark.usefixtures("one_gigabyte")
def test_shards_for_a_cluster_are_judged_by_their_own_machines():
    replay = ReplayBuffer(1_000_000, num_shards=2, executor=RayExecutor("auto"))
    storing(replay).check()  # Nothing connects before a run starts.
    batch = Batch(obs=np.zeros((2, 1, 4, 84, 84), np.uint8), reward=np.ones((1, 1)))
    with pytest.raises(ConfigError, match=r"replay\[1\]: .* 3\.6 GB on each of its 2 shards .* capacity=190000 would"):
        replay.factory()(1, 0).add(batch)


@pytest.mark.usefixtures("one_gigabyte")
@pytest.mark.parametrize("capacity", [10**6, 10**13])
def test_a_shards_refusal_reaches_the_user_as_a_config_error(capacity):
    with pytest.raises(ConfigError, match="would fit"):
        list(StoreToReplay(ReplayBuffer(capacity))([Batch(obs=np.zeros((2, 1, 500)), reward=np.ones((1, 1)))]))


def test_the_command_line_exits_with_2(tmp_path, capsys):
    arguments = ["train", "dqn", "--env", "CartPole-v1", "--capacity", str(10**13), "--run-dir", str(tmp_path / "run")]
    assert main([*arguments, "--stop-updates", "1"]) == 2
    assert "would fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "3000", "memory.max": "4000"}, 3000),
        ("0::/", {"memory.max": "9000"}, 5000),
        ("5:cpu:/a\n4:memory:/gone", {"memory/memory.limit_in_bytes": "2000"}, 2000),
        (None, {}, 5000),
    ],
)
def test_memory_is_the_lowest_of_the_physical_and_the_cgroups_limits(groups, limits, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=5000))
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.machine_bytes(tmp_path) == expected
