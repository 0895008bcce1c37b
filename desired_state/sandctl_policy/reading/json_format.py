"""JSON and JSON5. The libraries report no line for a value and no repeated key, and `json5` takes
seconds on a large file. So the structure is scanned here, and they decode the scalars.
"""

import json
import re
import unicodedata
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn

from sandctl_policy.errors import Fault, PolicyError, key_only
from sandctl_policy.reading.limits import check_depth
from sandctl_policy.tree import Node, Source

_BLANK = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_GAP = re.compile(rf"(?:[{_BLANK}]+|//[^\n\u2028\u2029]*|/\*.*?\*/)*+", re.DOTALL)
_TOKEN = re.compile(
    r"""[{}\[\]:,]|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[^{}\[\]:,"'/""" + _BLANK + "]+", re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|0[0-9]|.)", re.DOTALL)
_KEY_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")
_LETTERS = ("Lu", "Ll", "Lt", "Lm", "Lo", "Nl")
_AFTER_A_LETTER = (*_LETTERS, "Mn", "Mc", "Nd", "Pc")
_LONGEST_NUMBER = 100
_QUOTES = ('"', "'")


def parse_json(text: str, path: str, depth: int, warnings: list[Fault]) -> Node | None:
    """None for a file that holds only blanks and comments."""
    scanner = _Scanner(text, path, warnings)
    if not scanner.token:
        return None
    root = scanner.value(depth)
    if scanner.token:
        scanner.fail("the end of the file")
    return root


@lru_cache(maxsize=1024)
def _decode(token: str) -> Any:
    try:
        return json.loads(token)
    except ValueError:
        import json5  # slow to import, and most files never need it

        return json5.loads(token)


def _unescaped(text: str, escape: re.Pattern[str]) -> str:
    """One escape at a time, since `json5` takes minutes over a long string."""
    if "\\" not in text:
        return text
    text = escape.sub(lambda found: _decode(f'"{found[0]}"'), text)
    # An escaped surrogate pair is still two halves.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _is_identifier(name: str) -> bool:
    def fits(character: str, extras: str, categories: tuple[str, ...]) -> bool:
        return character in extras or unicodedata.category(character) in categories

    return (
        name != ""
        and fits(name[0], "$_", _LETTERS)
        and all(fits(character, "$\u200c\u200d", _AFTER_A_LETTER) for character in name[1:])
    )


class _Scanner:
    def __init__(self, text: str, path: str, warnings: list[Fault]) -> None:
        self._text = text
        self._path = path
        self._warnings = warnings
        self._start = 0
        self._line = 1
        self.token = ""
        self._advance()

    def _advance(self) -> None:
        gap = _GAP.match(self._text, self._start + len(self.token))
        assert gap is not None  # it matches the empty string
        self._line += self._text.count("\n", self._start, gap.end())
        self._start = gap.end()
        token = _TOKEN.match(self._text, self._start)
        if token is None and self._start < len(self._text):
            self.fail("the quote or comment that starts here to be closed")
        self.token = token[0] if token else ""

    def fail(self, expected: str) -> NoReturn:
        # The text found is left out: it could be a secret.
        column = self._start - self._text.rfind("\n", 0, self._start)
        where = f"at column {column}" if self._start < len(self._text) else "before the file ends"
        raise PolicyError.at(Source(self._path, self._line), f"not valid JSON5: expected {expected} {where}")

    def value(self, depth: int) -> Node:
        source = Source(self._path, self._line)
        if self.token not in ("{", "["):
            text = self.token
            return Node(self._scalar(), source, text)
        check_depth(depth + 1, source)
        closer = "}" if self.token == "{" else "]"
        members: dict[str, Node] = {}
        items: list[Node] = []
        self._advance()
        while self.token != closer:
            if closer == "}":
                self._member(members, depth + 1)
            else:
                items.append(self.value(depth + 1))
            if self.token == ",":
                self._advance()
            elif self.token != closer:
                self.fail(f"a comma or {closer}")
        self._advance()
        return Node(members if closer == "}" else items, source)

    def _member(self, members: dict[str, Node], depth: int) -> None:
        source = Source(self._path, self._line)
        name = self._key()
        if self.token != ":":
            self.fail("a colon")
        self._advance()
        if name in members:
            first = members[name].source.line
            self._warnings.append(
                Fault(source, f"{key_only(name)} is given twice; this one replaces that on line {first}")
            )
        members[name] = replace(self.value(depth), source=source)

    def _key(self) -> str:
        if self.token.startswith(_QUOTES):
            return self._string()
        name = _unescaped(self.token, _KEY_ESCAPE)
        if not _is_identifier(name):
            self.fail("a key")
        self._advance()
        return name

    def _string(self) -> str:
        try:
            text = _unescaped(self.token[1:-1], _ESCAPE)
        except ValueError:
            self.fail("only valid escapes (a backslash itself is \\\\) in the text")
        self._advance()
        return text

    def _scalar(self) -> Any:
        if self.token.startswith(_QUOTES):
            return self._string()
        if len(self.token) > _LONGEST_NUMBER:
            self.fail(f"a number of at most {_LONGEST_NUMBER} digits, or text in quotes")
        try:
            value = _decode(self.token)
        except ValueError:
            self.fail("a value (text needs quotes)")
        self._advance()
        return value
