"""Whether one sandbox may have a change yet, and what it gets meanwhile."""

from dataclasses import dataclass, replace
from functools import cache

from sandctl.planning.desired import Blueprint
from sandctl.planning.imaging import template_of
from sandctl.planning.observed import ObservedState
from sandctl.store.records import Failure, Record
from sandctl_policy.fallback import narrowed
from sandctl_policy.identity import SandboxKey
from sandctl_policy.targets import Target, Targets

OF_FALLBACK = "+fallback"
"""Appended to a failure's subject when it was the fallback that failed."""


@dataclass(frozen=True)
class Course:
    """What the rollout's stage means for one sandbox.

    `held` is why the change must wait. A `settled` template has been rolled out, and has no fallback.
    """

    held: str | None = None
    settled: bool = False
    goes_back: bool = False
    on_trial: bool = False
    trial_ends: float | None = None


FREE = Course(settled=True)
_OPEN, _AFTER_CANARIES = Course(), Course("canaries go first")
_PAUSED = "rollouts are paused"


def failure_of(record: Record | None, blueprint: Blueprint | None) -> Failure | None:
    """The recorded failure, if it came from trying this blueprint or its fallback."""
    failure, aim = record and record.failure, blueprint.aim if blueprint else ""
    return failure if failure and failure.subject.removesuffix(OF_FALLBACK) == aim else None


class Courses:
    def __init__(self, targets: Targets, observed: ObservedState) -> None:
        self._observed = observed
        self._book = observed.book
        self._controller = controller = targets.policy.controller
        self._canaries = controller["rollout.canary"]
        self._narrowed = cache(self._narrow)

    def of(self, key: SandboxKey, blueprint: Blueprint) -> Course:
        rollout, paused = self._book.rollouts.get(blueprint.template), self._book.paused
        if rollout is None:
            return Course(_PAUSED) if paused else _AFTER_CANARIES if self._canaries else _OPEN
        if rollout.stage == "halted":
            if key in rollout.canaries and not (rollout.went_bad or paused):
                return Course(on_trial=True)
            return Course("the rollout is halted", goes_back=rollout.went_bad)
        if rollout.stage == "complete" and rollout.wanted:
            return Course(_PAUSED, settled=True) if paused else FREE
        if rollout.stage != "canary":
            return Course(_PAUSED) if paused else _OPEN
        if key in rollout.canaries:
            since = rollout.canaries[key]
            ends = None if since is None else since + self._controller["rollout.canaryTime"]
            return Course(_PAUSED if paused else None, on_trial=True, trial_ends=ends)
        # A place among the canaries is free only where too few sandboxes are running.
        return (
            Course(_PAUSED)
            if paused
            else _OPEN
            if len(rollout.canaries) < self._canaries
            else _AFTER_CANARIES
        )

    def fallback(self, key: SandboxKey, wanted: Blueprint) -> Blueprint | None:
        """The blueprint to use meanwhile.

        It comes from the latest revision whose template for this sandbox has served.
        """
        for revision in reversed(self._book.revisions):
            targets = self._observed.earlier(revision.policy)
            # A pool may be newer than the settings of its agent.
            known = (
                SandboxKey(f"chat:{key.pool}:any:any")
                if key.is_spare and targets and targets.refusal(key)
                else key
            )
            if targets is None or targets.refusal(known):
                continue
            template = template_of(good := targets.get(known), revision.images, self._observed.salt)
            rollout = self._book.rollouts.get(template)
            if template != wanted.template and rollout and rollout.proven and rollout.stage != "halted":
                return self._narrowed(good, revision.number, wanted)
        return None

    def _narrow(self, good: Target, number: int, wanted: Blueprint) -> Blueprint | None:
        revision = self._book.revision(number)
        assert revision is not None
        moved = [name for name, known in revision.images.items() if known != self._observed.images.get(name)]
        then = replace(self._observed, images=revision.images, pinned=moved)
        blueprint = Blueprint.of(narrowed(good, wanted.target), then, self._controller["sockets"])
        is_usable = blueprint.image_id and blueprint.subject != wanted.subject
        return replace(blueprint, stands_in_for=wanted.subject) if is_usable else None
