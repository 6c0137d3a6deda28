"""Draws a plan without starting it: as text, as a Mermaid flowchart, and as HTML for notebooks."""

from __future__ import annotations

import functools
import html
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.inspect.outline import Outline, Place, detail, one_line
from flowrl.dataflow.plan.schedules import Merge
from flowrl.dataflow.plan.step import Branch, Site, Stages

# Translucent tints, with the page's own text colour, suit both light and dark themes.
_COLOURS = {"driver": "#8a8f98", "thread": "#d9922e", "actors": "#3b8eea"}
_COLUMN = "display:flex;flex-direction:column;"
_LINE = "1px solid #8a8f98"
_MERMAID_SYNTAX = re.compile(
    r"""
    [^\w ,.:=()/\[\]-] | \b_ | _\b  # Quotes, markup and emphasis.
    | :(?![ ]) | (?<=\])\( | (?<=www)\.  # Icons and links.
    | ^[ \d-]  # Lists and blocks of code.
    """,
    re.VERBOSE,
)


def to_text(stages: Stages, executor: Executor | None = None) -> str:
    """One line for each stage, in the order in which items pass, under the place where it runs."""
    plan = Outline(stages, executor)
    lines = list(_text_lines(plan, plan.trunk, None))
    if plan.resources:
        width = max(len(name) for name, _ in plan.resources)
        lines += ["resources", *(f"  {name:{width}}  {description}" for name, description in plan.resources)]
    return "\n".join(lines)


def _text_lines(plan: Outline, sites: Sequence[Site], place: Place | None) -> Iterator[str]:
    for site in sites:
        if merges := isinstance(site.step, Merge):
            for index, branch in enumerate(site.branches):
                yield f"{'├' if index else '┌'}─ {one_line(branch.name)}"
                yield from (f"│  {line}" for line in _text_lines(plan, branch.sites, None))
            yield "▼"
        if plan.place(site) != place:
            place = plan.place(site)
            yield f"on {place.label}"
        yield f"  {one_line(site.name)}{detail(site)}"
        for branch in () if merges else site.branches:
            corner, side = "└ " if branch is site.branches[-1] else "├│"
            yield f"  {corner}─ {one_line(branch.name)}"
            yield from (f"  {side} {line}" for line in _text_lines(plan, branch.sites, place))


def to_mermaid(stages: Stages, executor: Executor | None = None) -> str:
    """A flowchart with one frame for each place."""
    plan = Outline(stages, executor)
    nodes: dict[Place, list[str]] = {}
    edges: list[str] = []
    ids = {site: f"s{number}" for number, site in enumerate(plan.sites)}
    for site, node in ids.items():
        below = f"<br/>{_for_mermaid(text)}" if (text := _second_line(site)) else ""
        nodes.setdefault(plan.place(site), []).append(f'{node}["<b>{_for_mermaid(one_line(site.name))}</b>{below}"]')
        for earlier in site.inputs:
            label = _for_mermaid(one_line(_branch_between(earlier, site)))
            edges.append(f'{ids[earlier]} -->|"{label}"| {node}' if label else f"{ids[earlier]} --> {node}")
    lines = []
    for index, (place, members) in enumerate(nodes.items()):
        colour = _COLOURS[place.kind]
        lines += [f'subgraph p{index}["{_for_mermaid(place.label)}"]', *(f"  {node}" for node in members), "end"]
        lines.append(f"style p{index} fill:{colour}22,stroke:{colour}")
    lines += edges
    if plan.resources:
        listed = "".join(f"<br/>{_for_mermaid(f'{name}: {text}')}" for name, text in plan.resources)
        lines += [f'resources["<b>resources</b>{listed}"]', "style resources fill:none,stroke-dasharray:4"]
        lines.append(f"{ids[plan.sites[-1]]} ~~~ resources")
    settings = '%%{init: {"flowchart": {"wrappingWidth": 400, "rankSpacing": 24}}}%%'
    return "\n".join([settings, "flowchart TD", *(f"  {line}" for line in lines)])


def _branch_between(earlier: Site, site: Site) -> str:
    """The name of the branch that items enter from a `Fork`, or leave for a `Concurrently`, between two stages."""
    if site.branch.owner is earlier:
        return site.branch.name
    return next((branch.name for branch in earlier.branch.outwards() if branch.owner is site), "")


def _for_mermaid(text: str) -> str:
    return _MERMAID_SYNTAX.sub(lambda match: f"#{ord(match[0])};", text)


def to_html(stages: Stages, executor: Executor | None = None) -> str:
    """One element with inline styles only: no script, style sheet or link."""
    plan = Outline(stages, executor)
    resources = "".join(_div("", f"<b>{html.escape(name)}</b> {html.escape(text)}") for name, text in plan.resources)
    if resources:
        style = "margin-top:12px;padding:6px 10px;border:1px dashed #8a8f98;border-radius:8px;font-size:12px"
        resources = _div(style, _div("opacity:.75", "resources") + resources)
    drawing = _div(f"{_COLUMN}width:max-content", _html_chain(plan, plan.trunk) + resources)
    page = _div("font:13px/1.4 system-ui,sans-serif;overflow-x:auto;padding:4px;text-align:left", drawing)
    return page.encode("ascii", "xmlcharrefreplace").decode()  # Saved as a file, it declares no encoding.


def _html_chain(plan: Outline, sites: Sequence[Site]) -> str:
    """A frame for each stretch of stages in one place, with the branches that merge above it."""
    parts = []
    merge_at = next((site.index for site in sites if isinstance(site.step, Merge)), 0)  # Not 0 only if miswired.
    for (place, _), group in itertools.groupby(sites, lambda site: (plan.place(site), site.index < merge_at)):
        stretch = list(group)
        if isinstance(stretch[0].step, Merge):
            parts.append(_html_branches(stretch[0].branches, functools.partial(_html_chain, plan)))
        colour = _COLOURS[place.kind]
        title = _div("font-size:12px;opacity:.75;margin-bottom:4px", f"on {html.escape(place.label)}")
        style = f"{_COLUMN}padding:6px 10px 10px;border:1px solid {colour};border-radius:8px;background:{colour}1f"
        parts.append(_div(style, title + _html_stages(stretch)))
    return _with_arrows(parts)


def _html_stages(sites: Sequence[Site]) -> str:
    parts = []
    for site in sites:
        below = _div("font:12px ui-monospace,monospace;opacity:.8", html.escape(_second_line(site)))
        style = f"padding:4px 10px;border:{_LINE};border-radius:5px;text-align:center;background:#8a8f981a"
        parts.append(_div(style, f"<b>{html.escape(one_line(site.name))}</b>{below}"))
        if site.branches and not isinstance(site.step, Merge):
            parts.append(_html_branches(site.branches, _html_stages))
    return _with_arrows(parts)


def _html_branches(branches: Sequence[Branch], draw: Callable[[Sequence[Site]], str]) -> str:
    """Columns side by side, each with a line down to the bar that joins them."""
    stem = _div(f"flex:1;min-height:10px;align-self:center;border-left:{_LINE}", "")
    title = "text-align:center;font-style:italic;margin-bottom:3px"
    columns = (
        _div(f"{_COLUMN}flex:auto", _div(title, html.escape(one_line(branch.name))) + draw(branch.sites) + stem)
        for branch in branches
    )
    return _div(f"display:flex;gap:16px;border-bottom:{_LINE}", "".join(columns))


def _with_arrows(parts: Sequence[str]) -> str:
    return _div("text-align:center;line-height:18px;opacity:.7", "&darr;").join(parts)


def _div(style: str, content: str) -> str:
    return f'<div style="{style}">{content}</div>' if style else f"<div>{content}</div>"


def _second_line(site: Site) -> str:
    text = detail(site)
    return text[1:-1] if text.startswith("(") else text.removeprefix(" = ")
