"""JSON and JSON5. The libraries report no line for a value and no repeated key, and `json5` takes
seconds on a large file. So the structure is scanned here, and they decode the scalars.
"""

import json
import re
from dataclasses import replace
from typing import Any, NoReturn

from sandctl_policy.errors import Fault, PolicyError
from sandctl_policy.reading.limits import check_depth
from sandctl_policy.tree import Node, Source

_GAP = re.compile(r"(?:[\s\ufeff]+|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_TOKEN = re.compile(r"""[{}\[\]:,]|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[^\s{}\[\]:,"'/]+""", re.DOTALL)
_BARE_KEY = re.compile(r"(?!\d)(?:[\w$]|\\u[0-9a-fA-F]{4})+")
_PUNCTUATION = ("{", "}", "[", "]", ":", ",", "")


def parse_json(text: str, path: str, depth: int, warnings: list[Fault]) -> Node | None:
    """None for a file that holds only blanks and comments."""
    scanner = _Scanner(text, path, warnings)
    if not scanner.token:
        return None
    root = scanner.value(depth)
    if scanner.token:
        scanner.fail("the end of the file")
    return root


def _decode(token: str) -> Any:
    try:
        return json.loads(token)
    except ValueError:
        if token[0] == "'" and "\\" not in token:
            return token[1:-1]
    import json5  # slow to import, and most files never need it

    value = json5.loads(token)
    # It leaves an escaped surrogate pair as two halves.
    return value.encode("utf-16", "surrogatepass").decode("utf-16") if isinstance(value, str) else value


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
            return Node(self._scalar(text, "a value (text needs quotes)"), source, text)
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
        quoted = f'"{self.token}"' if _BARE_KEY.fullmatch(self.token) else self.token
        if not quoted.startswith(('"', "'")):
            self.fail("a key")
        name = self._scalar(quoted, "a key")
        if self.token != ":":
            self.fail("a colon")
        self._advance()
        if name in members:
            first = members[name].source.line
            self._warnings.append(
                Fault(source, f"{name} is given twice; this one replaces that on line {first}")
            )
        members[name] = replace(self.value(depth), source=source)

    def _scalar(self, token: str, expected: str) -> Any:
        if token in _PUNCTUATION:
            self.fail(expected)
        try:
            value = _decode(token)
        except ValueError:
            self.fail(expected)
        self._advance()
        return value
