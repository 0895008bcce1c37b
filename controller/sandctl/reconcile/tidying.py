"""Cleans up after containers that were removed from outside, and repairs what the remaining ones share."""

from sandctl.planning import labels
from sandctl.planning.observed import ObservedState
from sandctl.reconcile.context import Context

_RETIREMENTS_KEPT = 3600


def tidy(context: Context, observed: ObservedState | None = None) -> str | None:
    """Returns what is still wrong with what the containers share.

    `observed` is a survey of all that runs, made just now. It spares a second listing, unless there is a lease to delete.
    """
    state = context.state
    leased = set(state.locks.leased())
    seen = (
        (one.container for found in observed.sandboxes.values() for one in found.containers)
        if observed
        else ()
    )
    running = {container.id for container in seen if container.status != "stopped"}
    if observed is None or leased - running:
        running = {
            c.id for c in context.engine.containers({labels.INSTANCE: state.instance.id}, stopped=False)
        }
    state.events.tidy(context.clock.now())
    state.records.drop_retirements(running, context.clock.now() - _RETIREMENTS_KEPT)
    state.processes.tidy(running)
    for container_id in leased - running:
        lease = state.locks.lease(container_id)
        if lease.acquire(wait=False):
            lease.delete()
            lease.release()
    return context.engine.audit(mend=True)
