"""Files' owners, links' targets, and their extended attributes under one prefix. The paths come on stdin, as JSON."""

from __future__ import annotations

import grp
import json
import os
import pwd
import sys
from contextlib import suppress
from typing import Any, Callable


def _name(number: int, look_up: Callable[[int], Any]) -> str:
    try:
        return str(look_up(number)[0])
    except KeyError:
        return str(number)


def _attributes(path: str, prefix: str) -> dict[str, str]:
    found = {}
    with suppress(OSError):
        for name in os.listxattr(path):
            if name.startswith(prefix):
                found[name[len(prefix) :]] = os.getxattr(path, name).decode(errors="replace")
    return found


def _replace(path: str, prefix: str, wanted: dict[str, str]) -> None:
    for name in _attributes(path, prefix).keys() - wanted.keys():
        os.removexattr(path, prefix + name)
    for name, value in wanted.items():
        os.setxattr(path, prefix + name, value.encode())


def main(prefix: str, own_name: str) -> None:
    """The user and group that it runs as are called `own_name`, if that is given."""
    asked, told = json.load(sys.stdin), {}
    for path in asked["paths"]:
        if asked["set"] is not None:
            try:
                _replace(path, prefix, asked["set"])
            except OSError as error:
                sys.exit(error.strerror)
        with suppress(OSError):
            found = os.lstat(path)
            told[path] = {
                "owner": own_name * (found.st_uid == os.getuid()) or _name(found.st_uid, pwd.getpwuid),
                "group": own_name * (found.st_gid == os.getgid()) or _name(found.st_gid, grp.getgrgid),
                "metadata": {
                    os.fsencode(name).decode(errors="replace"): value
                    for name, value in _attributes(path, prefix).items()
                },
                "link": os.readlink(path) if os.path.islink(path) else None,
                "modified": found.st_mtime,
            }
    json.dump(told, sys.stdout)
