"""Which container, if any, may take a sandbox's new work."""

from sandctl.engine.protocol import Container
from sandctl.planning.actions import Action, Decision, Discard, Prune, Recreate, Serve, SnapshotAction, Update
from sandctl.planning.observed import ObservedSandbox


def fit_to_serve(found: ObservedSandbox, decision: Decision) -> Container | None:
    """A container that is outdated, but not revoked, keeps serving until its successor can."""
    current = found.current
    if current is None or current.container.status != "running" or current.retirement or current.lost:
        return None
    revoked = any(isinstance(action, Recreate) and action.revokes for action in decision.actions)
    return None if revoked or decision.blueprint is None else current.container


def changes_to_come(decision: Decision) -> list[Action]:
    """The planned actions that affect the container that serves."""
    return [action for action in decision.actions if not isinstance(action, Discard | Serve | SnapshotAction)]


def fit_to_give_out(found: ObservedSandbox, decision: Decision) -> Container | None:
    """A spare must be exactly as declared."""
    is_current = decision.status.state == "running" and all(
        isinstance(action, Serve) or (isinstance(action, Update) and action.container is None)
        for action in decision.actions
    )
    return fit_to_serve(found, decision) if is_current else None


def awaits_removal(decision: Decision) -> bool:
    """Whether a container that must go, whatever its work, is still there."""
    return any(
        isinstance(action, Prune) or (isinstance(action, Recreate) and action.revokes)
        for action in decision.actions
    )
