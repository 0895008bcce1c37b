"""What to do about a sandbox's current container: create, start, update, replace, stop or remove it."""

from dataclasses import replace
from typing import TypeVar

from sandctl.planning.actions import (
    NEVER,
    Action,
    Create,
    Decision,
    Prune,
    Recreate,
    SandboxState,
    Start,
    Status,
    Stop,
    Update,
)
from sandctl.planning.course import Course, failure_of
from sandctl.planning.desired import Blueprint, Want
from sandctl.planning.drift import Drift, drift
from sandctl.planning.health import health_of, is_unhealthy, next_check, replace_at
from sandctl.planning.observed import ObservedContainer, ObservedSandbox, ObservedState
from sandctl.planning.retention import KEPT
from sandctl.planning.retiring import Retirer, max_age_of, past_max_age
from sandctl.store.health import Health
from sandctl.store.records import Record
from sandctl_policy.changes import Change, compare
from sandctl_policy.diff import grants
from sandctl_policy.sections import ControllerSettings

A = TypeVar("A", bound=Action)
_SHORT_RUN = 10.0
_ENDED_BY_SIGNAL = (137, 143)


class CurrentDecider:
    """Adds its actions to `decision`, and sets the status there."""

    def __init__(
        self,
        decision: Decision,
        blueprint: Blueprint,
        controller: ControllerSettings,
        observed: ObservedState,
        now: float,
        found: ObservedSandbox,
        want: Want,
        course: Course,
    ) -> None:
        self._decision = decision
        self._blueprint = blueprint
        self._controller = controller
        self._observed = observed
        self._now = now
        self._found = found
        self._want = want
        self._course = course
        self._key, self._intent = found.key, decision.intent
        self._record = found.record or Record(found.key)
        self._failure = failure_of(self._record, blueprint)
        self._retirer = Retirer(decision, controller, now)

    def decide(self) -> None:
        current, goal, reason = self._found.current, self._want.goal, self._want.reason
        settings = self._record.settings
        live = (
            tuple(compare(settings, self._blueprint.live))
            if settings is not None and settings != self._blueprint.live
            else ()
        )
        waiting = goal == "running" and not self._intent.admitted
        if waiting:
            goal, reason = "held", f"maxContainers ({self._controller['maxContainers']}) is reached"
        state: SandboxState = "waiting" if waiting else "dormant" if goal == "absent" else "stopped"
        self._decision.status = Status(state, reason)
        if current is None and goal == "running":
            self._create()
        elif current is None:
            self._decision.forget = (
                goal == "absent"
                and not self._want.declared
                and bool(self._found.record)
                and not self._found.containers
            )
        else:
            difference = drift(current, self._blueprint, self._observed, self._controller["ipcDir"])
            if goal == "running":
                self._keep_running(current, difference, live)
            else:
                self._put_away(current, difference, goal, reason, live)
            self._decision.status = replace(
                self._decision.status,
                image_matches=difference.image_matches,
                config_matches=difference.config_matches,
            )
        if live and current is None and self._found.record:
            self._decision.notes["settings"] = self._blueprint.live

    def _create(self) -> None:
        reason = (
            self._want.reason
            if self._record.first_served is None
            else f"has no container; {self._want.reason}"
        )
        changes = tuple(grants(self._blueprint.target))
        self._decision.needs_container = True
        self._decision.actions.append(
            Create(
                key=self._key,
                reason=reason,
                changes=changes,
                blueprint=self._blueprint,
                beside=self._found.at_work,
            )
        )
        self._decision.status = self._not_up(self._found.hindrance or "has no container yet")

    def _not_up(self, reason: str) -> Status:
        return (
            Status("failed", self._failure.message)
            if self._failure and not self._found.changing
            else Status("starting", reason)
        )

    def _update(self, current: ObservedContainer, difference: Drift, live: tuple[Change, ...]) -> None:
        if changes := (*difference.limits, *live):
            container = current.container if difference.limits else None
            reason = "limits differ" if difference.limits else "settings changed; container untouched"
            update = Update(
                key=self._key,
                reason=reason,
                busy=current.busy,
                changes=changes,
                blueprint=self._blueprint,
                container=container,
                lowers_limits=difference.lowers_limits,
            )
            self._decision.actions.append(self._held(update) if container else update)

    def _why_replace(self, current: ObservedContainer, difference: Drift) -> str | None:
        if difference.fixed or difference.damage:
            return difference.summary()
        if current.retirement:
            return current.retirement.reason
        if current.container.status == "stopped" and not self._observed.capabilities.restarts:
            return current.container.reason or "it has ended"
        if difference.limits and not self._observed.capabilities.updates_limits:
            return "this engine can't change limits in place"
        if difference.lifts_limits:
            return f"{difference.summary()}, and a limit can't be lifted in place"
        if difference.limits and difference.lowers_limits and current.busy:
            return f"{difference.summary()}, and doing that in place could end running work"
        if self._blueprint.spec.init and self._found.initialised is None:
            return "initCommand has not run yet"
        return self._intent.renew

    def _keep_running(self, current: ObservedContainer, difference: Drift, live: tuple[Change, ...]) -> None:
        decision, container = self._decision, current.container
        if current.retirement and self._record.hold in ("stopped", "removed"):
            self._retirer.drain(current, current.retirement)
            decision.status = Status("draining", current.retirement.reason)
            return
        if self._replace(current, difference, live):
            return
        decision.wake(container.created_at + max_age if (max_age := max_age_of(self._blueprint)) else None)
        self._update(current, difference, live)
        if container.status != "running":
            decision.actions.append(start := self._starting(current))
            decision.status = self._not_up(start.reason)
        elif difference.limits:
            decision.status = Status(
                "stale", self._failure.message if self._failure else difference.summary()
            )
        else:
            self._serving()

    def _replace(self, current: ObservedContainer, difference: Drift, live: tuple[Change, ...]) -> bool:
        """Plans a new container if this one is outdated, too old or unhealthy. Returns whether it did."""
        decision, container = self._decision, current.container
        cause = self._why_replace(current, difference)
        too_old = past_max_age(self._blueprint, current, self._now)
        sick = self._watch_health(current, difference)
        reason = cause or too_old or (sick and f"it is unhealthy: {sick.output.partition(chr(10))[0]}")
        if not reason:
            return False
        revoked = difference.revokes or current.retirement is not None
        has_ended = container.status == "stopped" and not self._observed.capabilities.restarts
        must = bool(revoked or difference.damage or self._intent.renew or too_old or has_ended)
        decision.needs_container = must
        if revoked:
            retirement = self._retirer.retire(current, difference)
            # A revoked container is removed at its deadline, even if its successor is slow or still queued.
            if self._now >= (retirement.deadline or NEVER):
                self._retirer.drain(current, retirement)
            decision.wake(retirement.deadline if self._now < (retirement.deadline or 0) else None)
        limits = tuple(replace(change, forces_recreate=not difference.fixed) for change in difference.limits)
        recreate = Recreate(
            key=self._key,
            reason=reason,
            busy=current.busy,
            changes=(*difference.fixed, *limits, *live),
            blueprint=self._blueprint,
            predecessor=container,
            revokes=revoked,
            patience=self._retirer.drain_timeout() if cause or sick else None,
            beside=(container, *self._found.at_work),
        )
        if sick and not (cause or too_old):
            recreate = replace(recreate, due=replace_at(sick, container.created_at))
        elif not must:
            recreate = self._held(recreate)
        can_stand_in = self._observed.capabilities.restarts and not (
            revoked or difference.damage or self._intent.renew
        )
        if (self._failure or recreate.due == NEVER) and container.status != "running" and can_stand_in:
            start = self._starting(current)
            decision.actions += [replace(start, stand_in=True)] if start.crashed_after is None else []
        decision.actions.append(recreate)
        why = "; ".join(dict.fromkeys(filter(None, (recreate.reason, self._found.hindrance))))
        stale = Status("stale", self._failure.message if self._failure else why)
        decision.status = stale if container.status == "running" and not revoked else self._not_up(why)
        return True

    def _watch_health(self, current: ObservedContainer, difference: Drift) -> Health | None:
        """Schedules the health check, and returns its last result if the container must be replaced for it.

        A container that still has older settings is not checked, since the check belongs to the new ones.
        """
        course, decision = self._course, self._decision
        decision.wake(course.trial_ends if self._now < (course.trial_ends or 0) else None)
        is_waiting = course.held and not (course.settled or course.on_trial)
        if (
            not self._blueprint.spec.check
            or difference.fixed
            or is_waiting
            or current.container.status != "running"
        ):
            return None
        health = health_of(self._found, self._blueprint, self._observed.salt)
        due = next_check(health, self._blueprint, course, self._controller["rollout.canaryTime"], self._now)
        decision.check = due is not None and due <= self._now
        decision.wake(None if decision.check else due)
        # An unhealthy canary is not replaced here. It halts its rollout, and goes back to the last good settings.
        return health if is_unhealthy(health, self._blueprint) and course.trial_ends is None else None

    def _starting(self, current: ObservedContainer) -> Start:
        code, ran_for = (
            (current.details.exit_code, current.details.ran_for) if current.details else (None, None)
        )
        reason = "paused" if current.container.status == "paused" else f"not running (exit code {code})"
        crashed_after = (
            ran_for if ran_for is not None and ran_for < _SHORT_RUN and code not in _ENDED_BY_SIGNAL else None
        )
        return Start(
            key=self._key,
            reason=reason,
            blueprint=self._blueprint,
            container=current.container,
            crashed_after=crashed_after,
        )

    def _serving(self) -> None:
        decision = self._decision
        is_fallback = self._blueprint.stands_in_for
        if self._record.failure and not (decision.actions or is_fallback or self._course.held):
            decision.notes["failure"] = None
        if any(seen.busy for seen in self._found.old):
            decision.status = Status("draining", "running work is finishing on the old container")
        elif self._record.hold in ("stopped", "removed"):
            decision.status = Status("draining", f"to be {self._record.hold} when its running work ends")
        else:
            decision.status = Status("running", "")

    def _put_away(
        self,
        current: ObservedContainer,
        difference: Drift,
        goal: str,
        reason: str,
        live: tuple[Change, ...],
    ) -> None:
        actions, container = self._decision.actions, current.container
        cause = self._why_replace(current, difference)
        # While a change is held back, an outdated container is kept, since the next use would get the same again.
        must_go = (
            (goal == "stopped" and not self._course.held)
            or self._intent.renew
            or current.retirement
            or difference.revokes
        )
        if goal == "absent" or (cause and must_go):
            reason = f"{reason}; {KEPT}" if goal == "absent" else f"{reason}, and {cause}; {KEPT}"
            changes = () if goal == "absent" else difference.fixed
            actions.append(Prune(key=self._key, reason=reason, changes=changes, containers=(container,)))
            return
        if container.status != "stopped":
            actions.append(Stop(key=self._key, reason=reason, container=container))
        self._update(current, replace(difference, limits=()) if cause else difference, live)

    def _held(self, action: A) -> A:
        """Postpones an action that the rollout holds back. It stays in the plan, which shows all that is to come."""
        held = self._course.held
        return replace(action, due=NEVER, reason=f"{action.reason} ({held})") if held else action
