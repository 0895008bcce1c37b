"""How far each change has got, and the revisions that came before. It is stored, so that any leader carries on."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Literal

from sandctl.errors import StateError
from sandctl.store.disk import names_in, private_folder, read_json, remove_file, write_json
from sandctl_policy.policy import Policy
from sandctl_policy.targets import Targets

Stage = Literal["canary", "open", "complete", "halted"]


@dataclass(frozen=True)
class Revision:
    """A policy, by its fingerprint, with the ids that its images had."""

    number: int
    at: float
    policy: str
    images: Mapping[str, str | None]
    change: str
    templates: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rollout:
    """The rollout of one template, which `revision` brought in. It is `proven` once it has served beyond any canaries."""

    revision: int
    stage: Stage
    proven: bool = False
    wanted: bool = True
    canaries: Mapping[str, float | None] = field(default_factory=dict)
    """Each canary, with the time at which it got the change. After a halt, this is the one sandbox that keeps trying."""
    reason: str = ""
    went_bad: bool = False
    """Whether it halted because a serving canary became unhealthy. Trying again can't clear such a halt."""
    forgiven: Mapping[str, int] = field(default_factory=dict)
    """Each sandbox's count of failures when the rollout was last resumed. Only later failures count."""


@dataclass(frozen=True)
class Book:
    """`tags` are the images' names that sandctl has made, and must remove."""

    revisions: tuple[Revision, ...] = ()
    rollouts: Mapping[str, Rollout] = field(default_factory=dict)
    paused: bool = False
    tags: tuple[str, ...] = ()

    @property
    def under_way(self) -> dict[str, Rollout]:
        return {name: one for name, one in self.rollouts.items() if one.wanted and one.stage != "complete"}

    def outcome(self, revision: Revision) -> Literal["good", "halted", "untried"]:
        own = [self.rollouts[template] for template in revision.templates if template in self.rollouts]
        if any(one.stage == "halted" for one in own):
            return "halted"
        return (
            "good" if any(one.proven for one in own) and not any(one.canaries for one in own) else "untried"
        )

    def revision(self, number: int) -> Revision | None:
        return next((one for one in self.revisions if one.number == number), None)


class Rollouts:
    """Whoever writes holds the policy's lock."""

    def __init__(self, state_folder: str, targets_of: Callable[[Policy], Targets]) -> None:
        self._path = os.path.join(state_folder, "rollouts.json")
        self._policies = os.path.join(state_folder, "revisions")
        self._targets_of = targets_of
        self._cached: tuple[object, Book] = None, Book()
        self.targets = lru_cache(maxsize=4)(self._targets)

    def read(self) -> Book:
        try:
            found = os.stat(self._path)
        except FileNotFoundError:
            return Book()
        if (cached := self._cached)[0] != (stamp := (found.st_ino, found.st_mtime_ns, found.st_size)):
            stored = read_json(self._path) or asdict(Book())
            revisions = tuple(Revision(**one) for one in stored["revisions"])
            rollouts = {name: Rollout(**one) for name, one in stored["rollouts"].items()}
            cached = self._cached = stamp, Book(revisions, rollouts, stored["paused"], tuple(stored["tags"]))
        return cached[1]

    def write(self, book: Book, policy: Policy | None = None) -> None:
        """`policy` is the newest revision's."""
        if policy and not os.path.exists(path := os.path.join(self._policies, policy.fingerprint)):
            private_folder(self._policies)
            write_json(path, {"policy": policy.dump()})
        write_json(self._path, asdict(book))
        self._cached = None, book
        for name in set(names_in(self._policies)) - {one.policy for one in book.revisions}:
            remove_file(os.path.join(self._policies, name))

    def _targets(self, fingerprint: str) -> Targets | None:
        with suppress(StateError):
            if stored := read_json(os.path.join(self._policies, fingerprint)):
                return self._targets_of(Policy.restore(stored["policy"]))
        return None
