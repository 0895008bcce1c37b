"""`sandctl doctor`: each thing that sandboxes depend on, tried, with the fix for what is wrong."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Any, Literal

from sandctl.api.controller import Controller
from sandctl.api.neighbours import other_instances, peers_containers
from sandctl.api.sandbox import Sandbox
from sandctl.engine.protocol import Engine
from sandctl.errors import describe
from sandctl.ipc.control import ask_watcher, watcher_status
from sandctl.ledger.slots import delete_tree
from sandctl.reconcile import manual
from sandctl.reconcile.folders import unwritable_workspace
from sandctl.reconcile.listing import sandboxes
from sandctl.reconcile.recipes import recipe_for
from sandctl.reconcile.source import Location, PolicySource
from sandctl.reporting import Reporter
from sandctl_policy.advice import advice
from sandctl_policy.errors import PolicyError, SandctlError
from sandctl_policy.load import Loader
from sandctl_policy.policy import Policy
from sandctl_policy.settings import Settings
from sandctl_policy.targets import Target, Targets
from sandctl_policy.tree import Source

_LOW_ON_SPACE = 2**30
_PING = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"})
_LIMITS = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null"


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    fix: str = ""


def _failed(check: str, error: Exception) -> Finding:
    """sandctl's own messages are a cause, a semicolon and a fix."""
    detail, _, fix = describe(error).partition("; ")
    return Finding(check, "problem", detail, fix or "correct that, and run `sandctl doctor` again")


class _Silent:
    def __init__(self, reporter: Reporter) -> None:
        self.warning, self.error, self.progress = reporter.warning, reporter.error, reporter.progress

    def info(self, event: str, **fields: Any) -> None:
        pass


def examine(source: PolicySource, reporter: Reporter) -> Iterator[Finding]:
    try:
        policy = source.load()
        yield from (
            replace(_failed("policy", SandctlError(warning)), status="warning") for warning in advice(policy)
        )
        yield (
            Finding("policy", "ok", f"{source.path} is valid")
            if source.path
            else Finding("policy", "warning", "there is no policy file", "run `sandctl init`")
        )
    except PolicyError as error:
        yield from (
            Finding("policy", "problem", str(fault), "correct that line; `sandctl validate` checks it")
            for fault in error.faults
        )
        policy = Loader({}, {}).policy()
    location = Location.of(policy)
    with suppress(PolicyError):
        location = source.locate()
    try:
        controller = Controller(source, location, reporter, writable=False, policy=policy)
    except (SandctlError, OSError) as error:
        yield _failed("state", error)
        return
    with controller:
        engine, targets = controller.reconciler.context.engine, _targets(policy)
        checks = {
            "state": _state(controller, targets),
            "watcher": _watcher(controller),
            "engine": _engine(engine),
            "images": _images(engine, targets),
            "sandbox": _trial(controller, policy, targets),
            "sandboxes": _failing(controller, policy),
            "leftovers": _neighbours(engine, controller),
        }
        for name, findings in checks.items():
            try:
                yield from findings
            except (SandctlError, OSError) as error:
                yield _failed(name, error)
                if name == "engine":
                    return


def _targets(policy: Policy) -> list[Target]:
    agents = [agent for agent in policy.agents.values() if agent.sandboxed] or [policy.default_agent]
    own = [Targets(policy).of_agent(agent) for agent in agents]
    return [*own, *filter(None, (target.browser for target in own))]


def _state(controller: Controller, targets: list[Target]) -> Iterator[Finding]:
    controller.state.ledger.count()
    folders = {controller.state.folder: "controller.stateDir"}
    folders |= {
        t.settings["workspaceRoot"]: "workspaceRoot" for t in targets if _is_set(t.settings, "workspaceRoot")
    }
    for folder, key in folders.items():
        existing = folder
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        space = os.statvfs(existing)
        if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
            yield Finding(
                "state", "problem", f"can't make folders in {existing}", f"run as its owner, or change {key}"
            )
        elif space.f_bavail * space.f_frsize < _LOW_ON_SPACE:
            yield Finding(
                "state",
                "warning",
                f"under 1 GiB is free in {existing}",
                "free some, or set prune.workspaceDays",
            )
        else:
            yield Finding("state", "ok", folder)


def _is_set(settings: Settings, key: str) -> bool:
    return settings.source(key) != Source()


def _failing(controller: Controller, policy: Policy) -> Iterator[Finding]:
    survey = controller.reconciler.survey(Targets(policy))
    if unsound := controller.reconciler.context.engine.audit(mend=False):
        yield _failed("sandboxes", SandctlError(unsound))
    specs = (decision.blueprint.spec for decision in survey.plan.decisions.values() if decision.blueprint)
    for spec in {
        spec.workspace: spec for spec in specs if spec.user != survey.snapshot.capabilities.user
    }.values():
        if fix := unwritable_workspace(spec):
            yield Finding(
                "sandboxes", "problem", f"a sandbox can't write its workspace, {spec.workspace}", fix
            )
    for info in sandboxes(survey):
        if info.failing:
            detail = f"{info.key} is {info.state}: {info.reason}"
            yield Finding("sandboxes", "problem", detail, "correct that, and run `sandctl reconcile`")


def _watcher(controller: Controller) -> Iterator[Finding]:
    status = watcher_status(controller.state)
    if status is None:
        yield Finding(
            "watcher",
            "warning",
            "none runs, so edits and idle limits wait for a command",
            "run `sandctl watch`",
        )
    elif ask_watcher(controller.state, {"op": "tools"}) is not None and (
        problem := status.get("error") or status.get("policyError")
    ):
        yield Finding("watcher", "problem", problem, "it tries again by itself once that is corrected")
    else:
        controller.require_watchers_engine()
        yield Finding("watcher", "ok", f"running, pid {status.get('pid')}")


def _engine(engine: Engine) -> Iterator[Finding]:
    yield Finding("engine", "ok", f"{engine.describe()} at {engine.address}")
    engine.containers({"sandctl.instance": "none"})
    yield Finding("permissions", "ok", "it lets this user list containers")


def _images(engine: Engine, targets: list[Target]) -> Iterator[Finding]:
    for name in dict.fromkeys(target.spec.image for target in targets):
        if recipe_for(name) and not engine.capabilities().holds_images:
            fix = "load it onto every node, or push it to a registry and name that in docker.image"
            yield Finding("images", "warning", f"{name} is never pulled", fix)
        elif engine.image_id(name):
            yield Finding("images", "ok", name)
        else:
            fix = f"sandctl images build {recipe}" if (recipe := recipe_for(name)) else f"docker pull {name}"
            yield Finding(
                "images",
                "warning",
                f"{name} is not on the engine yet",
                f"run `{fix}`; or the first use does that",
            )


def _trial(controller: Controller, policy: Policy, targets: list[Target]) -> Iterator[Finding]:
    """A real sandbox, in an instance of its own beside this one's state."""
    engine, settings = controller.reconciler.context.engine, targets[0].settings
    if not engine.image_id(settings["docker.image"]):
        yield Finding(
            "sandbox",
            "warning",
            "none was tried, since the image is missing",
            "get the image, and run this again",
        )
        return
    folder = os.path.join(controller.state.folder, name := f"doctor-{token_hex(4)}")
    docker = {
        name: settings[f"docker.{name}"]
        for name in ("image", "memory", "cpus", "user", "runtime")
        if settings[f"docker.{name}"]
    }
    own = {name: policy.root.at("controller", name) for name in ("backend", "sockets", "kubernetes")}
    # Under the real roots, since those are the paths that the engine must share.
    own |= {"ipcDir": policy.controller["ipcDir"]} if _is_set(policy.controller, "ipcDir") else {}
    root = {"workspaceRoot": settings["workspaceRoot"]} if _is_set(settings, "workspaceRoot") else {}
    document = {
        "controller": {
            "name": name,
            "stateDir": folder,
            **{key: value for key, value in own.items() if value},
        },
        "agents": {"defaults": {"sandbox": {"mode": "all", "docker": docker, **root}}},
    }
    source = PolicySource(document, {})
    with Controller(source, Location(folder, name), _Silent(controller.reporter), writable=True) as trial:
        try:
            trial.adopt(source.load())
            yield from _inside(Sandbox(trial, "agent:main"), settings["docker.memory"])
        finally:
            manual.down(trial.reconciler, purge=True, now=True)
            for parent in filter(None, (own.get("ipcDir"), *root.values())):
                with suppress(OSError):
                    os.rmdir(trial.state.slots.own_part(parent))
            delete_tree(folder)


def _inside(box: Sandbox, memory: int) -> Iterator[Finding]:
    box.write_file("probe", b"")
    yield Finding("mounts", "ok", "a trial sandbox started, and wrote its workspace")
    seen = box.exec(_LIMITS, timeout=30).stdout.split()
    if seen and not any(word.isdigit() and abs(int(word) - memory) < 2**20 for word in seen):
        fix = "enable the memory cgroup for the engine; a rootless one needs cgroup v2, with delegation"
        yield Finding("limits", "warning", "the engine reports a memory limit that does not show inside", fix)
    else:
        yield Finding(
            "limits",
            "ok",
            f"the engine {'applies them' if seen else 'reports them; they do not show inside'}",
        )
    answer = box.exec(["/run/sandctl/bridge"], stdin=_PING, timeout=60)
    if '"result"' in answer.stdout:
        yield Finding("sockets", "ok", "its MCP socket answered")
    elif answer.exit_code == 127:
        yield Finding(
            "sockets",
            "warning",
            "the image has no python3, so commands are slow and there is no bridge",
            "add Python 3.8 or later",
        )
    else:
        yield Finding(
            "sockets",
            "problem",
            "a trial sandbox can't reach its MCP socket",
            "set controller.sockets to tunnel",
        )


def _neighbours(engine: Engine, controller: Controller) -> Iterator[Finding]:
    others = other_instances(engine, controller.state.instance.id)
    for other in others:
        detail = f"instance {other.name} ({other.id}) has {len(other.containers)} container(s)"
        if other.folder:
            yield Finding("leftovers", "ok", f"{detail}, and its state in {other.folder}")
        else:
            fix = f"unless they are another user's, run `sandctl down --instance {other.id}`"
            yield Finding("leftovers", "warning", f"{detail}, and no state of yours", fix)
    if not others:
        yield Finding("leftovers", "ok", "no other instance has containers here")
    for found in peers_containers(engine):
        current = engine.image_id(found.image) == found.image_id
        detail = f"{found.name} is OpenClaw's own, and sandctl does not govern it; its image {found.image} is"
        fix = "" if current else "run `openclaw sandbox recreate --all`"
        yield Finding(
            "openclaw",
            "ok" if current else "warning",
            f"{detail} {'current' if current else 'out of date'}",
            fix,
        )
