"""Whatever a sandbox's tree holds comes back as it was."""

import io
import itertools
import stat
import subprocess
import tarfile

import pytest
from hypothesis import HealthCheck, given, settings

from support.trees import described, plant, trees

pytestmark = pytest.mark.linux  # a Mac's disk refuses some of the names
any_pair = settings(max_examples=40, suppress_health_check=list(HealthCheck))
numbers = itertools.count()


def replant(chat, tree):
    chat.empty()
    plant(chat.workspace, tree)
    return described(chat.workspace)


def plain_comparison(old, new):
    """Compares kinds, modes and contents. A folder that came or went is reported only if it was empty."""

    def is_told_by_contents(path):
        return (path in old) != (path in new) and any(other.startswith(f"{path}/") for other in (*old, *new))

    return {
        f"/workspace/{path}": "added" if path not in old else "removed" if path not in new else "changed"
        for path in {*old, *new}
        if old.get(path, ())[:3] != new.get(path, ())[:3] and not is_told_by_contents(path)
    }


@any_pair
@given(first=trees, second=trees)
def test_a_restore_and_its_undoing_give_each_tree_back_and_diff_tells_what_differs(chat, first, second):
    was, snapshot = replant(chat, first), chat.box.snapshot()
    now = replant(chat, second)
    changes = chat.box.diff(snapshot)
    assert {one.path: one.change for one in changes} == plain_comparison(was, now)
    undo = chat.box.restore(snapshot)
    assert (described(chat.workspace), chat.box.diff(snapshot), chat.box.diff(snapshot, undo)) == (
        was,
        [],
        changes,
    )
    chat.box.restore(undo)
    assert described(chat.workspace) == now


@any_pair
@given(tree=trees)
def test_a_tree_survives_export_and_import_and_a_fork(chat, tree):
    was, archive = replant(chat, tree), io.BytesIO()
    chat.manager.export(archive, "ann", "1")
    assert described(chat.folder_of(chat.box.fork("bob", str(next(numbers))).key)) == was
    archive.seek(0)
    with tarfile.open(fileobj=archive, encoding="utf-8") as ordinary:
        assert len(ordinary.getnames()) == len(was) + 3
    replant(chat, {"other": ("file", b"other", 0o600, 5)})
    archive.seek(0)
    assert chat.manager.import_(archive, force=True) == [chat.box.key]
    assert described(chat.workspace) == was


def as_git_sees(tree):
    return {
        path: (kind, bool(mode & 0o100) and kind == stat.S_IFREG, content)
        for path, (kind, mode, content, *_) in tree.items()
        if kind != stat.S_IFDIR
    }


@any_pair
@given(first=trees, second=trees)
def test_git_applies_the_patch_between_any_two(chat, tmp_path, first, second):
    replant(chat, first)
    snapshot, wanted = chat.box.snapshot(), replant(chat, second)
    (original := tmp_path / f"original-{next(numbers)}").mkdir()
    plant(original, first)
    subprocess.run(["find", original, "-mindepth", "1", "-type", "d", "-empty", "-delete"], check=True)
    ran = subprocess.run(
        ["git", "apply", "--allow-empty"],
        input=chat.box.patch(snapshot),
        cwd=original,
        capture_output=True,
        check=False,
    )
    assert (ran.returncode, as_git_sees(described(original))) == (0, as_git_sees(wanted)), ran.stderr
