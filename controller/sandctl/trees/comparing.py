"""What differs between two listings."""

from collections.abc import Iterator

from sandctl.trees.inside.entries import EXCLUDED, FOLDER, LINK, Entry, Rules
from sandctl.trees.listing import Listing, Pair, comparable


def _essence(entry: Entry | None) -> object:
    return entry and (entry.kind, entry.mode, entry.content, entry.target if entry.kind == LINK else "")


def differing(old: Listing, new: Listing, rules: Rules) -> Iterator[Pair]:
    """The entries that differ in content, kind or mode. A change of time alone does not count."""
    for pair in comparable(old, new, rules):
        one, other = (None if side and side.kind == EXCLUDED else side for side in pair)
        entry = one or other
        if entry and "/" in entry.path and _essence(one) != _essence(other):
            yield one, other


def to_report(pairs: Iterator[Pair]) -> Iterator[tuple[str, Entry | None, Entry | None]]:
    """A folder that was added or removed is reported through its files, and by its own name only if it was empty."""
    waiting: tuple[str, Entry | None, Entry | None] | None = None
    for old, new in pairs:
        entry = old or new
        assert entry is not None
        if waiting and not entry.path.startswith(f"{waiting[0]}/"):
            yield waiting
        waiting = (entry.path, old, new) if entry.kind == FOLDER and not (old and new) else None
        if waiting is None:
            yield entry.path, old, new
    if waiting:
        yield waiting
