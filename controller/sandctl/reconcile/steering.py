"""The leader's survey: it records the revision, advances the rollouts, and plans by their new stages."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from sandctl.errors import StateError
from sandctl.planning.observed import ObservedState
from sandctl.planning.planner import plan
from sandctl.planning.steering import steer
from sandctl.reconcile.context import Context
from sandctl.reconcile.revisions import keep_images, moved_images, trimmed, with_revision
from sandctl.reconcile.survey import Survey
from sandctl.store.applied import Applied
from sandctl.store.rollouts import Book
from sandctl_policy.identity import SandboxKey
from sandctl_policy.targets import Targets


def steered_survey(
    context: Context,
    observe: Callable[[Targets], ObservedState],
    *,
    patient: bool,
    asking: SandboxKey | None = None,
) -> Survey:
    """`observe` must see all that is declared or running."""
    with context.steering:  # or an older observation could be stored over a newer one
        observed = observe((applied := context.state.applied.current()).targets)
        with suppress(StateError):  # on a full disk, sandboxes go on by what is stored
            if _end_undo(context, applied):
                observed = observe((applied := context.state.applied.current()).targets)
            observed = replace(observed, book=_steer(context, applied, observed, asking))
    return Survey(observed, plan(applied.targets, observed, context.clock.now(), patient=patient))


def _end_undo(context: Context, applied: Applied) -> bool:
    if applied.undo is None or all(
        context.engine.image_id(name) == was for name, (was, _) in applied.undo.pins.items()
    ):
        return False
    with context.state.locks.policy():
        if context.state.applied.current().revision == applied.revision:
            context.state.applied.succeed(applied.declared)
    return True


def _steer(context: Context, applied: Applied, observed: ObservedState, asking: SandboxKey | None) -> Book:
    state, controller = context.state, applied.policy.controller
    with state.locks.policy():
        before = state.rollouts.read()
        if state.applied.current().revision != applied.revision:  # the edit brings a survey of its own
            return before
        if (latest := before.revision(applied.revision)) and moved_images(latest.images, observed.images):
            state.applied.succeed(applied.policy, applied.undo)
            applied = replace(applied, revision=applied.revision + 1)
        book = with_revision(context, before, applied, observed.images)
        rollouts = steer(
            applied.targets, replace(observed, book=book), context.clock.now(), applied.revision, asking
        )
        latest = replace(book.revisions[-1], templates=sorted(t for t, one in rollouts.items() if one.wanted))
        book = replace(book, revisions=(*book.revisions[:-1], latest), rollouts=rollouts)
        if (book := trimmed(book, controller["rollout.historyLimit"])) != before:
            state.rollouts.write(book, applied.policy)
            _announce(context, before, book)
    # Outside the lock, so that a slow engine holds up no edit. Only the leader changes the tags.
    if (tags := keep_images(context, book).tags) != book.tags:
        with state.locks.policy():
            state.rollouts.write(book := replace(state.rollouts.read(), tags=tags))
    return book


def _announce(context: Context, before: Book, book: Book) -> None:
    now, events, latest = context.clock.now(), context.state.events, book.revisions[-1]
    if before.revisions and before.revision(latest.number) is None:
        earlier = before.revisions[-1].images
        for name in moved_images(earlier, latest.images):
            ids = {"image_id": latest.images[name], "previous_image_id": earlier[name]}
            events.add(
                now, "rollout", "", "image", "done", None, latest.change, revision=latest.number, **ids
            )
    for template, rollout in book.rollouts.items():
        was, revision = before.rollouts.get(template), book.revision(rollout.revision) or latest
        had_stage = was.stage if was else "open"
        if rollout.stage == had_stage or (rollout.stage == "complete" and len(book.revisions) == 1):
            continue
        outcome, reason = (
            ("failed", rollout.reason) if rollout.stage == "halted" else ("done", revision.change)
        )
        events.add(now, "rollout", "", rollout.stage, outcome, None, reason, revision=rollout.revision)
        if rollout.stage == "halted":
            context.reporter.warning(
                "a rollout is halted", revision=rollout.revision, change=revision.change, error=rollout.reason
            )
