"""Takes a sandbox's snapshots, compares them, and goes back to one."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from sandctl.errors import InvalidArgument, StorageError
from sandctl.reconcile.contents.reach import Access, Files
from sandctl.store.notes import SnapshotNote
from sandctl.trees.comparing import differing, to_report
from sandctl.trees.inside.entries import EXCLUDED, Entry, Refusal, Rules
from sandctl.trees.inside.writing import PUT
from sandctl.trees.listing import Listing
from sandctl.trees.patch import patch
from sandctl.trees.restoring import Restoration
from sandctl.trees.results import FileChange, Snapshot
from sandctl.trees.store import Damaged, Store, digest_of, digests_in, footprint, open_store, scratch_store
from sandctl.trees.taking import are_alike, scanned, with_contents
from sandctl.trees.tree import WORKSPACE
from sandctl_policy.paths import within
from sandctl_policy.units import format_size


class Snapshots:
    """One sandbox's snapshots. Each call needs a new `Access`, unless it is given the `Files`."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._key, self._layout, self._progress = access.key, access.layout, access.progress
        self._state, self._clock = access.context.state, access.context.clock
        self._began = time.monotonic()

    def _open(self, *, to_add: bool) -> Store:
        self._access.lock()
        path, most = self._state.notes.store_of(self._key), self._layout.target.settings["snapshots.maxSize"]
        return self._access.held.enter_context(open_store(path, most, to_add=to_add))

    @cached_property
    def store(self) -> Store:
        """The store, which is empty if it has no file yet. To add to it, call `open_to_add` first."""
        return self._open(to_add=False)

    def open_to_add(self) -> Store:
        self.store = self._open(to_add=True)
        return self.store

    def record(self, name: str, reason: str) -> None:
        took = time.monotonic() - self._began
        self._state.events.add(self._clock.now(), "action", self._key, name, "done", took, reason)

    def note(self, *, looked: bool) -> None:
        store, before = self.store, self._state.notes.snapshots(self._key)
        now = SnapshotNote(len(store.snapshots()), len(store.expendable()), store.size, self._clock.now())
        self._state.notes.write(
            self._key, now if looked else replace(now, looked_at=before.looked_at, error=before.error)
        )

    def _latest(self) -> Listing:
        with suppress(Damaged):  # then every file is read again, which mends what is still there
            for latest in self.store.snapshots()[-1:]:
                return self.store.listing(latest)
        return Listing([], 0)

    def _scan(self, files: Files, rules: Rules) -> Listing:
        try:
            return scanned(files.tree, rules, self._progress)
        except Refusal as refusal:
            fix = "; delete that, or add it to snapshots.exclude" * (" over " in str(refusal))
            raise Refusal(f"{refusal}{fix}") from None

    def _read(self, files: Files, rules: Rules, earlier: Listing) -> Listing:
        """Reads the files into the store. Call it within the store's `changing`."""
        self.store.require_fit((found := self._scan(files, rules)).size)
        return with_contents(files.tree, found, earlier, self.store.put, self._progress)

    def take(self, name: str | None = None) -> Snapshot:
        files, store = self._access.files("read"), self.open_to_add()
        if name and any(name == other.name for other in store.snapshots()):
            raise StorageError(
                f"{self._key} has a snapshot named {name}; choose another name, or remove it with `sandctl snapshot rm`"
            )
        made = self.take_from(files, self._layout.for_snapshots, name, "asked for")
        self.expire()
        return made

    def take_from(self, files: Files, rules: Rules, name: str | None, reason: str) -> Snapshot:
        with self.store.changing():
            listing = self._read(files, rules, self._latest())
            made = self.store.add(listing, self._clock.now(), name, self._layout.project)
        self._taken(made, reason)
        return made

    def take_if_changed(self) -> bool:
        files, store = self._access.files("read"), self.open_to_add()
        with store.changing():
            listing = self._read(files, self._layout.for_snapshots, latest := self._latest())
            if are_alike(latest, listing):
                store.abandon()
                self.note(looked=True)
                return False
            made = store.add(listing, self._clock.now(), None, self._layout.project)
        self._taken(made, "snapshots.every")
        self.expire()
        return True

    def _taken(self, made: Snapshot, reason: str) -> None:
        self.note(looked=True)
        self.record("create snapshot", f"{made.id}: {reason}")

    def expire(self) -> None:
        if (keep := self._layout.target.schedule.keep) and (oldest := self.store.expendable()[:-keep]):
            self._remove(oldest, f"snapshots.keep is {keep}")
        self.note(looked=False)

    def remove(self, wanted: Sequence[str]) -> list[Snapshot]:
        self._remove(found := list(dict.fromkeys(map(self.store.find, wanted))), "asked for")
        self.note(looked=False)
        return found

    def _remove(self, snapshots: list[Snapshot], reason: str) -> None:
        self.store.remove(snapshots)
        self.record("prune snapshot", f"{', '.join(one.id for one in snapshots[:10])}: {reason}")

    def _sides(self, old: str, new: str | None, put: Callable[[bytes], str]) -> tuple[Listing, Listing]:
        files = self._access.files("read") if new is None else None
        before = self.store.listing(self.store.find(old))
        if files is None:
            return before, self.store.listing(self.store.find(new or ""))
        found = self._scan(files, self._layout.for_snapshots)
        return before, with_contents(files.tree, found, self._latest(), put, self._progress)

    def diff(self, old: str, new: str | None) -> list[FileChange]:
        """With no `new`, it compares `old` with the files as they are now."""
        pairs = differing(*self._sides(old, new, digest_of), self._layout.for_snapshots)
        changes = (
            FileChange(self._layout.absolute(path), "added" if not was else "changed" if now else "removed")
            for path, was, now in to_report(pairs)
        )
        return sorted(changes, key=lambda change: change.path)

    def patch(self, old: str, new: str | None) -> bytes:
        with scratch_store(self._state.folder) as (fresh, _):

            def chunks(entry: Entry) -> Iterator[bytes]:
                self._progress.tick(1)
                return (
                    (fresh if fresh.has(one) else self.store).get(one) for one in digests_in(entry.content)
                )

            pairs = differing(*self._sides(old, new, fresh.put), self._layout.for_snapshots)
            self._progress.begin("comparing")
            return b"".join(patch(pairs, chunks))

    def restore(self, wanted: str, paths: Sequence[str]) -> Snapshot:
        """Restores the absolute `paths`, or everything if there are none. Returns a snapshot of what it replaced."""
        chosen = list(map(self._layout.listed, paths))
        files, store = self._access.files("write"), self.open_to_add()
        listing = store.listing(snapshot := store.find(wanted))
        self._require_same_workspace(snapshot, listing, chosen)
        with store.changing():
            restoration = self._restoration(files, listing, chosen, self._latest())
            if not self._is_undoable(restoration):
                restoration = self._restoration(files, listing, chosen, Listing([], 0))
            self._require_sound(restoration)
            undo = store.add(restoration.now, self._clock.now(), None, self._layout.project)
            store.hold([snapshot, undo])
        self._taken(undo, f"before restoring {snapshot.id}")
        try:
            restoration.carry_out(files.tree, store.chunks, self._progress)
        except Refusal as refusal:
            raise Refusal(f"{refusal}. Run it again, or go back with snapshot {undo.id}") from None
        except BaseException:
            fix = f"run it again, or go back with snapshot {undo.id}"
            self._access.context.reporter.warning("the restore was cut short", sandbox=self._key, fix=fix)
            raise
        store.let_go()
        self.note(looked=False)
        self.record("restore snapshot", snapshot.id)
        return undo

    def _restoration(self, files: Files, wanted: Listing, chosen: list[str], earlier: Listing) -> Restoration:
        rules = self._layout.for_snapshots
        now = self._read(files, rules, earlier)
        unknown = set(chosen)
        for entry in (entry for listing in (now, wanted) if chosen for entry in listing):
            if entry.kind == EXCLUDED and (hidden := [path for path in chosen if within(path, entry.path)]):
                raise Refusal(f"{self._layout.absolute(hidden[0])} is excluded from snapshots, or is a mount")
            unknown.discard(entry.path)
        if unknown:
            raise InvalidArgument(
                f"there is no {self._layout.absolute(min(unknown))}, in that snapshot or now"
            )
        return Restoration(now, wanted, rules, chosen, WORKSPACE if self._layout.project else None)

    def _require_same_workspace(self, snapshot: Snapshot, listing: Listing, chosen: list[str]) -> None:
        then, now = self.store.project_of(snapshot), self._layout.project
        if (
            then != now
            and WORKSPACE in listing.roots
            and any(within(path, WORKSPACE) for path in chosen or [WORKSPACE])
        ):
            raise Refusal(
                f"its workspace was {then or 'private'} then, and is {now or 'private'} now. Restore only `~`, "
                "or get at the rest with `sandctl fork --snapshot`"
            )

    def _check(self, entry: Entry | None) -> None:
        for data in self.store.chunks(entry) if entry else ():
            self._progress.tick(0, len(data))

    def _is_undoable(self, restoration: Restoration) -> bool:
        """Whether the store has a sound copy of each file that will be replaced.

        Unchanged files were not read again, and their copies may have been damaged since.
        """
        self._progress.begin("checking")
        try:
            for _, lost in restoration.changes():
                self._check(lost)
        except Damaged:
            return False
        return True

    def _require_sound(self, restoration: Restoration) -> None:
        for step, _ in restoration.changes():
            self._check(step.entry if step.verb == PUT else None)
        if not (disk := self._layout.target.spec.disk):
            return
        private = tuple(f"{name}/" for name in self._layout.private)

        def size(entries: Iterable[Entry | None]) -> int:
            return footprint(entry for entry in entries if entry and entry.path.startswith(private))

        added = size(step.entry for step, _ in restoration.changes() if step.verb == PUT)
        growth = added - size(lost for _, lost in restoration.changes())
        if growth > 0 and growth + size(restoration.now) > disk:
            raise Refusal(
                f"its files would be more than disk ({format_size(disk)}); raise that, or restore fewer"
            )
