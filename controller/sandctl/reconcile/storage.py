"""What outlives a sandbox's containers: where it is, and deleting it."""

import os
from contextlib import suppress

from sandctl.engine.protocol import Engine
from sandctl.ledger.slots import delete_tree
from sandctl.reconcile.context import Context
from sandctl_policy.policy import Policy


def place_of(engine: Engine) -> str | None:
    """Where private storage is; None for this machine's own folders."""
    return engine.address if engine.volumes else None


def purge(context: Context, key: str) -> None:
    """Deletes the private storage. The claim goes last, so that what could not be deleted is still tracked."""
    slots, slot = context.state.slots, context.state.slot(key)
    if (volumes := context.engine.volumes) and (claim := slots.find(slot)):
        slots.set_initialised(slot, None)
        volumes.remove(claim.origin)
    slots.purge(slot)


def remove_sockets(context: Context, policy: Policy, key: str) -> None:
    folder = context.state.slots.sockets(context.state.origin(key), policy.controller["ipcDir"])
    # Moved first, or whoever serves it could put a socket back while it is being emptied.
    delete_tree(aside := f"{folder}.gone")
    with suppress(FileNotFoundError):
        os.rename(folder, aside)
    delete_tree(aside)
    context.sockets.tidy()
