"""What sandboxes use, beside their limits."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from sandctl.engine import protocol
from sandctl.errors import EngineError, EngineUnavailable
from sandctl.planning.observed import ObservedSandbox
from sandctl.reconcile.context import Context
from sandctl.reconcile.observe import Observer
from sandctl_policy.identity import SandboxKey

_AT_ONCE = 8
_SAMPLE = 1.0


@dataclass(frozen=True)
class Usage:
    """Sizes are in bytes. `disk` is of its private workspace and home, and `cpu_seconds` is since it last started.

    None is no limit, or a figure that can't be had, such as the memory of a sandbox that is stopped.
    """

    disk: int | None
    disk_limit: int | None
    snapshots: int
    snapshots_size: int
    memory: int | None = None
    memory_limit: int | None = None
    cpu_seconds: float | None = None
    processes: int | None = None


def usage_of(context: Context, key: SandboxKey) -> Usage:
    from sandctl.reconcile.contents.disk import measure

    found = Observer(context, probe=False).some(context.state.applied.current().targets, [key]).sandboxes[key]
    seen = found.current if found.current and found.current.container.status == "running" else None
    disk = measure(context, key, seen.container.id if seen else None)
    stored = disk, _disk_limit(context, key), found.snapshots.count, found.snapshots.size
    if seen is None or seen.details is None:
        return Usage(*stored)
    now = _sample(context, found)[1]
    return Usage(*stored, now.memory, seen.details.limits.memory or None, now.cpu_seconds, now.processes)


def usage_of_all(context: Context) -> list[dict[str, Any]]:
    """Measures every running sandbox. This takes a second, over which the processor's use is sampled."""
    observed = Observer(context).active(context.state.applied.current().targets)
    running = [
        one
        for one in observed.sandboxes.values()
        if one.current and one.current.container.status == "running"
    ]
    with ThreadPoolExecutor(_AT_ONCE, "sandctl-usage") as pool:
        began = time.monotonic()
        before = list(pool.map(lambda found: _sample(context, found), running))
        disks = list(pool.map(lambda found: _disk(context, found), running))
        time.sleep(max(began + _SAMPLE - time.monotonic(), 0))
        after = list(pool.map(lambda found: _sample(context, found), running))
    return [_row(context, *parts) for parts in zip(running, before, after, disks, strict=True)]


def _sample(context: Context, found: ObservedSandbox) -> tuple[float, protocol.Usage]:
    assert found.current is not None
    try:
        usage = context.engine.usage(found.current.container.id)
    except EngineUnavailable:
        raise
    except EngineError:  # it has just ended, or the engine has no cgroups to count by
        usage = protocol.Usage()
    return time.monotonic(), usage


def _disk(context: Context, found: ObservedSandbox) -> int | None:
    from sandctl.reconcile.contents.disk import measure

    assert found.current is not None
    return measure(context, found.key, found.current.container.id)


def _disk_limit(context: Context, key: SandboxKey) -> int | None:
    targets = context.state.applied.current().targets
    return None if targets.refusal(key) else targets.get(key).spec.disk or None


def _row(
    context: Context,
    found: ObservedSandbox,
    first: tuple[float, protocol.Usage],
    last: tuple[float, protocol.Usage],
    disk: int | None,
) -> dict[str, Any]:
    assert found.current is not None
    assert found.current.details is not None
    limits, (began, before), (ended, usage) = found.current.details.limits, first, last
    has_cpu = before.cpu_seconds is not None and usage.cpu_seconds is not None
    cores = max((usage.cpu_seconds or 0) - (before.cpu_seconds or 0), 0) / (ended - began)
    containers = [seen.container.id for seen in found.containers]
    return {
        "sessionKey": str(found.key.owner),
        "browser": found.key.is_browser,
        "cpu": {"used": round(cores, 3) if has_cpu else None, "limit": limits.cpus or None},
        "memory": {"used": usage.memory, "limit": limits.memory or None},
        "processes": {"used": usage.processes, "limit": limits.pids or None},
        "disk": {"used": disk, "limit": _disk_limit(context, found.key)},
        "snapshots": {"count": found.snapshots.count, "size": found.snapshots.size},
        "work": {
            "calls": any(context.state.locks.lease(one).held_shared() for one in containers),
            "background": sum(len(context.state.processes.marked(one)) for one in containers) * found.busy,
        },
    }
