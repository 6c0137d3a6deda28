"""Checkpoints under any path, and checkpoints and policies whose files are missing, unreadable or edited."""

import errno
import json
import os
import pathlib
import shutil
import tempfile
import zipfile
import zlib

import numpy as np
import pytest

import flowrl
from flowrl.runs.export.policy_file import PolicyFile
from flowrl.runs.files import write_atomically
from flowrl.runs.saving.checkpoints import find_checkpoint
from tests.runs.counting import Total, plan, train

V1 = pathlib.Path(__file__).parents[1] / "saved" / "v1"
POLICY = V1 / "prioritized/checkpoints/000001/policies/policy.flowrl"
NAMES = ["lr[0.1]", "*?{a,b}", "#%41 %", "a:b|c", "é日本\n\\'\"", os.fsdecode(b"\xff\xfe"), "a.__lock", "~nobody-here"]


@pytest.fixture(scope="module")
def saved_twice(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    train(plan(returns=[1, 9]), run_dir=run_dir, stop_updates=1)
    train(plan(returns=[1, 9]), run_dir=run_dir, stop_updates=2, resume=True)
    return run_dir


@pytest.fixture
def run_dir(saved_twice, tmp_path):
    return shutil.copytree(saved_twice, tmp_path / "run")


def resumed_total(run_dir):
    with flowrl.start(plan(), run_dir=run_dir, resume=True) as run:
        return run.resources["total"].value[0]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_run_that_was_moved_to_any_path_goes_on_there(run_dir, name, monkeypatch):
    monkeypatch.chdir(run_dir.parent)
    run_dir.rename(name)
    train(plan(), run_dir=name, resume=True, stop_updates=3)
    assert resumed_total(name) == 3


def test_a_released_checkpoint_opens_through_a_link_and_with_brackets_in_tmpdir(tmp_path, monkeypatch):
    moved = shutil.copytree(V1 / "prioritized", tmp_path / "".join(NAMES))
    (tmp_path / "link").symlink_to(moved)
    monkeypatch.setattr(tempfile, "tempdir", str(moved))
    np.testing.assert_equal(find_checkpoint(tmp_path / "link").arrays(), find_checkpoint(V1 / "prioritized").arrays())


def test_a_file_may_have_the_longest_name(tmp_path):
    write_atomically(tmp_path / ("a" * 255), b"x")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"x"]


def rewrite(path, edit):
    """Edits a manifest, and gives it the right checksum."""
    manifest = json.loads(path.read_text())
    del manifest["crc32"]
    edit(manifest)
    path.write_text(json.dumps({**manifest, "crc32": zlib.crc32(json.dumps(manifest, sort_keys=True).encode())}))


def make_folder(path):
    path.unlink()
    path.mkdir()


def make_loop(path):
    path.unlink()
    path.symlink_to(path)


MANIFESTS = {
    "missing": pathlib.Path.unlink,
    "folder": make_folder,
    "loop": make_loop,
    "not text": lambda path: path.write_bytes(b"\xff\xfe\x00"),
    "list": lambda path: path.write_text("[1]"),
    "null": lambda path: path.write_text("null"),
    "deep": lambda path: path.write_text("[" * 100_000),
    "infinite version": lambda path: path.write_text('{"format_version": Infinity}'),
    "no summary": lambda path: rewrite(path, lambda manifest: manifest.pop("summary")),
    "files as a list": lambda path: rewrite(path, lambda manifest: manifest.update(files=[])),
    "score as text": lambda path: rewrite(path, lambda manifest: manifest["summary"].update(score="9")),
    "odd policy": lambda path: rewrite(path, lambda manifest: manifest["summary"].update(policies={"a": 1})),
    "odd resource": lambda path: rewrite(path, lambda manifest: manifest["state"]["resources"].update(total=[])),
}


@pytest.mark.parametrize("damage", MANIFESTS)
def test_a_bad_manifest_is_named_whether_or_not_there_is_one_to_fall_back_on(run_dir, damage, caplog):
    newest = run_dir / "checkpoints/000002"
    MANIFESTS[damage](newest / "manifest.json")
    with pytest.raises(flowrl.ConfigError, match=r"000002 is damaged: manifest\.json"):
        find_checkpoint(newest)
    for best in (False, True):
        assert find_checkpoint(run_dir, best=best).path.name == "000001"
    assert caplog.text.count("000002 is damaged: manifest.json") == 2


@pytest.mark.parametrize("damage", [pathlib.Path.unlink, make_folder, make_loop, "unreadable"])
def test_every_other_file_is_named_too(run_dir, damage, monkeypatch):
    newest = find_checkpoint(run_dir)
    for name in reversed(newest.manifest["files"]):
        if damage == "unreadable":  # Permissions do not hold for root.
            monkeypatch.setattr(pathlib.Path, "open", refusing(newest.path / name))
        else:
            damage(newest.path / name)
        with pytest.raises(flowrl.ConfigError, match=f"000002 is damaged: {name} "):
            find_checkpoint(newest.path)
    assert resumed_total(run_dir) == 1


def refusing(refused, original=pathlib.Path.open):
    def open_unless_refused(path, *arguments, **options):
        if path == refused:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path, *arguments, **options)

    return open_unless_refused


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest.update(arrays=5),
        lambda manifest: manifest["state"]["resources"]["total"].update(state={"$": "Unknown", "value": {}}),
        lambda manifest: manifest["state"].update(monitor={}),
    ],
)
def test_a_state_that_was_edited_along_with_its_checksum_is_refused_in_one_line(run_dir, edit):
    rewrite(run_dir / "checkpoints/000002/manifest.json", edit)
    with pytest.raises(flowrl.ConfigError, match=r"000002( is damaged: |/)(arrays|manifest\.json) [^\n]*$"):
        resumed_total(run_dir)


def test_an_error_in_a_users_set_state_is_not_taken_for_damage(run_dir, monkeypatch):
    monkeypatch.setattr(Total, "set_state", lambda self, state: state["misspelt"])
    with pytest.raises(KeyError, match="misspelt"):
        resumed_total(run_dir)


@pytest.mark.parametrize("replace", [pathlib.Path.touch, lambda path: path.symlink_to("unmounted")])
def test_checkpoints_that_cannot_be_listed_are_no_fresh_start(run_dir, replace):
    shutil.rmtree(run_dir / "checkpoints")
    replace(run_dir / "checkpoints")
    for use in (resumed_total, find_checkpoint):
        with pytest.raises(flowrl.ConfigError, match=r"run(/|: )checkpoints"):
            use(run_dir)


def test_files_where_checkpoints_should_be_are_set_aside_or_pruned(run_dir):
    for name in ("000000", "000007", "000007.damaged1", ".draft-000003"):
        (run_dir / "checkpoints" / name).touch()
    train(plan(), run_dir=run_dir, resume=True, stop_updates=3, keep_checkpoints=1)
    assert sorted(os.listdir(run_dir / "checkpoints")) == ["000003", "000007.damaged", "000007.damaged1"]


def test_a_policy_with_any_byte_changed_is_named_or_is_the_same(tmp_path):
    data, path = POLICY.read_bytes(), tmp_path / "policy.flowrl"
    whole = PolicyFile.read(POLICY)
    for position in (*range(0, len(data), 499), *range(len(data) - 160, len(data))):
        path.write_bytes(data[:position] + bytes([data[position] ^ 0x89]) + data[position + 1 :])
        try:
            read, problem = PolicyFile.read(path), str(path)
        except flowrl.ConfigError as error:
            read, problem = whole, str(error)
        assert str(path) in problem
        np.testing.assert_equal((read.params, read.program), (whole.params, whole.program))


@pytest.mark.parametrize(
    "edit",
    [
        lambda description: [],
        lambda description: description | {"params": []},
        lambda description: description | {"takes_mask": "no"},
        lambda description: description | {"action_space": {"kind": "Discrete", "n": 0, "start": 0, "dtype": "int64"}},
        lambda description: description | {"params": {}, "recipe": {}},
        lambda description: description | {"params": {}},
    ],
)
def test_a_policy_with_an_edited_description_is_named(tmp_path, edit):
    with zipfile.ZipFile(POLICY) as whole, zipfile.ZipFile(path := tmp_path / "edited.flowrl", "w") as edited:
        for name in whole.namelist():
            data = whole.read(name)
            edited.writestr(name, json.dumps(edit(json.loads(data))) if name == "policy.json" else data)
    with pytest.raises(flowrl.ConfigError, match=r"edited\.flowrl"):
        flowrl.load_policy(path).act(np.zeros(4))
