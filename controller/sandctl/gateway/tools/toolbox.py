"""Every list and every call passes here: authorised by the policy in force, checked, bounded and recorded."""

import asyncio
import builtins
import json
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mcp import MCPError, types

from sandctl.errors import ToolError, describe
from sandctl.gateway.gate import Gate
from sandctl.gateway.permit import Permit
from sandctl.gateway.sockets import Registered
from sandctl.gateway.tools.caller import caller_of
from sandctl.gateway.tools.host_tools import host_tool
from sandctl.gateway.tools.progress import Report
from sandctl.gateway.tools.tool import Call, Tool, text_result
from sandctl.gateway.tools.upstream import Upstream
from sandctl.reporting import Reporter
from sandctl.store.state import State
from sandctl_policy.access import Verdict
from sandctl_policy.policy import Policy
from sandctl_policy.programs import SEPARATOR
from sandctl_policy.units import format_duration

MOST_CALLS = 32
_CHECKED_IN_PLACE = 1024


class _NoSuchTool(Exception):
    """The tool is unknown or not allowed. The error's text is never shown to the sandbox."""


class Toolbox:
    def __init__(self, state: State, reporter: Reporter, registered: Registered) -> None:
        self.built_in_only = False
        self._state = state
        self._reporter = reporter
        self._registered = registered
        self._policy: Policy | None = None
        self._host_tools: dict[str, Tool] = {}
        self._upstreams: dict[str, Upstream] = {}

    def follow(self) -> Policy:
        """Catches up with the policy in force. A server whose definition has not changed keeps running."""
        policy = self._state.applied.current().policy
        if policy is not self._policy and not self.built_in_only:
            self._policy = policy
            self._host_tools = {
                name: host_tool(found, policy, self._state) for name, found in policy.host_tools.items()
            }
            before, self._upstreams = self._upstreams, {}
            for name, definition in policy.servers.items():
                fresh = Upstream(definition, policy, self._state, self._reporter)
                self._upstreams[name] = (
                    before.pop(name) if name in before and before[name].same_as(fresh) else fresh
                )
            for gone in before.values():
                gone.close()
        return policy

    def stamp(self, gate: Gate) -> object:
        """A value that changes whenever the sandbox's list of tools may have changed."""
        versions = [upstream.version for upstream in self._upstreams.values()]
        return self.follow(), self._registered.version, versions, gate.tool_permit()

    def _servers(self, permit: Permit | None) -> builtins.list[Upstream]:
        offered = (
            found.name for found in (permit.target.offered if permit else ()) if found.section == "mcpServers"
        )
        return [self._upstreams[name] for name in offered if name in self._upstreams]

    def _all(self, permit: Permit | None) -> dict[str, Tool]:
        tools = {name: tool for server in self._servers(permit) for name, tool in server.tools.items()}
        return (
            tools
            | {name: found.tool for name, found in self._registered.tools.copy().items()}
            | self._host_tools
        )

    def known(self, gate: Gate) -> builtins.list[types.Tool]:
        self.follow()
        permit = gate.tool_permit()
        return [
            tool.listing
            for name, tool in sorted(self._all(permit).items())
            if permit and permit.tool(name, tool.kind).allowed
        ]

    async def list(self, gate: Gate) -> builtins.list[types.Tool]:
        self.follow()
        await asyncio.gather(*(server.started() for server in self._servers(gate.tool_permit())))
        return self.known(gate)

    def _authorise(self, gate: Gate, name: str) -> tuple[Tool | None, Verdict | None]:
        self.follow()
        if (permit := gate.tool_permit()) is None:
            return None, None
        tool = self._all(permit).get(name)
        return tool, permit.tool(name, tool.kind if tool else "file")

    @contextmanager
    def reporting(self, gate: Gate) -> Iterator[None]:
        """Logs a request's failure, and hides its text from the sandbox. The SDK would do the opposite."""
        try:
            yield
        except MCPError:
            raise
        except Exception as error:
            self._reporter.error("a request failed", sandbox=gate.key, error=describe(error) or repr(error))
            raise MCPError(types.INTERNAL_ERROR, "sandctl failed; on the host, see its log") from None

    async def call(
        self, gate: Gate, name: str, arguments: dict[str, Any], report: Report | None
    ) -> types.CallToolResult:
        name, began = name[:256], time.monotonic()
        if not gate.calls.take(1, MOST_CALLS):
            gate.note("tool", name, "refused", reason="too many calls at once")
            return text_result(
                f"this sandbox already has {MOST_CALLS} calls running; wait for one to end", failed=True
            )
        outcome, reason = "cancelled", ""
        try:
            result, outcome, reason = await self._call(gate, name, arguments, report)
            return result
        except _NoSuchTool as refusal:
            outcome, reason = "refused", str(refusal)
            # One answer whatever the reason, so that a sandbox can't learn what exists for others.
            raise MCPError(
                types.INVALID_PARAMS,
                f"this sandbox has no tool {name!r}; on the host, `sandctl explain --tool NAME` says why",
            ) from None
        finally:
            gate.calls.give(1)
            gate.note("tool", name, outcome, time.monotonic() - began, reason)

    async def _call(
        self, gate: Gate, name: str, arguments: dict[str, Any], report: Report | None
    ) -> tuple[types.CallToolResult, str, str]:
        tool, found = self._authorise(gate, name)
        if (
            found
            and found.allowed
            and not tool
            and (server := self._upstreams.get(name.partition(SEPARATOR)[0]))
        ):
            await server.started()
            tool, found = self._authorise(gate, name)
            if not server.tools:
                return (
                    text_result("its server is down; on the host, see `sandctl events`", failed=True),
                    "error",
                    "its server is down",
                )
        if tool is None or found is None or not found.allowed:
            raise _NoSuchTool(found.reason if tool and found else "there is no such tool")
        deadline = asyncio.timeout(tool.timeout)
        try:
            async with deadline:
                if len(json.dumps(arguments)) > _CHECKED_IN_PLACE:
                    fault = await asyncio.wrap_future(gate.checker.submit(tool.fault_in, arguments))
                else:
                    fault = tool.fault_in(arguments)
                if fault:
                    return text_result(fault, failed=True), "refused", "its arguments don't match its schema"
                with gate.working() as container:
                    result = await tool.run(
                        Call(caller_of(gate.key, container), arguments, lambda: self._hold(gate), report)
                    )
        except ToolError as error:
            return text_result(self.follow().redact(str(error)), failed=True), "error", ""
        except Exception as error:
            if deadline.expired():
                return (
                    text_result(f"{name} timed out after {format_duration(tool.timeout or 0)}", failed=True),
                    "timeout",
                    "",
                )
            # Its text may hold anything of the host's, so only the log gets it.
            details = self.follow().redact(traceback.format_exc())
            self._reporter.error("a tool failed", sandbox=gate.key, tool=name, error=details)
            return (
                text_result(f"{name} failed with {type(error).__name__}", failed=True),
                "error",
                type(error).__name__,
            )
        for part in result.content if result.is_error else ():
            if isinstance(part, types.TextContent):
                part.text = self.follow().redact(part.text)
        return result, "error" if result.is_error else "ok", ""

    @staticmethod
    def _hold(gate: Gate) -> Callable[[], None]:
        gate.calls.used += 1
        return lambda: gate.calls.give(1)

    def close(self) -> None:
        for upstream in self._upstreams.values():
            upstream.close()
