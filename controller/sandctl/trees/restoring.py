"""The steps that make a tree like a listing. Working them out changes nothing."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from sandctl.trees.inside.entries import EXCLUDED, FILE, FOLDER, Entry, Refusal, Rules
from sandctl.trees.inside.writing import MAKE_FOLDER, PUT, REMOVE, REMOVE_FOLDER, SETTLE, Step
from sandctl.trees.listing import Listing, comparable
from sandctl.trees.progress import Progress
from sandctl.trees.tree import Tree
from sandctl_policy.paths import within

Chunks = Callable[[Entry], Iterator[bytes]]
Change = tuple[Step, Entry | None]
"""A step, and the file or link that it replaces or removes."""


@dataclass
class _Open:
    """A folder whose contents are being gone through."""

    path: str
    now: Entry | None
    wanted: Entry | None
    is_chosen: bool
    is_touched: bool = False
    holds_excluded: bool = False


@dataclass(frozen=True)
class Restoration:
    """Restores `paths`, or everything if there are none. Files get their former owners back only under `owned`."""

    now: Listing
    wanted: Listing
    rules: Rules
    paths: Collection[str] = ()
    owned: str | None = None

    def changes(self) -> Iterator[Change]:
        folders: list[_Open] = []
        # The first name of each hard-linked file, and whether that file is written anew.
        first_names: dict[str, bool] = {}
        for now, wanted in comparable(self.now, self.wanted, self.rules):
            entry = now or wanted
            assert entry is not None
            while folders and not entry.path.startswith(f"{folders[-1].path}/"):
                yield from self._leave(folders, first_names)
            is_chosen = not self.paths or any(within(entry.path, path) for path in self.paths)
            is_on_the_way = (
                wanted and wanted.kind == FOLDER and any(within(p, entry.path) for p in self.paths)
            )
            if entry.kind == EXCLUDED or not (is_chosen or is_on_the_way):
                if is_chosen and wanted and wanted.kind != EXCLUDED:
                    raise Refusal(
                        f"{entry.path} was a file then, and is now a folder that is excluded; move it away"
                    )
                for folder in folders if now else ():
                    folder.holds_excluded = True
                continue
            was_folder, is_folder = (one is not None and one.kind == FOLDER for one in (now, wanted))
            if is_folder and not was_folder:
                assert wanted is not None
                yield self._change(folders, MAKE_FOLDER, wanted, now)
            if was_folder or is_folder:
                folders.append(_Open(entry.path, now if was_folder else None, wanted, is_chosen))
            elif wanted and wanted.kind != EXCLUDED:
                yield from self._put(folders, now, wanted, first_names)
            else:
                yield self._change(folders, REMOVE, entry, now)
        while folders:
            yield from self._leave(folders, first_names)

    def _change(self, folders: list[_Open], verb: str, entry: Entry, lost: Entry | None) -> Change:
        folders[-1].is_touched = True
        if not (self.owned and within(entry.path, self.owned)):
            entry = entry._replace(uid=-1, gid=-1)
        return Step(verb, entry, lost.mtime if lost else None), lost

    def _put(
        self, folders: list[_Open], now: Entry | None, wanted: Entry, first_names: dict[str, bool]
    ) -> Iterator[Change]:
        first = wanted.first_name
        if first and first not in first_names:  # its first name is excluded, or was not asked for
            wanted, first = wanted._replace(target=""), None
        is_written = now is None or _essence(now) != _essence(wanted) or bool(first and first_names[first])
        if wanted.kind == FILE and wanted.target == wanted.path:
            first_names[wanted.path] = is_written
        if is_written:
            yield self._change(folders, PUT, wanted, now)

    def _leave(self, folders: list[_Open], first_names: dict[str, bool]) -> Iterator[Change]:
        left = folders.pop()
        now, wanted = left.now, left.wanted
        if wanted and wanted.kind == FOLDER:
            is_same = now and not left.is_touched and (now.mode, now.mtime) == (wanted.mode, wanted.mtime)
            if now is None or (left.is_chosen and not is_same):
                yield Step(SETTLE, wanted), None
        elif left.holds_excluded and wanted:
            raise Refusal(f"{left.path} was not a folder then, and now holds what is excluded; move it away")
        elif now and not left.holds_excluded:
            yield self._change(folders, REMOVE_FOLDER, now, None)
            if wanted:
                yield from self._put(folders, None, wanted, first_names)

    def carry_out(self, tree: Tree, chunks: Chunks, progress: Progress) -> None:
        def steps() -> Iterator[Step | bytes]:
            for step, _ in self.changes():
                yield step._replace(entry=step.entry._replace(content=""))
                progress.tick(step.verb == PUT)
                for data in chunks(step.entry) if step.verb == PUT else ():
                    progress.tick(0, len(data))
                    yield data

        progress.begin("writing")
        tree.change(steps())


def _essence(entry: Entry) -> tuple[object, ...]:
    target = entry.first_name if entry.kind == FILE else entry.target
    return entry.kind, entry.mode, entry.mtime, entry.size, entry.content, target
