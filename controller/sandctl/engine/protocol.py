"""What the loop needs of an engine.

It speaks of a container's phase, not of renaming, and lets an adapter declare what it can do,
so that an engine with fixed names and no live updates fits too. Every call has a deadline,
and raises only EngineError.
"""

import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from sandctl.ids import ContainerId
from sandctl_policy.paths import within
from sandctl_policy.spec import ContainerSpec, Limits, Mount

Phase = Literal["pending", "current", "old"]
"""Being set up; taking new work; or finishing the work that it has."""
Status = Literal["starting", "running", "paused", "stopped"]
Outlook = Literal["fine", "no room", "hopeless"]
"""Whether a container that is starting will run if we wait."""
Progress = Callable[[str], None]
STDOUT, STDERR = 1, 2
INSTANCE = "sandctl.instance"


@dataclass(frozen=True)
class Owner:
    """The instance that an adapter works for."""

    id: str
    name: str


@dataclass(frozen=True)
class Capabilities:
    """`user` is who must run a container for its files to be the caller's, where that is not the caller's own id."""

    updates_limits: bool
    mounts_sockets: bool = True
    user: str | None = None
    limits_pids: bool = True
    restarts: bool = True
    """Without it, `stop` removes a container, and one that has ended can only be replaced."""
    queues: bool = False
    """With it, `start` only asks, and the container is `starting` until it has a place and an image."""
    holds_images: bool = True
    """Without it, an image's id is its name, and there is no `pull` or `build`."""
    counts_files: bool = True
    """With it, a tmpfs takes `nr_inodes`."""
    maps_user: bool = False
    """With it, a request can ask that the container's user be the caller, whatever its id."""
    selinux: bool = False
    """With it, a container can read only folders that are labelled for it, and reach no socket of the host's."""
    shares_kernel: bool = True
    """Without it, the engine is on another machine, or in a virtual one."""
    unenforced: frozenset[str] = frozenset()
    """The keys of the limits that it can't enforce. `to_enforce` says how to get them."""
    to_enforce: str = ""
    shared: tuple[str, ...] = ("/",)
    """The folders that it is known to see at the same paths as this process does."""

    def shares(self, path: str) -> bool:
        return any(within(path, folder) for folder in self.shared)


@dataclass(frozen=True)
class Request:
    """A mount whose source is a bare name is that folder of the `volume`, which is made where it is missing."""

    name: str
    labels: Mapping[str, str]
    spec: ContainerSpec
    mounts: Sequence[Mount]
    volume: str | None = None
    mapped: bool = False
    """Whether the container's user is mapped to the caller. See `Capabilities.maps_user`."""


@dataclass(frozen=True)
class Build:
    """`pull` fetches the parent again, and `arguments` fill the recipe's ARGs."""

    platform: str | None = None
    cache: bool = True
    pull: bool = False
    arguments: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None


PLAIN_BUILD = Build()


@dataclass(frozen=True)
class Container:
    """`name` is the one it was requested under, whatever its phase. `reason` is why it does not run."""

    id: ContainerId
    name: str
    phase: Phase
    status: Status
    image_id: str
    created_at: float
    labels: Mapping[str, str]
    reason: str = ""


@dataclass(frozen=True)
class Details:
    """What a listing does not tell, or tells late. `exit_code` and `ran_for` describe a run that has ended."""

    status: Status
    limits: Limits
    exit_code: int | None = None
    ran_for: float | None = None
    reason: str = ""
    outlook: Outlook = "fine"


@dataclass(frozen=True)
class Usage:
    """What a container uses now, and all the processor time that it has had. None means unknown."""

    cpu_seconds: float | None = None
    memory: int | None = None
    processes: int | None = None


@dataclass(frozen=True)
class Foreign:
    """Another program's container. `image` is the name that it was made from."""

    name: str
    image: str
    image_id: str


@dataclass(frozen=True)
class Event:
    """Something happened to a container or, with no `container_id`, to an image."""

    container_id: ContainerId | None
    labels: Mapping[str, str]
    is_update: bool = False


class Events(Protocol):
    def __iter__(self) -> Iterator[Event]:
        """Ends when the engine goes away. What happens until the next subscription is not replayed."""

    def close(self) -> None: ...


class Exec(Protocol):
    """A process in a container. One thread may read while another writes."""

    def take_socket(self) -> tuple[socket.socket, bytes] | None:
        """Returns the plain socket, which `exec_socket` describes, and any bytes already read from it.

        Call it before any `read`, and then use the socket instead of `read` and `write`. None means that there is none.
        """

    def read(self) -> tuple[int, bytes] | None:
        """The next output and its stream; None at the end, or once closed."""

    def write(self, data: bytes) -> None: ...

    def close_stdin(self) -> None: ...

    def resize(self, rows: int, columns: int) -> None: ...

    def exit_code(self) -> int | None:
        """After the output has ended. None where it is not known."""

    def close(self) -> None:
        """Lets go of the stream. The process is not ended."""


class Volumes(Protocol):
    """Private storage that the engine keeps itself."""

    def exists(self, volume: str) -> bool: ...

    def remove(self, volume: str) -> None:
        """Returns once it is gone, also where it was gone already."""


class Engine(Protocol):
    @property
    def volumes(self) -> Volumes: ...

    @property
    def mounts_folders(self) -> bool:
        """Whether it can mount host folders.

        If not, all private storage is in volumes. Unlike `capabilities`, this asks nothing of the engine.
        """

    @property
    def address(self) -> str:
        """Where the engine is, such as `unix:///var/run/docker.sock`."""

    def describe(self) -> str:
        """Its name and version."""

    def foreign(self, label: str) -> list[Foreign]: ...

    def capabilities(self) -> Capabilities: ...

    def containers(self, labels: Mapping[str, str | None], *, stopped: bool = True) -> list[Container]:
        """The containers made by `create` that have all of `labels`, where None matches any value.

        `stopped` includes stopped ones.
        """

    def inspect(self, container_id: ContainerId) -> Details: ...

    def usage(self, container_id: ContainerId) -> Usage: ...

    def logs(self, container_id: ContainerId) -> str:
        """The last lines that its main process wrote."""

    def create(self, request: Request) -> Container:
        """A pending container that is not yet started. There is at most one for a name. May raise NoRoom."""

    def promote(self, container: Container) -> None:
        """Makes it current. Any other of that name must have been demoted."""

    def demote(self, container: Container) -> None: ...

    def start(self, container: Container) -> None:
        """Also resumes one that is paused."""

    def stop(self, container: Container) -> None: ...

    def update(self, container_id: ContainerId, limits: Limits) -> None: ...

    def remove(self, container_id: ContainerId) -> None:
        """Returns once it is gone, also where it was gone already."""

    def exec(
        self,
        container_id: ContainerId,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        tty: bool = False,
        user: str | None = None,
    ) -> Exec: ...

    def events(self) -> Events: ...

    def image_id(self, name: str) -> str | None:
        """None where the engine does not have it."""

    def image_content(self, image_id: str) -> str | None:
        """A digest that two ids share where they would run alike. None where that is not known."""

    def pull(self, name: str, progress: Progress, platform: str | None = None) -> None: ...

    def build(self, folder: str, tag: str, progress: Progress, how: Build = PLAIN_BUILD) -> None: ...

    def tag(self, image_id: str, name: str) -> None: ...

    def untag(self, name: str) -> bool:
        """Removes the name, and the image if that was its last. Returns False if a container keeps it from going."""

    def audit(self, *, mend: bool) -> str | None:
        """What is wrong with what the instance's containers share, such as a NetworkPolicy.

        With `mend`, it repairs what it can, and reports the rest.
        """

    def release(self, instance_id: str) -> bool:
        """Removes what the instance's containers shared, once none is left. Returns whether there was anything."""

    def close(self) -> None: ...
