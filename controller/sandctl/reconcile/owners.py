"""Lets a sandbox's user write its files, whoever that user is on the host."""

import os
import stat
from contextlib import suppress

from sandctl.engine.protocol import Capabilities
from sandctl.planning.desired import Blueprint
from sandctl.reconcile import errands
from sandctl.reconcile.context import Context
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import ContainerSpec

_OPEN_TO_ALL = 0o777


def ids_of(spec: ContainerSpec) -> tuple[int, int] | None:
    """The spec's user and group ids. None if the user is given by name, which only the image can resolve."""
    user, _, group = (spec.user or "").partition(":")
    return (int(user), int(group) if group.isdigit() else -1) if user.isdigit() else None


def hand_over(context: Context, key: SandboxKey, blueprint: Blueprint, folders: list[str]) -> None:
    """Gives the private folders' files to the sandbox's user, so that a change of user does not lock it out of them."""
    spec, mapped_caller = blueprint.spec, context.engine.capabilities().user
    ids = None if mapped_caller else ids_of(spec)
    if ids and os.geteuid() == 0:
        for folder in folders:
            _chown(folder, ids)
        return
    # The folders stay the caller's, and are open to all for as long as the user is anyone else.
    is_stranger = not (blueprint.is_callers or (ids and ids[0] == os.geteuid()))
    changing = [f for f in folders if is_stranger != (stat.S_IMODE(os.stat(f).st_mode) == _OPEN_TO_ALL)]
    if os.geteuid() != 0 and any(map(os.listdir, changing)):
        caller = mapped_caller or f"{os.geteuid()}:{os.getegid()}"
        user = spec.user if is_stranger and spec.user else caller
        storage = os.path.realpath(os.path.dirname(folders[0]))
        errands.give_storage(context, key, spec.image, storage, user, caller)
    for folder in changing:
        os.chmod(folder, _OPEN_TO_ALL if is_stranger else 0o700)


def is_reachable(folder: str) -> bool:
    """Whether this process can read and write all that the sandbox puts in one of its private folders."""
    with suppress(OSError):
        return os.geteuid() == 0 or stat.S_IMODE(os.stat(folder).st_mode) != _OPEN_TO_ALL
    return True


def _chown(folder: str, ids: tuple[int, int]) -> None:
    if ids[0] == (owner := os.stat(folder).st_uid):
        return
    for _, folders, files, descriptor in os.fwalk(folder):
        for name in (*folders, *files):
            with suppress(FileNotFoundError):
                if os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_uid == owner:
                    os.chown(name, *ids, dir_fd=descriptor, follow_symlinks=False)
    os.chown(folder, *ids)
    os.chmod(folder, 0o755)


def unwritable_workspace(blueprint: Blueprint, capabilities: Capabilities) -> str | None:
    """Returns the fix to suggest if the sandbox's user can't write an `rw` workspace."""
    spec = blueprint.spec
    if blueprint.is_callers or spec.workspace_access != "rw" or not os.path.isdir(spec.workspace or ""):
        return None
    found = os.stat(spec.workspace or "")
    if capabilities.user:
        # A folder that is not the caller's may belong to the sandbox's user, whose id on the host only the engine
        # knows.
        if found.st_uid != os.geteuid() or found.st_mode & stat.S_IWOTH:
            return None
        return (
            f"on a rootless engine, user {spec.user} is not you, whatever your id; "
            "take docker.user out of the policy, and the sandbox runs as you"
        )
    if not (ids := ids_of(spec)):
        return None
    if found.st_mode >> (6 if found.st_uid == ids[0] else 3 if found.st_gid == ids[1] else 0) & 0o2:
        return None
    return f"run `chown -R {spec.user}` on it" + (", or set docker.user to its owner" if found.st_uid else "")
