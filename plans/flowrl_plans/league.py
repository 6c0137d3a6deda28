"""League training with decentralized learners, after AlphaStar (Vinyals et al., 2019)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from optax import GradientTransformation, Schedule

import flowrl
from flowrl import (
    AsyncGather,
    BroadcastWeights,
    Concurrently,
    Exploration,
    Loss,
    Match,
    Network,
    ParallelRollouts,
    Replay,
    ReplayRatio,
    Sequences,
    StoreToReplay,
    Stream,
    TrainOneStep,
    TrainResult,
    UpdateLeague,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.on_policy import OnPolicyConfig

RANDOM = "random"


class LeagueConfig(OnPolicyConfig):
    """The settings of `league`."""

    env: str | Callable[..., Any] = "pettingzoo/classic/connect_four-v3"
    policies: Literal["separate"] = option(
        "separate", "This is always separate, because each agent is given a policy for each episode."
    )
    num_workers: int = 2
    envs_per_worker: int = 32
    fragment_length: int = 16
    hidden_sizes: tuple[int, ...] = (256, 256)
    normalize_obs: bool = False
    normalize_rewards: bool = False
    learning_rate: float = 5e-4
    entropy_weight: float = 0.01
    eval_every_updates: int = 500
    eval_episodes: int = 200
    main_agents: int = option(
        1, "The number of policies that play against themselves and the whole league.", at_least=1, at_most=4096
    )
    main_exploiters: int = option(
        1, "The number of policies that play only against the main agents.", at_least=0, at_most=4096
    )
    league_exploiters: int = option(
        0, "The number of policies that play only against the league's snapshots.", at_least=0, at_most=4096
    )
    snapshot_win_rate: float = option(
        0.7,
        "The win rate at which a frozen copy of a policy, called a snapshot, joins the league.",
        at_least=0,
        at_most=1,
    )
    snapshot_games: int = option(
        1000, "The number of games over which the win rate for a snapshot is measured.", at_least=1
    )
    snapshot_every_updates: int | None = option(
        None, "Also take a snapshot of a policy after this many updates, whatever its win rate.", at_least=1
    )
    capacity: int = option(2048, "How many of its policy's latest rows each learner keeps to train on.", at_least=1)
    batch_size: int = option(512, "Rows for each update, a multiple of fragment_length.", at_least=1)
    updates_per_sample: int = option(
        4, "The number of updates whose rows are drawn and trained on in one call.", at_least=1
    )
    rows_per_env_step: float = option(4.0, "How many times each collected row is trained on, on average.", above=0)
    target_every_updates: int = option(16, "Updates between copies of the weights to the target network.", at_least=1)
    clip: float = option(
        0.2, "How far an action's probability ratio may move from 1 before the objective is clipped.", above=0
    )
    save_every_updates: int = option(
        100,
        "Updates between the copies of its state that a learner sends to the driver. A lost learner restarts from its"
        " last copy.",
        at_least=1,
    )
    learner_gpus: float = option(
        0.0, "The number of GPUs, or the share of one, that each learner reserves.", at_least=0
    )


def _make_league(
    config: LeagueConfig,
    network: Network | None,
    loss: Loss | None,
    optimizer: GradientTransformation | None,
    match: Match | None,
    exploration: Exploration | None,
    schedules: Mapping[str, Schedule] | None,
) -> flowrl.League:
    """The trainable policies, each with APPO's loss, and one that plays at random as their first opponent."""
    spaces = list((config.make_env().agent_spaces or {}).values())
    if len(spaces) < 2 or any(one != spaces[0] for one in spaces):
        raise flowrl.ConfigError(f"a league needs two or more agents with equal spaces; {config.env} has no such")
    network = config.make_network(flowrl.ActorCritic, network, "initial_std")
    own = {} if exploration is None else {"exploration": LeagueConfig.make_exploration(config, None, exploration)}
    kind = config.make_kind(network, spaces[0], name="main", **own)
    terms = ("gamma", "gae_lambda", "clip", "value_weight", "entropy_weight")
    loss = config.make_loss(flowrl.APPOLoss, loss, *terms)
    learner = config.make_learner(kind, loss, optimizer, loss_schedules=schedules)
    store = flowrl.PolicyStore(
        learner, match=match or flowrl.match_league, cache_size=config.policy_cache, seed=config.seed
    )
    counts = {"main": config.main_agents, "main_exploiter": config.main_exploiters}
    counts["league_exploiter"] = config.league_exploiters
    roles = {role + f"_{n + 1}" * bool(n): role for role, count in counts.items() for n in range(count)}
    for name in list(roles)[1:]:
        store.add(name)
    store.add(RANDOM, script=flowrl.random_script)
    return flowrl.League(
        store,
        roles=roles,
        snapshot_win_rate=config.snapshot_win_rate,
        snapshot_games=config.snapshot_games,
        snapshot_every_updates=config.snapshot_every_updates,
    )


def _make_learners(config: LeagueConfig, store: flowrl.PolicyStore) -> flowrl.LearnerActors:
    if config.capacity < config.fragment_rows:
        raise flowrl.ConfigError(f"capacity is {config.capacity}, but one fragment has {config.fragment_rows} rows")
    return flowrl.LearnerActors(
        store,
        config.capacity,
        sequence_length=config.fragment_length,
        warmup_rows=min(config.batch_size, config.capacity),
        save_every_updates=config.save_every_updates,
        executor=config.make_executor() if config.num_workers else "inline",
        placement=config.make_placement(gpus=config.learner_gpus),
        seed=config.seed,
        timeout_s=config.timeout_s,
        max_restarts=config.max_restarts,
    )


def _main_against_random(agents: Sequence[Any], rng: np.random.Generator, roster: flowrl.Roster) -> dict[Any, str]:
    """Seats `main` against the random player, for evaluation."""
    return flowrl.seat_against(agents, rng, "main", RANDOM)


@LeagueConfig.plan_function
def league(
    config: LeagueConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    match: Match | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """League play for many agents: self-play, snapshots and exploiters, with a learner actor for each policy.

    This follows AlphaStar (Vinyals et al., 2019). Each trainable policy has a learner of its own, which trains with
    `APPOLoss` on the policy's latest `capacity` rows. A snapshot is a frozen copy of a policy, which joins the league
    as an opponent.

    | Role | Plays | Is snapshotted when it scores `snapshot_win_rate` against |
    |---|---|---|
    | `main` | A main agent in 35% of its games, and otherwise the snapshots | The snapshots |
    | `main_exploiter` | The main agents | The main agents. It then starts afresh |
    | `league_exploiter` | The snapshots | The snapshots. It then starts afresh |

    Unlike the paper, there is no supervised start: the first opponent plays at random, and an exploiter always restarts
    from fresh weights. Evaluation plays `main` against the random player.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `ActorCritic`.
        loss: Your own `Loss`, in place of `APPOLoss`.
        optimizer: An Optax optimizer, in place of Adam.
        match: Your own `Match`, which chooses the players of each game, in place of `match_league`.
        exploration: Your own `Exploration`, in place of sampling from the policy. It must be `on_policy`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed. Also if
            the env does not have two or more agents with equal spaces, or if `capacity` is less than one fragment.
    """
    players = _make_league(config, network, loss, optimizer, match, exploration, schedules)
    workers, learners = config.make_workers(players.store), _make_learners(config, players.store)
    collect = (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | Sequences(burn_in=0)
        | StoreToReplay(learners)
        | AsyncGather(max_in_flight=2)
    )
    train = (
        Replay(learners, batch_size=config.batch_size, updates_per_sample=config.updates_per_sample)
        | TrainOneStep(learners)
        | AsyncGather(max_in_flight=1)
        | UpdateTargetNetwork(learners, every_updates=config.target_every_updates)
        | UpdateLeague(players)
        | BroadcastWeights(players.store, workers)
        | config.make_evaluation(players.store, match=_main_against_random)
    )
    ratio = ReplayRatio(learners, rows_per_env_step=config.rows_per_env_step)
    return Concurrently(collect=collect, train=train, schedule=ratio)
