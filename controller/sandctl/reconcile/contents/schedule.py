"""Carries out what a plan has for a sandbox's snapshots."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from sandctl.errors import ContainerGone, EngineUnavailable, SandboxBusy, describe
from sandctl.planning.actions import Expire, SnapshotAction
from sandctl.reconcile.contents.reach import access
from sandctl.reconcile.contents.snapshots import Snapshots
from sandctl.reconcile.context import Abandoned, Context, Postponed
from sandctl.trees.progress import Progress
from sandctl_policy.errors import SandctlError


def keep_snapshots(context: Context, action: SnapshotAction, check: Callable[[], None]) -> bool:
    """Returns False if no file has changed. A failure is recorded, and is not retried until the next snapshot is due."""
    key, state, expires = action.key, context.state, isinstance(action, Expire)
    doing = f"remove old snapshots of {key}" if expires else f"take a snapshot of {key}"
    try:
        with (
            closing(Progress(context.reporter, f"snapshot of {key}", check)) as progress,
            access(context, key, progress, doing, in_sync=True) as opened,
        ):
            if not expires:
                return Snapshots(opened).take_if_changed()
            Snapshots(opened).expire()
            return True
    except (Abandoned, Postponed, SandboxBusy, ContainerGone, EngineUnavailable):
        raise
    except (SandctlError, OSError) as error:
        now, note = context.clock.now(), replace(state.notes.snapshots(key), error=describe(error))
        state.notes.write(key, replace(note, expendable=0) if expires else replace(note, looked_at=now))
        state.events.add(now, "action", key, f"{action.verb} snapshot", "failed", reason=describe(error))
        raise
