"""Renaming, links' targets, and watching a folder."""

import asyncio

import pytest

from sandctl import AsyncSandboxManager, FileError, FileMissing, ImageError, InvalidArgument, NotAFolder
from support.world import running_in, until


def test_a_rename_replaces_a_file_makes_parents_and_crosses_file_systems(box, real_world):
    box.exec("echo new >-a; echo old >b; mkdir -p tree/inner full/x; ln -s nowhere link")
    box.rename("-a", "b")
    box.rename("link", "made/on/the way")
    box.rename("tree", "/tmp/tree")
    assert real_world.cli("mv", "/tmp/tree", "~/tree").code == 0
    assert (box.read_file("b"), box.list_dir("made/on")[0].target, box.stat("~/tree/inner").is_dir) == (
        b"new\n",
        "nowhere",
        True,
    )
    with pytest.raises(FileMissing):
        box.rename("-a", "unmade/b")
    for source, destination in (("b", "full"), ("made", "full"), (".", "/tmp/all")):
        with pytest.raises(FileError):
            box.rename(source, destination)
    assert [entry.name for entry in box.list_dir()] == ["b", "full", "made"]


def test_a_rename_that_fails_names_both_paths_and_makes_nothing(box):
    box.write_file("folder/file", "")
    with pytest.raises(FileError, match="can't be renamed to /etc/file"):
        box.rename("folder/file", "/etc/file")
    with pytest.raises(FileError, match="into itself"):
        box.rename("folder", "folder/deep/down")
    with pytest.raises(InvalidArgument, match="whole new name"):
        box.rename("folder/file", "folder/other/")
    assert box.exec("ls folder").stdout == "file\n"


def test_a_link_tells_its_target(box):
    box.exec(["sh", "-c", 'echo text >file; ln -s file .near; ln -s "$0" "odd link"', "../é/\n x"])
    listed = [(entry.name, entry.kind, entry.target) for entry in box.list_dir()]
    assert listed == [
        (".near", "symlink", "file"),
        ("file", "file", None),
        ("odd link", "symlink", "../é/\n x"),
    ]
    assert (box.stat(".near").kind, box.stat(".near").target, box.stat("file").target) == (
        "file",
        "file",
        None,
    )


def test_a_stopped_chats_links_tell_their_targets_too(fake_world):
    fake_world.write()
    box = fake_world.manager(watch=False).get_or_create("ann", "1")
    fake_world.run("ln -s /etc/passwd link", box.key)
    box.stop()
    assert ([entry.target for entry in box.list_dir()], fake_world.running()) == (["/etc/passwd"], [])


def changes_until(watch, last):
    """Without repeats, since one write may be told in several parts."""
    seen = []
    for change in watch:
        if change.path.endswith(last):
            return list(dict.fromkeys(seen))
        seen.append(f"{change.change} {change.path.removeprefix('/workspace/')}")
    return [*seen, "it ended"]


def test_a_watch_tells_each_change_until_its_folder_goes(real_world):
    real_world.write()
    box = real_world.manager(watch=False).get_or_create()
    box.exec("mkdir -p src/old; touch src/kept")
    with box.watch("src") as flat, box.watch("src", recursive=True) as deep:
        box.write_file("src/kept", "text")
        box.exec(
            "cd src; mkdir -p new/inner; mkdir new/inner/x; mv kept moved; ln -s /tmp link; touch /tmp/outside; rmdir old"
        )
        box.mkdir("src/end")
        top = [
            "changed src/kept",
            "added src/new",
            "removed src/kept",
            "added src/moved",
            "added src/link",
            "removed src/old",
        ]
        assert changes_until(flat, "end") == top
        assert sorted(changes_until(deep, "end")) == sorted(
            [*top, "added src/new/inner", "added src/new/inner/x"]
        )
        box.exec("mv src/new src/renamed; mkdir src/end/again")
        changes_until(deep, "again")
        box.exec("rmdir src/renamed/inner/x; mkdir src/last")
        assert "removed src/renamed/inner/x" in changes_until(deep, "last")
        box.exec("rm -r src")
        assert changes_until(flat, "nothing")[-1] == "it ended"
    until(lambda: running_in(box, "sandctl-watch") == 0)
    box.write_file("file", "")
    for path, error in (("typo", FileMissing), ("file", NotAFolder)):
        with pytest.raises(error):
            box.watch(path)
    command = real_world.spawn("changes", "--json")
    command.stderr.readline()
    box.remove_file("file")
    assert command.stdout.readline() == b'{"path": "/workspace/file", "change": "removed"}\n'


def test_to_tire_of_waiting_for_a_change_loses_none(real_world):
    async def main():
        async with AsyncSandboxManager(real_world.path, watch=False) as manager:
            box = await manager.get_or_create()
            async with box.watch() as watch:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(watch), 0.05)
                await box.mkdir("new")
                return (await anext(watch)).path

    real_world.write()
    assert asyncio.run(main()) == "/workspace/new"


def test_a_watch_needs_python(real_world):
    real_world.write(docker={"image": real_world.outside.busybox})
    with pytest.raises(ImageError, match="needs python3"):
        real_world.manager(watch=False).get_or_create().watch()
