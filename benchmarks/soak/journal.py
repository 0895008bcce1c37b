"""Numbered lines that were acknowledged, to compare with the logs that they were appended to."""

from collections import Counter, defaultdict

from soak.tally import Tally


class Journal:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._lines: dict[str, list[tuple[int, str]]] = defaultdict(list)

    def acknowledge(self, sandbox: str, line: int, way: str) -> None:
        self._lines[sandbox].append((line, way))
        self._tally.count("acknowledged writes", way)

    def compare(self, sandbox: str, log: str) -> None:
        found = Counter(log.split())
        for line, way in self._lines[sandbox]:
            self._tally.check(found[str(line)], f"write {line} {way} is lost from sandbox {sandbox}")
        for text, times in found.items():
            self._tally.check(times == 1, f"command {text} ran {times} times in sandbox {sandbox}")
