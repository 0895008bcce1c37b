"""A project folder with a policy in it, an engine, and ways to look at both."""

import errno
import json
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from sandctl import SandboxManager, SandctlError
from sandctl.engine.capture import capture
from sandctl.reconcile.dispatcher import Dispatcher
from sandctl.reconcile.survey import survey_all
from sandctl.reconcile.wishes import Converge
from sandctl.service.controller import Controller
from sandctl.service.policy_source import PolicySource
from sandctl.service.selection import Selection
from sandctl.store.instance import Instance
from sandctl.store.locks import Locks
from sandctl.store.state import State
from sandctl_policy.identity import SandboxKey
from support.cli import sandctl

WRITES = (
    "create",
    "promote",
    "demote",
    "start",
    "stop",
    "update",
    "remove",
    "exec",
    "pull",
    "build",
    "tag",
    "untag",
)


def no_room(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


def until(condition, timeout=60):
    """Returns the condition's value once it is true."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def merged(under, over):
    both = {
        key: merged(under[key], value)
        for key, value in over.items()
        if isinstance(under.get(key), dict) and isinstance(value, dict)
    }
    return under | over | both


class Clock:
    """Real time, which a test can move on."""

    ahead = 0

    def now(self):
        return time.time() + self.ahead

    def sleep(self, seconds):
        time.sleep(seconds)


class Recorder:
    def __init__(self):
        self.events = []

    def info(self, event, **fields):
        self.events.append({"event": event, **fields})

    warning = error = info

    def progress(self, subject, text):
        self.info("progress", subject=subject, text=text)

    def named(self, start):
        return [entry for entry in self.events if entry["event"].startswith(start)]


class Counted:
    """Passes calls on to an engine, and notes the writes."""

    def __init__(self, engine):
        self._engine = engine
        self.writes = []

    def __getattr__(self, name):
        if name in WRITES:
            self.writes.append(name)
        return (lambda: None) if name == "close" else getattr(self._engine, name)


class World:
    def __init__(self, folder, engine, outside, name="test"):
        self.folder = folder
        self.engine = engine
        self.outside = outside
        self.name = name
        self.path = folder / "sandctl.yaml"
        self.state = folder.parent / "home/.local/state/sandctl" / name
        self.clock = Clock()
        self.log = Recorder()
        self.counted = Counted(engine)
        self.also_clean = []
        self.controller_keys = {}
        self._processes = []
        self._managers = []

    def sibling(self, name):
        """Another instance, on the same engine."""
        (folder := self.folder.parent / name).mkdir()
        self.also_clean.append(other := World(folder, self.engine, self.outside, name))
        other.controller_keys = self.controller_keys
        return other

    def policy(self, agents=None, controller=None, top=None, **sandbox):
        """The text of a policy. `agents` maps ids to their own keys."""
        defaults = merged({"mode": "all", "docker": {"image": self.outside.base}}, sandbox)
        listed = [{"id": name, **own} for name, own in (agents or {}).items()]
        document = {
            "controller": merged({"name": self.name, **self.controller_keys}, controller or {}),
            "agents": {"defaults": {"sandbox": defaults}, "list": listed},
        }
        return yaml.safe_dump(merged(document, top or {}), sort_keys=False)

    def write(self, *arguments, **keys):
        # By renaming, so that no reader in another process sees half of it.
        (temporary := self.folder / ".saving").write_text(self.policy(*arguments, **keys))
        temporary.replace(self.path)

    def cli(self, *arguments):
        return sandctl("-c", self.path, *arguments)

    def spawn(self, *arguments, **options):
        """`sandctl` in a process of its own."""
        return self.python("-m", "sandctl", "-c", self.path, *arguments, **options)

    def program(self, source, *arguments, **options):
        """Python in a process of its own, with `manager` open."""
        opening = f"import sys, sandctl\nmanager = sandctl.SandboxManager({str(self.path)!r})\n"
        return self.python("-u", "-c", opening + textwrap.dedent(source), *arguments, **options)

    def manager(self, **options):
        self._managers.append(manager := SandboxManager(self.path, **options))
        return manager

    def python(self, *arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            **options,
        }
        self._processes.append(process := subprocess.Popen(command, **options))
        return process

    def controller(self, writable=True):
        source = PolicySource(str(self.path))
        return Controller(
            source,
            source.locate(),
            self.log,
            writable=writable,
            engine=None if self.controller_keys else self.counted,
            clock=self.clock,
        )

    def plan(self):
        with self.controller(writable=False) as controller:
            return controller.plan(controller.source.load()).plan.to_json()["actions"]

    def reconcile(self, wait=False):
        with self.controller() as controller:
            return controller.core.run(controller.reconcile(controller.source.load(), wait=wait))["actions"]

    def apply(self, *arguments, **keys):
        """Writes a policy and reconciles, which must succeed. Gives each action as a short text."""
        self.write(*arguments, **keys)
        return self.settle()

    def settle(self):
        actions = self.reconcile()
        errors = [action["error"] for action in actions if action["outcome"] == "failed"]
        assert not errors, errors
        return brief(actions)

    def states(self):
        with self.controller(writable=False) as controller:
            return {info.key: info.state for info in controller.list(Selection(), controller.policy.view())}

    @contextmanager
    def watching(self):
        with self.controller() as controller:
            known = len(self.log.named("watching"))
            controller.core.run(controller.leadership.start_watching(controller.source))
            until(lambda: len(self.log.named("watching")) > known)
            yield controller

    def use(self, key):
        """Brings a sandbox up, as a call would."""
        with self.controller() as controller:
            return controller.core.run(controller.bring_up(SandboxKey(key))).container

    def watchers_plan(self):
        """It honours backoff and grace."""
        with self.controller(writable=False) as controller:
            return survey_all(
                controller.context, controller.state.applied.current().targets, watching=True
            ).plan

    def containers(self, key=None):
        instance = Instance.read(self.state)
        found = self.engine.containers({"sandctl.instance": instance.id}) if instance else []
        return [container for container in found if key is None or key == self.key_of(container)]

    def key_of(self, container):
        return State(str(self.state), self.name, writable=False).key_of(
            SandboxKey(container.labels["sandctl.key"])
        )

    def ids(self):
        return sorted(container.id for container in self.containers())

    def current(self, key="agent:main"):
        return next((c for c in self.containers(key) if c.phase == "current"), None)

    def running(self):
        return sorted(self.key_of(c) for c in self.containers() if c.status == "running")

    def memory(self, key="agent:main"):
        container = self.current(key)
        return container and self.engine.inspect(container.id).limits.memory // 2**20

    def run(self, script, key="agent:main"):
        """In the sandbox, past sandctl's back."""
        result = capture(self.engine, self.current(key).id, ["sh", "-c", script], 60)
        return result.exit_code, result.output.strip()

    def mounted(self, target="/workspace", key="agent:main"):
        return self.folder_in(self.current(key), target)

    def folder_in(self, container, target="/workspace"):
        folders = json.loads(container.labels["sandctl.folders"])
        return next(Path(folder["path"]) for folder in folders if folder["target"] == target)

    @contextmanager
    def busy(self, key="agent:main"):
        """Holds a lease, as running work does."""
        container = self.current(key)
        lease = Locks(str(self.state)).lease(container.id)
        lease.acquire(shared=True)
        try:
            yield container
        finally:
            lease.release()

    def remove_kept_images(self):
        with suppress(OSError, ValueError, KeyError, SandctlError):
            for tag in json.loads((self.state / "rollouts.json").read_text())["tags"]:
                self.engine.untag(tag)

    def clean(self):
        for manager in self._managers:
            manager.close()
        for process in self._processes:
            process.kill()
            with process:
                pass
        for other in self.also_clean:
            other.clean()
        for container in self.containers():
            self.engine.remove(container.id)
        for claim in self.state.glob("slots/*/claim.json"):
            with suppress(ValueError, SandctlError):
                if "engine" in (stored := json.loads(claim.read_text())):
                    self.engine.volumes.remove(stored["id"])
        self.remove_kept_images()


def running_in(box, text):
    """How many of the sandbox's processes have `text` as a whole argument."""
    lines = box.exec("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n'").stdout.splitlines()
    return lines.count(text)


def brief(actions):
    return [
        f"{a['action']} {a['key']}" + ("" if a["resource"] == "sandbox" else f" {a['resource']}")
        for a in actions
    ]


def changed(action):
    return {change["field"]: change["access"] for change in action["changes"]}


def sync_each(controller, plan):
    """Does what the watcher would with a plan, but one sandbox after another, so that a run repeats exactly."""

    async def sync():
        dispatcher = Dispatcher(controller.context)
        dispatcher.note_places(plan)
        for key in plan.decisions:
            outcome = await dispatcher.ask(key, Converge(launches=True), controller.reporter)
            assert isinstance(outcome.error, SandctlError | OSError | None), outcome.message
        await dispatcher.close(0)

    controller.core.run(sync())
