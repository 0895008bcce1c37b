"""Puts the plugin into OpenClaw and takes it out again, always through OpenClaw's own commands."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sandctl.text import printable
from sandctl_policy.errors import SandctlError
from sandctl_policy.openclaw.dialect import BACKEND
from sandctl_policy.policy import EMPTY, Policy

PLUGIN = Path(__file__).with_name("plugin")
_PATIENCE = 600
_SHOWN = 2000


def openclaw(*arguments: str) -> str:
    if (program := shutil.which("openclaw")) is None:
        raise SandctlError("there is no `openclaw` on your PATH; install OpenClaw, or add its folder")
    shown = " ".join(["openclaw", *arguments[:2]])
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SandctlError(f"`{shown}` did not end within {_PATIENCE}s") from None
    if done.returncode:
        raise SandctlError(f"`{shown}` failed:\n{printable((done.stdout + done.stderr).strip()[-_SHOWN:])}")
    return done.stdout


def own_command() -> list[str]:
    return [sys.executable, "-P", "-m", "sandctl"]


def install() -> None:
    """Installs a copy of the plugin.

    A link would break when sandctl is removed, and OpenClaw refuses its whole config if a plugin's folder is gone.
    """
    with tempfile.TemporaryDirectory() as folder:
        staged = shutil.copytree(PLUGIN, Path(folder, BACKEND))
        # A gateway that runs as a service seldom has the PATH that finds sandctl.
        (staged / "command.json").write_text(json.dumps(own_command()))
        openclaw("plugins", "install", str(staged), "--force", "--accept-capabilities")


def backend_keys(policy: Policy) -> list[str]:
    """The config keys that set a backend to sandctl."""
    owners = (
        policy.root.get("agents", "defaults") or EMPTY,
        *(agent.node for agent in policy.agents.values()),
    )
    nodes = filter(None, (owner.get("sandbox", "backend") for owner in owners))
    return [node.source.key for node in nodes if node.value == BACKEND and node.source.key]


def switch_back(policy: Policy) -> None:
    for key in backend_keys(policy):
        openclaw("config", "set", key, "docker")


def uninstall() -> None:
    openclaw("plugins", "uninstall", BACKEND, "--force")
