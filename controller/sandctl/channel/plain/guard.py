"""A shell that stays in the container and ends this process's commands when its stream ends.

The engine ends nothing when a caller dies, and a command's own stdin is not free to watch for that.
"""

import asyncio
from collections.abc import Sequence
from contextlib import closing, suppress

from sandctl.channel.execs import Execs, Streams
from sandctl.channel.plain.processes import FUNCTIONS
from sandctl.channel.plain.scripts import unseen
from sandctl.errors import EngineError
from sandctl.waiting import Changes

_PATIENCE = 10.0
# The engine closes a wrapper's pipes when it ends, and a daemon that then wrote to one would die. So each gets
# a reader, which ends with the last writer. Under `command`, a fork that fails does not end this shell.
_SCRIPT = (
    FUNCTIONS
    + """
trap '' PIPE
active=" "
release() {
  for pipe in "/proc/$1/fd/1" "/proc/$1/fd/3"; do
    [ ! -p "$pipe" ] || command eval '(wc -c <&4 &)' 4<"$pipe" >/dev/null 3>&-
  done
  kill -KILL "$1"
}
while read -r verb marker wrapper; do
  case $verb in
    add) active="$active$marker ";;
    end) sweep "$marker";;
  esac
  case $verb in done | end)
    [ -z "$wrapper" ] || release "$wrapper"
    case $active in *" $marker "*) active="${active%% $marker *} ${active#* $marker }";; esac
  esac
  printf .
done
for each in $active; do sweep "$each"; done
"""
)


class Guard:
    """The host's end of the guard, which answers each line with one dot, in order."""

    def __init__(self, execs: Execs, streams: Streams) -> None:
        self._execs = execs
        self._streams = streams
        self._changes = Changes()
        self._told = self._answered = 0
        self.alive = True
        self.reading = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, execs: Execs) -> "Guard":
        return cls(execs, await execs.start(*unseen(_SCRIPT)))

    async def _read(self) -> None:
        try:
            while (chunk := await self._streams.read()) and not chunk[1].strip(b"."):
                self._answered += len(chunk[1])
                self._changes.notify()
        finally:
            self.close()

    async def tell(self, *lines: str, patience: float = _PATIENCE) -> bool:
        """Sends the lines, and returns whether the guard carried them out in time."""
        turn = self._told = self._told + len(lines)
        self._streams.send("".join(f"{line}\n" for line in lines).encode())
        await self._changes.until(lambda: self._answered >= turn or not self.alive, patience)
        return self._answered >= turn

    async def end(self, marker: str) -> None:
        if not await self.tell(f"end {marker}"):
            await sweep(self._execs, [marker])

    def close(self) -> None:
        self.alive = False
        self._changes.notify()
        self._streams.close()


async def sweep(execs: Execs, markers: Sequence[str]) -> None:
    """Ends commands through a new guard, when the transport that should have ended them has failed."""

    async def by_new_guard() -> None:
        # If the container has stopped or gone, its commands have ended too.
        with suppress(EngineError, OSError), closing(await Guard.open(execs)) as guard:
            await guard.tell(*(f"end {marker}" for marker in markers))

    if markers:
        await asyncio.shield(by_new_guard())
