"""JSON-RPC batches, which one revision of MCP allows and the SDK does not read."""

import json
import re
from collections.abc import Iterator

from mcp import types

from sandctl.gateway.gate import Quota

_PUNCTUATION = re.compile(r"[ \t\r]*([\[,\]])[ \t\r]*")


def is_batch(line: bytes) -> bool:
    return re.match(rb"[ \t\r]*\[", line) is not None


def members(line: bytes) -> Iterator[bytes]:
    """One at a time, so that a batch of millions can be refused unparsed. Raises ValueError or RecursionError."""
    text, end, decoder = line.decode(), 0, json.JSONDecoder()
    if re.fullmatch(r"[ \t\r]*\[[ \t\r]*\][ \t\r]*", text):
        return
    while (mark := _PUNCTUATION.match(text, end)) and mark[1] == ("," if end else "["):
        end = decoder.raw_decode(text, mark.end())[1]
        yield text[mark.end() : end].encode()
    if not mark or mark[1] != "]" or mark.end() < len(text):
        raise ValueError("it is not one JSON array")


def error_line(request: object, code: int, reason: str) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": request, "error": {"code": code, "message": reason}}).encode()


class Batch:
    """Holds a batch's answers until they can all go in one array. They count against the sandbox's quota."""

    def __init__(self, budget: Quota, most: int) -> None:
        self.awaited: set[types.RequestId] = set()
        self.answers: list[bytes] = []
        self.all_read = False
        self._budget = budget
        self._most = most

    def add(self, request: object, answer: bytes) -> None:
        if not self._budget.take(len(answer), self._most):
            reason = "the call ran, but its answer did not fit among those waiting; send it outside a batch"
            answer = error_line(request, types.INTERNAL_ERROR, reason)
            self._budget.used += len(answer)
        self.answers.append(answer)

    def release(self) -> None:
        self._budget.give(sum(map(len, self.answers)))
        self.answers.clear()
