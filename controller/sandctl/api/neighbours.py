"""Containers on the engine that this instance does not govern: other instances', and OpenClaw's own."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from sandctl.engine.protocol import Container, Engine, Foreign
from sandctl.errors import StateError
from sandctl.ledger.instance import Instance
from sandctl.ledger.registry import Registry
from sandctl.reconcile import labels

_PEER_LABELS = ("openclaw.sandbox", "moltbot.sandbox", "clawdbot.sandbox")


@dataclass(frozen=True)
class Neighbour:
    """`folder` is its state, where this user still has that."""

    id: str
    name: str
    containers: list[Container]
    folder: str | None


def other_instances(engine: Engine, own_id: str | None) -> list[Neighbour]:
    by_id: dict[str, list[Container]] = defaultdict(list)
    for container in engine.containers({labels.INSTANCE: None}):
        by_id[container.labels[labels.INSTANCE]].append(container)
    by_id.pop(own_id or "", None)
    return [
        Neighbour(
            found, containers[0].labels.get(labels.INSTANCE_NAME, found), containers, state_folder_of(found)
        )
        for found, containers in sorted(by_id.items())
    ]


def state_folder_of(instance_id: str) -> str | None:
    for folder in Registry().read().private:
        with suppress(StateError, OSError):
            if (instance := Instance.read(folder)) and instance.id == instance_id:
                return folder
    return None


def peers_containers(engine: Engine) -> list[Foreign]:
    return list({found.name: found for label in _PEER_LABELS for found in engine.foreign(label)}.values())
