"""What a message would cost to parse, found without parsing it. A value of 3 bytes can take 200 of memory."""

import json
import re
from contextlib import suppress

MOST_VALUES = 250_000
BYTES_PER_VALUE = 192
_UNCOUNTED = bytes(set(range(256)) - set(b'"[{,'))
_ID, _REVISION = rb'"id"\s*:\s*(-?\d+|"[^"\\]*")', rb'"jsonrpc"\s*:\s*"2.0"'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:%b\s*,\s*)?%b\s*," % (_REVISION, _ID))
_ID_LAST = re.compile(rb"[,{]\s*%b\s*(?:,\s*%b\s*)?\}\s*$" % (_ID, _REVISION))


def values_in(line: bytes) -> int:
    """Counts each `[`, `{` and `,` outside its strings. Past `MOST_VALUES`, the count may be too high."""
    marks = line.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _UNCOUNTED).replace(b'""', b"")
    # A value has at most four quotes, with its name. What lies beyond that many is counted whole.
    return sum(map(len, marks.split(b'"', 4 * (MOST_VALUES + 1))[::2]))


def id_in(line: bytes) -> object:
    """Finds the id of a request that is refused.

    Most clients put it first or last, where it is found with no parsing.
    """
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        if found := _ID_FIRST.match(line[:512]) or _ID_LAST.search(line[-512:]):
            return json.loads(found[1])
        if values_in(line) > MOST_VALUES:
            return None
        # Decode it as UTF-8, which is how its values were counted.
        if isinstance(request := json.loads(line.decode(errors="replace"))["id"], str | int):
            return request
    return None
