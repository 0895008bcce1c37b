"""What the watcher last saw of each sandbox: for its log, its metrics, and what it keeps ready."""

from collections.abc import Iterable
from functools import partial

from sandctl.ids import ContainerId
from sandctl.planning.actions import Decision, SandboxState
from sandctl.planning.observed import ObservedSandbox
from sandctl.reconcile.bookkeeper import log_fields
from sandctl.reconcile.context import Context
from sandctl.reconcile.meter import Meter
from sandctl.reconcile.survey import Survey
from sandctl.reconcile.wishes import Outcome
from sandctl_policy.identity import SandboxKey
from sandctl_policy.units import format_duration

_AT_REST = ("stopped", "dormant")


class Fleet:
    def __init__(self, context: Context, meter: Meter) -> None:
        self._context = context
        self._meter = meter
        self._metered: dict[SandboxKey, set[ContainerId]] = {}
        self._states: dict[SandboxKey, SandboxState] = {}
        self._live: set[SandboxKey] = set()
        self._actions: dict[SandboxKey, int] = {}
        self._warnings: tuple[str, ...] = ()
        self._has_said_converged = False

    @property
    def live(self) -> list[SandboxKey]:
        """The sandboxes that were neither stopped nor pruned, or had something left to do."""
        return [*self._live, *self._actions]

    @property
    def pending(self) -> int:
        return sum(self._actions.copy().values())

    def states(self) -> dict[SandboxKey, SandboxState]:
        return self._states.copy()

    def missing(self, keys: Iterable[SandboxKey]) -> list[SandboxKey]:
        return [key for key in keys if self._states.get(key) != "running"]

    def note_survey(self, survey: Survey) -> None:
        for key in set(self.live) - set(survey.plan.decisions):
            self._forget(key)
        for key, decision in survey.plan.decisions.items():
            self._note(survey.observed.sandboxes.get(key) or ObservedSandbox(key), decision)
        for warning in set(survey.plan.warnings) - set(self._warnings):
            self._context.reporter.warning("sandboxes are not confined as declared", error=warning)
        self._warnings = survey.plan.warnings

    def note_sync(self, outcome: Outcome) -> None:
        if outcome.done:
            self.expect_change()
        if (last := outcome.last) is None:
            return
        self._note(last.found, last.decision)
        now = self._context.clock.now()
        for action in last.decision.actions if last.decision.notes.get("orphaned_at") else ():
            self._context.reporter.warning(
                "to be pruned", **log_fields(action), within=format_duration(max(round(action.due - now), 0))
            )

    def _forget(self, key: SandboxKey) -> None:
        self._states.pop(key, None)
        self._actions.pop(key, None)
        self._live.discard(key)
        self._metered.pop(key, None)

    def _note(self, found: ObservedSandbox, decision: Decision) -> None:
        self._forget(key := found.key)
        if found.containers or (found.record and not decision.forget):
            self._states[key] = decision.status.state
            self._live |= set() if decision.status.state in _AT_REST else {key}
        if decision.actions:
            self._actions[key] = len(decision.actions)
            self.expect_change()
        for seen in (found.current, *found.old):
            if seen and seen.container.status == "running":
                self._context.tunnels.open_ahead(seen.container)
                if decision.blueprint and decision.blueprint.spec.disk:
                    self._metered.setdefault(key, set()).add(seen.container.id)
                    self._meter.watch(key, seen.container.id, partial(self._is_up, key, seen.container.id))
                if key.is_spare:
                    self._context.connections.open_ahead(seen.container.id)

    def _is_up(self, key: SandboxKey, container_id: ContainerId) -> bool:
        return container_id in self._metered.get(key, ())

    def expect_change(self) -> None:
        self._has_said_converged = False

    def note_rest(self) -> None:
        """Logs "converged" once, if nothing is left to do. Call it when the queue is empty."""
        if not (self._actions or self._has_said_converged):
            self._has_said_converged = True
            self._context.reporter.info("converged", sandboxes=len(self._states))
