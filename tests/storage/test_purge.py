"""A purge leaves nothing that names the user, or that was theirs."""

import os
import subprocess
from dataclasses import replace

import pytest

from sandctl import InvalidSelection, SandctlError, StorageError
from sandctl.reconcile import storage
from sandctl.store.rollouts import Rollout

USER, CONTENT = "zebulon", "a line of the diary"


def traces(state):
    """Searches in another process, since closing the ledger in this one would drop its connections' locks."""
    found = subprocess.run(
        ["grep", "-rlaF", "-D", "skip", "-e", USER, "-e", CONTENT, state], capture_output=True, check=False
    )
    return [*found.stdout.splitlines(), *(path for path in state.rglob("*") if USER in str(path))]


@pytest.mark.parametrize("how", ["library", "command"])
def test_a_search_of_the_state_folder_finds_neither_the_id_nor_a_files_content(real_world, how):
    world = real_world
    world.write(controller={"audit": {"commands": True}}, scope="session", pool=1, disk="1g")
    world.settle()
    manager = world.manager(watch=how == "command")
    kept = manager.get_or_create("ann", "1")
    boxes = [manager.get_or_create(USER, chat, tools=["read"]) for chat in ("running", "pruned")]
    for box in (*boxes, kept):
        box.spawn(f"echo {box is kept or CONTENT} >diary").wait()
        box.snapshot()
    boxes.append(boxes[0].fork(USER, "never started"))
    boxes[1].remove()
    state = manager._controller.state
    halted = Rollout(
        1, "halted", wanted=False, canaries={boxes[0].key: None}, reason=f"{boxes[0].key}: it failed"
    )
    with state.locks.policy():
        state.rollouts.write(
            replace(state.rollouts.read(), rollouts={**state.rollouts.read().rollouts, "t": halted})
        )
    state.events.add(1, "rollout", "", "halted", "failed", reason=halted.reason)
    state.events.add(1, "tool", f"chat:main:{USER}:purged-long-ago", "read", "ok")
    state.events.latest()
    assert len(traces(world.state)) > 10
    if how == "library":
        assert len(manager.remove(USER, purge=True)) == 4
    else:
        assert world.spawn("rm", "--user", USER, "--purge", "--force").wait() == 0
    assert (traces(world.state), [c for c in world.containers() if USER in str(c)]) == ([], [])
    assert (kept.read_file("diary"), len(kept.snapshots()), kept.key in str(state.events.chats())) == (
        b"True\n",
        1,
        True,
    )
    assert "prune storage" in world.cli("events").out


def test_down_with_purge_and_expiry_leave_no_event_either(chat):
    chat.manager.get_or_create(USER, "1").remove()
    chat.world.write(scope="session", prune={"workspaceDays": 1})
    chat.world.clock.ahead += 2 * 86400
    chat.world.settle()
    assert USER not in chat.world.cli("events").out
    chat.manager.get_or_create(USER, "2").snapshot()
    chat.world.cli("down", "--purge", "--force")
    assert traces(chat.world.state) == []


def test_calls_on_the_handle_of_a_purged_sandbox_leave_no_lock_with_the_id(chat):
    box = chat.manager.get_or_create(USER, "1")
    snapshot = box.snapshot()
    chat.manager.remove(USER, purge=True)
    for call in (box.restore, box.diff, box.patch, lambda wanted: box.fork(USER, "2", snapshot=wanted)):
        with pytest.raises(SandctlError):
            call(snapshot)
        assert traces(chat.world.state) == []
    assert (box.snapshots(), traces(chat.world.state)) == ([], [])


def test_remove_keeps_files_unless_it_purges_and_takes_only_what_is_named(chat):
    (chat.workspace / "file").touch()
    others = [chat.manager.get_or_create(*names).key for names in (("ann", "2"), ("annie", "1"))]
    assert (chat.manager.remove("ann", "1"), chat.world.running()) == ([chat.box.key], others)
    assert (os.listdir(chat.workspace), chat.manager.remove("nobody", purge=True)) == (["file"], [])
    with pytest.raises(InvalidSelection):
        chat.manager.remove(None, purge=True)
    assert sorted(chat.manager.remove("ann", purge=True)) == [chat.box.key, others[0]]
    assert (chat.workspace.exists(), chat.world.running()) == (False, others[1:])


def test_storage_that_is_being_exported_is_not_purged(chat, monkeypatch):
    monkeypatch.setattr(storage, "_READERS_PATIENCE", 0)
    state = chat.manager._controller.state
    with (
        state.locks.storage(state.file_name(chat.box.key)),
        pytest.raises(StorageError, match="is under way"),
    ):
        chat.box.remove(purge=True)
    assert chat.workspace.exists()
