"""What the loop needs of an engine.

It speaks of a container's phase, not of renaming, and lets an adapter declare what it can do,
so that an engine with fixed names and no live updates fits too. Every call has a deadline,
and raises only EngineError.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from sandctl_policy.spec import ContainerSpec, Limits, Mount

Phase = Literal["pending", "current", "old"]
"""Being set up; taking new work; or finishing the work that it has."""
Status = Literal["running", "paused", "stopped"]
Progress = Callable[[str], None]
STDOUT, STDERR = 1, 2


@dataclass(frozen=True)
class Capabilities:
    """`user` is who must run a container for its files to be the caller's, where that is not the caller's own id."""

    updates_limits: bool
    mounts_sockets: bool = True
    user: str | None = None


@dataclass(frozen=True)
class Request:
    name: str
    labels: Mapping[str, str]
    spec: ContainerSpec
    mounts: Sequence[Mount]


@dataclass(frozen=True)
class Container:
    """`name` is the one it was requested under, whatever its phase."""

    id: str
    name: str
    phase: Phase
    status: Status
    image_id: str
    created_at: float
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Details:
    """What a listing does not tell, or tells late. `exit_code` and `ran_for` describe a run that has ended."""

    status: Status
    limits: Limits
    exit_code: int | None = None
    ran_for: float | None = None


@dataclass(frozen=True)
class Foreign:
    """Another program's container. `image` is the name that it was made from."""

    name: str
    image: str
    image_id: str


@dataclass(frozen=True)
class Event:
    """Something happened to a container or, with no `container_id`, to an image."""

    container_id: str | None
    labels: Mapping[str, str]


class Events(Protocol):
    def __iter__(self) -> Iterator[Event]:
        """Ends when the engine goes away. What happens until the next subscription is not replayed."""

    def close(self) -> None: ...


class Exec(Protocol):
    """A process in a container. One thread may read while another writes."""

    def read(self) -> tuple[int, bytes] | None:
        """The next output and its stream; None at the end, or once closed."""

    def write(self, data: bytes) -> None: ...

    def close_stdin(self) -> None: ...

    def resize(self, rows: int, columns: int) -> None: ...

    def exit_code(self) -> int | None:
        """After the output has ended. None where it is not known."""

    def close(self) -> None:
        """Lets go of the stream. The process is not ended."""


class Engine(Protocol):
    @property
    def address(self) -> str:
        """Where the engine is, such as `unix:///var/run/docker.sock`."""

    def describe(self) -> str:
        """Its name and version."""

    def foreign(self, label: str) -> list[Foreign]: ...

    def capabilities(self) -> Capabilities: ...

    def containers(self, labels: Mapping[str, str | None]) -> list[Container]:
        """Those made by `create` that have all of `labels`; None matches any value."""

    def inspect(self, container_id: str) -> Details: ...

    def logs(self, container_id: str) -> str:
        """The last lines that its main process wrote."""

    def create(self, request: Request) -> Container:
        """A pending container that is not yet started. There is at most one for a name."""

    def promote(self, container: Container) -> None:
        """Makes it current. Any other of that name must have been demoted."""

    def demote(self, container: Container) -> None: ...

    def start(self, container: Container) -> None:
        """Also resumes one that is paused."""

    def stop(self, container: Container) -> None: ...

    def update(self, container_id: str, limits: Limits) -> None: ...

    def remove(self, container_id: str) -> None:
        """Returns once it is gone, also where it was gone already."""

    def exec(
        self,
        container_id: str,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        tty: bool = False,
    ) -> Exec: ...

    def events(self) -> Events: ...

    def image_id(self, name: str) -> str | None:
        """None where the engine does not have it."""

    def pull(self, name: str, progress: Progress) -> None: ...

    def build(self, folder: str, tag: str, progress: Progress) -> None: ...

    def close(self) -> None: ...
