"""Keeps the history of revisions, and the images that they need."""

from contextlib import suppress
from dataclasses import replace

from sandctl.errors import EngineError, EngineUnavailable
from sandctl.planning.drift import short_id
from sandctl.planning.imaging import Images, built_prefix, kept_name
from sandctl.reconcile.context import Context
from sandctl.store.applied import Applied
from sandctl.store.rollouts import Book, Revision
from sandctl_policy.policy import Policy

_MOST_NAMED = 4


def moved_images(before: Images, after: Images) -> list[str]:
    """The names that now point to another image.

    A name that is missing before or after does not count, since it is still to be fetched or was only untagged.
    """
    return [name for name, found in after.items() if found and before.get(name) not in (None, found)]


def with_revision(context: Context, book: Book, applied: Applied, images: Images) -> Book:
    *earlier, latest = book.revisions or (None,)
    if latest and latest.number == applied.revision:
        known = {
            **latest.images,
            **{name: found for name, found in images.items() if found or name not in latest.images},
        }
        return replace(book, revisions=(*filter(None, earlier), replace(latest, images=known)))
    change = _change(context, latest, applied, images) if latest else "the first that was recorded"
    revision = Revision(
        applied.revision, context.clock.now(), applied.policy.fingerprint, dict(images), change
    )
    # Numbers start again where the applied policy was lost.
    return replace(
        book, revisions=(*(one for one in book.revisions if one.number < revision.number), revision)
    )


def _change(context: Context, before: Revision, applied: Applied, images: Images) -> str:
    """Describes what changed since `before`. It names keys, and never their values."""
    if applied.undo:
        return f"undo to revision {applied.undo.to}"
    parts = [
        f"{name} {short_id(before.images[name] or '')} -> {short_id(images[name] or '')}"
        for name in moved_images(before.images, images)
    ]
    if before.policy != applied.policy.fingerprint and (
        then := context.state.rollouts.targets(before.policy)
    ):
        parts += _changed_keys(then.policy, applied.policy) or ["the policy's files"]
    more = f", and {len(parts) - _MOST_NAMED} more" * (len(parts) > _MOST_NAMED)
    return ", ".join(parts[:_MOST_NAMED]) + more or "nothing that a sandbox has"


def _changed_keys(old: Policy, new: Policy) -> list[str]:
    before, after = ({path: node.plain() for path, node in policy.root.leaves()} for policy in (old, new))
    paths = (path for path in {**before, **after} if before.get(path) != after.get(path))
    names = ("docker.build" if path[0] == "buildContexts" else ".".join(path) for path in paths)
    return list(dict.fromkeys(name.removeprefix("agents.defaults.sandbox.") for name in names))


def trimmed(book: Book, most: int) -> Book:
    """The last good revision stays, however many bad ones follow it."""
    good = [one for one in book.revisions if book.outcome(one) == "good"][-1:]
    revisions = tuple(one for one in book.revisions if one in book.revisions[-most:] or one in good)
    known = {template for one in revisions for template in one.templates}
    return replace(
        book, revisions=revisions, rollouts={t: one for t, one in book.rollouts.items() if t in known}
    )


def keep_images(context: Context, book: Book) -> Book:
    """Tags the images that revisions need, so that `docker image prune` keeps them, and removes tags that none needs."""
    engine, instance_id, wanted = context.engine, context.state.instance.id, dict[str, str | None]()
    for revision in book.revisions if engine.capabilities().holds_images else ():
        for name, found in revision.images.items():
            if name.startswith(built_prefix(instance_id)):
                wanted[name] = None
            # An image that the policy names by id is not tagged. It may have no other tag, and removing ours would
            # delete it.
            elif found and not found.removeprefix("sha256:").startswith(name.removeprefix("sha256:")):
                wanted[kept_name(instance_id, found)] = found
    for name, found in wanted.items():
        if found and name not in book.tags:
            try:
                engine.tag(found, name)
            except EngineUnavailable:
                raise
            except EngineError as error:
                context.reporter.warning("can't keep an image for `rollout undo`", error=str(error))
    stuck = []
    for name in set(book.tags) - set(wanted):
        with suppress(EngineError):
            if engine.untag(name):
                continue
        stuck.append(name)
    return replace(book, tags=tuple(sorted([*wanted, *stuck])))


def forget_history(context: Context, *, purge: bool) -> None:
    """Forgets the revisions, for `down`.

    Without `purge`, they are kept while an undo is in force, since it needs their images.
    """
    state = context.state
    with context.steering, state.locks.policy():
        book, applied = state.rollouts.read(), state.applied.current()
        if applied.undo and purge:
            state.applied.succeed(applied.declared)
        if book.revisions and (purge or not applied.undo):
            state.rollouts.write(keep_images(context, Book(paused=book.paused, tags=book.tags)))
