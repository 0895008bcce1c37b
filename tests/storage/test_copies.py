"""State folders that are copied, moved and restored."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from sandctl import SandboxFailed, SandboxManager, StateError
from sandctl.storage import separating
from support.cli import sandctl
from support.world import World

OPERATING = Path(__file__).parents[2] / "docs/operating.md"
CHATS = ("1", "2")


def at(world, folder):
    """The same policy file and state folder, somewhere else."""
    world.also_clean.append(other := World(folder, world.engine, world.outside))
    other.state = folder / "state"
    return other


def fill(world, root=None, **sandbox):
    """An instance with its state beside its policy, and two chats with a file each."""
    (folder := world.folder / "prod").mkdir()
    prod = at(world, folder)
    prod.root = root and root.format(outside=world.folder / "disk")
    prod.write(controller={"stateDir": "state"}, **sandbox, **({"workspaceRoot": prod.root} if root else {}))
    with prod.manager(watch=False) as manager:
        if sandbox.get("pool"):
            manager.reconcile()
        for chat in CHATS:
            manager.get_or_create("ann", chat, tools=["one"])
            prod.run(f"printf 'note {chat}' >note", f"chat:main:ann:{chat}")
    return prod


def as_first_released(world):
    (world.state / "home.json").unlink()
    for path in world.state.glob("slots/*/claim.json"):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps({name: stored[name] for name in ("version", "key", "storage")}))


def copy(world, name, *flags):
    subprocess.run(["cp", "-a", *flags, world.folder, world.folder.parent / name], check=True)
    return at(world, world.folder.parent / name)


def move(world, name):
    return at(world, world.folder.rename(world.folder.parent / name))


def notes(world):
    with world.manager(watch=False) as manager:
        boxes = [manager.get_or_create("ann", chat) for chat in CHATS]
        return [world.run("cat note 2>/dev/null", box.key)[1] for box in boxes]


def notes_under(folder):
    return sorted(path.read_text() for path in folder.rglob("note"))


def footprint(world):
    folders = [world.folder, world.folder.parent / "disk"]
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.name.endswith("-shm")}, world.ids()


WHOLE = ["note 1", "note 2"]
ROOTS = pytest.mark.parametrize("root", [None, "files", "{outside}"])
RELEASES = pytest.mark.parametrize("old", [False, True])


@ROOTS
@RELEASES
def test_a_copy_is_refused_and_told_how_to_become_an_instance(fake_world, root, old):
    prod = fill(fake_world, root)
    if old:
        as_first_released(prod)
    drill, before = copy(prod, "drill"), footprint(prod)
    chat = ("--user", "ann", "--chat", "1")
    for command in (
        ("exec", *chat, "cat", "note"),
        ("down", "--purge", "--force"),
        ("rm", *chat, "--purge", "--force"),
        ("recreate", "--all", "--force"),
        ("reconcile",),
        ("watch",),
        ("list",),
        ("doctor",),
    ):
        refused = drill.cli(*command)
        assert refused.code, command
        assert "sandctl separate" in refused.err + refused.out, command
    with pytest.raises(StateError, match=f"copy of the state folder {prod.state}"):
        SandboxManager(drill.path)
    assert footprint(prod) == before
    assert notes(prod) == WHOLE


@pytest.mark.parametrize(("root", "flags"), [(None, ()), ("files", ()), (None, ("-l",))])
def test_a_separated_copy_has_its_own_files_and_containers(fake_world, root, flags):
    prod = fill(fake_world, root, pool=1)
    drill, before = copy(prod, "drill", *flags), footprint(prod)
    assert drill.cli("separate").code == 0
    assert notes(drill) == WHOLE
    with drill.controller() as controller:
        assert controller.state.tool_allowlists.of("chat:main:ann:1") == ["one"]
    purged = drill.cli("down", "--purge", "--force")
    assert (purged.code, purged.err, notes_under(drill.folder), drill.ids()) == (0, "", [], [])
    assert footprint(prod) == before
    assert "not a copy" in drill.cli("separate").err


def test_a_copy_leaves_the_originals_background_work_alone(real_world):
    prod = fill(real_world)
    process = prod.manager(watch=False).get("ann", "1").spawn("sleep 1000")
    drill = copy(prod, "drill")
    assert drill.cli("down", "--purge", "--force").code == 1
    assert drill.cli("separate").code == 0
    assert drill.manager(watch=False).get("ann", "1").processes() == []
    assert notes(drill) == WHOLE
    assert drill.cli("down", "--purge", "--force").code == 0
    assert (process.poll(), notes(prod)) == (None, WHOLE)
    process.kill()


@pytest.mark.parametrize("shared_by", ["the key", "a link"])
def test_storage_that_was_not_copied_stays_the_originals(fake_world, shared_by):
    prod = fill(fake_world, "{outside}" if shared_by == "the key" else None)
    if shared_by == "a link":
        (prod.state / "sandboxes").symlink_to((prod.state / "sandboxes").rename(fake_world.folder / "disk"))
    drill = copy(prod, "drill")
    asked = drill.cli("separate")
    assert (asked.code, "chat:main:ann:1, chat:main:ann:2 were not copied" in asked.err) == (2, True)
    assert len(json.loads(drill.cli("separate", "--force", "--json").out)["empty"]) == 2
    assert notes(drill) == ["", ""]
    assert drill.cli("down", "--purge", "--force").code == 0
    assert notes(prod) == WHOLE


def behind_a_link(world, inner):
    """Moves part of the first chat's storage to another disk."""
    link = world.mounted(key="chat:main:ann:1").parent / inner
    link.symlink_to(target := link.rename(world.folder.parent / "disk"))
    return target


@pytest.mark.parametrize("inner", ["", "workspace"])
@pytest.mark.parametrize("original", ["seen", "on another machine"])
def test_storage_behind_a_link_is_not_shared_with_a_separated_copy(fake_world, inner, original):
    prod = fill(fake_world)
    disk = behind_a_link(prod, inner)
    drill = copy(prod, "drill")
    if original != "seen":
        prod.state.rename(prod.folder / "unseen")
    separated = drill.cli("separate", *["--assume-copy"] * (original != "seen"), "--force")
    assert separated.code == 0
    assert "chat:main:ann:1" in separated.out + separated.err
    assert notes(drill) == ["", "note 2"]
    drill.run("printf drill >note", "chat:main:ann:1")
    purged = drill.cli("down", "--purge", "--force")
    assert (purged.code, purged.err, notes_under(disk)) == (0, "", ["note 1"])


def test_a_link_whose_target_was_copied_too_is_the_copys_own(fake_world):
    prod = fill(fake_world)
    link = prod.mounted(key="chat:main:ann:1").parent
    link.symlink_to(os.path.relpath(link.rename(prod.folder / "big"), link.parent))
    drill = copy(prod, "drill")
    assert drill.cli("separate").code == 0
    assert notes(drill) == WHOLE
    drill.run("printf drill >note", "chat:main:ann:1")
    assert notes(prod) == WHOLE


@pytest.mark.parametrize(("inner", "code"), [("", 1), ("workspace", 0)])
def test_a_purge_follows_no_link_and_names_what_it_leaves(fake_world, inner, code):
    prod = fill(fake_world)
    disk = behind_a_link(prod, inner)
    purged = prod.cli("rm", "--user", "ann", "--chat", "1", "--purge", "--force")
    assert (purged.code, notes_under(disk)) == (code, ["note 1"])
    assert str(disk) in purged.err
    assert "None" not in purged.err


def test_a_copy_can_be_given_a_copy_of_the_workspace_root(fake_world):
    prod = fill(fake_world, "{outside}")
    drill = copy(prod, "drill")
    shutil.copytree(prod.root, drill.folder / "own")
    drill.write(controller={"stateDir": "state"}, workspaceRoot="own")
    assert (drill.cli("separate").code, notes(drill)) == (0, WHOLE)
    assert drill.cli("down", "--purge", "--force").code == 0
    assert (notes_under(drill.folder), notes(prod)) == ([], WHOLE)


@pytest.mark.slow
def test_a_separation_that_is_cut_short_anywhere_is_finished_by_the_next(fake_world, monkeypatch):
    prod = fill(fake_world, pool=1)
    before, real = footprint(prod), {name: getattr(os, name) for name in ("rename", "replace", "unlink")}
    for point in range(1000):
        drill, left = copy(prod, f"drill-{point}"), iter(range(point))

        def failing(name, left=left):
            def call(*arguments, **options):
                if next(left, None) is None:
                    raise KeyboardInterrupt
                return real[name](*arguments, **options)

            return call

        with monkeypatch.context() as patched:
            for name in real:
                patched.setattr(os, name, failing(name))
            try:
                separating.Separation(str(drill.state), set()).carry_out(None)
                break
            except KeyboardInterrupt:
                pass
        assert "sandctl separate" in drill.cli("list").err
        assert (drill.cli("separate").code, notes(drill)) == (0, WHOLE), point
    assert (point > 10, footprint(prod)) == (True, before)


@pytest.mark.parametrize("root", [None, "files"])
def test_a_copy_that_the_first_release_has_already_used_is_known_for_one(fake_world, root):
    prod = fill(fake_world, root)
    as_first_released(prod)
    drill = copy(prod, "drill")
    applied = drill.state / "applied.json"
    applied.write_text(applied.read_text().replace(str(prod.folder), str(drill.folder)))
    with prod.controller() as controller:
        controller.state.registry.note_instance(None, str(drill.state))
    as_first_released(prod)
    assert "is a copy" in drill.cli("down", "--purge", "--force").err
    assert notes(prod) == WHOLE
    assert (drill.cli("separate").code, notes(drill)) == (0, WHOLE)
    assert (drill.cli("down", "--purge", "--force").code, notes(prod)) == (0, WHOLE)


@ROOTS
@RELEASES
@pytest.mark.parametrize("first", ["use", "purge"])
def test_a_moved_folder_is_whole(fake_world, root, old, first):
    prod = fill(fake_world, root, pool=1)
    if old:
        as_first_released(prod)
    moved = move(prod, "moved")
    if first == "use":
        assert notes(moved) == WHOLE
        moved.settle()
        assert moved.plan() == []
    purged = moved.cli("down", "--purge", "--force")
    assert (purged.code, "warning" in purged.err) == (0, False)
    assert (notes_under(fake_world.folder), moved.ids(), prod.folder.exists()) == ([], [], False)


def test_a_state_folder_that_moves_without_its_policy_makes_nothing_at_the_old_place(real_world, monkeypatch):
    real_world.write()
    real_world.cli("exec", "--session", "s", "sh", "-c", "echo kept >note")
    before, real_world.state = real_world.state, real_world.state.rename(real_world.folder.parent / "disk")
    monkeypatch.setenv("SANDCTL_STATE_DIR", str(real_world.state))
    assert real_world.cli("exec", "--session", "s", "grep", "-q", "kept", "note").code == 0
    assert real_world.cli("exec", "--user", "u", "--chat", "new", "true").code == 0
    assert not before.exists()


def test_only_the_first_of_two_restored_backups_is_the_instance(fake_world):
    prod = fill(fake_world, "{outside}")
    first, second, third = (copy(prod, name) for name in ("first", "second", "third"))
    shutil.rmtree(prod.folder)
    assert notes(first) == WHOLE
    for late in (second, move(third, "prod")):
        assert f"copy of the state folder {first.state}" in late.cli("down", "--purge", "--force").err
    shutil.rmtree(first.folder)
    assert notes(late) == WHOLE


def test_a_folder_that_is_reached_by_two_paths_is_no_copy(fake_world):
    prod = fill(fake_world)
    (link := fake_world.folder / "link").symlink_to(prod.folder)
    assert notes(at(fake_world, link)) == notes(prod) == WHOLE


def test_a_move_under_a_running_watcher_names_it(fake_world):
    prod = fill(fake_world)
    with prod.controller() as controller, controller.state.locks.watcher():
        moved = move(prod, "moved")
        assert "stop that watcher" in moved.cli("reconcile").err
    assert notes(moved) == WHOLE


def test_storage_that_a_restore_left_out_is_waited_for_and_never_started_empty(fake_world):
    prod = fill(fake_world, "{outside}")
    moved, elsewhere = move(prod, "moved"), Path(prod.root).rename(fake_world.folder / "elsewhere")
    with moved.manager(watch=False) as manager:
        manager.get_or_create("bob", "new")
        with pytest.raises(SandboxFailed, match="set workspaceRoot to where it is now"):
            manager.get_or_create("ann", "1")
    moved.write(controller={"stateDir": "state"}, workspaceRoot=str(elsewhere))
    moved.settle()
    assert notes(moved) == WHOLE


def test_a_workspace_root_that_is_moved_is_followed(fake_world):
    prod = fill(fake_world)
    (prod.state / "sandboxes").rename(fake_world.folder / "disk")
    prod.write(controller={"stateDir": "state"}, workspaceRoot=str(fake_world.folder / "disk"))
    assert notes(prod) == WHOLE


def test_a_purge_that_leaves_anything_says_so(fake_world):
    prod = fill(fake_world, "{outside}")
    away = Path(prod.root).rename(fake_world.folder / "unmounted")
    assert "not deleted" in prod.cli("rm", "--user", "ann", "--chat", "1", "--purge", "--force").err
    away.rename(prod.root)
    assert "1 folder(s)" in prod.cli("down", "--purge", "--force").err
    assert notes_under(fake_world.folder) == ["note 1"]


def test_a_project_that_is_renamed_is_told_where_its_state_is(real_world):
    (project := real_world.folder / "before").mkdir()
    (project / "sandctl.yaml").write_text(real_world.policy().replace("name: test", "resync: 30s"))
    sandctl("-c", project / "sandctl.yaml", "exec", "sh", "-c", "echo kept >note")
    path = project.rename(real_world.folder / "after") / "sandctl.yaml"
    folder = re.search(r"controller.stateDir to (\S+?)\)?$", sandctl("-c", path, "exec", "true").err, re.M)[1]
    path.write_text(path.read_text().replace("resync: 30s", f"stateDir: {folder}"))
    assert sandctl("-c", path, "exec", "grep", "-q", "kept", "note").code == 0
    assert sandctl("-c", path, "down", "--purge", "--force").code == 0


@pytest.mark.parametrize("to", ["prod", "elsewhere"])
def test_the_manuals_steps_back_up_and_restore_an_instance(real_world, to):
    section = OPERATING.read_text().split("## Backing up")[1]
    back_up, restore = re.findall(r"```sh\n(.*?)```", section, re.S)[:2]
    prod = fill(real_world, "files")
    variables = {"STATE": "state", "ROOT": "files", "BACKUP": str(real_world.folder / "backup.tar")}
    subprocess.run(["sh", "-ec", back_up], cwd=prod.folder, env=os.environ | variables, check=True)
    assert notes(prod) == WHOLE
    shutil.rmtree(prod.folder)
    (restored := at(real_world, real_world.folder / to)).folder.mkdir()
    subprocess.run(["sh", "-ec", restore], cwd=restored.folder, env=os.environ | variables, check=True)
    assert (notes(restored), restored.plan()) == (WHOLE, [])
    assert restored.cli("down", "--purge", "--force").code == 0
    assert notes_under(real_world.folder) == []
