"""The plan for a whole instance: a pure function of the policy, a snapshot and the time."""

from collections.abc import Set

from sandctl.ledger.records import Record
from sandctl.reconcile.actions import Decision, Intent, Plan
from sandctl.reconcile.decide import Decider
from sandctl.reconcile.desired import Want, Wants
from sandctl.reconcile.snapshot import Found, Snapshot
from sandctl_policy.identity import is_browser, owner_of
from sandctl_policy.targets import Targets


def plan(
    targets: Targets, snapshot: Snapshot, now: float, *, patient: bool = False, renew: Set[str] = frozenset()
) -> Plan:
    """A `patient` plan, the watcher's, honours backoff and `removalGrace`."""
    wants = Wants(targets, snapshot, now)
    sandboxes = {**snapshot.sandboxes, **{key: Found(key, has_storage=True) for key in snapshot.shelved}}
    wanted = [(found, wants.of(found)) for found in sandboxes.values()]
    # The sort is stable, so the order of the file settles ties.
    running = sorted(
        ((found, want) for found, want in wanted if want.goal == "running" and not is_browser(found.key)),
        key=_priority,
    )
    most = targets.policy.controller["maxContainers"]
    left_out = {found.key for found, _ in running[most:] if not found.busy}
    decisions = {}
    for found, want in wanted:
        reason = "asked for" if found.key in renew else None
        intent = Intent(patient=patient, admitted=owner_of(found.key) not in left_out, renew=reason)
        decisions[found.key] = Decider(targets, snapshot, now, found, want, intent).decide()
    return Plan(decisions)


def plan_one(targets: Targets, snapshot: Snapshot, now: float, key: str, intent: Intent) -> Decision:
    found = snapshot.sandboxes[key]
    return Decider(targets, snapshot, now, found, Wants(targets, snapshot, now).of(found), intent).decide()


def _priority(entry: tuple[Found, Want]) -> tuple[bool, bool, bool, bool, float]:
    """Who keeps a place at `maxContainers`. What runs is never stopped for a mere declaration."""
    found, want = entry
    record = found.record or Record(found.key)
    is_up = found.changing or (found.current is not None and found.current.container.status != "stopped")
    always_on = want.blueprint is not None and want.blueprint.target.settings["alwaysOn"]
    return (
        not found.busy,
        not is_up,
        not is_up and record.failure is not None,
        not always_on,
        -(record.last_used or 0),
    )
