"""`sandctl doctor`: each thing that sandboxes depend on, tried, with the fix for what is wrong."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from sandctl.engine.protocol import Engine
from sandctl.reconcile.owners import unwritable_workspace
from sandctl.reconcile.recipes import recipe_for
from sandctl.reconcile.survey import survey_all
from sandctl.reporting import Reporter
from sandctl.service.controller import Controller
from sandctl.service.doctor.findings import Finding, failed
from sandctl.service.doctor.neighbours import other_instances, peers_containers
from sandctl.service.doctor.network import company_proxy, credential_sources
from sandctl.service.doctor.trial import Inside, try_sandbox
from sandctl.service.leadership import PATIENCE
from sandctl.service.policy_source import Location, PolicySource
from sandctl.service.twins import refuse_copied_policy
from sandctl.service.watcher_status import watcher_status
from sandctl_policy.advice import advice
from sandctl_policy.errors import PolicyError, SandctlError
from sandctl_policy.load import Loader
from sandctl_policy.policy import Policy
from sandctl_policy.targets import Target, Targets
from sandctl_policy.tree import Source

_LOW_ON_SPACE = 2**30


def examine(
    source: PolicySource,
    reporter: Reporter,
    inside: Inside,
    integrations: Callable[[Policy], Iterator[Finding]],
) -> Iterator[Finding]:
    try:
        policy = source.load()
        yield from (
            replace(failed("policy", SandctlError(warning)), status="warning") for warning in advice(policy)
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
        refuse_copied_policy(source, location.folder, may_replace=True)
        controller = Controller(source, location, reporter, writable=False, policy=policy)
    except (SandctlError, OSError) as error:
        yield failed("state", error)
        return
    with controller:
        engine, targets = controller.context.engine, _targets(policy)
        checks = {
            "state": _state(controller, targets),
            "watcher": _watcher(controller),
            "integrations": integrations(policy),
            "credentials": credential_sources(controller, policy),
            "proxy": company_proxy(policy, targets),
            "engine": _engine(engine),
            "images": _images(engine, targets),
            "sandbox": try_sandbox(controller, policy, targets, inside),
            "sandboxes": _failing(controller, policy),
            "leftovers": _neighbours(engine, controller),
        }
        for name, findings in checks.items():
            try:
                yield from findings
            except (SandctlError, OSError) as error:
                yield failed(name, error)
                if name == "engine":
                    return


def _targets(policy: Policy) -> list[Target]:
    agents = [agent for agent in policy.agents.values() if agent.sandboxed] or [policy.default_agent]
    own = [Targets.of(policy).of_agent(agent) for agent in agents]
    return [*own, *filter(None, (target.browser for target in own))]


def _state(controller: Controller, targets: list[Target]) -> Iterator[Finding]:
    controller.state.records.number_over(0)
    folders = {controller.state.folder: "controller.stateDir"}
    folders |= {
        t.settings["workspaceRoot"]: "workspaceRoot"
        for t in targets
        if t.settings.source("workspaceRoot") != Source()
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


def _failing(controller: Controller, policy: Policy) -> Iterator[Finding]:
    survey = survey_all(controller.context, controller.state.targets_of(policy))
    if unsound := controller.context.engine.audit(mend=False):
        yield failed("sandboxes", SandctlError(unsound))
    yield from (
        replace(failed("limits", SandctlError(text)), status="warning") for text in survey.plan.warnings
    )
    blueprints = (decision.blueprint for decision in survey.plan.decisions.values() if decision.blueprint)
    for workspace, blueprint in {blueprint.spec.workspace: blueprint for blueprint in blueprints}.items():
        if fix := unwritable_workspace(blueprint, survey.observed.capabilities):
            yield Finding("sandboxes", "problem", f"a sandbox can't write its workspace, {workspace}", fix)
    for info in survey.sandboxes:
        if info.failing:
            detail = f"{info.key} is {info.state}: {info.reason}"
            yield Finding("sandboxes", "problem", detail, "correct that, and run `sandctl reconcile`")


def _watcher(controller: Controller) -> Iterator[Finding]:
    status = watcher_status(controller.state)
    if status is None:
        yield Finding(
            "watcher",
            "warning",
            "no watcher is running, so edits and idle limits wait for a command",
            "run `sandctl watch`",
        )
    elif controller.core.run(controller.leadership.ask_watcher({"op": "tools"}, PATIENCE)) is not None and (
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
                f"run `{fix}`, or let the first use do that",
            )


def _neighbours(engine: Engine, controller: Controller) -> Iterator[Finding]:
    others = other_instances(engine, controller.state.instance.id)
    for other in others:
        detail = f"instance {other.name} ({other.id}) has {len(other.containers)} container(s)"
        if other.folder:
            yield Finding("leftovers", "ok", f"{detail}, and its state in {other.folder}")
        else:
            fix = f"unless they are another user's, run `sandctl down --instance {other.id}`"
            yield Finding("leftovers", "warning", f"{detail}, but you have no state folder for it", fix)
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
