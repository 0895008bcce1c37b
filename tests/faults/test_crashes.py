"""A crash before and after every write of each lifecycle. A fresh controller must reach a clean run's end."""

import itertools
import json
import os
import shutil
from contextlib import suppress

import pytest

from sandctl import SandctlError
from sandctl.service import rollouts
from sandctl.store.database import Database
from sandctl_policy.identity import SandboxKey
from support.fake_engine import FakeEngine
from support.world import WRITES, brief

CHAT = "chat:main:u:c"
OLD = {"docker": {"env": {"TOKEN": "old"}, "setupCommand": "true", "initCommand": "true"}}
CAREFUL = {"healthCheck": {"command": "check"}, "controller": {"rollout": {"canary": 1, "canaryTime": "1s"}}}
TWO = {"agents": {"main": {}, "other": {}}, **CAREFUL, **OLD}
# name: (the policy before, the policy after, a key to use or something else to do)
LIFECYCLES = {
    "create": ({"mode": "off"}, OLD, None),
    "recreate": (OLD, {"docker": OLD["docker"] | {"env": {"TOKEN": "new"}}}, None),
    "revoke": (OLD, {"docker": OLD["docker"] | {"env": {}}}, None),
    "claim": (OLD | {"scope": "session", "pool": 1}, OLD | {"scope": "session", "pool": 1}, CHAT),
    "prune": (OLD, {"mode": "off"}, None),
    "canary": (TWO, TWO | {"docker": OLD["docker"] | {"env": {"TOKEN": "new"}}}, None),
    "halt": (TWO, TWO | {"docker": OLD["docker"] | {"env": {"SICK": "yes"}}}, None),
    "pause": (OLD, {"docker": OLD["docker"] | {"env": {"NEW": "yes"}}}, "pause"),
    "undo": (OLD, {"docker": OLD["docker"] | {"env": {"TOKEN": "new"}}}, "undo"),
}


class Crash(Exception):
    pass


class Fuse:
    """Blows at one point. From then on every write fails, as for a process that is dead: no handler can tidy up."""

    def __init__(self):
        self.left, self.blown = None, False

    def point(self):
        if self.left is not None and not self.blown:
            self.left -= 1
            self.blown = self.left < 0
        if self.blown:
            raise Crash

    def around(self, function, is_write=lambda *arguments: True):
        def guarded(*arguments, **options):
            if not is_write(*arguments):
                return function(*arguments, **options)
            self.point()
            result = function(*arguments, **options)
            self.point()
            return result

        return guarded


@pytest.fixture
def fuse(monkeypatch):
    fuse = Fuse()

    def is_state(*paths):
        return "/ipc/" not in str(paths) or "mcp.json" in str(paths)  # one of a folder's like files will do

    for owner, name in ((os, "replace"), (os, "link"), (os, "rename"), (shutil, "rmtree")):
        monkeypatch.setattr(owner, name, fuse.around(getattr(owner, name), is_state))
    monkeypatch.setattr(
        Database, "run", fuse.around(Database.run, lambda _, sql, *values: not sql.startswith("SELECT"))
    )
    monkeypatch.setattr(Database, "write_later", fuse.around(Database.write_later))
    for verb in WRITES:
        monkeypatch.setattr(FakeEngine, verb, fuse.around(getattr(FakeEngine, verb)))
    return fuse


def act(world, key):
    with world.controller() as controller:
        if key == "pause":
            rollouts.pause(controller.context)
        elif key == "undo":
            if not controller.state.applied.current().undo:
                rollouts.undo(controller.context, rollouts.prepare_undo(controller.context, None))
        elif key:
            controller.core.run(controller.bring_up(SandboxKey(key)))
        controller.core.run(controller.reconcile(controller.source.load()))


def end_state(world):
    containers = sorted(
        (
            world.key_of(c).rstrip("0123456789"),
            c.phase,
            c.status,
            sorted(json.loads(c.labels["sandctl.spec"])),
            sorted(world.engine._entry(c.id).request.spec.env.items()),
        )
        for c in world.containers()
    )
    folders = [len(list(world.state.glob(pattern))) for pattern in ("slots/*", "sandboxes/*/*", "ipc/*/*")]
    return (
        containers,
        folders,
        [path.read_text() for path in world.state.glob("sandboxes/*/*/workspace/kept")],
        sorted(world.states().values()),
    )


@pytest.mark.parametrize(
    "lifecycle",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("recreate", "prune")))
        for name in LIFECYCLES
    ],
)
def test_a_crash_at_any_write_ends_as_a_clean_run_does_with_no_extra_removal(quick, fuse, lifecycle):
    before, after, key = LIFECYCLES[lifecycle]
    clean = None
    for point in itertools.chain([None], itertools.count()):
        for container in quick.containers():
            quick.engine.remove(container.id)
        shutil.rmtree(quick.state, ignore_errors=True)
        quick.apply(**before)
        if quick.current():
            (quick.mounted() / "kept").write_text("kept")
        quick.write(**after)
        if key == "undo":
            quick.settle()
        phases = {}

        def note_removals(verb, phases=phases):
            if verb == "remove":
                phases.update(
                    {c.id: quick.key_of(c) for c in quick.engine.containers({}) if c.phase != "pending"}
                )

        quick.engine.before, fuse.left = note_removals, point
        with suppress(Crash, SandctlError):  # a sync's own crash reaches its caller as a failure
            act(quick, key)
        crashed, fuse.left, fuse.blown = fuse.blown, None, False
        act(quick, key)
        act(quick, None)
        # Only a container that never served may be removed over and above a clean run's.
        served_and_gone = [
            key for found, key in phases.items() if found not in quick.ids() and not key.startswith("spare")
        ]
        outcome = end_state(quick), len(served_and_gone), brief(quick.plan())
        clean = clean or outcome
        assert outcome == clean, f"after a crash at point {point}"
        assert (clean[2] == []) == (lifecycle not in ("halt", "pause"))
        if point is not None and not crashed:
            break
    assert point > 10
    print(f"{lifecycle}: {point} crash points")
