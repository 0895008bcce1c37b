"""File calls. They run as the sandbox's user, inside it, so no link can lead to the host."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import closing, suppress

from sandctl.channel.resident import wire
from sandctl.channel.resident.call import BRIEFLY, FOR_HOST
from sandctl.channel.resident.replacement import Replacement, require_regular

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandctl.channel.resident.call import Call, Request, Task

_ENTRIES_A_TURN = 200


def read(call: Call, request: Request) -> Task:
    descriptor = os.open(request["path"], os.O_RDONLY | os.O_NONBLOCK)
    try:
        require_regular(os.fstat(descriptor).st_mode)
        if request["offset"]:
            os.lseek(descriptor, request["offset"], os.SEEK_SET)
        left = request["limit"]
        while left and (data := os.read(descriptor, min(left, wire.CHUNK))):
            left -= len(data)
            yield from call.send_in_turn(data)
    finally:
        os.close(descriptor)
    return {}


def write(call: Call, request: Request) -> Task:
    with closing(Replacement(request["path"], request["mode"])) as replacement:
        replacement.begin()
        while call.inbox or not call.input_ended:
            if call.inbox:
                replacement.write(call.take())
            else:
                yield FOR_HOST
        replacement.commit()
    return {}


def record(name: str, found: os.stat_result, target: str = "") -> bytes:
    """A file's record, as `stat -c '%f %s %Y %n/'` prints it, and then a link's target in hex."""
    fields = f"{found.st_mode:x} {found.st_size} {found.st_mtime:.6f}"
    return os.fsencode(f"{fields} ./{name}/{os.fsencode(target).hex()}\n")


def entry_record(entry: os.DirEntry[str], folder: int | None = None) -> bytes:
    """`folder` is the descriptor that it was listed by, if any."""
    target = os.readlink(entry.path, dir_fd=folder) if entry.is_symlink() else ""
    return record(entry.name, entry.stat(follow_symlinks=False), target)


def describe(call: Call, request: Request) -> Task:
    path = request["path"]
    target = os.readlink(path) if os.path.islink(path) else ""
    yield from call.send_in_turn(record(".", os.stat(path), target))
    return {}


def require_direct(call: Call, request: Request) -> Task:
    path = ""
    with suppress(FileNotFoundError):
        for name in request["path"].split("/")[1:]:
            path += "/" + name
            if stat.S_ISLNK(os.lstat(path).st_mode):
                raise OSError(errno.ELOOP, "it is a link")
    yield from ()
    return {}


def list_folder(call: Call, request: Request) -> Task:
    records = []
    with os.scandir(request["path"]) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                records.append(entry_record(entry))
            if len(records) == _ENTRIES_A_TURN:
                yield from call.send_in_turn(b"".join(records))
                records = []
    yield from call.send_in_turn(b"".join(records))
    return {}


def make_folder(call: Call, request: Request) -> Task:
    os.makedirs(request["path"], exist_ok=True)
    yield from ()
    return {}


def rename(call: Call, request: Request) -> Task:
    os.lstat(request["path"])
    os.makedirs(os.path.dirname(request["to"]), exist_ok=True)
    os.rename(request["path"], request["to"])
    yield from ()
    return {}


def remove(call: Call, request: Request) -> Task:
    path = request["path"]
    if request["recursive"] and stat.S_ISDIR(os.lstat(path).st_mode):
        for folder, folders, files in os.walk(path, topdown=False):
            for count, name in enumerate(files + folders):
                _remove_one(os.path.join(folder, name))
                if count % _ENTRIES_A_TURN == 0:
                    yield BRIEFLY
    _remove_one(path)
    return {}


def _remove_one(path: str) -> None:
    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
