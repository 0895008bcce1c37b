"""Checks what callers pass, before anything is started for it."""

import math
import os
import posixpath
import signal
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import IO

from sandctl.errors import InvalidArgument
from sandctl_policy.errors import key_only
from sandctl_policy.spec import HOME

CommandLine = str | Sequence[str | os.PathLike[str]]
Data = bytes | bytearray | memoryview | str | IO[bytes] | Iterable[bytes]
Path = str | os.PathLike[str]
_LINUX_SIGNALS = (
    *(
        "HUP",
        "INT",
        "QUIT",
        "ILL",
        "TRAP",
        "ABRT",
        "BUS",
        "FPE",
        "KILL",
        "USR1",
        "SEGV",
        "USR2",
        "PIPE",
        "ALRM",
    ),
    *(
        "TERM",
        "STKFLT",
        "CHLD",
        "CONT",
        "STOP",
        "TSTP",
        "TTIN",
        "TTOU",
        "URG",
        "XCPU",
        "XFSZ",
        "VTALRM",
        "PROF",
        "WINCH",
    ),
)


class BashText(str):
    """Shell text for bash, or for sh where the image has no bash."""


def _text(value: object, what: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise InvalidArgument(f"{what} must be text, not {type(value).__name__}")
    try:
        encoded = text.encode(errors="surrogateescape")
    except UnicodeError:
        raise InvalidArgument(f"{what} holds half of a surrogate pair, which is not text") from None
    if b"\0" in encoded:
        raise InvalidArgument(f"{what} can't hold a NUL character")
    return text


def argv_of(command: CommandLine) -> list[str]:
    if isinstance(command, str):
        return ["/bin/sh", "-c", _text(command, "a command")]
    if not isinstance(command, list | tuple) or not command or command[0] == "":
        raise InvalidArgument("a command is shell text, or a list of a program and its arguments")
    return [_text(part, "each part of a command") for part in command]


def env_of(env: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise InvalidArgument("env is a mapping of names to values")
    checked = {}
    for name, value in (env or {}).items():
        if not _text(name, "a variable's name") or "=" in name:
            raise InvalidArgument(f"{key_only(name)!r} can't be a variable's name")
        checked[name] = _text(value, f"the value of {name}")
    return checked


def names_of(tools: Sequence[str]) -> list[str]:
    if isinstance(tools, str) or not isinstance(tools, Iterable):
        raise InvalidArgument("tools is a list of names or patterns")
    return sorted({_text(name, "a tool's name") for name in tools})


def seconds_of(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgument("timeout is a number of seconds above 0, or None for no limit")
    return None if timeout is None or math.isinf(timeout) else timeout


def size_of(size: int, name: str) -> int:
    if not isinstance(size, int) or size < 0:
        raise InvalidArgument(f"{name} is a number of bytes, 0 or more")
    return size


def signal_of(given: int | str) -> int:
    """The signal's number on Linux, which may differ from its number on the host."""
    with suppress(ValueError):
        name = given.upper() if isinstance(given, str) else signal.Signals(given).name
        return _LINUX_SIGNALS.index(name.removeprefix("SIG")) + 1
    raise InvalidArgument(f'{given!r} is no signal; give one such as signal.SIGTERM or "HUP"')


def path_text(path: Path) -> str:
    if not (text := _text(path, "a path")):
        raise InvalidArgument("a path can't be empty; the workdir is `.`")
    return text


def inside(path: str, workdir: str) -> str:
    """The absolute path in the sandbox. `..` is left for the sandbox to resolve, since it may follow a link."""
    whole = HOME + path[1:] if path == "~" or path.startswith("~/") else posixpath.join(workdir, path)
    return "/" + "/".join(name for name in whole.split("/") if name not in ("", "."))
