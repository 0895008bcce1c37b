"""What can be asked of one sandbox's sync, and what comes of it."""

from dataclasses import dataclass, field
from typing import Literal

from sandctl.engine.protocol import Container
from sandctl.errors import SandboxFailed
from sandctl.ids import ContainerId
from sandctl.planning.actions import Action, Decision, Ending
from sandctl.planning.observed import ObservedSandbox
from sandctl.store.applied import Applied
from sandctl.store.records import Hold
from sandctl_policy.errors import SandctlError

Lane = Literal["upkeep", "use", "rollout"]
"""Nothing is launched in `upkeep`, so a stop or a revocation never waits behind a slow start."""


@dataclass(frozen=True)
class Renewal:
    """A request to replace a container. It names the container, so that asking twice replaces only once."""

    container_id: ContainerId
    reason: str


@dataclass(frozen=True)
class Converge:
    """Make the sandbox match the policy. A `patient` wish honours backoff and grace."""

    launches: bool
    patient: bool = True
    renewal: Renewal | None = None


@dataclass(frozen=True)
class Use:
    """A caller wants it running, and may take an idle sandbox's place for that."""

    renewal: Renewal | None = None
    tools: tuple[str, ...] | None = None
    """The tools that the caller has narrowed the sandbox to, in case a purge has dropped that list."""


@dataclass(frozen=True)
class PutAway:
    """Stop or remove the sandbox until its next use."""

    hold: Hold
    ending: Ending | None = None


Wish = Converge | Use | PutAway
EVICT = PutAway("evicted")


def lane_of(wish: Wish) -> Lane:
    if isinstance(wish, Use):
        return "use"
    return "rollout" if isinstance(wish, Converge) and wish.launches else "upkeep"


@dataclass(frozen=True)
class Look:
    """One sandbox at one moment, and what should be done about it."""

    applied: Applied
    found: ObservedSandbox
    decision: Decision
    revoked: frozenset[ContainerId] = frozenset()


@dataclass(frozen=True)
class Serving:
    """The container that takes a sandbox's work.

    Unless it is `settled`, a change is still on its way to it. With `leftovers`, a predecessor is draining.
    """

    container: Container
    applied: Applied
    settled: bool
    leftovers: bool


@dataclass
class Outcome:
    """`last` is how the sync left it. `message` is the first `error`'s, with secrets taken out."""

    done: list[Action] = field(default_factory=list)
    last: Look | None = None
    error: Exception | None = None
    message: str = ""
    checked: bool = False
    postponed: bool = False
    """It waits for a place or an image, or has made way for another wish."""

    def check(self) -> None:
        if isinstance(self.error, SandctlError):
            self.error.args = (self.message,)
            raise self.error
        if self.error is not None:
            raise SandboxFailed(self.message)
