"""Whether a container has running work, and keeping new work out while it is stopped or removed."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress

from sandctl.channel.plain.processes import surviving
from sandctl.engine.protocol import Container, Engine
from sandctl.ids import ContainerId
from sandctl.store.state import State
from sandctl.threads import start_thread
from sandctl_policy.errors import SandctlError

# Looking for background processes costs an exec, and one sync may ask several times.
_TRUSTED_FOR = 2.0
_MOMENT = 0.1
_BRIEFLY = 3.0
_PROBES_AT_ONCE = 8


class Work:
    def __init__(self, state: State, engine: Engine) -> None:
        self._locks = state.locks
        self._processes = state.processes
        self._engine = engine
        self._seen_alive: dict[str, float] = {}

    def busy(self, container: Container, ended: Set[str] = frozenset()) -> bool:
        """Whether it has running work, without asking the container.

        Every background process that is not in `ended` counts as alive.
        """
        return container.status != "stopped" and (
            self._locks.lease(container.id).held_shared()
            or bool(set(self._processes.marked(container.id)) - ended)
        )

    def ended(self, containers: Iterable[Container], *, briefly: bool) -> set[str]:
        """The background processes that have ended in these containers.

        With `briefly`, a container that is slow to answer is skipped.
        """
        waiting = deque(
            container.id
            for container in containers
            if container.status != "stopped"
            and self._processes.marked(container.id)
            and not self._locks.lease(container.id).held_shared()
        )
        if not briefly:
            return set().union(*map(self._ended_in, waiting))
        found, give_up_at = set[str](), time.monotonic() + _BRIEFLY

        def probe() -> None:
            with suppress(IndexError, SandctlError, OSError):
                while time.monotonic() < give_up_at:
                    found.update(self._ended_in(waiting.popleft()))

        for thread in [start_thread("probe", probe) for _ in range(min(len(waiting), _PROBES_AT_ONCE))]:
            thread.join(give_up_at - time.monotonic())
        return found.copy()

    def background(self, container_id: ContainerId) -> set[str]:
        """The ids of the background processes that still run."""
        return self._probe(container_id, self._processes.marked(container_id))

    def _ended_in(self, container_id: ContainerId) -> set[str]:
        marked, since = self._processes.marked(container_id), time.monotonic() - _TRUSTED_FOR
        if any(self._seen_alive.get(name, since) > since for name in marked):
            return set()
        return set(marked) - self._probe(container_id, marked)

    def _probe(self, container_id: ContainerId, marked: list[str]) -> set[str]:
        owned = self._processes.by_user(container_id, marked).items()
        alive = set[str]().union(*(surviving(self._engine, container_id, ids, user) for user, ids in owned))
        for ended in set(marked) - alive:
            self._processes.unmark(container_id, ended)
        now = time.monotonic()
        recent = {name: at for name, at in self._seen_alive.copy().items() if at > now - _TRUSTED_FOR}
        self._seen_alive = recent | dict.fromkeys(alive, now)
        return alive

    def _has_background(self, container_id: ContainerId) -> bool:
        return bool(set(self._processes.marked(container_id)) - self._ended_in(container_id))

    @contextmanager
    def quiet(self, container: Container) -> Iterator[bool]:
        """Yields whether it is idle. If so, no work starts in it until the block ends."""
        lease = self._locks.lease(container.id)
        try:
            # Only running work holds the lease for long. Any other holder is just checking for work.
            idle = lease.acquire(wait=False) or (not lease.held_shared() and lease.acquire_within(_MOMENT))
            yield container.status == "stopped" or (idle and not self._has_background(container.id))
        finally:
            # This tells the lease's next holder that the container may have stopped, before its stream has closed.
            lease.touch()
            lease.release()
