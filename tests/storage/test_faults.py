"""A kill, a full disk or damage leaves every earlier snapshot whole, and the work can be run again."""

import io
import os
import shutil
import signal
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from sandctl import StorageError
from sandctl.trees import store as stores
from support.trees import described

SAMPLE = Path(__file__).with_name("version-1")
KILLS_ITSELF = """
    import importlib, itertools, os, signal
    module, name, survived, call = sys.argv[1:]
    owner = importlib.import_module(f"sandctl.trees.{module}")
    original, calls = getattr(owner, name), itertools.count()
    def fatal(*arguments):
        if next(calls) == int(survived):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)
    setattr(owner, name, fatal)
    box = manager.get("ann", "1")
    eval(call)
"""


def write(folder, count=6):
    for number in range(count):
        (folder / f"file-{number}").write_bytes(os.urandom(1 << 20))
    return described(folder)


@pytest.mark.parametrize(
    ("call", "module", "name"),
    [
        ("box.snapshot()", "store", "digest_of"),
        ("box.restore('first')", "store", "digest_of"),
        ("box.restore('first')", "inside.writing", "_give"),
        ("manager.import_('../first.tar', force=True)", "inside.writing", "_give"),
    ],
)
def test_a_kill_loses_nothing_and_the_work_can_be_run_again(real_world, call, module, name):
    real_world.write()
    manager = real_world.manager(watch=False)
    box = manager.get_or_create("ann", "1")
    first = write(workspace := real_world.mounted(key=box.key))
    box.snapshot("first")
    manager.export("../first.tar", "ann")
    second = write(workspace)
    assert real_world.program(KILLS_ITSELF, module, name, 4, call).wait() == -signal.SIGKILL
    kept = box.snapshots()
    if described(workspace) == second:
        assert [one.name for one in kept] == ["first"]
        kept.append(box.snapshot())
    eval(call)
    assert described(workspace) == (second if call == "box.snapshot()" else first)
    for snapshot, tree in zip(kept, (first, second), strict=True):
        box.restore(snapshot)
        assert described(workspace) == tree


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "home/.local/state").mkdir(parents=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", folder], capture_output=True, check=False
    ).returncode:
        pytest.skip("not run: it needs to mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.linux
@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_loses_nothing_and_the_work_can_be_run_again(disk, chat, monkeypatch, is_foreseen):
    first, snapshot = write(chat.workspace, 4), chat.box.snapshot()
    chat.manager.export(archive := io.BytesIO(), "ann")
    chat.empty()
    emptied = chat.box.snapshot()
    (chat.home / "new").write_bytes(os.urandom(4 << 20))
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - (2 << 20)))
    if not is_foreseen:  # as where something else fills it meanwhile
        monkeypatch.setattr(stores, "spare_room", lambda folder: 1 << 40)
        monkeypatch.setattr("sandctl.reconcile.contents.transfer.spare_room", lambda folder: 1 << 40)
    for call in (chat.box.snapshot, lambda: chat.manager.import_(io.BytesIO(archive.getvalue()), force=True)):
        with pytest.raises(StorageError, match="room"):
            call()
    assert chat.box.snapshots() == [snapshot, emptied]
    (chat.home / "new").rename(chat.home.parent / "aside")
    with pytest.raises(StorageError, match=r"make room\. Run it again, or go back with snapshot"):
        chat.box.restore(snapshot)
    (disk / "filler").unlink()
    chat.box.restore(snapshot)
    assert described(chat.workspace) == first


def test_snapshots_stop_at_max_size(chat):
    chat.declare(snapshots={"maxSize": "8m"})
    write(chat.workspace, 5)
    first = chat.box.snapshot()
    write(chat.workspace, 5)
    with pytest.raises(StorageError, match=r"snapshots\.maxSize \(8m\)"):
        chat.box.snapshot()
    assert (chat.box.snapshots(), chat.store.stat().st_size < 8 << 20) == ([first], True)


def flip(path, content):
    data = path.read_bytes()
    assert content in data
    path.write_bytes(data.replace(content, content[::-1]))


DAMAGE = {
    "a file's content": lambda path: flip(path, b"the second file"),
    "the end cut off": lambda path: os.truncate(path, path.stat().st_size // 2),
    "the header": lambda path: flip(path, b"SQLite format"),
    "a row lost": lambda path: run(
        path, "DELETE FROM objects WHERE instr(data, CAST('second file' AS BLOB))"
    ),
    "a listing": lambda path: run(path, "UPDATE snapshots SET pages = 'zz'"),
}


def run(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_before_a_restore_changes_anything(chat, damage):
    for name in ("first", "second"):
        (chat.workspace / name).write_text(f"the {name} file")
    snapshot = chat.box.snapshot()
    chat.empty()
    (chat.workspace / "new").touch()
    DAMAGE[damage](chat.store)
    with pytest.raises(StorageError, match="are damaged"):
        chat.box.restore(snapshot)
    assert os.listdir(chat.workspace) == ["new"]


def test_a_damaged_copy_of_what_a_restore_replaces_is_mended_first(chat, monkeypatch):
    monkeypatch.setattr("sandctl.trees.inside.reading._TICK", -(10**10))  # so that it is not read again
    empty = chat.box.snapshot()
    (chat.workspace / "file").write_text("the only copy")
    chat.box.snapshot()
    flip(chat.store, b"the only copy")
    chat.box.restore(chat.box.restore(empty))
    assert (chat.workspace / "file").read_text() == "the only copy"


def test_a_newer_store_is_refused_untouched(chat):
    chat.box.snapshot()
    run(chat.store, "PRAGMA user_version = 2")
    before = chat.store.read_bytes()
    with pytest.raises(StorageError, match="newer sandctl"):
        chat.box.snapshot()
    assert chat.store.read_bytes() == before


def test_the_stored_samples_of_version_1_open_whole(chat, tmp_path):
    """Never regenerate the samples: they prove that files from version 1 still open."""
    with tarfile.open(SAMPLE / "export.tar") as archive:
        archive.extractall(tmp_path / "plain", filter="fully_trusted")
    [wanted] = map(described, tmp_path.glob("plain/*/workspace"))
    shutil.copy(SAMPLE / "snapshots.db", chat.store)
    assert [(one.name, one.size) for one in chat.box.snapshots()] == [("first", 4), (None, 31)]
    chat.box.restore(chat.box.snapshots()[1])
    [key] = chat.manager.import_(SAMPLE / "export.tar")
    for found in map(described, (chat.workspace, chat.folder_of(key))):
        assert {name: (*one[:3], one[3] // 10**9) for name, one in found.items() if one[2] != "app/run"} == {
            name: (*one[:3], one[3] // 10**9) for name, one in wanted.items() if one[2] != "app/run"
        }
        assert (found["link"][2], found["twin"][4], found["app/run"][3]) == (
            "app/run",
            "app/run",
            1_700_000_000_123_456_789,
        )
