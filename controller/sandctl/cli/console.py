"""All that the command line prints. Results go to stdout; everything else to stderr."""

import json
import sys
import threading
import time
from typing import Any

import typer

from sandctl.cli.invoker import invoker
from sandctl.errors import describe
from sandctl.text import printable, sentence
from sandctl_policy.errors import PolicyError

_PROGRESS_EVERY = 2.0
# These events are not printed, since the report that follows covers them.
_LEFT_TO_THE_REPORT = ("applying", "applied")


def styled(text: str, colour: str | None = None, *, dim: bool = False, width: int = 0) -> str:
    """Makes text safe to print, and colours it.

    All text goes through here, so that a file or a sandbox can't control the terminal.
    """
    plain = printable(text).ljust(width)
    # The padding stays outside the colour, where `out` can trim it.
    shown = plain.rstrip(" ")
    return (typer.style(shown, fg=colour, dim=dim or None) if shown and (colour or dim) else shown) + plain[
        len(shown) :
    ]


def _echo(line: str, descriptor: int = 1) -> None:
    typer.echo(line, invoker.get().stream(descriptor))


def out(*parts: str) -> None:
    """`parts` have been through `styled`."""
    _echo("".join(parts).rstrip())


def say(text: str) -> None:
    out(styled(text))


def emit(value: Any) -> None:
    _echo(json.dumps(value, indent=2))


def tell(label: str, colour: str, text: str) -> None:
    _echo(styled(f"{label}: ", colour) + styled(text), 2)


def tell_error(error: Exception) -> None:
    for text in map(str, error.faults) if isinstance(error, PolicyError) else [describe(error)]:
        tell("error", "red", text)


def table(header: list[str], rows: list[list[tuple[str, str | None]]]) -> None:
    """Cells are text and colour. Nothing is cut or wrapped, so that names can be copied."""
    widths = [max(len(printable(cell[0])) for cell in column) + 2 for column in zip(*rows, strict=True)]
    widths = [max(width, len(title) + 2) for width, title in zip(widths, header, strict=True)]
    out(*(styled(title, dim=True, width=width) for title, width in zip(header, widths, strict=True)))
    for row in rows:
        out(*(styled(text, colour, width=width) for (text, colour), width in zip(row, widths, strict=True)))


def confirm(question: str, force: bool) -> None:
    if force:
        return
    if not sys.stdin.isatty():
        tell("error", "red", f"{question} There is no terminal to ask on; pass --force.")
        raise typer.Exit(2)
    if not typer.confirm(printable(question), err=True):
        tell("note", "cyan", "nothing was changed")
        raise typer.Exit(1)


class ConsoleReporter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[str, str] = {}
        self._last_said: dict[str, float] = {}
        self._status: Any = None

    def info(self, event: str, **fields: Any) -> None:
        if event not in _LEFT_TO_THE_REPORT:
            self._tell("note", "cyan", event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._tell("warning", "yellow", event, fields)

    def error(self, event: str, **fields: Any) -> None:
        self._tell("error", "red", event, fields)

    def _tell(self, label: str, colour: str, event: str, fields: dict[str, Any]) -> None:
        with self._lock:
            self._clear()
            tell(label, colour, sentence(event, fields))

    def progress(self, subject: str, text: str | None) -> None:
        with self._lock:
            if text is None:
                self._lines.pop(subject, None)
            else:
                self._lines[subject] = printable(f"{subject}: {text}" if text else subject)
            if invoker.get().stream(2).isatty():
                self._show()
            elif (
                text is not None
                and time.monotonic() > self._last_said.get(subject, float("-inf")) + _PROGRESS_EVERY
            ):
                self._last_said[subject] = time.monotonic()
                _echo(self._lines[subject], 2)

    def _show(self) -> None:
        from rich.console import Console
        from rich.text import Text

        if not self._lines:
            self._clear()
            return
        console = self._status.console if self._status else Console(file=invoker.get().stream(2))
        lines = Text("\n".join(line[: console.width - 3] for line in list(self._lines.values())[:8]))
        if self._status is None:
            self._status = console.status(lines)
            self._status.start()
        self._status.update(lines)

    def _clear(self) -> None:
        if self._status is not None:
            self._status.stop()
            self._status = None
