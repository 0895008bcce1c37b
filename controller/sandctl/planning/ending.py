"""Stopping or removing a sandbox by hand, where that may end its work or delete its files."""

from sandctl.planning.actions import Decision, Discard, Ending, Prune, Purge, Status
from sandctl.planning.observed import ObservedSandbox
from sandctl.store.records import Retirement


def end_containers(decision: Decision, found: ObservedSandbox, ending: Ending) -> bool:
    """Returns False if nothing needs forcing. The hold on the sandbox then stops or removes it in the usual way."""
    doomed = [seen for seen in found.containers if ending.removes or seen.busy]
    if not doomed or (found.busy and ending.deadline is None):
        return False
    deadline = ending.deadline or 0
    decision.retire = {
        seen.container.id: Retirement(deadline, True, ending.reason) for seen in doomed if seen.busy
    }
    decision.actions.append(
        (Prune if ending.removes else Discard)(
            key=found.key,
            reason=ending.reason,
            busy=found.busy,
            due=deadline if found.busy else 0,
            containers=tuple(seen.container for seen in doomed),
            deadline=ending.deadline,
        )
    )
    decision.status, decision.wake_when_idle = Status("draining", ending.reason), found.busy
    return True


def end_storage(decision: Decision, found: ObservedSandbox, ending: Ending) -> None:
    if not found.containers:
        decision.actions = [Purge(key=found.key, reason=ending.reason)] if ending.purges else []
        decision.forget = decision.forget or ending.forgets
