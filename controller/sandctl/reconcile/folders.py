"""Makes the folders that a container mounts."""

import os
import stat
from contextlib import suppress
from dataclasses import replace

from sandctl.engine.protocol import Capabilities
from sandctl.errors import SandboxFailed
from sandctl.gateway.folder import furnish
from sandctl.planning.desired import Blueprint
from sandctl.planning.labels import Folder
from sandctl.reconcile.context import Context
from sandctl.reconcile.granting import grant
from sandctl.reconcile.owners import ids_of, unwritable_workspace
from sandctl.reconcile.providing import CUT_SHORT, provide
from sandctl.reconcile.sources import check_sources
from sandctl.reconcile.storage import purge, remove_sockets
from sandctl.storage.lending import finish_move
from sandctl.store.disk import guarded_folder, private_folder
from sandctl.store.grants import new_socket_name
from sandctl_policy.identity import SandboxKey
from sandctl_policy.nesting import holds, nested, pins
from sandctl_policy.policy import Policy
from sandctl_policy.spec import SOCKETS, ContainerSpec, Mount


def prepare(
    context: Context, policy: Policy, key: SandboxKey, blueprint: Blueprint
) -> tuple[list[Mount], list[Folder]]:
    """Returns a new container's mounts, and the host folders to record in its labels.

    If the engine keeps the storage, the mounts name folders of the sandbox's volume.
    """
    state, spec = context.state, blueprint.spec
    lent = (loan := spec.loan) and loan.path
    if loan and (taken := state.claims.find(key)):
        finish_move(taken.storage)
    check_sources(context, policy, blueprint)
    if key.is_spare:  # an earlier spare may have left files that were set up under another policy
        remove_sockets(context, policy, key)
        purge(context, key)
    claim, own = provide(context, policy, key, blueprint)
    if claim.awaits == "copy":
        raise SandboxFailed(CUT_SHORT, attempts=1)
    socket_name = new_socket_name(claim.storage.id)
    grant(state, key, socket_name, blueprint.target, None)  # first, so that no folder is left untracked
    sockets = os.path.join(state.claims.own_part(policy.controller["ipcDir"]), socket_name)
    private = {guarded_folder(os.path.dirname(sockets))}
    os.chmod(private_folder(sockets), 0o755)
    furnish(sockets, spec.user)
    # Before the container starts, since a setup command may use them.
    context.sockets.serve(key, sockets, needed=bool(spec.setup or spec.init))
    if not context.engine.mounts_folders:
        state.registry.note_mounts(set(), private, policy.files)
        return own, [
            Folder(SOCKETS, sockets, os.path.realpath(sockets), os.stat(sockets).st_ino, True, False)
        ]

    mounts, own = (own, []) if claim.engine else ([], own)
    parts = set() if claim.engine else {os.path.realpath(claim.storage.part)}
    own.append(Mount(sockets, SOCKETS, False))
    _check_host_paths(context, key, blueprint)
    folders = []
    inner = nested(spec.host_mounts)
    for mount in (*own, *spec.host_mounts, *pins(spec.host_mounts)):
        real = os.path.realpath(mount.source)
        if not (spec.tunnelled and mount.target == SOCKETS):
            mounts.append(as_mounted(mount, spec, context.engine.capabilities()))
        if os.path.isdir(real) or mount in inner:
            folders.append(
                Folder(mount.target, mount.source, real, os.stat(real).st_ino, mount in own, mount.writable)
            )
    writable = {os.path.realpath(mount.source) for mount in spec.host_mounts if mount.writable}
    if loan and lent and loan.writable:  # one entry stands for all of OpenClaw's sessions
        writable = writable - {os.path.realpath(lent)} | {os.path.realpath(loan.root)}
    state.registry.note_mounts(writable | parts, private | parts, policy.files)
    return [*mounts, *holds(spec.host_mounts)], folders


def as_mounted(mount: Mount, spec: ContainerSpec, capabilities: Capabilities) -> Mount:
    """Under SELinux its own folders and its workspace get the shared label, since a successor mounts them too.

    A bind may be the host's own to use, so it is labelled only where the policy says so.
    """
    is_bind = mount in map(Mount.parse, spec.binds)
    relabel = "z" if capabilities.selinux and not is_bind else mount.relabel
    return replace(mount, source=os.path.realpath(mount.source), relabel=relabel)


def _check_host_paths(context: Context, key: SandboxKey, blueprint: Blueprint) -> None:
    spec, capabilities = blueprint.spec, context.engine.capabilities()
    for bind in spec.binds:
        if not os.path.exists(source := Mount.parse(bind).source):
            raise SandboxFailed(f"{source} does not exist; create it, or take it out of docker.binds")
    for mount in spec.host_mounts if spec.loan else ():
        if mount.source != spec.workspace and not os.path.exists(mount.source):
            raise SandboxFailed(
                f"{mount.source} is gone; OpenClaw's next turn in this scope will correct that"
            )
    if spec.seccomp not in (None, "unconfined") and spec.seccomp_content is None:
        raise SandboxFailed(f"{spec.seccomp} does not exist; create it, or correct docker.seccompProfile")
    if spec.workspace is None:
        return
    ids = ids_of(spec)
    with suppress(FileExistsError):
        os.makedirs(spec.workspace)
        if ids and os.geteuid() == 0 and not capabilities.user:
            os.chown(spec.workspace, *ids)
        context.reporter.info("made an empty workspace", path=spec.workspace)
    found = os.stat(spec.workspace)
    if not stat.S_ISDIR(found.st_mode):
        raise SandboxFailed(f"{spec.workspace} is not a folder; correct the agent's workspace")
    if fix := unwritable_workspace(blueprint, capabilities):
        context.reporter.warning(
            "the sandbox can't write its workspace", sandbox=key, path=spec.workspace, fix=fix
        )
