"""The watcher follows the files, the engine and the clock."""

import json
import os
import shutil
import signal
import threading
import time

import pytest

from sandctl.errors import EngineUnavailable
from sandctl.service import file_trigger
from support.world import until

# So that nothing here passes only because the resync came round.
SLOW = {"resync": "1h"}


def in_place(path, text):
    path.write_text(text)


def in_two_writes(path, text):
    with path.open("w") as file:
        file.write(text[: text.index("agents:")])
        file.flush()
        file.write(text[text.index("agents:") :])


def by_rename(path, text):
    path.with_name("tmp").write_text(text)
    path.with_name("tmp").replace(path)


def from_another_folder(path, text):
    (path.parent.parent / "tmp").write_text(text)
    (path.parent.parent / "tmp").replace(path)


def with_backup(path, text):
    path.rename(path.with_name("backup~"))
    path.write_text(text)
    path.with_name("backup~").unlink()


def by_deleting(path, text):
    path.unlink()
    path.write_text(text)


def keeping_the_time(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def as_a_config_map(path, text):
    version = path.with_name(f"..{os.urandom(4).hex()}")
    version.mkdir()
    (version / path.name).write_text(text)
    for link, target in (("..data", version.name), (path.name, f"..data/{path.name}")):
        if not (path.with_name(link).is_symlink() and os.readlink(path.with_name(link)) == target):
            path.with_name("tmp").symlink_to(target)
            path.with_name("tmp").replace(path.with_name(link))


def by_swapping_the_folder(path, text):
    folder = path.parent
    (new := folder.with_name("new")).mkdir()
    (new / path.name).write_text(text)
    os.chdir(folder.parent)
    folder.rename(folder.with_name("old"))
    new.rename(folder)
    shutil.rmtree(folder.with_name("old"))


SAVES = [
    in_place,
    in_two_writes,
    by_rename,
    from_another_folder,
    with_backup,
    by_deleting,
    keeping_the_time,
    by_swapping_the_folder,
    as_a_config_map,
]


def test_every_way_of_saving_applies(world):
    world.apply(controller=SLOW)
    ids = world.ids()
    with world.watching():
        # Each twice running; the last two write through the ConfigMap's links.
        for size, save in enumerate([save for save in SAVES for _ in range(2)] + [in_place] * 2, 100):
            save(world.path, world.policy(controller=SLOW, docker={"memory": f"{size}m"}))
            until(lambda size=size: world.memory() == size)
    assert world.ids() == ids


def test_an_empty_broken_or_missing_file_keeps_the_last_good_policy(world):
    controller = SLOW | {"rollout": {"removalGrace": 0}}
    world.apply(controller=controller)
    ids = world.ids()
    breakages = [
        "",
        "agents: [",
        "agents: {defaults: {sandbx: {}}}",
        world.policy(controller={"name": "another"}),
        None,
    ]
    with world.watching():
        for count, text in enumerate(breakages):
            world.path.unlink() if text is None else world.path.write_text(text)
            until(lambda count=count: len(world.log.named("policy refused")) > count)
            world.outside.kill(ids[0])
            until(world.running)
        ran = world.cli("status", "--json")
        assert (ran.code, ran.json["health"], world.ids()) == (1, "degraded", ids)
        world.write(controller=controller, docker={"memory": "128m"})
        until(lambda: world.memory() == 128)


def test_includes_and_the_env_file_are_watched_even_before_they_exist(world):
    world.apply(controller=SLOW)
    with world.watching():
        world.write(controller=SLOW, docker={"$include": "parts/deep/limits.yaml"})
        until(lambda: world.log.named("policy refused"))
        (world.folder / "parts/deep").mkdir(parents=True)
        (world.folder / "parts/deep/limits.yaml").write_text("memory: ${SIZE}")
        until(lambda: "SIZE is not set" in world.log.named("policy refused")[-1]["error"])
        for size in (100, 200):
            (world.folder / ".env").write_text(f"SIZE={size}m")
            until(lambda size=size: world.memory() == size)


def test_an_include_saved_between_being_read_and_being_followed_applies(fake_world):
    world = fake_world

    def save_it_now(event, **fields):
        (world.folder / "limits.yaml").write_text("memory: 100m")
        time.sleep(0.1)  # its events come and go while the loop is held here

    world.apply(controller=SLOW)
    world.log.error = save_it_now
    with world.watching():
        until(lambda: len(world.log.named("converged")) == 1)
        time.sleep(0.1)
        world.write(controller=SLOW, docker={"$include": "limits.yaml"})
        until(lambda: world.memory() == 100)


def test_a_folder_that_is_made_again_under_its_old_inode_is_still_watched(fake_world, monkeypatch):
    world, parts = fake_world, fake_world.folder / "parts"
    monkeypatch.setattr(file_trigger, "_inode", lambda folder: 1)  # as ext4 often has it, on a `git checkout`
    parts.mkdir()
    (parts / "limits.yaml").write_text("memory: 100m")
    world.write(controller=SLOW, docker={"$include": "parts/limits.yaml"})
    with world.watching():
        until(lambda: world.memory() == 100)
        shutil.rmtree(parts)
        parts.mkdir()
        for size in (200, 300, 400):
            (parts / "limits.yaml").write_text(f"memory: {size}m")
            until(lambda size=size: world.memory() == size)


@pytest.mark.every_case
def test_the_engines_events_bring_healing_and_new_images(world):
    tag = world.outside.image(tag=world.outside.fresh_tag())
    world.apply(controller=SLOW, docker={"image": tag})
    with world.watching():
        for damage in (world.outside.kill, world.outside.pause, world.engine.remove):
            done = len(world.log.named("applied"))
            damage(world.current().id)
            until(
                lambda done=done: (
                    len(world.log.named("applied")) > done and world.states() == {"agent:main": "running"}
                )
            )
        new = world.engine.image_id(world.outside.image(tag=tag))
        until(lambda: [(c.phase, c.image_id) for c in world.containers()] == [("current", new)])
        world.mounted("/run/sandctl").rename(world.folder / "moved")
        until(lambda: (current := world.current()) and world.folder_in(current, "/run/sandctl").exists())


def test_deadlines_wake_it(world):
    world.write(controller=SLOW, idleTimeout="300ms")
    with world.watching():
        # One after the other, or on a slow machine the prune would fall due before the stop is made.
        until(lambda: len(world.log.named("applied")) == 2)
        world.write(controller=SLOW, idleTimeout="300ms", prune={"idleHours": 1.5 / 3600})
        until(lambda: world.log.named("applied")[-1]["action"] == "prune")
    done = [entry["action"] for entry in world.log.named("applied")]
    assert [action for action in done if action != "update"] == ["create", "stop", "prune"]


def test_a_drained_container_goes_when_its_work_ends(world):
    world.apply(controller=SLOW)
    with world.watching():
        with world.busy() as old:
            world.write(controller=SLOW, docker={"env": {"A": "1"}})
            until(lambda: world.states() == {"agent:main": "draining"})
            assert old.id in world.ids()
        until(lambda: old.id not in world.ids())


def test_a_drain_that_its_own_process_began_by_hand_is_seen_through(fake_world):
    world = fake_world
    world.apply(controller=SLOW)
    world.engine._announce = lambda container: None  # the events of a job in hand are ignored in any case
    manager = world.manager()
    until(lambda: world.cli("list", "--json").json["containers"][0]["socket"] == "served")
    time.sleep(0.2)  # for the passes that start-up brings
    with world.busy() as old:
        assert [action["outcome"] for action in manager.recreate()["actions"]] == ["draining"]
    until(lambda: old.id not in world.ids())


def test_so_is_one_that_a_standby_asked_of_a_watcher_that_then_ended(fake_world):
    world = fake_world
    world.apply(controller=SLOW)
    world.engine._announce = lambda container: None
    first, second = world.manager(), world.manager()

    with world.busy() as old:
        second.recreate()
        first.close()
    until(lambda: old.id not in world.ids())


def test_a_slow_removal_is_announced_once(fake_world):
    world, removing, may_end = fake_world, threading.Event(), threading.Event()
    world.apply(controller=SLOW)
    with world.watching():
        with world.busy() as old:
            world.write(controller=SLOW, docker={"env": {"A": "1"}})
            until(lambda: world.states() == {"agent:main": "draining"} and world.log.named("applied")[1:])
            world.engine.before = lambda verb: verb == "remove" and (removing.set(), may_end.wait(60))
        removing.wait(60)
        world.write({"main": {}, "other": {}}, controller=SLOW, docker={"env": {"A": "1"}})
        until(lambda: world.current("agent:other"))
        may_end.set()
        until(lambda: old.id not in world.ids())
    assert [entry["action"] for entry in world.log.named("applying")].count("prune") <= 1


def test_an_agent_that_returns_within_the_grace_keeps_its_container(world):
    world.apply({"a": {}, "b": {}}, controller=SLOW)
    ids = world.ids()
    with world.watching():
        for revision, agents in enumerate(({"a": {}}, {"a": {}, "b": {}}), 1):
            world.write(agents, controller=SLOW)
            until(lambda revision=revision: len(world.log.named("policy applied")) == revision)
        until(lambda: world.log.events[-1]["event"] == "converged")
        assert world.ids() == ids
        world.write({"a": {}}, controller=SLOW | {"rollout": {"removalGrace": "200ms"}})
        until(lambda: world.running() == ["agent:a"])


@pytest.mark.every_case
def test_an_edit_cuts_short_a_setup_that_it_outdates(world):
    world.write(controller=SLOW, docker={"setupCommand": "sleep 600"})
    with world.watching():
        until(world.running)
        world.write(controller=SLOW)
        until(lambda: [c.phase for c in world.containers()] == ["current"])


def test_max_parallel_bounds_changes_and_a_slow_setup_gives_up_its_place(fake_world):
    world, pending = fake_world, []
    agents = {
        "slow": {"sandbox": {"docker": {"setupCommand": "sleep 600"}}},
        **{name: {} for name in "abcdef"},
    }
    world.write(agents, controller={"rollout": {"maxParallel": 1}})
    world.engine.before = lambda verb: (
        verb == "start" and pending.append(sum(c.phase == "pending" for c in world.containers()))
    )
    with world.watching():
        until(lambda: sum(c.phase == "current" for c in world.containers()) == 6)
    assert pending == [1] + [2] * 6
    assert world.containers("agent:slow") == []


def test_the_resync_finds_what_no_event_announces(fake_world):
    fake_world.apply(controller={"resync": "100ms"})
    fake_world.engine._announce = lambda container: None
    with fake_world.watching():
        until(lambda: fake_world.log.named("converged"))
        fake_world.engine.kill(fake_world.current().id)
        until(fake_world.running)


def test_it_outlasts_an_engine_that_goes_away(fake_world):
    world, away = fake_world, threading.Event()
    world.apply(controller=SLOW)
    ids = world.ids()

    def refuse(verb):
        if away.is_set():
            raise EngineUnavailable("gone")

    world.engine.before = refuse
    with world.watching():
        until(lambda: world.log.named("converged"))
        away.set()
        world.engine.end_events()
        world.engine.kill(ids[0])
        until(lambda: world.log.named("pass failed"))
        assert world.cli("status", "--json").json["health"] == "degraded"
        away.clear()
        until(lambda: world.running() and world.log.named("recovered"))
    assert (world.ids(), len(world.log.named("pass failed"))) == (ids, 1)


def test_reconcile_beside_it_reports_its_result_and_warns_of_other_variables(real_world, monkeypatch):
    world = real_world
    world.write(controller=SLOW, docker={"env": {"A": "${WHOSE}"}})
    world.spawn("watch", env=os.environ | {"WHOSE": "the watcher's"})
    until(world.current)
    assert world.cli("list").code == world.cli("status").code == 0
    monkeypatch.setenv("WHOSE", "the caller's")
    ran = world.cli("reconcile")
    assert (ran.code, "variables that differ: WHOSE" in ran.err, world.run("echo $A")) == (
        0,
        True,
        (0, "the watcher's"),
    )
    world.write(controller=SLOW, docker={"env": {"A": "${WHOSE}"}, "setupCommand": "exit 4"})
    ran = world.cli("reconcile", "--json")
    assert (ran.code, "exited with code 4" in ran.json["actions"][-1]["error"]) == (1, True)


@pytest.mark.parametrize("style", ["text", "json"])
def test_it_logs_and_ends_cleanly_on_sigterm_leaving_sandboxes_running(real_world, style):
    real_world.write()
    process = real_world.spawn("watch", "--log-format", style)
    until(real_world.current)
    process.send_signal(signal.SIGTERM)
    out, err = process.communicate()
    assert (process.returncode, out, real_world.running()) == (0, b"", ["agent:main"])
    lines = err.decode().splitlines()
    if style == "json":
        assert {"event": "applied", "sandbox": "agent:main", "action": "create"}.items() <= next(
            entry for entry in map(json.loads, lines) if entry["event"] == "applied"
        ).items()
    assert any("applying" in line and "agent:main" in line for line in lines)


@pytest.mark.linux
def test_it_ends_on_a_signal_that_the_system_gives_to_another_thread(real_world):
    real_world.write()
    process = real_world.spawn("watch")
    until(real_world.current)
    _, loops_thread, *_ = map(int, os.listdir(f"/proc/{process.pid}/task"))
    os.kill(loops_thread, signal.SIGTERM)
    assert process.wait(30) == 0


def test_a_second_watcher_stands_by_and_takes_over_with_no_ledger(real_world):
    world = real_world
    world.write(controller=SLOW)
    first = world.spawn("watch")
    ids = [until(world.current).id]
    second = world.spawn("watch")
    assert b"standing by" in second.stderr.readline()
    first.kill()
    first.wait()
    for path in world.state.glob("ledger.db*"):
        path.unlink()
    world.write(controller=SLOW, docker={"memory": "128m"})
    until(lambda: world.memory() == 128)
    assert (world.ids(), world.cli("status", "--json").json["watcher"]["pid"]) == (ids, second.pid)
