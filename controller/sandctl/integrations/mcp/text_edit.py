"""Edits text as a model writes it: `\\n` stands for any line end, and byte order marks and encodings are ignored."""

import codecs
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain

from sandctl.errors import ToolError

_MARK = "\ufeff"
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_CONVERT = "convert it with `iconv` through `exec`"


class TextFile:
    """It keeps every byte that an edit does not name, even those that are not UTF-8."""

    def __init__(self, path: str, content: bytes) -> None:
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ToolError(f"{path} is not UTF-8 text, but UTF-16 or UTF-32; {_CONVERT}")
        if b"\0" in content:
            raise ToolError(f"{path} is not UTF-8 text, since it holds NUL bytes; look at it with `exec`")
        self._path = path
        self._text = content.decode(errors="surrogateescape")
        self.is_utf8 = not _STRAY_BYTE.search(self._text)

    def lines(self) -> list[str]:
        """As `grep -n` counts them, with their ends."""
        return re.findall(r"[^\n]*\n|[^\n]+", _STRAY_BYTE.sub("\ufffd", self._text))

    def edited(self, old: str, new: str, *, everywhere: bool) -> tuple[bytes, int]:
        """The new content, and the number of replacements."""
        if not self.is_utf8 and not (old + new).isascii():
            raise ToolError(
                f"{self._path} is not UTF-8 text, so oldText and newText can hold only ASCII; "
                f"leave the other characters out of both, or {_CONVERT}"
            )
        if _is_meant_to_the_letter(old, new):
            self._check(kept := self._text.split(old), old, everywhere)
            return new.join(kept).encode(errors="surrogateescape"), len(kept) - 1
        if "\r\n" in old:
            old, new = _plain(old), _plain(new)
        if old.startswith(_MARK) and self._text.startswith(_MARK):
            new = _MARK + new.removeprefix(_MARK)
        line_end = re.compile(r"\r?\n" if "\n" in self._text else r"\r")
        plain, ends = line_end.sub("\n", self._text), line_end.findall(self._text)
        kept = plain.split(old)
        # A last line is often quoted with an end that it does not have.
        if len(kept) == 1 and old.strip() and old.endswith("\n") and plain.endswith(old[:-1]):
            old, new = old[:-1], re.sub(r"\r?\n\Z", "", new)
            kept = [plain.removesuffix(old), ""]
        self._check(kept, old, everywhere)
        return "".join(_spliced(kept, ends, old, new)).encode(errors="surrogateescape"), len(kept) - 1

    def _check(self, kept: list[str], old: str, everywhere: bool) -> None:
        """`kept` is what lies around the matches."""
        if not (count := len(kept) - 1):
            raise ToolError(
                f"oldText is not in {self._path}; read it again, and match its whitespace exactly"
            )
        if count > 1 and not everywhere:
            raise ToolError(
                f"oldText is in {self._path} {count} times; give more of its surroundings, or set replaceAll"
            )
        # In Shift JIS, GBK and Big5, the later bytes of a character can pass for ASCII from `0` up.
        if not self.is_utf8 and old >= "0" and not all(before[-1:].isascii() for before in kept[:-1]):
            raise ToolError(
                f"{self._path} is not UTF-8 text, and oldText may begin inside one of its characters; "
                f"begin it elsewhere, or {_CONVERT}"
            )


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n")


def _is_meant_to_the_letter(old: str, new: str) -> bool:
    """Whether to match the text byte for byte, because the edit is about carriage returns or the byte order mark."""
    changes_only_ends = "\r" in old and old != new and _plain(old) == _plain(new)
    return changes_only_ends or "\r" in _plain(old) or old == _MARK + new


def _spliced(kept: list[str], ends: list[str], old: str, new: str) -> Iterator[str]:
    """`kept` and `old` have `\\n` where the file has its `ends`."""
    line, spanned = 0, old.count("\n")
    for number, piece in enumerate(kept):
        if number:
            # Text within one line takes that line's end, or on a last line with none, the end before it.
            own = ends[line : line + max(spanned, 1)] or ends[-1:] or ["\n"]
            yield _with_ends(new, _ends_for(new, old, own))
            line += spanned
        yield _with_ends(piece, ends[line : (line := line + piece.count("\n"))])


def _ends_for(new: str, old: str, own: list[str]) -> list[str]:
    """Where ends are mixed, a line that stays keeps its own, and any other takes that of the line in its place."""
    before, after = old.split("\n")[:-1], new.split("\n")[:-1]
    staying = defaultdict[str, deque[str]](deque)
    if len(before) != len(after):
        for text, end in zip(before, own, strict=False):
            staying[text].append(end)
    ends = []
    for number, text in enumerate(after):
        end = staying[text].popleft() if staying[text] else own[min(number, len(own) - 1)]
        ends.append("\n" if text.endswith("\r") else end)  # newText may spell a CRLF out
    return ends


def _with_ends(text: str, ends: list[str]) -> str:
    return "".join(chain.from_iterable(zip(text.split("\n"), [*ends, ""], strict=True)))
