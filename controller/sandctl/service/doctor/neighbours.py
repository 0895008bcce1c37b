"""Containers on the engine that this instance does not govern: other instances', and OpenClaw's own."""

from collections import defaultdict
from dataclasses import dataclass

from sandctl.engine.protocol import Container, Engine, Foreign
from sandctl.planning import labels
from sandctl.store.home import in_use_at, original_of
from sandctl.store.registry import Registry

_PEER_LABELS = ("openclaw.sandbox", "moltbot.sandbox", "clawdbot.sandbox")


@dataclass(frozen=True)
class Neighbour:
    """Another instance. `folder` is its state folder, if this user still has that."""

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
    found = next(in_use_at(Registry().read().private, instance_id), None)
    return found and (original_of(found, instance_id) or found)


def peers_containers(engine: Engine) -> list[Foreign]:
    return list({found.name: found for label in _PEER_LABELS for found in engine.foreign(label)}.values())
