"""What callers are given back."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Snapshot:
    """`created_at` is in seconds since the epoch. `size` is of the files in it, which it may share with others."""

    id: str
    name: str | None
    created_at: float
    size: int


@dataclass(frozen=True)
class FileChange:
    """`path` is absolute, in the sandbox."""

    path: str
    change: Literal["added", "changed", "removed"]
