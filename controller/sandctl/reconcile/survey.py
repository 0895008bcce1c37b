"""Observing and planning, put together. None of it writes, so any process may do it."""

from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass, replace

from sandctl.planning.actions import Intent, Plan
from sandctl.planning.drift import is_revoked
from sandctl.planning.listing import SandboxInfo, sandboxes
from sandctl.planning.observed import ObservedState
from sandctl.planning.planner import plan, plan_one
from sandctl.reconcile.context import Context
from sandctl.reconcile.observe import Observer
from sandctl.reconcile.wishes import Look, Renewal
from sandctl_policy.identity import SandboxKey
from sandctl_policy.targets import Targets


def look_at(
    context: Context,
    key: SandboxKey,
    intent: Intent,
    renewal: Renewal | None = None,
    *,
    in_sync: bool = False,
    probe: bool = True,
    before_probe: Callable[[], None] = lambda: None,
) -> Look:
    """Observes and plans one sandbox.

    With `in_sync`, the caller is the sandbox's own sync, so nobody else is changing it and any pending container is an
    abandoned one.
    """
    applied = context.state.applied.current()
    observer = Observer(context, probe=probe, briefly=not in_sync, before_probe=before_probe)
    observed = observer.some(applied.targets, [key])
    found = replace(observed.sandboxes[key], changing=False) if in_sync else observed.sandboxes[key]
    observed = replace(observed, sandboxes={**observed.sandboxes, key: found})
    if renewal and found.current and found.current.container.id == renewal.container_id:
        intent = replace(intent, renew=renewal.reason)
    decision = plan_one(applied.targets, observed, context.clock.now(), key, intent)
    blueprint, ipc_root = decision.blueprint, applied.policy.controller["ipcDir"]
    revoked = (
        seen for seen in found.containers if blueprint and is_revoked(seen, blueprint, observed, ipc_root)
    )
    return Look(applied, found, decision, frozenset(seen.container.id for seen in revoked))


@dataclass(frozen=True)
class Survey:
    """Many sandboxes at one moment. To the queue its plan is only a hint, since each sync looks afresh."""

    observed: ObservedState
    plan: Plan

    @property
    def sandboxes(self) -> list[SandboxInfo]:
        return sandboxes(self.observed, self.plan)


def survey_all(context: Context, targets: Targets, *, watching: bool = False) -> Survey:
    """With `watching`, the plan honours backoff and grace, and slow probes are left to each sandbox's own sync."""
    observed = Observer(context, probe=not watching).everything(targets)
    return Survey(observed, plan(targets, observed, context.clock.now(), patient=watching))


def survey_active(
    context: Context,
    targets: Targets,
    also: Iterable[SandboxKey],
    *,
    watching: bool = False,
    renew: Set[SandboxKey] = frozenset(),
) -> Survey:
    observed = Observer(context, probe=not watching).active(targets, also)
    return Survey(observed, plan(targets, observed, context.clock.now(), patient=watching, renew=renew))


def survey_some(context: Context, targets: Targets, keys: Collection[SandboxKey]) -> Survey:
    observed = Observer(context).some(targets, keys)
    found = Survey(observed, plan(targets, observed, context.clock.now()))
    # Whether it is starting or waiting depends on who else has a place.
    if any(decision.status.state == "starting" for decision in found.plan.decisions.values()):
        return survey_active(context, targets, keys)
    return found
