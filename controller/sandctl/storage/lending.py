"""Makes a spare's workspace the folder that OpenClaw has made for a new scope.

A container's mounts can't change, but a mount follows its folder. So the scope's files go into the spare's folder,
which then takes the place of OpenClaw's. A link is left behind, for the engine to follow when it next starts it.
"""

import os
from contextlib import suppress

from sandctl.store.claims import Storage, delete_tree

_BOUND_FOR = "bound-for"


def _workspace(storage: Storage) -> str:
    return os.path.join(storage.path, "workspace")


def can_move_in(storage: Storage, lent: str) -> bool:
    """Both must be on one file system, and no file of the scope may be in the way of what set-up has made."""
    workspace, probe = _workspace(storage), os.path.join(os.path.dirname(lent), f".sandctl-{storage.id}")
    try:
        if os.path.islink(lent) or set(os.listdir(workspace)) & set(os.listdir(lent)) - {"skills"}:
            return False
        os.mkdir(trial := os.path.join(storage.path, "probe"))
        try:
            os.rename(trial, probe)
            trial = probe
        finally:
            os.rmdir(trial)
    except OSError:
        return False
    return True


def move_in(storage: Storage, lent: str) -> None:
    os.symlink(lent, os.path.join(storage.path, _BOUND_FOR))
    finish_move(storage)


def finish_move(storage: Storage) -> None:
    """Completes a move that was cut short, if there is one."""
    workspace, note = _workspace(storage), os.path.join(storage.path, _BOUND_FOR)
    if os.path.islink(workspace) or not (os.path.isdir(workspace) and os.path.islink(note)):
        return
    lent = os.readlink(note)
    if os.path.isdir(lent):
        _merge(lent, workspace)
    os.rename(workspace, lent)
    os.symlink(lent, workspace)


def _merge(source: str, destination: str) -> None:
    for name in os.listdir(source):
        here, there = os.path.join(source, name), os.path.join(destination, name)
        if not os.path.lexists(there):
            os.rename(here, there)
        elif all(os.path.isdir(path) and not os.path.islink(path) for path in (here, there)):
            _merge(here, there)
        else:  # OpenClaw made this file again after the move began. The earlier copy holds the work, so it stays.
            with suppress(IsADirectoryError, PermissionError):
                os.unlink(here)
            delete_tree(here)
    os.rmdir(source)


def give_back(storage: Storage) -> None:
    """Unlinks OpenClaw's folder from the storage. Call it before the storage is deleted."""
    finish_move(storage)
    if os.path.islink(os.path.join(storage.path, _BOUND_FOR)) and os.path.islink(_workspace(storage)):
        os.unlink(_workspace(storage))
