"""The transport of plain execs. It needs `sh` and the usual file programs; busybox has them all."""

import errno
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from secrets import token_hex

from sandctl.channel.plain.command import PlainCommand
from sandctl.channel.plain.guard import Guard
from sandctl.channel.transport import Command
from sandctl.engine.protocol import STDERR, STDOUT, Engine
from sandctl.errors import file_error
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
}
_PRELUDE = """
set -e
fail() { echo "$1" >&2; exit 1; }
regular() { [ ! -d "$1" ] || fail "Is a directory"; [ ! -e "$1" ] || [ -f "$1" ] || fail "Invalid argument"; }
"""
_RESOLVE = """
path=$1 links=
while [ -L "$path" ]; do
  [ ${#links} -lt 40 ] || fail "Too many levels of symbolic links"
  target=$(readlink "$path") links=.$links
  case $target in /*) path=$target;; *) path=${path%/*}/$target;; esac
done
temporary=${path%/*}/$2
"""
_READ = 'regular "$1"; head -c 0 "$1"; if [ "$2" = 1 ]; then head -c "$3" "$1"; else tail -c "+$2" "$1" | head -c "$3"; fi'
# In two steps, because a caller that dies also ends stdin, and that must not pass for the whole file.
_UPLOAD = (
    # One that fails early still reads all that it is sent, so that the sender is not left waiting.
    "trap 'cat >/dev/null' EXIT"
    + _RESOLVE
    + """
regular "$path"; mkdir -p "${path%/*}/"; mode=$3
if [ -e "$path" ]; then
  tee -a "$path" </dev/null
  [ -w "${path%/*}/" ] || { cat >"$path"; exit; }
  mode=${mode:-$(stat -c %a "$path")}
fi
tee "$temporary" </dev/null
exec >"$temporary"
[ -z "$mode" ] || chmod "$mode" "$temporary"
cat
"""
)
_COMMIT = _RESOLVE + '[ ! -e "$temporary" ] && [ ! -w "${path%/*}/" ] || mv -f "$temporary" "$path"'
_DISCARD = _RESOLVE + 'rm -f "$temporary"'
_STAT = """stat -L -c '%f %s %Y ././' "$1" """
_LIST = (
    """stat -L "$1/." >/dev/null; cd "$1"; find . -mindepth 1 -maxdepth 1 -exec stat -c '%f %s %Y %n/' {} +"""
)
_REMOVE = """
stat "$1" >/dev/null
if [ -L "$1" ] || [ ! -d "$1" ]; then rm -f "$1"; elif [ "$2" ]; then rm -rf "$1"; else rmdir "$1"; fi
"""
_MAKE = '[ -d "$1" ] || [ ! -e "$1" ] || fail "File exists"; mkdir -p "$1"'
# With bash, or else with nc, which can't say whether it has connected.
_CONNECT = """
if command -v bash >/dev/null; then
  exec bash -c 'exec 3<>"/dev/tcp/127.0.0.1/$0" || exit; printf + >&2; read -r -n 1; cat <&0 >&3 & cat <&3; kill $!' "$1"
fi
grep -qi ":$(printf %04x "$1") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6 && command -v nc >/dev/null || exit
printf + >&2; read -r go; exec nc 127.0.0.1 "$1"
"""
_KEPT_COMPLAINT = 8192


class Plain:
    def __init__(self, engine: Engine, container_id: str) -> None:
        self._engine = engine
        self._container_id = container_id
        self._guard = Guard(engine, container_id)

    @property
    def alive(self) -> bool:
        return self._guard.alive

    @property
    def heard_at(self) -> float:
        return float("-inf")  # beside an exec, a ping for every call costs nothing

    def ping(self, timeout: float) -> bool:
        return self._guard.tell("ping", timeout)

    def run(self, command: Command, *, tty: bool = False) -> PlainCommand:
        return PlainCommand(self._engine, self._container_id, self._guard, command, tty=tty)

    def connect(self, port: int) -> PlainCommand | None:
        running = self.run(Command(["/bin/sh", "-c", _CONNECT, "sh", str(port)], "/", has_stdin=True))
        if running.read() == (STDERR, b"+") and running.write(b"\n"):
            return running
        running.cancel(abandon=True)
        return None

    def accept(self, path: str, *, lead: bool) -> None:
        return None

    def _script(
        self, script: str, path: str, *arguments: str, chunks: Iterable[bytes] | None = None
    ) -> Generator[bytes, None, None]:
        argv = ["sh", "-c", _PRELUDE + script, "sh", path, *arguments]
        running, complaint = self.run(Command(argv, "/", {"LC_ALL": "C"}, has_stdin=chunks is not None)), b""
        try:
            if chunks is not None:
                all(map(running.write, chunks))
                running.close_stdin()
            while chunk := running.read():
                if chunk[0] == STDOUT:
                    yield chunk[1]
                else:
                    complaint = (complaint + chunk[1])[-_KEPT_COMPLAINT:]
        finally:
            running.cancel(abandon=True)
        if running.exit_code:
            last = complaint.decode(errors="replace").strip()
            number = next((number for words, number in _CAUSES.items() if last.endswith(words)), errno.EIO)
            raise file_error(
                errno.errorcode[number], path, last.rpartition("\n")[2] if number == errno.EIO else ""
            )

    def _simply(self, script: str, path: str, *arguments: str, chunks: Iterable[bytes] | None = None) -> None:
        for _ in self._script(script, path, *arguments, chunks=chunks):
            pass

    def read_file(self, path: str, offset: int, limit: int) -> Generator[bytes, None, None]:
        return self._script(_READ, path, str(offset + 1), str(limit))

    def write_file(self, path: str, chunks: Iterable[bytes], mode: int | None) -> None:
        temporary = f".sandctl-{token_hex(8)}"
        try:
            self._simply(_UPLOAD, path, temporary, "" if mode is None else f"{mode:o}", chunks=chunks)
            self._simply(_COMMIT, path, temporary)
        except BaseException:
            with suppress(SandctlError):
                self._simply(_DISCARD, path, temporary)
            raise

    def describe(self, path: str, *, contents: bool) -> Generator[bytes, None, None]:
        return self._script(_LIST if contents else _STAT, path)

    def make_folder(self, path: str) -> None:
        self._simply(_MAKE, path)

    def remove(self, path: str, *, recursive: bool) -> None:
        self._simply(_REMOVE, path, "recursive" if recursive else "")

    def packer(self, folder: str) -> Sequence[str]:
        return ("tar", "-c", "-f", "-", "-C", folder, ".")

    def unpacker(self, folder: str) -> Sequence[str]:
        return ("tar", "-x", "-o", "-f", "-", "-C", folder)

    def close(self) -> None:
        self._guard.close()
