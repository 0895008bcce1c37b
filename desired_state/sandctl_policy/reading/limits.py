"""Bounds that make a hostile or runaway policy fail quickly."""

from sandctl_policy.errors import PolicyError
from sandctl_policy.tree import Source

MOST_BYTES = 4 * 1024 * 1024
MOST_LEVELS = 64
MOST_INCLUDE_LEVELS = 10
MOST_INCLUDES = 1000


class Budget:
    """The bytes left for one policy, shared by its includes, aliases and variables."""

    def __init__(self) -> None:
        self._left = MOST_BYTES

    def spend(self, size: int, source: Source) -> None:
        self._left -= size
        if self._left < 0:
            raise PolicyError.at(
                source, "the policy is over 4 MiB, counting includes, aliases and variables; make it smaller"
            )


def check_depth(levels: int, source: Source) -> None:
    if levels > MOST_LEVELS:
        raise PolicyError.at(source, f"nested more than {MOST_LEVELS} levels deep; flatten it")
