"""Gets at a sandbox's files: directly if this process can, else through its container or a short-lived one (an errand).

It starts no sandbox, so it evicts none.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from sandctl.engine.protocol import Container
from sandctl.errors import SandboxBusy, StorageError
from sandctl.planning import labels
from sandctl.planning.desired import Blueprint
from sandctl.reconcile import errands, storage
from sandctl.reconcile.contents.layout import Layout
from sandctl.reconcile.context import Context
from sandctl.reconcile.images import Images
from sandctl.reconcile.observe import Observer
from sandctl.reconcile.owners import is_reachable
from sandctl.reconcile.providing import CUT_SHORT, provide
from sandctl.reconcile.sources import check_sources
from sandctl.store.claims import Claim
from sandctl.store.locks import Lock
from sandctl.trees.inside.entries import Refusal
from sandctl.trees.progress import Progress
from sandctl.trees.remote import ContainerTree
from sandctl.trees.tree import HOME_ROOT, WORKSPACE, HostTree, Tree
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import HOME, Mount

Purpose = Literal["read", "write", "fill"]
"""To `fill` it is to write storage that may not exist yet."""
_POLL = 0.02
_PLACES_FILES = ("workspaceAccess", "workspace", "docker.workdir", "docker.binds", "docker.tmpfs")


@dataclass(frozen=True)
class Files:
    claim: Claim
    layout: Layout
    tree: Tree


@contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise StorageError(f"can't {doing}: {refusal}") from None


def is_near(context: Context, claim: Claim) -> bool:
    """Whether this process can get at its private files by itself."""
    return not storage.in_volume(context.engine, claim) and is_reachable(f"{claim.storage.path}/{HOME_ROOT}")


def containers_of(context: Context, key: SandboxKey) -> list[Container]:
    state = context.state
    return context.engine.containers(
        {labels.INSTANCE: state.instance.id, labels.STORAGE_ID: state.storage_id(key)}
    )


def serving_container(context: Context, key: SandboxKey) -> Container | None:
    return next(
        (c for c in containers_of(context, key) if (c.phase, c.status) == ("current", "running")), None
    )


def _blueprint(context: Context, layout: Layout) -> Blueprint:
    """The sandbox's blueprint. Its image is fetched or built first, since an errand needs it."""
    targets = context.state.applied.current().targets
    observed = Observer(context, probe=False).for_target(targets, layout.target)
    blueprint = Blueprint.of(layout.target, observed, targets.policy.controller["sockets"])
    if blueprint.image_id:
        return blueprint
    Images(context).get(blueprint)
    return _blueprint(context, layout)


class Access:
    """One piece of work on a sandbox's storage. It holds that storage's lock from its first need to its end."""

    def __init__(
        self, context: Context, key: SandboxKey, progress: Progress, *, in_sync: bool = False
    ) -> None:
        """With `in_sync`, the caller holds the sandbox's lock already, and gets SandboxBusy instead of waiting."""
        self.context, self.key, self.progress = context, key, progress
        self.layout = Layout.of(context.state, key)
        self.held = ExitStack()
        self._state = context.state
        self._in_sync = in_sync
        self._is_locked = False

    def _wait_for(self, lock: Lock, *, shared: bool = False) -> None:
        self.progress.begin("waiting for other work on its files")
        while not lock.acquire(shared=shared, wait=False):
            if self._in_sync:
                raise SandboxBusy("other work on its files is under way")
            self.progress.tick()
            time.sleep(_POLL)
        self.held.callback(self._let_go, lock)

    def _let_go(self, lock: Lock) -> None:
        if not self._state.claims.exists(
            self.key
        ):  # the lock's name holds the user's id, which a purge must remove
            lock.delete()
        lock.release()

    def lock(self) -> None:
        if not self._is_locked:
            self._wait_for(self._state.locks.storage(self._state.file_name(self.key)))
            self._is_locked = True

    def files(self, purpose: Purpose, *, private: bool = False, through: Container | None = None) -> Files:
        """Opens the sandbox's files. With `private`, an agent's own workspace is left out.

        Call this before `lock`, since the sandbox's lock must be taken before the storage's.
        """
        claim = self._state.claims.find(self.key)
        needs_a_hold = purpose != "read" or (claim is not None and not is_near(self.context, claim))
        container = through or (self._hold(writes=purpose != "read") if needs_a_hold else None)
        self.lock()
        claim = self._provided() if purpose == "fill" and container is None else self._existing(purpose)
        names = self.layout.private if private else list(self.layout.inside)
        on_host = self.layout.on_host(self._state, claim, names)
        for name, way in on_host.items():
            is_here = not storage.in_volume(self.context.engine, claim) or (
                name == WORKSPACE and self.layout.borrowed
            )
            # Without this check, a missing folder would look like one in which nothing has changed.
            if is_here and not private and not os.path.isdir(folder := os.path.join(*way)):
                raise Refusal(f"its {name}, {folder}, is gone; make that folder again, and try again")
        if is_near(self.context, claim):
            return Files(claim, self.layout, HostTree(on_host))
        if container:
            inside = self.layout.inside if through else self._folders_in(container)
            roots = {name: [inside[name]] for name in names if name in inside}
        else:
            container, roots = (
                self._errand(claim, names),
                {name: [f"{errands.STORAGE}/{name}"] for name in names},
            )
        tree = ContainerTree(self.context.engine, container.id, roots, self.progress.tick)
        return Files(claim, self.layout, self.held.enter_context(closing(tree)))

    def _hold(self, *, writes: bool) -> Container | None:
        """Keeps a running sandbox running, or a stopped one stopped. With `writes`, an idle one gets no new work."""
        if self._in_sync:
            return serving_container(self.context, self.key)
        while True:
            before = serving_container(self.context, self.key)
            locks = self._state.locks
            lock = locks.lease(before.id) if before else locks.sandbox(self._state.file_name(self.key))
            if before and writes and lock.acquire(wait=False):
                self.held.callback(lock.release)
            else:
                self._wait_for(lock, shared=before is not None)
            after = serving_container(self.context, self.key)
            if (before and before.id) == (after and after.id):
                return after
            self.held.close()

    def _provided(self) -> Claim:
        self._clear_leftovers()
        blueprint, policy = _blueprint(self.context, self.layout), self._state.applied.current().policy
        return provide(self.context, policy, self.key, blueprint, to_fill=True)[0]

    def _existing(self, purpose: Purpose) -> Claim:
        context, claim = self.context, self._state.claims.find(self.key)
        if claim and claim.awaits == "copy" and purpose != "fill":
            raise Refusal(CUT_SHORT)
        if claim and not storage.in_volume(context.engine, claim):
            claim = storage.locate(context, claim)
        if claim is None or (claim.awaits and purpose != "fill") or not storage.exists(context.engine, claim):
            raise Refusal("it has no files yet; `sandctl start` makes them")
        return claim

    def _folders_in(self, container: Container) -> dict[str, str]:
        had, wanted = labels.fields_of(container.labels), self.layout.target.spec.fields("")
        if self._state.applied.current().targets.refusal(self.key):  # then only the container can tell
            is_private = had["workspaceAccess"] != "rw"
            return {HOME_ROOT: HOME} | ({WORKSPACE: had["docker.workdir"]} if is_private else {})
        if any(had.get(name) != wanted.get(name) for name in _PLACES_FILES):
            raise Refusal(
                "its container's mounts are not yet the policy's; run `sandctl reconcile`, and try again"
            )

        return self.layout.inside

    def _clear_leftovers(self) -> None:
        """Removes the sandbox's pending containers, such as an errand whose process was killed."""
        for container in containers_of(self.context, self.key):
            if container.phase == "pending":
                self.context.engine.remove(container.id)

    def _errand(self, claim: Claim, names: list[str]) -> Container:
        """Starts a container that mounts the files.

        It has the sandbox's user, but not its variables, sockets or binds.
        """
        context, layout = self.context, self.layout
        self._clear_leftovers()
        blueprint = _blueprint(context, layout)
        own = blueprint.spec
        kept = ("user", "prefix", "limits", "disk", "runtime", "platform", "placement", "unfenced")
        spec = replace(errands.bare_spec(own.image), **{name: getattr(own, name) for name in kept})
        # On a cluster, only a sandbox that asks for no network is sure of a NetworkPolicy, so the errand gets the
        # same setting.
        spec = spec if context.engine.mounts_folders else replace(spec, network=own.network)
        is_volume = storage.in_volume(context.engine, claim)
        sources = {name: name if is_volume else os.path.join(claim.storage.path, name) for name in names}
        if layout.borrowed and WORKSPACE in names:
            check_sources(context, self._state.applied.current().policy, blueprint)
            sources[WORKSPACE] = layout.borrowed
        relabel = "z" * context.engine.capabilities().selinux
        mounts = [
            mount
            if mount.in_volume
            else replace(mount, source=os.path.realpath(mount.source), relabel=relabel)
            for mount in (
                Mount(source, f"{errands.STORAGE}/{name}", True) for name, source in sources.items()
            )
        ]
        self.progress.begin("starting a container to reach its files")
        return self.held.enter_context(
            errands.errand(context, self.key, spec, mounts, mapped=blueprint.mapped, tick=self.progress.tick)
        )


@contextmanager
def access(
    context: Context, key: SandboxKey, progress: Progress, doing: str, *, in_sync: bool = False
) -> Iterator[Access]:
    with explained(doing), (opened := Access(context, key, progress, in_sync=in_sync)).held:
        yield opened
