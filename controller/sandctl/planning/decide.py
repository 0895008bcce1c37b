"""What to do about one sandbox. Pure: it reads its arguments and returns a Decision.

This file deals with leftover containers, sockets, storage and backoff. `current.py` deals with the container that serves.
"""

from dataclasses import replace

from sandctl.planning.actions import (
    NEVER,
    Action,
    Decision,
    Discard,
    Intent,
    Prune,
    Reinstate,
    Serve,
    Status,
)
from sandctl.planning.bookkeeping import keep_books
from sandctl.planning.course import Course, failure_of
from sandctl.planning.current import CurrentDecider
from sandctl.planning.desired import Blueprint, Want
from sandctl.planning.drift import drift
from sandctl.planning.ending import end_containers, end_storage
from sandctl.planning.observed import ObservedSandbox, ObservedState
from sandctl.planning.retention import KEPT, expire_storage
from sandctl.planning.retiring import Retirer, past_max_age
from sandctl.store.records import Record
from sandctl_policy.targets import Targets

LONGEST_BACKOFF = 300.0


class Decider:
    def __init__(
        self,
        targets: Targets,
        observed: ObservedState,
        now: float,
        found: ObservedSandbox,
        want: Want,
        intent: Intent,
        course: Course,
    ) -> None:
        self._course = course
        self._targets = targets
        self._controller = targets.policy.controller
        self._observed = observed
        self._now = now
        self._found = found
        self._key = found.key
        self._record = found.record or Record(found.key)
        self._want = want
        self._intent = intent
        self._decision = Decision(found.key, Status("dormant", want.reason), want.blueprint, intent)
        self._decision.on_trial = course.on_trial
        self._retirer = Retirer(self._decision, self._controller, now)

    def decide(self) -> Decision:
        decision, blueprint, ending = self._decision, self._want.blueprint, self._intent.ending
        if ending and end_containers(decision, self._found, ending):
            decision.wake(ending.deadline if self._now < (ending.deadline or 0) else None)
            return decision
        if blueprint is None:
            self._orphan()
        else:
            if (
                self._found.record
                or self._found.containers
                or self._want.goal == "running"
                or self._want.declared
            ):
                keep_books(
                    decision, blueprint, self._observed, self._found, self._now, declared=self._want.declared
                )
            self._reinstate(blueprint)
            self._leftovers(blueprint)
            CurrentDecider(
                decision,
                blueprint,
                self._controller,
                self._observed,
                self._now,
                self._found,
                self._want,
                self._course,
            ).decide()
            self._sockets()
            decision.wake(self._want.until)
        if self._want.goal != "running":
            expire_storage(decision, self._targets.policy, self._observed, self._found, self._now)
        if ending:
            end_storage(decision, self._found, ending)
        # A fallback backs off after its own failures, not after those of the blueprint that it stands in for.
        if (failure := failure_of(self._record, blueprint)) and not (
            blueprint and blueprint.stands_in_for == failure.subject
        ):
            retry_at = NEVER if failure.retry_at is None else failure.retry_at
            retry_at = 0 if self._now + LONGEST_BACKOFF < retry_at < NEVER else retry_at
            decision.actions = [self._backed_off(action, retry_at) for action in decision.actions]
        for action in decision.actions:
            decision.wake(action.due if self._now < action.due < NEVER else None)
        return decision

    def _backed_off(self, action: Action, retry_at: float) -> Action:
        if (
            not self._intent.patient
            or isinstance(action, Discard | Serve | Reinstate)
            or getattr(action, "stand_in", False)
        ):
            return action
        # Even after sandctl has given up on starting a sandbox, it must still stop or remove it.
        return (
            replace(action, due=max(action.due, retry_at)) if action.brings_up or retry_at < NEVER else action
        )

    def _orphan(self) -> None:
        decision, found = self._decision, self._found
        if not found.containers:
            decision.forget = found.record is not None
            return
        since = self._record.orphaned_at
        if since is None or since > self._now:  # the clock may have been set back
            since = decision.notes["orphaned_at"] = self._now
        deadline = since + self._controller["rollout.revokeTimeout"]
        grace = since + self._controller["rollout.removalGrace"] if self._intent.patient else 0
        for seen in found.containers:  # a deadline only ever moves closer
            if seen.busy and seen.retirement and (seen.retirement.deadline or NEVER) < deadline:
                self._retirer.drain(seen, seen.retirement)
        containers = tuple(seen.container for seen in found.containers)
        reason = f"{self._want.reason}; {KEPT}"
        due = deadline if found.busy else grace
        decision.actions.append(
            Prune(
                key=self._key,
                reason=reason,
                busy=found.busy,
                due=due,
                containers=containers,
                deadline=deadline,
            )
        )
        decision.status = Status("draining", self._want.reason, config_matches=False)
        decision.wake_when_idle = found.busy

    def _sockets(self) -> None:
        for folder, state in self._found.sockets.items() if self._want.goal == "running" else ():
            if state == "missing":
                self._decision.actions.append(
                    Serve(key=self._key, reason="it is not there, or not served", folder=folder)
                )

    def _reinstate(self, blueprint: Blueprint) -> None:
        """A switch that failed halfway leaves no current container, and a predecessor that nobody has retired."""
        found = self._found
        if found.current or found.changing or self._want.goal != "running" or not found.old:
            return
        latest, *earlier = found.old
        revoked = drift(latest, blueprint, self._observed, self._controller["ipcDir"]).revokes
        if latest.container.status == "running" and not (latest.retirement or revoked):
            reason = "its replacement was interrupted"
            self._decision.actions.append(Reinstate(key=self._key, reason=reason, container=latest.container))
            self._found = replace(found, current=latest, old=tuple(earlier))

    def _leftovers(self, blueprint: Blueprint) -> None:
        if not self._found.changing:
            for seen in self._found.pending:
                reason = "its set-up was interrupted"
                self._decision.actions.append(
                    Discard(key=self._key, reason=reason, containers=(seen.container,))
                )
        for seen in self._found.old:
            difference = drift(seen, blueprint, self._observed, self._controller["ipcDir"])
            self._retirer.drain(
                seen, self._retirer.retire(seen, difference, past_max_age(blueprint, seen, self._now))
            )
