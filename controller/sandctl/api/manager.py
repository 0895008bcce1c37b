"""The library's way in."""

import asyncio
import atexit
import builtins
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import EllipsisType
from typing import IO, Any, Self, overload

from sandctl.api import arguments
from sandctl.api.calling import BlockingHandle, Handle, blocking, blocking_as, on_core
from sandctl.api.registering import F, Registrar
from sandctl.api.routing import Router
from sandctl.api.sandbox import AsyncSandbox, as_blocking
from sandctl.errors import InvalidArgument
from sandctl.planning.listing import SandboxInfo
from sandctl.service.controller import Controller
from sandctl.service.logs import LogReporter
from sandctl.service.policy_source import Location, PolicySource
from sandctl.service.selection import Selection
from sandctl.service.twins import refuse_copied_policy
from sandctl.waiting import on_own_thread
from sandctl_policy.advice import advice
from sandctl_policy.errors import InvalidSelection
from sandctl_policy.explain import explain
from sandctl_policy.load import Origin
from sandctl_policy.reading.discovery import find_policy
from sandctl_policy.targets import Targets

Config = str | os.PathLike[str] | Mapping[str, Any] | None
_WITH_NO_FILE = {"agents": {"defaults": {"sandbox": {"mode": "all", "scope": "session"}}}}


def _origin(config: Config) -> Origin:
    if isinstance(config, Mapping):
        return config
    if config == "" or not isinstance(config, str | os.PathLike | None):
        raise InvalidArgument("config is a policy file's path, a mapping, or None")
    return find_policy(None if config is None else os.fspath(config), os.environ) or _WITH_NO_FILE


def _one(
    agent: str | None, session: str | None, user: str | EllipsisType, chat: str | EllipsisType
) -> Selection:
    """Selects one sandbox. An explicit None is refused, or users whose ids were lost would share a sandbox."""
    if user is None and chat is None and session is None:
        raise InvalidSelection(
            "the user and chat are None; pass their ids, or leave both out for the main session"
        )
    return Selection(agent, session, None if user is ... else user, None if chat is ... else chat)


class AsyncSandboxManager(Handle):
    """SandboxManager, with every call awaited. Making one reads the policy, and briefly blocks."""

    def __init__(self, config: Config = None, *, name: str | None = None, watch: bool = True) -> None:
        source, reporter = PolicySource(_origin(config), name=name), LogReporter("library")
        policy = source.load()
        refuse_copied_policy(source, policy.controller["stateDir"], may_replace=True)
        self._use(Router(Controller(source, Location.of(policy), reporter, writable=True, policy=policy)))
        self.tool = self._tools.tool
        """As SandboxManager.tool. An async tool runs on the loop that uses this manager."""
        self._note_caller()
        self._closing = threading.Lock()
        self._pid = os.getpid()
        try:
            for warning in advice(policy):
                reporter.warning("policy warning", warning=str(warning))
            self._controller.require_watchers_engine()
            self._core.run(self._controller.policy.adopt(policy))
            if watch:
                self._core.run(self._controller.leadership.start_watching(source))
        except BaseException:
            self._close()
            raise
        atexit.register(self._close)

    def _use(self, router: Router) -> None:
        self._router, self._controller, self._core = router, router.controller, router.core
        self._tools = Registrar(router.controller)

    @classmethod
    def _over(cls, router: Router) -> Self:
        """Makes a manager for a process that already has the instance open, and will close it itself."""
        (manager := cls.__new__(cls))._use(router)
        return manager

    def _note_caller(self) -> None:
        with suppress(RuntimeError):  # no loop is running yet
            self._tools.loop = asyncio.get_running_loop()

    async def _targets(self) -> Targets:
        self._router.require_open()
        return await self._controller.refresh()

    @on_core
    async def get_or_create(
        self,
        user: str | EllipsisType = ...,
        chat: str | EllipsisType = ...,
        *,
        agent: str | None = None,
        session: str | None = None,
        tools: Sequence[str] | None = None,
    ) -> AsyncSandbox:
        """Returns the running sandbox of a user and chat, or of a session according to the policy's scope.

        `tools` narrows the tools that it may call to these names or patterns, until `tools` is given again.
        """
        key = _one(agent, session, user, chat).key(await self._targets())
        sandbox, allowlists = AsyncSandbox(self._router, key), self._controller.state.tool_allowlists
        changed = tools is not None and await self._core.blocking(
            allowlists.set, key, arguments.names_of(tools)
        )
        await self._tools.check_watcher()
        await self._router.open(key, afresh=changed)
        return sandbox

    @on_core
    async def get(
        self,
        user: str | EllipsisType = ...,
        chat: str | EllipsisType = ...,
        *,
        agent: str | None = None,
        session: str | None = None,
    ) -> AsyncSandbox:
        """Returns a sandbox that is declared, or has a container or files, and does not start it.

        Raises SandboxNotFound if there is none.
        """
        await self._targets()
        key = self._controller.known_key(_one(agent, session, user, chat))
        self._controller.require_known(key, "get_or_create makes one")
        return AsyncSandbox(self._router, key)

    @on_core
    async def list(
        self,
        user: str | None = None,
        chat: str | None = None,
        *,
        agent: str | None = None,
        session: str | None = None,
        browser: bool = False,
        spares: bool = False,
    ) -> builtins.list[SandboxInfo]:
        """Lists all sandboxes, or those that match the arguments. With `browser`, it lists their browsers instead."""
        self._router.require_open()
        found = await self._core.blocking(
            self._controller.list, Selection(agent, session, user, chat), browsers=browser
        )
        return [info for info in found if spares or not info.is_spare]

    @on_core
    async def explain(
        self, *, agent: str | None = None, session: str | None = None, tool: str | None = None
    ) -> dict[str, Any]:
        """Returns what `sandctl explain --json` prints, for the policy in force."""
        return explain(
            (await self._targets()).policy, agent, session, tool, self._controller.state.tool_allowlists.of
        )

    @on_core
    async def plan(self) -> dict[str, Any]:
        """Returns what `sandctl plan --json` prints."""
        self._router.require_open()
        controller = self._controller
        return await self._core.blocking(lambda: controller.plan(controller.source.load()).plan.to_json())

    @on_core
    async def reconcile(self, *, wait: bool = False) -> dict[str, Any]:
        """Does what `sandctl reconcile --json` does. A failed sandbox is an `outcome` in the report, and is not
        raised.
        """
        self._router.require_open()
        policy = await self._core.blocking(self._controller.source.load)
        return _public(await self._controller.reconcile(policy, wait=wait))

    @on_core
    async def recreate(
        self,
        user: str | None = None,
        chat: str | None = None,
        *,
        agent: str | None = None,
        session: str | None = None,
        browser: bool = False,
    ) -> dict[str, Any]:
        """Replaces the containers that `list` would give. Files are kept, and running work finishes first."""
        await self._targets()
        keys = await self._core.blocking(
            self._controller.existing, Selection(agent, session, user, chat), browsers=browser
        )
        report = await self._controller.recreate(keys, browsers=browser)
        return _public(report)

    @on_core
    async def remove(
        self,
        user: str,
        chat: str | None = None,
        *,
        agent: str | None = None,
        purge: bool = False,
        now: bool = False,
    ) -> builtins.list[str]:
        """Removes the sandboxes of one of a user's chats, or of all of them, and returns their keys.

        It works like `Sandbox.remove`, and includes pruned sandboxes. With `purge`, no file, snapshot or event that
        names those chats is left.
        """
        if user is None:
            raise InvalidSelection("the user is None; pass the id of the user whose sandboxes are to go")
        await self._targets()
        controller, selection = self._controller, Selection(agent, None, user, chat)
        keys = await self._core.blocking(controller.keys_to_remove, selection, purge=purge)
        return list(map(str, await controller.remove_all(keys, purge=purge, now=now)))

    @on_core
    async def export(
        self,
        file: str | os.PathLike[str] | IO[bytes],
        user: str | None = None,
        chat: str | None = None,
        *,
        agent: str | None = None,
        session: str | None = None,
    ) -> builtins.list[str]:
        """Writes the private storage of all sandboxes, or of those that match, as a tar. It returns their keys."""
        from sandctl.api import transferring

        await self._targets()
        keys = await self._core.blocking(
            transferring.selected, self._router, Selection(agent, session, user, chat)
        )
        await transferring.export(self._router, file, keys)
        return list(map(str, keys))

    @on_core
    async def import_(
        self, file: str | os.PathLike[str] | IO[bytes], *, force: bool = False
    ) -> builtins.list[str]:
        """Imports an archive that `export` wrote, and returns its keys. It replaces existing files only with `force`."""
        from sandctl.api import transferring

        await self._targets()
        return list(map(str, await transferring.import_(self._router, file, force=force)))

    async def close(self) -> None:
        """Ends this manager's running commands. Sandboxes and their background processes stay."""
        await on_own_thread("close", self._close)

    def _close(self) -> None:
        if os.getpid() == self._pid and self._closing.acquire(blocking=False):
            atexit.unregister(self._close)
            self._controller.close()

    async def __aenter__(self) -> Self:
        self._note_caller()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class SandboxManager(BlockingHandle[AsyncSandboxManager]):
    """Gives out sandboxes, and keeps them as the policy declares. It is thread-safe.

    `config` is a policy file or a mapping. The default is the file that the command line would find, or else a policy
    with a sandbox for every session. `name` overrides `controller.name`.

    With `watch`, this process is the instance's watcher, or stands by to become it.
    """

    def __init__(self, config: Config = None, *, name: str | None = None, watch: bool = True) -> None:
        self._stand_for(AsyncSandboxManager(config, name=name, watch=watch))
        self._controller = self._handle._controller
        self._handle._tools.loop = None  # its caller's loop is blocked in the very calls that use tools

    get_or_create = blocking_as(AsyncSandboxManager.get_or_create, as_blocking)
    get = blocking_as(AsyncSandboxManager.get, as_blocking)
    list = blocking(AsyncSandboxManager.list)
    explain = blocking(AsyncSandboxManager.explain)
    plan = blocking(AsyncSandboxManager.plan)
    reconcile = blocking(AsyncSandboxManager.reconcile)
    recreate = blocking(AsyncSandboxManager.recreate)
    remove = blocking(AsyncSandboxManager.remove)
    export = blocking(AsyncSandboxManager.export)
    import_ = blocking(AsyncSandboxManager.import_)

    @overload
    def tool(self, function: F, /) -> F: ...

    @overload
    def tool(
        self, /, *, name: str | None = None, description: str | None = None, timeout: float | None = 60
    ) -> Callable[[F], F]: ...

    def tool(
        self,
        function: F | None = None,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = 60,
    ) -> F | Callable[[F], F]:
        """A decorator that offers a typed function, sync or async, to sandboxes. A parameter annotated
        `Caller` is told which one is calling. It runs in whichever process is the watcher.
        """
        register = self._handle.tool(name=name, description=description, timeout=timeout)
        return register if function is None else register(function)

    def close(self) -> None:
        """Ends this manager's running commands. Sandboxes and their background processes stay."""
        self._handle._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _public(report: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in report.items() if name != "unchanged"}
