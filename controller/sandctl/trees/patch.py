"""A workspace's changes in the form that `git apply` takes."""

import base64
import difflib
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sandctl.trees.inside.entries import FOLDER, LINK, Entry, Refusal
from sandctl.trees.listing import Pair
from sandctl.trees.restoring import Chunks
from sandctl.trees.tree import WORKSPACE

_LARGEST_FILE = 64 * 1024**2
# Comparing lines can take time that grows with their square. Past this, the part that differs is given whole.
_MOST_COMPARED = 5000
_CONTEXT, _BINARY_LINE = 3, 52
_ABSENT = b"0" * 40


@dataclass(frozen=True)
class _Side:
    mode: bytes
    data: bytes

    @property
    def blob(self) -> bytes:
        named = b"blob %d\0%s" % (len(self.data), self.data)
        return hashlib.sha1(named, usedforsecurity=False).hexdigest().encode()


def patch(pairs: Iterable[Pair], chunks: Chunks) -> Iterator[bytes]:
    """git keeps no folders, and no mode but whether a file can be run. It refuses any path through a `.git`."""
    for pair in pairs:
        root, *names = next(filter(None, pair)).path.split("/")
        if root != WORKSPACE or ".git" in map(str.lower, names):
            continue
        path, (old, new) = os.fsencode("/".join(names)), (_side(entry, chunks) for entry in pair)
        if old and new and (old.mode == b"120000") != (new.mode == b"120000"):
            yield from (*_file(path, old, None), *_file(path, None, new))
        elif old != new:
            yield from _file(path, old, new)


def _side(entry: Entry | None, chunks: Chunks) -> _Side | None:
    if entry is None or entry.kind == FOLDER:
        return None
    if entry.kind == LINK:
        return _Side(b"120000", os.fsencode(entry.target))
    if entry.size > _LARGEST_FILE:
        raise Refusal(f"{entry.path} is over {_LARGEST_FILE >> 20} MiB, which is too large for a patch")
    return _Side(b"100755" if entry.mode & 0o100 else b"100644", b"".join(chunks(entry)))


def _quoted(path: bytes) -> bytes:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda odd: b"\\%03o" % odd[0][0], path)
    return path if escaped == path and b" " not in path else b'"%s"' % escaped


def _file(path: bytes, old: _Side | None, new: _Side | None) -> Iterator[bytes]:
    source, target = _quoted(b"a/" + path), _quoted(b"b/" + path)
    yield b"diff --git %s %s\n" % (source, target)
    if old and new and old.mode != new.mode:
        yield b"old mode %s\nnew mode %s\n" % (old.mode, new.mode)
    elif new and not old:
        yield b"new file mode %s\n" % new.mode
    elif old and not new:
        yield b"deleted file mode %s\n" % old.mode
    before, after = (side.data if side else b"" for side in (old, new))
    if old and new and before == after:
        return
    kept_mode = b" " + old.mode if old and new and old.mode == new.mode else b""
    yield b"index %s..%s%s\n" % (old.blob if old else _ABSENT, new.blob if new else _ABSENT, kept_mode)
    if b"\0" in before or b"\0" in after:
        yield b"GIT binary patch\n" + _literal(after) + _literal(before)
    elif before != after:
        yield b"--- %s\n+++ %s\n" % (source if old else b"/dev/null", target if new else b"/dev/null")
        yield from _hunks(io.BytesIO(before).readlines(), io.BytesIO(after).readlines())


def _literal(data: bytes) -> bytes:
    packed, lines = zlib.compress(data), []
    for at in range(0, len(packed), _BINARY_LINE):
        size = len(part := packed[at : at + _BINARY_LINE])
        letter = ord("A") + size - 1 if size <= 26 else ord("a") + size - 27
        lines.append(b"%c%s\n" % (letter, base64.b85encode(part, pad=True)))
    return b"literal %d\n%s\n" % (len(data), b"".join(lines))


class _Lines(difflib.SequenceMatcher[bytes]):
    """Skips the lines that both sides share at the start and at the end, and compares the rest."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new = self._old, self._new
        start = _shared(old, new)
        end = _shared(reversed(old[start:]), reversed(new[start:]))
        middles = old[start : len(old) - end], new[start : len(new) - end]
        is_short = min(map(len, middles)) <= _MOST_COMPARED
        found = difflib.SequenceMatcher(None, *middles).get_matching_blocks() if is_short else []
        blocks = [
            (0, 0, start),
            *((a + start, b + start, n) for a, b, n in found),
            (len(old) - end, len(new) - end, end),
        ]
        return [
            *(difflib.Match(*block) for block in blocks if block[2]),
            difflib.Match(len(old), len(new), 0),
        ]


def _shared(old: Iterable[bytes], new: Iterable[bytes]) -> int:
    count = 0
    for one, other in zip(old, new, strict=False):
        if one != other:
            break
        count += 1
    return count


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for group in _Lines(old, new).get_grouped_opcodes(_CONTEXT):
        yield b"@@ -%s +%s @@\n" % (_span(group[0][1], group[-1][2]), _span(group[0][3], group[-1][4]))
        for tag, start, end, new_start, new_end in group:
            yield _marked(b" " if tag == "equal" else b"-", old[start:end])
            if tag != "equal":
                yield _marked(b"+", new[new_start:new_end])


def _span(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: list[bytes]) -> bytes:
    text = b"".join(mark + line for line in lines)
    return text if text.endswith(b"\n") or not text else text + b"\n\\ No newline at end of file\n"
