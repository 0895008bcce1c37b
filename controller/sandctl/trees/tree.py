"""A sandbox's files, wherever they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from sandctl.trees.inside import reading, writing
from sandctl.trees.inside.entries import Entry, Rules
from sandctl.trees.inside.writing import Step

HOME_ROOT, WORKSPACE = "home", "workspace"
Roots = dict[str, list[str]]
"""For each root, a folder that is trusted, and any steps from it that a sandbox could turn into links."""
NO_RULES = Rules({}, [])


class Tree(Protocol):
    """Each method is like the function of that name in `inside`.

    It may raise Refusal, and its results must be read to the end.
    """

    def scan(self, rules: Rules) -> Iterator[Entry]: ...

    def read(self, files: Sequence[tuple[str, int]]) -> Iterator[bytes | bool]: ...

    def change(self, steps: Iterator[Step | bytes]) -> None: ...


@dataclass(frozen=True)
class HostTree:
    roots: Roots

    def scan(self, rules: Rules) -> Iterator[Entry]:
        return reading.scan(self.roots, rules)

    def read(self, files: Sequence[tuple[str, int]]) -> Iterator[bytes | bool]:
        return reading.read(self.roots, files)

    def change(self, steps: Iterator[Step | bytes]) -> None:
        writing.change(self.roots, steps)
