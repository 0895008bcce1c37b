"""Taking snapshots, going back to them, and keeping them on a schedule."""

import asyncio
import os
import subprocess
from contextlib import closing

import pytest

from sandctl import AsyncSandboxManager, FileChange, InvalidArgument, SnapshotNotFound, StorageError
from sandctl.service.metrics import Metrics
from support.trees import FINGERPRINT, described
from support.world import brief, until

PROJECT = """
git init -q . && echo '*.log' >.gitignore && echo one >tracked && git add . && git commit -qm first
echo uncommitted >>tracked; echo ignored >build.log; mkdir -m 700 empty; ln -s ../outside link; ln tracked twin
printf '#!/bin/sh\\n' >run; chmod 751 run; touch -d 2001-02-03T04:05:06.789Z run
git init -q nested && cd nested && echo inner >file && git add . && git commit -qm inner
mkdir ../closed && echo kept >../closed/file && chmod 0 ../closed/file; echo mine >~/own
"""
GIT = {
    f"GIT_{who}_{what}": "ann@example.org" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
}


@pytest.mark.users
@pytest.mark.parametrize("storage", ["bind", "volume"])
def test_a_project_that_was_deleted_from_inside_comes_back_whole_and_that_can_be_undone(real_world, storage):
    (project := real_world.folder / "app").mkdir()
    if os.geteuid() == 0:
        os.chown(project, 1234, 1234)
    real_world.write({"main": {"workspace": "app"}}, {"storage": storage}, workspaceAccess="rw")
    box = real_world.manager(watch=False).get_or_create()
    assert box.exec(["sh", "-ec", PROJECT], env=GIT).exit_code == 0
    whole, snapshot = box.exec(FINGERPRINT).stdout, box.snapshot("before")
    box.exec("find . ~ -mindepth 1 -delete; echo later >new")
    ruined = box.exec(FINGERPRINT).stdout
    assert FileChange("/workspace/nested/.git/HEAD", "removed") in box.diff("before")
    undo = box.restore(snapshot)
    assert (box.exec(FINGERPRINT).stdout, box.read_file("~/own")) == (whole, b"mine\n")
    assert (
        box.exec("git status --short tracked; git -C nested log --format=%s").stdout == " M tracked\ninner\n"
    )
    assert {path.lstat().st_uid for path in project.rglob("*")} == {project.stat().st_uid}
    box.stop()
    box.restore(undo)
    assert (real_world.running(), box.exec(FINGERPRINT).stdout) == ([], ruined)


@pytest.mark.slow
def test_a_stopped_sandbox_is_snapshotted_restored_and_exported_without_evicting_another(any_world, tmp_path):
    world = any_world
    world.write(controller={"maxContainers": 1})
    manager = world.manager(watch=False)
    first = manager.get_or_create("ann", "1")
    world.run("echo one >file", first.key)
    snapshot = first.snapshot()
    world.run("echo two >file", first.key)
    second = manager.get_or_create("bob", "1")
    kept = world.current(second.key).id
    assert first.diff(snapshot) == [FileChange("/workspace/file", "changed")]
    first.restore(snapshot, ["file"])
    assert manager.export(tmp_path / "ann.tar", "ann") == [first.key]
    assert (world.running(), world.current(second.key).id) == ([second.key], kept)
    assert subprocess.check_output(["tar", "-xOf", tmp_path / "ann.tar", "--wildcards", "*/file"]) == b"one\n"


@pytest.mark.users
def test_the_files_of_another_user_are_reached_through_the_engine(real_world):
    real_world.write(docker={"user": "4321:4321"})
    box = real_world.manager(watch=False).get_or_create("ann", "1")
    box.exec("mkdir -m 700 own; echo secret >own/file; chmod 600 own/file")
    snapshot = box.snapshot()
    box.exec("rm -r own")
    box.stop()
    box.restore(snapshot)
    fork = box.fork("ann", "2")
    for one in (box, fork):
        assert one.exec("stat -c '%u %a' own own/file; cat own/file").stdout == "4321 700\n4321 600\nsecret\n"
    real_world.cli("down", "--purge", "--force")


def test_only_the_paths_that_are_named_come_back(chat):
    for name in ("src/a", "src/b", "other"):
        chat.box.write_file(chat.workspace / name, "old")
    (chat.home / "own").write_text("old")
    snapshot = chat.box.snapshot()
    chat.empty()
    for path in (chat.home / "own", chat.workspace / "new", chat.workspace / "junk"):
        path.write_text("new")
    chat.box.restore(snapshot, ["src/a", "~/own", "/workspace/junk"])
    assert (sorted(described(chat.workspace)), (chat.home / "own").read_text()) == (
        ["new", "src", "src/a"],
        "old",
    )


@pytest.mark.parametrize(
    ("paths", "said"),
    [
        ([], "one or more"),
        ("file", "a list"),
        (["/etc"], "in no snapshot"),
        (["../x"], "in no snapshot"),
        (["typo"], "no /workspace/typo"),
    ],
)
def test_a_restore_of_doubtful_paths_changes_nothing(chat, paths, said):
    snapshot = chat.box.snapshot()
    (chat.workspace / "file").touch()
    with pytest.raises(InvalidArgument, match=said):
        chat.box.restore(snapshot, paths)
    assert (os.listdir(chat.workspace), chat.box.snapshots()) == (["file"], [snapshot])


def test_what_is_excluded_is_in_no_snapshot_and_no_restore_touches_it(chat):
    (chat.workspace / "then.log").write_text("held before it was excluded")
    early = chat.box.snapshot()
    chat.declare(snapshots={"exclude": ["node_modules", "*.log", "!kept.log", "~/.cache"]})
    files = [chat.workspace / name for name in ("app/node_modules/x", "then.log", "kept.log", ".cache/x")]
    for path in (*files, chat.home / ".cache/x"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("now")
    assert chat.box.snapshot().size == 2 * len("now")
    chat.box.restore(early)
    assert [path.exists() and path.read_text() for path in (*files, chat.home / ".cache/x")] == [
        "now",
        "now",
        False,
        False,
        "now",
    ]
    with pytest.raises(StorageError, match=r"/workspace/then\.log is excluded"):
        chat.box.restore(early, ["then.log"])


def test_a_pattern_for_folders_does_not_hide_a_file_of_that_name(chat):
    chat.declare(snapshots={"exclude": ["build/"]})
    (build := chat.workspace / "build").write_text("a script")
    with_file = chat.box.snapshot()
    build.unlink()
    build.mkdir()
    (build / "output").touch()
    with_folder = chat.box.snapshot()
    assert chat.box.diff(with_file) == [FileChange("/workspace/build", "removed")]
    with pytest.raises(StorageError, match="workspace/build was a file then"):
        chat.box.restore(with_file)
    chat.box.restore(with_file, ["~"])
    assert os.listdir(build) == ["output"]
    chat.empty()
    chat.box.restore(with_file)
    assert build.read_text() == "a script"
    undo = chat.box.restore(with_folder)
    assert (build.exists(), chat.box.diff(with_folder)) == (False, [])
    chat.box.restore(undo)
    assert build.read_text() == "a script"


def test_a_private_workspace_is_never_restored_over_a_project(fake_world):
    (project := fake_world.folder / "app").mkdir()
    (project / "work").write_text("precious")
    fake_world.apply({"main": {"workspace": "app"}})
    box = fake_world.manager(watch=False).get()
    snapshot = box.snapshot()
    fake_world.apply({"main": {"workspace": "app"}}, workspaceAccess="rw")
    with pytest.raises(StorageError, match="its workspace was private then"):
        box.restore(snapshot)
    box.restore(snapshot, ["~"])
    assert (project / "work").read_text() == "precious"


def test_a_snapshot_costs_only_what_changed_and_removing_it_gives_that_back(chat):
    (chat.workspace / "large").write_bytes(os.urandom(3 << 20))
    first, size = chat.box.snapshot(), chat.store.stat().st_size
    (chat.workspace / "small").write_text("edit")
    second = chat.box.snapshot()
    assert chat.store.stat().st_size - size < 50_000
    chat.empty()
    chat.box.remove_snapshot(first)
    chat.box.remove_snapshot(chat.box.restore(second))
    assert (chat.workspace / "large").stat().st_size == 3 << 20
    chat.box.remove_snapshot(second.id)
    assert (chat.store.stat().st_size < 100_000, chat.box.usage().snapshots) == (True, 0)


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(chat):
    (file := chat.workspace / "file").write_text("aaa")
    until(
        lambda: (
            (chat.workspace / "tick").touch()
            or (chat.workspace / "tick").stat().st_ctime > file.stat().st_ctime + 0.05
        )
    )
    snapshot, before = chat.box.snapshot(), file.stat()
    file.write_text("bbb")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert chat.box.diff(snapshot) == [FileChange("/workspace/file", "changed")]


@pytest.mark.parametrize("name", ["", "../x", "a b", "-x", "x" * 65, "0123456789ab", "seed", 7])
def test_a_name_that_could_be_mistaken_is_refused(chat, name):
    with pytest.raises(InvalidArgument):
        chat.box.snapshot(name)


def test_a_name_is_used_once_and_one_that_is_unknown_says_where_to_look(chat):
    named = chat.box.snapshot("v1.0")
    with pytest.raises(StorageError, match=r"has a snapshot named v1\.0"):
        chat.box.snapshot("v1.0")
    with pytest.raises(SnapshotNotFound, match="sandctl snapshot list"):
        chat.box.restore("v2")
    assert chat.box.snapshots() == [named]


def test_keep_counts_only_unnamed_snapshots_and_a_lower_one_is_planned(chat):
    made = [chat.box.snapshot("named"), *(chat.box.snapshot() for _ in range(3))]
    chat.world.write(scope="session", snapshots={"keep": 2})
    assert f"prune {chat.box.key} snapshot" in brief(chat.world.plan())
    chat.manager.reconcile()
    assert (chat.box.snapshots(), chat.world.plan()) == ([made[0], *made[2:]], [])
    newest = chat.box.snapshot()
    assert chat.box.snapshots() == [made[0], made[3], newest]


def test_the_oldest_snapshot_can_be_restored_at_keep(chat):
    chat.declare(snapshots={"keep": 1})
    (file := chat.workspace / "file").write_text("old")
    snapshot = chat.box.snapshot()
    file.write_text("new")
    undo = chat.box.restore(snapshot)
    chat.manager.reconcile()
    assert (file.read_text(), chat.box.snapshots()) == ("old", [undo])


def test_a_schedule_skips_a_sandbox_with_no_change_and_gives_a_stopped_one_a_last(fake_world):
    world, keys = fake_world, {"snapshots": {"every": "15m"}, "idleTimeout": "40m"}

    def after(minutes):
        world.clock.ahead += minutes * 60
        return [(one["action"], one["resource"], one["outcome"]) for one in world.reconcile()]

    def count():
        return world.cli("list", "--json").json["containers"][0]["snapshots"]["count"]

    world.apply(**keys)
    assert (after(14), after(2), count()) == ([], [("create", "snapshot", "skipped")], 1)
    world.run("echo one >file")
    assert (after(16), count()) == ([("create", "snapshot", "done")], 2)
    world.use("agent:main")
    world.run("echo two >file")
    assert (after(41), world.running(), count(), after(60)) == ([("stop", "sandbox", "done")], [], 3, [])


def test_the_watcher_keeps_the_schedule_and_counts_it(fake_world):
    world = fake_world
    world.apply(disk="1g")
    world.run("touch file")
    world.write(snapshots={"every": "200ms", "keep": 2}, disk="1g")
    box = world.manager(watch=False).get()
    with world.watching() as controller:
        until(box.snapshots)
        for text in ("one", "two", "three"):
            latest = box.snapshots()[-1]
            world.run(f"echo {text} >file")
            until(lambda latest=latest: (last := box.snapshots()[-1]) != latest and not box.diff(last))
        until(lambda: len(box.snapshots()) == 2)
        fleet = controller.leadership._leader._watcher._fleet
        with closing(Metrics(controller.state, "127.0.0.1", fleet)) as metrics:
            until(lambda: b'"disk"} 4096.0' in metrics.answer("/metrics")[1])
            lines = metrics.answer("/metrics")[1].decode().splitlines()
    assert {
        "sandctl_snapshots 2.0",
        'sandctl_storage_bytes{kind="disk"} 4096.0',
        "sandctl_storage_errors 0.0",
    } <= set(lines)
    top = world.cli("top", "--json").json["sandboxes"][0]
    assert (top["disk"], top["snapshots"]["count"]) == ({"used": 4096, "limit": 2**30}, 2)
    assert "4k / 1.0g  2 " in world.cli("list").out


def test_a_scheduled_snapshot_that_fails_is_shown_and_holds_up_no_use(fake_world):
    world = fake_world
    world.apply(snapshots={"every": "15m", "maxSize": "8m"})
    world.run("head -c 9000000 /dev/urandom >large")
    world.clock.ahead += 16 * 60
    [failed] = world.reconcile()
    assert (failed["outcome"], "snapshots.maxSize (8m)" in failed["error"]) == ("failed", True)
    assert (world.use("agent:main").id, world.states(), world.reconcile()) == (
        world.current().id,
        {"agent:main": "running"},
        [],
    )
    assert all("snapshots.maxSize" in world.cli(command).out for command in ("list", "plan", "status"))
    world.run("rm large")
    world.clock.ahead += 16 * 60
    world.settle()
    assert "maxSize" not in world.cli("list").out


def test_the_commands_go_from_a_snapshot_to_its_undoing(chat):
    (file := chat.workspace / "file").write_text("old")
    made = chat.cli("snapshot", "create", "--name", "first").out.strip()
    file.write_text("new")
    (chat.workspace / "\x1b[2J\nx").touch()
    assert chat.cli("snapshot", "diff", made).out == "+ /workspace/\\x1b[2J\\nx\n~ /workspace/file\n"
    assert chat.cli("snapshot", "list").out.splitlines()[1].split()[:2] == [made, "first"]
    assert (chat.cli("snapshot", "restore", "first").code, file.read_text()) == (2, "new")
    undo = chat.cli("snapshot", "restore", "first", "file", "--force", "--json").json["undo"]["id"]
    assert chat.cli("snapshot", "diff", undo, "--json").json == {
        "changes": [{"path": "/workspace/file", "change": "changed"}]
    }
    assert (chat.cli("snapshot", "rm", "first", "nothing").code, len(chat.box.snapshots())) == (1, 2)
    assert chat.cli("snapshot", "rm", "first", undo).out == f"Removed first, {undo}.\n"
    typo = chat.world.cli("snapshot", "create", "--user", "an", "--chat", "1")
    assert (typo.code, "there is no sandbox chat:main:an:1" in typo.err) == (1, True)


def test_a_call_that_is_cancelled_while_it_waits_lets_go_of_all_that_it_held(chat):
    async def main():
        async with AsyncSandboxManager(chat.world.path, watch=False) as manager:
            box, state = await manager.get("ann", "1"), manager._controller.state
            snapshot = await box.snapshot()
            with state.locks.storage(state.file_name(box.key)), pytest.raises(TimeoutError):
                await asyncio.wait_for(box.restore(snapshot), 0.1)
            await box.start()
            return len(await box.snapshots())

    assert asyncio.run(main()) == 1
