"""What the parts that apply a plan have in common."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from sandctl.channel.connections import Connections
from sandctl.engine.protocol import Engine
from sandctl.ledger.state import State
from sandctl.reconcile.work import Work
from sandctl_policy.errors import SandctlError


class Reporter(Protocol):
    """Where the loop says what it does. Each event is a constant text; what varies goes in fields."""

    def info(self, event: str, **fields: Any) -> None: ...

    def warning(self, event: str, **fields: Any) -> None: ...

    def error(self, event: str, **fields: Any) -> None: ...

    def progress(self, subject: str, text: str | None) -> None:
        """The latest of many lines about one long job; None when it is over."""


class Clock(Protocol):
    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...


class WallClock:
    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Abandoned(SandctlError):
    """The work in hand is no longer wanted: the policy has moved on, or the process is ending."""


@dataclass(frozen=True)
class Context:
    state: State
    engine: Engine
    connections: Connections
    work: Work
    reporter: Reporter
    clock: Clock
    closing: threading.Event = field(default_factory=threading.Event)

    def check_open(self) -> None:
        if self.closing.is_set():
            raise Abandoned("sandctl is shutting down")
