"""Trees on disk: making any, and describing one with none of sandctl's code."""

import os
import stat
from pathlib import Path

from hypothesis import strategies as st

_NAMES = st.sampled_from(
    ["a", "b", "a.b", "a-", "A", " ", "é", "-x", "a\nb", "\udcff", '"\\', ".sandctl-restoring"]
)
_TIMES = st.sampled_from([0, 1, -(10**9), 1_700_000_000_123_456_789, 4_000_000_000 * 10**9])
_LINES = st.lists(st.sampled_from([b"one\n", b"two\r\n", b"\n", b"-- x\n", b"\xff"]), max_size=12).map(
    b"".join
)
_LARGE = (bytes(2**20), bytes(2**20) + b"x", b"y" * 2**21)
_CONTENTS = _LINES | st.binary(max_size=20) | st.integers(0, 2).map(_LARGE.__getitem__)
_FILES = st.tuples(st.just("file"), _CONTENTS, st.sampled_from([0o644, 0o755, 0o400, 0o000, 0o666]), _TIMES)
_LINKS = st.tuples(
    st.just("link"), st.sampled_from(["a", "../..", "/etc/passwd", "é/\udcfe"]), st.none(), _TIMES
)
_FURTHER_NAMES = st.tuples(st.just("hard"), st.none(), st.none(), st.none())


def _folders(inner):
    return st.tuples(st.just("folder"), inner, st.sampled_from([0o755, 0o700, 0o500, 0o1777]), _TIMES)


trees = st.recursive(
    st.dictionaries(_NAMES, _FILES | _LINKS | _FURTHER_NAMES, max_size=4),
    lambda inner: st.dictionaries(_NAMES, _FILES | _LINKS | _FURTHER_NAMES | _folders(inner), max_size=4),
    max_leaves=4,
)


def plant(folder, tree, files=None):
    files = [] if files is None else files
    for name, (kind, content, mode, time) in tree.items():
        path = Path(folder, name)
        if kind == "hard":
            if files:
                os.link(files[0], path)
            continue
        if kind == "link":
            path.symlink_to(content)
        elif kind == "file":
            path.write_bytes(content)
            files.append(path)
        else:
            path.mkdir()
            plant(path, content, files)
        if mode is not None:
            path.chmod(mode if os.geteuid() == 0 else mode | (0o700 if kind == "folder" else 0o400))
        os.utime(path, ns=(time, time), follow_symlinks=False)


def described(folder):
    """By relative path: kind, mode, content, time, and the first name of the same file."""
    found, first = {}, {}
    for path in sorted(
        Path(parent, name) for parent, *names in os.walk(folder) for part in names for name in part
    ):
        status, name = path.lstat(), str(path.relative_to(folder))
        kind = stat.S_IFMT(status.st_mode)
        content = (
            os.readlink(path) if kind == stat.S_IFLNK else path.read_bytes() if kind == stat.S_IFREG else None
        )
        found[name] = (
            kind,
            stat.S_IMODE(status.st_mode),
            content,
            status.st_mtime_ns,
            first.setdefault(status.st_ino, name),
        )
    return found


FINGERPRINT = r"""
find . -mindepth 1 -path ./.sandctl -prune -o ! -type d -printf '%p %y %m %T@ %n %l\n' -o -printf '%p %m %T@\n' | sort
find . -path ./.sandctl -prune -o -type f -print0 | sort -z | xargs -0r sha256sum
"""
"""As `described`, for a sandbox to run."""
