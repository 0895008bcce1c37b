"""Tells a state folder that was moved from one that was copied.

A copy has its original's id, so it would take that one's containers and storage for its own. Each folder
therefore records where it was last used, and of the folders that have one id, only one may be opened.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

from sandctl.errors import StateError
from sandctl.store.applied import AppliedPolicy
from sandctl.store.claims import Claims
from sandctl.store.disk import read_json, same_file, write_json
from sandctl.store.instance import Instance
from sandctl.store.locks import Locks
from sandctl.store.registry import Registry

SEPARATING = "separating.json"


@dataclass(frozen=True)
class Home:
    """`number` grows with each move. It is 0 for a folder whose only record is its applied policy."""

    path: str
    number: int

    @classmethod
    def read(cls, folder: str) -> "Home":
        if stored := read_json(os.path.join(folder, "home.json")):
            return cls(stored["path"], stored["number"])
        applied = AppliedPolicy(folder, Locks(folder)).find()
        return cls(applied.policy.controller["stateDir"] if applied else folder, 0)

    def move_to(self, folder: str) -> None:
        content = {"path": os.path.realpath(folder), "number": self.number + 1}
        write_json(os.path.join(folder, "home.json"), content)


def require_original(folder: str, instance_id: str) -> None:
    command = f"sandctl separate {shlex.quote(folder)}"
    if os.path.exists(os.path.join(folder, SEPARATING)):
        raise StateError(f"{folder} is halfway to being an instance of its own; run `{command}` again")
    if original := original_of(folder, instance_id):
        raise StateError(
            f"{folder} is a copy of the state folder {original}, whose containers and files it must not touch; "
            f"to make it an instance of its own, run `{command}`. To have it replace that one, delete that one first"
        )


def original_of(folder: str, instance_id: str) -> str | None:
    """The folder that this one is a copy of, if that still exists or can't be checked."""
    home = Home.read(folder)
    has_moved = not same_file(home.path, folder)
    if has_moved and _is_out_of_sight(home.path):
        return home.path
    places = [home.path, *Registry().read().private]
    if not home.number:  # it may have been copied and used before homes were recorded
        parts = Claims(folder, instance_id).parts()
        places += [str(above) for part in parts for above in PurePath(part).parents]
    others = (other for other in in_use_at(places, instance_id) if not same_file(other, folder))
    best = max(others, key=lambda other: _standing(other, instance_id), default=None)
    is_outranked = best and (has_moved or _standing(best, instance_id) > _standing(folder, instance_id))
    return best if is_outranked else None


def in_use_at(places: list[str], instance_id: str) -> Iterator[str]:
    """The places that hold a state folder of this instance which has not been moved since its last use."""
    for place in dict.fromkeys(places):
        with suppress(StateError, OSError):
            instance = Instance.read(place)
            if instance and instance.id == instance_id and same_file(Home.read(place).path, place):
                yield place


def _is_out_of_sight(folder: str) -> bool:
    try:
        Instance.read(folder)
    except (StateError, OSError):
        return True
    return False


def _standing(folder: str, instance_id: str) -> tuple[int, bool, int]:
    """Ranks folders that share an id.

    The one moved last wins, then one whose storage is where its policy says, then the older.
    """
    applied = AppliedPolicy(folder, Locks(folder)).find()
    roots = applied.roots if applied else set()
    keeps_to_itself = all(os.path.dirname(part) in roots for part in Claims(folder, instance_id).parts())
    made_at = os.stat(os.path.join(folder, "instance.json")).st_ctime_ns
    return Home.read(folder).number, keeps_to_itself, -made_at
