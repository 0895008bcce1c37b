"""Export and import, and archives that sandctl did not write."""

import io
import json
import os
import subprocess
import tarfile

import pytest

from sandctl import StorageError
from sandctl.trees import archive as archives
from support.trees import FINGERPRINT, described

KEY = "chat:main:bob:1"
FILES = "mkdir -m 750 app; echo text >app/file; ln -s app/file link; head -c 3000000 /dev/urandom >data; echo own >~/own"


@pytest.mark.slow
def test_a_chat_goes_from_docker_to_the_cluster_and_back_with_its_files(
    real_world, kubernetes_world, tmp_path
):
    laptop, cluster, keys = (
        real_world.sibling("laptop"),
        kubernetes_world,
        {"docker": {"initCommand": "echo once >>ran"}},
    )
    selection = ("--user", "ann", "--chat", "1")

    def inside(world, script):
        return world.manager(watch=False).get_or_create("ann", "1").exec(script).stdout

    laptop.write(**keys)
    cluster.write(**keys)
    made = inside(laptop, f"{FILES}; {FINGERPRINT}")
    assert laptop.cli("export", tmp_path / "out.tar", *selection).out == "chat:main:ann:1: exported\n"
    assert cluster.cli("import", tmp_path / "out.tar").out == "chat:main:ann:1: imported\n"
    assert inside(cluster, FINGERPRINT) == made
    changed = inside(cluster, f"rm data; echo cluster >>app/file; {FINGERPRINT}")
    assert cluster.cli("export", tmp_path / "back.tar.gz", "--all").code == 0
    refused = laptop.cli("import", tmp_path / "back.tar.gz")
    assert (refused.code, "--force" in refused.err, inside(laptop, FINGERPRINT)) == (1, True, made)
    assert laptop.cli("import", tmp_path / "back.tar.gz", "--force").code == 0
    assert (inside(laptop, FINGERPRINT), inside(laptop, "cat ran ~/own")) == (changed, "once\nown\n")


def test_an_archive_goes_through_a_pipe_between_instances(real_world):
    other = real_world.sibling("other")
    for world in (real_world, other):
        world.write()
    real_world.manager(watch=False).get_or_create("ann", "1").write_file("file", "piped")
    writer = real_world.spawn("export", "-", "--user", "ann")
    assert other.spawn("import", "-", stdin=writer.stdout).communicate()[0] == b"chat:main:ann:1: imported\n"
    assert other.manager(watch=False).get("ann", "1").read_file("file") == b"piped"


def test_it_takes_a_selection_with_its_pruned_chats_and_tar_can_repack_it(chat, tmp_path):
    (chat.workspace / "file").write_text("kept")
    was = described(chat.workspace)
    chat.manager.get_or_create("bob", "1", tools=["read"])
    chat.manager.get_or_create("ann", "2")
    chat.box.remove()
    assert chat.manager.export(tmp_path / "ann.tar", "ann") == ["chat:main:ann:2", chat.box.key]
    assert len(chat.world.cli("export", tmp_path / "all.tar", "--all", "--json").json["sandboxes"]) >= 3
    assert (tmp_path / "all.tar").stat().st_mode & 0o077 == 0
    (unpacked := tmp_path / "unpacked").mkdir()
    subprocess.run(["tar", "-xpf", tmp_path / "all.tar", "-C", unpacked], check=True)
    subprocess.run(["tar", "--format=pax", "-czf", tmp_path / "again.tgz", "-C", unpacked, "."], check=True)
    chat.world.cli("down", "--purge", "--force")
    assert chat.box.key in chat.manager.import_(tmp_path / "again.tgz")
    assert (described(chat.workspace), chat.manager._controller.state.tool_allowlists.of(KEY)) == (
        was,
        ["read"],
    )


def test_an_import_writes_nothing_unless_all_of_it_can_be_taken_and_force_keeps_a_snapshot(chat, tmp_path):
    (file := chat.workspace / "file").write_text("exported")
    other = chat.box.fork("abe", "1")
    chat.manager.export(tmp_path / "all.tar")
    other.remove(purge=True)
    file.write_text("since")
    with pytest.raises(StorageError, match="has files already; --force"):
        chat.manager.import_(tmp_path / "all.tar")
    assert (chat.manager.list("abe"), file.read_text()) == ([], "since")
    chat.manager.import_(tmp_path / "all.tar", force=True)
    assert file.read_text() == "exported"
    chat.box.restore(kept := chat.box.snapshots()[-1])
    assert (file.read_text(), kept.name.startswith("before-import-")) == ("since", True)
    assert "end it in .tar or .tar.gz" in chat.world.cli("export", tmp_path / "all.tar.xz", "--all").err


def test_an_export_that_fails_leaves_an_earlier_archive_as_it_was(chat, tmp_path):
    (target := tmp_path / "out/kept.tar").parent.mkdir()
    target.write_text("earlier")
    with open(chat.workspace / "sparse", "wb") as file:
        file.truncate(100 << 30)
    ran = chat.cli("export", target)
    assert (ran.code, "over 8 GiB of holes" in ran.err) == (1, True)
    assert (os.listdir(target.parent), target.read_text()) == (["kept.tar"], "earlier")


@pytest.mark.parametrize(("kept", "padding"), [(0, 0), (700, 0), ((2 << 20) + 5, (1 << 20) - 5)])
def test_a_file_that_shrinks_does_not_end_an_export(chat, tmp_path, monkeypatch, kept, padding):
    (file := chat.workspace / "log").write_bytes(b"x" * (3 << 20))
    (chat.workspace / "next").write_text("whole")
    pack = archives.pack
    monkeypatch.setattr(archives, "_CHUNKS_READ_AHEAD", 2)
    monkeypatch.setattr(archives, "pack", lambda *given: os.truncate(file, kept) or pack(*given))
    ran = chat.cli("export", tmp_path / "out.tar")
    assert (ran.code, "/workspace/log" in ran.err) == (0, bool(padding))
    chat.empty()
    chat.manager.import_(tmp_path / "out.tar", force=True)
    assert (file.read_bytes(), (chat.workspace / "next").read_text()) == (
        b"x" * kept + bytes(padding),
        "whole",
    )


def member(name, kind=tarfile.REGTYPE, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def archive(*members, key=KEY, version=1, index=True):
    listed = {
        "version": version,
        "sandboxes": [{"key": key, "folder": "x", "initialised": False, "tools": None}],
    }
    own = [member("x/workspace", tarfile.DIRTYPE), member("x/workspace/first", data=b"first"), *members]
    with tarfile.open(fileobj=(made := io.BytesIO()), mode="w") as packed:
        for info, data in own + [member("sandctl.json", data=json.dumps(listed).encode())] * index:
            packed.addfile(info, io.BytesIO(data))
    return made.getvalue()


def link(name, target, kind=tarfile.SYMTYPE):
    return member(f"x/{name}", kind, linkname=target)


def sparse(size):
    headers = {"GNU.sparse.map": "0,1", "GNU.sparse.size": str(size), "GNU.sparse.numblocks": "1"}
    return member("x/workspace/sparse", data=b"x", pax_headers=headers)


# name: (the archive for a folder outside, what is said)
HOSTILE = {
    "dots": (lambda out: archive(member("x/workspace/../../../file")), "leads outside"),
    "absolute": (lambda out: archive(member(f"{out}/file")), "leads outside"),
    "through a link": (
        lambda out: archive(link("workspace/a", str(out)), member("x/workspace/a/file")),
        "not something",
    ),
    "a folder, then a link": (
        lambda out: archive(
            member("x/workspace/a", tarfile.DIRTYPE),
            member("x/workspace/a/file"),
            link("workspace/a", str(out)),
        ),
        "not something",
    ),
    "a root that is a link": (
        lambda out: archive(link("home", str(out)), member("x/home/file")),
        "not something",
    ),
    "a third root": (lambda out: archive(member("x/bound-for", tarfile.DIRTYPE)), "not something"),
    "a hard link out": (
        lambda out: archive(link("workspace/a", f"{out}/secret", tarfile.LNKTYPE)),
        "leads outside",
    ),
    "a hard link across": (
        lambda out: archive(link("workspace/a", "y/workspace/first", tarfile.LNKTYPE)),
        "hard link",
    ),
    "a sparse file": (lambda out: archive(sparse(100 << 30)), "over 8 GiB of holes"),
    "deep": (lambda out: archive(member("x/workspace/" + "a/" * 300 + "file")), "folders deep"),
    "a huge header": (
        lambda out: archive(member("x/workspace/a", pax_headers={"x": "y" * 2**21})),
        "oversized header",
    ),
    "a time past any": (
        lambda out: archive(member("x/workspace/a", pax_headers={"mtime": "1e40"})),
        "not something",
    ),
    "a key that is a path": (lambda out: archive(key="../../x"), "not a sandbox's key"),
    "a spare's key": (lambda out: archive(key="spare:main:1"), "not a sandbox's key"),
    "an unknown agent": (lambda out: archive(key="chat:other:bob:1"), "agent other is not in the policy"),
    "newer": (lambda out: archive(version=2), "newer sandctl"),
    "no index": (lambda out: archive(index=False), "was cut short"),
    "cut short": (lambda out: archive(member("x/workspace/a", data=bytes(9000)))[:5000], "not a whole tar"),
    "empty": (lambda out: b"", "not a whole tar"),
    "text": (lambda out: b"agents: {}" * 100, "not a whole tar"),
    "broken gzip": (lambda out: b"\x1f\x8b\x08\0" + bytes(range(250)) * 9, "not a whole tar"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_archive_is_refused_and_nothing_is_written(chat, tmp_path, case):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("secret")
    make, said = HOSTILE[case]
    (tmp_path / "in.tar").write_bytes(make(outside))
    before = described(outside), sorted(chat.world.state.glob("s*/*/*")), sorted(os.listdir(chat.world.state))
    ran = chat.world.cli("import", tmp_path / "in.tar", "--force")
    assert (ran.code, said in ran.err) == (1, True), ran.err
    assert (
        described(outside),
        sorted(chat.world.state.glob("s*/*/*")),
        sorted(os.listdir(chat.world.state)),
    ) == before


def test_an_archive_of_too_many_files_is_refused(chat, monkeypatch):
    monkeypatch.setattr(archives, "MOST_ENTRIES", 10)
    with pytest.raises(StorageError, match="has over 10 files"):
        chat.manager.import_(io.BytesIO(archive(*(member(f"x/workspace/{n}") for n in range(10)))))


def test_devices_and_privileges_are_left_out_and_a_link_stays_only_a_link(chat, tmp_path):
    odd = [member("x/workspace/device", tarfile.CHRTYPE), member("x/workspace/root", mode=0o6755, uid=77)]
    (tmp_path / "in.tar").write_bytes(archive(*odd, link("workspace/out", "/etc")))
    assert "x/workspace/device" in chat.world.cli("import", tmp_path / "in.tar").err
    found = described(folder := chat.folder_of(KEY))
    assert (sorted(found), found["root"][1], found["out"][2]) == (["first", "out", "root"], 0o755, "/etc")
    assert (folder / "root").stat().st_uid == folder.stat().st_uid
