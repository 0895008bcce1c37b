"""Wakes the watcher when a policy file or a socket folder changes.

Folders are watched, not files: editors save by renaming, and Kubernetes by swapping a link.
"""

import errno
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

from sandctl.reporting import Reporter
from sandctl.threads import needing_a_thread
from sandctl_policy.paths import steps

_AFTER_SAVE = 0.03
# A file that is still open may be half written. Only Linux says when it is closed.
_WHILE_OPEN = 1.0 if sys.platform == "linux" else 0.15
_EVENTS: list[type[events.FileSystemEvent]] = [
    *(events.FileCreatedEvent, events.FileModifiedEvent, events.FileClosedEvent),
    *(events.FileMovedEvent, events.FileDeletedEvent),
    *(events.DirCreatedEvent, events.DirMovedEvent, events.DirDeletedEvent),
]


def _decisive(path: str) -> set[str]:
    """The locations whose change would change what `path` holds: its links, itself, and its folder."""
    visited = [step for step, _ in steps(path)]
    missing = next((step for step in visited if not os.path.lexists(step)), visited[-1])
    return {missing, os.path.dirname(missing), *filter(os.path.islink, visited)}


def _inode(folder: str) -> int:
    return os.stat(folder).st_ino


class FileTrigger(events.FileSystemEventHandler):
    def __init__(
        self, on_edit: Callable[[float], None], on_loss: Callable[[str | None], None], reporter: Reporter
    ) -> None:
        """`on_edit` is told how long to let a save settle. `on_loss` gets no path where a whole folder may have changed."""
        self._on_edit = on_edit
        self._on_loss = on_loss
        self._reporter = reporter
        self._observer = Observer()
        self._watches: dict[tuple[str, int], ObservedWatch | None] = {}
        self._policy: set[str] = set()
        self._folders: set[str] = set()
        self._watched: set[str] = set()
        self._deleted: set[str] = set()
        with needing_a_thread():
            self._observer.start()

    def follow(self, policy_files: Iterable[str], folders: Iterable[str]) -> None:
        """Watches the policy's files for edits, and `folders` for entries that are removed.

        Where there is no `LossTrigger`, their subfolders are watched too.
        """
        followed, self._policy = self._policy, {step for path in policy_files for step in _decisive(path)}
        self._folders = set(map(os.path.realpath, folders))
        for_policy = {os.path.dirname(step) for step in self._policy}
        self._watched = for_policy | self._folders
        # A watch ends when its folder is deleted, even though a new folder of that name often gets the same inode.
        deleted = {self._deleted.pop() for _ in range(len(self._deleted))}
        wanted = set()
        for folder in self._watched:
            with suppress(OSError):
                wanted.add((folder, _inode(folder)))
        for gone in [key for key in self._watches if key not in wanted or key[0] in deleted]:
            if watch := self._watches.pop(gone):
                with suppress(KeyError, OSError):
                    self._observer.unschedule(watch)
        for added in wanted - set(self._watches):
            self._watches[added] = self._schedule(added[0])
            # It may have changed between being read and being watched.
            self._on_edit(0) if added[0] in for_policy else self._on_loss(None)
        if self._policy - followed:  # the same goes for a new file in a folder that was watched already
            self._on_edit(0)

    def _schedule(self, folder: str) -> ObservedWatch | None:
        try:
            with needing_a_thread():
                return self._observer.schedule(
                    self,
                    folder,
                    recursive=folder in self._folders and sys.platform != "linux",
                    event_filter=_EVENTS,
                )
        except OSError as error:
            if error.errno == errno.EAGAIN:  # it may pass, and the watcher tries again
                raise
            self._reporter.warning(
                "can't watch a folder; changes there wait for the resync", path=folder, error=str(error)
            )
            return None

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        paths = {source := os.fsdecode(event.src_path), os.fsdecode(event.dest_path)}
        if event.event_type == "deleted" and source in self._watched:
            self._deleted.add(source)
            self._on_loss(None)
        if paths & self._policy:
            is_open = event.event_type == "modified" or (event.event_type == "created" and _is_empty(event))
            self._on_edit(_WHILE_OPEN if is_open else _AFTER_SAVE)
        elif event.event_type in ("deleted", "moved") and not os.path.basename(source).startswith(".new-"):
            self._on_loss(source)

    def close(self) -> None:
        self._observer.stop()
        self._observer.join()


def _is_empty(event: events.FileSystemEvent) -> bool:
    """A file that appears whole was moved or linked in, and no closing will follow."""
    with suppress(OSError):
        return not event.is_directory and os.path.getsize(event.src_path) == 0
    return False
