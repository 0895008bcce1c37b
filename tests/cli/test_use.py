"""`exec`, `shell` and `cp`, as processes."""

import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios

import pytest

from support.world import until


def run(world, *arguments, given=b""):
    process = world.spawn(*arguments, stdin=subprocess.PIPE)
    out, err = process.communicate(given)
    return process.returncode, out, err


def test_exec_passes_streams_flags_and_the_exit_status_through(real_world, monkeypatch):
    real_world.write()
    monkeypatch.setenv("PASSED", "on")
    script = "cat; pwd; echo $PASSED $SET >&2; exit 7"
    flags = ("-i", "--workdir", "/tmp", "--env", "PASSED", "-e", "SET=a=b")
    code, out, err = run(real_world, "exec", *flags, "--", "sh", "-c", script, given=b"\xff\0")
    assert (code, out, err.splitlines()[-1]) == (7, b"\xff\0/tmp\n", b"on a=b")
    assert run(real_world, "exec", "cat", given=b"unasked") == (0, b"", b"")
    assert run(real_world, "exec", "echo", "--agent", "-t") == (0, b"--agent -t\n", b"")
    assert run(real_world, "shell", given=b"echo piped; exit 4") == (4, b"piped\n", b"")


def test_exec_tells_a_timeout_and_its_own_failure_from_the_commands(real_world):
    real_world.write()
    assert run(real_world, "exec", "--timeout", "200ms", "sleep", "100")[0] == 124
    assert b"sh -c" in run(real_world, "exec", "ls -l")[2]
    for arguments in (("--agent", "nobody"), ("--env", "NOT_SET_HERE")):
        code, _, err = run(real_world, "exec", *arguments, "true")
        assert (code, arguments[1].encode() in err, b"Traceback" in err) == (125, True, False)


def test_exec_ends_its_command_on_ctrl_c_and_on_a_closed_pipe(real_world):
    real_world.write()
    for end, code in ((lambda p: p.send_signal(signal.SIGINT), 130), (lambda p: p.stdout.close(), 141)):
        process = real_world.spawn("exec", "sh", "-c", "while echo marker; do sleep 0.1; done")
        process.stdout.readline()
        end(process)
        assert process.wait(60) == code
        assert "marker" not in real_world.run("ps ax")[1]


def test_exec_after_an_edit_runs_under_the_new_policy_and_leaves_one_container(real_world):
    for value in ("one", "two"):
        real_world.write(docker={"env": {"V": value}})
        assert run(real_world, "exec", "printenv", "V")[1] == f"{value}\n".encode()
    assert len(real_world.containers()) == 1


def test_a_shell_is_a_terminal_that_resizes_takes_ctrl_c_and_is_warned(real_world):
    real_world.write(docker={"env": {"V": "old"}})
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.05)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    def type_until(keys, text):
        os.write(ours, keys)
        until(lambda: shows(text))

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    resize(24, 80)
    modes = termios.tcgetattr(theirs)
    shell = real_world.spawn("shell", stdin=theirs, stdout=theirs, stderr=theirs)
    until(lambda: shows(b"$ "))
    type_until(b"until stty size | grep 80; do sleep 0.1; done\n", b"24 80")
    resize(50, 132)
    shell.send_signal(signal.SIGWINCH)
    type_until(b"until stty size | grep 132; do sleep 0.1; done\n", b"50 132")
    os.write(ours, b"sleep 7009\n")
    until(lambda: "sleep 7009" in real_world.run("ps ax")[1])
    type_until(b"\x03", b"^C")
    type_until(b"echo status $?\n", b"status 130")
    real_world.apply(docker={"env": {"V": "new"}})
    until(lambda: shows(b"docker.env.V changed; this terminal ends in"))
    os.write(ours, b"exit 6\n")
    assert (shell.wait(60), termios.tcgetattr(theirs), len(real_world.containers())) == (6, modes, 1)
    os.close(ours)
    os.close(theirs)


def test_cp_copies_both_ways_and_says_what_it_left_out(real_world):
    real_world.write()
    (real_world.folder / "a.txt").write_text("text")
    assert real_world.cli("cp", "a.txt", ":in/").code == 0
    real_world.run("ln -s /etc/passwd in/link")
    assert "left out link" in real_world.cli("cp", "sandbox:in", "out").err
    assert [(path.name, path.read_text()) for path in (real_world.folder / "out").iterdir()] == [
        ("a.txt", "text")
    ]
    assert [real_world.cli("cp", *paths).code for paths in (("a", "b"), (":a", ":b"), (":none", "."))] == [
        2,
        2,
        1,
    ]


@pytest.mark.slow
def test_run_code_prints_while_the_cell_runs_and_interrupts_it_when_the_reader_goes(real_world):
    real_world.write(docker={"image": real_world.outside.data})
    endless = real_world.spawn(
        "run-code", "import time\nwhile True: print('é', flush=True); time.sleep(0.05)"
    )
    assert endless.stdout.readline() == "é\n".encode()
    endless.stdout.close()
    assert endless.wait(20) == 128 + signal.SIGPIPE
    cell = "import sys; display(1); print(2); print('warned', file=sys.stderr); 3"
    assert run(real_world, "run-code", cell) == (0, b"1\n2\n3\n", b"warned\n")
    code, out, err = run(real_world, "run-code", "--json", "print(2); 1 / 0")
    assert (code, json.loads(out)["stdout"], err) == (1, "2\n", b"")
    assert run(real_world, "run-code", os.fsdecode(b"'\xff'"))[0] == 125
