"""Finding a stage by name, and making a changed copy of a plan."""

from __future__ import annotations

from collections.abc import Iterable

from flowrl.dataflow.operator import Chain, not_an_operator, unchain
from flowrl.dataflow.plan.step import Branching, Stage, Stages, Step, name_steps, walk
from flowrl.errors import WiringError, suggest

_NO_STEP = Chain()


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
    target = resolve(name, (full for full, _ in walk(stages)))

    def edit(branch: Stages, prefix: str) -> Stages:
        edited: list[Stage] = []
        for stage in branch:
            if prefix + stage.name == target:
                beside = tuple(other for other in branch if keep or other is not stage)
                edited += name_steps(unchain(before), beside)
                edited += [stage] if keep else ()
                edited += name_steps(unchain(after), beside)
            elif isinstance(step := stage.step, Branching):
                for key, inner in step._branches.items():
                    step = step._with_branch(key, edit(inner, step._prefix(prefix, stage.name, key)))
                edited.append(Stage(stage.name, step))
            else:
                edited.append(stage)
        if not edited:
            raise WiringError(f"{target} is the only stage of its branch, and cannot be removed")
        return tuple(edited)

    return edit(stages, "")
