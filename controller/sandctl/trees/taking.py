"""Reads a tree as it is now. Only files that have changed since an earlier listing are opened."""

from collections.abc import Callable, Iterator
from itertools import islice

from sandctl.trees.inside.entries import FILE, FOLDER, Entry, Rules
from sandctl.trees.listing import Listing, packed, paired, stamp_of, unpacked
from sandctl.trees.progress import Progress
from sandctl.trees.tree import Tree

BATCH = 1000
"""How many files are asked for at once, since each round trip to a container may be slow."""


def scanned(tree: Tree, rules: Rules, progress: Progress) -> Listing:
    """Lists the tree without reading any file, so that one that is past a limit is refused early."""

    def counted() -> Iterator[Entry]:
        for entry in tree.scan(rules):
            progress.tick(1)
            yield entry

    progress.begin("listing")
    return Listing.of(counted())


def with_contents(
    tree: Tree, found: Listing, earlier: Listing, put: Callable[[bytes], str], progress: Progress
) -> Listing:
    """`put` is given each chunk that is read, and returns its digest."""
    known = {stamp: page for page in earlier.pages if (stamp := stamp_of(page))}
    pages = [known.get(stamp_of(page) or b"", b"") for page in found.pages]
    changed, kept, size = [at for at, page in enumerate(pages) if not page], set(pages), found.size
    pairs = paired(
        Listing([found.pages[at] for at in changed], 0),
        Listing([p for p in earlier.pages if p not in kept], 0),
    )
    entries = _all_read(tree, (_carried(entry, before) for entry, before in pairs if entry), put, progress)
    progress.begin("reading")
    for at in changed:
        listed = unpacked(found.pages[at])
        pages[at] = packed(read := list(filter(None, islice(entries, len(listed)))))
        size += sum(entry.size for entry in read) - sum(entry.size for entry in listed)
    next(entries, None)
    return Listing(pages, size)


def _all_read(
    tree: Tree, entries: Iterator[Entry], put: Callable[[bytes], str], progress: Progress
) -> Iterator[Entry | None]:
    """None stands for a file that has gone."""
    while batch := list(islice(entries, BATCH)):
        unread = [(entry.path, entry.size) for entry in batch if _is_unread(entry)]
        answers = tree.read(unread) if unread else iter(())
        for entry in batch:
            yield _read(entry, answers, put, progress) if _is_unread(entry) else entry
        next(answers, None)


def _is_unread(entry: Entry) -> bool:
    return entry.kind == FILE and entry.size > 0 and not entry.content


def _carried(entry: Entry, before: Entry | None) -> Entry:
    is_same = (
        before
        and entry.stamp
        and (entry.stamp, entry.size, entry.mtime) == (before.stamp, before.size, before.mtime)
    )
    return Entry._make((*entry[:-1], before.content)) if before and is_same else entry


def _read(
    entry: Entry, answers: Iterator[bytes | bool], put: Callable[[bytes], str], progress: Progress
) -> Entry | None:
    digests, size = [], 0
    while isinstance(data := next(answers), bytes):
        digests.append(put(data))
        size += len(data)
        progress.tick(0, len(data))
    progress.tick(1)
    return entry._replace(size=size, content="".join(digests)) if data else None


def are_alike(one: Listing, other: Listing) -> bool:
    """A folder's time does not count, since a file that came and went changes it."""

    def essence(entry: Entry | None) -> object:
        return entry and (
            entry.kind,
            entry.mode,
            entry.kind == FOLDER or entry.mtime,
            entry.target,
            entry.content,
        )

    return one.pages == other.pages or all(essence(a) == essence(b) for a, b in paired(one, other))
