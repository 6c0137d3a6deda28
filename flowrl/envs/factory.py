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
    """The spaces of one env."""

    observation_space: Space
    action_space: Space


class _Agents(NamedTuple):
    spaces: dict[Agent, Spaces]
    state_space: Space | None
    turn_based: bool


@internal_attributes("info_fields", "wrappers")
class EnvFactory:
    """An env's description. Making one looks the name up, and makes no env.

    Args:
        env: A Gymnasium id, `"module:factory"`, or a class or function that returns an env, of
            Gymnasium's or PettingZoo's, or a `JaxEnv`. One that takes
            `num_envs` must return a Gymnasium vector env, in any autoreset mode. One that takes
            `worker_index` or `env_index` is told which worker it is on, and which of that worker's envs it is.
        kwargs: Passed to the env. Each copy of the env gets a deep copy of them.
        wrappers: Classes or functions, or their `"module:name"`, that each take an env and return one. The first is
            the innermost. They wrap each copy, or the whole of an env that comes only as a vector env.
        native_vector: Whether to use an id's own vector env, where it has one and there are no `wrappers`.
        observe_previous: Whether observations get the keys `previous_action` and `previous_reward`. One that
            is not a Dict then goes under the key `obs`.
        global_state: With many agents, whether observations likewise get the env's `state()`, as `global_state`.
        info_fields: The keys of each step's `info` that become float32 fields of the batch: `"cost"` for a number,
            and `"position:3"` or `"grid:2x4"` for an array. `batch.has_info[key]` marks the rows that had the key.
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
        """The spaces that a policy sees: the env's own, and what `observe_previous` adds."""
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
