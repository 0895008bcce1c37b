"""Whoever a command runs for: this process, or a thin client of the command server."""

import os
import sys
from collections.abc import Coroutine, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from sandctl.cli import thin

if TYPE_CHECKING:
    from sandctl.api.routing import Router
    from sandctl.core import Core
    from sandctl.service.policy_source import PolicySource

T = TypeVar("T")


class Invoker:
    """This process."""

    router: "Router | None" = None
    """The instance, where it is open already."""
    environ: Mapping[str, str] = os.environ

    def stream(self, descriptor: int) -> TextIO:
        return sys.stdout if descriptor == 1 else sys.stderr

    def stdin(self) -> Iterator[bytes]:
        return iter(thin.read_stdin, b"")

    async def write(self, core: "Core", descriptor: int, data: bytes) -> None:
        await core.blocking(thin.write, descriptor, data)

    def wait(self, core: "Core", work: Coroutine[Any, Any, T]) -> T:
        """Runs the work. If the invoker gives up, this cancels the work and raises KeyboardInterrupt."""
        return core.run(work)

    def admit(self, source: "PolicySource") -> None:
        """Lets the command server decline the command. It is called before the command does or prints anything."""

    def require_own_process(self) -> None:
        """Makes the command server decline a command that needs the client's terminal or working folder."""


invoker: ContextVar[Invoker] = ContextVar("invoker", default=Invoker())  # noqa: B039  (it has no state)
