"""Finding a stage by name, and making a changed copy of a plan."""

from __future__ import annotations

from collections.abc import Iterable

from flowrl.dataflow.plan.step import Composite, Stages, Step, as_written, locate, name_steps, not_an_operator, unchain
from flowrl.errors import WiringError, suggest

_NO_STEP = Composite()


def resolve(name: str, full_names: Iterable[str]) -> str:
    """The one full name that is `name` or ends in it."""
    names = list(full_names)
    matches = [name] if name in names else [full for full in names if full.endswith(f"/{name}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise WiringError(f"several stages are named {name!r}; choose from {', '.join(matches)}")
    candidates = names if "/" in str(name) else [full.rpartition("/")[2] for full in names]
    raise WiringError(f"the plan has no stage {name!r}; {suggest(str(name), candidates)}")


def splice(stages: Stages, name: str, *, before: Step = _NO_STEP, after: Step = _NO_STEP, keep: bool = True) -> Stages:
    """A copy with steps before or after the named stage, and with or without that stage."""
    for step in (before, after):
        if not isinstance(step, Step):
            raise not_an_operator(step)
    sites = {site.name: site for site in as_written(locate(stages))}
    site = sites[resolve(name, sites)]
    old, index = site.branch.stages, site.index
    earlier, kept, later = old[:index], old[index : index + 1] if keep else (), old[index + 1 :]
    beside = earlier + kept + later
    edited = earlier + name_steps(unchain(before), beside) + kept + name_steps(unchain(after), beside) + later
    if not edited:
        raise WiringError(f"{site.name} is the only stage of its branch, and cannot be removed")
    return site.branch.plan_with(edited)
