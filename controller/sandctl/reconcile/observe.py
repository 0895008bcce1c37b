"""Reads what exists, and writes nothing. A failed read raises, so that unknown is never mistaken for absent."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

from sandctl.engine.protocol import Container
from sandctl.errors import ContainerGone
from sandctl.gateway.folder import is_whole
from sandctl.ids import StorageId
from sandctl.planning import labels
from sandctl.planning.imaging import image_name, starting_image
from sandctl.planning.observed import ObservedContainer, ObservedSandbox, ObservedState, SocketState
from sandctl.reconcile.context import Context
from sandctl.store.claims import Shelved
from sandctl.store.notes import NO_SNAPSHOTS
from sandctl.store.records import Record
from sandctl_policy.identity import SandboxKey
from sandctl_policy.policy import Agent
from sandctl_policy.spec import SOCKETS, STAND_IN_USER
from sandctl_policy.targets import Target, Targets

_Listing = dict[SandboxKey, list[Container]]
_AT_ONCE, _A_FEW = 4, 8
_FLUSH_PATIENCE = 0.5


class Observer:
    def __init__(
        self,
        context: Context,
        *,
        probe: bool = True,
        briefly: bool = True,
        before_probe: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `probe`, no container is asked whether its background processes still run, which can be slow.
        One that is asked `briefly`, and does not answer, counts as busy.
        """
        self._state = context.state
        self._engine = context.engine
        self._work = context.work
        self._sockets = context.sockets
        self._probe = probe
        self._briefly = briefly
        self._ended: set[str] = set()
        self._before_probe = before_probe
        self._state.database.flush(_FLUSH_PATIENCE)

    def everything(self, targets: Targets) -> ObservedState:
        listing, records = self._listing(), self._state.records.all()
        keys = self._with_implied(targets, [*targets.declared, *records, *listing])
        sandboxes = self._sandboxes(keys, listing, records.get)
        return self._with_images(
            targets, sandboxes, targets.policy.agents.values(), self._shelved(targets, sandboxes)
        )

    def active(self, targets: Targets, also: Iterable[SandboxKey] = ()) -> ObservedState:
        """Observes the sandboxes that are declared or running, which is enough to decide which get a place."""
        running = self._listing(stopped=False)
        spares = (record.key for record in self._state.records.starting_with("spare:"))
        keys = self._with_implied(targets, [*targets.declared, *also, *spares, *running])
        not_up = [
            key for key in keys if all(container.phase != "current" for container in running.get(key, ()))
        ]
        sandboxes = self._sandboxes(keys, running | self._listing_of(not_up), self._state.records.get)
        return self._with_images(targets, sandboxes, targets.policy.agents.values(), {})

    def some(self, targets: Targets, keys: Collection[SandboxKey]) -> ObservedState:
        """Observes these sandboxes. For a browser's key, it also observes the browser's sandbox."""
        wanted = list(dict.fromkeys([*keys, *(key.owner for key in keys)]))
        sandboxes = self._sandboxes(wanted, self._listing_of(wanted), self._state.records.get)
        agents = {a.id: a for key in keys if not targets.refusal(key) for a in targets.get(key).agents}
        bare = (key for key in keys if not (sandboxes[key].record or sandboxes[key].containers))
        shelved = {key: kept for key in bare if (kept := self._state.claims.shelved(key))}
        return self._with_images(targets, sandboxes, agents.values(), shelved)

    def for_target(self, targets: Targets, target: Target) -> ObservedState:
        """Observes only what the target's blueprint needs, and no sandbox."""
        return self._with_images(targets, {}, (), {}, [target])

    def _listing(self, *, stopped: bool = True, storage_id: StorageId | None = None) -> _Listing:
        wanted = {labels.INSTANCE: self._state.instance.id} | (
            {labels.STORAGE_ID: storage_id} if storage_id else {}
        )
        listing: _Listing = defaultdict(list)
        for container in self._engine.containers(wanted, stopped=stopped):
            listing[self._state.key_of(labels.key_of(container))].append(container)
        return listing

    def _listing_of(self, keys: list[SandboxKey]) -> _Listing:
        whole = self._listing() if len(keys) > _A_FEW else None
        return {
            key: (self._listing(storage_id=self._state.storage_id(key)) if whole is None else whole)[key]
            for key in keys
        }

    def _with_implied(self, targets: Targets, keys: list[SandboxKey]) -> list[SandboxKey]:
        keys = list(dict.fromkeys(keys))
        keys += self.new_spares(targets, keys)
        keys += [key.owner for key in keys if key.is_browser]
        if any(agent.settings["browser.enabled"] for agent in targets.policy.agents.values()):
            keys += [key.browser for key in keys if not targets.refusal(key.browser)]
        return list(dict.fromkeys(keys))

    def _sandboxes(
        self, keys: list[SandboxKey], listing: _Listing, record_of: Callable[[SandboxKey], Record | None]
    ) -> dict[SandboxKey, ObservedSandbox]:
        probed = [c for key in keys for c in listing.get(key, ()) if self._probe and c.phase != "pending"]
        if any(self._state.processes.marked(container.id) for container in probed):
            self._before_probe()
            self._ended = self._work.ended(probed, briefly=self._briefly)

        def read(key: SandboxKey) -> ObservedSandbox:
            return self._sandbox(key, listing.get(key, []), record_of(key))

        found, with_containers = {}, [key for key in keys if listing.get(key)]
        if len(with_containers) > _A_FEW:  # reading one is mostly waiting for the engine
            with ThreadPoolExecutor(_AT_ONCE, "sandctl-inspect") as pool:
                found = dict(zip(with_containers, pool.map(read, with_containers), strict=True))
        return {key: found.get(key) or read(key) for key in keys}

    def new_spares(self, targets: Targets, keys: list[SandboxKey]) -> Iterator[SandboxKey]:
        """Yields keys for the spares that the pools lack.

        They are numbered in order, so that two plans name the same ones.
        """
        state = self._state

        def unspent(key: SandboxKey) -> bool:
            return not state.claims.is_spent(key)

        for agent in (
            agent for agent in targets.policy.agents.values() if agent.sandboxed and agent.settings["pool"]
        ):
            have = {key for key in keys if key.pool == agent.id}
            numbered = (
                SandboxKey.of_spare(agent.id, number)
                for number in count(state.claims.latest_spare_number() + 1)
            )
            wanting = agent.settings["pool"] - sum(map(unspent, have))
            yield from islice((key for key in numbered if key not in have and unspent(key)), max(wanting, 0))

    def _with_images(
        self,
        targets: Targets,
        sandboxes: dict[SandboxKey, ObservedSandbox],
        agents: Iterable[Agent],
        shelved: dict[SandboxKey, Shelved],
        also: Iterable[Target] = (),
    ) -> ObservedState:
        own = [*(targets.of_agent(agent) for agent in agents if agent.sandboxed), *also]
        lent = (key for key in sandboxes if targets.policy.served and not targets.refusal(key))
        own += map(targets.get, lent)
        specs = [target.spec for target in (*own, *filter(None, (target.browser for target in own)))]
        instance, images, pinned = self._state.instance, dict[str, str | None](), []

        def look_up(names: Iterable[str | None]) -> None:
            for name in sorted(set(filter(None, names)) - set(images)):
                images[name] = self._engine.image_id(name)
                if name in targets.pins and targets.pins[name][0] == images[name]:
                    images[name] = targets.pins[name][1]
                    pinned.append(name)

        look_up(map(starting_image, specs))
        look_up(image_name(spec, images, instance.id, instance.salt) for spec in specs if spec.recipe)
        if any(spec.check for spec in specs):
            sandboxes = {
                key: replace(found, health=self._state.healths.of(key)) for key, found in sandboxes.items()
            }
        if any(spec.disk for spec in specs):
            sandboxes = {
                key: replace(found, disk=self._state.notes.disk(key)) for key, found in sandboxes.items()
            }
        capabilities = self._engine.capabilities()
        users = {
            path: capabilities.user or _default_user(path)
            for path in {None, *(spec.workspace for spec in specs)}
        }
        roots = {spec.loan.root for spec in specs if spec.loan}
        owners = {root: capabilities.user or _owner(root) for root in roots}
        declared = set(filter(None, images.values()))
        running = {seen.container.image_id for found in sandboxes.values() for seen in found.containers}
        compared = running | declared if running - declared else ()
        contents = {image_id: self._engine.image_content(image_id) for image_id in compared}
        return ObservedState(
            instance.id,
            instance.salt,
            capabilities,
            sandboxes,
            images,
            users,
            shelved,
            contents,
            owners,
            pinned,
            self._state.rollouts.read(),
            self._state.rollouts.targets,
            capabilities.shares(targets.policy.controller["ipcDir"]),
        )

    def _shelved(
        self, targets: Targets, sandboxes: dict[SandboxKey, ObservedSandbox]
    ) -> dict[SandboxKey, Shelved]:
        policy, claims = targets.policy, self._state.claims
        if not any(
            s["prune.workspaceDays"] for s in (policy.defaults, *(a.settings for a in policy.agents.values()))
        ):
            return {}
        unlisted = (claim for claim in claims.all() if claim.key not in sandboxes)
        return {claim.key: kept for claim in unlisted if (kept := claims.shelved(claim.key)) is not None}

    def _busy(self, container: Container) -> bool:
        return self._work.busy(container, self._ended)

    def _sandbox(
        self, key: SandboxKey, containers: list[Container], record: Record | None
    ) -> ObservedSandbox:
        current, pending, old = None, [], []
        # Newest first, so that if two are ever current, the older counts as a predecessor.
        for container in sorted(containers, key=lambda c: -c.created_at):
            retirement = self._state.records.retirement(container.id)
            if container.phase == "pending":
                pending.append(ObservedContainer(container))
            elif container.phase == "old" or current is not None:
                old.append(ObservedContainer(container, None, self._busy(container), retirement))
            else:
                with suppress(ContainerGone):
                    details = self._engine.inspect(container.id)
                    # An event can arrive before the listing shows the change, so the status is taken from the
                    # inspection.
                    container = replace(container, status=details.status, reason=details.reason)
                    current = ObservedContainer(
                        container, details, self._busy(container), retirement, _lost(container, key)
                    )
        changing = (
            bool(pending or old) and self._state.locks.sandbox(self._state.file_name(key)).held_exclusively()
        )
        storage_id = (
            StorageId(containers[0].labels[labels.STORAGE_ID]) if containers else self._state.storage_id(key)
        )
        spent = key.is_spare and self._state.claims.is_spent(key)
        claim = self._state.claims.find(key) if key.is_spare else None
        has_storage = bool(containers) or self._state.claims.exists(key)
        initialised = self._state.claims.initialised(key)
        up = (
            seen.container
            for seen in (current, *old)
            if seen and seen.container.status != "stopped" and SOCKETS not in seen.lost
        )
        folders = filter(None, {labels.socket_folder(container.labels) for container in up})
        sockets = {folder: self._socket_state(folder) for folder in folders if os.path.isdir(folder)}
        return ObservedSandbox(
            key,
            record,
            current,
            tuple(pending),
            tuple(old),
            has_storage,
            initialised,
            changing,
            sockets,
            storage_id,
            spent,
            claim.storage.root if claim else None,
            snapshots=self._state.notes.snapshots(key) if has_storage else NO_SNAPSHOTS,
        )

    def _socket_state(self, folder: str) -> SocketState:
        served = self._sockets.served(folder)
        return "missing" if served is False or not is_whole(folder) else "served" if served else "unserved"


def _lost(container: Container, key: SandboxKey) -> tuple[str, ...]:
    lost = []
    for folder in labels.folders_of(container.labels):
        # A scope that took a spare sees OpenClaw's folder only once the spare's workspace has been replaced by a link.
        if (
            key.is_scope
            and folder.own
            and folder.path.endswith("/workspace")
            and not os.path.islink(folder.path)
        ):
            lost.append(folder.target)
            continue
        try:
            if os.stat(folder.path).st_ino != folder.inode:
                lost.append(folder.target)
        except FileNotFoundError:
            # A folder of the user's may be about to come back, as in `rm -rf app; git clone`.
            lost += [folder.target] if folder.own else []
        except OSError:
            continue
    return tuple(lost)


def _owner(folder: str) -> str:
    """The user that OpenClaw runs as, even if that is root. OpenClaw runs its sandboxes as the same user."""
    with suppress(OSError):
        if os.geteuid() == 0:
            return f"{(found := os.stat(folder)).st_uid}:{found.st_gid}"
    return f"{os.geteuid()}:{os.getegid()}"


def _default_user(writable_workspace: str | None) -> str:
    """A user other than root, chosen so that the sandbox's files can be used from the host."""
    if os.geteuid() != 0:
        return f"{os.geteuid()}:{os.getegid()}"
    with suppress(OSError):
        if writable_workspace and (found := os.stat(writable_workspace)).st_uid != 0:
            return f"{found.st_uid}:{found.st_gid}"
    return STAND_IN_USER
