"""Which methods and paths a credential may be sent with."""

import re
import unicodedata
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

_RULE = re.compile(r"(?:([A-Za-z-]+|\*)\s+)?(/[^\s?#]*)|([A-Za-z-]+)")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND", "REPORT", "QUERY", "*")
_EXPECTED = 'expected a method and a path, such as "POST /v1/**", with no host or query'
_ANY_PATH = "/**"
# Servers differ on what each of these means.
_READ_TWO_WAYS = re.compile(r"[/\\;%?#\x00-\x1f\x7f\ufffd]|^[. ]+$")


def _segments(path: str) -> list[str] | None:
    """The path's segments, or None if a server could read it as a different path."""
    segments = [unquote(segment) for segment in path.split("/")[1:]]
    is_unclear = any(_READ_TWO_WAYS.search(unicodedata.normalize("NFKC", segment)) for segment in segments)
    return None if is_unclear or "" in segments[:-1] else segments


@dataclass(frozen=True)
class RequestRule:
    """In `path`, `*` stands for part of one segment, and a final `**` for all that follow."""

    method: str
    path: str

    @classmethod
    def parse(cls, text: str) -> "RequestRule":
        if not (found := _RULE.fullmatch(text.strip())):
            raise ValueError(_EXPECTED)
        rule = cls((found[1] or found[3] or "*").upper(), found[2] or _ANY_PATH)
        if rule.method not in _METHODS:
            raise ValueError(f"expected one of the methods {', '.join(_METHODS)}, and then a path")
        if "**" in rule.path.removesuffix(_ANY_PATH):
            raise ValueError("expected ** only at the end, as in /v1/**; for one segment, write *")
        if _segments(rule.path) is None:
            raise ValueError("expected a plain path, with no .., //, ; or encoded slash")
        return rule

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def matches(self, method: str, target: str) -> bool:
        if self.method not in ("*", method):
            return False
        if self.path == _ANY_PATH:
            return True
        wanted, given = _segments(self.path) or [], _segments(target.partition("?")[0])
        if given is not None and wanted[-1] == "**":
            wanted, given = wanted[:-1], given[: len(wanted) - 1]
        return (
            given is not None
            and len(given) == len(wanted)
            and all(
                fnmatchcase(one, rule.replace("[", "[[]")) for one, rule in zip(given, wanted, strict=True)
            )
        )
