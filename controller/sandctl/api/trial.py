"""What `sandctl doctor` tries inside its trial sandbox."""

import json
from collections.abc import Iterator

from sandctl.api.routing import Router
from sandctl.api.sandbox import Sandbox
from sandctl.channel.transport import NO_SUCH_PROGRAM
from sandctl.service.controller import Controller
from sandctl.service.doctor.findings import Finding
from sandctl_policy.identity import SandboxKey

_PING = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"})
_LIMITS = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null"


def look_inside(trial: Controller, key: SandboxKey, memory: int) -> Iterator[Finding]:
    box = Sandbox(Router(trial), key)
    box.write_file("probe", b"")
    yield Finding("mounts", "ok", "a trial sandbox started, and wrote its workspace")
    seen = box.exec(_LIMITS, timeout=30).stdout.split()
    if memory and seen and not any(word.isdigit() and abs(int(word) - memory) < 2**20 for word in seen):
        fix = "enable the memory cgroup for the engine; a rootless one needs cgroup v2, with delegation"
        yield Finding("limits", "warning", "the engine reports a memory limit that does not show inside", fix)
    elif memory:
        yield Finding(
            "limits",
            "ok",
            f"the engine {'applies them' if seen else 'reports them; they do not show inside'}",
        )
    answer = box.exec(["/run/sandctl/bridge"], stdin=_PING, timeout=60)
    if '"result"' in answer.stdout:
        yield Finding("sockets", "ok", "its MCP socket answered")
    elif answer.exit_code == NO_SUCH_PROGRAM:
        yield Finding(
            "sockets",
            "warning",
            "the image has no python3, so commands are slow and there is no bridge",
            "add Python 3.8 or later",
        )
    else:
        yield Finding(
            "sockets",
            "problem",
            "a trial sandbox can't reach its MCP socket",
            "set controller.sockets to tunnel",
        )
