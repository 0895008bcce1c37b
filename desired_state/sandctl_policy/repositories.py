"""What git needs, beside a workspace, to work in a container. Only git's pointer files are read; nothing is run."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sandctl_policy.nesting import place_in, resolved
from sandctl_policy.paths import below, host_within, same_place, within
from sandctl_policy.reading.files import read_regular_file
from sandctl_policy.spec import Mount

_DEEPEST_ALTERNATE = 6  # as in git
_MOST_ALTERNATES = 32


def _text(path: str) -> str:
    try:
        return os.fsdecode(read_regular_file(path) or b"")
    except (OSError, ValueError):
        return ""


def _line(path: str) -> str:
    line = _text(path).partition("\n")[0].rstrip("\r")
    return line if line.isprintable() else ""


def _followed(folder: str, pointer: str) -> str:
    return os.path.realpath(os.path.join(folder, pointer))


def _seen_at(folder: str, pointer: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(folder, pointer)).lstrip("/")


@dataclass(frozen=True)
class Repository:
    """`top` is the checkout's real folder. `pointer` leads from there to its git folder, as it is written."""

    top: str
    pointer: str

    @classmethod
    def around(cls, folder: str) -> "Repository | None":
        """The repository that `folder` is in.

        One at the home folder does not count, since that usually holds dotfiles.
        """
        top, home = os.path.realpath(folder), os.path.realpath(os.path.expanduser("~"))
        while not host_within(home, top):
            if os.path.lexists(os.path.join(top, ".git")):
                return cls.at(top)
            top = os.path.dirname(top)
        return None

    @classmethod
    def at(cls, top: str) -> "Repository | None":
        entry = os.path.join(top, ".git")
        if os.path.isdir(entry):
            pointer = os.readlink(entry) if os.path.islink(entry) else ".git"
        else:
            pointer = _line(entry).partition("gitdir: ")[2]
        found = cls(top, pointer)
        is_whole = (
            pointer and os.path.lexists(f"{found.own}/HEAD") and os.path.isdir(f"{found.common}/objects")
        )
        return found if is_whole else None

    @property
    def own(self) -> str:
        """The git folder that holds this checkout's HEAD and index."""
        return _followed(self.top, self.pointer)

    @property
    def common(self) -> str:
        """The git folder that holds the objects, config and hooks, which a repository's worktrees share."""
        return _followed(self.own, self._to_common)

    @property
    def _to_common(self) -> str:
        return _line(f"{self.own}/commondir") or "."

    @property
    def _to_checkout(self) -> str | None:
        """A submodule's `core.worktree`, by which git finds its way back."""
        found = re.search(r'(?mi)^\s*worktree\s*=\s*"?([^"\n\0]+?)"?\s*$', _text(f"{self.own}/config"))
        return found[1] if found else None

    @property
    def is_redirected(self) -> bool:
        """git itself writes `commondir` only in `worktrees/<name>`, to lead two folders up."""
        return os.path.lexists(f"{self.own}/commondir") and not (
            same_place(os.path.dirname(self.own), f"{self.common}/worktrees")
        )

    @property
    def kind(self) -> str:
        if self.own != self.common:
            return "a git worktree"
        if self._to_checkout:
            return "a git submodule"
        return "a git checkout that keeps data elsewhere"

    def place(self, wanted: str) -> str:
        """Where the checkout must be in a container for git to find its way back: `wanted`, or beneath it."""
        if (back := self._to_checkout) is None or not same_place(_followed(self.own, back), self.top):
            return wanted
        if _seen_at(_seen_at(wanted, self.pointer), back) == wanted:
            return wanted
        if os.path.isabs(back):
            return _seen_at("/", back)
        if os.path.isabs(self.pointer):
            return _seen_at(self.pointer, back)
        return posixpath.join(wanted, *below(self.top, os.path.commonpath([self.top, self.own])))

    def needs(self, place: str) -> list[Mount]:
        """All that git reads of a checkout at `place`, the outermost first."""
        own = _seen_at(place, self.pointer)
        common = _seen_at(own, self._to_common)
        needs = [Mount(self.common, common, True), Mount(self.own, own, True)]
        # Tools that keep many checkouts link these to one store.
        for name in ("objects", "refs", "logs"):
            if os.path.islink(link := f"{self.common}/{name}") and os.path.isdir(link):
                needs.append(Mount(os.path.realpath(link), _seen_at(common, os.readlink(link)), True))
        objects = next((need for need in needs[2:] if need.source == _followed(self.common, "objects")), None)
        return [*needs, *_alternates(objects or Mount(f"{self.common}/objects", f"{common}/objects", True))]

    def way_back(self, place: str) -> Mount | None:
        """A worktree's `.git`, where its repository looks for it. Finding none, `git gc` would forget the worktree."""
        if self.own == self.common or not (back := _line(f"{self.own}/gitdir")):
            return None
        target = _seen_at(_seen_at(place, self.pointer), back)
        is_ours = same_place(_followed(self.own, back), entry := f"{self.top}/.git")
        return Mount(entry, target, False) if is_ours and target != f"{place}/.git" else None

    def submodules(self) -> Iterator["Repository"]:
        """Those that are checked out, at any depth."""
        for path in dict.fromkeys(
            re.findall(r'(?m)^\s*path\s*=\s*"?([^"\n\0]+?)"?\s*$', _text(f"{self.top}/.gitmodules"))
        ):
            top = os.path.realpath(os.path.join(self.top, path))
            if top != self.top and within(top, self.top) and (found := Repository.at(top)):
                yield found
                yield from found.submodules()


def _alternates(objects: Mount) -> list[Mount]:
    """The object stores that this one borrows from, as after `git clone --shared` or `--reference`."""
    found, latest = [objects], [objects]
    for _ in range(_DEEPEST_ALTERNATE):
        borrowed = (
            Mount(_followed(store.source, line), _seen_at(store.target, line), False)
            for store in latest
            for line in _text(f"{store.source}/info/alternates").splitlines()[:_MOST_ALTERNATES]
            if line.isprintable() and line and not line.startswith("#")
        )
        latest = [m for m in dict.fromkeys(borrowed) if m not in found and os.path.isdir(f"{m.source}/pack")]
        found += latest
    return found[1:]


def lacking(needs: Sequence[Mount], mounts: Sequence[Mount]) -> list[Mount]:
    """Those of `needs` that a container with these mounts does not see. A read-only one is the user's choice."""
    have, lacks = resolved(mounts), []
    for need in needs:
        if not any(
            host_within(need.source, m.source) and place_in(m, need.source) == need.target for m in have
        ):
            lacks.append(need)
            have.append(need)
    return lacks


@dataclass(frozen=True)
class Layout:
    """How to mount a workspace so that git works in it: at `workdir`, with these binds beside it."""

    repository: Repository
    workdir: str
    binds: list[Mount]
    is_subfolder: bool

    @classmethod
    def of(cls, workspace: Mount, others: Sequence[Mount] = ()) -> "Layout | None":
        """None where the workspace is in no repository."""
        real = os.path.realpath(workspace.source)
        if (repository := Repository.around(real)) is None:
            return None
        names = below(real, repository.top)
        tail = "".join(f"/{name}" for name in names)
        place = repository.place(workspace.target.removesuffix(tail) or workspace.target)
        needs = [Mount(repository.top, place, False)] if names else []
        mounts = [Mount(real, place + tail, True), *others]
        # The rest of the checkout is only to be read, but a commit writes its git folder.
        binds = lacking(needs, mounts) + lacking(repository.needs(place), mounts)
        if back := repository.way_back(place):
            binds += lacking([back], [*mounts, *binds])
            # A source inside the workspace must be held in its own place too.
            if back in binds and not names and not any(m.target == f"{place}/.git" for m in others):
                binds.append(Mount(back.source, f"{place}/.git", False))
        return cls(repository, place + tail, binds, bool(names))
