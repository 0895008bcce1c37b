"""Gives a started spare to a sandbox that has never had storage."""

from dataclasses import replace

from sandctl.planning.actions import Intent
from sandctl.planning.serving import fit_to_give_out
from sandctl.reconcile.context import Context
from sandctl.reconcile.survey import look_at
from sandctl.reconcile.wishes import Look
from sandctl.storage.lending import can_move_in, move_in
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import ContainerSpec

# Long enough for a spare's own sync to find that there is nothing to do.
_LOOK_TIME = 0.25


def claim_spare(context: Context, key: SandboxKey) -> Look | None:
    """Called from the key's sync. Returns None if the key may not have a spare, or none is ready."""
    state = context.state
    agent = state.applied.current().targets.pool_for(key)
    if agent is None or not state.claims.is_untouched(key):
        return None
    state.records.lift_holds(prefix := SandboxKey.of_spare(agent, ""))
    ready = [record.key for record in state.records.starting_with(prefix) if record.first_served]
    ready.sort(key=lambda spare: (len(spare), spare))  # by number, whichever was recorded first
    tries = [*((spare, 0) for spare in ready), *((spare, _LOOK_TIME) for spare in ready[-1:])]
    return next(filter(None, (_claim(context, spare, key, wait) for spare, wait in tries)), None)


def _claim(context: Context, spare: SandboxKey, key: SandboxKey, wait: float) -> Look | None:
    state, lock = context.state, context.state.locks.sandbox(context.state.file_name(spare))
    if not lock.acquire_within(wait):
        return None
    try:
        # Look again, since the policy or the image may have changed since the spare was made.
        look, now = look_at(context, spare, Intent(), in_sync=True), context.clock.now()
        container, blueprint = fit_to_give_out(look.found, look.decision), look.decision.blueprint
        if not (container and blueprint and look.applied.targets.pool_for(key)):
            return None
        wanted, claim = look.applied.targets.get(key).spec, state.claims.find(spare)
        lent = wanted.loan and wanted.loan.path
        if lent and not (
            claim and _fits(context, blueprint.target.spec, wanted) and can_move_in(claim.storage, lent)
        ):
            return None
        state.claims.hand_over(spare, key)
        if lent and claim:
            move_in(claim.storage, lent)
        lock.delete()
        state.records.use(key, now, claimed=key not in look.applied.targets.declared)
        state.records.change(key, first_served=now, settings=blueprint.live, container=container.id)
        state.records.drop(spare)
        state.events.add(now, "action", key, "claim", "done", reason=f"took {spare}")
        context.sockets.hand_over(spare, key)
        return Look(look.applied, replace(look.found, key=key), replace(look.decision, key=key, actions=[]))
    finally:
        lock.release()


def _fits(context: Context, spare: ContainerSpec, scope: ContainerSpec) -> bool:
    """Whether the spare can serve the scope.

    It can't on an engine in a virtual machine, which shares folders by their paths, so that a mount does not follow a
    rename.
    """
    return spare.fields("") == scope.fields("") and context.engine.capabilities().shares_kernel
