"""The plan for a whole instance: a pure function of the policy, a snapshot and the time."""

from collections.abc import Set
from dataclasses import replace
from functools import cache

from sandctl.planning.actions import NEVER, Decision, Intent, Plan
from sandctl.planning.course import FREE, Course, Courses, failure_of
from sandctl.planning.decide import Decider
from sandctl.planning.desired import Want, Wants, not_enforced
from sandctl.planning.keeping import keep_storage
from sandctl.planning.observed import ObservedSandbox, ObservedState
from sandctl.planning.spares import as_a_spare, surplus
from sandctl.store.records import Record
from sandctl_policy.identity import SandboxKey
from sandctl_policy.targets import Targets


def plan(
    targets: Targets,
    observed: ObservedState,
    now: float,
    *,
    patient: bool = False,
    renew: Set[SandboxKey] = frozenset(),
) -> Plan:
    """A `patient` plan, the watcher's, honours backoff and `removalGrace`."""
    wants, courses = Wants(targets, observed, now), Courses(targets, observed)
    sandboxes = {
        **observed.sandboxes,
        **{key: ObservedSandbox(key, has_storage=True) for key in observed.shelved},
    }
    wanted = {key: wants.of(found) for key, found in sandboxes.items()}
    extra = surplus(targets, observed)
    running = [
        key for key, want in wanted.items() if want.goal == "running" and not (key in extra or key.is_browser)
    ]
    most = targets.policy.controller["maxContainers"]
    if len(running) > most:
        # The sort is stable, so the order of the file settles ties.
        running.sort(key=lambda key: _priority(sandboxes[key], wanted[key]))
    left_out = extra | {key for key in running[most:] if not sandboxes[key].busy}
    # Equal intents share one object, since an object for each sandbox would bring on more garbage collections.
    intents, decisions = cache(Intent), {}
    for key, found in sandboxes.items():
        reason = "asked for" if key in renew else None
        intent = intents(patient=patient, admitted=key.owner not in left_out, renew=reason)
        # A spare that does not exist and has no place is left out of the plan.
        if intent.admitted or found.record or found.containers or not key.is_spare:
            decisions[key] = _decide(targets, observed, now, found, wanted.pop(key), intent, courses)
    blueprints = {decision.blueprint for decision in decisions.values() if decision.blueprint}
    unenforced = {key for blueprint in blueprints for key in blueprint.unenforced}
    return Plan(decisions, (not_enforced(unenforced, observed.capabilities),) if unenforced else ())


def plan_one(
    targets: Targets, observed: ObservedState, now: float, key: SandboxKey, intent: Intent
) -> Decision:
    found = observed.sandboxes[key]
    want = Wants(targets, observed, now).of(found)
    return _decide(targets, observed, now, found, want, intent, Courses(targets, observed))


def _decide(
    targets: Targets,
    observed: ObservedState,
    now: float,
    found: ObservedSandbox,
    want: Want,
    intent: Intent,
    courses: Courses,
) -> Decision:
    intent = replace(intent, admitted=True) if found.busy else intent  # running work keeps its place
    course = courses.of(found.key, want.blueprint) if want.blueprint else FREE
    decision = Decider(targets, observed, now, found, want, intent, course).decide()
    if want.blueprint and want.goal == "running" and not course.settled:
        failure = failure_of(found.record, want.blueprint) if intent.patient else None
        retry_at = (failure.retry_at or NEVER) if failure else 0
        has_gone_bad = course.goes_back and decision.status.image_matches and decision.status.config_matches
        must_wait = (course.held or now < retry_at) and (decision.needs_container or found.key.is_spare)
        if (has_gone_bad or must_wait) and (fallback := courses.fallback(found.key, want.blueprint)):
            meanwhile = replace(
                want, blueprint=fallback, reason=f"{want.reason}; with the last good settings"
            )
            decision = Decider(
                targets, observed, now, found, meanwhile, intent, Course(on_trial=course.on_trial)
            ).decide()
            decision.wake(retry_at if now < retry_at < NEVER else None)
    keep_storage(decision, found, now)
    return as_a_spare(decision, found) if found.key.is_spare else decision


def _priority(found: ObservedSandbox, want: Want) -> tuple[bool, bool, bool, bool, bool, float]:
    """The order in which sandboxes get places under `maxContainers`.

    One that is running is never stopped to make room for one that is only declared.
    """
    record = found.record or Record(found.key)
    is_up = found.changing or (found.current is not None and found.current.container.status != "stopped")
    always_on = want.blueprint is not None and want.blueprint.target.settings["alwaysOn"]
    return (
        found.key.is_spare,
        not found.busy,
        not is_up,
        not is_up and record.failure is not None,
        not always_on,
        -(record.last_used or 0),
    )
