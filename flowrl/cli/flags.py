"""Makes flags from the fields of config classes, with their help in groups and with hints for wrong ones."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import enum
import functools
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from flowrl.cli.registry import find_plan, registered
from flowrl.errors import ConfigError
from flowrl.runs.config.base import REQUIRED, Field, config_fields, default_of, field_types, read_setting
from flowrl.runs.config.scalars import Annotation, Settings, Value
from flowrl.runs.config.values import choices_of, is_flag, is_sequence, main_type

_METAVARS: dict[object, str] = {int: "N", float: "X", dict: "MAPPING", Mapping: "MAPPING"}
_CLOSE = 0.7
"""Among a hundred names, one nearly always shares half of its letters with any word."""


MOST_USED = "most used"
_GROUPS = {
    MOST_USED: "env stop_return stop_env_steps run_dir resume seed num_workers envs_per_worker learning_rate",
    "the algorithm": """
        gamma n_step gae_lambda q_lambda standardize_advantages value_weight clip kl_weight kl_target max_rho max_c
        double quantiles dropped_quantiles rescale_values target_every_updates target_tau target_noise target_noise_clip
        actor_every_updates head beta max_weight expectile conservative_weight action_samples q_weight""",
    "the league": """
        main_agents main_exploiters league_exploiters snapshot_win_rate snapshot_games snapshot_every_updates""",
    "stopping": "stop_updates stop_seconds",
    "the env": "env_kwargs wrappers native_vector observe_previous info_fields on_env_error",
    "sampling": "fragment_length max_in_flight broadcast_every_updates",
    "the network": """
        hidden_sizes critic_hidden_sizes critics dueling cnn memory memory_size sequence_length burn_in""",
    "learning": """
        batch_rows batch_size epochs minibatches ppo_batch_rows ppo_epochs ppo_minibatches updates_per_sample
        decay_updates final_learning_rate max_gradient_norm normalize_obs normalize_rewards clip_rewards""",
    "replay": """
        capacity warmup_rows rows_per_env_step num_shards priority_alpha priority_beta hindsight hindsight_strategy
        hindsight_share dataset dataset_share""",
    "exploration": """
        entropy_weight initial_std epsilon_start epsilon_end epsilon_env_steps epsilon_base epsilon_alpha noisy
        action_noise temperature temperature_rate target_entropy""",
    "evaluation": "eval_every_updates eval_episodes eval_workers",
    "saving and reports": """
        init_from checkpoint_every_s keep_checkpoints checkpoint_replay report_every_s info_keys progress trace""",
    "many agents": "policies policy_cache global_state",
    "machines": """
        executor address worker_cpus worker_resources num_learners cpus_per_learner resources_per_learner
        compiled_in_driver strict_placement placement_wait_s timeout_s max_restarts save_every_updates""",
    "GPUs": "num_devices bfloat16 prefetch_batches gpus_per_learner learner_gpus worker_gpus act_on_gpu",
    "remote envs": """
        remote_envs remote_envs_per_actor remote_min_batch remote_wait_s env_cpus env_gpus env_resources""",
}
"""The built-in settings by their group in the help, both in the order in which the help shows them."""


class Setting(NamedTuple):
    """A config's field, with its type resolved."""

    field: Field
    kind: Annotation

    def read(self, name: str, value: object) -> Value:
        return read_setting(name, value, self.kind, self.field)


def settings_of(config_class: type) -> dict[str, Setting]:
    kinds = field_types(config_class)
    for name in kinds.keys() & {"config", "format_version", "help", "plan", "preset"}:
        raise ConfigError(f"{config_class.__name__}: a setting cannot be named {name!r}")
    return {field.name: Setting(field, kinds[field.name]) for field in config_fields(config_class)}


def in_groups(classes: Mapping[str, type]) -> dict[str, dict[str, Setting]]:
    """Sorts the settings of config classes into the groups of the help, of which only the first may be empty.

    A setting that is not built in goes under its class's title, right after the most used ones. Where several classes
    have a name, the first class's setting is taken.
    """
    groups: dict[str, dict[str, Setting]] = {title: {} for title in (MOST_USED, *classes, *_GROUPS)}
    places = {name: title for title, names in _GROUPS.items() for name in names.split()}
    built_in: dict[str, Setting] = {}
    seen: set[str] = set()
    for title, config_class in classes.items():
        for name, setting in settings_of(config_class).items():
            if name not in seen:
                (built_in if name in places and _is_built_in(setting, config_class) else groups[title])[name] = setting
                seen.add(name)
    if "dataset" in built_in and "num_workers" not in built_in:  # The plan learns from its dataset alone.
        groups[MOST_USED] = {name: built_in.pop(name) for name in ("dataset", "stop_updates") if name in built_in}
        places |= {"stop_env_steps": "stopping"}
    for name, title in places.items():
        if name in built_in:
            groups[title][name] = built_in[name]
    return {title: settings for title, settings in groups.items() if settings or title == MOST_USED}


def _is_built_in(setting: Setting, config_class: type) -> bool:
    """A user's field may have a built-in setting's name and another meaning. It then has other help, too."""
    ours = (base for base in config_class.__mro__ if base.__module__.partition(".")[0] in ("flowrl", "flowrl_plans"))
    explained = {(field.name, field.metadata.get("help")) for base in ours for field in config_fields(base)}
    return (setting.field.name, setting.field.metadata.get("help")) in explained


def take(settings: dict[str, Value], config_class: type) -> Settings:
    """Removes and returns those of the settings that a config class has."""
    return {name: settings.pop(name) for name in field_types(config_class) if name in settings}


def add_flag(add_argument: Callable[..., object], setting: Setting) -> None:
    """Adds a setting to a parser or a group. Its value stays as typed, and is left out if it is not given."""
    field, kind = setting
    default = default_of(field)
    shown = "Required." if default is REQUIRED else f"Default: {_show(default)}."
    explanation = field.metadata.get("help", "")
    if default is None and "By default" in explanation:  # It says what having no value leads to.
        shown = ""
    add = functools.partial(add_argument, default=argparse.SUPPRESS, dest=field.name)
    text = f"{explanation} {shown}".strip().replace("%", "%%")
    if is_flag(kind):
        add(as_flag(field.name), nargs="?", const=True, metavar="true|false", help=text)
        add(as_flag(f"no_{field.name}"), action="store_false", help=argparse.SUPPRESS)
    else:
        nargs = "*" if is_sequence(kind) else None
        add(as_flag(field.name), nargs=nargs, metavar=_metavar(kind), help=text)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def hint(name: str, known: Iterable[str], spelled: Callable[[str], str] = str) -> str:
    """Ends a message about an unknown setting with the plans that have it and a close name, if there are any."""
    name, hints = name[:200].lstrip("-").replace("-", "_").casefold(), []
    if plans := _plans_with(name):
        hints.append(f"it is a setting of {', '.join(plans)}")
    by_folded = {one.casefold(): one for one in sorted(known)}
    longer = sorted((one for one in by_folded if f"_{name}_" in f"_{one}_"), key=len)
    if close := longer or difflib.get_close_matches(name, by_folded, n=1, cutoff=_CLOSE):
        hints.append(f"did you mean {spelled(by_folded[close[0]])!r}?")
    return "; ".join(hints) or "--help lists the settings"


def _plans_with(name: str) -> list[str]:
    """Only packages that are already imported are asked, since another may take long to load."""
    found = []
    for plan, point in registered().items():
        with contextlib.suppress(Exception):  # A broken plan must not hide the user's mistake.
            if point.module.partition(".")[0] in sys.modules and name in field_types(find_plan(plan).config_class):
                found.append(plan)
    return found


def _metavar(kind: Annotation) -> str:
    kind = main_type(kind)
    if is_sequence(kind) and typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    return "|".join(choices_of(kind)) or _METAVARS.get(typing.get_origin(kind) or kind, "TEXT")


def _show(value: object) -> str:
    """A default, as it would be typed."""
    if isinstance(value, tuple | list):
        return " ".join(map(_show, value)) or "empty"
    if isinstance(value, enum.Enum):
        return value.name
    return str(value).lower() if value is None or isinstance(value, bool) else str(value).removesuffix(".0") or "empty"
