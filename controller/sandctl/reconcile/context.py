"""What the parts that apply a plan have in common."""

import threading
import time
from dataclasses import dataclass, field
from typing import Protocol

from sandctl.channel.connections import Connections
from sandctl.core import Core
from sandctl.engine.protocol import Engine
from sandctl.gateway.sockets import Sockets
from sandctl.reconcile.audience import Announcer
from sandctl.reconcile.tunnels import Tunnels
from sandctl.reconcile.work import Work
from sandctl.store.state import State
from sandctl_policy.errors import SandctlError


class Clock(Protocol):
    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...


class WallClock:
    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Abandoned(SandctlError):
    """The launch is no longer wanted, so the sandbox must be looked at again."""


class Postponed(SandctlError):
    """The sync can't go on for now. The code that raises this must arrange another turn for it."""


class Turn(Protocol):
    """A sync's handle on the queue that runs it."""

    def step_aside(self) -> None:
        """Gives this key's place in the queue to another. Call it before a long wait."""

    def check(self) -> None:
        """Raises Postponed if the leader is ending or the sandbox is to be put away. Call it during a long wait."""

    def wake(self) -> None:
        """Gives the key another turn. Any thread may call it."""

    def has_caller(self) -> bool:
        """Whether somebody is waiting to use the sandbox."""


@dataclass(frozen=True)
class Context:
    state: State
    engine: Engine
    connections: Connections
    sockets: Sockets
    tunnels: Tunnels
    work: Work
    reporter: Announcer
    clock: Clock
    core: Core
    closing: threading.Event = field(default_factory=threading.Event)
    steering: threading.Lock = field(default_factory=threading.Lock)
    proven: set[str] = field(default_factory=set)
    """The blueprints' subjects and the image ids that have been seen to run a command."""
