"""What outlives a sandbox's containers: where it is, and deleting it."""

import os
from contextlib import suppress
from dataclasses import replace

from sandctl.engine.protocol import Container, Engine
from sandctl.errors import SandboxFailed, StateError, StorageError
from sandctl.planning import labels
from sandctl.reconcile import errands
from sandctl.reconcile.context import Context
from sandctl.reconcile.granting import by_socket_name
from sandctl.reconcile.wishes import Look
from sandctl.storage.lending import give_back
from sandctl.store.claims import Claim, delete_tree
from sandctl.store.disk import names_in
from sandctl.store.grants import storage_named_by
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.paths import within
from sandctl_policy.policy import Policy

_READERS_PATIENCE = 5.0


def place_of(engine: Engine) -> str | None:
    """Where private storage is; None for this machine's own folders."""
    return None if engine.mounts_folders else engine.address


def in_volume(engine: Engine, claim: Claim) -> bool:
    return bool(claim.engine) or not engine.mounts_folders


def exists(engine: Engine, claim: Claim) -> bool:
    """Whether the storage exists.

    Raises if it may be on another engine, so that it is not replaced by empty storage.
    """
    if not in_volume(engine, claim):
        return os.path.isdir(claim.storage.path)
    if (is_here := engine.volumes.exists(claim.storage.id)) or claim.engine in (None, engine.address):
        return is_here
    raise SandboxFailed(
        f"its files are on the engine at {claim.engine}, not {engine.address}; set DOCKER_HOST back, "
        "or start afresh with `sandctl rm --purge`"
    )


def locate(context: Context, claim: Claim) -> Claim:
    """Follows storage that was moved.

    Raises if its files are missing after a move, so that they are not replaced by empty storage.
    """
    claims = context.state.claims
    places = claims.places_for(claim.storage, context.state.applied.current().roots)
    distinct = {
        os.path.realpath(place.path): place for place in reversed(places) if os.path.isdir(place.path)
    }
    found = sorted(distinct.values(), key=places.index)
    if len(found) > 1:
        found = [place for place in found if _holds_files(place.path)] or found[:1]
    for other in found[1:]:
        context.reporter.warning(
            "a second copy of its storage is not used", sandbox=claim.key, path=other.path
        )
    if not found and claim.missing:
        raise SandboxFailed(
            f"its files were in {claim.storage.root}, and were not found after the state folder was moved; restore that "
            "folder, set workspaceRoot to where it is now, or start afresh with `sandctl rm --purge`"
        )
    if found and (located := replace(claim, storage=found[0], missing=False)) != claim:
        claims.store(located)
        return located
    return claim


def _holds_files(storage: str) -> bool:
    """Whether there is more than the folders that sandctl makes itself."""
    with suppress(OSError):
        return any(os.listdir(os.path.join(storage, name)) for name in os.listdir(storage))
    return True


def purge(context: Context, key: SandboxKey) -> None:
    """Deletes the private storage. The claim goes last, so that what could not be deleted is still tracked."""
    claims, lock = context.state.claims, context.state.locks.storage(context.state.file_name(key))
    if not lock.acquire_within(_READERS_PATIENCE):
        raise StorageError(
            f"a snapshot, restore or export of {key} is under way; try again when it has ended"
        )
    try:
        if claim := claims.find(key):
            claims.set_initialised(key, None)
            give_back(claim.storage)
            (_delete_volumes if in_volume(context.engine, claim) else _delete_folders)(context, claim)
        drop_allowlist(context, key)
        claims.drop(key)
        context.state.scopes.drop(key)
        lock.delete()
    finally:
        lock.release()


def _delete_volumes(context: Context, claim: Claim) -> None:
    engine = context.engine
    if claim.engine not in (None, engine.address) and not engine.volumes.exists(claim.storage.id):
        context.reporter.warning(
            "its files are on another engine, so they are not deleted",
            sandbox=claim.key,
            engine=claim.engine,
            fix=f"remove the volumes there whose names start with sandctl-{claim.storage.id}",
        )
    engine.volumes.remove(claim.storage.id)


def drop_allowlist(context: Context, key: SandboxKey) -> None:
    """Drops the sandbox's tool allowlist, unless the policy declares it.

    A declared sandbox outlives its storage, and must stay narrowed.
    """
    if key not in context.state.applied.current().targets.declared:
        context.state.tool_allowlists.drop(key)


def _delete_folders(context: Context, claim: Claim) -> None:
    places = context.state.claims.places_for(claim.storage, context.state.applied.current().roots)
    found = [place.path for place in places if os.path.lexists(place.path)]
    is_out_of_reach = not (
        os.path.isdir(claim.storage.part) or within(claim.storage.root, context.state.folder)
    )
    if not found and (claim.missing or is_out_of_reach):
        context.reporter.warning(
            "its files were not found, so they are not deleted",
            sandbox=claim.key,
            path=claim.storage.path,
            fix="if that folder was moved, or its disk is not mounted, delete them there",
        )
    for path in found:
        for link in filter(os.path.islink, (os.path.join(path, name) for name in ("home", "workspace"))):
            context.reporter.warning(
                "files behind a link are not deleted",
                sandbox=claim.key,
                path=os.path.realpath(link),
                fix="delete them by hand, if they are not wanted",
            )
        try:
            delete_tree(path)
        except StateError:
            # They may belong to the sandbox's user, whose files only the engine can delete.
            if not os.path.islink(path):
                with suppress(SandctlError):
                    errands.empty_storage(context, claim.key, os.path.realpath(path))
            delete_tree(path)


def warn_of_strays(context: Context) -> None:
    """Warns of storage that a full purge left because it has no claim, as when the state folder is from an older
    backup.
    """
    claims = context.state.claims
    claimed = {claim.storage.id for claim in claims.all()}
    for part in claims.parts_under(context.state.applied.current().roots):
        if strays := set(names_in(part)) - claimed:
            context.reporter.warning(
                f"{len(strays)} folder(s) that this state folder has no record of were left",
                path=part,
                fix="delete them by hand, if they are not wanted",
            )


def remove_sockets(context: Context, policy: Policy, key: SandboxKey) -> None:
    _remove_sockets(context, policy, key, {*context.state.grants.names(key), context.state.storage_id(key)})
    context.sockets.keep(key, ())


def remove_own_sockets(context: Context, container: Container) -> None:
    """Removes the container's socket folder.

    Call it before removing the container, so that after a crash in between, the container still prompts a sync.
    """
    name, state = os.path.basename(labels.socket_folder(container.labels) or ""), context.state
    if name != storage_named_by(name):  # otherwise the first release made it, and it may be shared
        with suppress(StateError, OSError):  # this must not hold up a revocation; its sync tries again
            _remove_sockets(
                context, state.applied.current().policy, state.key_of(labels.key_of(container)), {name}
            )


def remove_unused_sockets(context: Context, look: Look) -> None:
    """Removes the socket folders of containers that have gone, or were never made."""
    unused = {*context.state.grants.names(look.found.key)} - by_socket_name(look.found.containers).keys()
    _remove_sockets(context, look.applied.policy, look.found.key, unused)


def _remove_sockets(context: Context, policy: Policy, key: SandboxKey, names: set[str]) -> None:
    for name in names:
        folder = os.path.join(context.state.claims.own_part(policy.controller["ipcDir"]), name)
        # Moved first, or whoever serves it could put a socket back while it is being emptied.
        delete_tree(aside := f"{folder}.gone")
        with suppress(FileNotFoundError):
            os.rename(folder, aside)
        delete_tree(aside)
        context.state.grants.drop(key, name)
