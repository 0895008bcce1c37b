"""Finding the engine: DOCKER_HOST, else the current Docker context, else a socket in a usual place."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from docker.context import ContextAPI
from docker.context.config import get_current_context_name

SYSTEM_SOCKET = "/var/run/docker.sock"
_USERS_SOCKETS = (
    "{runtime}/docker.sock",  # rootless Docker
    "{home}/.docker/run/docker.sock",  # Docker Desktop on macOS
    "{home}/.docker/desktop/docker.sock",  # and on Linux
    "{home}/.orbstack/run/docker.sock",
    "{home}/.colima/default/docker.sock",
    "{config}/colima/default/docker.sock",
    "{home}/.rd/docker.sock",  # Rancher Desktop
    "{runtime}/podman/podman.sock",
)


@dataclass(frozen=True)
class Endpoint:
    """`tls` is a context's own. `fault` says why no engine was found."""

    address: str
    tls: Any = None
    fault: str | None = None


def locate(environ: Mapping[str, str]) -> Endpoint:
    if address := environ.get("DOCKER_HOST"):
        return Endpoint(address)
    name = environ.get("DOCKER_CONTEXT") or get_current_context_name() or "default"
    if name != "default":
        return _of_context(name)
    home = os.path.expanduser("~")
    places = {
        "home": home,
        "runtime": environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}",
        "config": environ.get("XDG_CONFIG_HOME") or f"{home}/.config",
    }
    sockets = (SYSTEM_SOCKET, *(path.format(**places) for path in _USERS_SOCKETS))
    if path := next(filter(os.path.exists, sockets), None):
        return Endpoint(f"unix://{path}")
    fault = (
        f"can't reach the container engine at unix://{SYSTEM_SOCKET}, or find a socket of your own; "
        "start Docker, or set DOCKER_HOST to where it runs"
    )
    return Endpoint(f"unix://{SYSTEM_SOCKET}", fault=fault)


def _of_context(name: str) -> Endpoint:
    """A broken context is a fault. Falling back to another engine would start a second fleet on the same files."""
    try:
        if context := ContextAPI.kwargs_from_context(name):
            return Endpoint(context["base_url"].replace("http+unix://", "unix://"), context.get("tls"))
        why = "does not exist"
    except Exception:  # docker-py raises this very class for a damaged file
        why = "can't be read"
    fault = f"the Docker context {name} {why}; choose one with `docker context use`, or set DOCKER_HOST"
    return Endpoint(f"context:{name}", fault=fault)
