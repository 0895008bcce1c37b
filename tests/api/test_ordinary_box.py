"""What a model does on any Linux box works in a sandbox too, on every transport.

Signals are sent only inside containers that these tests made.
"""

import asyncio
import enum
import io
import os
import re
import threading

import pytest

from sandctl import AsyncSandboxManager, FileError, OutcomeUnknown
from sandctl.api.arguments import BashText
from support.world import running_in, until

LOOP = "while echo out && echo err >&2; do echo >>{}; sleep 0.05; done"


def own_processes(box):
    names = box.exec("grep -s ^sandctl /proc/[0-9]*/comm").stdout
    return {line.split("/")[2] for line in names.splitlines()}


def pkill(box, signal, pattern, *, whole=False):
    """Debian's busybox has no `pkill`, so there it does what a model would try next."""
    if box.exec("command -v pkill").exit_code == 0:
        box.exec(["pkill", signal, *["-f"] * whole, pattern])
        return
    listed = box.exec(["ps", "-o", f"pid,{'args' if whole else 'comm'}"]).stdout.splitlines()[1:]
    rows = (line.split(None, 1) for line in listed)
    box.exec(["kill", signal, *(pid for pid, text in rows if re.search(pattern, text))])


def test_killing_by_name_hits_only_the_agents_own(make_box):
    box = make_box(egress={"allow": ["example.org"]})
    gate, arriving = threading.Event(), threading.Event()

    def slowly():
        yield b"first "
        arriving.set()
        gate.wait()
        yield b"second"

    writer = threading.Thread(target=box.write_file, args=("python-node-cat.sh", slowly()))
    with box.stream(["tail", "-f", "/dev/null"]), box.stream(["grep", "-m1", "."], interactive=True) as other:
        kept, victim = box.spawn(["tail", "-f", "/dev/null"]), box.spawn(["sleep", "7101"])
        writer.start()
        try:
            arriving.wait()
            until(lambda: any(entry.name.startswith(".sandctl") for entry in box.list_dir()))
            before = own_processes(box) & own_processes(box)
            for pattern in ("pytho[n]", "nod[e]", "slee[p].7101", "forwarde[r]"):
                pkill(box, "-9", pattern, whole=True)
            pkill(box, "-9", "python|node|^sh$")
            box.exec("ps -A -o pid,args | grep 'pytho[n]' | awk '{print $1}' | xargs -r kill -9")
            for whole in (False, True):
                pkill(box, "-TERM", "cat|sh|sandctl", whole=whole)
            assert (until(victim.poll), kept.poll()) == (137, None)
            # Only the victim's supervisor has ended.
            until(lambda: len(before - own_processes(box)) == 1)
        finally:
            gate.set()
        other.write("still here\n")
        assert ("".join(piece.text for piece in other), other.exit_code) == ("still here\n", 0)
    writer.join()
    assert box.read_file("python-node-cat.sh") == b"first second"


def test_the_kernel_kills_commands_for_memory_before_sandctls_own_and_those_need_no_tmp(make_box, tmp_path):
    box = make_box({"tmpfs": ["/tmp:size=1m", "/var/tmp:size=1m", "/run:size=1m"]})
    scores = "sleep 0.5; cat /proc/self/oom_score_adj /proc/$PPID/oom_score_adj; :"
    (spawned := box.spawn(scores)).wait()
    for output in (box.exec(scores).stdout, spawned.read().decode()):
        own, parents = map(int, output.split())
        assert own == 1000 > parents
    box.exec("for d in /tmp /var/tmp /run /dev/shm; do cat /dev/zero >$d/full; done; echo old >a; ln a b")
    (tree := tmp_path / "tree").mkdir()
    (tree / "a").write_text("copied")
    box.copy_to(f"{tree}/.", ".")
    box.write_file("c", b"new")
    box.write_file("b", box.read_file("b") + b"!")
    assert box.exec(f"cat a c #{'x' * 200_000}").stdout == "copied!new"


def test_a_write_keeps_what_the_file_is(make_box, real_world, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    # Not in the shared folder, where the sandbox could swap a bind's source for a link.
    (tmp_path / "apart").mkdir()
    names = ("../apart/alone", "../apart/on-root", "linked", "marked", "others")
    for name in names:
        (shared / name).write_text("old, and longer than the new")
        (shared / name).chmod(0o666)
    shared.chmod(0o777)
    os.link(shared / "linked", shared / "second")
    os.setxattr(shared / "marked", "user.mark", b"kept")
    binds = [
        f"{shared}:/data:rw",
        f"{tmp_path}/apart/alone:/data/bound:rw",
        f"{tmp_path}/apart/on-root:/app.conf:rw",
    ]
    (shared / "bound").touch()
    (shared / "pointer").symlink_to("others")
    box = make_box({"binds": binds})
    if os.getuid() == 0:
        for name in ("../apart/alone", "linked", "marked"):
            os.chown(shared / name, *map(int, box.exec("id -u; id -g").stdout.split()))

    def identities():
        found = [(shared / name).stat() for name in names]
        kept = [(each.st_uid, each.st_gid, each.st_mode, each.st_nlink) for each in found]
        return kept, os.getxattr(shared / "marked", "user.mark"), sorted(os.listdir(shared))

    def failing():
        yield b"x" * 2_000_000
        raise ZeroDivisionError

    before, inside = identities(), ("bound", "linked", "marked", "pointer")
    for path in (*(f"/data/{name}" for name in inside), "/app.conf"):
        box.write_file(path, b"new")
    for path in ("/data/bound", "/app.conf"):
        with pytest.raises(ZeroDivisionError):
            box.write_file(path, failing())
    assert [(shared / name).read_text() for name in (*names, "second")] == ["new"] * 6
    (tree := tmp_path / "tree").mkdir()
    for name in inside:
        (tree / name).write_text("copied, and longer")
    box.copy_to(tree, "/data")
    box.copy_to(tree / "bound", "/app.conf")
    assert [(shared / name).read_text() for name in (*names, "second")] == ["copied, and longer"] * 6
    assert (identities(), (shared / "pointer").is_symlink()) == (before, True)
    assert [entry.name for entry in box.list_dir("~") if entry.name.startswith(".sandctl-")] == []


def test_a_write_that_finds_no_room_loses_nothing_and_a_copy_replaces_what_it_can_not_write(
    make_box, tmp_path
):
    box = make_box({"tmpfs": ["/tmp:size=1m"]})
    box.exec("echo old | tee /tmp/single >/tmp/linked; ln /tmp/linked /tmp/second")
    for path in ("/tmp/single", "/tmp/linked"):
        with pytest.raises(FileError, match=r"No space left.*docker\.tmpfs"):
            box.write_file(path, b"x" * 2_000_000)
    assert box.exec("cat /tmp/*; ls -A /tmp").stdout.split() == [*["old"] * 3, "linked", "second", "single"]
    (tree := tmp_path / "tree").mkdir()
    for name in ("object", "script", ".hidden"):
        (tree / name).write_text("new ")
    (tree / "script").chmod(0o755)
    box.exec("echo old | tee object >script; chmod 444 object; chmod 600 script")
    box.copy_to(f"{tree}/.", ".")
    assert box.exec("cat object script .hidden; stat -c %a script").stdout == "new new new 700\n"


def test_shell_text_of_any_length_runs_and_its_input_stays_its_own(make_box):
    box, body = make_box(), "é $HOME `x` \\ '\"\n" * 150_000
    text = f"cat >file <<'END'\n{body}END\ncat; echo \"[$_sandctl_text]\"; exit 3"
    for command, stdin in (
        (text, None),
        (["sh", "-ec", text], b"own\n"),
        (BashText(text), io.BytesIO(b"own\n")),
    ):
        result = box.exec(command, stdin=stdin)
        assert (result.exit_code, result.stdout, result.stderr) == (3, "own\n" * bool(stdin) + "[]\n", "")
        assert box.read_file("file").decode() == body
        box.remove_file("file")
    with box.stream(text, interactive=True) as stream:
        stream.write("typed\n")
        stream.close_stdin()
        assert "".join(piece.text for piece in stream) == "typed\n[]\n"
    process = box.spawn(text)
    assert (process.wait(), process.read(), process.command[-1] == text) == (3, b"[]\n", True)
    assert box.exec(text, cwd="/nowhere").exit_code == 126


def test_text_for_bash_gets_it_where_the_image_has_it_and_does_not_match_its_own_pkill(make_box):
    box = make_box()
    has_bash = box.exec("command -v bash").exit_code == 0
    result = box.exec(BashText("pkill -f server.py; echo {a,b}; [ -c /dev/stdin ]"))
    assert (result.exit_code, result.stdout) == (0, "a b\n" if has_bash else "{a,b}\n")


@pytest.mark.parametrize("text", [lambda value: enum.StrEnum("Words", {"one": value}).one, BashText])
def test_arguments_may_be_subclasses_of_text_and_numbers(box, text):
    box.write_file(text("folder/file"), text("kept"), mode=enum.IntEnum("Modes", {"own": 0o600}).own)
    ran = box.exec(
        [text("sh"), text("-c"), text("cat file; echo $NAME; stat -c %a file")],
        cwd=text("folder"),
        env={text("NAME"): text("!")},
    )
    assert ran.stdout == "kept!\n600\n"
    box.remove_file(text("folder"), recursive=True)


def test_daemons_that_print_outlive_the_command_line_and_the_setup_command(make_box, real_world):
    box = make_box({"setupCommand": f"({LOOP.format('setup')}) &"})
    ways = {
        "nohup": "nohup sh -c '{}' &",
        "setsid": "setsid sh -c '{}' &",
        "orphan": "( ({}) & )",
    }
    if box.exec("command -v nohup").exit_code:  # Debian's busybox has none, and this is what it does
        ways["nohup"] = "(trap '' HUP; exec sh -c '{}') &"
    script = "\n".join(way.format(LOOP.format(name)) for name, way in ways.items())
    assert real_world.spawn("exec", "--", "sh", "-c", script).wait() == 0
    # More turns than fit in the two seconds for which an engine keeps an ended exec's pipes open.
    files = [real_world.mounted() / name for name in (*ways, "setup")]
    sizes = {file: file.stat().st_size if file.exists() else 0 for file in files}
    until(lambda: all(file.exists() and file.stat().st_size > size + 50 for file, size in sizes.items()))
    pkill(box, "-9", "whil[e] echo out", whole=True)
    until(lambda: running_in(box, "wc") == 0)


def test_a_workspace_that_a_command_closed_is_open_for_the_next(make_box):
    box = make_box()
    box.exec("mkdir sub closed; echo kept >sub/file; chmod 000 closed")
    for cwd, path in ((None, "sub/file"), ("sub", "file")):
        assert box.exec("chmod 000 /workspace").exit_code == 0
        assert box.exec(["cat", path], cwd=cwd).stdout == "kept\n"
    box.exec("chmod -x /workspace")
    assert box.spawn("touch new").wait() == 0
    # Any other mode, and any other folder, is the sandbox's own affair.
    box.exec("chmod 500 /workspace")
    assert box.exec("true", cwd="closed").exit_code == 126
    assert box.exec("stat -c %a . closed; chmod 700 . closed").stdout.split() == ["500", "0"]


def test_a_character_that_a_cap_or_a_chunk_cuts_is_not_garbled(make_box):
    box = make_box()
    result = box.exec(["printf", "a😀"], max_output=3)
    assert (result.stdout, result.stdout_bytes, result.truncated) == ("a", "a😀".encode()[:3], True)
    with box.stream(["cat"], interactive=True) as stream:
        pieces = [stream.write(bytes([byte])) and next(stream) for byte in "é😀".encode() + b"\xff"]
    assert [piece.text for piece in pieces] == ["", "é", "", "", "", "😀", "\ufffd"]


def test_awaited_calls_do_the_same(make_box, real_world):
    make_box({"memory": "64m"})

    async def main():
        async with AsyncSandboxManager(real_world.path, watch=False) as manager:
            box = await manager.get_or_create()
            with pytest.raises(OutcomeUnknown):
                await box.exec("kill -9 -1; sleep 7102")
            hog = f"echo é; tail /dev/zero #{'x' * 200_000}"
            async with box.stream(hog) as stream:
                assert "".join([piece.text async for piece in stream if piece.stream == "stdout"]) == "é\n"
            await (process := await box.spawn(hog)).wait()
            return stream.limits, (await box.exec(hog)).limits, await process.limits()

    assert [[hit.key for hit in hits] for hits in asyncio.run(main())] == [["docker.memory"]] * 3
