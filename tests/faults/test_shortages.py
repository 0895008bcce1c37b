"""A process that runs for long outlasts a moment without threads or descriptors, and hoards nothing."""

import builtins
import errno
import gc
import os
import socket
import sys
import threading
from collections import deque

import pytest

from sandctl.errors import FileError
from sandctl.gateway.sockets import answers
from sandctl.store.locks import Locks
from support.engines import IS_APART
from support.world import until

# asyncio's own complaint about a loop that it failed to make.
pytestmark = pytest.mark.filterwarnings("ignore:Exception ignored in.*BaseEventLoop.__del__")

QUIET = {"resync": "1h"}
PAUSES = (
    "service.watcher._RETRY",
    "service.leadership._RETRY",
    "service.control._RETRY",
    "service.attendant._POLL",
    "service.engine_trigger._LONGEST_RETRY",
    "reconcile.dispatcher._LONGEST_BACKOFF",
    "reconcile.bookkeeper.LONGEST_BACKOFF",
)


class Shortage:
    """Once `begin` is called, each way by which sandctl's own threads ask for a descriptor or a thread fails once."""

    def __init__(self, monkeypatch):
        self.met, self._within = set(), None
        for owner, name in (
            (os, "open"),
            (os, "listdir"),
            (builtins, "open"),
            (socket.socket, "__init__"),
            (socket.socket, "accept"),
        ):
            monkeypatch.setattr(owner, name, self._around(getattr(owner, name), "descriptor"))
        monkeypatch.setattr(threading.Thread, "start", self._around(threading.Thread.start, "thread"))

    def begin(self, within=""):
        """`within` is a part of the name of a function that must be among the callers."""
        self._within = within

    def end(self):
        self._within = None

    def struck(self, kind, function):
        return any(met == kind and function in (name for name, _ in way) for met, way in self.met.copy())

    def _around(self, real, kind):
        def scarce(*arguments, **options):
            if self._within is not None and (way := self._way()) and (kind, way) not in self.met:
                self.met.add((kind, way))
                if kind == "thread":
                    raise RuntimeError("can't start new thread")
                raise OSError(errno.EMFILE, "Too many open files")
            return real(*arguments, **options)

        return scarce

    def _way(self):
        frame, way = sys._getframe(2), []
        while frame:
            if (module := frame.f_globals.get("__name__", "")).startswith(
                ("support.", "faults.", "importlib")
            ):
                return None
            if module.startswith("sandctl."):
                way.append((frame.f_code.co_qualname, frame.f_lineno))
            frame = frame.f_back
        return tuple(way) if any(self._within in name for name, _ in way) else None


@pytest.fixture
def shortage(monkeypatch, caplog):
    for name in PAUSES:
        monkeypatch.setattr(f"sandctl.{name}", 0.02)
    yield (shortage := Shortage(monkeypatch))
    shortage.end()
    gc.collect()  # a task that has died says so when it is collected
    records = (*caplog.get_records("call"), *caplog.records)
    assert [r.getMessage() for r in records if r.name == "asyncio"] == [], caplog.text


def is_served(world, key="agent:main"):
    return (container := world.current(key)) and answers(str(world.folder_in(container, "/run/sandctl")))


def test_the_watcher_starts_creates_replaces_and_drains_with_no_resync(fake_world, shortage):
    world = fake_world
    world.apply(controller=QUIET, mode="off")
    shortage.begin()
    with world.watching():
        world.write(controller=QUIET)
        until(lambda: is_served(world))
        with world.busy() as old:
            world.write(controller=QUIET, docker={"workdir": "/src"})
            until(lambda: (current := world.current()) and current.id != old.id)
        until(lambda: old.id not in world.ids() and is_served(world), 30)
        shortage.end()
        assert world.cli("reconcile").code == 0
    assert shortage.struck("thread", "Dispatcher._sync")
    assert shortage.struck("descriptor", "Leadership._try_to_lead")
    errors = [entry.get("error", "") for entry in world.log.events]
    assert any("can't start a thread" in entry["error"] for entry in world.log.named("sandbox failed"))
    assert not any("Traceback" in error for error in errors), "\n".join(errors)


def test_the_leader_still_answers(fake_world, shortage):
    fake_world.write(controller=QUIET)
    with fake_world.watching():
        shortage.begin("ControlServer._accept")
        assert [fake_world.cli("reconcile").code for _ in range(2)] == [0, 0]
    assert shortage.struck("descriptor", "ControlServer._accept")


def test_a_user_of_a_sandbox_still_takes_its_socket_back(fake_world, shortage):
    fake_world.write()
    watcher = fake_world.manager()
    fake_world.manager(watch=False).get_or_create()
    shortage.begin("Attendant._run")
    watcher.close()
    until(lambda: is_served(fake_world), 30)
    assert shortage.struck("descriptor", "Attendant._is_watched")
    assert shortage.struck("thread", "Sockets.hold")


def test_a_watcher_that_cannot_start_keeps_no_lock_or_socket_and_another_leads(fake_world, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    fake_world.write()
    locks = Locks(str(fake_world.state))
    with monkeypatch.context() as patched:
        patched.setattr("sandctl.service.watcher.Fleet", refuse)
        manager = fake_world.manager()
        assert fake_world.settle() == ["create agent:main"]
        manager.close()
    assert not locks.successors().held_shared()
    assert (locks.watcher().held_exclusively(), locks.leader().held_exclusively()) == (False, False)
    assert list(fake_world.state.glob("*.sock")) == []


def held_by(root):
    """The number of entries in all the collections that can be reached from it through sandctl's own objects."""
    seen, left, entries = set(), [root], 0
    while left:
        if id(thing := left.pop()) in seen:
            continue
        seen.add(id(thing))
        is_collection = isinstance(thing, dict | list | set | deque)
        entries += len(thing) if is_collection else 0
        if is_collection or isinstance(thing, tuple) or callable(getattr(thing, "__func__", None)):
            left += gc.get_referents(thing)
        elif type(thing).__module__.startswith("sandctl."):
            left += getattr(thing, "__dict__", {}).values()
    return entries


@pytest.mark.parametrize("who", ["the watcher", "a worker beside it", "a worker alone"])
def test_chats_that_come_and_go_leave_nothing_behind(fake_world, monkeypatch, who):
    monkeypatch.setattr("sandctl.reconcile.room._KEPT_FOR_ITS_CALLER", 0)
    fake_world.write(controller={"maxContainers": 2}, scope="session")
    if who == "a worker beside it":
        fake_world.manager()
    manager, chats = fake_world.manager(watch=who == "the watcher"), iter(range(100))

    def come_and_go(count):
        boxes = [manager.get_or_create("user", str(next(chats))) for _ in range(count)]
        manager.recreate()
        for box in boxes:
            box.remove(purge=True)

    def held():
        return held_by(manager), len(os.listdir("/dev/fd"))

    come_and_go(3)
    before = held()
    come_and_go(12)
    try:
        until(lambda: all(now < was + 6 for now, was in zip(held(), before, strict=True)), 15)
    except AssertionError:
        pytest.fail(f"entries and descriptors went from {before} to {held()}")


@pytest.mark.parametrize(
    ("sockets", "writer"),
    [("mount", "sandctl.gateway.folder.write_bytes"), ("tunnel", "sandctl.reconcile.tunnels._fill")],
)
def test_a_sandboxs_helpers_are_written_once_there_is_room_again(real_world, monkeypatch, sockets, writer):
    def no_room(*_, **__):
        raise FileError(errno.ENOSPC, "No space left on device", "/run/sandctl")

    def has_helpers():
        return box.exec("test -f /run/sandctl/forwarder.py").exit_code == 0

    if sockets == "mount" and IS_APART:
        pytest.skip("this engine shares no folder")
    real_world.apply(controller={"sockets": sockets})
    if sockets == "mount":
        (real_world.mounted("/run/sandctl") / "forwarder.py").unlink()
    with monkeypatch.context() as full:
        full.setattr(writer, no_room)
        box = real_world.manager(watch=False).get_or_create()
        assert not has_helpers()
    until(has_helpers)
