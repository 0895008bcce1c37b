"""What a command gives back: all at once, or as it comes."""

from dataclasses import dataclass, field
from typing import Literal

from sandctl.api.execution import Execution
from sandctl.channel.limits import LimitHit
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.text import whole_characters

MAX_OUTPUT = 16 * 1024 * 1024


@dataclass(frozen=True)
class ExecResult:
    """What `exec` returns. `exit_code` is 124 after a timeout, and 128 + N after signal N.

    `truncated` says that stdout or stderr was cut at `max_output`. `limits` are the sandbox's limits that the command
    ran into.
    """

    exit_code: int
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    timed_out: bool = False
    truncated: bool = False
    limits: tuple[LimitHit, ...] = ()

    def _text(self, data: bytes) -> str:
        return (whole_characters(data) if self.truncated or self.timed_out else data).decode(errors="replace")

    @property
    def stdout(self) -> str:
        return self._text(self.stdout_bytes)

    @property
    def stderr(self) -> str:
        return self._text(self.stderr_bytes)

    def __repr__(self) -> str:
        flags = "".join(f", {name}=True" for name in ("timed_out", "truncated") if getattr(self, name))
        flags += f", limits={[hit.key for hit in self.limits]}" if self.limits else ""
        return f"ExecResult(exit_code={self.exit_code}, stdout={self.stdout[:200]!r}, stderr={self.stderr[:200]!r}{flags})"


async def collect(execution: Execution, most: int) -> ExecResult:
    """Runs the command. Output past `most` bytes is read and dropped, so that the command still runs to its end."""
    kept, truncated = {STDOUT: bytearray(), STDERR: bytearray()}, False
    try:
        await execution.start()
        while chunk := await execution.read():
            room = most - len(kept[chunk[0]])
            kept[chunk[0]] += chunk[1][:room]
            truncated = truncated or len(chunk[1]) > room
    finally:
        await execution.close()
    assert execution.exit_code is not None
    return ExecResult(
        execution.exit_code,
        bytes(kept[STDOUT]),
        bytes(kept[STDERR]),
        execution.timed_out,
        truncated,
        execution.limits,
    )


@dataclass(frozen=True, slots=True)
class Output:
    """A piece of a command's output. It may end in the middle of a line, and `data` in the middle of a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    _begun: bytes = field(default=b"", repr=False, compare=False)

    @property
    def text(self) -> str:
        """The data as text. A character that is split between pieces comes whole with the last of them."""
        return whole_characters(self._begun + self.data).decode(errors="replace")
