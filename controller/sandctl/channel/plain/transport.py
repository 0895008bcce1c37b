"""The transport of plain execs. It needs `sh` and the usual file programs; busybox has them all."""

import asyncio
import errno
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import closing, suppress
from secrets import token_hex

from sandctl.channel.execs import Execs
from sandctl.channel.plain import writing
from sandctl.channel.plain.command import PlainCommand
from sandctl.channel.plain.guard import Guard
from sandctl.channel.plain.processes import finder
from sandctl.channel.plain.scripts import SHIELD, unseen
from sandctl.channel.transport import Command, Program, Running, feed
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.errors import FileError, OutcomeUnknown, file_error
from sandctl_policy.errors import SandctlError

# Programs report a cause only in words, which in the C locale are the system's own.
_CAUSES = {
    "No such file or directory": errno.ENOENT,
    "Permission denied": errno.EACCES,
    "Read-only file system": errno.EROFS,
    "Is a directory": errno.EISDIR,
    "Not a directory": errno.ENOTDIR,
    "File exists": errno.EEXIST,
    "Directory not empty": errno.ENOTEMPTY,
    "No space left on device": errno.ENOSPC,
    "Operation not permitted": errno.EPERM,
    "Device or resource busy": errno.EBUSY,
    "Too many levels of symbolic links": errno.ELOOP,
    "File name too long": errno.ENAMETOOLONG,
    "Invalid argument": errno.EINVAL,
    "File too large": errno.EFBIG,
    "Disk quota exceeded": errno.EDQUOT,
    "Text file busy": errno.ETXTBSY,
}
_PRELUDE = (
    SHIELD
    + """
set -e
trap '' XFSZ
fail() { echo "$1" >&2; exit 1; }
regular() { [ ! -d "$1" ] || fail "Is a directory"; [ ! -e "$1" ] || [ -f "$1" ] || fail "Invalid argument"; }
"""
)
_READ = 'regular "$1"; head -c 0 "$1"; if [ "$2" = 1 ]; then head -c "$3" "$1"; else tail -c "+$2" "$1" | head -c "$3"; fi'
_TARGET = """readlink -n "$link" | od -An -v -tx1 | tr -d ' \\n'; echo"""
_STAT = f"""link=$1; found=$(stat -L -c '%f %s %Y ././' "$1"); printf %s "$found"; {_TARGET}"""
_LIST = f"""
stat -L "$1/." >/dev/null; cd "$1"
find . -mindepth 1 -maxdepth 1 ! -type l -exec stat -c '%f %s %Y %n/' {{}} +
for link in ./* ./.*; do
  [ -L "$link" ] || continue
  printf '%s %s/' "$(stat -c '%f %s %Y' "$link")" "$link"; {_TARGET}
done
"""
_RENAME = 'stat "$1" >/dev/null; mkdir -p "${2%/*}/"; [ "$1" = "$2" ] || mv -fT "$1" "$2"'
_REMOVE = """
stat "$1" >/dev/null
if [ -L "$1" ] || [ ! -d "$1" ]; then rm -f "$1"; elif [ "$2" ]; then rm -rf "$1"; else rmdir "$1"; fi
"""
_MAKE = '[ -d "$1" ] || [ ! -e "$1" ] || fail "File exists"; mkdir -p "$1"'
# With bash, or else with nc, which can't say whether it has connected.
_CONNECT = """
if command -v bash >/dev/null; then
  exec bash -c 'exec 3<>"/dev/tcp/127.0.0.1/$0" || exit; printf + >&2; read -r -n 1; cat <&0 >&3 & cat <&3; kill -KILL $!' "$1"
fi
grep -qi ":$(printf %04x "$1") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6 && command -v nc >/dev/null || exit
printf + >&2; read -r go; exec nc 127.0.0.1 "$1"
"""
_KEPT_COMPLAINT = 8192
_PLAIN_WORDS = {"LC_ALL": "C"}
_COMMIT_PATIENCE = 3600.0
_LAST_OWN_CODE = 128


def _failure(path: str, complaint: str) -> FileError:
    last = complaint.strip()
    number = next((number for words, number in _CAUSES.items() if last.endswith(words)), errno.EIO)
    return file_error(errno.errorcode[number], path, last.rpartition("\n")[2] if number == errno.EIO else "")


class Plain:
    def __init__(self, execs: Execs, guard: Guard) -> None:
        self._execs = execs
        self._guard = guard
        self._committing = asyncio.Lock()

    @classmethod
    async def open(cls, execs: Execs) -> "Plain":
        return cls(execs, await Guard.open(execs))

    @property
    def alive(self) -> bool:
        return self._guard.alive

    @property
    def ended(self) -> asyncio.Future[None]:
        return self._guard.reading

    @property
    def heard_at(self) -> float:
        return float("-inf")  # so every call pings, which costs little next to its exec

    async def ping(self, timeout: float) -> bool:
        return await self._guard.tell("ping", patience=timeout)

    def seek_shortcut(self, folder: str) -> None:
        """Each call is an exec of its own, so there is none."""

    async def run(self, command: Command) -> PlainCommand:
        starting = asyncio.create_task(PlainCommand.start(self._execs, self._guard, command))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:  # an exec can't be called back, only ended once it runs
            with suppress(SandctlError, OSError):
                await (await starting).cancel(abandon=True)
            raise

    async def find(self, markers: Sequence[str]) -> Running:
        argv, env = finder(markers)
        return await self.run(Command(argv, "/", env, expendable=False))

    async def end(self, marker: str) -> None:
        await self._guard.end(marker)

    async def connect(self, port: int | str) -> PlainCommand | None:
        if isinstance(port, str):
            return None
        argv, env = unseen(SHIELD + _CONNECT, [str(port)])
        running, connected = await self.run(Command(argv, "/", env, has_stdin=True, expendable=False)), False
        try:
            connected = await running.read() == (STDERR, b"+") and await running.write(b"\n")
        finally:
            if not connected:
                await running.cancel(abandon=True)
        return running if connected else None

    def accept(self, path: str, *, lead: bool) -> None:
        return None

    async def _script(
        self, script: str, path: str, *arguments: str, chunks: AsyncIterable[bytes] | None = None
    ) -> AsyncGenerator[bytes, None]:
        argv, env = unseen(_PRELUDE + script, [path, *arguments])
        command = Command(argv, "/", env | _PLAIN_WORDS, has_stdin=chunks is not None, expendable=False)
        running, complaint = await self.run(command), b""
        try:
            if chunks is not None:
                await feed(running.write, chunks)
                running.close_stdin()
            while chunk := await running.read():
                if chunk[0] == STDOUT:
                    yield chunk[1]
                else:
                    complaint = (complaint + chunk[1])[-_KEPT_COMPLAINT:]
        finally:
            await running.cancel(abandon=True)
        if running.exit_code:
            raise _failure(path, complaint.decode(errors="replace"))

    async def _simply(
        self, script: str, path: str, *arguments: str, chunks: AsyncIterable[bytes] | None = None
    ) -> None:
        async for _ in self._script(script, path, *arguments, chunks=chunks):
            pass

    def read_file(self, path: str, offset: int, limit: int) -> AsyncGenerator[bytes, None]:
        return self._script(_READ, path, str(offset + 1), str(limit))

    async def write_file(self, path: str, chunks: AsyncIterable[bytes], mode: int | None) -> None:
        arguments = (path, f".sandctl-{token_hex(8)}", "" if mode is None else f"{mode:o}")
        try:
            await self._simply(writing.UPLOAD, *arguments, chunks=chunks)
        except BaseException:
            with suppress(SandctlError):
                await self._simply(writing.DISCARD, *arguments)
            raise
        await asyncio.shield(self._commit(*arguments))

    async def _commit(self, path: str, *arguments: str) -> None:
        """Runs without the guard, so that the commit finishes even if the caller dies."""
        argv, env = unseen(_PRELUDE + writing.COMMIT, [path, *arguments])
        complaint, code = b"", None
        async with self._committing:
            with (
                closing(await self._execs.start(argv, env | _PLAIN_WORDS)) as streams,
                suppress(TimeoutError),
            ):
                streams.close_stdin()
                async with asyncio.timeout(_COMMIT_PATIENCE):
                    while chunk := await streams.read():
                        complaint = (complaint + chunk[1])[-_KEPT_COMPLAINT:]
                code = await streams.exit_code()
        if code is None or code > _LAST_OWN_CODE:
            raise OutcomeUnknown("the connection to the sandbox ended")
        if code:
            raise _failure(path, complaint.decode(errors="replace"))

    def describe(self, path: str, *, contents: bool) -> AsyncGenerator[bytes, None]:
        return self._script(_LIST if contents else _STAT, path)

    async def is_direct(self, path: str) -> bool:
        """Always False, since finding out would cost the very exec that the caller hopes to save."""
        return False

    async def make_folder(self, path: str) -> None:
        await self._simply(_MAKE, path)

    async def remove(self, path: str, *, recursive: bool) -> None:
        await self._simply(_REMOVE, path, "recursive" if recursive else "")

    async def rename(self, path: str, to: str) -> None:
        await self._simply(_RENAME, path, to)

    def packer(self, folder: str) -> Program:
        return unseen(SHIELD + 'cd "$1" && exec tar -c -f - .', [folder])

    def unpacker(self, folder: str, staging: str) -> Program:
        return unseen(SHIELD + writing.UNPACK, [folder, staging])

    def close(self) -> None:
        self._guard.close()
