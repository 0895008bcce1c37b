"""One instance, opened from its policy: the operations that the library and the command line share."""

import builtins
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

from sandctl import engine as engines
from sandctl.channel.connections import Connections
from sandctl.core import Core
from sandctl.descriptors import raise_descriptor_limit
from sandctl.engine.protocol import Engine, Owner
from sandctl.errors import EngineError, SandboxBusy, SandboxNotFound, StateError
from sandctl.gateway.sockets import Sockets
from sandctl.planning import labels
from sandctl.planning.actions import Intent
from sandctl.planning.listing import SandboxInfo
from sandctl.reconcile.audience import Announcer
from sandctl.reconcile.context import Clock, Context, WallClock
from sandctl.reconcile.forgetting import erase
from sandctl.reconcile.observe import Observer
from sandctl.reconcile.storage import place_of
from sandctl.reconcile.survey import Survey, look_at, survey_all, survey_some
from sandctl.reconcile.tunnels import Tunnels
from sandctl.reconcile.work import Work
from sandctl.reporting import Reporter
from sandctl.service.attendant import Attendant
from sandctl.service.helping import end_helper
from sandctl.service.in_force import InForce
from sandctl.service.leadership import Leadership
from sandctl.service.policy_source import Location, PolicySource
from sandctl.service.selection import Selection
from sandctl.service.using import Using
from sandctl.service.watcher_status import watcher_status
from sandctl.storage.moving import follow_move
from sandctl.store.claims import Claims
from sandctl.store.state import State
from sandctl.waiting import on_own_thread
from sandctl_policy.errors import PolicyError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.load import load_policy
from sandctl_policy.policy import Policy
from sandctl_policy.sections import ControllerSettings
from sandctl_policy.targets import Targets


class Controller:
    """Without `writable` it leaves nothing on disk, and can only look.

    `policy` chooses the engine. By default that is the one in force, where the sandboxes are.
    """

    def __init__(
        self,
        source: PolicySource,
        location: Location,
        reporter: Reporter,
        *,
        writable: bool,
        engine: Engine | None = None,
        clock: Clock | None = None,
        policy: Policy | None = None,
    ) -> None:
        if writable:
            raise_descriptor_limit()
        self.source = source
        self.reporter = reporter
        self.state = State(location.folder, location.name, writable=writable)
        self.state.database.on_damage = lambda done: reporter.warning("the ledger is damaged", error=done)
        # Read the ledger now, so that one from a newer sandctl is refused before anything is written.
        self.state.records.number_over(0)
        if writable and (former := follow_move(self.state, source.workspace_roots)):
            reporter.info(
                "the state folder was moved, and its sandboxes follow", was=former, now=location.folder
            )
        self._opened_for = policy or self._likely_policy()
        owner = Owner(self.state.instance.id, self.state.instance.name)
        engine = engine or engines.connect(owner, self._settings)
        if self.state.claims.in_use:
            self.state.claims.require_at(place_of(engine))
        self.context = _context(self.state, engine, reporter, clock or WallClock())
        self.core = self.context.core
        self.leadership = Leadership(self.context)
        self.attendant = Attendant(self.context, self.leadership)
        self.policy = InForce(self.context, self.leadership, source, self._opened_for)
        using = Using(self.context, self.leadership)
        self.bring_up, self.heal, self.refresh = using.bring_up, using.heal, self.policy.refresh
        self._writable = writable
        self.after_core = ExitStack()
        """What is to be closed once nothing runs on the core."""
        if writable and self.state.is_new:
            self._announce()

    def _likely_policy(self) -> Policy:
        applied = self.state.applied.find()
        if not (applied and (self.state.claims.in_use or self.source.path is None)):
            with suppress(PolicyError):
                return self.source.load_controller()
        return applied.policy if applied else load_policy({}, {})

    def _settings(self) -> ControllerSettings:
        applied = self.state.applied.find()
        is_same = applied and applied.policy.engine_choice == self._opened_for.engine_choice
        return (applied.policy if applied and is_same else self._opened_for).controller

    def _announce(self) -> None:
        """Reports a new instance. Moving a policy file makes one, so the other instances are named too."""
        others = {}
        with suppress(EngineError):  # the first real call reports it
            others = {"others on this engine": ", ".join(names)} if (names := self.other_instances()) else {}
        self.reporter.info(
            "starting a new instance", name=self.state.instance.name, state=self.state.folder, **others
        )
        for path, folder in self.source.registry.read().instances.items():
            is_namesake = os.path.basename(path) == os.path.basename(self.source.path or "")
            if is_namesake and not os.path.exists(path) and Claims(folder, "").in_use:
                self.reporter.warning(
                    "an instance that has files has lost its policy file",
                    file=path,
                    fix=f"if this is that file, keep its sandboxes by setting controller.stateDir to {folder}",
                )

    def other_instances(self) -> builtins.list[str]:
        found = self.context.engine.containers({labels.INSTANCE: None})
        others = (c.labels for c in found if c.labels[labels.INSTANCE] != self.state.instance.id)
        return sorted({marks.get(labels.INSTANCE_NAME, marks[labels.INSTANCE]) for marks in others})

    def require_watchers_engine(self) -> None:
        """Two engines on one state folder would each run a sandbox on the same storage."""
        theirs, ours = (watcher_status(self.state) or {}).get("engine"), self.context.engine.address
        if theirs not in (None, ours):
            raise StateError(
                f"the watcher uses the engine at {theirs}, not {ours}; set DOCKER_HOST, or KUBECONFIG, to the same"
            )

    def known_keys(self, selection: Selection, *, shelved: bool = False) -> builtins.list[SandboxKey]:
        """The selected keys that have a record. With `shelved`, it adds those of which only storage is left."""
        applied = self.state.applied.find()
        keys = [*self.state.records.all(), *(claim.key for claim in self.state.claims.all() if shelved)]
        return [
            key
            for key in dict.fromkeys(keys)
            if applied and not key.is_browser and selection.matches(applied.targets, key)
        ]

    def known_key(self, selection: Selection) -> SandboxKey:
        """The selection's key. One that has a record or storage is accepted even if the policy no longer allows it."""
        if (applied := self.state.applied.find()) is None:
            raise SandboxNotFound(
                "there are no sandboxes yet; `sandctl reconcile` creates those that the policy declares"
            )
        return selection.key(applied.targets, _Known(self.state))

    def require_known(self, key: SandboxKey, fix: str) -> None:
        if key not in self.state.applied.current().targets.declared and key not in _Known(self.state):
            raise SandboxNotFound(f"there is no sandbox {key}; {fix}")

    def list(
        self, selection: Selection, targets: Targets | None = None, *, browsers: bool = False
    ) -> builtins.list[SandboxInfo]:
        targets = targets or self.state.applied.current().targets
        # A lost ledger leaves only the engine to tell which chats a user has.
        if selection.user is not None and selection.session is None and self.state.records.number_over(0):
            keys = [
                record.key.browser if browsers else record.key
                for record in self.state.records.of_user(selection.user)
            ]
            places: dict[str, int] = {key.owner: place for place, key in enumerate(keys)}
            found = survey_some(self.context, targets, keys).sandboxes
            found.sort(key=lambda info: places.get(info.key, 0))
        else:
            found = survey_all(self.context, targets).sandboxes
        return [
            i for i in found if i.is_browser == browsers and selection.matches(targets, SandboxKey(i.key))
        ]

    def existing(self, selection: Selection, *, browsers: bool = False) -> builtins.list[SandboxKey]:
        """The keys of the selected sandboxes that have a container."""
        keys = [
            SandboxKey(i.key) for i in self.list(selection, browsers=browsers) if i.created_at is not None
        ]
        if not keys and selection != Selection():
            raise SandboxNotFound("no container matches; `sandctl list` shows those that exist")
        return keys

    def plan(self, policy: Policy) -> Survey:
        self.policy.check(policy)
        applied = self.state.applied.find()
        is_undone = applied and applied.undo and applied.declared.fingerprint == policy.fingerprint
        return survey_all(
            self.context, applied.targets if applied and is_undone else self.state.targets_of(policy)
        )

    async def reconcile(self, policy: Policy, *, wait: bool = False) -> dict[str, Any]:
        await self.policy.adopt(policy, insist=True)
        return await self.converge(wait=wait)

    async def converge(self, *, wait: bool = False) -> dict[str, Any]:
        """Makes the sandboxes match the policy in force."""
        report: dict[str, Any] = (await self.leadership.ask({"op": "converge", "renew": None, "wait": wait}))[
            "report"
        ]
        return report

    async def recreate(self, keys: Iterable[SandboxKey], *, browsers: bool = False) -> dict[str, Any]:
        wanted, targets = (
            [key.browser if browsers else key for key in keys],
            self.state.applied.current().targets,
        )
        observed = await self.core.blocking(lambda: Observer(self.context, probe=False).some(targets, wanted))
        renew = {key: (seen := observed.sandboxes[key].current) and seen.container.id for key in wanted}
        report: dict[str, Any] = (await self.leadership.ask({"op": "converge", "renew": renew}))["report"]
        for key in wanted if any(action["outcome"] == "draining" for action in report["actions"]) else ():
            self.attendant.tend(key)
        return report

    async def stop(self, key: SandboxKey, *, now: bool = False) -> bool:
        """Returns False if running work keeps the sandbox up; it then stops when that ends. `now` ends the work."""
        return await self._put_away(key, removes=False, now=now, purge=False)

    async def remove(self, key: SandboxKey, *, purge: bool = False, now: bool = False) -> bool:
        """As `stop`, but the container goes; with `purge`, its private storage too."""
        return (await self.remove_all([key], purge=purge, now=now))[key]

    def keys_to_remove(self, selection: Selection, *, purge: bool) -> builtins.list[SandboxKey]:
        """The keys of a user's chats. With `purge`, it adds chats of which only storage or events are left."""
        keys, applied = self.known_keys(selection, shelved=purge), self.state.applied.find()
        if purge and applied:
            keys += (
                key.owner for key in self.state.events.chats() if selection.matches(applied.targets, key)
            )
        return list(dict.fromkeys(keys))

    async def remove_all(
        self, keys: Iterable[SandboxKey], *, purge: bool, now: bool
    ) -> dict[SandboxKey, bool]:
        gone: dict[SandboxKey, bool] = {}
        try:
            for key in keys:
                gone[key] = await self._put_away(key, removes=True, now=now, purge=purge)
        finally:
            if purge:
                await on_own_thread("purge", partial(erase, self.context, gone))
        return gone

    async def _put_away(self, key: SandboxKey, *, removes: bool, now: bool, purge: bool) -> bool:
        found = (await self.core.blocking(look_at, self.context, key, Intent())).found
        is_declared = key in self.state.applied.current().targets.declared
        if not (found.record or found.containers or is_declared or (purge and found.has_storage)):
            if purge and await self.core.blocking(self.state.events.has_any, key) and key.parts.user:
                return True
            raise SandboxNotFound(f"there is no sandbox {key}; `sandctl list` shows those that exist")
        if purge and not now and found.busy:
            raise SandboxBusy(f"{key} has running work; wait for it to end, or end it with --now")
        how = {"removes": removes, "now": now, "purge": purge}
        is_done: bool = (await self.leadership.ask({"op": "put_away", "key": key, "how": how}))["done"]
        if not is_done:
            self.attendant.tend(key)
        return is_done

    async def down(self, *, purge: bool = False, now: bool = False) -> builtins.list[str]:
        """Removes every container of the instance, and returns their keys. Running work gets `revokeTimeout`."""
        keys: builtins.list[str] = (
            await self.leadership.ask({"op": "down", "how": {"now": now, "purge": purge}})
        )["keys"]
        await self.core.blocking(end_helper, self.state)
        return keys

    def close(self) -> None:
        """Work in hand gives up at its next safe point; sandboxes stay as they are."""

        async def wind_down() -> None:
            await self.attendant.close()
            await self.leadership.close()

        context = self.context
        context.closing.set()
        try:
            context.connections.close()
            if self.core.is_running:
                self.core.run(wind_down())
        finally:
            context.sockets.close()
            self.core.close()
            self.after_core.close()
            if self._writable:
                self.attendant.hand_over()
            context.engine.close()
            self.state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _context(state: State, engine: Engine, reporter: Reporter, clock: Clock) -> Context:
    core, sockets = Core(), Sockets(state, reporter, clock.now)
    connections = Connections(core, engine, reporter)
    tunnels = Tunnels(core, connections, lambda: sockets.watching)
    return Context(
        state, engine, connections, sockets, tunnels, Work(state, engine), Announcer(reporter), clock, core
    )


class _Known:
    """The keys that have a record or storage. It reads only the one that it is asked about."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __contains__(self, text: object) -> bool:
        key = SandboxKey(text)
        return self._state.records.get(key) is not None or self._state.claims.exists(key)
