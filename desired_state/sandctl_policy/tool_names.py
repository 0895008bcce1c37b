"""The names, groups and default lists of tools: Moltbot's of January 2026, and OpenClaw's of 2026.9."""

from collections.abc import Mapping
from dataclasses import dataclass

ALIASES = {"bash": "exec", "apply-patch": "apply_patch"}


@dataclass(frozen=True)
class Dialect:
    """Each list is one string of names with spaces between.

    `agent` is the prefix of the keys of an agent's own settings.
    """

    aliases: Mapping[str, str]
    groups: Mapping[str, str]
    allow: str
    deny: str
    image_tool: str
    agent: str


_SESSIONS = "sessions_list sessions_history sessions_send sessions_spawn session_status"
MOLTBOT = Dialect(
    aliases=ALIASES,
    groups={
        "group:fs": "read write edit apply_patch",
        "group:runtime": "exec process",
        "group:web": "web_search web_fetch",
        "group:memory": "memory_search memory_get",
        "group:sessions": _SESSIONS,
        "group:ui": "browser canvas",
        "group:automation": "cron gateway",
        "group:messaging": "message",
        "group:nodes": "nodes",
        "group:openclaw": f"browser canvas nodes cron message gateway agents_list {_SESSIONS} "
        "memory_search memory_get web_search web_fetch image",
    },
    allow=f"exec process read write edit apply_patch image {_SESSIONS}",
    deny="browser canvas nodes cron gateway telegram whatsapp discord googlechat slack signal imessage",
    image_tool="image",
    agent="agents.list[].",
)

_GROUPS = {
    "group:fs": "ls read write edit apply_patch",
    "group:runtime": "exec process code_execution secrets",
    "group:web": "web_search web_fetch x_search",
    "group:memory": "memory_search memory_get",
    "group:sessions": "sessions sessions_list sessions_history sessions_search conversations_list "
    "conversations_send conversations_turn sessions_send sessions_spawn github_identity_status github_publish "
    "agents_wait sessions_yield subagents session_status suggest_task dismiss_task",
    "group:ui": "browser screen theme dashboard terminal portal canvas show_widget",
    "group:messaging": "message",
    "group:automation": "heartbeat_respond automations gateway plugins openclaw",
    "group:nodes": "nodes computer mobile_ui",
    "group:agents": "agents_list get_goal create_goal update_goal progress_card ask_user skill_workshop",
    "group:media": "view_image image_generate music_generate video_generate tts pdf",
}
_NOT_ITS_OWN = (*_GROUPS["group:fs"].split(), "exec", "process", "canvas")
OPENCLAW = Dialect(
    aliases=ALIASES | {"cron": "automations"},
    groups=_GROUPS
    | {"group:openclaw": " ".join(n for n in " ".join(_GROUPS.values()).split() if n not in _NOT_ITS_OWN)},
    allow="exec process read ls write edit apply_patch view_image sessions_list sessions_history sessions_search "
    "sessions_send sessions_spawn sessions_yield subagents session_status",
    deny="browser canvas computer mobile_ui nodes automations gateway feishu googlechat nostr buzz msteams "
    "mattermost nextcloud-talk matrix raft a2a line zalo clickclack zalouser sms synology-chat tlon discord "
    "imessage irc reef signal slack telegram twitch whatsapp",
    image_tool="view_image",
    agent="agents.entries.*.",
)
