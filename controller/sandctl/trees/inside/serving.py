"""Does the work in a container, for the host. Each frame is a kind, a length, and then JSON or a file's bytes."""

from __future__ import annotations

import json
import signal
import struct
import sys
from itertools import islice

from sandctl.process_name import rename
from sandctl.trees.inside.entries import Entry, Refusal, Rules
from sandctl.trees.inside.reading import read, scan
from sandctl.trees.inside.writing import Step, change

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

HEADER = struct.Struct(">?I")
_BATCH = 100


def frame(value: Any) -> bytes:
    is_data = isinstance(value, bytes)
    body = value if is_data else json.dumps(value).encode()
    return HEADER.pack(is_data, len(body)) + body


def _receive() -> Any:
    header = sys.stdin.buffer.read(HEADER.size)
    if len(header) == HEADER.size:
        is_data, size = HEADER.unpack(header)
        if len(body := sys.stdin.buffer.read(size)) == size:
            return body if is_data else json.loads(body)
    sys.exit()


def _steps() -> Iterator[Step | bytes]:
    for value in iter(_receive, None):
        yield value if isinstance(value, bytes) else Step(value[0], Entry(*value[1]), value[2])


def _answer(verb: str, roots: dict[str, list[str]], given: Any) -> Iterator[Any]:
    if verb == "scan":
        entries = scan(roots, Rules(*given))
        yield from iter(lambda: list(islice(entries, _BATCH)), [])
    elif verb == "read":
        yield from read(roots, given)
    else:
        change(roots, _steps())


def main() -> None:
    """Each answer ends with null, or with a refusal."""
    rename("sandctl-files")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    out = sys.stdout.buffer
    while True:
        try:
            for value in _answer(*_receive()):
                out.write(frame(value))
            out.write(frame(None))
        except Refusal as refusal:
            out.write(frame(str(refusal)))
            return
        finally:
            out.flush()
