"""Lines of JSON from a program in a sandbox, read with bounds."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from sandctl.engine.protocol import STDOUT
from sandctl.errors import ProtocolError


class Lines:
    def __init__(self, read: Callable[[], Awaitable[tuple[int, bytes] | None]], longest: int) -> None:
        self._read = read
        self._longest = longest
        self._held, self._searched = bytearray(), 0

    async def next(self) -> tuple[str, Any] | None:
        """Returns the next line's kind and content, or None at the end. Cancelling this loses no data."""
        while (end := self._held.find(b"\n", self._searched)) < 0:
            if (searched := len(self._held)) > self._longest:
                raise ProtocolError("the sandbox sent a line that is too long")
            self._searched = searched
            if (chunk := await self._read()) is None or chunk == (STDOUT, b""):
                return None
            self._held += chunk[1] if chunk[0] == STDOUT else b""
        line, self._searched = self._held[:end], 0
        del self._held[: end + 1]
        try:
            kind, content = json.loads(line)
        except (ValueError, TypeError, RecursionError):
            raise ProtocolError("the sandbox sent a line that can't be read") from None
        return str(kind), content
