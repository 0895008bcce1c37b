"""A sandbox writes its tree, and may go on doing so while sandctl reads it."""

import os
import socket
import sys

import pytest

from sandctl import StorageError
from sandctl.trees import remote, taking
from sandctl.trees.inside import reading, writing
from sandctl.trees.inside.entries import Refusal
from sandctl.trees.inside.serving import frame
from sandctl.trees.tree import NO_RULES
from support.trees import described


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "file").write_text("the host's secret")
    return folder


def swap(folder, outside):
    folder.rename(folder.with_name("moved"))
    folder.symlink_to(outside)


def before_first(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def once(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, once)


@pytest.fixture
def inner(chat):
    (folder := chat.workspace / "inner").mkdir()
    (folder / "file").write_text("the sandbox's own")
    return folder


@pytest.mark.parametrize("swapped", ["folder", "file", "pipe"])
def test_what_is_swapped_between_listing_and_reading_is_not_followed(
    chat, inner, outside, monkeypatch, swapped
):
    def action():
        if swapped == "folder":
            swap(inner, outside)
            return
        (inner / "file").unlink()
        os.mkfifo(inner / "file") if swapped == "pipe" else (inner / "file").symlink_to(outside / "file")

    before_first(monkeypatch, taking, "paired", action)
    assert (chat.box.snapshot().size, b"secret" in chat.store.read_bytes()) == (0, False)


def test_a_folder_that_is_swapped_while_it_is_listed_is_not_followed(chat, inner, outside, monkeypatch):
    within = reading._Scan._within
    monkeypatch.setattr(
        reading._Scan,
        "_within",
        lambda scan, path: (path.endswith("inner") and swap(inner, outside)) or within(scan, path),
    )
    assert chat.box.snapshot().size == 0


def test_a_restore_writes_through_no_link_of_either_kind(chat, inner, outside, monkeypatch):
    (chat.workspace / "twin").write_text("own")
    snapshot, was, theirs = chat.box.snapshot(), described(chat.workspace), described(outside)
    swap(inner, outside)
    (chat.workspace / "twin").unlink()
    os.link(outside / "file", chat.workspace / "twin")
    chat.box.restore(snapshot)
    assert (described(chat.workspace), described(outside)) == (was, theirs)
    (inner / "file").write_text("edited")
    before_first(monkeypatch, writing, "change", lambda: swap(inner, outside))
    with pytest.raises(StorageError, match="were left as they are"):
        chat.box.restore(snapshot)
    assert described(outside) == theirs


def test_a_file_that_is_written_during_a_restore_is_not_lost(chat, inner, monkeypatch):
    snapshot = chat.box.snapshot()
    (inner / "file").write_text("in the undo snapshot")
    os.utime(inner / "file", (5, 5))
    before_first(monkeypatch, writing, "change", lambda: (inner / "file").write_text("in none"))
    with pytest.raises(StorageError, match="it changed meanwhile"):
        chat.box.restore(snapshot)
    assert (inner / "file").read_text() == "in none"


def test_pipes_sockets_and_devices_are_left_out_and_no_file_comes_back_set_user_id(chat, monkeypatch):
    os.mkfifo(chat.workspace / "pipe")
    monkeypatch.chdir(chat.workspace)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    if os.geteuid() == 0 and sys.platform == "linux":
        os.mknod("zero", 0o20666, os.makedev(1, 5))
    (chat.workspace / "program").touch()
    os.chmod("program", 0o4755)
    found = described(chat.folder_of(chat.box.fork("bob", "1", snapshot=chat.box.snapshot()).key))
    assert {name: mode for name, (_, mode, *_) in found.items()} == {"program": 0o755}


def sparse(folder, monkeypatch):
    with open(folder / "sparse", "wb") as file:
        file.truncate(100 << 30)
    return r"over 8 GiB of holes, counting up to workspace/odd/sparse"


def many(folder, monkeypatch):
    monkeypatch.setattr(reading, "MOST_ENTRIES", 50)
    for number in range(100):
        (folder / str(number)).touch()
    return "over 50 files and folders, counting up to workspace/odd"


def deep(folder, monkeypatch):
    os.makedirs(folder / ("a/" * 250))
    return "nested over 200 folders deep"


@pytest.mark.parametrize("make", [sparse, many, deep])
def test_a_tree_past_a_limit_is_refused_before_a_file_is_read_unless_that_is_excluded(
    chat, inner, monkeypatch, make
):
    (odd := chat.workspace / "odd").mkdir()
    with pytest.raises(StorageError, match=f"{make(odd, monkeypatch)}.*add it to snapshots.exclude"):
        chat.box.snapshot()
    assert b"own" not in chat.store.read_bytes().partition(b"sqlite_sequence")[2]
    chat.declare(snapshots={"exclude": "odd"})
    assert chat.box.snapshot().size == len("the sandbox's own")


def test_a_sparse_file_within_the_limit_costs_next_to_nothing_and_comes_back_sparse(chat):
    with open(file := chat.workspace / "sparse", "wb") as opened:
        opened.truncate(64 << 20)
    snapshot = chat.box.snapshot()
    file.unlink()
    chat.box.restore(snapshot)
    assert (file.stat().st_size, file.stat().st_blocks < 100, chat.store.stat().st_size < 2 << 20) == (
        64 << 20,
        True,
        True,
    )


def row(path, kind="f", size=0, target=""):
    return [path, kind, 0o644, 0, size, target, -1, -1, "", ""]


ROOT = row("home", "d")
LIES = {
    "dots": [[ROOT, row("home/..", "d"), row("home/../x")]],
    "beneath a link": [[ROOT, row("home/a", "l", target="/etc"), row("home/a/x")]],
    "twice": [[ROOT, row("home/a"), row("home/a")]],
    "another root": [[row("etc", "d")]],
    "a hard link out": [[ROOT, row("home/a", target="home/../../x")]],
    "no list": [{"a": 1}],
    "wrong types": [[ROOT, ["home/a", 1]]],
    "bytes": [b"x"],
}


@pytest.mark.parametrize("lie", LIES)
def test_a_sandbox_that_answers_in_the_programs_place_is_not_believed(fake_world, monkeypatch, tmp_path, lie):
    (tmp_path / "answer").write_bytes(b"".join(map(frame, [*LIES[lie], None])))
    monkeypatch.setattr(remote, "command", lambda *_: ["cat", str(tmp_path / "answer"), "-"])
    fake_world.apply()
    tree = remote.ContainerTree(fake_world.engine, fake_world.current().id, {"home": ["/h"]}, lambda: None)
    with pytest.raises(Refusal):
        list(tree.scan(NO_RULES))
    tree.close()
