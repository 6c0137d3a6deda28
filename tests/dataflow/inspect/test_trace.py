import collections
import itertools
import json
import threading
import time

import pytest

from flowrl import Actors, ConfigError, Map, ParallelCalls, Prefetch, Stream, SyncGather, Take
from flowrl.dataflow.inspect.trace import TraceFile
from flowrl.dataflow.runner.run import Run


def tracks_of(text):
    events = json.loads(text)
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)
    return tracks


def stages_by_track(plan, path):
    with TraceFile(path) as trace:
        list(Run(plan.stages, trace=trace).results())
    return {track: {span["name"] for span in spans} for track, spans in tracks_of(path.read_text()).items()}


def test_each_actor_has_a_track(tmp_path):
    plan = ParallelCalls(Actors(int, count=2, executor="inline"), "bit_length") | Map(str) | SyncGather() | Take(4)
    assert stages_by_track(plan, tmp_path / "t.json") == {
        "actors[0]": {"ParallelCalls", "Map"},
        "actors[1]": {"ParallelCalls", "Map"},
        "driver": {"SyncGather", "Take"},
    }


def test_each_thread_has_a_track(tmp_path):
    plan = Stream(range(3)) | Map(str).named('a "b"\\') | Prefetch()
    assert stages_by_track(plan, tmp_path / "t.json") == {"Prefetch": {"Source", 'a "b"\\'}, "driver": {"Prefetch"}}


def test_times_are_microseconds_and_spans_never_overlap(tmp_path):
    with TraceFile(tmp_path / "t.json") as trace:
        now = time.time()
        trace("driver", [("a", now + 1, 0.5), ("b", now + 1.499, 0.25), ("c", now + 3, 0.001)])
    a, b, c = tracks_of(trace.path.read_text())["driver"]
    assert [a["dur"], b["dur"], c["dur"], c["ts"] - a["ts"]] == pytest.approx([500_000, 249_000, 1000, 2e6], abs=1)
    assert b["ts"] == pytest.approx(a["ts"] + a["dur"], abs=1e-3)


def test_the_file_lacks_only_its_optional_bracket_at_any_moment(tmp_path):
    with TraceFile(tmp_path / "t.json") as trace:
        for count in range(1, 4):
            trace("driver", [("a", time.time(), 0.0)])
            assert len(tracks_of(trace.path.read_text() + "]")["driver"]) == count


def test_threads_lose_no_span(tmp_path):
    def add(track):
        for _ in range(200):
            trace(track, [("a", time.time(), 0.0)])

    with TraceFile(tmp_path / "t.json") as trace:
        threads = [threading.Thread(target=add, args=(name,)) for name in "wxyz"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert {track: len(spans) for track, spans in tracks_of(trace.path.read_text()).items()} == dict.fromkeys(
        "wxyz", 200
    )


def test_at_its_cap_it_warns_once_and_the_run_goes_on(tmp_path, caplog):
    with TraceFile(tmp_path / "t.json", max_bytes=2000) as trace:
        assert len(list(Run((itertools.count() | Take(100)).stages, trace=trace).results())) == 100
    assert 1000 < trace.path.stat().st_size <= 2000
    assert tracks_of(trace.path.read_text())["driver"]
    assert caplog.text.count("cap of 2,000 bytes") == 1


def test_it_replaces_an_earlier_trace_but_no_other_file(tmp_path):
    path = tmp_path / "t.json"
    stages_by_track(Stream("a") | Map(str), path)
    assert stages_by_track(Stream("a"), path) == {"driver": {"Source"}}
    path.write_text('[{"precious": 1}]')
    with pytest.raises(ConfigError, match="is not a trace"), TraceFile(path):
        pass
    assert path.read_text() == '[{"precious": 1}]'


@pytest.mark.parametrize(
    ("path", "reason"), [("no/t.json", "folder does not exist"), (".", "not a trace"), ("a\0", "null")]
)
def test_a_bad_path_is_a_config_error(tmp_path, path, reason):
    with pytest.raises(ConfigError, match=reason), TraceFile(tmp_path / path):
        pass


def test_misuse_is_explained(tmp_path):
    with pytest.raises(ConfigError, match="path"):
        TraceFile(True)
    with pytest.raises(ConfigError, match="with block"):
        TraceFile(tmp_path / "t.json")("driver", [])
