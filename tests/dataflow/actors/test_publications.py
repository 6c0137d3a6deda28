import pytest

from flowrl import Aggregate, AsyncGather, ConfigError, Operator, SyncGather, Take, Tap
from flowrl.testing import run_plan
from tests.dataflow.parts import Numbered, group


class News(Operator):
    def process(self, item):
        yield self.context.published("news")


def at_items(actions):
    """Calls `actions[n]` as item n passes."""
    passed = []
    return Tap(lambda item: (actions.get(len(passed), list)(), passed.append(item)))


def test_an_actors_own_value_holds_for_its_replacement_and_until_the_next_for_all():
    actors = group(2)
    actions = {
        0: lambda: actors.publish("news", "all"),
        1: lambda: actors.publish("news", "own", index=1),
        3: lambda: actors.replace(1, 0, "it was lost"),
        5: lambda: actors.publish("news", "all again"),
        7: lambda: actors.replace(1, 1, "it was lost"),
    }
    seen = run_plan(Numbered(actors) | News() | SyncGather() | at_items(actions) | Take(10))
    assert seen == [None, None, "all", "own", "all", "own", *["all again"] * 4]


def test_an_own_value_reaches_its_actor_by_way_of_an_aggregator_also_after_that_is_lost():
    actors = group(2)
    plan = Numbered(actors) | News() | Aggregate(actors, count=1) | AsyncGather(1)
    plan = plan | at_items({0: lambda: actors.publish("news", "own", index=1)}) | Take(4)
    assert run_plan(plan, order=["aggregators[0]", "kill aggregators[0]"]) == [None, None, None, "own"]


@pytest.mark.parametrize("index", [-1, 2, "0"])
def test_a_value_for_an_actor_that_does_not_exist_is_refused(index):
    with group(2) as actors, pytest.raises(ConfigError, match="an actor's index"):
        actors.publish("news", 1, index=index)
