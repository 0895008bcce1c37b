"""Locks between processes and threads. They are flocks, so they die with their holder."""

import fcntl
import os
import time
from types import TracebackType

from sandctl.ids import ContainerId
from sandctl.store.disk import names_in, needing_room, private_folder, remove_file

_held: set["Lock"] = set()


def _let_go_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    while _held:
        _held.pop().disown()


os.register_at_fork(after_in_child=_let_go_in_child)


class Lock:
    """One holder's grip on a lock file. Each thread needs its own."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self.stamp = (0, 0)
        """The file's inode and time at `acquire`. They change once the file has been touched or deleted."""

    def acquire(self, *, shared: bool = False, wait: bool = True) -> bool:
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        while self._descriptor is None:
            try:
                with needing_room(self._path):
                    descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            except FileNotFoundError:
                private_folder(os.path.dirname(os.path.dirname(self._path)))
                private_folder(os.path.dirname(self._path))
                continue
            try:
                fcntl.flock(descriptor, mode)
                # The last holder may have deleted the file, and a lock on it would then exclude nobody.
                if (found := os.fstat(descriptor)).st_nlink:
                    self._descriptor, self.stamp = descriptor, (found.st_ino, found.st_mtime_ns)
                    _held.add(self)
            except BlockingIOError:
                return False
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
        return True

    def acquire_within(self, seconds: float) -> bool:
        give_up_at = time.monotonic() + seconds
        while not (acquired := self.acquire(wait=False)) and time.monotonic() < give_up_at:
            time.sleep(0.005)
        return acquired

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing alone would leave it held by a child that is between fork and exec.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self.disown()

    def disown(self) -> None:
        _held.discard(self)
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            os.close(descriptor)

    def sign(self) -> None:
        """Records this process's id as the file's length, which needs no room on the disk."""
        if self._descriptor is not None:
            os.ftruncate(self._descriptor, os.getpid())

    def holder(self) -> int | None:
        """The id of the process that holds it, and has signed it."""
        return (os.path.getsize(self._path) or None) if self.held_exclusively() else None

    def touch(self) -> None:
        if self._descriptor is not None:
            os.utime(self._descriptor)

    def delete(self) -> None:
        remove_file(self._path)

    def is_linked(self) -> bool:
        return os.stat(self._path).st_nlink > 1

    def held_exclusively(self) -> bool:
        return self._blocks(fcntl.LOCK_SH)

    def held_shared(self) -> bool:
        # Twice, because another process's probe holds it for an instant.
        for pause in (0.0005, 0):
            if not self._blocks(fcntl.LOCK_EX) or self._blocks(fcntl.LOCK_SH):
                return False
            time.sleep(pause)
        return True

    def _blocks(self, mode: int) -> bool:
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def __enter__(self) -> "Lock":
        self.acquire()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.release()


class Locks:
    def __init__(self, state_folder: str) -> None:
        self._folder = os.path.join(state_folder, "locks")

    def _lock(self, kind: str, name: str) -> Lock:
        return Lock(f"{self._folder}/{kind}/{name}")

    def leader(self) -> Lock:
        """Held by the one process that may change containers."""
        return self._lock("instance", "leader")

    def watcher(self) -> Lock:
        """Also held by the leader, if it follows edits and events unasked."""
        return self._lock("instance", "watcher")

    def successors(self) -> Lock:
        """Shared by the processes that stand by to become the watcher."""
        return self._lock("instance", "successors")

    def helper(self) -> Lock:
        """Held by the process that looks after background work where no watcher runs."""
        return self._lock("instance", "helper")

    def policy(self) -> Lock:
        return self._lock("instance", "policy")

    def moving(self) -> Lock:
        return self._lock("instance", "moving")

    def sandbox(self, name: str) -> Lock:
        """Held during a sync. It tells other processes so, and keeps out those of the first release."""
        return self._lock("sandboxes", name)

    def storage(self, name: str) -> Lock:
        """Held to use a sandbox's snapshots, or to copy or delete its storage. The sandbox's own lock comes first."""
        return self._lock("storage", name)

    def lease(self, container_id: ContainerId) -> Lock:
        """Shared by running work; taken exclusively to stop or remove the container."""
        return self._lock("leases", container_id)

    def leased(self) -> list[ContainerId]:
        return list(map(ContainerId, names_in(f"{self._folder}/leases")))
