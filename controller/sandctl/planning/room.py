"""Who gets a place under `maxContainers`, who gives one up, and who waits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from sandctl_policy.identity import SandboxKey

Standing = Literal["idle", "changing", "arriving", "leaving", "staying"]
"""How readily a sandbox gives up its place.

A `changing` one is idle, but in the middle of a rollout. An `arriving` one is starting, or has not yet been used by
the caller that it was started for. A `staying` one is busy or always on.
"""


@dataclass(frozen=True)
class Occupant:
    key: SandboxKey
    standing: Standing
    idle_since: float = 0


@dataclass(frozen=True)
class Waiter:
    """Only a caller's `use` may take an idle sandbox's place, or wait for one to become idle."""

    key: SandboxKey
    use: bool


@dataclass
class Seating:
    """A waiter that is in none of these goes on waiting."""

    admit: list[SandboxKey] = field(default_factory=list)
    evict: list[SandboxKey] = field(default_factory=list)
    refuse: list[SandboxKey] = field(default_factory=list)


def seat(occupants: Sequence[Occupant], line: Sequence[Waiter], most: int) -> Seating:
    seating, free = Seating(), most - len(occupants)
    coming_free = sum(occupant.standing == "leaving" for occupant in occupants)
    will_turn_over = any(occupant.standing in ("arriving", "leaving") for occupant in occupants)
    # Spares give way first, and to any sandbox.
    evictable = sorted(
        (occupant for occupant in occupants if occupant.standing in ("idle", "changing")),
        key=lambda occupant: (not occupant.key.is_spare, occupant.standing != "idle", occupant.idle_since),
    )
    for waiter in sorted(line, key=lambda waiter: (not waiter.use, waiter.key.is_spare)):
        lacking = max(1 - free - coming_free, 0)
        victims = [o for o in evictable if waiter.use or (o.key.is_spare and not waiter.key.is_spare)][
            :lacking
        ]
        if len(victims) < lacking:
            seating.refuse += [] if waiter.use and will_turn_over else [waiter.key]
            continue
        seating.admit += [waiter.key] if free > 0 else []
        seating.evict += [victim.key for victim in victims]
        evictable = [occupant for occupant in evictable if occupant not in victims]
        free, coming_free, will_turn_over = free - 1, coming_free + len(victims), True
    return seating
