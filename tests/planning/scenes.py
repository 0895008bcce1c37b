"""A small policy and a small world, as the planner's arguments, and the whole of its answer as text.

Nothing here touches an engine, a state folder or a clock. Times are given as seconds before or after `NOW`.
"""

import io
import json
import textwrap
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cache

import pytest
import yaml

from sandctl.cli.render_plan import show_plan
from sandctl.engine.protocol import Capabilities, Container, Details
from sandctl.planning import labels, listing, planner
from sandctl.planning.actions import NEVER, Create, Intent, Plan, Prune, Recreate, Reinstate, Start, Update
from sandctl.planning.desired import Blueprint
from sandctl.planning.observed import ObservedContainer, ObservedSandbox, ObservedState
from sandctl.store.claims import Shelved
from sandctl.store.notes import NO_SNAPSHOTS, DiskNote, SnapshotNote
from sandctl.store.records import Failure, Record, Retirement
from sandctl_policy.identity import SandboxKey
from sandctl_policy.load import Loader
from sandctl_policy.reading.files import Files
from sandctl_policy.spec import SOCKETS
from sandctl_policy.targets import Targets

NOW = 2_000_000_000
MINUTE, HOUR, DAY = 60, 3600, 86400
IMAGE, REBUILT = "sha256:" + "a" * 64, "sha256:" + "b" * 64
DOCKER = Capabilities(updates_limits=True)
CLUSTER = Capabilities(
    updates_limits=False, mounts_sockets=False, limits_pids=False, restarts=False, queues=True
)
_FILE, _SOCKETS = "/project/sandctl.yaml", "/ipc"


def _nested(dotted):
    tree = {}
    for key, value in dotted.items():
        *parents, last = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return tree


@cache
def policy(text):
    """From dotted keys, as in `agents: {a: {alwaysOn: true}, b}, docker.memory: 1g, controller.maxContainers: 1`.

    The agents are declared one a line from line 1, and the sandbox's defaults on the line after them.
    """
    keys = {"mode": "all", "controller.ipcDir": _SOCKETS} | yaml.safe_load(f"{{{text}}}")
    agents = keys.pop("agents", {"main": None})
    top = _nested({key: keys.pop(key) for key in list(keys) if key.startswith(("controller.", "tools."))})
    listed = "".join(
        json.dumps({"id": name, "workspace": f"/project/{name}", "sandbox": _nested(own or {})}) + ",\n"
        for name, own in agents.items()
    )
    defaults = json.dumps({"sandbox": _nested(keys)})
    document = f"{{agents: {{list: [{listed}], defaults: {defaults}}}, {json.dumps(top)[1:]}"
    return Targets(Loader(_FILE, {}, Files({_FILE: document.encode()}.get)).policy())


@dataclass(frozen=True)
class Made:
    """A container. `under` is the policy that it was made under, where that is not the one in force.

    `retired` is its stored deadline (seconds from now, or "never"), and `limits` were changed by hand.
    """

    under: str | None = None
    status: str = "running"
    busy: bool = False
    age: float = HOUR
    image: str = IMAGE
    retired: float | str | None = None
    revoked: bool = False
    lost: tuple = ()
    limits: dict = field(default_factory=dict)
    exit_code: int = 137
    ran_for: float = HOUR
    reason: str = ""
    labels: dict = field(default_factory=dict)
    """Laid over its own. None takes one away."""
    engine: Capabilities | None = None
    """What the engine could do when it was made."""


@dataclass(frozen=True)
class Failed:
    """`retry` is in seconds from now, or "never". `under` is the policy that failed, if not the one in force."""

    retry: float | str = 8
    under: str | None = None


@dataclass(frozen=True)
class Box:
    """A sandbox. `idle` and `orphaned` are seconds ago; with `idle=None` it has never served."""

    key: str
    current: Made | None = None
    old: tuple = ()
    pending: tuple = ()
    recorded: bool = True
    idle: float | None = MINUTE
    hold: str | None = None
    claimed: bool | None = None
    """By default, whatever was not declared when it was made."""
    orphaned: float | None = None
    failure: Failed | None = None
    under: str | None = None
    """The policy that its record last followed. By default, its container's."""
    changing: bool = False
    initialised: bool = True
    socket: str = "served"
    spent: bool = False
    shelved: float | None = None
    """For how long its storage has been all that is left of it."""
    snapshots: SnapshotNote = NO_SNAPSHOTS
    disk: DiskNote | None = None


def box(key="agent:main", **facts):
    """A sandbox with a container. `facts` are fields of Made or of Box."""
    own = {name: facts.pop(name) for name in list(facts) if name in Made.__dataclass_fields__}
    return Box(key, Made(**own), **facts)


def bare(key="agent:main", **facts):
    """A sandbox with no current container."""
    return Box(key, **facts)


class _Images(dict):
    def __missing__(self, name):
        return IMAGE


class _Users(dict):
    def __missing__(self, workspace):
        return "501:20"


class Scene:
    """`images` gives ids by name, where not `IMAGE`. With `only`, that key alone is planned, as by its sync.

    `intent` holds that sync's further fields of Intent.
    """

    def __init__(
        self,
        text,
        *boxes,
        engine=DOCKER,
        images=(),
        contents=(),
        patient=False,
        renew=(),
        only=None,
        **intent,
    ):
        self.text, self.boxes, self.targets = text, boxes, policy(text)
        self.patient, self.renew, self.only, self.intent = patient, renew, only, intent
        self.empty = ObservedState(
            instance_id="test",
            salt="salt",
            capabilities=engine,
            sandboxes={},
            images=_Images(images),
            users=_Users(),
            contents=dict(contents),
        )

    def __repr__(self):
        return (
            f"Scene({self.text!r}, *{self.boxes}, engine={self.empty.capabilities}, patient={self.patient})"
        )

    def _blueprint(self, key, under, engine=None):
        targets = policy(self.text if under is None else under)
        observed = replace(self.empty, capabilities=engine or self.empty.capabilities)
        return Blueprint.of(targets.get(key), observed, targets.policy.controller["sockets"])

    def _container(self, key, made, phase, name):
        blueprint = self._blueprint(key, made.under, made.engine)
        folder = {"target": SOCKETS, "path": f"{_SOCKETS}/test/{key}", "real": "", "inode": 1}
        own = {
            labels.KEY: key,
            labels.HASH: blueprint.hash,
            labels.SPEC: json.dumps(blueprint.fields),
            labels.IMAGE: blueprint.spec.image,
            labels.EDITION: "2",
            labels.FOLDERS: json.dumps([folder | {"own": True, "writable": False}]),
        }
        container = Container(
            id=name,
            name=key,
            phase=phase,
            status=made.status,
            image_id=made.image,
            created_at=NOW - made.age,
            labels={name: value for name, value in (own | made.labels).items() if value is not None},
            reason=made.reason,
        )
        ended = {"exit_code": made.exit_code, "ran_for": made.ran_for} if made.status == "stopped" else {}
        details = Details(made.status, replace(blueprint.spec.limits, **made.limits), **ended)
        return ObservedContainer(
            container=container,
            details=details if phase == "current" else None,
            busy=made.busy,
            retirement=None
            if made.retired is None
            else Retirement(_moment(made.retired), made.revoked, "an earlier edit"),
            lost=made.lost,
        )

    def _failure(self, key, failed):
        is_gone = failed.under is None and self.targets.refusal(key)
        subject = "" if is_gone else self._blueprint(key, failed.under).subject
        return Failure(subject, "it went wrong", 1, _moment(failed.retry))

    def _sandbox(self, box):
        key = SandboxKey(box.key)
        under = box.current.under if box.under is None and box.current else box.under
        followed = self._blueprint(key, under)
        declared = policy(self.text if under is None else under).declared
        record = Record(
            key=key,
            claimed=not (key.owner in declared or key.is_spare) if box.claimed is None else box.claimed,
            first_served=_ago(box.idle),
            last_used=_ago(box.idle),
            hold=box.hold,
            orphaned_at=_ago(box.orphaned),
            settings=followed.live,
            failure=box.failure and self._failure(key, box.failure),
            container=box.current and "current",
        )
        is_up = box.current and box.current.status != "stopped"
        return ObservedSandbox(
            key=key,
            record=record if box.recorded else None,
            current=box.current and self._container(key, box.current, "current", "current"),
            pending=tuple(self._container(key, made, "pending", "next") for made in box.pending),
            old=tuple(self._container(key, made, "old", f"old{n}") for n, made in enumerate(box.old, 1)),
            has_storage=bool(box.current or box.old or box.idle is not None),
            initialised=followed.live.get("docker.initCommand") if box.initialised else None,
            changing=box.changing,
            sockets={f"{_SOCKETS}/test/{key}": box.socket} if is_up else {},
            spent=box.spent,
            snapshots=box.snapshots,
            disk=box.disk,
            root=followed.target.settings["workspaceRoot"] if key.is_spare else None,
        )

    def observed(self):
        """With the keys that an observer adds: what is declared, the spares that are lacking, and browsers."""
        given = {SandboxKey(box.key): self._sandbox(box) for box in self.boxes if box.shelved is None}
        keys = [*self.targets.declared, *given, *map(SandboxKey, filter(None, [self.only]))]
        for agent in self.targets.policy.agents.values():
            have = [found for key, found in given.items() if key.pool == agent.id]
            lacking = agent.sandboxed * agent.settings["pool"] - sum(not found.spent for found in have)
            keys += [SandboxKey.of_spare(agent.id, len(have) + n + 1) for n in range(lacking)]
        keys += [key.browser for key in keys if not self.targets.refusal(key.browser)]
        shelved = {
            SandboxKey(box.key): Shelved(
                NOW - box.shelved, self._blueprint(box.key, box.under).live["prune.workspaceDays"]
            )
            for box in self.boxes
            if box.shelved is not None
        }
        sandboxes = {key: given.get(key) or ObservedSandbox(key) for key in keys}
        return replace(self.empty, sandboxes=sandboxes, shelved=shelved)

    def plan(self):
        if self.only:
            key, intent = SandboxKey(self.only), Intent(patient=self.patient, **self.intent)
            return Plan({key: planner.plan_one(self.targets, self.observed(), NOW, key, intent)})
        return planner.plan(self.targets, self.observed(), NOW, patient=self.patient, renew=set(self.renew))

    def listed(self):
        return listing.sandboxes(self.observed(), self.plan())

    def containers(self):
        """Each container, by its sandbox's key and its name in a rendered plan."""
        sandboxes = self.observed().sandboxes.items()
        return {(key, seen.container.id): seen for key, found in sandboxes for seen in found.containers}

    def deadlines(self):
        """Each container's deadline, once the plan's have been stored."""
        stored = {place: seen.retirement for place, seen in self.containers().items() if seen.retirement}
        for key, decision in self.plan().decisions.items():
            stored |= {(key, name): retirement for name, retirement in decision.retire.items()}
        return {place: retirement.deadline or NEVER for place, retirement in stored.items()}

    def outcome(self):
        """Each sandbox's state, and its next wake-up."""
        return {key: (d.status.state, d.wake_at or NEVER) for key, d in self.plan().decisions.items()}


def _ago(seconds):
    return None if seconds is None else NOW - seconds


def _moment(seconds):
    return None if seconds == "never" else NOW + seconds


def _span(seconds):
    units = ((DAY, "d"), (HOUR, "h"), (MINUTE, "m"), (1, "s"))
    parts = []
    for size, name in units:
        count, seconds = divmod(seconds, size) if size > 1 else (seconds, 0)
        parts += [f"{count:g}{name}"] if count else []
    return "".join(parts)


def _when(moment):
    if moment is None or moment == NEVER:
        return "never"
    if moment == 0:
        return "at once"
    return (
        "now"
        if moment == NOW
        else f"in {_span(moment - NOW)}"
        if moment > NOW
        else f"{_span(NOW - moment)} ago"
    )


def _names(containers):
    return " and ".join(container.id for container in containers)


def _unprinted(action):
    """The action's fields that the sync uses, but that a printed plan does not show."""
    facts = []
    match action:
        case Prune():
            has_deadline = action.deadline is not None
            facts += [_names(action.containers), has_deadline and f"deadline {_when(action.deadline)}"]
        case Reinstate():
            facts += [f"{action.container.id} serves again"]
        case Recreate(revokes=True):
            facts += ["revokes"]
        case Recreate():
            facts += [f"work may go on for {_span(action.patience) if action.patience else 'ever'}"]
        case Start():
            facts += [
                action.stand_in and "as a stand-in",
                action.crashed_after and f"crashed after {_span(action.crashed_after)}",
            ]
        case Update():
            facts += [action.container and ("lowers limits" if action.lowers_limits else "sets limits")]
    if isinstance(action, Create | Recreate):
        others = [container for container in action.beside if container.phase != "current"]
        facts += [others and f"beside {_names(others)}"]
    return ", ".join(filter(None, [*facts, action.due > NOW and f"due {_when(action.due)}"]))


def _note(name, value, decision):
    if name == "settings":
        return "settings" if value == decision.blueprint.live else f"settings={value}"
    return f"{name}={_when(value) if type(value) in (int, float) else value}"


def _details(decision):
    status = decision.status
    stale = [
        name
        for name, same in (("image", status.image_matches), ("config", status.config_matches))
        if not same
    ]
    state = status.state + (f", other {' and '.join(stale)}" if stale else "")
    yield f"{decision.key} [{state}] {status.reason}"
    yield from (f"  {action.verb}: {facts}" for action in decision.actions if (facts := _unprinted(action)))
    for name, retirement in decision.retire.items():
        kind = "revoke" if retirement.revoked else "retire"
        yield f"  {kind} {name}: deadline {_when(retirement.deadline)} ({retirement.reason})"
    if decision.notes:
        yield "  note " + ", ".join(_note(*note, decision) for note in sorted(decision.notes.items()))
    if decision.forget:
        yield "  forget"
    if decision.wake_at is not None:
        yield f"  wake {_when(decision.wake_at)}"
    if decision.wake_when_idle:
        yield "  wake when idle"


def rendered(plan):
    """What `sandctl plan` prints; then, under a rule, the rest of each decision."""
    report = plan.to_json()
    with redirect_stdout(io.StringIO()) as printed:
        show_plan(report, plan.unchanged)
    lines = [
        *(f"warning: {warning}" for warning in report.get("warnings", ())),
        *printed.getvalue().splitlines(),
        "--",
        *(line for decision in plan.decisions.values() for line in _details(decision)),
    ]
    return "\n".join(line.rstrip() for line in lines if line)


def case(promise, scene, expected):
    return pytest.param(scene, textwrap.dedent(expected).strip("\n"), id=promise)


def table(*cases):
    """A test that each scene's whole plan is the text beside it."""

    @pytest.mark.parametrize(("scene", "expected"), cases)
    def test(scene, expected):
        assert rendered(scene.plan()) == expected

    return test
