"""Draws a plan without starting it: as text, as a Mermaid flowchart, and as HTML for notebooks."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterator, Sequence

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.inspect.outline import Box, Place, outline
from flowrl.dataflow.plan.step import Stages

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
    plan = outline(stages, executor)
    lines = list(_text_lines(plan.boxes, None))
    if plan.resources:
        width = max(len(name) for name, _ in plan.resources)
        lines += ["resources", *(f"  {name:{width}}  {description}" for name, description in plan.resources)]
    return "\n".join(lines)


def _text_lines(boxes: Sequence[Box], place: Place | None) -> Iterator[str]:
    for box in boxes:
        if box.merges:
            for index, (name, inner) in enumerate(box.branches.items()):
                yield f"{'├' if index else '┌'}─ {name}"
                yield from (f"│  {line}" for line in _text_lines(inner, None))
            yield "▼"
        if box.place != place:
            place = box.place
            yield f"on {place.label}"
        yield f"  {box.name}{box.detail}"
        if not box.merges:
            for number, (name, inner) in enumerate(box.branches.items(), 1):
                corner, side = "└ " if number == len(box.branches) else "├│"
                yield f"  {corner}─ {name}"
                yield from (f"  {side} {line}" for line in _text_lines(inner, place))


def to_mermaid(stages: Stages, executor: Executor | None = None) -> str:
    """A flowchart with one frame for each place."""
    plan = outline(stages, executor)
    nodes: dict[Place, list[str]] = {}
    edges: list[str] = []
    numbers = itertools.count()

    def add(boxes: Sequence[Box], tails: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Tails are the nodes that feed the next stage, each with its edge's label."""
        for box in boxes:
            if box.merges:
                tails = tails + [(tail, key) for key, inner in box.branches.items() for tail, _ in add(inner, [])]
            node = f"s{next(numbers)}"
            detail = f"<br/>{_for_mermaid(text)}" if (text := _second_line(box)) else ""
            nodes.setdefault(box.place, []).append(f'{node}["<b>{_for_mermaid(box.name)}</b>{detail}"]')
            for tail, label in tails:
                edges.append(f'{tail} -->|"{_for_mermaid(label)}"| {node}' if label else f"{tail} --> {node}")
            tails = [(node, "")]
            if box.branches and not box.merges:
                tails = [tail for key, inner in box.branches.items() for tail in add(inner, [(node, key)])]
        return tails

    last = add(plan.boxes, [])[-1][0]
    lines = []
    for index, (place, members) in enumerate(nodes.items()):
        colour = _COLOURS[place.kind]
        lines += [f'subgraph p{index}["{_for_mermaid(place.label)}"]', *(f"  {node}" for node in members), "end"]
        lines.append(f"style p{index} fill:{colour}22,stroke:{colour}")
    lines += edges
    if plan.resources:
        listed = "".join(f"<br/>{_for_mermaid(f'{name}: {text}')}" for name, text in plan.resources)
        lines += [f'resources["<b>resources</b>{listed}"]', "style resources fill:none,stroke-dasharray:4"]
        lines.append(f"{last} ~~~ resources")
    settings = '%%{init: {"flowchart": {"wrappingWidth": 400, "rankSpacing": 24}}}%%'
    return "\n".join([settings, "flowchart TD", *(f"  {line}" for line in lines)])


def _for_mermaid(text: str) -> str:
    return _MERMAID_SYNTAX.sub(lambda match: f"#{ord(match[0])};", text)


def to_html(stages: Stages, executor: Executor | None = None) -> str:
    """One element with inline styles only: no script, style sheet or link."""
    plan = outline(stages, executor)
    resources = "".join(_div("", f"<b>{html.escape(name)}</b> {html.escape(text)}") for name, text in plan.resources)
    if resources:
        style = "margin-top:12px;padding:6px 10px;border:1px dashed #8a8f98;border-radius:8px;font-size:12px"
        resources = _div(style, _div("opacity:.75", "resources") + resources)
    drawing = _div(f"{_COLUMN}width:max-content", _html_chain(plan.boxes) + resources)
    page = _div("font:13px/1.4 system-ui,sans-serif;overflow-x:auto;padding:4px;text-align:left", drawing)
    return page.encode("ascii", "xmlcharrefreplace").decode()  # Saved as a file, it declares no encoding.


def _html_chain(boxes: Sequence[Box]) -> str:
    """A frame for each stretch of stages in one place, with the branches that merge above it."""
    stretches: list[list[Box]] = []
    for box in boxes:
        if box.merges or not stretches or stretches[-1][0].place != box.place:
            stretches.append([])
        stretches[-1].append(box)
    parts = []
    for stretch in stretches:
        first = stretch[0]
        if first.merges:
            parts.append(_html_branches({key: _html_chain(inner) for key, inner in first.branches.items()}))
        colour = _COLOURS[first.place.kind]
        title = _div("font-size:12px;opacity:.75;margin-bottom:4px", f"on {html.escape(first.place.label)}")
        style = f"{_COLUMN}padding:6px 10px 10px;border:1px solid {colour};border-radius:8px;background:{colour}1f"
        parts.append(_div(style, title + _html_stages(stretch)))
    return _with_arrows(parts)


def _html_stages(boxes: Sequence[Box]) -> str:
    parts = []
    for box in boxes:
        detail = _div("font:12px ui-monospace,monospace;opacity:.8", html.escape(_second_line(box)))
        style = f"padding:4px 10px;border:{_LINE};border-radius:5px;text-align:center;background:#8a8f981a"
        parts.append(_div(style, f"<b>{html.escape(box.name)}</b>{detail}"))
        if box.branches and not box.merges:
            parts.append(_html_branches({key: _html_stages(inner) for key, inner in box.branches.items()}))
    return _with_arrows(parts)


def _html_branches(branches: dict[str, str]) -> str:
    """Columns side by side, each with a line down to the bar that joins them."""
    stem = _div(f"flex:1;min-height:10px;align-self:center;border-left:{_LINE}", "")
    title = "text-align:center;font-style:italic;margin-bottom:3px"
    columns = (_div(f"{_COLUMN}flex:auto", _div(title, html.escape(k)) + inner + stem) for k, inner in branches.items())
    return _div(f"display:flex;gap:16px;border-bottom:{_LINE}", "".join(columns))


def _with_arrows(parts: Sequence[str]) -> str:
    return _div("text-align:center;line-height:18px;opacity:.7", "&darr;").join(parts)


def _div(style: str, content: str) -> str:
    return f'<div style="{style}">{content}</div>' if style else f"<div>{content}</div>"


def _second_line(box: Box) -> str:
    return box.detail[1:-1] if box.detail.startswith("(") else box.detail.removeprefix(" = ")
