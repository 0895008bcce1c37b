"""Makes a sandbox's private storage, as folders or volumes that its user can write."""

import os
from dataclasses import replace
from typing import Literal

from sandctl.planning.desired import Blueprint
from sandctl.reconcile import errands
from sandctl.reconcile.context import Context
from sandctl.reconcile.owners import hand_over
from sandctl.reconcile.storage import exists, in_volume, locate, place_of
from sandctl.store.claims import Claim
from sandctl.store.disk import guarded_folder, private_folder
from sandctl.store.records import Record
from sandctl_policy.identity import SandboxKey
from sandctl_policy.policy import Policy
from sandctl_policy.spec import HOME, ContainerSpec, Mount

CUT_SHORT = (
    "a fork or an import into it was cut short; run that again, or start afresh with `sandctl rm --purge`"
)


def own_mounts(spec: ContainerSpec) -> list[Mount]:
    """Each source is a folder's name within the storage."""
    loan = spec.loan
    has_workspace = spec.workspace_access != "rw" and not (loan and loan.path)
    return [
        Mount("home", HOME, True),
        *[Mount("workspace", spec.workdir, not loan or loan.writable)] * has_workspace,
    ]


def provide(
    context: Context, policy: Policy, key: SandboxKey, blueprint: Blueprint, *, to_fill: bool = False
) -> tuple[Claim, list[Mount]]:
    """Makes the storage if need be.

    The caller must hold the sandbox's lock. With `to_fill`, the caller will copy files in, so new storage gets no seed.
    """
    state, engine, spec = context.state, context.engine, blueprint.spec
    state.claims.settle(place_of(engine))
    had_claim, root = state.claims.exists(key), blueprint.target.storage_root
    awaits: Literal["seed", "copy"] | None = "copy" if to_fill else "seed" if spec.seed else None
    claim = state.claims.claim(
        key, root, engine.address if _wants_volume(context, policy, root) else None, awaits
    )
    if not in_volume(engine, claim):
        claim = locate(context, claim)
    if not exists(engine, claim):
        state.claims.set_initialised(key, None)
        if (fresh := replace(claim, owner=None, awaits=claim.awaits or awaits)) != claim:
            claim = state.claims.store(fresh)
        if had_claim and (state.claims.shelved(key) or (state.records.get(key) or Record(key)).first_served):
            reason = "it was deleted, and not by sandctl"
            state.events.add(context.clock.now(), "action", key, "create storage", "done", reason=reason)
            context.reporter.warning("the sandbox's storage is gone, so it starts empty", sandbox=key)
    if claim.engine:
        return _give_volumes(context, claim, blueprint), own_mounts(spec)
    return claim, own_mounts(spec) if in_volume(engine, claim) else _make_folders(context, claim, blueprint)


def _wants_volume(context: Context, policy: Policy, root: str) -> bool:
    engine, chosen = context.engine, policy.controller["storage"]
    if policy.served or not engine.mounts_folders:
        return False
    return chosen == "volume" or (chosen == "auto" and not engine.capabilities().shares(root))


def _give_volumes(context: Context, claim: Claim, blueprint: Blueprint) -> Claim:
    """Gives the volumes, which an engine makes as root, to the sandbox's user.

    It does so again when that user changes.
    """
    owner = context.engine.capabilities().user if blueprint.mapped else blueprint.spec.user
    assert owner is not None
    if (given := replace(claim, engine=context.engine.address, owner=owner)) == claim:
        return claim
    errands.give_volumes(context, claim.key, blueprint.spec.image, owner)
    return context.state.claims.store(given)


def _make_folders(context: Context, claim: Claim, blueprint: Blueprint) -> list[Mount]:
    spec, storage = blueprint.spec, claim.storage.path
    guarded_folder(claim.storage.part)
    own = [replace(one, source=os.path.join(private_folder(storage), one.source)) for one in own_mounts(spec)]
    if spec.loan and claim.key.is_spare:
        own += [
            Mount(f"{storage}/workspace/{name}", f"{spec.workdir}/{name}", False)
            for name in spec.loan.guarded
        ]
    for mount in own:
        private_folder(mount.source)
    hand_over(context, claim.key, blueprint, [mount.source for mount in own])
    return own
