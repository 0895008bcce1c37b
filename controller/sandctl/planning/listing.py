"""The sandboxes that exist or are on record, as `list` shows them."""

from dataclasses import dataclass
from typing import Any

from sandctl.planning import labels
from sandctl.planning.actions import Decision, Plan, SandboxState
from sandctl.planning.observed import ObservedSandbox, ObservedState, SocketState
from sandctl_policy.identity import container_name


@dataclass(frozen=True)
class SandboxInfo:
    """One sandbox. Times are seconds since the epoch, and None where there is none yet."""

    key: str
    is_browser: bool
    is_spare: bool
    name: str
    agent: str | None
    user: str | None
    chat: str | None
    state: SandboxState
    reason: str
    running: bool
    busy: bool
    failing: bool
    image: str
    image_matches: bool
    config_hash: str | None
    config_matches: bool
    created_at: float | None
    last_used_at: float | None
    socket: SocketState | None
    cdp_port: int | None
    novnc_port: int | None
    disk_used: int | None = None
    """In bytes, as last measured. Only a sandbox with a `disk_limit` is measured."""
    disk_limit: int | None = None
    snapshots: int = 0
    snapshots_size: int = 0
    storage_error: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "containerName": self.name,
            "sessionKey": self.key,
            "agentId": self.agent,
            "userId": self.user,
            "chatId": self.chat,
            "running": self.running,
            "busy": self.busy,
            "state": self.state,
            "reason": self.reason,
            "image": self.image,
            "imageMatch": self.image_matches,
            "configHash": self.config_hash,
            "configMatch": self.config_matches,
            "createdAtMs": self.created_at and round(self.created_at * 1000),
            "lastUsedAtMs": self.last_used_at and round(self.last_used_at * 1000),
            "socket": self.socket,
            "disk": {"used": self.disk_used, "limit": self.disk_limit},
            "snapshots": {"count": self.snapshots, "size": self.snapshots_size},
            "storageError": self.storage_error,
            **({"cdpPort": self.cdp_port} if self.cdp_port else {}),
            **({"noVncPort": self.novnc_port} if self.novnc_port else {}),
        }


def sandboxes(observed: ObservedState, plan: Plan) -> list[SandboxInfo]:
    decisions = plan.decisions
    return [
        _info(found, decisions[key])
        for key, found in observed.sandboxes.items()
        if found.containers or (found.record and not decisions[key].forget)
    ]


def _info(found: ObservedSandbox, decision: Decision) -> SandboxInfo:
    key, status, blueprint = found.key.parts, decision.status, decision.blueprint
    container = found.containers[0].container if found.containers else None
    name, image = (container.name, container.labels.get(labels.IMAGE, "")) if container else ("", "")
    if blueprint:
        name = name or container_name(blueprint.spec.prefix, found.storage_id)
        # One image may have two tags, and the container is not replaced for that.
        image = blueprint.spec.image if status.image_matches else image
    browser = blueprint.spec.browser if blueprint else None
    created_at = container.created_at if container else None
    limit = (blueprint and blueprint.spec.disk) or None
    return SandboxInfo(
        key=str(found.key.owner),
        is_browser=found.key.is_browser,
        is_spare=found.key.is_spare,
        name=name,
        agent=key.agent,
        user=key.user,
        chat=key.chat,
        state=status.state,
        reason=status.reason,
        running=found.is_running,
        busy=found.busy,
        failing=status.state in ("failed", "stale") and bool(found.record and found.record.failure),
        image=image,
        image_matches=status.image_matches,
        config_hash=container.labels.get(labels.HASH) if container else None,
        config_matches=status.config_matches,
        created_at=created_at,
        last_used_at=(found.record.idle_since if found.record else None) or created_at,
        socket=min(found.sockets.values(), default=None),
        cdp_port=browser.cdp_port if browser else None,
        novnc_port=browser.no_vnc_port if browser and browser.no_vnc else None,
        disk_used=found.disk.used if limit and found.disk else None,
        disk_limit=limit,
        snapshots=found.snapshots.count,
        snapshots_size=found.snapshots.size,
        storage_error=decision.trouble or None,
    )
