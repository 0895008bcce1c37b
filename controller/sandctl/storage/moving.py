"""Makes a state folder whole after it was moved or restored, by correcting the paths that it holds."""

import os
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import PurePath

from sandctl.errors import StateError
from sandctl.store.claims import Claim
from sandctl.store.disk import DiskFull, same_file
from sandctl.store.home import Home
from sandctl.store.state import State
from sandctl_policy.paths import within
from sandctl_policy.tree import Node

_FOLDER_KEYS = ("stateDir", "ipcDir", "workspaceRoot")


class Move:
    """A state folder's move, from any of its `former` places to where it is now."""

    def __init__(self, former: Sequence[str], folder: str) -> None:
        self._former = former
        self._folder = folder

    def inside(self, path: str) -> str | None:
        """Where something that lay in the state folder is now."""
        old = next((old for old in self._former if within(path, old)), None)
        return old and _rebased(path, old, self._folder)

    def alongside(self, path: str) -> Iterator[str]:
        """Where a path outside the state folder would be now, had a folder above both been moved. Nearest guess first."""
        for former in self._former:
            for old, new in zip(PurePath(former).parents, PurePath(self._folder).parents, strict=False):
                if within(path, str(old)):
                    yield _rebased(path, str(old), str(new))


def _rebased(path: str, old: str, new: str) -> str:
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))


def former_places(folder: str, applied_for: str | None) -> list[str]:
    named = dict.fromkeys(filter(None, (Home.read(folder).path, applied_for)))
    return [path for path in named if not same_file(path, folder)]


def follow_move(state: State, roots: Callable[[], Set[str]]) -> str | None:
    """Corrects the stored paths after a move, and returns the old place.

    `roots` gives the policy file's workspace roots.
    """
    if not _former(state):
        home = Home.read(state.folder)
        if not home.number or os.path.realpath(home.path) != home.path:
            with suppress(DiskFull):  # until there is room, the applied policy records the place
                _settle(state)
        return None
    with state.locks.moving():
        if not (former := _former(state)):
            return None
        if state.locks.watcher().held_exclusively():
            raise StateError(
                f"{state.folder} was moved from {former[0]} while its watcher ran; stop that watcher, and try again"
            )
        move, wanted = Move(former, state.folder), roots()
        moved_roots = {}
        for claim in state.claims.all() if state.claims.place is None else ():
            if not claim.engine and (found := _followed(claim, move, state.folder, wanted)) != claim:
                state.claims.store(found)
                moved_roots[claim.storage.root] = found.storage.root
        # The applied policy needs correcting too, since it stays in force if the files are unchanged or unreadable.
        if applied := state.applied.find():
            root = _with_folders(applied.policy.root, lambda path: move.inside(path) or moved_roots.get(path))
            state.applied.apply(replace(applied.policy, root=root))
        _settle(state)
    return former[0]


def _former(state: State) -> list[str]:
    applied = state.applied.find()
    return former_places(state.folder, applied.policy.controller["stateDir"] if applied else None)


def _settle(state: State) -> None:
    # This comes first, so that a backup that is restored at the old place is recognised as a copy.
    state.registry.note_instance(None, state.folder)
    Home.read(state.folder).move_to(state.folder)


def _followed(claim: Claim, move: Move, folder: str, roots: Set[str]) -> Claim:
    storage = claim.storage
    inside = move.inside(storage.root)
    # The storage moved with the state folder. Only the first release recorded such a root as an absolute path.
    if within(storage.root, folder) and (not inside or os.path.isdir(storage.part)):
        return claim
    if inside:
        return replace(claim, storage=storage.under(inside))
    guesses = list(map(storage.under, (storage.root, *move.alongside(storage.root))))
    guesses.sort(key=lambda guess: guess.root not in roots)
    # Where only its instance's folder is left, the storage was deleted before the move.
    for exists in map(attrgetter, ("path", "part")):
        if found := next((guess for guess in guesses if os.path.isdir(exists(guess))), None):
            return replace(claim, storage=found)
    return replace(claim, missing=True)


def _with_folders(node: Node, moved: Callable[[str], str | None], name: str = "") -> Node:
    if isinstance(node.value, dict):
        return replace(
            node, value={key: _with_folders(child, moved, key) for key, child in node.value.items()}
        )
    is_folder = name in _FOLDER_KEYS and isinstance(node.value, str)
    return replace(node, value=moved(node.value) or node.value) if is_folder else node
