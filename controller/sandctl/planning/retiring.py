"""How long a container that takes no new work may stay. Pure, like the rest of the planner."""

from sandctl.planning.actions import NEVER, Decision, Discard
from sandctl.planning.desired import DAY, Blueprint
from sandctl.planning.drift import Drift
from sandctl.planning.observed import ObservedContainer
from sandctl.store.records import Retirement
from sandctl_policy.sections import ControllerSettings
from sandctl_policy.units import format_duration


def max_age_of(blueprint: Blueprint) -> float:
    return float(blueprint.target.settings["prune.maxAgeDays"] * DAY)


def past_max_age(blueprint: Blueprint, seen: ObservedContainer, now: float) -> str | None:
    """The reason to replace the container, if it is older than `prune.maxAgeDays`."""
    max_age = max_age_of(blueprint)
    is_past = max_age and now > seen.container.created_at + max_age
    return f"older than {format_duration(max_age)}" if is_past else None


class Retirer:
    def __init__(self, decision: Decision, controller: ControllerSettings, now: float) -> None:
        self._decision = decision
        self._controller = controller
        self._now = now

    def drain_timeout(self) -> float | None:
        timeout = self._controller["rollout.drainTimeout"]
        return None if timeout == "never" else float(timeout)

    def retire(self, seen: ObservedContainer, difference: Drift, too_old: str | None = None) -> Retirement:
        """The container's retirement. A stored deadline is brought forward if a later change calls for that."""
        stored = seen.retirement
        # The sync that replaced it has not stored why yet, or crashed first. Age alone never ends running work.
        if stored is None and too_old and not difference.fixed:
            self._decision.retire[seen.container.id] = aged = Retirement(None, False, too_old)
            return aged
        patience = self._controller["rollout.revokeTimeout"] if difference.revokes else self.drain_timeout()
        if stored and not difference.fixed:
            return stored
        deadline = None if patience is None else self._now + patience
        if stored and (stored.deadline or NEVER) <= (deadline or NEVER):
            if stored.revoked or not difference.revokes:
                return stored
            deadline = stored.deadline
        wanted = Retirement(deadline, difference.revokes, difference.summary() or "it was replaced")
        self._decision.retire[seen.container.id] = wanted
        return wanted

    def drain(self, seen: ObservedContainer, retirement: Retirement) -> None:
        deadline = retirement.deadline
        overdue = deadline is not None and self._now >= deadline
        if seen.busy and not overdue:
            self._decision.wake_when_idle = True
            self._decision.wake(deadline)
        # A revoked container's removal is planned at once, for its deadline. Any other waits until its work ends.
        if overdue or not seen.busy or retirement.revoked:
            due = deadline or 0 if seen.busy else 0
            reason = f"{'revoked' if retirement.revoked else 'replaced'}: {retirement.reason}"
            discard = Discard(
                key=self._decision.key,
                reason=reason,
                busy=seen.busy,
                due=due,
                containers=(seen.container,),
                deadline=deadline,
                revokes=retirement.revoked,
            )
            self._decision.actions.append(discard)
