"""One thing going wrong at a time."""

import json
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from sandctl import EngineError, EngineUnavailable, SandboxFailed, StateError
from sandctl.engine.docker.adapter import DockerEngine
from sandctl.engine.protocol import Request
from sandctl_policy.load import load_policy
from sandctl_policy.targets import Targets
from support.world import no_room, sync_each, until

DAY = 86400
VERSION_1 = Path(__file__).with_name("version-1")


@pytest.mark.parametrize("fault", ["dropped", "repeated", "late"])
def test_the_watcher_converges_however_events_arrive(fake_world, fault):
    chance, engine = random.Random(7), fake_world.engine
    engine.runs_commands = False
    engine.deliver = {
        "dropped": lambda put, event: None,
        "repeated": lambda put, event: [put(event) for _ in range(5)],
        "late": lambda put, event: threading.Timer(chance.random() / 5, put, [event]).start(),
    }[fault]
    fake_world.apply({"a": {}, "b": {}}, {"resync": "200ms"})
    bystander = fake_world.current("agent:b").id
    with fake_world.watching():
        for harm in (engine.kill, engine.pause, engine.remove):
            harm(fake_world.current("agent:a").id)
            until(lambda: fake_world.plan() == [])
    assert (fake_world.counted.writes.count("create"), fake_world.current("agent:b").id) == (3, bystander)
    assert "remove" not in fake_world.counted.writes


def test_a_clock_that_is_set_back_puts_off_no_removal_or_retry(quick):
    quick.apply({"a": {}, "gone": {}})
    quick.write({"a": {}, "new": {"sandbox": {"docker": {"image": "example.org/absent:1"}}}})
    with quick.controller() as controller:
        controller.core.run(controller.refresh())

        def due_in():
            plan = quick.watchers_plan()
            sync_each(controller, plan)
            return {action.key: max(action.due - quick.clock.now(), 0) for action in plan.actions}

        assert due_in() == {"agent:new": 0, "agent:gone": 30}
        quick.clock.time -= 100 * DAY
        assert due_in() == {"agent:new": 0, "agent:gone": 30}
        quick.clock.time += 3600
        assert "agent:a" in due_in()


def test_twenty_sessions_that_expire_leave_only_storage_and_then_nothing(world):
    world.write(scope="session", prune={"workspaceDays": 3})
    manager = world.manager(watch=False)
    for number in range(20):
        manager.get_or_create(session=str(number))
    manager.close()

    def left():
        with closing(sqlite3.connect(world.state / "ledger.db")) as ledger:
            rows = ledger.execute("SELECT count(*) FROM sandboxes").fetchone()[0]
        patterns = (
            "ipc/*/*",
            "locks/sandboxes/*",
            "locks/leases/*",
            "sandboxes/*/*",
            "slots/*",
        )
        return [
            len(world.containers()),
            rows,
            *(len(list(world.state.glob(pattern))) for pattern in patterns),
        ]

    world.clock.ahead = 2 * DAY
    world.settle()
    assert left() == [0, 0, 0, 0, 0, 20, 20]
    world.clock.ahead = 4 * DAY
    world.settle()
    assert left() == [0] * 7


@pytest.mark.parametrize("damage", ["header", "pages", "cut short"])
def test_a_damaged_ledger_is_set_aside_and_nothing_is_lost(world, damage):
    world.write(scope="session")
    world.cli("start", "--session", "asked-for")
    before, ledger = world.ids(), world.state / "ledger.db"
    content = ledger.read_bytes()
    ledger.write_bytes(
        {"header": b"junk" * 99, "pages": content[:4096] + b"\xff" * 20000, "cut short": content[:5000]}[
            damage
        ]
    )
    listed = world.cli("list")
    assert (listed.code, "asked-for" in listed.out, "damaged" in listed.err) == (0, True, True)
    done = world.cli("reconcile")
    assert (done.code, "is rebuilt" in done.err, world.ids()) == (0, True, before)
    assert (len(list(world.state.glob("ledger.db.damaged-*"))), "damaged" in world.cli("reconcile").err) == (
        1,
        False,
    )


def test_state_from_a_newer_version_is_refused_untouched(fake_world):
    fake_world.apply()
    with closing(sqlite3.connect(fake_world.state / "ledger.db")) as ledger:
        ledger.execute("PRAGMA user_version = 99")
    fake_world.write(mode="off")

    def contents():
        return {
            path: path.read_bytes()
            for path in fake_world.state.rglob("*")
            if path.is_file() and "db-" not in path.name
        }

    before = contents()
    for command in (["reconcile"], ["list"], ["down", "--force"]):
        refused = fake_world.cli(*command)
        assert (refused.code, "newer sandctl" in refused.err) == (1, True)
    assert (contents(), len(fake_world.containers())) == (before, 1)


def test_a_version_1_state_folder_opens_whole(fake_world):
    """The fixture is as version 1 wrote it, with ROOT for its folder. It must never be regenerated."""
    root, engine = fake_world.folder, fake_world.engine
    shutil.copytree(VERSION_1, root, dirs_exist_ok=True)
    for path in (path for path in root.rglob("*") if path.is_file()):
        path.write_text(path.read_text().replace("ROOT", str(root)))
    with closing(sqlite3.connect(root / "state/ledger.db")) as ledger:
        ledger.executescript((root / "ledger.sql").read_text())
    fake_world.state, fake_world.clock.ahead = (
        root / "state",
        json.loads((root / "saved-at.json").read_text()) - fake_world.clock.now(),
    )
    targets = Targets(load_policy(str(fake_world.path)))
    engine.image("example.org/agent:1", "sha256:1")
    for stored in json.loads((root / "containers.json").read_text()):
        engine.restore(
            Request(
                stored["name"], stored["labels"], targets.of_agent(targets.policy.default_agent).spec, []
            ),
            stored,
        )
    with fake_world.controller() as controller:
        assert controller.state.applied.current().policy.agents["main"].settings["pool"] == 1
        assert {
            action["resource"]
            for action in controller.core.run(controller.reconcile(controller.source.load()))["actions"]
        } <= {"socket"}
        assert controller.state.tool_allowlists.of("chat:main:ann:1") == ["one"]
        assert len(controller.state.processes.of("chat:main:ann:1")) == 1
        assert controller.state.events.after(0)[0].kind == "policy"
        assert fake_world.states() == {
            "chat:main:ann:1": "running",
            "agent:main:stopped": "stopped",
            "spare:main:4": "running",
        }
        for key in ("chat:main:ann:1", "agent:main:stopped", "agent:main:pruned"):
            fake_world.use(key)
            assert (fake_world.mounted(key=key) / "file").read_text() == key


def test_on_a_full_disk_with_no_room_set_aside_commands_go_on_and_nothing_is_removed(world, monkeypatch):
    world.apply()
    box, before = world.manager(watch=False).get_or_create(), world.ids()
    box.exec("true", cwd="/")
    with monkeypatch.context() as full:
        world.write(docker={"env": {"A": "b"}})
        full.setattr("tempfile.mkstemp", no_room)
        (world.state / ".room-for-applied.json").unlink()
        refused = world.cli("reconcile")
        assert (refused.code, "No space left" in refused.err, world.ids()) == (1, True, before)
        assert box.exec("sleep 0.3; echo on", cwd="/").stdout == box.exec("echo on", cwd="/").stdout == "on\n"
    assert world.settle() == ["recreate agent:main"]


@pytest.mark.parametrize("call", ["tempfile.mkstemp", "os.makedirs", "os.open"])
def test_a_sandbox_that_a_full_disk_holds_up_raises_a_state_error(fake_world, monkeypatch, call):
    fake_world.apply()
    manager = fake_world.manager(watch=False)
    opening = os.open

    def no_room_to_create(path, flags, *rest, **options):
        creates = flags & os.O_CREAT and not os.path.exists(path)
        return (no_room if creates else opening)(path, flags, *rest, **options)

    with monkeypatch.context() as full:
        full.setattr(call, no_room_to_create if call == "os.open" else no_room)
        with pytest.raises(StateError, match=r"can't write /.*No space left.*make room"):
            manager.get_or_create("ann", "one")


def test_a_storage_folder_that_cannot_be_made_raises_one_of_our_errors(fake_world, project):
    (project / "storage").write_text("a file")
    fake_world.write(workspaceRoot="storage/below")
    with pytest.raises(SandboxFailed, match=r"storage/below.*Not a directory"):
        fake_world.manager(watch=False).get_or_create()


class Stalling:
    """A socket in front of the real engine that, while `stalled`, accepts and never answers."""

    def __init__(self, path, real):
        self.stalled, self._real, self._open = False, real, []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(self._real)
                self._open += [near, far]
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if not self.stalled:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def close(self):
        for connection in (self._listener, *self._open):
            with suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_an_engine_that_accepts_and_never_answers_degrades_and_recovers_unaided(real_world, monkeypatch):
    real_world.apply({"a": {}, "b": {}}, {"resync": "300ms"})
    before = real_world.ids()
    with closing(Stalling("front.sock", real_world.engine.address.removeprefix("unix://"))) as front:

        def connect(*settings):
            return DockerEngine("unix:///proc/self/cwd/front.sock", read_timeout=3)

        monkeypatch.setattr("sandctl.engine.connect", connect)
        manager = real_world.manager()
        until(lambda: real_world.cli("status", "--json").json["health"] == "converged")
        front.stalled = True
        real_world.write({"a": {}}, {"resync": "300ms", "rollout": {"removalGrace": 0}})
        status = until(
            lambda: (found := real_world.cli("status", "--json").json)["watcher"]["error"] and found
        )
        assert (status["health"], "did not answer in time" in status["engine"]["error"]) == ("degraded", True)
        with pytest.raises(EngineUnavailable, match="did not answer in time"):
            manager.get_or_create(agent="a")
        assert real_world.ids() == before
        front.stalled = False
        until(lambda: real_world.cli("status", "--json").json["health"] == "converged")
        assert (real_world.running(), real_world.current("agent:a").id in before) == (["agent:a"], True)
        manager.close()


@pytest.mark.parametrize(
    ("elsewhere", "holds"),
    [("is missing", ["file"]), ("is another folder", ["file"]), ("is another folder", [])],
)
def test_a_workspace_that_the_engine_sees_differently_fails_by_name(real_world, tmp_path, elsewhere, holds):
    """The controller runs in a mount namespace of its own, as it would in a container."""
    (ours := tmp_path / "ours/workspace").mkdir(parents=True)
    for name in holds:
        (ours / name).touch()
    (shared := tmp_path / "shared").mkdir()
    if elsewhere == "is another folder":
        (shared / "workspace").mkdir()
    real_world.write({"main": {"workspace": str(shared / "workspace")}}, workspaceAccess="rw")
    # Someone who is not root can mount only in a user namespace of their own.
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    script = 'mount --bind "$1" "$2" && exec "$3" -m sandctl reconcile'
    ran = subprocess.run(
        [*unshare, "sh", "-c", script, "sh", ours.parent, shared, sys.executable],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (ran.returncode, f"{shared}/workspace" in ran.stdout, "the same paths" in ran.stdout) == (
        1,
        True,
        True,
    ), ran
    assert (real_world.containers(), [path.name for path in ours.iterdir()]) == ([], holds)


def test_a_container_that_the_engine_will_never_start_again_is_replaced_with_its_files(quick, monkeypatch):
    quick.apply()
    (quick.mounted() / "file").write_text("kept")
    quick.engine.kill((stuck := quick.current()).id)
    start = quick.engine.start

    def refusing(container):
        if container.id == stuck.id:
            raise EngineError("task already exists")
        start(container)

    monkeypatch.setattr(quick.engine, "start", refusing)
    assert (quick.settle(), quick.settle(), stuck.id in quick.ids()) == (["recreate agent:main"], [], False)
    assert (quick.mounted() / "file").read_text() == "kept"


def test_a_dead_predecessor_that_the_engine_cannot_remove_is_reported_and_holds_up_no_successor(
    quick, monkeypatch
):
    quick.apply()
    quick.engine.kill((dead := quick.current()).id)
    quick.engine.demote(dead)

    def busy(container_id):
        raise EngineError("device or resource busy")

    with monkeypatch.context() as patched:
        patched.setattr(quick.engine, "remove", busy)
        assert [(action["action"], action["outcome"]) for action in quick.reconcile()] == [
            ("prune", "failed"),
            ("create", "done"),
        ]
    assert (quick.settle(), quick.running()) == (["prune agent:main container"], ["agent:main"])
