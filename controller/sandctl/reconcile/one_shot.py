"""One reconcile that was asked for by hand. It ignores backoff and grace, and waits until every revocation is done."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from sandctl.errors import TooManySandboxes
from sandctl.ids import ContainerId
from sandctl.planning.actions import (
    NEVER,
    Action,
    BuildImage,
    Decision,
    Plan,
    Recreate,
    SnapshotAction,
    Start,
    Update,
)
from sandctl.planning.serving import awaits_removal
from sandctl.reconcile.bookkeeper import enrol
from sandctl.reconcile.context import Context
from sandctl.reconcile.dispatcher import Dispatcher
from sandctl.reconcile.observe import Observer
from sandctl.reconcile.steering import steered_survey
from sandctl.reconcile.survey import Survey, survey_active
from sandctl.reconcile.tidying import tidy
from sandctl.reconcile.wishes import Converge, Outcome, Renewal
from sandctl.reporting import Reporter
from sandctl.waiting import Shared
from sandctl_policy.identity import SandboxKey

_MOST_TURNS, _TRIAL_POLL = 3, 0.25


class OneShot:
    def __init__(self, context: Context, dispatcher: Dispatcher, reporter: Reporter, *, wait: bool) -> None:
        """With `wait` it also stays until every drain has ended."""
        self._context = context
        self._dispatcher = dispatcher
        self._reporter = reporter
        self._wait = wait
        self._surveys = Shared[Survey]()

    async def reconcile(self, renew: Mapping[SandboxKey, ContainerId | None] | None = None) -> dict[str, Any]:
        """The plan's JSON, with an outcome on each action. With `renew` it only replaces those containers."""
        context, targets = self._context, self._context.state.applied.current().targets
        survey = await context.core.blocking(
            (lambda: steered_survey(context, Observer(context).everything, patient=False))
            if renew is None
            else partial(survey_active, context, targets, renew, renew=set(renew))
        )
        await context.core.blocking(enrol, context, survey.plan)
        self._dispatcher.note_places(survey.plan)
        first = Plan(
            {k: d for k, d in survey.plan.decisions.items() if renew is None or k in renew},
            survey.plan.warnings,
        )

        async def converge(key: SandboxKey) -> tuple[SandboxKey, Outcome]:
            renewal = Renewal(container_id, "asked for") if renew and (container_id := renew[key]) else None
            outcome = await self.converge(first.decisions[key], Converge(True, False, renewal))
            if outcome.error and any(
                one.stage == "open" for one in context.state.rollouts.read().under_way.values()
            ):
                await self._survey()  # this failure may halt the rollout for the other sandboxes
            return key, outcome

        unsettled = (key for key, decision in first.decisions.items() if not decision.is_settled)
        outcomes = dict(await asyncio.gather(*map(converge, unsettled)))
        # Try these again, since the sandboxes that were just stopped may have freed a place.
        crowded_out = [
            key for key, outcome in outcomes.items() if isinstance(outcome.error, TooManySandboxes)
        ]
        self._dispatcher.left_out -= set(crowded_out)
        outcomes |= await asyncio.gather(*map(converge, crowded_out))
        halts = await self._see_rollouts_through(outcomes) if renew is None and outcomes else []
        problem = await context.core.blocking(
            tidy, context, None if outcomes else survey.observed
        ) or "\n".join(halts)
        return _report(first, outcomes) | ({"error": problem} if problem else {})

    async def _survey(self) -> Survey:
        context = self._context

        def survey() -> Survey:
            return steered_survey(context, Observer(context, probe=False).active, patient=True)

        return await self._surveys.result(None, partial(context.core.blocking, survey))

    async def _see_rollouts_through(self, outcomes: dict[SandboxKey, Outcome]) -> list[str]:
        """Waits out the canaries' trial, and adds the syncs that follow to `outcomes`.

        Returns the reasons for any halts.
        """
        context, turns = self._context, Counter[SandboxKey]()
        while context.state.rollouts.read().under_way:
            survey, now = await self._survey(), context.clock.now()
            decisions = survey.plan.decisions.values()
            due = [
                d
                for d in decisions
                if turns[d.key] < _MOST_TURNS and _is_to_launch(d, outcomes.get(d.key), now)
            ]
            turns.update(decision.key for decision in due)
            due += [
                d for d in decisions if d.check and d.on_trial and d not in due and turns[d.key] < _MOST_TURNS
            ]
            book = survey.observed.book
            trials = (one.canaries.items() for one in book.under_way.values() if one.stage == "canary")
            # A canary that can't be checked would never end its trial.
            is_on_trial = any(
                since and turns[SandboxKey(key)] < _MOST_TURNS for one in trials for key, since in one
            )
            if not due and (book.paused or not is_on_trial):
                break
            if not due:
                context.reporter.progress("trying the change on its canaries", "")
                await context.core.blocking(context.clock.sleep, _TRIAL_POLL)
            for decision, outcome in zip(
                due, await asyncio.gather(*(self.converge(d, Converge(True)) for d in due)), strict=True
            ):
                before = outcomes.get(decision.key) or outcome
                turns[decision.key] += bool(outcome.error)
                outcomes[decision.key] = replace(
                    before if before.error else outcome, done=before.done + outcome.done, last=outcome.last
                )
        context.reporter.progress("trying the change on its canaries", None)
        halted = (one for one in context.state.rollouts.read().under_way.values() if one.stage == "halted")
        return [
            f"the rollout of revision {one.revision} is halted, and `sandctl rollout status` says why"
            for one in halted
        ]

    async def converge(self, decision: Decision, wish: Converge, *, stays: bool = True) -> Outcome:
        """Carries out the decision. With `stays`, it also waits until the containers that must go have gone."""
        key, upkeep, outcomes = decision.key, replace(wish, launches=False, renewal=None), list[Outcome]()

        def is_over(outcome: Outcome) -> bool:
            last = outcome.last
            return (
                last is None
                or not stays
                or not (awaits_removal(last.decision) or (self._wait and last.decision.wake_when_idle))
            )

        def see_through() -> "asyncio.Task[Outcome]":
            return asyncio.create_task(self._dispatcher.ask(key, upkeep, self._reporter, is_over))

        if wish.launches and any(action.brings_up for action in decision.actions):
            # A revoked container goes on time even where its successor is waiting its turn.
            meanwhile = see_through() if decision.retire else None
            try:
                outcomes.append(await self._dispatcher.ask(key, wish, self._reporter))
            finally:
                if meanwhile:
                    meanwhile.cancel()
        if not outcomes or not is_over(outcomes[0]):
            outcomes.append(await see_through())
        cause = next((outcome for outcome in outcomes if outcome.error), outcomes[0])
        return replace(
            cause, done=[action for outcome in outcomes for action in outcome.done], last=outcomes[-1].last
        )


def _is_to_launch(decision: Decision, so_far: Outcome | None, now: float) -> bool:
    """Whether to launch now. A sandbox that has failed waits out its backoff, unless the launch is of its fallback."""
    is_fallback = bool(decision.blueprint and decision.blueprint.stands_in_for)
    is_due = any(action.brings_up and action.due <= now for action in decision.actions)
    return is_due and (is_fallback or not (so_far and so_far.error))


def _report(first: Plan, outcomes: Mapping[SandboxKey, Outcome]) -> dict[str, Any]:
    actions = [_as_carried_out(action, outcomes[action.key]) for action in first.actions]
    rest = {
        key: outcome.last.decision if (outcome := outcomes.get(key)) and outcome.last else decision
        for key, decision in first.decisions.items()
        if not decision.actions
    }
    return Plan(rest, first.warnings).to_json() | {"actions": actions, "unchanged": first.unchanged}


def _as_carried_out(action: Action, outcome: Outcome) -> dict[str, Any]:
    # An update or a start becomes a recreate where the engine refuses it, or work has started meanwhile.
    if isinstance(action, Update | Start):
        action = next((done for done in outcome.done if isinstance(done, Recreate)), action)
    left = outcome.last.decision if outcome.last else None
    if (
        isinstance(action, BuildImage)
        and left
        and left.blueprint
        and left.blueprint.image_id
        and not left.blueprint.stands_in_for
    ):
        return action.to_json() | {"outcome": "done"}
    is_done = any(
        type(done) is type(action) and done.is_fallback == action.is_fallback for done in outcome.done
    )
    # The first plan may have held this action back until the canaries passed, so look at the latest one.
    held = next((one for one in (left.actions if left else ()) if one.brings_up and one.due == NEVER), None)
    if held and not (outcome.error or is_done) and (action.brings_up or isinstance(action, BuildImage)):
        return action.to_json() | {"outcome": "waiting"}
    if outcome.error and not is_done:
        result = "waiting" if isinstance(outcome.error, TooManySandboxes) else "failed"
        return action.to_json() | {"outcome": result, "error": outcome.message}
    if isinstance(action, SnapshotAction) and not is_done:
        return action.to_json() | {"outcome": "skipped"}
    is_draining = isinstance(action, Recreate) and outcome.last and outcome.last.found.old
    return action.to_json() | {"outcome": "draining" if is_draining else "done"}
