"""Moves each rollout on, according to how its sandboxes are doing: picks canaries, opens, completes and halts it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sandctl.planning import labels
from sandctl.planning.course import failure_of
from sandctl.planning.desired import Blueprint, Wants
from sandctl.planning.drift import drift
from sandctl.planning.health import health_of, is_unhealthy
from sandctl.planning.imaging import template_of
from sandctl.planning.observed import ObservedSandbox, ObservedState
from sandctl.store.health import Health
from sandctl.store.records import Failure
from sandctl.store.rollouts import Rollout
from sandctl_policy.identity import SandboxKey
from sandctl_policy.sections import ControllerSettings
from sandctl_policy.targets import Targets


@dataclass(frozen=True)
class Member:
    """A sandbox that should be running. It `has` the change, or is `outdated`, or has no container."""

    key: SandboxKey
    has: bool
    outdated: bool
    busy: bool
    failure: Failure | None
    health: Health | None
    is_checked: bool
    unhealthy: bool

    @property
    def serves(self) -> bool:
        return self.has and (not self.is_checked or bool(self.health and not self.health.failures))


def members(targets: Targets, observed: ObservedState, now: float) -> dict[str, list[Member]]:
    """The sandboxes of each template that the policy wants. A finished rollout's list is left empty."""
    wants, ipc_root = Wants(targets, observed, now), targets.policy.controller["ipcDir"]
    own = [targets.of_agent(agent) for agent in targets.policy.agents.values() if agent.sandboxed]
    found: dict[str, list[Member]] = defaultdict(list)
    for target in (*own, *filter(None, (target.browser for target in own))):
        found.setdefault(template_of(target, observed.images, observed.salt), [])
    for sandbox in observed.sandboxes.values():
        if (want := wants.of(sandbox)).blueprint and want.goal == "running":
            listed, rollout = (
                found[want.blueprint.template],
                observed.book.rollouts.get(want.blueprint.template),
            )
            if not (rollout and rollout.wanted and rollout.stage == "complete"):
                listed.append(_member(sandbox, want.blueprint, observed, ipc_root))
    return found


def _member(found: ObservedSandbox, blueprint: Blueprint, observed: ObservedState, ipc_root: str) -> Member:
    difference = found.current and drift(found.current, blueprint, observed, ipc_root)
    outdated = bool(difference and (difference.fixed or difference.limits))
    lacks_init = bool(found.current and blueprint.spec.init and found.initialised is None)
    health = health_of(found, blueprint, observed.salt)
    return Member(
        key=found.key,
        has=found.is_running and not (outdated or lacks_init),
        outdated=outdated or lacks_init,
        busy=found.busy,
        failure=failure_of(found.record, blueprint),
        health=health,
        is_checked=blueprint.spec.check is not None,
        unhealthy=is_unhealthy(health, blueprint),
    )


def steer(
    targets: Targets, observed: ObservedState, now: float, revision: int, asking: SandboxKey | None = None
) -> dict[str, Rollout]:
    """The next state of every rollout.

    The sandbox that a caller is `asking` for is preferred as a canary, since with no watcher no other would be
    changed.
    """
    book, controller = observed.book, targets.policy.controller
    # The next edit may come before anyone has noted that the last one serves.
    currents = (found.current.container for found in observed.sandboxes.values() if found.current)
    served = {container.labels.get(labels.TEMPLATE) for container in currents}
    known = {
        template: replace(one, proven=True) if one.stage == "open" and template in served else one
        for template, one in book.rollouts.items()
    }
    rollouts = {template: replace(one, wanted=False) for template, one in known.items()}
    for template, group in members(targets, observed, now).items():
        has_good = any(one.proven for other, one in known.items() if other != template)
        is_guarded = has_good or any(member.outdated for member in group)
        if (rollout := known.get(template)) is None:
            rollout = Rollout(revision, "canary" if controller["rollout.canary"] and is_guarded else "open")
        elif not rollout.wanted:
            # The policy has gone back to this template. If it served, it needs no canary; if it halted, it stays so.
            stage = "open" if rollout.stage == "complete" else rollout.stage
            rollout = replace(rollout, revision=revision, stage=stage, wanted=True)
        rollouts[template] = _Step(rollout, group, controller, now, asking).next(is_guarded, book.paused)
    return rollouts


class _Step:
    def __init__(
        self,
        rollout: Rollout,
        group: list[Member],
        controller: ControllerSettings,
        now: float,
        asking: SandboxKey | None,
    ) -> None:
        self._rollout = rollout
        self._group = group
        self._controller = controller
        self._now = now
        self._asking = asking

    def next(self, is_guarded: bool, paused: bool) -> Rollout:
        """`is_guarded` is False if nothing has served yet. A halt would then protect nothing."""
        if self._rollout.stage == "halted" and not self._rollout.went_bad:
            self._try_again()
        if self._rollout.stage == "canary":
            self._try_out(paused)
        if self._rollout.stage == "open":
            self._go_on(is_guarded)
        return self._rollout

    def _change(self, **values: object) -> None:
        self._rollout = replace(self._rollout, **values)  # type: ignore[arg-type]

    def _failed(self) -> Iterator[Member]:
        forgiven = self._rollout.forgiven
        return (
            m for m in self._group if m.failure and m.failure.count > forgiven.get(m.key, 0) and not m.serves
        )

    def _candidates(self) -> list[Member]:
        """Possible canaries, best first: the present ones, then those that have the change, then the idle."""
        chosen = self._rollout.canaries
        return sorted(
            (member for member in self._group if not member.key.is_spare),
            key=lambda m: (m.key not in chosen, not m.has, m.key != self._asking, not m.outdated, m.busy),
        )

    def _halt(self, member: Member, reason: str, *, went_bad: bool = False) -> None:
        scouts = {} if went_bad or member.key.is_spare else {member.key: None}
        self._change(stage="halted", canaries=scouts, reason=f"{member.key}: {reason}", went_bad=went_bad)

    def _try_again(self) -> None:
        """One sandbox keeps trying during a halt, since a failed successor harms nobody and the cause may pass."""
        if any(member.serves and member.key in self._rollout.canaries for member in self._group):
            self._rollout = resumed(self._rollout, self._group, self._controller)
        else:
            scouts = [m for m in self._candidates() if m.key in self._rollout.canaries or not m.serves]
            self._change(canaries={member.key: None for member in scouts[:1]})

    def _try_out(self, paused: bool) -> None:
        canaries, known = self._candidates()[: self._controller["rollout.canary"]], self._rollout.canaries
        since = {m.key: min(known.get(m.key) or self._now, self._now) if m.has else None for m in canaries}
        self._change(canaries=since)
        failed = [member for member in self._failed() if member.key in since or member.key.is_spare]
        if bad := next((member for member in canaries if member.unhealthy), None):
            self._halt(bad, bad.health.output if bad.health else "", went_bad=True)
        elif failed and failed[0].failure:
            self._halt(failed[0], failed[0].failure.message)
        elif not self._controller["rollout.canary"] or (
            canaries and not paused and all(self._has_passed(member) for member in canaries)
        ):
            self._change(stage="open", canaries={})

    def _has_passed(self, member: Member) -> bool:
        if not member.serves or (since := self._rollout.canaries[member.key]) is None:
            return False
        seen_healthy_at = member.health.at if member.health else self._now
        return seen_healthy_at >= since + self._controller["rollout.canaryTime"]

    def _go_on(self, is_guarded: bool) -> None:
        failed, serving = list(self._failed()), [member for member in self._group if member.serves]
        sandboxes = [member for member in self._group if not member.key.is_spare]
        all_failed = bool(sandboxes) and not serving and all(member in failed for member in sandboxes)
        if is_guarded and (len(failed) >= self._controller["rollout.maxFailures"] or all_failed):
            first = min(failed, key=lambda member: member.key.is_spare)
            self._halt(first, first.failure.message if first.failure else "")
        elif serving:
            is_over = not any(m.outdated or m.failure or (m.has and not m.serves) for m in self._group)
            self._change(proven=True, stage="complete" if is_over else "open")


def resumed(rollout: Rollout, group: list[Member], controller: ControllerSettings) -> Rollout:
    """The rollout, started again. The failures so far no longer count against it."""
    forgiven = {str(member.key): member.failure.count for member in group if member.failure}
    stage = "canary" if controller["rollout.canary"] and not rollout.proven else "open"
    return Rollout(rollout.revision, stage, rollout.proven, forgiven=forgiven)  # type: ignore[arg-type]
