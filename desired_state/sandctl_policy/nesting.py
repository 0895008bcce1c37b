"""Mounts whose source lies inside a writable one, such as `.git/hooks` in a workspace.

Whoever can rename a step on the way to a source decides what gets mounted. Linux lets nobody rename what
they see as a mount point, so such a source is safe once every step on the way to it is one.
"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sandctl_policy.paths import below, beneath, host_beneath, host_within, same_place
from sandctl_policy.spec import Mount

HELD = "/run/sandctl-held"


def resolved(mounts: Sequence[Mount]) -> list[Mount]:
    return [replace(mount, source=os.path.realpath(mount.source)) for mount in mounts]


def _is_in_place(inner: Mount, outer: Mount) -> bool:
    """Whether `inner` shows the very thing that `outer` would show there. Both are resolved."""
    return beneath(inner.target, outer.target) and same_place(
        inner.source, os.path.join(outer.source, posixpath.relpath(inner.target, outer.target))
    )


def _writable_around(inner: Mount, mounts: Sequence[Mount]) -> Mount | None:
    """The mount that `inner` lies directly in, if that is writable and `inner` covers its own place there."""
    above = (mount for mount in mounts if beneath(inner.target, mount.target))
    outer = max(above, key=lambda mount: len(mount.target), default=None)
    return outer if outer and outer.writable and _is_in_place(inner, outer) else None


def nested(mounts: Sequence[Mount]) -> list[Mount]:
    """The mounts that lie over their own place in a writable mount. The read-only ones are called guards."""
    real = resolved(mounts)
    return [mount for mount, found in zip(mounts, real, strict=True) if _writable_around(found, real)]


def pins(mounts: Sequence[Mount]) -> list[Mount]:
    """Each folder between a nested mount and the one around it, mounted on itself so that it can't be renamed."""
    real = resolved(mounts)
    return list(dict.fromkeys(pin for inner in real for pin in _pins_for(inner, real)))


def _pins_for(inner: Mount, mounts: Sequence[Mount]) -> Iterator[Mount]:
    if outer := _writable_around(inner, mounts):
        names = posixpath.relpath(inner.target, outer.target).split("/")
        for depth in range(1, len(names)):
            yield Mount(
                os.path.join(outer.source, *names[:depth]), posixpath.join(outer.target, *names[:depth]), True
            )


def holds(mounts: Sequence[Mount]) -> list[Mount]:
    """A second mount of each nested source, out of the way.

    When the host replaces such a source, as git does its config, Linux drops the mount that lay over it. This
    one stays, so the old inode's number is not used again, and a new number gives the replacement away.
    """
    return [
        Mount(mount.source, f"{HELD}/{number}", False)
        for number, mount in enumerate(resolved(nested(mounts)))
    ]


def swapped_through(
    step: str, mounts: Sequence[Mount], holding: Sequence[Mount] | None = None
) -> Mount | None:
    """Which of a container's resolved mounts, if any, would let it put something else at `step`.

    `holding` lists the mounts that are still in place. By default, all are.
    """
    holding = mounts if holding is None else holding
    for outer in mounts:
        if (
            outer.writable
            and host_beneath(step, outer.source)
            and not any(host_within(step, inner.source) and _is_in_place(inner, outer) for inner in holding)
        ):
            return outer
    return None


def place_in(outer: Mount, path: str) -> str:
    """Where a container sees the host's `path`, which lies in the resolved `outer`."""
    return posixpath.join(outer.target, *below(path, outer.source))
