"""Removes a purged chat's key, which holds its user's id, from everything that sandctl has written."""

from collections.abc import Iterable
from dataclasses import replace

from sandctl.errors import StateError, describe
from sandctl.reconcile.context import Context
from sandctl.store.rollouts import Rollout
from sandctl.store.state import State
from sandctl_policy.identity import SandboxKey

_IN_ITS_PLACE = "a purged chat"


def _without(rollout: Rollout, key: SandboxKey) -> Rollout:
    return replace(
        rollout,
        canaries={other: since for other, since in rollout.canaries.items() if other != key},
        forgiven={other: count for other, count in rollout.forgiven.items() if other != key},
        reason=rollout.reason.replace(key, _IN_ITS_PLACE),
    )


def unname(state: State, key: SandboxKey) -> None:
    state.events.forget(key, _IN_ITS_PLACE)
    if any(_without(rollout, key) != rollout for rollout in state.rollouts.read().rollouts.values()):
        with state.locks.policy():
            book = state.rollouts.read()
            kept = {name: _without(rollout, key) for name, rollout in book.rollouts.items()}
            state.rollouts.write(replace(book, rollouts=kept))


def erase(context: Context, purged: Iterable[SandboxKey]) -> None:
    """Removes the chats' keys, even from the ledger's free pages and its log.

    That rewrites the file, so it is done once for all the chats.
    """
    state = context.state
    chats = [key for key in purged if key.parts.user and not state.claims.exists(key)]
    try:
        for key in chats:
            unname(state, key.browser)
            unname(state, key)
        if chats:
            state.database.compact()
    except StateError as error:  # the disk may be full, and a purge must still be able to clear it
        context.reporter.warning("the ledger may still hold the user's id", error=describe(error))
