"""Beside a watcher, the commands that agents call are run by its command server."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from sandctl.cli import thin
from sandctl.service.wire import command_socket_path
from sandctl.store import sockets
from sandctl.store.registry import Registry
from support.world import until

# As the program, but it tells in a file which modules it had loaded.
TELLING = """
import atexit, sys
atexit.register(lambda path=sys.argv.pop(1): open(path, "w").write(" ".join(sys.modules)))
from sandctl.__main__ import run
run()
"""
OWN = {
    "sandctl",
    "sandctl.__main__",
    "sandctl.cli",
    "sandctl.cli.thin",
    "sandctl.service",
    "sandctl.service.wire",
}


class Watched:
    def __init__(self, world):
        self.world, self.loaded = world, world.folder.parent / "loaded"
        world.write(docker={"env": {"V": "one"}})
        self.watcher = world.spawn("watch", stderr=subprocess.DEVNULL)
        until(lambda: world.state.exists() and world.current())

    def start(self, *arguments, **options):
        self.loaded.unlink(missing_ok=True)
        return self.world.python("-c", TELLING, self.loaded, *arguments, **options)

    def run(self, *arguments, given=b"", **options):
        process = self.start(*arguments, stdin=subprocess.PIPE, **options)
        out, err = process.communicate(given)
        return process.returncode, out, err

    @property
    def was_thin(self):
        modules = set(self.loaded.read_text().split())
        ours = {name for name in modules if name.startswith("sandctl")}
        return ours == OWN and not modules & {"yaml", "typer", "asyncio", "sqlite3", "json", "socket"}

    def servers(self):
        listed = subprocess.run(
            ["ps", "axww", "-o", "pid=,args="], capture_output=True, text=True, check=True
        )
        wanted = f"sandctl.cli.command_server {self.world.state} "
        return [int(line.split()[0]) for line in listed.stdout.splitlines() if wanted in line]


@pytest.fixture
def watched(real_world):
    watched = Watched(real_world)
    # On a busy machine the server can be slower to start than a client is patient.
    until(lambda: watched.run("exec", "true")[0] == 0 and watched.was_thin)
    return watched


def test_exec_passes_streams_flags_and_statuses_through(watched, monkeypatch):
    monkeypatch.setenv("PASSED", "on")
    flags = ("-i", "--workdir", "/tmp", "--env", "PASSED", "-e", "SET=a=b")
    data = os.urandom(3_000_000)
    for arguments, given, expected in [
        (
            (*flags, "--", "sh", "-c", "cat; pwd; echo $PASSED $SET >&2; exit 7"),
            data,
            (7, data + b"/tmp\n", b"on a=b\n"),
        ),
        (("sh", "-c", "cat"), b"unasked", (0, b"", b"")),
        (("-i", "head", "-c", "1"), data, (0, data[:1], b"")),
        (("echo", "--help", "-t"), b"", (0, b"--help -t\n", b"")),
    ]:
        assert (watched.run("exec", *arguments, given=given), watched.was_thin) == (expected, True)
    assert watched.run("exec", "--timeout", "200ms", "sleep", "100")[0] == 124
    code, _, err = watched.run("exec", "--agent", "nobody", "true")
    assert (code, b"nobody" in err, watched.was_thin) == (125, True, True)


def test_the_others_print_what_they_would_in_a_process_of_their_own(watched):
    for arguments in (
        ["list", "--agent", "nobody"],
        ["reconcile"],
        ["reconcile", "--dry-run", "--json"],
        ["status"],
    ):
        code, out, err = watched.run(*arguments)
        own = watched.world.cli(*arguments)
        assert (code, out.decode(), err.decode(), watched.was_thin) == (own.code, own.out, own.err, True)
    out = watched.run("list", "--json", "--config", watched.world.path, cwd="/")[1]
    assert ([one["state"] for one in json.loads(out)["containers"]], watched.was_thin) == (["running"], True)


def test_what_the_server_cannot_vouch_for_runs_in_the_client(watched):
    def outcome(*arguments, **options):
        code, out, err = watched.run(*arguments, **options)
        assert not watched.was_thin
        return code, (out + err).decode()

    assert "Usage" in outcome("exec", "--help")[1]
    assert outcome("list", "--no-such-flag")[0] == 2
    assert outcome("exec", "-t", "true")[0] == 0
    code, said = outcome("exec", "true", env={**os.environ, "DOCKER_HOST": "unix:///no/engine"})
    assert (code, "the watcher uses the engine at" in said) == (125, True)
    # The client takes the program's -c for its own, and so calls on the wrong instance.
    other = watched.world.sibling("other")
    other.write(docker={"env": {"V": "other"}})
    arguments = ("exec", "awk", 'BEGIN { print ENVIRON["V"] }', "-c", watched.world.path)
    assert outcome(*arguments, cwd=other.folder)[1].startswith("other\n")


def test_a_command_straight_after_an_edit_runs_under_it(watched):
    watched.world.write(docker={"env": {"V": "two"}})
    assert watched.run("exec", "printenv", "V")[1] == b"two\n"


def test_a_command_straight_after_a_rebuild_runs_on_the_new_image(watched):
    world = watched.world
    tag = world.outside.image(tag=world.outside.fresh_tag())
    world.write(docker={"image": tag})
    old = watched.run("exec", "hostname")[1]
    assert watched.run("exec", "hostname")[1] == old
    world.outside.image(tag=tag)
    assert (watched.run("exec", "hostname")[1] != old, watched.was_thin) == (True, True)


def test_the_command_ends_with_its_client(watched):
    for end, code in [
        (lambda client: client.send_signal(signal.SIGINT), 130),
        (lambda client: client.stdout.close(), 141),
        (lambda client: client.kill(), -9),
    ]:
        client = watched.start("exec", "sh", "-c", "while echo marker; do sleep 0.1; done")
        client.stdout.readline()
        end(client)
        assert (client.wait(60), client.stderr.read()) == (code, b"")
        until(lambda: "marker" not in watched.world.run("ps ax")[1], 60 if code == -9 else 0)


def test_a_command_outlives_the_watcher_and_the_server_leaves_after_it(watched):
    client = watched.start("exec", "-i", "sh", "-c", "echo began; cat", stdin=subprocess.PIPE)
    client.stdout.readline()
    watched.watcher.kill()
    watched.watcher.wait()
    assert (watched.run("exec", "echo", "meanwhile")[:2], len(watched.servers())) == ((0, b"meanwhile\n"), 1)
    assert (client.communicate(b"ended")[0], client.returncode, watched.was_thin) == (b"ended", 0, True)
    until(lambda: not watched.servers())


def test_a_server_that_is_killed_is_named_and_replaced(watched):
    client = watched.start("exec", "sh", "-c", "echo began; sleep 100")
    client.stdout.readline()
    os.kill(*watched.servers(), signal.SIGKILL)
    assert (client.wait(60), b"outcome is unknown" in client.stderr.read()) == (125, True)
    until(lambda: watched.run("exec", "true")[0] == 0 and watched.was_thin)


def test_a_server_that_says_nothing_is_sent_nothing(fake_world, monkeypatch):
    fake_world.apply()
    monkeypatch.setattr(thin, "_GREETING_PATIENCE", 0.05)
    with sockets.listen(command_socket_path(str(fake_world.state)), 0o600) as listener:
        assert thin.run(["exec", "true"]) is None
        listener.setblocking(False)
        with listener.accept()[0] as connection:
            assert connection.recv(1, socket.MSG_DONTWAIT) == b""


@pytest.mark.parametrize("moved", [False, True])
def test_the_client_looks_where_the_registry_is(monkeypatch, tmp_path, moved):
    if moved:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert Path(thin.registry_path()) == Path(Registry().path)


INTERRUPTED_AT = """
import sys
class Interrupter:
    def find_spec(self, name, *_, wanted=sys.argv.pop(1)):
        if name == wanted:
            __import__("signal").raise_signal(2)
sys.meta_path.insert(0, Interrupter())
from sandctl.__main__ import run
run()
"""


@pytest.mark.parametrize("module", ["socket", "typer", "sandctl_policy.load", "sandctl.service.controller"])
def test_ctrl_c_while_it_starts_gives_no_traceback(fake_world, module):
    fake_world.write()
    process = fake_world.python("-c", INTERRUPTED_AT, module, "exec", "true")
    assert (process.wait(60), process.stderr.read().strip()) == (130, b"")
