import re
from html.parser import HTMLParser

import pytest

from flowrl import (
    Actors,
    AsyncGather,
    Chunk,
    Concurrently,
    Fork,
    Map,
    ParallelCalls,
    Placement,
    Prefetch,
    RoundRobin,
    Stream,
    SyncGather,
    Take,
    WiringError,
    start,
    train,
)
from flowrl.dataflow.inspect.drawing import to_html, to_mermaid, to_text


class Untouchable(Actors):
    def start(self):
        pytest.fail("drawing started a resource")


def calls(**options):
    return ParallelCalls(Untouchable(int, count=3, **options), "bit_length")


@pytest.fixture
def plan():
    forked = calls(placement=Placement(gpus=1)) | Fork(x=Map(abs) | Map(str), y=Chunk(2))
    return Concurrently(a=forked | AsyncGather() | Prefetch(), b=range(3), schedule=RoundRobin(a=2)) | Take(5)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.texts.append(data)


def test_text_shows_branches_names_places_and_resources(plan):
    assert str(plan).splitlines() == [
        "┌─ a",
        "│  on actors: 3 actors on ray, gpus=1",
        "│    a/ParallelCalls(actors, 'bit_length')",
        "│    a/Fork(x, y)",
        "│    ├─ x",
        "│    │   a/Fork/x/Map(abs)",
        "│    │   a/Fork/x/Map_2 = Map(str)",
        "│    └─ y",
        "│        a/Fork/y/Chunk(2)",
        "│  on the thread of a/Prefetch",
        "│    a/AsyncGather()",
        "│  on the driver",
        "│    a/Prefetch()",
        "├─ b",
        "│  on the driver",
        "│    b/Source(range(0, 3))",
        "▼",
        "on the driver",
        "  Concurrently(RoundRobin(a=2))",
        "  Take(5)",
        "resources",
        "  actors  Untouchable, 3 actors on ray, gpus=1",
    ]


def test_mermaid_has_an_edge_wherever_items_flow(plan):
    chart = plan.to_mermaid()
    names = dict(re.findall(r'(s\d+)\["<b>(.*?)</b>', chart))
    edges = {(names[a], label, names[b]) for a, label, b in re.findall(r'(s\d+) -->(?:\|"(.*)"\|)? (s\d+)', chart)}
    assert edges == {
        ("a/ParallelCalls", "", "a/Fork"),
        ("a/Fork", "x", "a/Fork/x/Map"),
        ("a/Fork/x/Map", "", "a/Fork/x/Map_2"),
        ("a/Fork", "y", "a/Fork/y/Chunk"),
        ("a/Fork/x/Map_2", "", "a/AsyncGather"),
        ("a/Fork/y/Chunk", "", "a/AsyncGather"),
        ("a/AsyncGather", "", "a/Prefetch"),
        ("a/Prefetch", "a", "Concurrently"),
        ("b/Source", "b", "Concurrently"),
        ("Concurrently", "", "Take"),
    }
    assert re.search(r'subgraph p\d\["the thread of a/Prefetch"\]\n.*a/AsyncGather.*\n +end', chart)


def test_html_shows_every_stage_and_needs_nothing_else(plan):
    page = Page(plan._repr_html_())
    assert {*plan.stage_names, "RoundRobin(a=2)", "on actors: 3 actors on ray, gpus=1"} <= set(page.texts)
    assert page.tags == {"div", "b", "style"}


def test_a_prefetch_after_inline_actors_has_no_thread():
    assert "thread" not in str(calls(executor="inline") | AsyncGather() | Prefetch())


def test_each_prefetch_has_the_stages_since_the_one_before():
    lines = str(Stream("a") | Prefetch() | Prefetch()).splitlines()
    assert lines[::2] == ["on the thread of Prefetch", "on the thread of Prefetch_2", "on the driver"]


def test_an_earlier_runs_executor_does_not_stick():
    plan = ParallelCalls(Actors(int, count=1), "bit_length") | SyncGather() | Take(1)
    train(plan, executor="inline", progress=False)
    assert "1 actor on ray" in str(plan)


@pytest.mark.parametrize("draw", [to_text, to_mermaid, to_html])
@pytest.mark.parametrize(
    "miswired",
    [
        lambda: calls() | Map(str),
        lambda: Stream("a") | SyncGather(),
        lambda: (calls() | SyncGather()).remove("ParallelCalls"),
        lambda: (calls() | SyncGather()).insert_before("SyncGather", Prefetch()),
        lambda: Concurrently(a=calls() | SyncGather(), same_name=calls() | SyncGather()),
    ],
)
def test_a_miswired_plan_is_drawn_whole(draw, miswired):
    plan = miswired()
    with pytest.raises(WiringError):
        plan.check()
    assert all(name in draw(plan.stages) for name in plan.stage_names)


def test_users_text_is_escaped():
    name = '<script>"] --> x\n%%'
    plan = Concurrently(**{name: calls(name=name) | Map(str).named(name) | SyncGather()})
    assert Page(to_html(plan.stages)).tags == {"div", "b", "style"}
    chart = plan.to_mermaid()
    assert ("<script" in chart, chart.count("-->"), chart.count("%%")) == (False, 3, 2)
    assert not any(line.startswith("%%") for line in str(plan).splitlines())


@pytest.mark.parametrize("name", ["fa:fa-bug", "[a](b)", "www.example.com", "- a", "1. a", "**a**", "`a`", "$$a$$"])
def test_no_name_is_taken_for_mermaids_icons_links_or_markdown(name):
    chart = Concurrently(**{name: "a"}).to_mermaid()
    assert name not in chart
    assert f'|"{name}"|' in re.sub(r"#(\d+);", lambda match: chr(int(match[1])), chart)


def test_control_characters_do_not_reach_the_terminal():
    name = "a\x1b[2J\rb"
    source = ParallelCalls(Actors(int, count=2, name=name, executor="inline"), "bit_length")
    with start(source | Map(str).named(name) | SyncGather().named(name)) as run:
        for _ in range(6):
            next(run)
        for text in (str(run.profile()), run.waiting()):
            assert r"a\x1b[2J\rb" in text
            assert text.replace("\n", "").isprintable()
