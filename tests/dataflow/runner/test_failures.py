import json
import threading

import pytest

from flowrl import (
    Actors,
    AsyncGather,
    Concurrently,
    ConfigError,
    Fork,
    Map,
    Operator,
    ParallelCalls,
    StageError,
    Stream,
    SyncGather,
)
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.inline import InlineExecutor
from tests.dataflow.parts import Logged, Numbered, Uses, group

ERRORS = [ValueError, StopIteration]


def raising(kind, where):
    class Broken(Operator):
        def setup(self, context):
            self.the_users_helper("setup")

        def process(self, item):
            self.the_users_helper("process")
            return [item]

        def flush(self):
            self.the_users_helper("flush")
            yield from ()

        def the_users_helper(self, doing):
            if doing == where and self.context.shard != 0:
                raise kind("on purpose")

    return Broken()


@pytest.mark.parametrize("where", ["setup", "process", "flush"])
@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_on_the_driver_names_the_stage_and_shows_only_the_users_frames(kind, where):
    with pytest.raises(StageError) as caught:
        list(Concurrently(a=[1] | Fork(b=raising(kind, where))))
    error = caught.value
    assert str(error).startswith(f"a/Fork/b/Broken failed: {kind.__name__}: on purpose\n")
    assert "in the_users_helper" in str(error)
    assert "pipeline.py" not in str(error)
    assert (error.stage, error.actor, type(error.error), error.__cause__) == (
        "a/Fork/b/Broken",
        None,
        kind,
        error.error,
    )


@pytest.mark.parametrize("executor", ["inline", "ray"])
def test_an_error_on_an_actor_also_names_the_actor(executor, request):
    with group(2, request.getfixturevalue("ray") if executor == "ray" else executor) as actors:
        for kind in ERRORS:
            for where, gather in [("setup", SyncGather()), ("process", AsyncGather()), ("flush", AsyncGather())]:
                with pytest.raises(StageError) as caught:
                    list(Numbered(actors, [2, 2]) | raising(kind, where) | gather)
                assert str(caught.value).startswith(f"Broken on actors[1] failed: {kind.__name__}: on purpose\n")
                assert "in the_users_helper" in str(caught.value)
                assert (caught.value.actor, type(caught.value.error)) == ("actors[1]", kind)
        assert actors.restarts == 0


def test_whatever_cannot_be_pickled_is_traced_to_its_stage_or_group(ray):
    def fail(item):
        raise ValueError("with a lock", threading.Lock())

    with group(1, ray) as actors:
        with pytest.raises(StageError, match=r"Map on actors\[0\] failed: ValueError: \('with a lock'") as caught:
            list(Numbered(actors) | Map(fail) | SyncGather())
        assert caught.value.error is None
        assert "in fail" in str(caught.value.__cause__)
        with pytest.raises(StageError, match=r"(?s)^SyncGather failed: actors\[0\] could not send.*lock.*picklable"):
            list(Numbered(actors) | Map(lambda _: threading.Lock()) | SyncGather())
        lock = threading.Lock()
        actors.publish("goal", lambda: lock)
        with pytest.raises(ConfigError, match=r"^actors: the value published as 'goal' cannot be sent.*lock"):
            list(Numbered(actors) | SyncGather())
    with pytest.raises(ConfigError, match=r"^actors: what makes its objects.* cannot be sent.*lock"):
        Actors(lambda index: lock, count=1).__enter__()


def test_an_error_in_a_stages_call_of_an_actor_names_both():
    actors = group(1)
    with pytest.raises(StageError, match=r"^Ask failed: __floordiv__\(\) on actors\[0\] failed: Zero") as caught:
        list([0] | Uses(actors) | Map(lambda n: actors.call_all("__floordiv__", n)).named("Ask"))
    error = caught.value
    assert (error.stage, error.actor, type(error.error)) == ("Ask", "actors[0]", ZeroDivisionError)


def test_a_group_that_fails_before_it_has_actors_shows_its_own_error():
    class Unready(ActorGroup):
        def start(self):
            raise OSError("no licence")

    with pytest.raises(OSError, match="no licence"):
        list(Numbered(Unready("actors", count=1, executor=InlineExecutor())) | SyncGather())


def test_a_source_that_raises_stop_iteration_does_not_end_the_plan_as_if_finished():
    def items():
        yield next(iter(()))

    with pytest.raises(StageError, match="Source failed: StopIteration"):
        list(Stream(items()))
    with pytest.raises(StageError, match=r"ParallelCalls on actors\[0\] failed: StopIteration"):
        list(ParallelCalls(Actors(lambda _: iter([1]), count=1, executor="inline"), "__next__") | SyncGather())


def test_an_env_that_raises_fails_the_run_with_its_own_traceback():
    from flowrl import ActorCritic, ParallelRollouts, Policy, RolloutWorkers
    from flowrl.testing import PROBES

    class BrokenEnv(PROBES["constant_reward"]):
        def step(self, action):
            raise StopIteration

    workers = RolloutWorkers(BrokenEnv, Policy(BrokenEnv, ActorCritic))
    plan = ParallelRollouts(workers, fragment_length=2) | SyncGather()
    with pytest.raises(StageError, match=r"(?s)ParallelRollouts on workers\[0\] failed: StopIteration.*in step"):
        list(plan)


def test_an_error_inside_a_library_leads_with_the_users_call_of_it():
    with pytest.raises(StageError) as caught:
        list(Map(lambda text: json.loads(text))(["{"]))
    assert "test_failures.py" in str(caught.value)
    assert "decoder.py" not in str(caught.value)


def test_an_error_with_no_frame_of_the_users_shows_the_librarys_and_not_the_runners():
    with pytest.raises(StageError) as caught:
        list(Map(json.JSONDecoder().raw_decode)(["{"]))
    assert "decoder.py" in str(caught.value)
    assert "generic.py" not in str(caught.value)


def test_an_actor_that_cannot_be_built_fails_the_start():
    actors = Actors(lambda index: 1 / (index - 1), count=2, executor="inline")
    with pytest.raises(StageError, match=r"start-up on actors\[1\] failed: ZeroDivisionError"):
        list(ParallelCalls(actors, "hex") | SyncGather())
    assert not actors.running


@pytest.mark.parametrize("ending", ["finish", "break", "raise", "setup"])
def test_resources_close_in_reverse_however_the_run_ends(ending):
    log = []
    plan = Stream([1, 2]) | Uses(Logged("outer", log, holds=Logged("inner", log)))
    if ending in ("raise", "setup"):
        with pytest.raises(StageError):
            list(plan | raising(ValueError, "setup" if ending == "setup" else "process"))
    else:
        for _ in plan:
            if ending == "break":
                break
    assert log == ["start inner", "start outer", "close outer", "close inner"]


@pytest.mark.parametrize(("fails_in", "last"), [("start", []), ("close", ["start c", "close c"])])
def test_one_resources_failure_leaves_none_running(fails_in, last):
    log = []
    resources = Logged("a", log), Logged("b", log, fails_in=fails_in), Logged("c", log)
    with pytest.raises(OSError, match=f"b cannot {fails_in}"):
        list(Stream([1]) | Uses(*resources))
    assert log == ["start a", "start b", *last, "close b", "close a"]
    assert not any(resource.running for resource in resources)


def test_a_with_block_keeps_a_resource_across_runs():
    log = []
    with Logged("kept", log) as kept:
        assert list(Uses(kept)([1])) + list(Uses(kept)([2])) == [1, 2]
        assert log == ["start kept"]
    assert log == ["start kept", "close kept"]


def test_actors_objects_are_closed_with_the_run():
    closed = []

    class Closes(int):
        def close(self):
            closed.append(self)

    for _ in Numbered(Actors(Closes, count=2, executor="inline")) | AsyncGather():
        break
    assert closed == [0, 1]
