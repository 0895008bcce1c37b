"""Reads a stopped chat's files from its private storage, which starts no container and so evicts none.

The sandbox wrote that storage, so each step is taken from an open folder and follows no link. Whatever
could come out otherwise than it would inside the sandbox is left to the sandbox.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sandctl.channel import entries
from sandctl.channel.entries import FileInfo
from sandctl.channel.resident.files import entry_record, record
from sandctl.errors import FileError, file_error
from sandctl.planning import labels
from sandctl.reconcile.context import Context
from sandctl.reconcile.storage import in_volume
from sandctl_policy.identity import SandboxKey
from sandctl_policy.paths import within
from sandctl_policy.spec import HOME, SOCKETS, ContainerSpec

_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_READ, _ENTER = 0o4, 0o1


class NeedsSandbox(Exception):
    """Only the sandbox can answer."""


class Stored:
    def __init__(self, context: Context, key: SandboxKey, *, even_declared: bool = False) -> None:
        """Raises NeedsSandbox unless the sandbox is stopped, and would come up with its files as they are."""
        state, targets = context.state, context.state.applied.current().targets
        self.spec: ContainerSpec = targets.get(key).spec
        claim, known = state.claims.find(key), state.records.get(key)
        if (
            claim is None
            or claim.missing
            or claim.awaits
            or in_volume(context.engine, claim)
            or (key in targets.declared and not even_declared)
            or key.is_browser
            or self.spec.loan
        ):
            raise NeedsSandbox
        has_served = (known.first_served and not known.failure) if known else state.claims.shelved(key)
        if not has_served or (self.spec.init and state.claims.initialised(key) is None):
            raise NeedsSandbox
        own = context.engine.containers(
            {labels.INSTANCE: state.instance.id, labels.STORAGE_ID: claim.storage.id}
        )
        if any(container.status != "stopped" for container in own):
            raise NeedsSandbox
        self._storage = claim.storage.path
        self._user: int | None = None

    def read(self, path: str, offset: int, most: int) -> bytes:
        with self._opened(path, _READ) as (descriptor, found):
            if stat.S_ISDIR(found.st_mode):
                raise file_error("EISDIR", path)
            with open(descriptor, "rb", closefd=False) as file:
                file.seek(offset)
                return file.read(min(most, max(found.st_size - offset, 0)))

    def describe(self, path: str, *, contents: bool) -> list[FileInfo]:
        with self._opened(path, _READ if contents else 0) as (descriptor, found):
            if not contents:
                return entries.parse([record(".", found)], path)
            if not stat.S_ISDIR(found.st_mode):
                raise file_error("ENOTDIR", path)
            self._require_allowed(found, _ENTER)
            with os.scandir(descriptor) as listed:
                return entries.parse((entry_record(entry, descriptor) for entry in listed), path)

    def _steps(self, path: str) -> list[str]:
        """The names that lead to `path` from the storage's folder. No other mount may be at it, above it or in it."""
        spec = self.spec
        own = {HOME: "home"} | ({} if spec.workspace_access == "rw" else {spec.workdir: "workspace"})
        mount = max((folder for folder in own if within(path, folder)), key=len, default=None)
        if mount is None or ".." in (names := path.removeprefix(mount).split("/")):
            raise NeedsSandbox
        others = [
            SOCKETS,
            *(entry.partition(":")[0] for entry in spec.tmpfs),
            *(m.target for m in spec.host_mounts),
        ]
        for other in (*others, *own.keys() - {mount}):
            if within(other, path) or (within(path, other) and within(other, mount)):
                raise NeedsSandbox
        return [own[mount], *filter(None, names)]

    @contextmanager
    def _opened(self, path: str, need: int) -> Iterator[tuple[int, os.stat_result]]:
        top, *names = self._steps(path)
        try:
            with ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(os.path.join(self._storage, top), _OPEN))
                found = os.fstat(descriptor)
                # It is open to all where its owner is not the sandbox's user.
                self._user = None if found.st_mode & stat.S_IWOTH else found.st_uid
                for name in names:
                    if not stat.S_ISDIR(found.st_mode):
                        raise file_error("ENOTDIR", path)
                    self._require_allowed(found, _ENTER)
                    stack.callback(os.close, descriptor := _step(descriptor, name, path))
                    _require_ordinary(found := os.fstat(descriptor))
                self._require_allowed(found, need)
                yield descriptor, found
        except FileError:
            raise
        except (OSError, OverflowError, ValueError):
            raise NeedsSandbox from None

    def _require_allowed(self, found: os.stat_result, need: int) -> None:
        """This process may be able to read more than the sandbox's user."""
        bits = need * (0o100 if found.st_uid == self._user else 0o111)
        if found.st_mode & bits != bits:
            raise NeedsSandbox


def _step(folder: int, name: str, path: str) -> int:
    try:
        # Look before opening, since opening a device can have side effects.
        _require_ordinary(os.stat(name, dir_fd=folder, follow_symlinks=False))
    except FileNotFoundError:
        raise file_error("ENOENT", path) from None
    return os.open(name, _OPEN, dir_fd=folder)


def _require_ordinary(found: os.stat_result) -> None:
    if not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
        raise NeedsSandbox
