"""Runs one short command through an engine, for the controller's own needs."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sandctl.engine.protocol import Engine

_TICK = 0.1
_KEPT_BYTES = 64 * 1024


@dataclass(frozen=True)
class Captured:
    """`output` is the end of both streams together."""

    exit_code: int | None
    output: str
    timed_out: bool


def capture(
    engine: Engine,
    container_id: str,
    argv: Sequence[str],
    timeout: float,
    *,
    env: Mapping[str, str] | None = None,
    tick: Callable[[float], None] = lambda elapsed: None,
) -> Captured:
    """`tick` is called while it waits, and may raise to give up. The process is not ended."""
    process = engine.exec(container_id, argv, env=env)
    tail = bytearray()

    def drain() -> None:
        while chunk := process.read():
            tail.extend(chunk[1])
            del tail[:-_KEPT_BYTES]

    reader = threading.Thread(target=drain, name="sandctl-capture", daemon=True)
    started = time.monotonic()
    try:
        process.close_stdin()
        reader.start()
        reader.join(min(_TICK, timeout))
        while reader.is_alive() and (elapsed := time.monotonic() - started) < timeout:
            tick(elapsed)
            reader.join(_TICK)
        timed_out = reader.is_alive()
        return Captured(
            None if timed_out else process.exit_code(), bytes(tail).decode(errors="replace"), timed_out
        )
    finally:
        process.close()
