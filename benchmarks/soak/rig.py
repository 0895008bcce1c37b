"""The instance under test, and the shape of a part that uses it."""

import itertools
import json
import random
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from bench import Instance
from sandctl import SandboxManager, SandctlError
from soak.tally import Tally

PATIENCE = 300
T = TypeVar("T")
Action = Callable[[], None]


class CallFailed(Exception):
    """In a way that a mishap explains. Its arguments are the kind of failure, and any detail."""


class Stuck(Exception):
    """The soak can't go on."""


def wait_for(what: str, condition: Callable[[], T]) -> T:
    """A call that fails is tried again."""
    deadline, last = time.monotonic() + PATIENCE, ""
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except (SandctlError, CallFailed) as error:
            last = f"; the last error was {error!r}"
        time.sleep(0.5)
    raise Stuck(f"waited {PATIENCE} s for {what}{last}")


class Rig:
    manager: SandboxManager

    def __init__(self, folder: Path, sandboxes: int, seed: int) -> None:
        self.one = Instance(folder)
        self.disk = folder / "disk"
        self.state = self.disk / "state"
        self.log = folder / "watcher.log"
        self.chance = random.Random(seed)
        self.numbers = itertools.count(1)
        self.tally = Tally()
        self.sessions = list(map(str, range(sandboxes)))
        self.watcher: subprocess.Popen[bytes] | None = None
        # The policy. Each part adds its keys, and only the main thread edits them.
        self.controller: dict[str, Any] = {"stateDir": str(self.state), "rollout": {"revokeTimeout": "5s"}}
        self.top: dict[str, Any] = {"controller": self.controller}
        self.env = {"EDIT": "0"}
        self.sandbox: dict[str, Any] = {
            "scope": "session",
            "sessions": list(self.sessions),
            "workspaceRoot": "storage",
            "docker": {"env": self.env, "memory": "512m"},
        }

    def save(self) -> None:
        self.one.write(self.top, **self.sandbox)

    def command(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(self.one.command(*arguments), capture_output=True, text=True, check=False)

    def report(self, *arguments: str) -> Any:
        """Whatever its exit status, since a halt makes that 1."""
        if not (ran := self.command(*arguments, "--json")).stdout:
            raise CallFailed(ran.stderr)
        return json.loads(ran.stdout)

    def stop_watcher(self) -> None:
        if self.watcher:
            self.watcher.kill()
            self.watcher.wait()

    def kill_watcher(self) -> None:
        """Another takes its place."""
        self.stop_watcher()
        with self.log.open("a") as log:
            self.watcher = subprocess.Popen(self.one.command("watch"), stderr=log)

    def settle(self, *, is_at_rest: bool = False) -> None:
        """Under load some snapshot is nearly always due, so those count only at rest."""

        def is_settled() -> bool:
            return not any(
                is_at_rest or one["resource"] != "snapshot" for one in self.manager.plan()["actions"]
            )

        try:
            wait_for("the plan to be empty", is_settled)
        except Stuck as error:
            raise Stuck(f"{error}:\n{self.command('status').stdout}{self.command('plan').stdout}") from None


class Part:
    """One kind of use, with its checks."""

    # Each is called over and over, by a thread of its own.
    loads: Sequence[Action] = ()

    def start(self) -> None:
        """Once the watcher runs."""

    def verify(self) -> None:
        """Once the load has ended."""

    def close(self) -> None:
        pass
