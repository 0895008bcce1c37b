"""What a sync writes down: wishes, notes, failures and what it has done."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sandctl.errors import SandboxFailed, SetupFailed, StateError, describe
from sandctl.planning.actions import Action, Create, Decision, Plan, Recreate
from sandctl.planning.course import OF_FALLBACK, failure_of
from sandctl.planning.decide import LONGEST_BACKOFF
from sandctl.planning.observed import ObservedSandbox
from sandctl.reconcile.context import Context
from sandctl.reconcile.storage import drop_allowlist, purge, remove_sockets
from sandctl.reconcile.wishes import Look, PutAway
from sandctl.store.claims import Shelved
from sandctl.store.disk import DiskFull
from sandctl.store.records import Failure, Record
from sandctl_policy.identity import SandboxKey

_FIRST_BACKOFF = 1.0


def note_use(context: Context, key: SandboxKey) -> None:
    """Records a use, which lifts any hold. Raises if the policy allows no such sandbox."""
    targets, records, now = (
        context.state.applied.current().targets,
        context.state.records,
        context.clock.now(),
    )
    targets.get(key)
    records.use(key, now, claimed=key not in targets.declared)
    # Using a browser must not lift a hold on its sandbox, or the browser could prevent its own stop.
    if key.is_browser:
        records.change(key.owner, last_used=now)


def note_hold(context: Context, found: ObservedSandbox, wish: PutAway) -> None:
    key, records = found.key, context.state.records
    is_declared = key in context.state.applied.current().targets.declared
    if wish.ending is None:
        if not key.is_spare and (found.containers or not is_declared):
            records.change(key, hold=wish.hold if found.containers else "removed")
    elif wish.ending.forgets or not key.is_browser:  # a browser otherwise just follows its sandbox
        records.add(key, claimed=not is_declared)
        # Restart the countdown to the storage's expiry: a user who did not ask for a purge expects it to be kept.
        records.change(
            key, hold=wish.hold, **({"last_used": context.clock.now()} if found.containers else {})
        )


def keep_books(context: Context, decision: Decision) -> None:
    records, notes = context.state.records, dict(decision.notes)
    if notes:
        records.add(decision.key, claimed=notes.pop("claimed", False))
    if notes:
        records.change(decision.key, **notes)
    for container_id, retirement in decision.retire.items():
        records.retire(container_id, retirement, context.clock.now())


def enrol(context: Context, plan: Plan) -> None:
    """Gives new declarations their records in the file's order, so that they are listed while they wait their turn."""
    declared = context.state.applied.current().targets.declared
    with suppress(StateError):  # each one's sync tries again, and reports it
        for key, decision in plan.decisions.items():
            if "claimed" in decision.notes and key in declared:
                context.state.records.add(key, claimed=False)


def log_fields(action: Action) -> dict[str, str]:
    return {
        "sandbox": action.key,
        "action": action.verb,
        "resource": action.resource,
        "reason": action.reason,
    }


@contextmanager
def recording(context: Context, look: Look, action: Action) -> Iterator[None]:
    fields = log_fields(action)
    context.reporter.info("applying", **fields)
    began = time.monotonic()
    yield
    name = action.verb if action.resource == "sandbox" else f"{action.verb} {action.resource}"
    took = time.monotonic() - began
    context.state.events.add(
        context.clock.now(), "action", action.key, name, "done", took, action.reason, **_details(look, action)
    )
    context.reporter.info("applied", **fields)


def _details(look: Look, action: Action) -> dict[str, Any]:
    had, blueprint = look.found.current and look.found.current.container.image_id, look.decision.blueprint
    if blueprint and isinstance(action, Create | Recreate):
        return {"revision": look.applied.revision, "image_id": blueprint.image_id, "previous_image_id": had}
    return {"revision": look.applied.revision, "image_id": had}


def note_failure(context: Context, look: Look, action: Action, error: Exception) -> None:
    blueprint, now = look.decision.blueprint, context.clock.now()
    subject = blueprint.aim + OF_FALLBACK * bool(blueprint.stands_in_for) if blueprint else ""
    count = before.count + 1 if (before := failure_of(look.found.record, blueprint)) else 1
    retry_at = now + min(_FIRST_BACKOFF * 2 ** min(count - 1, 20), LONGEST_BACKOFF)
    given_up = isinstance(error, SandboxFailed) and error.attempts is not None and count >= error.attempts
    message = look.applied.policy.redact(describe(error))
    context.state.events.add(
        now, "action", action.key, action.verb, "failed", reason=message, **_details(look, action)
    )
    setup = (error.exit_code, error.output) if isinstance(error, SetupFailed) else None
    context.state.records.change(
        action.key, failure=Failure(subject, message, count, None if given_up else retry_at, setup)
    )


def forget_if_gone(context: Context, look: Look) -> bool:
    """Forgets a sandbox that has no container and is no longer wanted. Its storage is kept."""
    state, found, decision = context.state, look.found, look.decision
    key, record = found.key, found.record or Record(found.key)
    if found.containers or not (decision.forget or (found.record is None and decision.blueprint is None)):
        return False
    if key.is_spare:
        if state.claims.taker(key) is None:
            remove_sockets(context, look.applied.policy, key)
            purge(context, key)
        state.records.drop(key)
        return True
    before = state.claims.shelved(key) or Shelved(context.clock.now(), None)
    keep_days = record.had("prune.workspaceDays") if record.settings else before.keep_days
    try:
        state.claims.shelve(key, Shelved(record.last_wanted or before.since, keep_days))
    except DiskFull:
        # Storage that was not shelved would never expire, so keep the record unless the sandbox is being removed by
        # hand.
        if decision.intent.ending is None:
            return False
    if forgotten := state.records.forget(record):
        remove_sockets(context, look.applied.policy, key)
        if not state.claims.exists(key):  # it never got as far as having storage
            drop_allowlist(context, key)
    return forgotten
