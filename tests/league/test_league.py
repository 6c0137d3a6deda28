"""Learner actors, matchmaking, the win table, and a league as a whole."""

import collections
import json
from unittest import mock

import numpy as np
import pytest

import flowrl
from flowrl import Episode, League, Roster, Tap
from flowrl.cli.main import main
from flowrl.league.table import WinTable
from flowrl.runtime.health import RayLostError
from flowrl_plans import LeagueConfig, league
from tests.envs.multi_agent_fakes import PaysForOne, make_store
from tests.plans.toys import Linear, same


def build(**settings):
    sizes = {"envs_per_worker": 4, "fragment_length": 4, "batch_size": 16, "capacity": 64, "updates_per_sample": 1}
    defaults = {"executor": "inline", "eval_every_updates": 0, "learning_rate": 0.02, "snapshot_win_rate": 1.0}
    config = LeagueConfig(env=PaysForOne, rows_per_env_step=2.0, **{**sizes, **defaults, **settings})
    return league(config, network=Linear)


def test_elo_moves_by_the_surprise_and_a_draw_is_half_a_win():
    table = WinTable()
    table.ratings = {"a": 1000.0, "b": 1400.0}
    table.record("a", "b", 1.0)
    assert (table.rating("a"), table.rating("b")) == pytest.approx((1000 + 8 * 10 / 11, 1400 - 8 * 10 / 11))
    table.record("b", "a", 0.5)
    assert (table.results["a"]["b"], table.results["b"]["a"]) == ([1, 1, 0], [0, 1, 1])
    assert table.win_rates["a"]["b"] == pytest.approx((0.5 + 1 + 0.5) / 3)


def test_each_role_meets_its_own_opponents_and_the_hard_ones_most():
    roles = {name: name for name in ("main", "main_exploiter", "league_exploiter")}
    rates = {"main": {"easy": 0.8, "hard": 0.4}}
    roster = Roster(trainable=tuple(roles), frozen=("easy", "hard"), data={"roles": roles, "win_rates": rates})
    rng = np.random.default_rng(0)
    games = [tuple(flowrl.match_league("ab", rng, roster).values()) for _ in range(9000)]
    shares = {pair: count / 3000 for pair, count in collections.Counter(tuple(sorted(game)) for game in games).items()}
    expected = {("main", "main"): 0.35, ("easy", "main"): 0.065, ("hard", "main"): 0.585, ("main", "main_exploiter"): 1}
    assert shares == pytest.approx(expected | {(name, "league_exploiter"): 0.5 for name in ("easy", "hard")}, abs=0.05)
    assert games.count(("main", "hard")) / games.count(("hard", "main")) == pytest.approx(1, abs=0.15)


def test_a_snapshot_comes_at_the_win_rate_against_the_right_opponents_and_an_exploiter_starts_afresh():
    store = make_store()
    store.add("rival"), store.add("dice", script=flowrl.random_script)
    with League(store, roles={"rival": "main_exploiter"}, snapshot_win_rate=0.75, snapshot_games=4) as players:

        def play(*games):
            for winner, loser in games:
                players.record(Episode(0, 1, seats=(("a", winner, 1.0), ("b", loser, -1.0))))
            return players.advance()

        assert play(*[("policy", "rival"), ("rival", "dice")] * 5) == []
        assert play(*[("dice", "policy")] * 2, *[("policy", "dice")] * 2) == []
        assert play(("policy", "dice")) == ["policy@0"]
        before = store.weights("rival"), store.get_state()["policies"][1]["seed"]
        assert play(*[("rival", "policy")] * 3) == ["rival@0"]
        assert same(store.weights("rival@0").params, before[0].params)
        assert store.get_state()["policies"][1]["seed"] != before[1]
        assert "rival" not in players.table.results["policy"]


def test_a_league_with_five_snapshots_resumes_whole_from_its_first_config(tmp_path, capsys):
    first, second = (build(snapshot_every_updates=8, main_exploiters=1) for _ in range(2))
    batches = set()
    with flowrl.start(first | Tap(lambda result: batches.add(result.batch)), run_dir=tmp_path) as run:
        while len(run.resources["policies"].roster.frozen) < 5:
            next(run)
        run.save()
        saved = [first.resources[name].get_state() for name in ("policies", "league")]
    with flowrl.start(second, run_dir=tmp_path, resume=True) as run:
        store = run.resources["policies"]
        assert store.roster == first.resources["policies"].roster
        assert (store.roster.trainable, len(store.roster.frozen) >= 5) == (("main", "main_exploiter"), True)
        assert same(store.get_state(), saved[0])
        assert run.resources["league"].get_state() == saved[1]
        updates = store.updates_of("main")
        assert next(result for result in run if result.policy == "main").updates == updates + 1
    assert batches == {None}

    assert main(["league", str(tmp_path)]) == 0
    assert "main@8" in capsys.readouterr().out
    assert main(["eval", str(tmp_path), "--policy", "main", "--opponent", "random", "--episodes", "40", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["wins"] + figures["draws"], figures["episode_return_mean"]) == (40, 1)
    assert 10 < figures["wins"] < 30


@pytest.mark.parametrize("executor", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_lost_learner_comes_back_from_its_last_saved_state_and_the_other_goes_on(executor, request):
    if executor == "ray":
        request.getfixturevalue("ray")
    plan = build(executor=executor, num_workers=1, save_every_updates=10, normalize_obs=True)
    updates = collections.defaultdict(list)
    with flowrl.start(plan) as run:
        for result in run:
            updates[result.policy].append(result.updates)
            if result.policy == "main" and len(updates["main"]) == 15:
                run.resources["learners"].members[0].ref.kill()
            if len(updates["main"]) == 25:
                break
        assert run.report()["restarts"] == 1
    assert updates["main"] == [*range(1, 16), *range(11, 21)]
    assert updates["main_exploiter"] == list(range(1, len(updates["main_exploiter"]) + 1))
    assert plan.resources["policies"].weights("main").scales["obs_mean"].tolist() == [0, 1]


@pytest.mark.parametrize("error", [RayLostError, flowrl.PlacementError])
@pytest.mark.parametrize("failing", ["starting", "call"])
def test_a_store_keeps_the_last_saved_state_of_a_learner_that_cannot_be_reached(error, failing):
    with flowrl.start(build(main_exploiters=0, save_every_updates=2)) as run:
        assert [next(run).updates for _ in range(3)] == [1, 2, 3]
        with mock.patch.object(run.resources["learners"].members[0].ref, failing, side_effect=error("gone")):
            main = run.resources["policies"].get_state()["policies"][0]
    assert (main["name"], main["learner"]["updates"]) == ("main", 2)
    assert main["weights"]["version"] >= 3


def test_matchmaking_can_be_replaced():
    config = LeagueConfig(env=PaysForOne, executor="inline", main_exploiters=0, eval_every_updates=0)
    plan = league(
        config, network=Linear, match=lambda agents, rng, roster: dict(zip(agents, ["random", "main"], strict=True))
    )
    report = flowrl.train(plan, stop_updates=4, progress=False).report
    assert sum(plan.resources["league"].table.results["main"]["random"]) == report["episodes"]


def test_training_on_the_driver_or_an_env_without_two_like_agents_is_refused():
    plan = build()
    train = plan.resources["learners"]
    with pytest.raises(flowrl.WiringError, match="before the gather"):
        plan.remove("train/TrainOneStep").insert_after("train/AsyncGather", flowrl.TrainOneStep(train)).check()
    with pytest.raises(flowrl.ConfigError, match="two or more agents with equal spaces"):
        league(LeagueConfig(env="CartPole-v1"))
