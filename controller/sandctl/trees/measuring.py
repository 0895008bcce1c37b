"""How much of the disk a tree takes up."""

import os
import stat
from collections.abc import Sequence
from contextlib import closing, suppress

from sandctl.engine.capture import capture
from sandctl.engine.protocol import Engine
from sandctl.ids import ContainerId
from sandctl.trees.inside.cursor import READ, Cursor
from sandctl.trees.inside.entries import Refusal
from sandctl.trees.tree import Roots

ENTRY_COST = 4096
"""The least that a tree is charged for each of its entries, or empty files could use up the disk's inodes."""
_COUNT = 'exec 2>/dev/null; du -skx "$@" | while read -r k _; do echo "k $k"; done; echo n $(find "$@" -xdev | wc -l)'
_PATIENCE = 60.0


def measure_here(roots: Roots) -> int:
    """Raises Refusal if the tree is too deep to count."""
    blocks, entries, counted, waiting = 0, 0, set[int](), list(roots)
    with closing(Cursor(roots, READ)) as cursor:
        while waiting:
            with suppress(OSError), os.scandir(cursor.to(path := waiting.pop())) as listed:
                for one in listed:
                    try:
                        found = one.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    entries += 1
                    if stat.S_ISDIR(found.st_mode):
                        waiting.append(f"{path}/{one.name}")
                    elif found.st_nlink > 1:
                        if found.st_ino in counted:
                            continue
                        counted.add(found.st_ino)
                    blocks += found.st_blocks
    return max(blocks * 512, entries * ENTRY_COST)


def measure_inside(engine: Engine, container_id: ContainerId, folders: Sequence[str]) -> int:
    """Counts in the container with `du` and `find`, so the image needs no Python."""
    said = capture(engine, container_id, ["/bin/sh", "-c", _COUNT, "sh", *folders], _PATIENCE, cwd="/").output
    sums = {"k": 0, "n": 0}
    for unit, _, number in (line.partition(" ") for line in said.splitlines()):
        if unit in sums and number.isascii() and number.isdecimal() and len(number) < 16:
            sums[unit] += int(number)
    if not any(sums.values()):
        raise Refusal("its files could not be counted; the image needs du and find")
    return max(sums["k"] * 1024, (sums["n"] - len(folders)) * ENTRY_COST)
