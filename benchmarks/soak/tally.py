"""What has happened, and what has gone wrong."""

import threading
from collections import Counter, defaultdict


class Tally:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._lock = threading.Lock()

    def count(self, subject: str, what: str) -> None:
        with self._lock:
            self._counts[subject][what] += 1

    def check(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def require(self, subject: str, *whats: str) -> None:
        """A check that had nothing to look at has not passed."""
        for what in whats:
            self.check(self._counts[subject][what], f"{subject}: there were no {what}")

    def summary(self) -> list[str]:
        return [
            f"{subject}: " + ", ".join(f"{count:,} {what}" for what, count in counts.most_common())
            for subject, counts in sorted(self._counts.items())
            if counts
        ]

    def some_faults(self, of_a_kind: int = 3) -> list[str]:
        """So that a thousand of one kind don't hide another. A kind is a text without its numbers."""
        kinds = defaultdict(list)
        for fault in self.faults:
            kinds["".join(filter(str.isalpha, fault))[:60]].append(fault)
        return [fault for faults in kinds.values() for fault in faults[:of_a_kind]]
