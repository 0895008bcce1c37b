"""Works out the updates to a sandbox's record. They go in its Decision's notes, and the sync stores them."""

from sandctl.planning.actions import Decision
from sandctl.planning.desired import CLOCKS_DIFFER, DAY, Blueprint
from sandctl.planning.observed import ObservedSandbox, ObservedState
from sandctl.store.records import Record


def keep_books(
    decision: Decision,
    blueprint: Blueprint,
    observed: ObservedState,
    found: ObservedSandbox,
    now: float,
    *,
    declared: bool,
) -> None:
    record, notes = found.record or Record(found.key), decision.notes
    if found.record is None:
        notes["claimed"] = not declared
    owner = observed.sandboxes.get(found.key.owner) if found.key.is_browser else None
    if owner and owner.record and (owner.record.idle_since or 0) > (record.last_used or 0):
        notes["last_used"] = owner.record.idle_since  # so that its storage lasts as long as its owner's
    if (record.idle_since or 0) > now + CLOCKS_DIFFER:
        notes["last_used"] = now
    if record.orphaned_at is not None:
        notes["orphaned_at"] = None
    if record.settings is None:
        notes["settings"] = blueprint.live
    if found.current and record.container is None:
        notes["container"] = found.current.container.id
    if record.idle_since is None and found.current:
        notes["first_served"] = now
    if record.had("alwaysOn") and not blueprint.target.settings["alwaysOn"]:
        notes["last_used"] = now
    # Work whose process is killed never reports its end, and must still count as use.
    if found.busy:
        stop_after = blueprint.target.settings["idleTimeout"] or DAY
        decision.wake(now + min(max(stop_after / 4, 0.5), 60))
        decision.wake_when_idle = record.hold is not None
        notes["last_used"] = now
