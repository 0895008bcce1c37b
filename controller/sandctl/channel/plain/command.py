"""One command by one exec, wrapped so that its start and its end are certain.

The wrapper prints a token before the command, and again on both streams after it, with the exit
code and the kernel's counters. Then it waits to be killed: an engine drops a slow reader's last output soon after an exit.
"""

import re
from collections import deque
from secrets import token_hex

from sandctl.channel.execs import Execs, Streams
from sandctl.channel.plain.guard import Guard
from sandctl.channel.plain.scripts import COUNT, COUNTS, EXPENDABLE, SHIELD_SELF, parse_counts, unseen
from sandctl.channel.resident.wire import MARKER
from sandctl.channel.transport import Command, Counters
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.errors import OutcomeUnknown

# No UTF-8 text holds this byte, so no text is held back as the possible start of a token.
_LEAD = b"\xf5"
_BEGIN = r"""
_sandctl_token=$1 _sandctl_folder=$2 _sandctl_expendable=$3 _sandctl_input=$4 _sandctl_workdir=$5; shift 5
printf '\365%s' "$_sandctl_token"
enter() {
  [ -x "$_sandctl_workdir" ] || chmod u+rwx "$_sandctl_workdir" 2>/dev/null
  cd "$_sandctl_folder" 2>/dev/null || { echo "sandctl: $_sandctl_folder: can't enter this folder" >&2; exit 126; }
  [ -z "$_sandctl_expendable" ] || EXPENDABLE
}
""".replace("EXPENDABLE", EXPENDABLE)
# It ends by a trap, since a shell that can't fork exits.
_WRAPPER = (
    SHIELD_SELF
    + COUNT
    + _BEGIN
    + r"""
exec 3>&2 2>/dev/null
[ "$_sandctl_input" ] || exec </dev/null
finish() {
  [ "$_sandctl_code" ] || { echo "sandctl: can't fork" >&3; _sandctl_code=126; }
  count
  printf '\365%s %s %s%s\n' "$_sandctl_token" $_sandctl_code $$ "$_sandctl_counts"
  printf '\365%s %s %s%s\n' "$_sandctl_token" $_sandctl_code $$ "$_sandctl_counts" >&3
  kill -STOP $$
}
trap finish EXIT
count
(trap - EXIT; exec 2>&3 3>&-; enter; exec "$@")
_sandctl_code=$?
"""
)
_TERMINAL_WRAPPER = _BEGIN + 'enter; exec "$@"'
_DETACH = '$(command -v setsid) "$@" </dev/null >/dev/null 2>&1 &'
_TRAILER = re.compile(rb" (\d{1,3}) (\d{1,10})(%s)\n" % COUNTS)
_LONGEST_TRAILER = 110
_MOST_BEFORE_START = 64 * 1024
_KILLED = 137


class PlainCommand:
    def __init__(self, guard: Guard, streams: Streams, command: Command, token: str) -> None:
        self._token = _LEAD + token.encode()
        self._guard = guard
        self._streams = streams
        self._marker = command.marker
        self._tty = command.terminal
        self._held = {STDOUT: b"", STDERR: b""}
        self._ready: deque[tuple[int, bytes]] = deque()
        self._code: int | None = None
        self._wrapper = ""
        self._settled = self._cancelled = False
        self.counters: Counters = {}

    @classmethod
    async def start(cls, execs: Execs, guard: Guard, command: Command) -> "PlainCommand":
        token = token_hex(12)
        await guard.tell(f"add {command.marker}", patience=0)
        program = ["/bin/sh", "-c", _DETACH, "sh", *command.argv] if command.detached else command.argv
        flags = ("yes" if flag else "" for flag in (command.expendable, command.has_stdin))
        wrapper = _TERMINAL_WRAPPER if command.terminal else _WRAPPER
        argv, env = unseen(wrapper, [token, command.cwd, *flags, command.workdir, *program])
        streams = await execs.start(
            argv, {**command.env, **env, MARKER: command.marker}, tty=command.terminal
        )
        if not command.has_stdin and not command.terminal:
            streams.close_stdin()
        started = cls(guard, streams, command, token)
        await started._await_start()
        return started

    async def _await_start(self) -> None:
        """Waits for the wrapper's first token. Until then there is no process for `cancel` to find."""
        early = {STDOUT: b"", STDERR: b""}
        while self._token not in early[STDOUT] and sum(map(len, early.values())) < _MOST_BEFORE_START:
            if (chunk := await self._streams.read()) is None:
                # The engine could not start `sh`, and this is its message.
                self._ready.append((STDERR, b"".join(early.values())))
                self._held, self._code = {}, 126
                break
            early[chunk[0]] += chunk[1]
        early[STDOUT] = early[STDOUT].replace(self._token, b"", 1)
        for stream, data in early.items():
            self._scan(stream, data)
        await self._settle()

    def _scan(self, stream: int, data: bytes) -> None:
        if stream not in self._held:
            return  # from a daemon that the command left behind
        data = self._held[stream] + data
        at = len(data) if self._tty else data.find(self._token)
        if at < 0:
            at = data.rfind(_LEAD, max(len(data) - len(self._token), 0))
            at = at if at >= 0 and self._token.startswith(data[at:]) else len(data)
        if at:
            self._ready.append((stream, data[:at]))
        self._held[stream] = data[at:]
        if trailer := _TRAILER.match(data, at + len(self._token)):
            del self._held[stream]
            if not self._held:
                self.counters = parse_counts(trailer[3])
                self._code, self._wrapper = int(trailer[1]), trailer[2].decode()
        elif len(data) - at > len(self._token) + _LONGEST_TRAILER:
            self._ready.append((stream, data[at:]))
            self._held[stream] = b""

    async def _settle(self) -> None:
        """Lets the wrapper go, once the exit code is known."""
        if self._code is None:
            return
        try:
            if not self._settled:
                self._settled = True
                if not await self._guard.tell(f"done {self._marker} {self._wrapper}") and self._wrapper:
                    await self._guard.end(self._marker)
        finally:
            self._streams.close()

    async def read(self) -> tuple[int, bytes] | None:
        while not self._ready and self._code is None:
            if chunk := await self._streams.read():
                self._scan(*chunk)
            else:
                await self._end_without_trailer()
            await self._settle()
        return self._ready.popleft() if self._ready else None

    async def _end_without_trailer(self) -> None:
        """The wrapper was killed along with the command, or there is none."""
        self._ready.extend((stream, data) for stream, data in self._held.items() if data)
        self._held = {}
        if self._cancelled:
            self._code = _KILLED
        # If the guard has gone too, the exit code may only reflect the container's end.
        elif await self._guard.tell("ping"):
            self._code = await self._streams.exit_code()
        if self._code is None:
            self._streams.close()
            raise OutcomeUnknown("the connection to the sandbox ended")

    async def write(self, data: bytes) -> bool:
        return await self._streams.write(data)

    def close_stdin(self) -> None:
        self._streams.close_stdin()

    async def resize(self, rows: int, columns: int) -> None:
        await self._streams.resize(rows, columns)

    async def cancel(self, *, abandon: bool) -> None:
        try:
            if not self._settled:
                self._settled = self._cancelled = True
                await self._guard.end(self._marker)
        finally:
            if abandon:
                self._streams.close()

    @property
    def exit_code(self) -> int:
        assert self._code is not None
        return self._code
