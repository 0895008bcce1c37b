"""Reads a served file as OpenClaw does. A file is served once it names the plugin, or the backend `sandctl`."""

import os
from collections.abc import Callable, Mapping

from sandctl_policy.paths import absolute
from sandctl_policy.tree import Node, merge

BACKEND = "sandctl"
IMAGE = "openclaw-sandbox:bookworm-slim"
_EMPTY = Node({})


def with_own_keys(root: Node, expand: Callable[[Node], Node]) -> Node:
    """OpenClaw refuses sandctl's keys where they belong, so they stand in the plugin's entry."""
    own = root.get("plugins", "entries", BACKEND, "config")
    if own is None or not isinstance(own.value, dict):
        return root
    if (own := expand(own)).get("agents", "entries") and not _listed(root):
        root = merge(root, Node({"agents": Node({"entries": Node({"main": Node({}, own.source)})})}))
    return merge(root, own)


def _listed(root: Node) -> list[Node]:
    listed, entries = root.get("agents", "list"), root.get("agents", "entries")
    return [
        *(listed.value if listed and isinstance(listed.value, list) else ()),
        *(entries.value.values() if entries and isinstance(entries.value, dict) else ()),
    ]


def is_served(root: Node) -> bool:
    agents = (root.get("agents", "defaults") or _EMPTY, *_listed(root))
    return root.get("plugins", "entries", BACKEND) is not None or any(
        agent.at("sandbox", "backend") == BACKEND for agent in agents
    )


def state_folder(path: str | None, environ: Mapping[str, str]) -> str:
    """OpenClaw's state folder.

    The file's own place decides where it can, so that a shell without the gateway's variables finds the same folder.
    """
    if named := environ.get("OPENCLAW_STATE_DIR", "").strip():
        return absolute(named, os.getcwd())
    folder = os.path.dirname(path or "")
    if folder and (os.path.basename(folder).startswith(".") or not environ.get("OPENCLAW_CONFIG_PATH")):
        return folder
    return absolute(f"{environ.get('OPENCLAW_HOME') or '~'}/.openclaw", "/")


def with_defaults(root: Node, path: str | None, environ: Mapping[str, str]) -> Node:
    """OpenClaw sets no limits, and stops nothing that is merely idle."""
    state = state_folder(path, environ)
    docker = {"image": Node(IMAGE), "memory": Node(0), "cpus": Node(0), "pidsLimit": Node(0)}
    sandbox = {"workspaceRoot": Node(f"{state}/sandboxes"), "idleTimeout": Node(0), "docker": Node(docker)}
    workspace = absolute(environ.get("OPENCLAW_WORKSPACE_DIR", "").strip() or "workspace", state)
    own = Node({"stateDir": Node(state), "workspace": Node(workspace)})
    return _beneath(
        root, Node({"openclaw": own, "agents": Node({"defaults": Node({"sandbox": Node(sandbox)})})})
    )


def _beneath(written: Node, defaults: Node) -> Node:
    """Fills in defaults. Unlike `merge`, it keeps the source lines of what is written."""
    if not isinstance(defaults.value, dict):
        return written
    filled = {
        name: _beneath(written.value[name], node) if name in written.value else node
        for name, node in defaults.value.items()
    }
    return Node(written.value | filled, written.source)


def usual_workspace(root: Node, agent: str, *, is_default: bool) -> Node:
    """The workspace that OpenClaw gives an agent that names none."""
    if shared := root.get("agents", "defaults", "workspace"):
        return shared if is_default else Node(os.path.join(shared.value, agent), shared.source)
    if is_default:
        return Node(root.at("openclaw", "workspace"))
    return Node(os.path.join(root.at("openclaw", "stateDir"), f"workspace-{agent}"))
