"""Checks what callers pass, before anything is started for it."""

import io
import math
import os
import posixpath
import select
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from sandctl.errors import InvalidArgument
from sandctl_policy.errors import key_only
from sandctl_policy.spec import HOME

CommandLine = str | Sequence[str | os.PathLike[str]]
Data = bytes | bytearray | memoryview | str | IO[bytes] | Iterable[bytes]
Path = str | os.PathLike[str]
CHUNK = 128 * 1024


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


def path_text(path: Path) -> str:
    if not (text := _text(path, "a path")):
        raise InvalidArgument("a path can't be empty; the workdir is `.`")
    return text


def inside(path: str, workdir: str) -> str:
    """Absolute, in the sandbox. `..` is left to the sandbox, since it may follow a link."""
    whole = HOME + path[1:] if path == "~" or path.startswith("~/") else posixpath.join(workdir, path)
    return "/" + "/".join(name for name in whole.split("/") if name not in ("", "."))


def chunks_of(data: Data, unwanted: threading.Event | None = None) -> Iterator[bytes]:
    """Once `unwanted` is set, a pipe or terminal is left alone, with whatever comes through it next."""
    if (
        unwanted
        and isinstance(pipe := getattr(data, "buffer", data), io.BufferedReader | io.FileIO)
        and _can_stall(pipe)
    ):
        return _from_pipe(pipe, unwanted)
    if isinstance(data, str):
        data = data.encode(errors="surrogateescape")
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data).cast("B")
        return (bytes(view[start : start + CHUNK]) for start in range(0, len(view), CHUNK))
    # `read1` gives what a pipe has now, where `read` would wait for a whole chunk.
    if read := getattr(data, "read1", None) or getattr(data, "read", None):
        return map(_as_bytes, iter(partial(_read_or_end, read), None))
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise InvalidArgument(
            f"data is bytes, text, an open file or an iterable of bytes, not {type(data).__name__}"
        )
    return map(_as_bytes, data)


def _can_stall(file: io.IOBase) -> bool:
    with suppress(OSError):
        return file.isatty() or stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
    return False


def _from_pipe(pipe: io.BufferedReader | io.FileIO, unwanted: threading.Event) -> Iterator[bytes]:
    descriptor, read = pipe.fileno(), getattr(pipe, "read1", pipe.read)
    # What its own buffer holds does not show on the descriptor.
    was_blocking = os.get_blocking(descriptor)
    os.set_blocking(descriptor, False)
    try:
        buffered = read(16 * CHUNK)
    finally:
        os.set_blocking(descriptor, was_blocking)
    yield buffered or b""
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    while not unwanted.is_set():
        if waiting.poll(50) and not unwanted.is_set():
            if not (data := read(CHUNK)):
                return
            yield data


def _read_or_end(read: Callable[[int], bytes]) -> bytes | None:
    return read(CHUNK) or None


def _as_bytes(chunk: object) -> bytes:
    if isinstance(chunk, str):
        return chunk.encode(errors="surrogateescape")
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise InvalidArgument(f"each piece of data must be bytes, not {type(chunk).__name__}")
    return bytes(chunk)
