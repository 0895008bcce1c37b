"""What an operator sees of rollouts, and can do to them."""

from dataclasses import dataclass, replace
from typing import Any

from sandctl.errors import InvalidArgument, StateError
from sandctl.planning.imaging import starting_image
from sandctl.planning.observed import ObservedState
from sandctl.planning.steering import members, resumed
from sandctl.reconcile.context import Context
from sandctl.reconcile.observe import Observer
from sandctl.store.applied import Undo
from sandctl.store.rollouts import Book, Revision
from sandctl_policy.policy import Policy
from sandctl_policy.targets import Targets
from sandctl_policy.tree import Node


def progress(targets: Targets, observed: ObservedState, now: float) -> list[dict[str, Any]]:
    """Describes each change that some sandbox still lacks, or that is on trial or halted."""
    book, found = observed.book, []
    for template, group in members(targets, observed, now).items():
        rollout, serving = book.rollouts.get(template), sum(member.serves for member in group)
        stage = rollout.stage if rollout and (rollout.wanted or rollout.stage == "halted") else "pending"
        is_on_trial = rollout and stage == "canary" and rollout.canaries
        if stage == "halted" or is_on_trial or any(member.outdated for member in group):
            revision = book.revision(rollout.revision) if rollout and stage != "pending" else None
            found.append(
                {
                    "revision": revision and revision.number,
                    "change": revision and revision.change,
                    "stage": "paused" if book.paused and stage != "halted" else stage,
                    "updated": serving,
                    "sandboxes": len(group),
                    "canaries": list(rollout.canaries) if rollout and stage == "canary" else [],
                    "error": rollout.reason if rollout and stage == "halted" else None,
                }
            )
    return found


def history(book: Book) -> list[dict[str, Any]]:
    return [
        {
            "revision": one.number,
            "atMs": round(one.at * 1000),
            "change": one.change,
            "images": dict(one.images),
            "outcome": book.outcome(one),
        }
        for one in book.revisions
    ]


def pause(context: Context) -> None:
    state = context.state
    with state.locks.policy():
        state.rollouts.write(replace(state.rollouts.read(), paused=True))
    state.events.add(
        context.clock.now(), "rollout", "", "pause", "done", revision=state.applied.current().revision
    )


def resume(context: Context) -> None:
    """Ends a pause, and has every halted rollout begin again."""
    state, applied = context.state, context.state.applied.current()
    groups = members(
        applied.targets, Observer(context, probe=False).active(applied.targets), context.clock.now()
    )
    with state.locks.policy():
        book = state.rollouts.read()
        again = {
            name: resumed(rollout, groups.get(name, []), applied.policy.controller)
            for name, rollout in book.under_way.items()
            if rollout.stage == "halted"
        }
        state.rollouts.write(replace(book, paused=False, rollouts={**book.rollouts, **again}))
    state.events.add(context.clock.now(), "rollout", "", "resume", "done", revision=applied.revision)


@dataclass(frozen=True)
class Undoing:
    """An undo that is ready to apply. It is valid only while the revision `over` is in force."""

    over: int
    undo: Undo
    targets: Targets


def prepare_undo(context: Context, to: int | None) -> Undoing:
    """Works out an undo, and changes nothing. By default it goes to the latest earlier revision that was not halted."""
    state, applied, book = context.state, context.state.applied.current(), context.state.rollouts.read()
    if book.paused:
        raise StateError(
            "rollouts are paused, so an undo would not be carried out; run `sandctl rollout resume` first"
        )
    earlier = [one for one in book.revisions if one.number < applied.revision]
    # An image that was rebuilt with no leader running has no revision yet.
    if (latest := book.revision(applied.revision)) and not applied.undo and _has_moved(context, latest):
        earlier.append(latest)
    wanted = (one for one in reversed(earlier) if (one.number == to if to else book.outcome(one) != "halted"))
    if (revision := next(wanted, None)) is None or (then := state.rollouts.targets(revision.policy)) is None:
        which = f"revision {to}" if to else "revision to go back to"
        raise InvalidArgument(
            f"there is no earlier {which}; `sandctl rollout history` shows those that are kept"
        )
    if any(
        then.policy.controller.plain(key) != applied.policy.controller.plain(key)
        for key in ("stateDir", "backend")
    ):
        raise InvalidArgument(
            f"revision {revision.number} had another state folder or engine, so it can't be brought back"
        )
    policy, pins = _with_controller_of(applied.declared, then.policy), {}
    for name in {*_image_names(then), *_image_names(Targets(applied.declared))}:
        now = context.engine.image_id(name)
        if (known := revision.images.get(name)) and not context.engine.image_id(known):
            raise StateError(
                f"the image that revision {revision.number} used for {name} is no longer on the engine"
            )
        pins[name] = now, known or now
    return Undoing(
        applied.revision, Undo(revision.number, applied.declared, pins), state.targets_of(policy, pins=pins)
    )


def _has_moved(context: Context, revision: Revision) -> bool:
    return any(
        known and context.engine.image_id(name) not in (None, known)
        for name, known in revision.images.items()
    )


def _image_names(targets: Targets) -> set[str]:
    own = [targets.of_agent(agent) for agent in targets.policy.agents.values() if agent.sandboxed]
    return set(
        filter(None, (starting_image(t.spec) for t in (*own, *filter(None, (one.browser for one in own)))))
    )


def _with_controller_of(current: Policy, earlier: Policy) -> Policy:
    """An undo is of sandboxes' settings. The controller's own stay as the file has them."""
    controller = {"controller": current.root.value["controller"]}
    return replace(
        earlier, path=current.path, root=Node(earlier.root.value | controller, earlier.root.source)
    )


def undo(context: Context, undoing: Undoing) -> None:
    state = context.state
    with state.locks.policy():
        if state.applied.current().revision != undoing.over:
            raise StateError(
                "the policy or an image changed meanwhile, so nothing was undone; run this again"
            )
        book, revision = state.rollouts.read(), state.rollouts.read().revision(undoing.undo.to)
        # A halted revision can only have been asked for by its number, so it gets another trial.
        if revision and book.outcome(revision) == "halted":
            kept = {
                name: one
                for name, one in book.rollouts.items()
                if name not in revision.templates or one.stage != "halted"
            }
            state.rollouts.write(replace(book, rollouts=kept))
        state.applied.succeed(undoing.targets.policy, undoing.undo)
    reason = f"to revision {undoing.undo.to}"
    state.events.add(
        context.clock.now(), "rollout", "", "undo", "done", reason=reason, revision=undoing.over + 1
    )
