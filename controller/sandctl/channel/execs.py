"""The engine's execs, for coroutines."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sandctl.channel.duplex import Duplex
from sandctl.core import Core
from sandctl.engine.exec_socket import socket_of
from sandctl.engine.protocol import Engine, Exec
from sandctl.errors import EngineError
from sandctl.ids import ContainerId
from sandctl_policy.paths import SANDBOX_HOME

# Each start takes one of the core's few threads, and other sandboxes need some too.
_STARTS_AT_ONCE = 4
# Another user must not use what the sandbox's own user can write, which is its home and the end of its PATH.
_AS_ANOTHER = f"""
set -f; IFS=:; kept=
for part in $PATH; do case $part in {SANDBOX_HOME}/*) ;; *) kept=$kept:$part;; esac; done
PATH=${{kept#:}}; unset IFS
if [ -z "$0" ]; then
  HOME=/
  while read -r key value rest; do [ "$key" != Uid: ] || own=$value; done </proc/self/status
  [ ! -r /etc/passwd ] ||
    while IFS=: read -r name x id group about home rest; do [ "$id" != "$own" ] || HOME=$home; done </etc/passwd
fi
program=$(PATH=/usr/local/bin:/usr/bin:/bin command -v "$1") || exit 127
shift; exec "$program" "$@"
"""


class Execs:
    """Starts execs in one container. Never cancel `start`, since the process would then be lost."""

    def __init__(
        self, core: Core, engine: Engine, container_id: ContainerId, user: str | None = None
    ) -> None:
        self._user = user
        self._core = core
        self._engine = engine
        self._container_id = container_id
        self._turns = asyncio.Semaphore(_STARTS_AT_ONCE)

    async def start(
        self, argv: Sequence[str], env: Mapping[str, str] | None = None, *, tty: bool = False
    ) -> "Streams":
        if self._user:
            argv = ["/bin/sh", "-c", _AS_ANOTHER, "given" * ("HOME" in (env or ())), *argv]
        async with self._turns:
            process = await self._core.blocking(
                self._engine.exec, self._container_id, argv, env=env, cwd="/", tty=tty, user=self._user
            )
        try:
            return Streams(self._core, process, tty)
        except BaseException:
            process.close()
            raise


class Streams(Duplex):
    """One exec. Closing it lets go of its streams, and does not end the process."""

    def __init__(self, core: Core, process: Exec, tty: bool) -> None:
        super().__init__(*socket_of(process, tty=tty), is_framed=not tty)
        self._core = core
        self._process = process

    async def resize(self, rows: int, columns: int) -> None:
        with suppress(EngineError):
            await self._core.blocking(self._process.resize, rows, columns)

    async def exit_code(self) -> int | None:
        """The exit code, or None if it is not known. Call it after the output has ended."""
        with suppress(EngineError):
            return await self._core.blocking(self._process.exit_code)
        return None

    def _let_go(self) -> None:
        self._process.close()
        super()._let_go()
