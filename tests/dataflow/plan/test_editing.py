import pytest

from flowrl import Chunk, Concurrently, Fork, Map, Operator, Stream, SyncGather, Take, WiringError
from tests.dataflow.parts import Logged, Numbered, Uses, group

ADD_ONE, DOUBLE = Map(lambda n: n + 1).named("add_one"), Map(lambda n: 2 * n).named("double")
PLAN = Stream([1, 2]) | ADD_ONE


def test_each_edit_gives_a_changed_copy():
    assert list(PLAN.insert_before("add_one", DOUBLE)) == [3, 5]
    assert list(PLAN.insert_after("add_one", DOUBLE | DOUBLE)) == [8, 12]
    assert list(PLAN.replace("add_one", DOUBLE)) == [2, 4]
    assert list(PLAN.remove("add_one")) == [1, 2]
    assert list(PLAN) == [2, 3]


def test_edits_never_rename_the_other_stages():
    plan = Stream([1]) | Map(abs) | Map(str)
    assert plan.insert_before("Map", Map(int)).stage_names == ["Source", "Map_3", "Map", "Map_2"]
    assert plan.remove("Map").stage_names == ["Source", "Map_2"]
    assert plan.replace("Map", Map(int)).stage_names == plan.stage_names


def test_stages_in_branches_go_by_any_unique_ending():
    plan = Concurrently(a=[1] | Fork(x=ADD_ONE, y=DOUBLE | Take(9)), b=[10] | ADD_ONE)
    assert sorted(plan.replace("double", Map(lambda n: -n))) == [-1, 2, 11]
    assert sorted(plan.insert_after("b/add_one", DOUBLE)) == [2, 2, 22]
    assert sorted(plan.insert_before("x/add_one", DOUBLE)) == [2, 3, 11]
    with pytest.raises(WiringError, match="choose from a/Fork/x/add_one, b/add_one"):
        plan.remove("add_one")
    with pytest.raises(WiringError, match="only stage of its branch"):
        plan.remove("x/add_one")


def test_the_side_of_the_gather_decides_where_a_new_stage_runs():
    class Where(Operator):
        def process(self, item):
            yield self.context.shard

    plan = Numbered(group(2), [1, 1]) | SyncGather()
    assert list(plan.insert_before("SyncGather", Where())) == [0, 1]
    assert list(plan.insert_after("SyncGather", Where())) == [None, None]


def test_resources_follow_the_edits():
    inner = Logged("inner", [])
    outer = Logged("outer", [], holds=inner)
    plan = PLAN.insert_after("add_one", Uses(outer))
    assert plan.resources == {"inner": inner, "outer": outer}
    assert plan.remove("Uses").resources == {}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: PLAN.remove("add_on"), "did you mean 'add_one'"),
        (lambda: PLAN.replace("add_one", abs), r"wrap a function in Map\("),
        (lambda: PLAN.insert_after("add_one", Chunk), r"write Chunk\(\.\.\.\)"),
        (lambda: PLAN.replace("add_one", None), "must be operators, not NoneType"),
        (lambda: PLAN.insert_before("add_one", None), "must be operators, not NoneType"),
        (lambda: PLAN.insert_before("Source", DOUBLE).check(), "double: nothing feeds it"),
    ],
)
def test_a_bad_edit_is_refused(edit, message):
    with pytest.raises(WiringError, match=message):
        edit()
