"""What exists, as plain values. The planner sees nothing else of the world."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from sandctl.engine.protocol import Capabilities, Container, Details
from sandctl.ids import StorageId
from sandctl.store.claims import Shelved
from sandctl.store.health import Health
from sandctl.store.notes import NO_SNAPSHOTS, DiskNote, SnapshotNote
from sandctl.store.records import Record, Retirement
from sandctl.store.rollouts import Book
from sandctl_policy.identity import SandboxKey
from sandctl_policy.targets import Targets

SocketState = Literal["served", "unserved", "missing"]
"""A socket is `unserved` when no watcher runs, and `missing` when it or the bridge should exist but does not."""


@dataclass(frozen=True)
class ObservedContainer:
    """`details` are fetched for the current container only. `lost` names mounted folders that are gone."""

    container: Container
    details: Details | None = None
    busy: bool = False
    retirement: Retirement | None = None
    lost: tuple[str, ...] = ()


@dataclass(frozen=True)
class ObservedSandbox:
    """All that is known of one sandbox. `changing` means that someone else is at work on it."""

    key: SandboxKey
    record: Record | None = None
    current: ObservedContainer | None = None
    pending: tuple[ObservedContainer, ...] = ()
    old: tuple[ObservedContainer, ...] = ()
    has_storage: bool = False
    initialised: str | None = None
    """The digest of the `initCommand` that has run."""
    changing: bool = False
    sockets: Mapping[str, SocketState] = field(default_factory=dict)
    """The state of each running container's socket, by its folder."""
    storage_id: StorageId = StorageId("")  # noqa: RUF009
    spent: bool = False
    """Whether this is a spare that has been given out, or whose hand-over was cut short."""
    root: str | None = None
    """For a spare, the `workspaceRoot` that it was made under."""
    health: Health | None = None
    snapshots: SnapshotNote = NO_SNAPSHOTS
    disk: DiskNote | None = None

    @property
    def containers(self) -> tuple[ObservedContainer, ...]:
        return (*([self.current] if self.current else []), *self.pending, *self.old)

    @property
    def is_running(self) -> bool:
        return self.current is not None and self.current.container.status == "running"

    @property
    def at_work(self) -> tuple[Container, ...]:
        """The predecessors that are kept because work is still running in them."""
        return tuple(seen.container for seen in self.old if seen.busy)

    @property
    def hindrance(self) -> str:
        """The engine's reason why the next container is not up, or else why the last one is down."""
        return next(filter(None, (seen.container.reason for seen in (*self.pending, *self.containers))), "")

    @property
    def busy(self) -> bool:
        return any(seen.busy for seen in self.containers)


@dataclass(frozen=True)
class ObservedState:
    """`users` gives the default user by writable workspace, and under None for all other sandboxes."""

    instance_id: str
    salt: str
    capabilities: Capabilities
    sandboxes: Mapping[SandboxKey, ObservedSandbox]
    images: Mapping[str, str | None]
    users: Mapping[str | None, str]
    shelved: Mapping[SandboxKey, Shelved] = field(default_factory=dict)
    contents: Mapping[str, str | None] = field(default_factory=dict)
    """What each image holds, by its id. This is empty while every container runs an image that is declared."""
    owners: Mapping[str, str] = field(default_factory=dict)
    """The user that each of OpenClaw's scopes runs as, by the root of the folder that OpenClaw lends it."""
    pinned: Collection[str] = ()
    """The names in `images` whose ids are an earlier revision's."""
    book: Book = field(default_factory=Book)
    earlier: Callable[[str], Targets | None] = lambda fingerprint: None
    """Looks up an earlier revision's policy by its fingerprint."""
    shares_sockets: bool = True
    """Whether the engine can see the folder that holds the sockets."""
