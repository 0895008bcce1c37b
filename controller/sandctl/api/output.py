"""What a command gives back: all at once, or as it comes."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Literal, Self

from sandctl.api.chunks import chunks_of
from sandctl.api.execution import Execution
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.errors import InvalidArgument, WorkInterrupted

MAX_OUTPUT = 16 * 1024 * 1024


@dataclass(frozen=True)
class ExecResult:
    """`exit_code` is 124 after a timeout, and 128 + N after signal N. `truncated` says that a stream was cut."""

    exit_code: int
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    timed_out: bool = False
    truncated: bool = False

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def __repr__(self) -> str:
        flags = "".join(f", {name}=True" for name in ("timed_out", "truncated") if getattr(self, name))
        return f"ExecResult(exit_code={self.exit_code}, stdout={self.stdout[:200]!r}, stderr={self.stderr[:200]!r}{flags})"


def collect(execution: Execution, most: int) -> ExecResult:
    """Output past `most` is read and dropped, so that the command still runs to its end."""
    kept, truncated = {STDOUT: bytearray(), STDERR: bytearray()}, False
    try:
        while chunk := execution.read():
            room = most - len(kept[chunk[0]])
            kept[chunk[0]] += chunk[1][:room]
            truncated = truncated or len(chunk[1]) > room
    finally:
        execution.close()
    if execution.exit_code is None:
        raise WorkInterrupted("the call was cancelled")
    return ExecResult(
        execution.exit_code, bytes(kept[STDOUT]), bytes(kept[STDERR]), execution.timed_out, truncated
    )


@dataclass(frozen=True, slots=True)
class Output:
    """A piece of a command's output. It may end in the middle of a line, or of a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class Stream:
    """A running command. Iterate for its output; closing it early ends the command and all it started."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._input_ended = False
        weakref.finalize(self, _close_elsewhere, execution).atexit = False

    @property
    def exit_code(self) -> int | None:
        """None until its output has been read to the end."""
        return self._execution.exit_code

    @property
    def timed_out(self) -> bool:
        return self._execution.timed_out

    def write(self, data: bytes | str) -> bool:
        """For an `interactive` one. False where the command takes no more."""
        if not self._execution.takes_input:
            raise InvalidArgument("to write to a stream, start it with interactive=True")
        return not self._input_ended and all(map(self._execution.running.write, chunks_of(data)))

    def close_stdin(self) -> None:
        self._input_ended = True
        self._execution.running.close_stdin()

    def close(self) -> None:
        self._execution.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Output:
        if (chunk := self._execution.read()) is None:
            raise StopIteration
        return Output("stdout" if chunk[0] == STDOUT else "stderr", chunk[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close_elsewhere(execution: Execution) -> None:
    """Garbage can be collected on the very thread that closing must wait for."""
    if execution.exit_code is None:
        threading.Thread(target=execution.close, name="sandctl-close", daemon=True).start()
