"""What a cell gives back."""

import re
from dataclasses import dataclass, field
from typing import Any

from sandctl.channel.limits import LimitHit
from sandctl.errors import ProtocolError

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class CodeError:
    name: str
    value: str
    traceback: str = field(repr=False)


@dataclass(frozen=True)
class CodeResult:
    """What `run_code` returns. `text` is the value of the last expression.

    `results` has all that the cell displayed, and that value too. Each maps MIME types to data as Jupyter does, so a
    PNG is base64 text. If `restarted` is true, the variables of earlier cells are gone.
    """

    text: str | None = None
    stdout: str = ""
    stderr: str = ""
    results: list[dict[str, Any]] = field(default_factory=list, repr=False)
    error: CodeError | None = None
    restarted: bool = False
    timed_out: bool = False
    truncated: bool = False
    limits: tuple[LimitHit, ...] = ()


@dataclass(frozen=True)
class Shown:
    """One of a cell's results. `is_main` is true for the value of the last expression."""

    data: dict[str, Any]
    is_main: bool


@dataclass(frozen=True)
class Printed:
    stream: str
    text: str


Happening = Printed | Shown | CodeError | int
"""Something that a running cell reports. A number is the kernel's execution count."""


def happening(kind: str, content: object) -> Happening:
    match kind, content:
        case "stream", {"name": "stdout" | "stderr" as stream, "text": str(text)}:
            return Printed(stream, text)
        case "display_data" | "update_display_data" | "execute_result", {"data": dict(data)}:
            return Shown(data, kind == "execute_result")
        case "error", {"ename": name, "evalue": value, "traceback": list(lines)}:
            return CodeError(str(name), str(value), _COLOURS.sub("", "\n".join(map(str, lines))))
        case "execute_input", {"execution_count": int(count)}:
            return count
    raise ProtocolError("the sandbox's kernel sent a message that can't be read")
