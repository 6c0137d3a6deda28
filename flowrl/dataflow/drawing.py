"""Draws a plan without starting it."""

from __future__ import annotations

import html

from flowrl.dataflow.step import Stages, walk


def to_text(stages: Stages) -> str:
    return "\n".join(f"{name}: {step!r}" for name, step in walk(stages))


def to_mermaid(stages: Stages) -> str:
    raise NotImplementedError


def to_html(stages: Stages) -> str:
    return f"<pre>{html.escape(to_text(stages))}</pre>"
