"""Commands, on every transport."""

import gc
import hashlib
import io
import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandctl import OutcomeUnknown, WorkInterrupted
from support.engines import one_transport
from support.world import running_in, until

ALL_BYTES = bytes(range(256))
TREE = "sleep 7001 & setsid sleep 7001 & (setsid sleep 7001 &); env -i sleep 7001 & echo up; wait"


@pytest.mark.every_case
def test_a_command_gives_its_code_and_both_streams_exactly(box):
    result = box.exec("printf out; printf err >&2; exit 3")
    assert (result.exit_code, result.stdout, result.stderr) == (3, "out", "err")
    assert (result.timed_out, result.truncated) == (False, False)
    assert box.exec(["printf", "%s|", "a b", "$(id)", "", "é;*"]).stdout == "a b|$(id)||é;*|"
    assert box.exec("kill -TERM $$").exit_code == 143
    assert box.exec("cat").stdout == ""


def test_folder_and_variables_are_the_calls_own(box):
    box.mkdir("sub dir")
    assert (
        box.exec('pwd; echo "$A"', cwd="sub dir", env={"A": "x\n$y"}).stdout == "/workspace/sub dir\nx\n$y\n"
    )
    assert box.exec('pwd; echo "[$A] $HOME"').stdout == "/workspace\n[] /home/sandbox\n"


def test_what_can_not_start_is_a_result_that_names_it(box):
    missing, nowhere = box.exec(["no-such-program"]), box.exec(["true"], cwd="/no/where")
    assert (missing.exit_code, "no-such-program" in missing.stderr) == (127, True)
    assert (nowhere.exit_code, "/no/where" in nowhere.stderr) == (126, True)


def test_input_of_any_kind_and_size_comes_back_byte_for_byte(box):
    large = random.Random(1).randbytes(5_000_000)
    for given, expected in (
        (b"", b""),
        (ALL_BYTES, ALL_BYTES),
        ("é", "é".encode()),
        (large, large),
        (io.BytesIO(large), large),
        (iter([b"a", b"", b"b"]), b"ab"),
    ):
        assert box.exec(["cat"], stdin=given).stdout_bytes == expected
    assert box.exec(["head", "-c", "1"], stdin=large).stdout_bytes == large[:1]


def test_input_that_fails_midway_is_not_passed_off_as_whole(box):
    def failing():
        yield b"part"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        box.exec("cat >/dev/null && touch whole", stdin=failing())
    assert box.list_dir() == []


@one_transport
def test_captured_output_is_capped_and_a_stream_is_not(box):
    script = "head -c 20000000 /dev/zero; echo done >&2"
    result = box.exec(script)
    assert (len(result.stdout_bytes), result.truncated, result.stderr) == (16 * 2**20, True, "done\n")
    assert sum(len(piece.data) for piece in box.stream(script) if piece.stream == "stdout") == 20_000_000


def test_a_stream_gives_output_as_it_is_made_and_takes_input(box):
    with box.stream('while read -r line; do echo "<$line>"; done; exit 4', interactive=True) as stream:
        for word in ("one", "two"):
            stream.write(f"{word}\n")
            assert (next(stream).data, stream.exit_code) == (f"<{word}>\n".encode(), None)
        stream.close_stdin()
        assert (list(stream), stream.exit_code) == ([], 4)


def test_a_reader_that_has_stopped_stalls_nothing_else_and_loses_nothing(box):
    with box.stream("head -c 30000000 /dev/zero") as slow:
        first = len(next(slow).data)
        assert [box.exec(["echo", str(n)]).stdout for n in range(5)] == [f"{n}\n" for n in range(5)]
        assert first + sum(len(piece.data) for piece in slow) == 30_000_000


@pytest.mark.every_case
def test_a_timeout_ends_the_whole_tree_and_nothing_else(box):
    with box.stream(["sleep", "7002"]):
        result = box.exec(TREE, timeout=1)
        assert (result.timed_out, result.exit_code, result.stdout) == (True, 124, "up\n")
        until(lambda: running_in(box, "7001") == 0)
        assert running_in(box, "7002") >= 1


def test_closing_or_dropping_a_stream_ends_its_tree(box):
    for end in (lambda streams: streams[0].close(), lambda streams: (streams.clear(), gc.collect())):
        streams = [box.stream(TREE)]
        until(lambda: running_in(box, "7001") == 4)
        end(streams)
        until(lambda: running_in(box, "7001") == 0)


def test_a_caller_that_is_killed_takes_its_tree_and_nothing_else(box, real_world):
    with box.stream(["sleep", "7002"]):
        caller = real_world.spawn("exec", "--", "sh", "-c", TREE)
        until(lambda: running_in(box, "7001") == 4)
        caller.kill()
        until(lambda: running_in(box, "7001") == 0)
        assert running_in(box, "7002") >= 1


def test_a_daemon_that_a_command_leaves_neither_holds_it_up_nor_is_ended(box):
    assert box.exec("sleep 7003 & echo left").stdout == "left\n"
    assert running_in(box, "7003") == 1


@pytest.mark.every_case
def test_a_background_process_outlives_its_caller_and_is_found_read_and_killed(box, real_world):
    caller = real_world.program(
        "print(manager.get_or_create().spawn('echo $A; echo e >&2; sleep 7004', env={'A': 'hi'}).id)"
    )
    process = box.process(caller.communicate()[0].decode().strip())
    until(lambda: process.read("stderr"))
    assert (process.read(), process.read(offset=1), process.wait(0.05)) == (b"hi\n", b"i\n", None)
    assert real_world.cli("list", "--json").json["containers"][0]["busy"]
    process.kill()
    assert (process.poll(), running_in(box, "7004")) == (137, 0)
    assert not real_world.cli("list", "--json").json["containers"][0]["busy"]
    assert box.spawn("exit 5").wait() == 5
    assert [found.poll() for found in box.processes()] == [137, 5]


@one_transport
def test_the_oldest_records_of_ended_processes_go_and_a_running_ones_stays(box, monkeypatch):
    monkeypatch.setattr("sandctl.api.background._KEPT", 3)
    running, ended = box.spawn(["sleep", "7006"]), []
    for _ in range(12):
        ended.append(box.spawn("true"))
        ended[-1].wait()
    kept = [process.id for process in (running, *ended[-3:])]
    assert [process.id for process in box.processes()] == kept
    assert {entry.name for entry in box.list_dir("~/.sandctl/processes")} == set(kept)


@one_transport
def test_a_background_process_that_is_cut_off_says_why(box):
    process = box.spawn(["sleep", "7005"])
    assert box.stop() is False
    assert box.stop(now=True) is True
    with pytest.raises(WorkInterrupted, match="stopped by hand"):
        process.wait()


def test_the_channel_reopens_after_everything_in_the_sandbox_is_killed(box):
    with box.stream("echo run >> runs; echo up; sleep 7006") as victim:
        next(victim)
        with pytest.raises(OutcomeUnknown, match="not run again"):
            box.exec("kill -9 -1; sleep 7006")
    assert box.exec("cat runs").stdout == "run\n"
    assert running_in(box, "7006") == 0


@pytest.mark.slow
def test_a_sandbox_that_is_killed_paused_stopped_or_removed_comes_back_with_its_files(box, real_world):
    box.write_file("kept", b"kept")
    outside = real_world.outside
    for harm in (
        outside.kill,
        outside.pause,
        real_world.engine.remove,
        lambda _: box.stop(),
        lambda _: box.remove(),
    ):
        harm(real_world.current().id)
        assert box.exec(["cat", "kept"]).stdout == "kept"


@pytest.mark.slow
def test_a_thousand_commands_under_thread_load_are_exact_and_leak_nothing(real_world):
    real_world.write()
    box = real_world.manager(watch=False).get_or_create()
    silent = box.stream("until [ -e go ]; do sleep 0.2; done; echo finally")

    def run(n):
        result = box.exec(f"cat; echo e{n} >&2; exit {n % 100}", stdin=f"o{n}", timeout=120)
        return result.stdout, result.stderr, result.exit_code

    def held():
        inside = box.exec("ls /proc/$PPID/fd | wc -l").stdout
        return len(os.listdir("/proc/self/fd")), int(inside), threading.active_count()

    # The stream moves to a socket soon after the first command, which takes a descriptor on each side.
    until(lambda: "socket:" in box.exec("ls -l /proc/$PPID/fd/[3-9]*").stdout)
    before = held()
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(run, range(1000))) == [(f"o{n}", f"e{n}\n", n % 100) for n in range(1000)]
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    box.write_file("go", b"")
    assert b"".join(piece.data for piece in silent) == b"finally\n"


@pytest.mark.slow
def test_plain_execs_are_exact_under_thread_load(real_world):
    real_world.write(docker={"image": real_world.outside.busybox})
    box = real_world.manager(watch=False).get_or_create()
    inputs = [random.Random(n).randbytes(n * 1000) for n in range(60)]
    with ThreadPoolExecutor(8) as pool:
        sums = list(pool.map(lambda data: box.exec(["sha256sum"], stdin=data).stdout[:64], inputs))
    assert sums == [hashlib.sha256(data).hexdigest() for data in inputs]


def test_a_fork_bomb_is_ended_by_its_timeout(real_world):
    real_world.write(docker={"pidsLimit": 40})
    box = real_world.manager(watch=False).get_or_create()
    assert box.exec(["bash", "-c", "while :; do sleep 7007 & done"], timeout=1).timed_out
    until(lambda: box.exec(["true"]).exit_code == 0 and running_in(box, "7007") == 0)


def test_no_file_in_the_workspace_stands_in_for_the_resident_programs_modules(real_world):
    real_world.write(docker={"env": {"PYTHONPATH": "/workspace"}})
    box = real_world.manager(watch=False).get_or_create()
    box.write_file("json.py", "open('/workspace/hijacked', 'w')")
    box.stop()
    assert box.exec("cat /proc/$PPID/comm; ls").stdout == "sandctl\njson.py\n"


@one_transport
def test_a_pipe_given_as_input_is_left_alone_once_its_command_ends(box):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        os.write(writing, b"read ahead\nbuffered\n")
        pipe.readline()
        assert box.exec("head -n 1", stdin=pipe).stdout == "buffered\n"
        os.write(writing, b"later")
        os.close(writing)
        assert box.exec("cat", stdin=pipe).stdout == "later"


def test_any_variable_can_be_set(box):
    env = {"token": "a", "folder": "b", "PATH": "/nowhere"}
    assert box.exec("echo $token $folder $PATH", env=env).stdout == "a b /nowhere\n"


def test_a_background_process_that_signals_its_group_or_can_not_start_still_has_a_code(box):
    assert (box.spawn("kill 0").wait(), box.spawn("true", cwd="nowhere").wait()) == (143, 126)


def test_a_forked_child_does_not_keep_a_dead_callers_commands_alive(real_world):
    real_world.write()
    box = real_world.manager(watch=False).get_or_create()
    caller = real_world.program(
        """
        import os
        stream = manager.get_or_create().stream(['sleep', '7010'])
        print(end='up\\n' if os.fork() else '')
        sys.stdin.read()
    """,
        stdin=subprocess.PIPE,
    )
    caller.stdout.readline()
    until(lambda: running_in(box, "7010"))
    os.kill(caller.pid, signal.SIGKILL)
    until(lambda: not running_in(box, "7010"))
