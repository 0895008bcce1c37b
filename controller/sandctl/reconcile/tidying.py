"""Cleans up after containers that were removed from outside, and repairs what the remaining ones share."""

from sandctl.planning import labels
from sandctl.reconcile.context import Context

_RETIREMENTS_KEPT = 3600


def tidy(context: Context) -> str | None:
    """Returns what is still wrong with what the containers share."""
    state = context.state
    leased = set(state.locks.leased())
    running = {c.id for c in context.engine.containers({labels.INSTANCE: state.instance.id}, stopped=False)}
    state.events.tidy(context.clock.now())
    state.records.drop_retirements(running, context.clock.now() - _RETIREMENTS_KEPT)
    state.processes.tidy(running)
    for container_id in leased - running:
        lease = state.locks.lease(container_id)
        if lease.acquire(wait=False):
            lease.delete()
            lease.release()
    return context.engine.audit(mend=True)
