"""Where sandctl says what it does."""

from typing import Any, Protocol


class Reporter(Protocol):
    """Each event is a constant text; what varies goes in fields."""

    def info(self, event: str, **fields: Any) -> None: ...

    def warning(self, event: str, **fields: Any) -> None: ...

    def error(self, event: str, **fields: Any) -> None: ...

    def progress(self, subject: str, text: str | None) -> None:
        """The latest of many lines about one long job; None when it is over."""
