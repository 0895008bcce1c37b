"""A plan, as data: one type for each action, each with its cause."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from sandctl.engine.protocol import Container
from sandctl.ids import ContainerId
from sandctl.planning.desired import Blueprint
from sandctl.store.records import Retirement
from sandctl_policy.changes import Change, action_json
from sandctl_policy.identity import SandboxKey

NEVER = float("inf")
SandboxState = Literal["starting", "running", "stale", "draining", "stopped", "dormant", "waiting", "failed"]


@dataclass(frozen=True, kw_only=True)
class Action:
    """One step of a plan. It waits until `due`, for a backoff, a grace period or running work."""

    verb: ClassVar[str]
    resource: ClassVar[str] = "sandbox"
    key: SandboxKey
    reason: str
    busy: bool = False
    changes: tuple[Change, ...] = ()
    due: float = 0

    @property
    def brings_up(self) -> bool:
        """Whether it launches a container, or may turn out to need that."""
        return isinstance(self, Launch) or (isinstance(self, Update) and self.container is not None)

    @property
    def is_fallback(self) -> bool:
        return (
            isinstance(self, Create | Recreate | Start | Update) and self.blueprint.stands_in_for is not None
        )

    @property
    def ends_failure(self) -> bool:
        """Whether its success shows that the sandbox's last failure is over."""
        if self.is_fallback:
            return False
        return (self.brings_up or isinstance(self, Stop)) and not (isinstance(self, Start) and self.stand_in)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two actions that are the same step in different plans."""
        subjects = [container.id for container in self.containers] if isinstance(self, Discard) else []
        return type(self), self.is_fallback, *subjects, *([self.folder] if isinstance(self, Serve) else [])

    @property
    def work_limit(self) -> str | None:
        """The timeout in `controller.rollout` after which it ends running work. None if that work may finish."""
        return None

    def to_json(self) -> dict[str, Any]:
        described = action_json(self.verb, self.resource, self.key, self.reason, self.changes, self.busy)
        return described | ({"workEndsAt": self.work_limit} if self.busy and self.work_limit else {})


@dataclass(frozen=True, kw_only=True)
class Create(Action):
    """`beside` holds the sandbox's earlier containers that are still finishing their work."""

    verb = "create"
    blueprint: Blueprint
    beside: tuple[Container, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Recreate(Action):
    """`patience` is how long running work may keep the predecessor; None is for ever."""

    verb = "recreate"
    blueprint: Blueprint
    predecessor: Container
    revokes: bool
    patience: float | None
    beside: tuple[Container, ...]

    @property
    def work_limit(self) -> str | None:
        return "revokeTimeout" if self.revokes else None


@dataclass(frozen=True, kw_only=True)
class Start(Action):
    """`crashed_after` is how long its last run lasted, where that was short and ended by itself.
    A `stand_in` is an outdated container, started because its successor has failed.
    """

    verb = "start"
    blueprint: Blueprint
    container: Container
    crashed_after: float | None
    stand_in: bool = False


@dataclass(frozen=True, kw_only=True)
class Reinstate(Action):
    """Puts a predecessor back in service, because its successor never took over."""

    verb = "start"
    container: Container


@dataclass(frozen=True, kw_only=True)
class Update(Action):
    """With no `container`, only settings outside it have changed."""

    verb = "update"
    blueprint: Blueprint
    container: Container | None
    lowers_limits: bool


@dataclass(frozen=True, kw_only=True)
class Stop(Action):
    verb = "stop"
    container: Container


@dataclass(frozen=True, kw_only=True)
class Prune(Action):
    """Removes containers. After `deadline`, it no longer waits for running work."""

    verb = "prune"
    containers: tuple[Container, ...]
    deadline: float | None = None
    revokes: bool = True

    @property
    def work_limit(self) -> str:
        return "revokeTimeout" if self.revokes else "drainTimeout"


@dataclass(frozen=True, kw_only=True)
class Discard(Prune):
    """Removes a predecessor or an abandoned successor. The sandbox itself stays."""

    resource = "container"


@dataclass(frozen=True, kw_only=True)
class Purge(Action):
    verb = "prune"
    resource = "storage"


@dataclass(frozen=True, kw_only=True)
class Serve(Action):
    """Brings back the socket or bridge of a running sandbox. A new sandbox gets these as it is made."""

    verb = "create"
    resource = "socket"
    folder: str


@dataclass(frozen=True, kw_only=True)
class SnapshotAction(Action):
    """Changes no container, so no caller waits for it, and the sandbox does not fail when it does."""

    resource = "snapshot"


@dataclass(frozen=True, kw_only=True)
class TakeSnapshot(SnapshotAction):
    verb = "create"


@dataclass(frozen=True, kw_only=True)
class Expire(SnapshotAction):
    verb = "prune"


@dataclass(frozen=True, kw_only=True)
class BuildImage(Action):
    """The image is built when a sandbox first needs it. `key` is one of the sandboxes that do."""

    verb = "create"
    resource = "image"
    name: str

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"resource": self.resource, "key": self.name}


Launch = Create | Recreate | Start
"""The actions that need a place under `maxContainers`, and may be slow."""


@dataclass(frozen=True)
class Status:
    state: SandboxState
    reason: str
    image_matches: bool = True
    config_matches: bool = True


@dataclass(frozen=True)
class Ending:
    """A stop or a removal by hand. Running work is ended at `deadline`; with none, it may finish."""

    reason: str
    removes: bool
    deadline: float | None = None
    purges: bool = False
    forgets: bool = False
    """Whether its record is deleted too, even if the sandbox is declared."""


@dataclass(frozen=True)
class Intent:
    """How a sync was asked for.

    A `patient` one waits out backoff and grace periods. `admitted` means that the sandbox has a place under
    `maxContainers`. `renew` is a reason to replace a container that has not drifted.
    """

    patient: bool = False
    admitted: bool = True
    renew: str | None = None
    ending: Ending | None = None


@dataclass
class Decision:
    """What to do about one sandbox.

    `notes` are values for its record, and `retire` the deadlines to store: both are written before
    any action. With `forget`, nothing is left of it but its storage, and its record goes.
    """

    key: SandboxKey
    status: Status
    blueprint: Blueprint | None
    intent: Intent
    actions: list[Action] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    retire: dict[ContainerId, Retirement] = field(default_factory=dict)
    forget: bool = False
    wake_at: float | None = None
    wake_when_idle: bool = False
    """Whether to decide again as soon as the work on one of its containers ends."""
    check: bool = False
    """Whether its health check is due. A check is not an action, since it changes nothing."""
    on_trial: bool = False
    """Whether a rollout is waiting to see how this sandbox does."""
    needs_container: bool = False
    """Whether it needs a new container now, even if the change is being held back."""
    trouble: str = ""
    """What is wrong with its storage, which only a person can put right."""

    @property
    def is_settled(self) -> bool:
        """Whether a sync would find nothing to do, write down or wait for."""
        return not (
            self.actions or self.notes or self.retire or self.forget or self.wake_when_idle or self.check
        )

    def wake(self, at: float | None) -> None:
        if at is not None and (self.wake_at is None or at < self.wake_at):
            self.wake_at = at


def _building(launch: Create | Recreate) -> BuildImage:
    recipe = launch.blueprint.spec.recipe
    assert recipe is not None
    parts = [f"{kind} {' '.join(names)}" for kind, names in recipe.packages.items()]
    reason = f"built from {recipe.parent or 'docker.build'}" + f", with {'; '.join(parts)}" * bool(parts)
    return BuildImage(key=launch.key, reason=reason, name=launch.blueprint.spec.image)


@dataclass(frozen=True)
class Plan:
    decisions: dict[SandboxKey, Decision]
    warnings: tuple[str, ...] = ()

    @property
    def actions(self) -> list[Action]:
        actions = [action for decision in self.decisions.values() for action in decision.actions]
        builds = {
            action.blueprint.spec.image: action
            for action in reversed(actions)
            if isinstance(action, Create | Recreate)
            and action.blueprint.image_id is None
            and action.blueprint.is_built
        }
        return [*(_building(action) for action in builds.values()), *actions]

    @property
    def unchanged(self) -> int:
        return sum(
            d.blueprint is not None and not d.actions and not d.forget for d in self.decisions.values()
        )

    def to_json(self) -> dict[str, Any]:
        """`notes` lists the sandboxes that need no action but are not in their declared state."""
        notes = [
            {"key": key, "state": decision.status.state, "reason": decision.status.reason}
            for key, decision in self.decisions.items()
            if (decision.status.state in ("draining", "waiting") or "by hand" in decision.status.reason)
            and not key.is_browser
            and not decision.actions
            and not decision.forget
        ]
        notes += [
            {"key": key, "state": decision.status.state, "reason": decision.trouble}
            for key, decision in self.decisions.items()
            if decision.trouble
        ]
        return {
            "actions": [action.to_json() for action in self.actions],
            **({"notes": notes} if notes else {}),
            **({"warnings": list(self.warnings)} if self.warnings else {}),
        }
