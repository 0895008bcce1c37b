"""Names every hardening setting that a failed setup command ran into, so that one edit is enough."""

import re

from sandctl.channel.limits import Evidence, limits_hit
from sandctl_policy.spec import ContainerSpec

_SYSTEM_PACKAGES = re.compile(
    r"\b(apt-get|apt|apk|dnf|yum|microdnf|zypper|pacman|sudo)\s|\bnpm\s.*\s(-g|--global)\b"
)
_DOWNLOADS = re.compile(
    r"\b(pip3?|npm|yarn|pnpm|uv|cargo|go|gem)\s.*\b(install|add|ci|sync|get)\b|\b(curl|wget|git clone)\s"
)
_NO_NETWORK = re.compile(r"resolv|unreachable|bad address|EAI_AGAIN|ENOTFOUND", re.IGNORECASE)
# This is how a shell reports SIGKILL. In a new container, the cause is nearly always a lack of memory.
_KILLED = re.compile(r"^Killed$|\d Killed  ", re.MULTILINE)
_AMOUNTS = ("docker.memory", "docker.pidsLimit", "docker.ulimits", "docker.tmpfs")


def obstacles(spec: ContainerSpec, script: str, output: str) -> list[str]:
    installs = _SYSTEM_PACKAGES.search(script) is not None
    found = []
    if spec.network == "none" and (installs or _DOWNLOADS.search(script) or _NO_NETWORK.search(output)):
        found.append("docker.network is none (it needs bridge)")
    if spec.read_only_root and (installs or "Read-only file system" in output):
        found.append("docker.readOnlyRoot is true (it needs false)")
    if (spec.user or "").split(":")[0] != "0" and (installs or "Permission denied" in output):
        found.append(f'docker.user is {spec.user} (it needs "0:0")')
    if "ALL" in spec.cap_drop and (installs or "Operation not permitted" in output):
        found.append("docker.capDrop is [ALL] (it needs [])")
    hits = limits_hit(spec, Evidence(output, killed_for_memory=_KILLED.search(output) is not None))
    return found + [f"{hit.key} (it needs more)" for hit in hits if hit.key.startswith(_AMOUNTS)]
