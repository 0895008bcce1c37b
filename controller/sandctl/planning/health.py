"""When a running container is checked, and when it has failed too often."""

from sandctl.planning.course import Course
from sandctl.planning.desired import Blueprint
from sandctl.planning.observed import ObservedSandbox
from sandctl.store.health import Health

_CHECKS_IN_A_TRIAL, _SOONEST, _AFTER_A_FAILURE = 5, 0.5, 5.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 5.0, 300.0


def health_of(found: ObservedSandbox, blueprint: Blueprint, salt: str) -> Health | None:
    """The last result, if it came from the current container and the current check."""
    health, check = found.health, blueprint.spec.check
    is_fresh = health and check and found.current and health.container == found.current.container.id
    return health if health and check and is_fresh and health.check == check.identity(salt) else None


def is_unhealthy(health: Health | None, blueprint: Blueprint) -> bool:
    return bool(health and blueprint.spec.check and health.failures >= blueprint.spec.check.failures)


def replace_at(health: Health, created_at: float) -> float:
    """A sandbox that goes bad again and again is replaced less and less often."""
    return health.replaced and created_at + min(
        _FIRST_BACKOFF * 2 ** min(health.replaced - 1, 20), _LONGEST_BACKOFF
    )


def next_check(
    health: Health | None, blueprint: Blueprint, course: Course, canary_time: float, now: float
) -> float | None:
    if (check := blueprint.spec.check) is None:
        return None
    if health is None or health.at > now:  # the clock may have been set back
        return now
    due = [health.at + check.interval] if check.interval else []
    is_in_doubt = 0 < health.failures < check.failures
    if course.trial_ends is not None and is_in_doubt:
        due.append(health.at + _SOONEST)
    elif course.trial_ends is not None and health.at < course.trial_ends:
        due += [health.at + max(canary_time / _CHECKS_IN_A_TRIAL, _SOONEST), course.trial_ends]
    elif is_in_doubt and not check.interval:
        due.append(health.at + _AFTER_A_FAILURE)
    return min(due, default=None)
