"""A parsed document in which every value remembers where it came from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

UNREAD = object()
"""The value in the place of an include that failed, and was reported."""

UNUSABLE = re.compile("[\0\ud800-\udfff]")
"""Characters that no path, variable or engine can take."""


@dataclass(frozen=True, slots=True)
class Source:
    """A line of a file, an environment variable, or (with neither) a built-in default."""

    file: str | None = None
    line: int | None = None
    key: str | None = None
    variable: str | None = None
    template: str | None = field(default=None, repr=False)  # the text before `${VAR}` was filled in

    @property
    def place(self) -> str:
        if self.file is None:
            return f"${self.variable}" if self.variable else ""
        return short_path(self.file) + (f":{self.line}" if self.line else "")

    def __str__(self) -> str:
        if self.file and self.variable:
            return f"{self.place} (${self.variable})"
        return self.place or ("the policy" if self.key else "default")

    def to_json(self) -> dict[str, object]:
        kind = "file" if self.file else "variable" if self.variable else "policy" if self.key else "default"
        known = {"file": self.file, "line": self.line, "key": self.key, "variable": self.variable}
        return {"source": kind, **{name: value for name, value in known.items() if value is not None}}


class Unresolved(str):
    """A value of any type that still holds an unset `${VAR}`. Only `diff` meets these."""


working_folder: ContextVar[str | None] = ContextVar("working_folder", default=None)
"""The working folder of another process, while this one runs a command for it."""


def short_path(path: str) -> str:
    """`path` relative to the working folder, where it lies inside it."""
    with suppress(OSError):
        return path.removeprefix((working_folder.get() or os.getcwd()).rstrip("/") + "/")
    return path


@dataclass(frozen=True, slots=True)
class Node:
    """`value` is a scalar, a list of nodes, or a dict of nodes."""

    value: Any = field(repr=False)  # it may be a secret
    source: Source = field(default_factory=Source)
    # A number or a boolean as it was typed, for keys that take a string.
    text: str | None = field(default=None, repr=False)

    def get(self, *path: str) -> Node | None:
        node: Node | None = self
        for name in path:
            node = node.value.get(name) if node is not None and isinstance(node.value, dict) else None
        return node

    def at(self, *path: str, default: Any = None) -> Any:
        """The plain value at `path`."""
        node = self.get(*path)
        return default if node is None else node.plain()

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: child.plain() for name, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def leaves(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Node]]:
        """Every value that is not a mapping, with its path."""
        if not isinstance(self.value, dict):
            yield path, self
            return
        for name, child in self.value.items():
            yield from child.leaves((*path, name))

    def dump(self) -> list[Any]:
        """A JSON form that `restore` reads back, sources included."""
        value, source = self.value, self.source
        if isinstance(value, dict):
            value = {name: child.dump() for name, child in value.items()}
        elif isinstance(value, list):
            value = [child.dump() for child in value]
        return [value, source.file, source.line, source.key, source.variable, source.template]

    @classmethod
    def restore(cls, dumped: list[Any]) -> Node:
        value, *source = dumped
        if isinstance(value, dict):
            value = {name: cls.restore(child) for name, child in value.items()}
        elif isinstance(value, list):
            value = [cls.restore(child) for child in value]
        return cls(value, Source(*source))


def merge(under: Node, over: Node) -> Node:
    """Mappings merge by key, lists concatenate, and otherwise `over` wins."""
    if isinstance(under.value, dict) and isinstance(over.value, dict):
        merged = dict(under.value)
        for name, child in over.value.items():
            merged[name] = merge(merged[name], child) if name in merged else child
        return Node(merged, under.source)
    if isinstance(under.value, list) and isinstance(over.value, list):
        return Node(under.value + over.value, under.source)
    # An empty section adds nothing; it must not wipe out what an included file says.
    return under if over.value is None and isinstance(under.value, dict) else over
