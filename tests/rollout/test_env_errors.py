import numpy as np
import pytest

from flowrl import ParallelRollouts, RolloutWorkers, StageError, SyncGather, Take
from flowrl.errors import NonFiniteError
from tests.envs.fakes import KINDS, LEVEL, Counter, events
from tests.rollout.harness import (
    PLACES,
    CountingFromSeven,
    check_layout,
    episodes_of,
    make_policy,
    make_workers,
    restarts_in,
    sample,
    seeds_by_column,
)

CASES = [*((kind, "local") for kind in KINDS), ("plain", "lockstep"), ("plain", "async")]


@pytest.mark.parametrize("place", ["local", "async"])
def test_an_error_fails_the_run_by_default_and_shows_the_envs_own_line(place, tmp_path):
    workers = make_workers(kwargs={"folder": tmp_path, "fault": "raise"}, remote_envs=PLACES[place])
    with pytest.raises(StageError, match=r"(?s)workers\[0\].*the simulator crashed.*fakes\.py"):
        list(ParallelRollouts(workers, fragment_length=8) | SyncGather() | Take(3))
    assert sorted(e["id"] for e in events(tmp_path, "closed")) == sorted(e["id"] for e in events(tmp_path, "made"))


@pytest.mark.parametrize("at", [3, "reset", "autoreset"])
@pytest.mark.parametrize(("kind", "place"), CASES)
def test_a_restart_costs_only_the_broken_episode(kind, place, at, tmp_path, caplog):
    kwargs = {"folder": tmp_path, "fault": "raise", "at": at}
    with make_workers(kind, kwargs=kwargs, on_env_error="restart", remote_envs=PLACES[place]) as workers:
        workers.set_env_params(level=9)
        fragments = sample(workers, 8, length=3)
        assert workers.restarts == 0
    check_layout(fragments)
    assert restarts_in(fragments) == caplog.text.count("restarting it") == 1
    assert {episode.env for episode in episodes_of(fragments)} == {0, 1, 2}
    assert (fragments[-1].batch.obs[..., LEVEL] == 9).all()
    remade = 0 if at == "reset" else 1 if kind == "plain" else 3
    assert sum(map(len, seeds_by_column(fragments))) == len(set.union(*seeds_by_column(fragments))) == 3 + remade
    assert sorted(e["id"] for e in events(tmp_path, "closed")) == sorted(e["id"] for e in events(tmp_path, "made"))


def test_a_restart_resets_the_recurrent_state(tmp_path):
    kwargs = {"folder": tmp_path, "fault": "raise"}
    with make_workers(network=CountingFromSeven, kwargs=kwargs, on_env_error="restart") as workers:
        batch = sample(workers)[0].batch
    assert batch.valid[:, 0].tolist() == [1, 1, 0, 1, 1, 1, 1, 1]
    assert batch.state[batch.valid[:, 0], 0].tolist() == [7, 8, 7, 8, 9, 10, 11]


@pytest.mark.parametrize(("kind", "place"), [("plain", "local"), ("SameStep", "local"), ("plain", "async")])
@pytest.mark.parametrize(
    ("at", "message"), [("reset", "6 times in a row"), (1, "6 times in a row"), (3, "used up its 20 env restarts")]
)
def test_endless_failure_stops_at_a_cap(kind, place, at, message):
    options = {"on_env_error": "restart", "remote_envs": PLACES[place], "max_restarts": 20}
    with (
        make_workers(kind, kwargs={"fault": "raise", "at": at, "once": False}, **options) as workers,
        pytest.raises(StageError, match=rf"(?s){message}.*the simulator crashed.*fakes\.py"),
    ):
        sample(workers, 20)


@pytest.mark.parametrize("place", ["local", "lockstep"])
def test_a_restart_is_tried_again_if_the_env_cannot_be_made(place, tmp_path):
    outcomes = [True, False, False, True, True]

    def make():
        if not outcomes.pop():
            raise ConnectionError("no licence")
        return Counter(folder=tmp_path, fault="raise")

    with RolloutWorkers(
        make, make_policy(), executor="inline", on_env_error="restart", remote_envs=PLACES[place]
    ) as workers:
        fragments = sample(workers, 2)
    check_layout(fragments)
    assert restarts_in(fragments) == 3
    assert len(events(tmp_path, "closed")) == 3


@pytest.mark.parametrize("place", ["local", "async"])
def test_a_nan_is_no_reason_to_restart(place, tmp_path):
    kwargs = {"folder": tmp_path, "fault": "nan"}
    with (
        make_workers(kwargs=kwargs, on_env_error="restart", remote_envs=PLACES[place]) as workers,
        pytest.raises(StageError, match=r"env \d returned nan in 'reward' at step 3 of worker 0") as raised,
    ):
        sample(workers)
    assert isinstance(raised.value.error, NonFiniteError)


def test_an_evaluation_leaves_out_the_broken_episode(tmp_path):
    with make_workers(kwargs={"folder": tmp_path, "fault": "raise"}, on_env_error="restart") as workers:
        episodes = workers.call(0, "evaluate", [2, 1, 1], True, 100).result()
    assert np.bincount([episode.env for episode in episodes]).tolist() == [2, 1, 1]
    assert {episode.length for episode in episodes} == {5}
