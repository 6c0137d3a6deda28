"""Remote envs in processes of their own. A file releases a blocked env, so nothing depends on speed."""

import psutil
import pytest

from flowrl import StageError
from flowrl.envs.remote.actors import RemoteEnvs
from tests.envs.fakes import LEVEL, events
from tests.rollout.harness import check_layout, make_workers, restarts_in, sample, seeds_by_column

pytestmark = pytest.mark.usefixtures("ray")


def remote_workers(folder, remote, *, envs=2, num_workers=0, **kwargs):
    kwargs = {"folder": folder, **kwargs}
    return make_workers(kwargs=kwargs, envs=envs, num_workers=num_workers, executor="ray", remote_envs=remote)


def hosted(folder, event):
    """The events of the envs on actors: all but the driver's one for reading the spaces."""
    return [line for line in events(folder, event) if line["pid"] != psutil.Process().pid]


def wait_for_exit(lines):
    processes = []
    for line in lines:
        try:
            processes.append(psutil.Process(line["pid"]))
        except psutil.NoSuchProcess:
            continue
    _, alive = psutil.wait_procs(processes, timeout=60)
    assert not alive


def sample_until(workers, condition):
    fragments = sample(workers)
    while not condition(fragments):
        fragments += sample(workers)
    return fragments


def test_the_others_go_on_while_one_env_is_stuck_in_its_reset(tmp_path):
    # The minimum batch cannot be reached, so only the wait time lets the policy act.
    remote = RemoteEnvs(asynchronous=True, min_batch=3, wait_s=0.002)
    with remote_workers(tmp_path, remote, envs=3, fault="block", at="reset") as workers:
        fragments = sample_until(workers, lambda so_far: sum(map(len, seeds_by_column(so_far))) >= 2) + sample(workers)
        assert sorted(map(len, seeds_by_column(fragments))) == [0, 1, 1]
        (tmp_path / "go").touch()
        fragments += sample_until(workers, lambda since: all(seeds_by_column(since)))
    check_layout(fragments)
    assert all(fragment.batch.valid.any() for fragment in fragments)
    assert [len(seeds) for seeds in seeds_by_column(fragments)] == [1, 1, 1]
    assert restarts_in(fragments) == 0
    closed = hosted(tmp_path, "closed")
    assert len(closed) == len({line["pid"] for line in closed}) == 3
    assert not any(line["jax"] for line in closed)
    wait_for_exit(closed)


@pytest.mark.parametrize(
    ("fault", "remote"),
    [("exit", RemoteEnvs(asynchronous=True)), pytest.param("block", RemoteEnvs(timeout_s=3.0), marks=pytest.mark.slow)],
)
def test_an_env_that_dies_or_hangs_is_replaced(fault, remote, tmp_path, caplog):
    with remote_workers(tmp_path, remote, fault=fault) as workers:
        workers.set_env_params(level=6)
        fragments = sample_until(workers, lambda so_far: sum(map(len, seeds_by_column(so_far))) > 2)
        fragments += sample(workers, 2)
        wait_for_exit(hosted(tmp_path, "fault"))
    check_layout(fragments)
    assert restarts_in(fragments) == caplog.text.count("replacing it") == 1
    assert len({line["seed"] for line in hosted(tmp_path, "seeded")}) == 3
    assert (fragments[-1].batch.obs[..., LEVEL] == 6).all()


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "timeout_s"), [("exit", None), ("block", 3.0)])
def test_the_envs_of_an_actor_are_lost_together_and_the_others_are_not(fault, timeout_s, tmp_path, caplog):
    remote = RemoteEnvs(envs_per_actor=2, timeout_s=timeout_s)
    with remote_workers(tmp_path, remote, envs=4, fault=fault) as workers:
        workers.set_env_params(level=6)
        fragments = sample(workers, 3)
    check_layout(fragments)
    assert [len(seeds) for seeds in seeds_by_column(fragments)] in ([2, 2, 1, 1], [1, 1, 2, 2])
    assert len({line["seed"] for line in hosted(tmp_path, "seeded")}) == 6
    assert len({line["pid"] for line in hosted(tmp_path, "made")}) == 3
    assert (restarts_in(fragments), caplog.text.count("replacing it")) == (2, 1)
    assert "with the envs 0 to 1" in caplog.text or "with the envs 2 to 3" in caplog.text
    assert (fragments[-1].batch.obs[..., LEVEL] == 6).all()
    assert [line["jax"] for line in hosted(tmp_path, "closed")] == [False] * 4


@pytest.mark.slow
def test_an_env_that_always_dies_stops_the_run(tmp_path):
    with (
        remote_workers(tmp_path, RemoteEnvs(), envs=1, fault="exit", at=1, once=False) as workers,
        pytest.raises(StageError, match="unlikely to pass"),
    ):
        sample(workers, 10)


@pytest.mark.slow
def test_the_envs_of_a_worker_on_ray_end_with_it_even_if_it_is_killed(tmp_path):
    with remote_workers(tmp_path, RemoteEnvs(asynchronous=True), num_workers=1, fault="block") as workers:
        check_layout(sample_until(workers, lambda _: hosted(tmp_path, "fault")))  # One env is now stuck in a step.
        first = hosted(tmp_path, "made")
        workers.replace(0, 0, "a test")  # It kills the worker, which gets no chance to close.
        wait_for_exit(first)
        assert not hosted(tmp_path, "closed")
        check_layout(sample(workers, 2))
    second = hosted(tmp_path, "made")[2:]
    assert len({line["pid"] for line in first + second}) == 4
    assert sorted(line["id"] for line in hosted(tmp_path, "closed")) == sorted(line["id"] for line in second)
    assert not any(line["jax"] for line in hosted(tmp_path, "closed"))
    wait_for_exit(second)
