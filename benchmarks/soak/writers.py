"""Threads that append numbered lines through the library."""

import random
import threading
import time
from collections import defaultdict

from soak.journal import Journal
from soak.rig import CallFailed, Part, Rig

THREADS, WAY = 6, "by the library"


class Writers(Part):
    def __init__(self, rig: Rig, journal: Journal) -> None:
        self._rig, self._journal = rig, journal
        self.loads = [self.write] * min(THREADS, len(rig.sessions))
        self.calling_since: dict[int, float] = {}
        # For each value of RELEASE, the sandboxes that have run a command under it.
        self.served: dict[str, set[str]] = defaultdict(set)

    def write(self) -> None:
        session, line = random.choice(self._rig.sessions), next(self._rig.numbers)
        self.calling_since[threading.get_ident()] = time.monotonic()
        try:
            self.run(session, f"sleep 0.05; echo {line} >> log")
        finally:
            del self.calling_since[threading.get_ident()]
        self._journal.acknowledge(session, line, WAY)

    def run(self, session: str, command: str = "true") -> str:
        """Gives the release that ran it."""
        result = self._rig.manager.get(session=session).exec(f"echo $RELEASE; {command}", timeout=60)
        if result.exit_code:
            raise CallFailed(f"exit code {result.exit_code}")
        self.served[release := result.stdout.strip()].add(session)
        return release

    def verify(self) -> None:
        for session in self._rig.sessions:
            self._journal.compare(session, self._rig.manager.get(session=session).exec("cat log").stdout)
        self._rig.tally.require("acknowledged writes", WAY)
