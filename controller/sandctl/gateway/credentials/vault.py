"""Gets credentials' values from their sources. What a file or a command gave stays in this process's memory."""

import asyncio
import re
import time
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from sandctl.errors import ToolError
from sandctl.gateway.tools.launching import prepare
from sandctl.gateway.tools.running import run_program
from sandctl.store.state import State
from sandctl.waiting import Shared
from sandctl_policy.credentials import Credential
from sandctl_policy.errors import PolicyError
from sandctl_policy.policy import Policy
from sandctl_policy.reading.files import decode, read_regular_file
from sandctl_policy.units import format_duration

# A shorter value would also be masked wherever it occurred by chance.
_SHORTEST, _LONGEST = 8, 16 * 1024
_REMEMBERED = 8
# So that a sandbox can't have a failing command run without pause.
_FAILURE_STANDS_FOR = 2.0


class Unavailable(Exception):
    """A credential's value can't be had. The error's text never holds what the source gave."""


@dataclass(frozen=True)
class _Run:
    origin: str
    at: float
    value: bytes = field(default=b"", repr=False)
    failure: str = ""


def _checked(text: str, credential: Credential, source: str) -> bytes:
    value = text.strip()
    if not value:
        raise Unavailable(f"{source} gave nothing")
    if "\n" in value:
        raise Unavailable(f"{source} gave several lines; it must give only the value")
    if re.match(rf"(export +)?{re.escape(credential.variable)} *[=:]|([\"']).*\2$", value):
        raise Unavailable(f"{source} gave the value with a name or quotes; it must give only the value")
    if not value.isprintable():
        raise Unavailable(f"{source} gave a control or invisible character; copy the value again")
    if not _SHORTEST <= len(value) <= _LONGEST:
        raise Unavailable(f"{source} gave a value of under {_SHORTEST} or over {_LONGEST} characters")
    return value.encode()


def _text_of(content: bytes, source: str) -> str:
    try:
        return decode(content, source)
    except PolicyError:
        raise Unavailable(f"{source} gave something other than UTF-8 text") from None


class Vault:
    def __init__(self, state: State) -> None:
        self._state = state
        self._runs: dict[str, _Run] = {}
        self._running = Shared[_Run](outlives_callers=False)
        self._given: dict[str, tuple[bytes, ...]] = {}

    async def value(self, credential: Credential, policy: Policy, threads: Executor | None) -> bytes:
        """Raises Unavailable. All calls come from one loop."""
        if credential.program:
            value = await self._from_command(credential, policy)
        elif path := credential.settings["from.file"]:
            value = await asyncio.get_running_loop().run_in_executor(
                threads, self._from_file, credential, path
            )
        else:
            value = self._from_variable(credential, policy)
        earlier = (one for one in self.given(credential) if one != value)
        self._given[credential.name] = (value, *earlier)[:_REMEMBERED]
        return value

    def known(self, credential: Credential, policy: Policy) -> tuple[bytes, ...]:
        """The credential's recent values, and its current one unless that needs a command to be run. It may block."""
        given = self.given(credential)
        with suppress(Unavailable):
            if path := credential.settings["from.file"]:
                return self._from_file(credential, path), *given
            return given if credential.program else (self._from_variable(credential, policy), *given)
        return given

    def given(self, credential: Credential) -> tuple[bytes, ...]:
        return self._given.get(credential.name, ())

    def _from_variable(self, credential: Credential, policy: Policy) -> bytes:
        name = credential.settings["from.env"] or ""
        return _checked(policy.variables.get(name, ""), credential, f"the variable {name}")

    def _from_file(self, credential: Credential, path: str) -> bytes:
        source = f"{credential.key}.from.file"  # not the path, in whose place a value is easily pasted
        if exposure := self._state.registry.read().approvals.exposure(path):
            raise Unavailable(
                f"a sandbox could have made {source}, since it can write {exposure.folder}; move it"
            )
        try:
            content = read_regular_file(path)
        except OSError as error:
            raise Unavailable(f"can't read {source}: {error.strerror}") from None
        if content is None:
            raise Unavailable(f"{source} is not a file")
        return _checked(_text_of(content, source), credential, source)

    async def _from_command(self, credential: Credential, policy: Policy) -> bytes:
        run = self._runs.get(credential.name)
        lasts = _FAILURE_STANDS_FOR if run and run.failure else credential.settings["from.refresh"]
        # This uses the wall clock, which also counts the time that a laptop has slept.
        if run is None or run.origin != credential.origin or not run.at <= time.time() < run.at + lasts:
            start = partial(self._run, credential, policy)
            run = self._runs[credential.name] = await self._running.result(
                (credential.name, credential.origin), start
            )
        if run.failure:
            raise Unavailable(run.failure)
        return run.value

    async def _run(self, credential: Credential, policy: Policy) -> _Run:
        assert credential.program is not None
        source, timeout = f"{credential.key}.from.command", credential.settings["from.timeout"]
        try:
            async with asyncio.timeout(timeout):
                code, out, _ = await run_program(prepare(credential.program, policy, self._state), b"")
            if code == 0:
                return _Run(
                    credential.origin, time.time(), _checked(_text_of(out, source), credential, source)
                )
            failure = f"{source} exited with code {code}; run it yourself to see why"
        except TimeoutError:
            failure = (
                f"{source} was still running after {format_duration(timeout)} ({credential.key}.from.timeout)"
            )
        except OSError as error:
            failure = f"{source} can't be started: {error.strerror}"
        except (ToolError, Unavailable) as error:
            failure = str(error)
        return _Run(credential.origin, time.time(), failure=failure)
