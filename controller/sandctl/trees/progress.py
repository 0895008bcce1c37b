"""Tells how far long work has got, and lets it be called off."""

import time
from collections.abc import Callable

from sandctl.reporting import Reporter

_QUIET_FOR, _EVERY = 1.0, 0.2


class Progress:
    """`check` raises to end the work."""

    def __init__(self, reporter: Reporter, subject: str, check: Callable[[], None] = lambda: None) -> None:
        self._reporter = reporter
        self._subject = subject
        self._check = check
        self._began = self._ticked_at = time.monotonic()
        self._has_spoken = False
        self.begin("starting")

    def begin(self, stage: str) -> None:
        self._stage, self._files, self._bytes = stage, 0, 0

    def tick(self, files: int = 0, size: int = 0) -> None:
        self._files += files
        self._bytes += size
        if (now := time.monotonic()) > self._ticked_at + _EVERY:
            self._ticked_at = now
            self._check()
            if now > self._began + _QUIET_FOR:
                self._has_spoken = True
                counts = f", {self._files:,} files" * bool(
                    self._files
                ) + f", {self._bytes >> 20:,} MiB" * bool(self._bytes)
                self._reporter.progress(self._subject, self._stage + counts)

    def close(self) -> None:
        if self._has_spoken:
            self._reporter.progress(self._subject, None)
