"""Names the hosts that the proxy refused during a failed command, and the line that would allow them."""

import json
import re
from contextlib import suppress

from sandctl.api.lease import Route
from sandctl.api.routing import Router
from sandctl_policy.errors import SandctlError

_MOST_NAMED = 8


def _in_yaml(entry: str) -> str:
    return entry if re.fullmatch(r"[a-z][a-z0-9_-]*(\.[a-z0-9_-]+)+", entry) else json.dumps(entry)


def refusal_hint(router: Router, route: Route, since: float) -> str | None:
    refused, settings = list[str](), route.target.settings
    with suppress(SandctlError):  # the command's own result matters more
        refused = router.state.events.refused_entries(route.key, since) if route.loopback.env else []
    if not refused:
        return None
    named, source = refused[:_MOST_NAMED], settings.source("egress.allow")
    others = f", and {len(refused) - len(named)} more that `sandctl events` lists" if refused != named else ""
    listed = ", ".join(map(_in_yaml, dict.fromkeys([*settings["egress.allow"], *named])))
    if source.key:
        fix = f"change {source} to:\n  allow: [{listed}]"
    else:
        fix = f"add this under agents.defaults.sandbox:\n  egress: {{allow: [{listed}]}}"
    them = "it" if len(refused) == 1 else "them"
    return f"The proxy refused {', '.join(named)}{others}. If you trust {them}, {fix}"
