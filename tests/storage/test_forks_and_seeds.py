"""New storage that starts with files: from the policy's seed, or from another sandbox."""

import errno
import io
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandctl import InvalidSelection, SandboxFailed, StorageError
from sandctl.trees.inside import writing
from support.trees import described
from support.world import brief, changed


@pytest.fixture
def seed(project):
    (folder := project / "template").mkdir()
    (folder / "app.py").write_text("one\ntwo\nthree\n")
    (folder / "gone").write_bytes(b"\0\1")
    return folder


def test_ten_forks_of_one_snapshot_are_independent(real_world):
    world = real_world
    world.write(scope="session", docker={"initCommand": "echo once >>ran"})
    origin = world.manager(watch=False).get_or_create(session="origin")
    origin.exec("echo start >file")
    snapshot = origin.snapshot()
    origin.exec("echo later >>file")
    with ThreadPoolExecutor(4) as pool:
        forks = list(pool.map(lambda n: origin.fork(session=f"try-{n}", snapshot=snapshot), range(10)))
        assert world.running() == [origin.key]
        list(pool.map(lambda fork: fork.exec(f"echo {fork.key} >>file"), forks))
    assert [fork.exec("cat ran file").stdout for fork in forks] == [f"once\nstart\n{f.key}\n" for f in forks]
    assert origin.exec("cat file").stdout == "start\nlater\n"


def test_a_seeded_sandboxs_patch_applies_to_the_original(any_world, seed):
    world = any_world
    world.write(seed="template", docker={"initCommand": "test -e app.py && touch initialised"})
    box = world.manager(watch=False).get_or_create()
    world.run(
        "sed -i s/two/2/ app.py; chmod +x app.py; rm gone; mkdir new; printf '\\0\\2' >'new/a b'; ln -s app.py link"
    )
    assert (seed / "app.py").read_text() == "one\ntwo\nthree\n"
    patch = (
        box.patch("seed")
        if world.engine.address == "fake://"
        else world.spawn("snapshot", "diff", "seed", "--patch").communicate()[0]
    )
    subprocess.run(["git", "apply"], input=patch, cwd=seed, check=True)
    assert {name: found[2] for name, found in described(seed).items()} == {
        "app.py": b"one\n2\nthree\n",
        "initialised": b"",
        "link": "app.py",
        "new": None,
        "new/a b": b"\0\2",
    }


def test_a_seed_goes_only_into_new_storage_and_plan_shows_it_as_a_grant(fake_world, seed):
    world = fake_world
    world.apply()
    world.write(seed="template", snapshots={"exclude": "gone"})
    assert changed(world.plan()[0])["seed"] == "widens"
    world.settle()
    world.cli("recreate", "--all", "--force")
    assert os.listdir(world.mounted()) == []
    box = world.manager(watch=False).get_or_create("ann", "1")
    assert described(world.mounted(key=box.key)) == described(seed)
    assert [(one.name, one.size) for one in box.snapshots()] == [("seed", 14)]
    world.run("rm app.py", box.key)
    box.remove()
    box.start()
    assert world.run("ls", box.key) == (0, "gone")
    assert [change.path for change in box.fork("ann", "2").diff("seed")] == ["/workspace/app.py"]


def test_spares_are_seeded_and_are_replaced_when_the_seed_is_another(fake_world, seed):
    world = fake_world
    world.apply(scope="session", pool=1)
    assert "prune spare:main:1 spare" in world.apply(scope="session", pool=1, seed="template")
    box = world.manager(watch=False).get_or_create("ann", "1")
    assert (
        world.current(box.key).labels["sandctl.key"][:6],
        box.diff("seed"),
        world.run("ls", box.key)[1],
    ) == (
        "spare:",
        [],
        "app.py\ngone",
    )


def test_a_seed_that_is_missing_or_too_large_fails_the_start_and_a_later_one_gets_it(fake_world, seed):
    world = fake_world
    for keys, said in (
        ({"seed": "typo"}, "no such folder"),
        ({"seed": "template", "disk": "8m"}, r"more than disk \(8m\)"),
    ):
        (seed / "large").write_bytes(b"x" * (9 << 20))
        world.write(**keys)
        world.reconcile()
        with pytest.raises(SandboxFailed, match=said):
            world.use("agent:main")
    assert brief(world.reconcile()) == ["create agent:main"]
    world.apply(seed="template")
    assert described(world.mounted()) == described(seed)


@pytest.mark.parametrize("folder", ["~/.ssh", "/etc", "~/.local/state"])
def test_a_seed_may_show_no_more_than_a_mount(fake_world, folder):
    fake_world.write(seed=folder)
    ran = fake_world.cli("validate")
    assert (ran.code, "sandbox.seed" in ran.err) == (2, True)


def test_a_seed_that_a_sandbox_has_swapped_for_a_link_is_not_followed(fake_world, seed, tmp_path):
    world, agents = fake_world, {"main": {"workspace": "template", "sandbox": {"workspaceAccess": "rw"}}}
    world.apply(agents)
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").touch()
    (seed / "inner").symlink_to(outside)
    world.write({"main": {}}, seed="template/inner", scope="session")
    with pytest.raises(SandboxFailed, match="copy its seed"):
        world.manager(watch=False).get_or_create("ann", "1")
    assert list(world.state.rglob("secret")) == []


def test_a_fork_has_what_snapshots_leave_out_and_no_more_tools(chat):
    chat.declare(snapshots={"exclude": ["cache"]})
    chat.manager.get_or_create("ann", "1", tools=["read"])
    (chat.workspace / "cache").write_text("kept")
    assert chat.cli("fork", "--to-user", "bob", "--to-chat", "1").out == "chat:main:bob:1\n"
    [listed] = chat.manager.list("bob")
    assert (listed.state, chat.world.plan()) == ("stopped", [])
    assert chat.manager.get("bob", "1").read_file("cache") == b"kept"
    assert chat.manager._controller.state.tool_allowlists.of(listed.key) == ["read"]


def test_a_fork_overwrites_nothing(chat):
    (chat.workspace / "file").write_text("first")
    chat.box.fork("bob", "1")
    (chat.workspace / "file").write_text("second")
    for arguments, said in ((("bob", "1"), "has files already"), (("ann", "1"), "to itself")):
        with pytest.raises(StorageError, match=said):
            chat.box.fork(*arguments)
    with pytest.raises(InvalidSelection):
        chat.box.fork()
    (project := chat.world.folder / "app").mkdir()
    chat.world.write({"main": {"workspace": "app"}}, scope="session", workspaceAccess="rw")
    chat.manager.reconcile()
    with pytest.raises(StorageError, match="never overwritten"):
        chat.box.fork(session="shares-the-project")
    assert (os.listdir(project), (chat.folder_of("chat:main:bob:1") / "file").read_text()) == ([], "first")


def test_a_fork_that_was_cut_short_does_not_serve_and_can_be_run_again(chat, monkeypatch):
    for name in "ab":
        (chat.workspace / name).write_text(name)
    write = writing._write

    def until_full(folder, name, entry, chunks):
        if entry.path.endswith("b"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, name, entry, chunks)

    monkeypatch.setattr(writing, "_write", until_full)
    with pytest.raises(StorageError, match="make room"):
        chat.box.fork("bob", "1")
    monkeypatch.setattr(writing, "_write", write)
    assert [info.key for info in chat.manager.list("bob")] == ["chat:main:bob:1"]
    assert "chat:main:bob:1" not in chat.manager.export(io.BytesIO())
    with pytest.raises(SandboxFailed, match="was cut short; run that again"):
        chat.manager.get_or_create("bob", "1")
    (fork := chat.box.fork("bob", "1")).start()
    assert chat.world.run("cat a b", fork.key) == (0, "ab")


def test_holes_and_second_names_do_not_count_against_the_disk_of_a_fork(chat):
    chat.world.write(disk="20m")
    (chat.workspace / "file").write_bytes(os.urandom(12 << 20))
    os.link(chat.workspace / "file", chat.workspace / "same")
    with open(chat.workspace / "sparse", "wb") as file:
        file.truncate(100 << 20)
    assert (chat.folder_of(chat.box.fork("bob", "1").key) / "sparse").stat().st_size == 100 << 20
