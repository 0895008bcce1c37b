"""Typed Python functions as tools."""

import asyncio
import inspect
import re
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, get_args, get_type_hints

from mcp import types
from mcp.server.mcpserver.utilities.func_metadata import func_metadata
from pydantic import ValidationError

from sandctl.errors import InvalidArgument, ToolError
from sandctl.gateway.tools.caller import Caller
from sandctl.gateway.tools.tool import Call, Tool
from sandctl.threads import start_thread
from sandctl.waiting import call_on_loop
from sandctl_policy.access import Kind

FindLoop = Callable[[], asyncio.AbstractEventLoop | None]


@cache
def _spare_loop() -> asyncio.AbstractEventLoop:
    """A loop for async tools. The sockets' loop is not used, since a tool that blocks would hold up every sandbox."""
    loop = asyncio.new_event_loop()
    start_thread("tools", loop.run_forever)
    return loop


class PythonTool:
    """An async function runs on the loop that `find_loop` gives, where its program's clients and pools live."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        description: str | None,
        timeout: float | None,
        find_loop: FindLoop,
        kind: Kind = "python",
    ) -> None:
        self.name = name or str(getattr(function, "__name__", ""))
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", self.name):
            raise InvalidArgument(
                f"{self.name!r} can't name a tool; pass name= with letters, digits, dots, dashes and underscores"
            )
        self._function = function
        self._find_loop = find_loop
        try:
            hints = get_type_hints(function)
            self._caller_names = [
                name for name, hint in hints.items() if Caller in (hint, *get_args(hint)) and name != "return"
            ]
            self._metadata = func_metadata(function, skip_names=self._caller_names)
            schema = self._metadata.arg_model.model_json_schema(by_alias=True)
        except Exception as error:
            raise InvalidArgument(
                f"the signature of {self.name} can't be made a JSON Schema: {error}"
            ) from None
        if "Caller" in schema.get("$defs", {}):
            raise InvalidArgument(
                f"in {self.name}, an agent could forge a Caller; give it a parameter of its own"
            )
        schema.pop("title", None)
        listing = types.Tool(
            name=self.name,
            description=description or inspect.getdoc(function) or "",
            input_schema=schema | {"additionalProperties": False},
            output_schema=self._metadata.output_schema,
        )
        self.tool = Tool(listing, kind, timeout, self._run)

    async def _run(self, call: Call) -> types.CallToolResult:
        try:
            arguments = self._metadata.arg_model.model_validate(call.arguments).model_dump_one_level()
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise ToolError(
                f"invalid arguments at {'.'.join(map(str, first['loc']))}: {first['msg']}"
            ) from None
        invoke = partial(self._function, **arguments, **dict.fromkeys(self._caller_names, call.caller))
        if inspect.iscoroutinefunction(self._function):
            loop = self._find_loop()
            value = await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(
                    _contained(invoke), loop if loop and loop.is_running() else _spare_loop()
                )
            )
        else:
            value = await _on_own_thread(invoke, call)
        result = self._metadata.convert_result(value)
        assert isinstance(result, types.CallToolResult)
        return result


async def _contained(invoke: Callable[[], Any]) -> Any:
    """Turns exits and stray cancellations into errors.

    They would otherwise end the loop, or look like the caller's own cancellation.
    """
    try:
        return await invoke()
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"the tool raised {type(error).__name__}") from error


async def _on_own_thread(invoke: Callable[[], Any], call: Call) -> Any:
    """A thread can't be ended. One that outlives its call keeps its place in the quota, so they can't pile up."""
    done: Future[Any] = Future()
    loop = asyncio.get_running_loop()

    def run() -> None:
        try:
            done.set_result(invoke())
        except BaseException as error:
            done.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    def free(release: Callable[[], None], _: object) -> None:
        call_on_loop(loop, release)

    done.set_running_or_notify_cancel()
    start_thread("tool", run)
    try:
        return await asyncio.wrap_future(done)
    except asyncio.CancelledError:
        done.add_done_callback(partial(free, call.hold()))
        raise
