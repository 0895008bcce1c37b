"""Tells of changes in a folder, a line of JSON for each. The first line says that it has begun, or why it can't."""

from __future__ import annotations

import ctypes
import errno
import json
import os
import struct
import sys

from sandctl.process_name import rename

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED = 0x400, 0x800, 0x4000, 0x8000
_ONLY_FOLDER, _NO_FOLLOW, _IS_FOLDER = 0x1000000, 0x2000000, 0x40000000
_WANTED = (
    _MODIFY | _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF | _ONLY_FOLDER
)
_EVENT = struct.Struct("iIII")
# A file that sandctl writes is gathered under such a name, and then renamed.
_TEMPORARY = ".sandctl-"


def _say(kind: str, text: str) -> None:
    sys.stdout.write(json.dumps([kind, text]) + "\n")


class _Watch:
    def __init__(self, root: str, recursive: bool) -> None:
        self._system = ctypes.CDLL(None, use_errno=True)
        self._descriptor = self._checked(self._system.inotify_init())
        self._root, self._recursive = root, recursive
        self._folders: dict[int, tuple[str, set[str]]] = {}
        self._staged = 0
        self._add("", is_new=False)

    def _checked(self, result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), "inotify")
        return result

    def _add(self, top: str, *, is_new: bool) -> None:
        """Watches a folder. What a new folder already holds came before its watch, and so is reported here."""
        waiting = [top]
        while waiting:
            whole = os.path.join(self._root, folder := waiting.pop())
            names: set[str] = set()
            try:
                mask = _WANTED | (_NO_FOLLOW if folder else 0)
                number = self._checked(
                    self._system.inotify_add_watch(
                        self._descriptor, os.fsencode(whole.rstrip("/") or "/"), mask
                    )
                )
                self._folders[number] = folder, names
                for entry in os.scandir(whole):
                    names.add(entry.name)
                    if is_new and not entry.name.startswith(_TEMPORARY):
                        _say("created", os.path.join(folder, entry.name))
                    if self._recursive and entry.is_dir(follow_symlinks=False):
                        waiting.append(os.path.join(folder, entry.name))
            except OSError as error:
                if not folder or error.errno == errno.ENOSPC:
                    raise

    def _drop(self, top: str) -> None:
        for number, (folder, _) in list(self._folders.items()):
            if folder == top or folder.startswith(top + "/"):
                self._system.inotify_rm_watch(self._descriptor, number)
                del self._folders[number]

    def run(self) -> None:
        """Reports changes until the folder itself has gone."""
        while True:
            sys.stdout.flush()
            data, at = os.read(self._descriptor, 65536), 0
            while at < len(data):
                number, mask, cookie, size = _EVENT.unpack_from(data, at)
                at += _EVENT.size + size
                if mask & _OVERFLOW:
                    raise OSError(errno.EOVERFLOW, "too many changes")
                if number in self._folders:
                    if mask & (_DELETE_SELF | _MOVE_SELF | _IGNORED) and not self._folders[number][0]:
                        return
                    self._take(number, mask, cookie, os.fsdecode(data[at - size : at].rstrip(b"\0")))

    def _take(self, number: int, mask: int, cookie: int, name: str) -> None:
        folder, names = self._folders[number]
        path = os.path.join(folder, name)
        if not name or name.startswith(_TEMPORARY):
            self._staged = cookie or self._staged
        elif mask & (_DELETE | _MOVED_FROM):
            names.discard(name)
            _say("removed" if mask & _DELETE else "renamed", path)
            if mask & _IS_FOLDER:
                self._drop(path)
        elif mask & (_CREATE | _MOVED_TO):
            if name not in names:
                _say("created", path)
            if mask & _MOVED_TO and (name in names or cookie == self._staged):
                _say("written", path)
            names.add(name)
            if mask & _IS_FOLDER and self._recursive:
                self._add(path, is_new=True)
        else:
            _say("written" if mask & _MODIFY else "described", path)


def main(root: str, recursive: str) -> None:
    rename("sandctl-watch")
    try:
        watch = _Watch(root, bool(recursive))
        _say("ready", "")
        watch.run()
    except OSError as error:
        _say("failed", errno.errorcode.get(error.errno or 0, "EIO"))
