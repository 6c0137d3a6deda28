"""Says which env to make, in a form that can be sent to workers."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from flowrl.dataflow.failure import describe
from flowrl.envs.compiled.gymnasium_view import GymnasiumView
from flowrl.envs.compiled.protocol import JaxEnv
from flowrl.envs.gymnasium_vector import GymnasiumVector
from flowrl.envs.infos.fields import InfoFields
from flowrl.envs.interfaces import Agent, EnvKwargs
from flowrl.envs.mask_method import with_method_masks
from flowrl.envs.multi_agent import STATE_KEY, ManyAgentsError, MultiAgentEnv, as_multi_agent
from flowrl.envs.notices import Notices
from flowrl.envs.previous import ObservePrevious, Previous, as_parts
from flowrl.envs.restarts import EnvRestarts
from flowrl.envs.sources import EnvRequest, NamedWrapper, source_of
from flowrl.envs.spaces import Space
from flowrl.envs.suites.atari import ServeBall
from flowrl.envs.suites.lookup import look_up
from flowrl.envs.validation.wrappers import warn_of_wrappers
from flowrl.envs.vector import EnvList, VectorEnv
from flowrl.errors import ConfigError
from flowrl.visibility import internal, internal_attributes


class Spaces(NamedTuple):
    """The spaces of one env, or of one agent in an env.

    Attributes:
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
    """

    observation_space: Space
    action_space: Space


class _Agents(NamedTuple):
    spaces: dict[Agent, Spaces]
    state_space: Space | None
    turn_based: bool


@internal_attributes("info_fields", "wrappers")
class EnvFactory:
    """A description of an env, from which each worker makes its own copies.

    Creating a factory looks the name up, and makes no env. An id that only the driver has registered works on the
    workers too. When the spaces are first needed, the driver makes one env, reads them and closes it.

    >>> EnvFactory("CartPole-v1", kwargs={"max_episode_steps": 200}).spaces.action_space
    Discrete(2)

    Args:
        env: A Gymnasium id, `"module:id"`, `"module:factory"`, or a class or function that returns a new Gymnasium
            env, PettingZoo env or `JaxEnv` in each call. If it has a parameter `num_envs`, it is called once for each
            worker, and must return a Gymnasium vector env of that size. If it has a parameter `worker_index` or
            `env_index`, it is told its worker, or its place among that worker's envs. Both count from 0, also on
            evaluation workers, and a restarted env gets the same numbers again. The driver's env gets 0 for both,
            and a vector env gets only `worker_index`.
        kwargs: Keyword arguments for the env. Each copy gets a deep copy of them, with the exceptions listed below.
        wrappers: Classes or functions, or their `"module:name"`, that each take an env and return one. The first is
            the innermost. They wrap each copy, and take a PettingZoo env if there are many agents. Atari ids, EnvPool
            ids and functions with `num_envs` come only as vector envs, and need vector wrappers, such as those of
            `gymnasium.wrappers.vector`. `flowrl eval` cannot import a lambda, or a wrapper that the training script
            defines, and then asks for `--wrappers`.
        native_vector: Whether to use an id's own vector env, as `CartPole-v1` has one. False also makes a `JaxEnv`
            step as an ordinary env.
        observe_previous: Whether observations get two more float32 keys, which are zero in an episode's first
            observation. `previous_action` is one-hot for each discrete choice, and from -1 to 1 for a bounded `Box`.
            `previous_reward` is the env's own reward, with the shape (1,). An observation that is not a `Dict` moves
            under the key `obs`. An exported policy takes the env's own observation, with `reward=`.
        global_state: With many agents, whether observations likewise get the env's `state()`, as `global_state`. An
            exported policy gets zeros for this key, so a checkpoint warns if the network's actions depend on it.
        info_fields: The keys of each step's `info` that become float32 fields of the batch: `"cost"` for a number,
            and `"position:3"` or `"grid:2x4"` for an array.

    Raises:
        ConfigError: `env` is an instance or an unknown name, its extra is not installed, a wrapper cannot be imported
            or needs more arguments than the env, `kwargs` has `num_envs`, or an info field is malformed or has a name
            that batches already use, such as `reward`.

    **Spaces in a batch.** `batch.obs` has the structure of the observation space, with an array of the env's own dtype
    for each leaf. A `Dict`'s keys are always taken in sorted order, so their order in the env never matters.
    `batch.action` is always one array. For any space but a `Discrete`, an action there is a flat vector: the discrete
    choices, each counted from 0, and then the entries of the `Box`es. The env gets its action in the form of its own
    space, with the space's `start` added.

    **What training accepts.** Training and evaluation check every value that an env returns. An env may reuse its
    observation array, except inside an `AsyncVectorEnv` in `SAME_STEP` mode. An `AsyncVectorEnv` also casts and
    broadcasts values before flowrl sees them, so run `flowrl check-env` on a single one of its envs.

    - An observation may be a list, may add or leave out leading axes of length 1, and may have any dtype that casts
      without loss, apart from the rounding of floats. Keys that the `Dict` lacks give a warning. Any other shape, a
      missing key, `None` and text are errors.
    - A `Box` value may lie outside its bounds. A NaN, an infinity and a discrete value out of range are errors. The
      last is only a warning in a `MultiBinary`, and in the last observation of a terminated episode.
    - A reward is one finite number, which may come in an array or a list. A vector env gives one for each env.
    - `terminated` and `truncated` are each a bool, 0 or 1, which may come in an array. `None`, another integer, a list
      without numbers, and one flag for a whole vector env give a warning. Anything else is an error.
    - `step()` returns five values and `reset()` two. The old Gym API is an error.

    **Action masks.** A mask in the observation stays in `batch.obs`, and a loss also gets it as `batch.action_mask`. A
    mask from `info` or from `action_masks()` becomes `batch.action_mask`, with a row for each observation.

    - The entries follow the discrete choices in key order, with two for each bit of a `MultiBinary` and none for a
      `Box`. In `info`, a tuple or dict of masks is joined. With masks in several places, all must allow an action.
    - Counts, such as `[3, 0, 1]`, are taken with a warning. Fractions and negative numbers are errors.
    - The mask of an episode's last observation may be all zeros, or be left out of `info`, which allows everything.
      If the mask at a time limit allows nothing, Q-learning takes the rest of the return as 0.
    - `action_masks()` is called after each `reset()` and `step()`, but not for an env that has just terminated, unless
      the method is a vector env's own. If a wrapper around its owner changes the number of actions, the method is not
      used, with a warning. An exported policy takes the result as `policy.act(obs, mask=env.action_masks())`.

    **Info fields.** A row has the info that its own `step()` returned, and never the info of a `reset()`. Where a step
    lacks the key or gives `None`, and in filler, the field is 0 and `batch.has_info[key]` is false. A key that none of
    the first 1,000 steps has gives a warning. Text, another shape, a NaN and an infinity are errors.

    - After `NStepReturns`, a field is the discounted sum over the same steps as the reward, `has_info` says whether
      any of those steps had the key, and `batch.one_step` keeps the values of the row's own step.
    - With many agents, a row has the agent's own info that comes with its next observation. Unlike rewards, infos are
      not added up between an agent's turns.
    - A run that resumes with saved replay must keep its fields.
    - An `AsyncVectorEnv` casts each key to the type that its first env gives, so give `0.0` there rather than `0`.

    **Copied arguments.** The values of `kwargs` and of env params are copied for each env, with the exceptions below.
    Only the envs of one process share an object, so seed a generator that a callable holds from `worker_index`.

    - A read-only array, a `np.memmap` and a `multiprocessing` manager's proxy are shared.
    - Any other array of more than 10 MB is shared, with a warning. So is anything that cannot be copied, such as a
      lock.
    - A callable is shared, so that a callback reaches its owner. A method whose owner is also among the arguments
      goes with the owner's copy.
    - A NumPy `Generator` or `RandomState`, or a `random.Random`, gives each env a derived generator, so that the envs
      draw different numbers. The global generators and a `SystemRandom` are shared.

    **Vector envs.** All three autoreset modes give the same layout. With `NEXT_STEP`, the step that resets an env is
    its filler row. With `SAME_STEP`, flowrl inserts that row from `info["final_obs"]`. With `DISABLED`, flowrl resets
    the envs through `reset_mask` and inserts the row. In the last two modes, a fragment ends when its first column is
    full, filler pads the other columns, and `fragment_length` must be at least 2.

    An id's own vector env is passed over if there are wrappers, in `wrappers` or in the id's spec; if it rejects
    `kwargs`; if it lacks the env's `action_masks()`; if it is one of Gymnasium's and the id has another class or no
    time limit; and in the `phys2d` and `tabular` namespaces, whose vector envs reset differently.

    **Atari and EnvPool.** Atari ids go through `ale_py.vector_env.AtariVectorEnv`, which gets the id's registered
    kwargs and then `kwargs`. An id that is registered with `additional_wrappers` or `obs_type="ram"` is instead made
    as an ordinary env.

    - An observation is the last 4 frames, grey, as uint8 with the shape (4, 84, 84). `obs_type="rgb"` gives colour.
    - `frameskip` is 4 and `noop_max` is 30, for `NoFrameskip` ids too. A random `frameskip`, as in `Pong-v4`, becomes
      4, with a warning. `repeat_action_probability` is the id's own: 0.25 for `v5`, and 0 for `v4`.
    - `reward_clipping` and `episodic_life` are off, so that returns are game scores. `max_episode_steps` applies.
    - A setting that the vector env lacks, such as `mode` or `difficulty`, is refused. For those, pass a function that
      calls `gymnasium.make` and adds your own preprocessing.
    - Breakout waits for FIRE after each lost life, which a greedy policy may never choose. In evaluation, but not in
      training, flowrl presses FIRE for two steps at the start of each life, also in EnvPool's Breakout.
    - Both suites get `num_threads=1` unless `kwargs` say otherwise. EnvPool's defaults clip no rewards and play whole
      games, and a pool has no attributes for `set_env_params`.

    **Many agents.** A batch holds one policy's rows, and a column is one agent's consecutive turns. In a parallel env,
    an agent that vanishes without a flag has terminated, and an episode is over when all those in `agents` have ended.
    A terminated agent's observation may be `None`. An `action_masks` method may take the agent, or return a dict by
    agent, or return the mask of the agent whose turn it is. A `pettingzoo/` id is made in its parallel form if it has
    one.

    In a turn-based env, flowrl warns if the reward from `last()` is not the sum of the agent's entries in `rewards`
    since its last turn. If the cause is that `step(None)` added the final rewards again, they are counted once.
    """

    def __init__(
        self,
        env: str | EnvSpec | Callable[..., object],
        *,
        kwargs: EnvKwargs | None = None,
        wrappers: Sequence[str | Callable[..., object]] = (),
        native_vector: bool = True,
        observe_previous: bool = False,
        global_state: bool = False,
        info_fields: Sequence[str] = (),
    ) -> None:
        if isinstance(env, gym.Env | gym.vector.VectorEnv | JaxEnv):
            raise ConfigError("each worker makes its own envs, so pass an id, a class or a function, not an env")
        # First, since importing a wrapper's package may register the env.
        listed = wrappers if isinstance(wrappers, Sequence) and not isinstance(wrappers, str) else [wrappers]
        self.wrappers = tuple(map(NamedWrapper.of, listed))
        maker = look_up(env) if isinstance(env, str) else env
        if not isinstance(maker, EnvSpec) and not callable(maker):
            raise ConfigError(f"env must be a Gymnasium id, module:factory, a class or a function, not {env!r}")
        self.maker: EnvSpec | Callable[..., object] = maker
        self._source = source_of(maker, self.wrappers)
        self.label = env if isinstance(env, str) else getattr(env, "id", getattr(env, "__name__", "the env"))
        self.kwargs = dict(kwargs or {})
        if "num_envs" in self.kwargs:
            raise ConfigError(f"{self.label}: num_envs cannot be among an env's kwargs; set envs_per_worker instead")
        self.native_vector = native_vector
        self.observe_previous = observe_previous
        self.global_state = global_state
        self.info_fields = InfoFields(info_fields)
        self._notices = Notices(self.label)
        self._made_jax_env = False

    @functools.cached_property
    @internal
    def own_spaces(self) -> Spaces:
        """Makes one env, reads its spaces and closes it."""
        try:
            env = self._make(1, 0, 0)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"could not make {self.label}: {describe(error)}") from error
        env.close()
        return Spaces(env.observation_space, env.action_space)

    @functools.cached_property
    def spaces(self) -> Spaces:
        """The spaces that a policy sees: the env's own, with the keys that `observe_previous` adds.

        Raises:
            ConfigError: The env cannot be made, or has many agents, or has one agent although `global_state` is set.
        """
        own = self.own_spaces
        if self.global_state:
            raise ConfigError(f"global_state would have no effect, because {self.label} has one agent")
        return self._seen(own)

    @functools.cached_property
    def agent_spaces(self) -> dict[Agent, Spaces] | None:
        """The spaces that each possible agent's policy sees, or None if the env has a single agent."""
        return self._agents and {agent: self._seen(own) for agent, own in self._agents.spaces.items()}

    @property
    @internal
    def compiled(self) -> bool:
        """Whether it is a `JaxEnv` whose copies can step in compiled code. Else they step as a `GymnasiumView` each."""
        if not self.native_vector or isinstance(self.maker, EnvSpec):  # Building a plan makes no env of an id.
            return False
        return self.agent_spaces is None and bool(self.own_spaces) and self._made_jax_env

    @property
    @internal
    def steps_per_round(self) -> int:
        """The env steps in which each agent acts once."""
        return len(self._agents.spaces) if self._agents and self._agents.turn_based else 1

    @internal
    def own_spaces_of(self, agent: Agent) -> Spaces:
        """An agent's own spaces. One that the env did not announce has those of its namesakes, or of the first."""
        assert self._agents is not None
        spaces = self._agents.spaces
        if agent in spaces:
            return spaces[agent]
        group = str(agent).rpartition("_")[0]
        return next((own for known, own in spaces.items() if str(known).startswith(group)), next(iter(spaces.values())))

    @internal
    def own_spaces_behind(self, seen: Spaces) -> Spaces:
        """The env's own spaces, for a policy that sees these."""
        if self.agent_spaces is None:
            return self.own_spaces
        return next(self.own_spaces_of(agent) for agent, spaces in self.agent_spaces.items() if spaces == seen)

    def _seen(self, own: Spaces) -> Spaces:
        observations = Previous(*own).observation_space if self.observe_previous else own.observation_space
        if self.global_state and self._agents is not None:
            if self._agents.state_space is None:
                raise ConfigError(f"global_state: {self.label} has no state_space; give it that and a state() method")
            parts = as_parts(observations)
            if STATE_KEY in parts:
                raise ConfigError(f"{self.label}'s observations already have the key {STATE_KEY!r}; leave that off")
            observations = gym.spaces.Dict({**parts, STATE_KEY: self._agents.state_space})
        return Spaces(observations, own.action_space)

    @functools.cached_property
    def _agents(self) -> _Agents | None:
        if not self._source.may_have_many_agents:
            return None
        with contextlib.suppress(ManyAgentsError):
            _ = self.own_spaces
            return None
        with contextlib.closing(self.make_multi_agent(0, 0)) as stepped:
            if not getattr(env := stepped.env, "possible_agents", None):
                stepped.reset(0)
            agents = getattr(env, "possible_agents", None) or env.agents
            spaces = {agent: Spaces(env.observation_space(agent), env.action_space(agent)) for agent in agents}
            return _Agents(spaces, getattr(env, "state_space", None), stepped.turn_based)

    @internal
    def notices(self, worker_index: int, env_index: int) -> Notices:
        """Where one copy's warnings go. Only the first speaks, since the others may be in other processes."""
        return Notices(self.label, silent=True) if worker_index or env_index else self._notices

    @property
    @internal
    def evaluation_params(self) -> dict[str, object]:
        """The env params that evaluation sets."""
        return {"serves_ball": True} if self._source.is_breakout(self.kwargs) else {}

    @internal
    def reporting_to(self, notices: Notices) -> EnvFactory:
        """The same env, with its warnings going elsewhere."""
        other = copy.copy(self)
        other._notices = notices
        return other

    @internal
    def singly(self) -> EnvFactory:
        """The factory for envs that are stepped alone, which is faster without a vector env."""
        single = copy.copy(self)
        single.native_vector = False
        return single

    @internal
    def make(
        self, count: int, *, worker_index: int = 0, first_env_index: int = 0, restarts: EnvRestarts | None = None
    ) -> VectorEnv:
        """Makes `count` copies that step together. With `restarts`, one that raises is made again."""
        env = self._make(count, worker_index, first_env_index)
        env.restarts = restarts
        try:
            return ObservePrevious(env) if self.observe_previous else env
        except BaseException:
            env.close()
            raise

    @property
    @internal
    def only_vector(self) -> bool:
        """Whether the env comes only as a vector env."""
        return self._source.only_vector

    @internal
    def make_single(self, worker_index: int, env_index: int) -> object:
        """One ordinary env, as its maker returns it, but with the masks of an `action_masks()` in its infos."""
        notices = self.notices(worker_index, env_index)
        env = self._source.single(EnvRequest(self.kwargs, notices, worker_index, env_index))
        warn_of_wrappers(env, self._source.settings(self.kwargs), notices)
        if not isinstance(env, gym.Env):
            return env
        self._made_jax_env = isinstance(env, GymnasiumView)
        if self.wrappers and self.native_vector and isinstance(env.unwrapped, GymnasiumView):
            problem = (
                "wrappers are Python code, so this JaxEnv takes one call for each step of each copy, which is slow"
            )
            notices.warn("compiled", problem, "To keep it compiled, do their work in a JaxEnv of your own.")
        self._warn_of_other_spaces(env)
        return with_method_masks(env, notices)

    @internal
    def make_multi_agent(self, worker_index: int, env_index: int) -> MultiAgentEnv:
        """One of PettingZoo's envs, of either kind."""
        return as_multi_agent(self.make_single(worker_index, env_index), self.notices(worker_index, env_index))

    @internal
    def make_vector(self, count: int, worker_index: int) -> gym.vector.VectorEnv:
        """The env's own vector form."""
        notices = self.notices(worker_index, 0)
        env = self._source.vector(count, EnvRequest(self.kwargs, notices, worker_index))
        if not isinstance(env, gym.vector.VectorEnv) or env.num_envs != count:
            getattr(env, "close", lambda: None)()
            raise ConfigError(f"{self.label} takes num_envs, so it must return a vector env of that many envs")
        warn_of_wrappers(env, self._source.settings(self.kwargs), notices)
        return ServeBall(env) if self._source.is_breakout(self.kwargs) else env

    def _warn_of_other_spaces(self, env: gym.Env) -> None:
        first = vars(self).get("own_spaces")  # It is there once the first copy has been looked at.
        if first is not None and (own := Spaces(env.observation_space, env.action_space)) != first:
            problem = f"one copy has {own}, but the policy is made for the first copy's {first}"
            self._notices.warn("spaces", problem, "Give every copy the same spaces.")

    def _make(self, count: int, worker_index: int, first_env_index: int) -> VectorEnv:
        notices = self.notices(worker_index, first_env_index)
        if self.only_vector or (self.native_vector and self._source.has_native_vector(self.kwargs)):
            try:
                return GymnasiumVector(lambda: self.make_vector(count, worker_index), notices, self.info_fields)
            except TypeError:  # The ordinary env may take arguments that its vector form lacks.
                if self.only_vector:
                    raise
        return EnvList(
            lambda index: self.make_single(worker_index, first_env_index + index), count, notices, self.info_fields
        )

    def __repr__(self) -> str:
        return str(self.label)


EnvLike: TypeAlias = EnvFactory | str | Callable[..., object]


def as_factory(env: EnvLike) -> EnvFactory:
    return env if isinstance(env, EnvFactory) else EnvFactory(env)
