"""Whether a container has running work, and keeping new work out while it is stopped or removed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandctl.engine.protocol import Container
from sandctl.ledger.state import State


class Work:
    def __init__(self, state: State) -> None:
        self._locks = state.locks

    def busy(self, container: Container) -> bool:
        return container.status != "stopped" and self._locks.lease(container.id).held_shared()

    @contextmanager
    def quiet(self, container: Container) -> Iterator[bool]:
        """Yields whether it is idle. If so, no work starts in it until the block ends."""
        lease = self._locks.lease(container.id)
        try:
            # Only work holds it shared. Anyone else is stopping or removing it too, and is waited for.
            while not (idle := lease.acquire(wait=False)) and not lease.held_shared():
                time.sleep(0.005)
            yield idle or container.status == "stopped"
        finally:
            lease.release()
