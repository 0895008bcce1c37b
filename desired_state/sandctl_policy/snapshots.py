"""When a sandbox's snapshots are taken, how many stay, and what they leave out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sandctl_policy.paths import SANDBOX_HOME
from sandctl_policy.sections import Settings

SNAPSHOT_KEYS = ("snapshots.every", "snapshots.keep", "snapshots.exclude", "snapshots.maxSize")
_KEPT_ON_A_SCHEDULE = 20


@dataclass(frozen=True)
class Schedule:
    """With no `every` they are taken only on request, and with no `keep` all stay."""

    every: float | None
    keep: int | None

    @classmethod
    def of(cls, settings: Settings) -> "Schedule":
        given = settings["snapshots.every"]
        every = None if given == "never" else given or None
        return cls(every, settings["snapshots.keep"] or (_KEPT_ON_A_SCHEDULE if every else None))


def patterns_for(root: str, lines: Iterable[str], workdir: str = "/workspace") -> list[tuple[str, bool]]:
    """The regular expressions for paths in `root`, each with whether it excludes. The last match wins.

    `root` is `home` or `workspace`. A line that starts with the sandbox's path to one of them applies only there.
    """
    starts = {"~/": "home", f"{SANDBOX_HOME}/": "home", f"{workdir}/": "workspace"}
    found = []
    for line in lines:
        sign, rest = ("!", line[1:]) if line.startswith("!") else ("", line)
        start = next((start for start in starts if rest.startswith(start)), None)
        if start is None or starts[start] == root:
            found.append(_compiled(f"{sign}/{rest.removeprefix(start) or '*'}" if start else line))
    return found


def _compiled(line: str) -> tuple[str, bool]:
    from pathspec import GitIgnoreSpec

    try:
        for pattern in GitIgnoreSpec.from_lines([line]).patterns:
            if pattern.regex and ".." not in line.split("/"):
                return pattern.regex.pattern, bool(pattern.include)
    except (ValueError, re.error):
        pass
    raise ValueError("expected a pattern as in a .gitignore, such as node_modules, *.log or /build")
