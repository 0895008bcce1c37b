"""The process that is left behind where no watcher runs. It serves background work's tools and allowed hosts,
enforces its deadlines, and exits when it has ended.
"""

import asyncio
import signal
import sys
from contextlib import suppress
from functools import partial

from sandctl.api.routing import Router
from sandctl.errors import EngineError
from sandctl.ids import ContainerId
from sandctl.memory import prepare_for_long_run
from sandctl.planning import labels
from sandctl.reconcile.wishes import Serving
from sandctl.service.controller import Controller
from sandctl.service.logs import LogReporter
from sandctl.service.policy_source import Location, PolicySource
from sandctl.store.instance import Instance
from sandctl.store.locks import Locks
from sandctl_policy.errors import SandctlError

_LOOK_EVERY = 2.0
_TAKEOVER_PATIENCE = 3.0


async def _attend(controller: Controller) -> None:
    context, state = controller.context, controller.state
    alive: set[ContainerId] = set()
    while not state.locks.watcher().held_exclusively():
        state.require_present()
        with suppress(EngineError):
            listed = await context.core.blocking(
                context.engine.containers, {labels.INSTANCE: state.instance.id}, stopped=False
            )
            for container in listed:
                key = state.key_of(labels.key_of(container))
                if not await context.core.blocking(context.work.background, container.id):
                    if container.id in alive:
                        controller.attendant.tend(key)  # for a stop or a drain that was waiting for it
                    alive.discard(container.id)
                elif container.id not in alive:
                    alive.add(container.id)
                    controller.attendant.attend(
                        key,
                        Serving(container, state.applied.current(), True, True),
                        partial(alive.__contains__, container.id),
                    )
                if container.id in alive:
                    context.tunnels.open_ahead(container)
            alive &= {container.id for container in listed}
            for stale in set(state.processes.containers()) - {container.id for container in listed}:
                await context.core.blocking(context.work.background, stale)
            if not state.processes.containers():
                return
        await asyncio.sleep(_LOOK_EVERY)


def main(folder: str, engine_address: str) -> None:
    prepare_for_long_run()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, SandctlError):
        # An earlier helper may be just ending. The lock is held until exit, so that closing does not start another
        # helper.
        if Instance.read(folder) is None or not (lock := Locks(folder).helper()).acquire_within(
            _TAKEOVER_PATIENCE
        ):
            return
        lock.sign()
        with Controller(
            PolicySource({}), Location(folder, ""), LogReporter("text"), writable=True
        ) as controller:
            if controller.context.engine.address == engine_address:
                Router(controller)
                controller.core.run(_attend(controller))


if __name__ == "__main__":
    main(*sys.argv[1:])
