"""Reports what a sync does to the callers who asked for it, whichever process they are in."""

from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from sandctl.reporting import Reporter

audience: ContextVar[Collection[Reporter]] = ContextVar("audience", default=())


class Announcer:
    """A reporter that passes each message to the audience, or to this process's own reporter if there is none."""

    def __init__(self, own: Reporter) -> None:
        self.own = own

    def _listeners(self) -> list[Reporter]:
        return list(audience.get()) or [self.own]

    def info(self, event: str, **fields: Any) -> None:
        for listener in self._listeners():
            listener.info(event, **fields)

    def warning(self, event: str, **fields: Any) -> None:
        for listener in self._listeners():
            listener.warning(event, **fields)

    def error(self, event: str, **fields: Any) -> None:
        for listener in self._listeners():
            listener.error(event, **fields)

    def progress(self, subject: str, text: str | None) -> None:
        for listener in self._listeners():
            listener.progress(subject, text)
