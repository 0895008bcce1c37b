"""Gathers the evidence, from one command or file call, that says which limits it ran into."""

import re
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sandctl.channel.limits import KILLED, Evidence, LimitHit, limits_hit
from sandctl.channel.transport import Counters, Transport
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.errors import FileError
from sandctl_policy.spec import ContainerSpec

KEPT_END = 8192
"""How much is read of each end of each stream."""
_MOST_KILLS = 64
_MERGES_STREAMS = re.compile(r"2>&1|\|&")
_claimed: weakref.WeakKeyDictionary[Transport, deque[int]] = weakref.WeakKeyDictionary()


class Witness:
    def __init__(self, spec: ContainerSpec, transport: Transport | None, argv: Sequence[str]) -> None:
        """`transport` is shared with the commands that run beside this one."""
        self._spec = spec
        self._transport = transport
        self._argv = argv
        self._began = time.monotonic()
        self._heads = {STDOUT: b"", STDERR: b""}
        self._tails = {STDOUT: b"", STDERR: b""}

    def saw(self, stream: int, data: bytes) -> None:
        room = KEPT_END - len(self._heads[stream])
        self._heads[stream] += data[:room]
        self._tails[stream] = (self._tails[stream] + data[max(room, len(data) - KEPT_END) :])[-KEPT_END:]

    def limits(self, code: int | None, counters: Counters, over_disk: bool) -> tuple[LimitHit, ...]:
        """`code` is None where sandctl ended the command."""
        # What a command that succeeds prints is data, such as a log that quotes an error.
        both = code != 0 or any(map(_MERGES_STREAMS.search, self._argv))
        said = b"\n".join(self._heads[s] + self._tails[s] for s in ((STDOUT, STDERR) if both else (STDERR,)))
        forks = counters.get("pids")
        evidence = Evidence(
            said.decode(errors="replace"),
            code,
            self._takes_a_kill(counters.get("memory", range(0)), code),
            None if forks is None else bool(forks),
            time.monotonic() - self._began,
            over_disk,
        )
        return limits_hit(self._spec, evidence)

    def _takes_a_kill(self, kills: range, code: int | None) -> bool:
        """Whether a kill for memory is put down to this command.

        The kernel counts kills for the whole sandbox. A command that was killed claims one, so that the commands
        beside it are not blamed for it.
        """
        if not kills or self._transport is None:
            return bool(kills)
        claimed = _claimed.setdefault(self._transport, deque(maxlen=_MOST_KILLS))
        unclaimed = [kill for kill in kills[-_MOST_KILLS:] if kill not in claimed]
        claimed.extend(unclaimed[-1:] if code == KILLED else ())
        return bool(unclaimed)


@contextmanager
def naming_limits(spec: ContainerSpec, path: str) -> Iterator[None]:
    """Adds the key to change to the error of a call on the sandbox's `path`."""
    try:
        yield
    except FileError as error:
        if error.filename == path and (hits := limits_hit(spec, Evidence(f"{path}: {error.strerror}"))):
            error.strerror = " ".join([f"{error.strerror}.", *map(str, hits)])
        raise
