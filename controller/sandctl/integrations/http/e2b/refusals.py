"""What E2B lets a caller choose and the policy decides here. To ask for what it gives anyway is no error."""

from typing import Any

from sandctl.errors import InvalidArgument
from sandctl_policy.sections import Settings

NO_MEMORY = "sandctl keeps a sandbox's files, and not its memory; leave that option out"
RETENTION = "the policy decides how long a paused sandbox is kept; change the agent's prune.workspaceDays"
VOLUMES = "the policy decides the mounts; change the agent's docker.binds"
SECRETS = "the policy gives a sandbox its keys; change credentials"
TEMPLATES = "a template is an agent in the policy; build its image with packages or docker.build"
_NETWORK = "the policy decides a sandbox's network; change the agent's egress.allow"
_PUBLIC = "no port is public; leave that option out, and send the sandbox's traffic token"
MIB = 1024 * 1024


def refuse(*cases: tuple[object, str]) -> None:
    for is_asked, instead in cases:
        if is_asked:
            raise InvalidArgument(instead)


def sizes_of(settings: Settings) -> tuple[int, int]:
    """Whole processors, and MiB of memory."""
    return -int(-settings["docker.cpus"] // 1), settings["docker.memory"] // MIB


def require_sizes(settings: Settings, cpus: int | None, memory: int | None) -> None:
    own_cpus, own_memory = sizes_of(settings)
    refuse(
        (cpus not in (None, own_cpus), "the policy decides that; change the agent's docker.cpus"),
        (memory not in (None, own_memory), "the policy decides that; change the agent's docker.memory"),
    )


def is_online(settings: Settings) -> bool:
    return bool(settings["egress.allow"]) or settings["docker.network"] != "none"


def require_network(settings: Settings, asked: dict[str, Any]) -> None:
    """Some SDKs allow the internet unasked, so that can only mean what the policy allows."""
    is_narrowed = asked.get("denyOut") or asked.get("allow_internet_access") is False
    others = asked.keys() - {"denyOut", "allow_internet_access", "allowPublicTraffic"}
    refuse(
        (any(asked[name] for name in others) or (is_narrowed and is_online(settings)), _NETWORK),
        (asked.get("allowPublicTraffic"), _PUBLIC),
    )
