"""What one sandbox is doing, or how many there have been, costs the others nothing."""

import os
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from sandctl import TooManySandboxes
from sandctl.planning.labels import KEY, STORAGE_ID
from sandctl.store.processes import Spawned
from support.world import until


@pytest.fixture
def threads():
    with ThreadPoolExecutor(20) as pool:
        yield pool


@pytest.fixture
def gate(threads, fake_world):
    """What is slow in these tests waits for it, so a call that returns first did not wait for that."""
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.slow
def test_a_fifth_chat_gets_a_place_while_four_idle_ones_are_being_replaced(real_world, threads, watch):
    limit = {"maxContainers": 4}
    real_world.write(controller=limit, scope="session")
    manager = real_world.manager(watch=watch)
    for chat in "abcd":
        manager.get_or_create("user", chat).exec("true")
    real_world.write(controller=limit, scope="session", docker={"setupCommand": "touch begun; sleep 5"})
    rollout = threads.submit(manager.reconcile)
    until(lambda: len(list(real_world.state.glob("sandboxes/*/*/workspace/begun"))) == 4)
    assert manager.get_or_create("user", "e").exec("ls").stdout == "begun\n"
    assert [action for action in rollout.result()["actions"] if action["outcome"] == "failed"] == []
    until(lambda: len(real_world.running()) == 4)
    assert "chat:main:user:e" in real_world.running()


def held_by(pid):
    """Its descriptors, threads and inotify watches."""
    descriptors, watches = list(Path(f"/proc/{pid}/fdinfo").iterdir()), 0
    for descriptor in descriptors:
        with suppress(OSError):
            watches += descriptor.read_text().count("inotify wd:")
    return len(descriptors), len(os.listdir(f"/proc/{pid}/task")), watches


@pytest.mark.linux
@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.slow
def test_chats_used_in_turn_leave_no_descriptor_thread_or_watch(real_world, watch):
    real_world.write(controller={"maxContainers": 2}, scope="session")
    real_world.cli(
        "start", "--user", "user", "--chat", "a"
    )  # so that the sockets' folder is there to be watched
    in_turn = f"""
import sys, sandctl, sandctl.workers
sandctl.workers._IDLE_THREAD_LIFE = 0.05
manager = sandctl.SandboxManager('sandctl.yaml', watch={watch})
for chat in sys.stdin:
    print(manager.get_or_create('user', chat.strip()).exec('echo ran').stdout, end='', flush=True)
"""
    host = real_world.python("-c", in_turn, stdin=-1, text=True)

    def use(chats):
        for chat in chats:
            print(chat, file=host.stdin, flush=True)
            assert host.stdout.readline() == "ran\n"

    use("abc")
    before = held_by(host.pid)
    use("defghijk")
    assert (len(real_world.containers()), len(real_world.running())) == (11, 2)
    # Connections to the engine are pooled, so there may be a few more. One for each chat would be eight.
    until(lambda: all(now < then + 4 for now, then in zip(held_by(host.pid), before, strict=True)), 20)


@pytest.mark.parametrize("past", ["stopped", "pruned"])
def test_ten_thousand_past_chats_cost_a_call_no_more_than_ten(fake_world, monkeypatch, past):
    fake_world.write(controller={"maxContainers": 2}, scope="session")
    engine, cost = fake_world.engine, Counter()
    with fake_world.manager(watch=False) as manager:
        manager.get_or_create("ann", "one").stop()
    template, connect, listing = engine._entries[fake_world.ids()[0]], sqlite3.connect, engine.containers

    def add_past_chats(numbers):
        keys = [f"chat:main:user{number}:old" for number in numbers]
        with closing(connect(fake_world.state / "ledger.db")) as ledger, ledger:
            ledger.executemany(
                "INSERT INTO sandboxes (key, claimed, last_used, hold) VALUES (?, 1, ?, ?)",
                [
                    (key, fake_world.clock.now(), "evicted" if past == "stopped" else "removed")
                    for key in keys
                ],
            )
        for key in keys if past == "stopped" else ():
            labels = template.container.labels | {KEY: key, STORAGE_ID: key}
            engine._entries[key] = replace(
                template, container=replace(template.container, id=key, name=key, labels=labels)
            )

    def counting(*arguments, **options):
        """A row that is passed over costs steps, though it is not returned."""
        (connection := connect(*arguments, **options)).set_progress_handler(lambda: cost.update(["steps"]), 1)
        return connection

    def counted_listing(*arguments, **options):
        cost["containers"] += len(found := listing(*arguments, **options))
        return found

    def costs(chat):
        calls = {
            "get": lambda manager: manager.get("ann", "one"),
            "list": lambda manager: manager.list("ann"),
            "new chat": lambda manager: manager.get_or_create("bob", chat),
        }
        found = Counter()
        for name, call in calls.items():
            with fake_world.manager(watch=False) as manager:
                cost.clear()
                assert call(manager)
                found.update({(name, kind): count for kind, count in cost.items()})
        fake_world.cli("rm", "--user", "bob", "--purge", "--force")
        return found

    monkeypatch.setattr("sqlite3.connect", counting)
    monkeypatch.setattr(engine, "containers", counted_listing)
    engine.before = lambda verb: cost.update(["engine calls"])
    add_past_chats(range(10))
    few = costs("few")
    add_past_chats(range(10, 10_000))
    many = costs("many")
    assert (few["get", "steps"] > 0, few["list", "containers"], few["new chat", "engine calls"] > 0) == (
        True,
        1,
        True,
    )
    # Writes that nobody waits for may fall inside a call or after it. Reading 10,000 rows takes far more.
    assert {what: extra for what, extra in (many - few).items() if what[1] != "steps" or extra > 1000} == {}


def test_a_warm_get_or_create_beside_a_watcher_in_another_process_asks_the_engine_nothing(
    real_world, monkeypatch
):
    real_world.write(controller={"resync": "1h"})
    real_world.spawn("watch")
    until(real_world.current)
    manager, engine, asked = real_world.manager(watch=False), type(real_world.engine), []
    until(lambda: real_world.cli("status", "--json").json["health"] == "converged")
    manager.get_or_create().exec("true")
    for verb in ("containers", "inspect", "image_id", "exec"):
        real = getattr(engine, verb)
        monkeypatch.setattr(
            engine, verb, lambda *a, real=real, **k: asked.append(real.__name__) or real(*a, **k)
        )

    def asks_nothing():
        asked.clear()
        return ({manager.get_or_create().key for _ in range(20)}, asked) == ({"agent:main"}, [])

    until(asks_nothing)  # a call does ask while the watcher, woken by a late event, is syncing the sandbox
    assert (len(manager.list()), "containers" in asked) == (1, True)


@pytest.fixture
def hang_probes(fake_world, gate, monkeypatch):
    """Gives sandboxes a background process that can't be looked for. Returns the containers that have been asked."""

    def arrange(manager, keys):
        run, asked, slow = fake_world.engine.exec, set(), {fake_world.current(key).id: key for key in keys}

        def hanging(container_id, argv, **options):
            if container_id in slow and "marker" in (options.get("env") or {}).values():
                asked.add(container_id)
                gate.wait()
            return run(container_id, argv, **options)

        monkeypatch.setattr(fake_world.engine, "exec", hanging)
        for container_id, key in slow.items():
            manager._controller.state.processes.add(key, Spawned("marker", container_id, ["sleep"], 0))
        return asked

    monkeypatch.setattr("sandctl.reconcile.work._BRIEFLY", 0.5)
    return arrange


def test_a_survey_probes_all_at_once_and_takes_a_sandbox_that_does_not_answer_for_busy(
    fake_world, threads, hang_probes
):
    fake_world.apply({name: {} for name in "abcd"})
    manager = fake_world.manager(watch=False)
    asked = hang_probes(manager, ["agent:a", "agent:b", "agent:c"])
    manager._controller.state.processes.add(
        "agent:d", Spawned("ended", fake_world.current("agent:d").id, ["true"], 0)
    )
    until(
        lambda: [info.busy for info in threads.submit(manager.list).result(30)] == [True, True, True, False]
    )
    assert (len(asked), threads.submit(manager.plan).result(30)["actions"]) == (3, [])


def test_sandboxes_whose_probes_hang_hold_up_no_other_sandboxs_call_or_revocation(
    fake_world, threads, hang_probes
):
    slow = {f"slow{number}": {} for number in range(7)}
    fake_world.apply({**slow, "other": {"sandbox": {"docker": {"env": {"TOKEN": "old"}}}}})
    manager, old = fake_world.manager(), fake_world.current("agent:other").id
    asked = hang_probes(manager, [f"agent:{name}" for name in slow])
    for name in slow:
        threads.submit(manager.get(agent=name).exec, "true", cwd="/")
        fake_world.engine._announce(fake_world.current(f"agent:{name}"))
    until(lambda: len(asked) == len(slow))
    fake_world.write({**slow, "other": {}})
    until(lambda: old not in fake_world.ids(), 30)
    assert (
        threads.submit(lambda: manager.get(agent="other").exec("echo $TOKEN", cwd="/")).result(30).stdout
        == "\n"
    )


def test_at_the_limit_a_probe_that_hangs_keeps_no_caller_waiting(fake_world, threads, hang_probes):
    fake_world.write(controller={"maxContainers": 1}, scope="session")
    manager = fake_world.manager(watch=False)
    hang_probes(manager, [manager.get_or_create("user", "slow").key])
    with pytest.raises(TooManySandboxes):
        threads.submit(manager.get_or_create, "user", "next").result(30)


@pytest.mark.parametrize("places", ["free", "all taken"])
def test_no_start_waits_for_other_sandboxes_slow_stops(fake_world, threads, gate, monkeypatch, places):
    fake_world.write(controller={"maxContainers": 7 if places == "free" else 6}, scope="session")
    manager, stop, stopping = fake_world.manager(), fake_world.engine.stop, []
    boxes = [manager.get_or_create("user", chat) for chat in "abcdef"]
    slow = {fake_world.current(box.key).id for box in boxes[:5]}

    def slowly(container):
        if container.id in slow:
            stopping.append(container.id)
            gate.wait()
        stop(container)

    monkeypatch.setattr(fake_world.engine, "stop", slowly)
    stops = [threads.submit(box.stop) for box in boxes[:5]]
    until(lambda: len(stopping) == 5, 30)
    started = threads.submit(manager.get_or_create, "user", "new").result(30)
    assert (started.key in fake_world.running(), [one.done() for one in stops]) == (True, [False] * 5)
    assert (boxes[5].key in fake_world.running()) == (places == "free")
