"""Host paths: where sandctl keeps things, and how one path relates to another."""

import os
from collections.abc import Iterator

import platformdirs

_MOST_LINKS = 40


def user_state_folder() -> str:
    return platformdirs.user_state_dir("sandctl")


def user_config_folder() -> str:
    return platformdirs.user_config_dir("sandctl")


def absolute(path: str, base: str) -> str:
    """With `~` expanded and `..` folded, but with links left alone."""
    return "/" + os.path.normpath(os.path.join(base, os.path.expanduser(path))).lstrip("/")


def beneath(path: str, folder: str) -> bool:
    """Strictly inside."""
    return path != folder and path.startswith(folder.rstrip("/") + "/")


def within(path: str, folder: str) -> bool:
    return path == folder or beneath(path, folder)


def overlap(one: str, other: str) -> bool:
    return within(one, other) or within(other, one)


def steps(path: str) -> Iterator[tuple[str, list[str]]]:
    """Each real location that opening `path` passes through, with the names still to follow.

    Whoever can write one of these locations decides what `path` means.
    """
    here, rest, links = "/", path.split("/"), 0
    while rest:
        step = os.path.normpath(os.path.join(here, rest.pop(0)))
        yield step, rest
        try:
            target = os.readlink(step)
        except OSError:
            here = step
            continue
        links += 1
        if links > _MOST_LINKS:
            return
        here, rest = "/" if target.startswith("/") else here, target.split("/") + rest
