"""Checks the user's own folders once more before they are mounted, with links resolved."""

import os
import stat
from collections.abc import Collection

from sandctl.engine.protocol import Container
from sandctl.errors import SandboxFailed
from sandctl.planning import labels
from sandctl.planning.desired import Blueprint
from sandctl.reconcile.context import Context
from sandctl_policy.nesting import swapped_through
from sandctl_policy.policy import Policy
from sandctl_policy.refusals import MountRules, host_mounts
from sandctl_policy.spec import ContainerSpec, Mount

# Longer than a tick of the clock that the kernel stamps files by.
_TICK = 0.05


class UnderWritableMount(SandboxFailed):
    """A source lies in a folder that a running container can write. `writers` holds the ids of those."""

    writers: Collection[str] = ()


def check_sources(context: Context, policy: Policy, blueprint: Blueprint) -> None:
    """Raises if a mount's source is unsafe.

    Make a `FileWatch` first, which covers single files and the folders that OpenClaw lends.
    """
    wanted = list(host_mounts(blueprint.target))
    if not wanted:
        return
    known, address = context.state.registry.read(), context.engine.address
    rules = MountRules(
        policy, address.removeprefix("unix://") if address.startswith("unix://") else None, known.private
    )
    exposed = {found.mount.source: known.exposed_steps(found.mount.source) for found in wanted}
    running = _running(context) if any(exposed.values()) else []
    for found in wanted:
        if fault := rules.fault(found):
            raise SandboxFailed(str(fault))
        path = found.mount.source
        if link := next(filter(os.path.islink, exposed[path]), None):
            raise SandboxFailed(
                f"can't mount {path}: {link} is a link that a sandbox could have made; mount its target instead"
            )
        watched = exposed[path] if found.watched else [_entry(path)]
        unwatched = [s for s in exposed[path] if s not in watched or _stamp(s, found.watched) is None]
        # The policy in hand has no such writer, but a predecessor or another instance may.
        if writers := _writers(running, unwatched):
            error = UnderWritableMount(
                f"can't mount {path} while {writers[0].name} can write a folder above it, and so swap it for a link; "
                "stop that container, or mount a folder outside it"
            )
            error.writers = {container.id for container in writers}
            raise error


class FileWatch:
    """Tells whether a file was swapped between the check of a container's sources and its start.

    git and editors save a file by replacing it, which frees it from a running container's guard. To wait for that
    container to end would hold up new work, so the start goes ahead, and is undone if need be.
    """

    def __init__(self, context: Context, spec: ContainerSpec) -> None:
        self._engine = context.engine
        entries = [_entry(mount.source) for mount in spec.host_mounts]
        known = context.state.registry.read() if entries else None
        entries = [entry for entry in entries if known and known.exposed_steps(entry)]
        self._folders = {step for m in spec.lent_mounts if known for step in known.exposed_steps(m.source)}
        entries += self._folders
        running = _running(context) if entries else []
        self._stamps = {
            entry: _stamp(entry, entry in self._folders) for entry in entries if _writers(running, [entry])
        }
        if self._stamps:
            context.clock.sleep(_TICK)

    def confirm(self, container: Container) -> None:
        """Once it has started, and before it runs anything."""
        for path, stamp in self._stamps.items():
            if stamp is None or stamp != _stamp(path, path in self._folders):
                self._engine.remove(container.id)
                raise SandboxFailed(f"{path} was changed while it was being mounted; try again")


def _entry(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _stamp(path: str, or_folder: bool) -> tuple[int, int] | None:
    """The inode and ctime, which any rename changes, even one there and back.

    It is None if the file system keeps only whole seconds, or if the path is not a plain file (or, with `or_folder`, a
    folder).
    """
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return (
        (found.st_ino, found.st_ctime_ns)
        if (stat.S_ISREG(found.st_mode) or (or_folder and stat.S_ISDIR(found.st_mode)))
        and found.st_ctime_ns % 10**9
        else None
    )


def _running(context: Context) -> list[Container]:
    return [c for c in context.engine.containers({labels.INSTANCE: None}) if c.status != "stopped"]


def _writers(running: list[Container], steps: list[str]) -> list[Container]:
    """The containers that could put something else at one of `steps`."""
    return [container for container in running if _can_swap(container, steps)]


def _can_swap(container: Container, steps: list[str]) -> bool:
    folders = {Mount(f.real, f.target, f.writable): f for f in labels.folders_of(container.labels)}
    if not any(swapped_through(step, [mount]) for step in steps for mount in folders):
        return False
    # A mount holds nothing in place once the host has replaced its source.
    holding = [mount for mount, folder in folders.items() if _is_there(folder)]
    return any(swapped_through(step, list(folders), holding) for step in steps)


def _is_there(folder: labels.Folder) -> bool:
    try:
        return os.lstat(folder.real).st_ino == folder.inode
    except OSError:
        return False
