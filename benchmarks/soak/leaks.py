"""What the processes hold, and what is left at the end."""

import os
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import docker

from bench import resident_mib, until
from soak.http_api import HttpApi
from soak.rig import Rig, wait_for

# How much a process may differ between two quiet moments, minutes apart, and still count as flat.
SLACK = {"MiB": 15, "threads": 8, "descriptors": 16}


@dataclass(frozen=True)
class Held:
    pid: int
    amounts: dict[str, float]


def _held_by(pid: int) -> Held:
    counts = (len(os.listdir(f"/proc/{pid}/{kind}")) for kind in ("task", "fd"))
    return Held(pid, dict(zip(SLACK, (round(resident_mib(pid), 1), *counts), strict=True)))


def _api_servers(rig: Rig) -> list[int]:
    """They are no children of the watcher's, but each has the state folder as an argument."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if f"sandctl.integrations.http.server\0{rig.state}\0".encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def at_rest(rig: Rig, api: HttpApi) -> dict[str, Held]:
    """With a stream open to each sandbox, however many of them the last edit replaced."""
    rig.settle(is_at_rest=True)
    for session in rig.sessions:
        rig.manager.get(session=session).exec("true")
        api.touch(session)
    time.sleep(7)  # idle threads end after five seconds
    [server] = wait_for("one API server alone", lambda: len(found := _api_servers(rig)) == 1 and found) or []
    assert rig.watcher is not None
    pids = {"caller": os.getpid(), "watcher": rig.watcher.pid, "API's server": server}
    return {who: _held_by(pid) for who, pid in pids.items()}


def compare(rig: Rig, before: dict[str, Held], after: dict[str, Held]) -> list[str]:
    """Gives lines for the summary."""
    lines = []
    for who, old in before.items():
        rig.tally.check(after[who].pid == old.pid, f"the {who} ended, though nothing killed it")
        pairs = {what: (old.amounts[what], after[who].amounts[what]) for what in SLACK}
        for what, (first, last) in pairs.items():
            rig.tally.check(last <= first + SLACK[what], f"the {who}'s {what} grew from {first} to {last}")
        figures = "; ".join(f"{first} and {last} {what}" for what, (first, last) in pairs.items())
        lines.append(f"the {who}, at half time and at the end: {figures}")
    return lines


def take_down(rig: Rig) -> None:
    rig.settle(is_at_rest=True)
    with closing(docker.from_env().api) as api:
        found, declared = len(api.containers(all=True)), len(rig.sandbox["sessions"])
        rig.tally.check(found == declared, f"there are {found} containers for {declared} sandboxes")
        rig.manager.close()
        rig.stop_watcher()
        rig.one.run("down", "--purge", "--force")
        left = [*api.containers(all=True), *rig.one.folder.glob("storage/*/*")]
    for kind in ("slots", "ipc/*", "running", "locks/sandboxes", "locks/leases"):
        left += rig.state.glob(f"{kind}/*")
    with suppress(TimeoutError):
        until(lambda: not _api_servers(rig), 0.5, 90)
    left += [f"the API's server, pid {pid}" for pid in _api_servers(rig)]
    rig.tally.faults += [f"left over: {thing}" for thing in left]
    rig.tally.check("Traceback" not in rig.log.read_text(), "the watcher logged a traceback")
