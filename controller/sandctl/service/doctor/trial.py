"""Doctor's trials: a real sandbox in a temporary instance, and each of the policy's mounts."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from secrets import token_hex
from typing import Any

from sandctl.engine.capture import capture
from sandctl.errors import SandboxFailed
from sandctl.planning.desired import Blueprint
from sandctl.reconcile import errands, probe
from sandctl.reconcile.folders import as_mounted
from sandctl.reconcile.observe import Observer
from sandctl.reconcile.sources import check_sources
from sandctl.reporting import Reporter
from sandctl.service.controller import Controller
from sandctl.service.doctor.findings import Finding
from sandctl.service.policy_source import Location, PolicySource
from sandctl.store.claims import delete_tree
from sandctl_policy.identity import SandboxKey
from sandctl_policy.policy import Policy
from sandctl_policy.sections import Section
from sandctl_policy.spec import Mount
from sandctl_policy.targets import Target, Targets
from sandctl_policy.tree import Source

Inside = Callable[[Controller, SandboxKey, int], Iterator[Finding]]
"""Tries a sandbox as a program would, given the memory limit that it should have."""
_KEY = SandboxKey("agent:main")
_CAN_READ = 'if [ -d "$0" ]; then ls "$0" >/dev/null; else [ -r "$0" ]; fi'


class _Silent:
    def __init__(self, reporter: Reporter) -> None:
        self.warning, self.error, self.progress = reporter.warning, reporter.error, reporter.progress

    def info(self, event: str, **fields: Any) -> None:
        pass


def _is_set(settings: Section, key: str) -> bool:
    return settings.source(key) != Source()


def try_sandbox(
    controller: Controller, policy: Policy, targets: list[Target], inside: Inside
) -> Iterator[Finding]:
    engine, settings = controller.context.engine, targets[0].settings
    if not engine.image_id(settings["docker.image"]):
        yield Finding(
            "sandbox",
            "warning",
            "no sandbox was tried, since the image is missing",
            "get the image, and run this again",
        )
        return
    folder = os.path.join(controller.state.folder, name := f"doctor-{token_hex(4)}")
    # Copy only the limits that the policy sets, since a cluster refuses any pidsLimit, even the default.
    written = (name for name in ("memory", "cpus", "pidsLimit") if _is_set(settings, f"docker.{name}"))
    limits = {name: settings.plain(f"docker.{name}") for name in written}
    docker = {name: settings.plain(f"docker.{name}") for name in ("image", "user", "runtime", "platform")}
    docker = limits | {name: value for name, value in docker.items() if value}
    own = {
        name: policy.root.at("controller", name) for name in ("backend", "sockets", "storage", "kubernetes")
    }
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
    trials_policy = source.load()  # loaded here, or a failed clean-up would hide why it was refused
    with Controller(source, Location(folder, name), _Silent(controller.reporter), writable=True) as trial:
        try:
            trial.core.run(trial.policy.adopt(trials_policy))
            is_enforced = "docker.memory" not in engine.capabilities().unenforced
            yield from inside(trial, _KEY, settings["docker.memory"] * is_enforced)
            yield from _mounts(controller, trial, policy, targets)
        finally:
            trial.core.run(trial.down(purge=True, now=True))
            for parent in filter(None, (own.get("ipcDir"), *root.values())):
                with suppress(OSError):
                    os.rmdir(trial.state.claims.own_part(parent))
            delete_tree(folder)


def _mounts(
    controller: Controller, trial: Controller, policy: Policy, targets: list[Target]
) -> Iterator[Finding]:
    """Tries each mount alone and read-only, so that all that fail are named, and none is changed."""
    context, tried = trial.context, set()
    snapshot = Observer(controller.context, probe=False).everything(Targets(policy))
    for target in targets if context.engine.mounts_folders else ():
        if not snapshot.images.get(target.spec.image):
            continue
        blueprint = Blueprint.of(target, snapshot)
        check_sources(controller.context, policy, blueprint)
        for mount in blueprint.spec.host_mounts:
            if os.path.exists(mount.source) and (mount.source, blueprint.spec.user) not in tried:
                tried.add((mount.source, blueprint.spec.user))
                yield _mount(trial, blueprint, mount)


def _mount(trial: Controller, blueprint: Blueprint, declared: Mount) -> Finding:
    context, capabilities = trial.context, trial.context.engine.capabilities()
    mount = replace(as_mounted(declared, blueprint.spec, capabilities), target="/mnt/tried")
    # SELinux's private label (Z) would take the folder away from a sandbox that is using it.
    harmless = replace(mount, writable=False, relabel=mount.relabel.lower())
    spec = replace(errands.bare_spec(blueprint.spec.image), user=blueprint.spec.user)
    try:
        with errands.errand(context, _KEY, spec, [harmless], mapped=blueprint.mapped) as container:
            probe.probe(context.engine, container.id, [mount])
            read = capture(
                context.engine, container.id, ["/bin/sh", "-c", _CAN_READ, mount.target], probe.PATIENCE
            )
    except SandboxFailed as error:
        return Finding(
            "mounts", "problem", str(error).removesuffix(f". {probe.PATHS_DIFFER}"), probe.PATHS_DIFFER
        )
    if read.exit_code == 0:
        return Finding("mounts", "ok", f"a trial container read {declared.source}")
    needs_label = capabilities.selinux and not mount.relabel
    fix = (
        "for SELinux, end that bind with `,z`"
        if needs_label
        else "let that user read it, or change docker.user"
    )
    return Finding("mounts", "problem", f"user {spec.user} can't read {declared.source}", fix)
