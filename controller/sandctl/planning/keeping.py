"""When a sandbox's snapshots are taken and removed, and what is wrong with its storage. Pure."""

from sandctl.planning.actions import Decision, Expire, Serve, TakeSnapshot, Update
from sandctl.planning.desired import CLOCKS_DIFFER
from sandctl.planning.observed import ObservedSandbox
from sandctl_policy.snapshots import Schedule
from sandctl_policy.units import format_duration, format_size


def keep_storage(decision: Decision, found: ObservedSandbox, now: float) -> None:
    """Runs after the other decisions, and adds no action while a container is about to change."""
    if decision.blueprint is None or not found.has_storage or found.key.is_spare or found.key.is_browser:
        return
    schedule, limit = decision.blueprint.target.schedule, decision.blueprint.spec.disk
    if limit and found.disk and found.disk.used > limit:
        decision.trouble = (
            f"its files take up {found.disk.used >> 20:,} MiB, which is over disk ({format_size(limit)}); "
            "delete some, or raise that"
        )
    elif schedule.every and found.snapshots.error:
        decision.trouble = found.snapshots.error
    if not schedule.keep or decision.intent.ending or found.changing:
        return
    for action in decision.actions:
        if action.due <= now and (action.brings_up or not isinstance(action, Update | Serve)):
            return
    if (surplus := found.snapshots.expendable - schedule.keep) > 0:
        decision.actions.append(
            Expire(key=found.key, reason=f"the oldest {surplus}; snapshots.keep is {schedule.keep}")
        )
    if (due := _next_snapshot(found, schedule, now)) is None or due > now:
        decision.wake(due)
    else:
        reason = f"snapshots.every is {format_duration(schedule.every or 0)}; skipped if no file has changed"
        decision.actions.append(TakeSnapshot(key=found.key, reason=reason))


def _next_snapshot(found: ObservedSandbox, schedule: Schedule, now: float) -> float | None:
    """When the next snapshot is due. A stopped sandbox gets one more if it was used after the last."""
    looked_at, last_used = found.snapshots.looked_at, found.record and found.record.last_used
    if not schedule.every or not (found.is_running or (looked_at and last_used and last_used > looked_at)):
        return None
    return now if looked_at is None or looked_at > now + CLOCKS_DIFFER else looked_at + schedule.every
