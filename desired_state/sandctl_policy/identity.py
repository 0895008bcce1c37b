"""Agent ids, sandbox keys, and the names made from them."""

import hashlib
import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote, unquote

from sandctl_policy.errors import InvalidSelection

LONGEST_ID = 1024
_BROWSER, _SPARE = "browser:", "spare:"
_LONGEST_NAME = 63
_DIGEST_LENGTH = 12


def agent_id(text: str) -> str:
    """Moltbot's normal form: `Night Shift!` is `night-shift`."""
    text = text.strip().lower()
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", text):
        return text
    cut = re.sub(r"[^a-z0-9_-]+", "-", text).strip("-")[:64] or "main"
    # Keys are parsed with this too, so what it gives must pass through it unchanged.
    return cut if cut == text else agent_id(cut)


@dataclass(frozen=True)
class Key:
    """What a sandbox is for. With no agent it is the shared one."""

    agent: str | None = None
    session: str | None = None
    user: str | None = None
    chat: str | None = None
    scope: str | None = None
    """The rest of OpenClaw's key for one of its scopes."""

    def __post_init__(self) -> None:
        for name, value in (("session", self.session), ("user", self.user), ("chat", self.chat)):
            if value is not None and not (isinstance(value, str) and 0 < len(value) <= LONGEST_ID):
                raise InvalidSelection(f"a {name} id must be text of 1 to {LONGEST_ID} characters")
        if self.session is not None and not self.session.isprintable():
            raise InvalidSelection("a session key can't hold control characters")

    def __str__(self) -> str:
        if self.scope is not None:
            return f"openclaw:{self.agent or ''}:{quote(self.scope, safe=':@+', errors='replace')}"
        if self.user is not None and self.chat is not None:
            parts = (quote(part, safe="", errors="surrogatepass") for part in (self.user, self.chat))
            return ":".join(["chat", f"{self.agent}", *parts])
        if self.agent is None:
            return "shared"
        return f"agent:{self.agent}" + (f":{self.session}" if self.session is not None else "")

    @classmethod
    def parse(cls, text: str) -> "Key | None":
        """None where `text` does not have a key's shape."""
        match text.split(":"):
            case ["shared"]:
                return cls()
            case ["agent", agent, *session] if agent and session != [""]:
                return cls(agent_id(agent), ":".join(session) or None)
            case ["openclaw", agent, *scope] if any(scope):
                return cls(agent_id(agent) if agent else None, scope=unquote(":".join(scope)))
            case ["chat", agent, user, chat] if agent and user and chat:
                try:
                    user, chat = (unquote(part, errors="surrogatepass") for part in (user, chat))
                except UnicodeError:
                    return None
                return cls(agent_id(agent), user=user, chat=chat)
        return None


class SandboxKey(str):
    """The text that a sandbox is stored under. It is a `Key`, or a similar name for a browser or a spare."""

    __slots__ = ()

    @classmethod
    def of_spare(cls, agent: str, number: int | str) -> "SandboxKey":
        return cls(f"{_SPARE}{agent}:{number}")

    @property
    def browser(self) -> "SandboxKey":
        """A sandbox's browser is kept like a sandbox, under a key of its own that users never see."""
        return SandboxKey(_BROWSER + self)

    @property
    def is_browser(self) -> bool:
        return self.startswith(_BROWSER)

    @property
    def owner(self) -> "SandboxKey":
        """For a browser, the key of its sandbox. For any other key, the key itself."""
        return SandboxKey(self.removeprefix(_BROWSER)) if self.is_browser else self

    @property
    def pool(self) -> str | None:
        """For a spare, the agent whose pool it is in."""
        return self.split(":")[1] if self.startswith(_SPARE) else None

    @property
    def is_spare(self) -> bool:
        return self.startswith(_SPARE)

    @property
    def is_scope(self) -> bool:
        """Whether it is the key of one of OpenClaw's scopes."""
        return self.startswith("openclaw:")

    @property
    def parts(self) -> Key:
        return Key.parse(self.owner) or Key(self.pool)


@lru_cache(maxsize=512)
def file_name(instance_id: str, key: str) -> str:
    """Safe as a folder name anywhere. Only the digest tells keys apart; the slug is for people."""
    digest = hashlib.sha256(f"{instance_id}\n{key}".encode()).hexdigest()[: _DIGEST_LENGTH * 2]
    slug = re.sub(r"[^a-z0-9]+", "-", key.lower())[:32].strip("-")
    return f"{slug}-{digest}"


def container_name(prefix: str, storage_id: str) -> str:
    slug, _, digest = storage_id.removeprefix("browser-").rpartition("-")
    tail = digest[:_DIGEST_LENGTH]
    return f"{prefix}{slug[: _LONGEST_NAME - len(prefix) - len(tail) - 1].rstrip('-')}-{tail}"
