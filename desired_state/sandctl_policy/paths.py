"""Host paths: where sandctl keeps things, and how one path relates to another."""

import os
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache

import platformdirs
from platformdirs.unix import Unix

SANDBOX_HOME = "/home/sandbox"
_MOST_LINKS = 40
# On macOS these prefixes also lead to the root, without being links: the data volume, and the kernel's lookup
# prefixes.
_MAC_ROOTS = re.compile(r"^(/system/volumes/data|/\.nofollow|/\.resolve/\d+)+(?=/|$)")


def user_state_folder() -> str:
    return platformdirs.user_state_dir("sandctl")


def user_config_folder() -> str:
    """The Unix folder, on macOS too.

    The Mac's own config folder also holds the state, so no workspace could lie in it.
    """
    return Unix("sandctl").user_config_dir


def config_folders() -> list[str]:
    return list(dict.fromkeys([user_config_folder(), platformdirs.user_config_dir("sandctl")]))


def on_mac() -> bool:
    return sys.platform == "darwin"


def absolute(path: str, base: str) -> str:
    """With `~` expanded and `..` folded, but with links left alone."""
    return "/" + os.path.normpath(os.path.join(base, os.path.expanduser(path))).lstrip("/")


def beneath(path: str, folder: str) -> bool:
    """Strictly inside."""
    return path != folder and path.startswith(folder.rstrip("/") + "/")


def within(path: str, folder: str) -> bool:
    return path == folder or beneath(path, folder)


@lru_cache(maxsize=4096)
def _plain(path: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", path).casefold())


def _folded(path: str) -> str:
    """One spelling for all that a file system could take for one name."""
    return (_MAC_ROOTS.sub("", _plain(path)) or "/") if on_mac() else _plain(path)


def from_the_root(path: str) -> str:
    """Strips a Mac's prefix for its data volume, which is reached through /System but is not a system folder."""
    return _folded(path) if on_mac() else path


def _is_same_file(one: str, other: str) -> bool:
    try:
        return os.path.samestat(os.lstat(one), os.lstat(other))
    except OSError:
        return False


def _ignores_case(folder: str) -> bool:
    """Whether the folder's file system ignores case. The folder may not exist yet, so the nearest that does is tested."""
    while folder != "/" and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    try:
        name = next((name for name in os.listdir(folder) if name.swapcase() != name), None)
    except OSError:
        name = None
    here = os.path.join(folder, name) if name else folder
    other = os.path.join(os.path.dirname(here), os.path.basename(here).swapcase())
    return other != here and _is_same_file(here, other)


def same_place(one: str, other: str) -> bool:
    """Whether the host takes two spellings for one path. Links are not followed."""
    if one == other or _folded(one) != _folded(other):
        return one == other
    # A Mac's volume may be case-sensitive. Assuming that it is not can only cause more refusals.
    if on_mac() or _is_same_file(one, other):
        return True
    (parent, name), (other_parent, other_name) = os.path.split(one), os.path.split(other)
    return same_place(parent, other_parent) and (name == other_name or _ignores_case(parent))


def below(path: str, folder: str) -> list[str]:
    """The names that lead from `folder` to a path that is `host_within` it."""
    count = len(_folded(path).rstrip("/").split("/")) - len(_folded(folder).rstrip("/").split("/"))
    return path.split("/")[-count:] if count else []


def host_within(path: str, folder: str) -> bool:
    """As `within`, for the host's paths, whose file system may ignore case and the form of accents."""
    if within(path, folder):
        return True
    if not within(_folded(path), _folded(folder)):
        return False
    return same_place(path.rsplit("/", len(below(path, folder)))[0] or "/", folder)


def host_beneath(path: str, folder: str) -> bool:
    return host_within(path, folder) and not same_place(path, folder)


def _spelled(path: str) -> set[str]:
    return {path.rstrip("/"), _folded(path).rstrip("/")}


def _way_to(path: str) -> set[str]:
    """The path and each folder above it, both as spelled and folded."""
    splits = (spelling.split("/") for spelling in _spelled(path))
    return {"/".join(names[:depth]) for names in splits for depth in range(1, len(names) + 1)}


class PathIndex:
    """Host paths, to be compared with another without going through them all."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = {path: rank for rank, path in enumerate(paths)}

    def _by(self, keys_of: Callable[[str], set[str]]) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self._paths:
            for key in keys_of(path):
                index[key].append(path)
        return index

    @cached_property
    def _at(self) -> dict[str, list[str]]:
        return self._by(_spelled)

    @cached_property
    def _under(self) -> dict[str, list[str]]:
        return self._by(_way_to)

    def around(self, path: str) -> set[str]:
        """The indexed paths that `path` is `host_within`."""
        near = {found for key in _way_to(path) for found in self._at.get(key, ())} if self._paths else ()
        return {folder for folder in near if host_within(path, folder)}

    def inside(self, folder: str) -> set[str]:
        """The indexed paths that are `host_within` the folder."""
        near = {found for key in _spelled(folder) for found in self._under.get(key, ())}
        return {path for path in near if host_within(path, folder)}

    def first_overlapping(self, path: str) -> str | None:
        return min(self.around(path) | self.inside(path), key=self._paths.__getitem__, default=None)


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
