"""Narrow windows, each held open."""

import asyncio
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest

from sandctl import EngineError, StateError, TooManySandboxes
from sandctl.channel.connections import Connections
from sandctl.service.control import ControlServer
from sandctl.service.wire import socket_path
from sandctl.store import sockets
from sandctl.store.locks import Lock, Locks
from sandctl.store.state import State
from sandctl_policy.identity import SandboxKey
from support.world import Counted, until

DAY = 86400
CHAT, SETUP = "chat:main:u:c", {"setupCommand": "sleep 0.5"}


def put_in_force(world, **keys):
    """As another process would, with no change to any container."""
    world.write(**keys)
    with world.controller() as other:
        other.core.run(other.refresh())


def test_a_revoked_container_serves_nothing_once_another_process_has_applied_the_edit(fake_world):
    fake_world.apply(docker={"env": {"TOKEN": "secret"}})
    manager = fake_world.manager(watch=False)
    box = manager.get_or_create()
    put_in_force(fake_world, docker={"setupCommand": "exit 1"})
    assert box.exec("echo $TOKEN", cwd="/").stdout == "\n"  # from the last good settings, less the token


def test_a_call_leaves_a_container_that_another_process_has_replaced(fake_world):
    fake_world.apply()
    box = fake_world.manager(watch=False).get_or_create()
    with box.stream("echo $PPID; sleep 100", cwd="/") as old:
        old_program = next(old).data
        # By hand, since a new image would also be a new revision, and the call would leave for that.
        assert fake_world.cli("recreate", "--all", "--force").code == 0
        assert box.exec("echo $PPID", cwd="/").stdout_bytes != old_program
    until(lambda: len(fake_world.containers()) == 1)


def test_storage_that_is_wanted_is_not_purged_for_having_lost_its_container(quick):
    quick.apply(alwaysOn=True, prune={"workspaceDays": 1})
    (kept := quick.mounted() / "kept").touch()
    quick.clock.time += 3 * DAY
    quick.engine.remove(quick.current().id)
    assert (quick.settle(), kept.exists()) == (["create agent:main"], True)


def test_an_instance_with_files_here_is_not_moved_to_a_cluster(fake_world):
    fake_world.apply()
    fake_world.engine.mounts_folders = False
    ran = fake_world.cli("reconcile")
    assert (ran.code, "files are on this machine, not at fake://" in ran.err) == (1, True)


@pytest.mark.parametrize("refusals", [1, 100])
def test_a_promotion_that_fails_loses_neither_the_predecessor_nor_its_work(quick, refusals):
    def refuse(verb):
        if verb == "promote" and next(tries) < refusals:
            raise EngineError("refused")

    quick.apply(alwaysOn=True)
    quick.write(alwaysOn=True, docker={"workdir": "/src"})
    tries, quick.engine.before = itertools.count(), refuse
    with quick.busy() as old:
        for _ in range(1 if refusals == 1 else 3):
            assert "failed" in [action["outcome"] for action in quick.reconcile()]
            assert [c.status for c in quick.containers() if c.id == old.id] == ["running"]
            quick.clock.time += 3600
    quick.engine.before = lambda verb: None
    quick.write(alwaysOn=True)
    quick.settle()
    assert [(c.id, c.phase) for c in quick.containers()] == [(old.id, "current")]


def edit_during_each_setup(world, edits):
    """Gives the containers whose set-up has begun."""
    begun, run = [], world.engine.exec

    def edit_and_run(container_id, argv, **options):
        if argv[-1] == SETUP["setupCommand"]:
            begun.append(container_id)
            put_in_force(world, scope="session", docker=SETUP | next(edits))
        return run(container_id, argv, **options)

    world.engine.exec = edit_and_run
    return begun


def test_edits_that_come_faster_than_a_setup_ends_starve_no_caller(fake_world):
    fake_world.apply(scope="session", docker=SETUP | {"env": {"EDIT": "first"}})
    edits = ({"env": {"EDIT": str(n)}} for n in range(3))
    begun = edit_during_each_setup(fake_world, edits)
    assert [fake_world.use(CHAT).id] == begun


@pytest.mark.parametrize("edit", [{"env": {}}, {"env": {"TOKEN": "secret"}, "setupCommand": "true"}])
def test_a_revocation_or_a_mended_command_still_cuts_short_a_setup_that_is_awaited(fake_world, edit):
    fake_world.apply(scope="session", docker=SETUP | {"env": {"TOKEN": "secret"}})
    begun = edit_during_each_setup(fake_world, itertools.repeat(edit))
    assert fake_world.use(CHAT).id != begun[0]
    assert [(e["action"], e["resource"]) for e in fake_world.log.named("applied")] == [("create", "sandbox")]


def test_a_second_process_asks_the_leader_and_does_not_lead_beside_it(fake_world):
    fake_world.apply(scope="session")
    with fake_world.watching():
        fake_world.counted, leaders = Counted(fake_world.engine), fake_world.counted
        fake_world.use(CHAT)
        assert (fake_world.counted.writes, leaders.writes.count("create")) == ([], 1)


@pytest.mark.parametrize("held", ["leader", "watcher"], ids=["a leader", "the first release's watcher"])
def test_nothing_is_changed_beside_one_that_holds_the_lock_and_does_not_answer(fake_world, held):
    fake_world.apply(scope="session")
    with getattr(Locks(str(fake_world.state)), held)(), fake_world.controller() as controller:
        with pytest.raises(StateError, match="does not answer"):
            controller.core.run(controller.leadership.ask({"op": "use", "key": CHAT, "renewal": None}, 0.2))
        assert fake_world.containers() == []


def test_a_sync_waits_for_a_command_of_the_first_release_that_is_changing_the_sandbox(
    fake_world, monkeypatch
):
    fake_world.apply(scope="session")
    state, acquire, refusals = State(str(fake_world.state), "test", writable=False), Lock.acquire_within, []

    def noting(lock, seconds):
        refusals.extend([] if (acquired := acquire(lock, seconds)) else [lock])
        return acquired

    monkeypatch.setattr(Lock, "acquire_within", noting)
    with ThreadPoolExecutor(1) as pool:
        with state.locks.sandbox(state.file_name(SandboxKey(CHAT))):
            used = pool.submit(fake_world.use, CHAT)
            until(lambda: len(refusals) > 1 or used.done())
            assert fake_world.containers() == []
        assert [used.result().id] == fake_world.ids()


def test_a_place_is_counted_from_when_it_is_given_and_a_rollout_refuses_nobody(fake_world):
    world, seen = fake_world, []
    world.apply(controller={"maxContainers": 2}, scope="session", docker=SETUP)
    world.engine.before = lambda verb: verb == "promote" and seen.append(len(set(world.running())))
    manager = world.manager()
    with ThreadPoolExecutor(6) as pool:
        for edit in "ab":
            used = [pool.submit(manager.get_or_create, edit, str(chat)) for chat in range(4)]
            assert len({box.result().key for box in used}) == 4
            world.write(
                controller={"maxContainers": 2}, scope="session", docker=SETUP | {"workdir": f"/{edit}"}
            )
    assert max(seen) == 2


def test_a_request_that_comes_as_a_term_ends_goes_to_the_next(fake_world, monkeypatch):
    async def ask_and_close(server):
        if not late:
            late.append(
                asyncio.create_task(controller.leadership.ask({"op": "use", "key": CHAT, "renewal": None}))
            )
            await asyncio.sleep(0)
        await close(server)

    async def answer():
        await controller.leadership.ask({"op": "ping"})
        while not late:
            await asyncio.sleep(0)
        return await asyncio.wait_for(late[0], 20)

    fake_world.apply(scope="session")
    late, close = [], ControlServer.close
    monkeypatch.setattr(ControlServer, "close", ask_and_close)
    with fake_world.controller() as controller:
        assert [controller.core.run(answer())["container"]["id"]] == fake_world.ids()


def test_a_call_waits_for_one_rollout_however_many_edits_follow(fake_world, monkeypatch):
    async def edit_and_connect(connections, container_id):
        if (number := next(edits, None)) is not None:
            await asyncio.to_thread(put_in_force, fake_world, docker={"env": {"EDIT": str(number)}})
        return await connect(connections, container_id)

    fake_world.apply(docker={"env": {"EDIT": "first"}})
    box, edits, connect = fake_world.manager(watch=False).get_or_create(), iter(range(3)), Connections.to
    put_in_force(fake_world, docker={"env": {"EDIT": "awaited"}})
    monkeypatch.setattr(Connections, "to", edit_and_connect)
    assert box.exec("echo $EDIT", cwd="/").stdout == "awaited\n"


@pytest.mark.parametrize("edit", [{}, {"workdir": "/src"}], ids=["in its container", "in a predecessor"])
def test_a_sandbox_with_running_work_is_not_asked_to_give_way(fake_world, edit):
    keys = {"controller": {"maxContainers": 1}, "scope": "session", "sessions": ["main"]}
    fake_world.apply(**keys)
    with fake_world.busy("agent:main:main"), fake_world.controller() as controller:
        fake_world.apply(docker=edit, **keys)
        with pytest.raises(TooManySandboxes):
            controller.core.run(asyncio.wait_for(controller.bring_up(SandboxKey(CHAT)), 20))
    fake_world.settle()
    assert fake_world.states()["agent:main:main"] == "running"


def test_a_caller_that_leaves_the_line_costs_no_sandbox_its_place(fake_world, monkeypatch):
    async def wait_and_leave():
        use = asyncio.create_task(controller.bring_up(SandboxKey(CHAT)))
        while not controller.leadership._leader._dispatcher._room.is_in_line(CHAT):
            await asyncio.sleep(0.01)
        use.cancel()

    monkeypatch.setattr("sandctl.reconcile.room._KEPT_FOR_ITS_CALLER", 3600)
    fake_world.apply(controller={"maxContainers": 1}, scope="session")
    with fake_world.watching() as controller:
        first = fake_world.use("chat:main:u:first")
        controller.core.run(wait_and_leave())
        until(lambda: CHAT not in fake_world.states(), 20)
        assert fake_world.ids() == [first.id]


def test_a_leader_that_takes_a_request_and_says_nothing_is_given_up_on(fake_world):
    fake_world.apply()
    with (
        Locks(str(fake_world.state)).leader() as lock,
        sockets.listen(socket_path(str(fake_world.state)), 0o600),
        fake_world.controller() as controller,
    ):
        lock.sign()
        with pytest.raises(StateError, match=rf"pid {os.getpid()}\) does not answer"):
            controller.core.run(asyncio.wait_for(controller.leadership.ask({"op": "ping"}, 0.2), 20))


@pytest.mark.parametrize(("token", "serves"), [({"TOKEN": "changed"}, True), ({}, False)])
def test_beside_a_silent_leader_an_outdated_container_serves_and_a_revoked_one_does_not(
    fake_world, token, serves
):
    fake_world.apply(docker={"env": {"TOKEN": "secret"}})
    put_in_force(fake_world, docker={"env": token})
    with Locks(str(fake_world.state)).leader(), fake_world.controller() as controller:
        controller.leadership.ask = partial(controller.leadership.ask, patience=0.2)
        with nullcontext() if serves else pytest.raises(StateError, match="does not answer"):
            served = controller.core.run(controller.bring_up(SandboxKey("agent:main")))
            assert [served.container.id] == fake_world.ids()


def test_forgetting_a_spare_that_was_given_out_leaves_its_takers_folders(quick):
    quick.apply(scope="session", pool=1)
    taken = quick.use(CHAT)
    # The first release named a socket folder after the storage, which is named after the spare.
    sockets_folder = quick.folder_in(taken, "/run/sandctl").with_name(taken.labels["sandctl.slot"])
    sockets_folder.mkdir(exist_ok=True)
    with quick.controller() as controller:  # as a crash in the claim leaves it
        controller.state.records.add(SandboxKey("spare:main:1"), claimed=False)
    quick.settle()
    with quick.controller() as controller:
        assert controller.state.records.get(SandboxKey("spare:main:1")) is None
    assert (quick.current(CHAT).id, quick.folder_in(taken).exists()) == (taken.id, True)
    assert sockets_folder.exists()
