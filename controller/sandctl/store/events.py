"""What the loop did and what sandboxes asked for: a bounded history, for people. Nothing acts on it."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from sandctl.store.backlog import FLUSH_SECONDS
from sandctl.store.database import Database
from sandctl_policy.identity import SandboxKey

EventKind = Literal[
    "action", "policy", "rollout", "server", "tool", "egress", "credential", "command", "file"
]
OUTCOMES = (
    "done",
    "ok",
    "started",
    "running",
    "failed",
    "error",
    "refused",
    "timeout",
    "cancelled",
    "closed",
    "delayed",
)
Way = Literal["python", "cli", "mcp", "openclaw", "http"]
KEPT = 10_000
"""How many events of each kind are kept for each sandbox, so that a flood of one kind pushes out no others."""
KEPT_IN_ALL = 200_000
_OLD = 30 * 86_400
_TRIM_EVERY = 100
_PAGE = 2000
_LONGEST_NAME, _LONGEST_COMMAND = 256, 4096
# Not a migration, since the first release can go on using a ledger that has it.
_INDEX = "CREATE INDEX IF NOT EXISTS events_by_sandbox ON events (sandbox, kind, number)"
# Details are stored after the reason, behind this separator. A new column would break the first release's processes.
_DETAILS = "\x1f"
# Finds each sandbox and kind among the latest events, and deletes all but its newest `:kept`.
_TRIM = """DELETE FROM events WHERE number IN (
    SELECT old.number FROM (
        SELECT DISTINCT sandbox, kind FROM (SELECT sandbox, kind FROM events ORDER BY number DESC LIMIT :among)
    ) AS own CROSS JOIN events AS old
    WHERE old.sandbox = own.sandbox AND old.kind = own.kind AND old.number <= (
        SELECT number FROM events WHERE sandbox = own.sandbox AND kind = own.kind
        ORDER BY number DESC LIMIT 1 OFFSET :kept
    )
)"""


@dataclass(frozen=True)
class Event:
    number: int
    at: float
    kind: EventKind
    sandbox: SandboxKey
    name: str
    outcome: str
    duration: float | None
    reason: str
    revision: int | None = None
    image_id: str | None = None
    previous_image_id: str | None = None
    exit_code: int | None = None
    via: Way | None = None
    entry: str | None = None
    """For a refused host, what would allow it in `egress.allow`."""

    def to_json(self) -> dict[str, Any]:
        return {
            "atMs": round(self.at * 1000),
            "kind": self.kind,
            "sandbox": str(self.sandbox.owner) or None,
            "browser": self.sandbox.is_browser,
            "name": self.name,
            "outcome": self.outcome,
            "durationMs": None if self.duration is None else round(self.duration * 1000, 1),
            "reason": self.reason,
            "revision": self.revision,
            "imageId": self.image_id,
            "previousImageId": self.previous_image_id,
            "exitCode": self.exit_code,
            "via": self.via,
        }


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._added = 0

    def add(
        self,
        at: float,
        kind: EventKind,
        sandbox: str,
        name: str,
        outcome: str,
        duration: float | None = None,
        reason: str = "",
        **details: int | str | None,
    ) -> None:
        """Never blocks or fails, so that it can't hold up what is being recorded."""
        longest = _LONGEST_COMMAND if kind in ("command", "file") else _LONGEST_NAME
        name = name if len(name) <= longest else name[: longest - 3] + "..."
        name, reason = (text.encode(errors="replace").decode() for text in (name, reason[:1000]))
        details = {key: value for key, value in details.items() if value is not None}
        reason = reason.replace(_DETAILS, " ") + (_DETAILS + json.dumps(details) if details else "")
        self._database.write_later(
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            [at, kind, sandbox, name, outcome, duration, reason],
        )
        if not self._added:
            self._database.write_later(_INDEX)
        # This trims after the first event too, since most processes add only a few.
        if self._added % _TRIM_EVERY == 0:
            self._database.write_later(_TRIM, {"among": _TRIM_EVERY, "kept": KEPT})
        self._added += 1

    def tidy(self, now: float) -> None:
        """If there are too many events in all, deletes the old ones, and then trims the sandboxes that have the most."""
        run = self._database.run
        if run("SELECT count(*) FROM events")[0][0] <= KEPT_IN_ALL:
            return
        run("DELETE FROM events WHERE at < ?", [now - _OLD])
        held = run("SELECT sandbox, kind, count(*) FROM events GROUP BY sandbox, kind")
        room = KEPT_IN_ALL - KEPT_IN_ALL // 10  # so that this is not needed again at once
        kept = 1 + bisect_right(
            range(2, KEPT + 1), room, key=lambda most: sum(min(n, most) for *_, n in held)
        )
        self._database.write_later(_TRIM, {"among": -1, "kept": kept})

    def has_any(self, sandbox: SandboxKey) -> bool:
        return bool(self._database.run("SELECT 1 FROM events WHERE sandbox = ? LIMIT 1", [sandbox]))

    def chats(self) -> list[SandboxKey]:
        self._database.flush(FLUSH_SECONDS)
        rows = self._database.run("SELECT DISTINCT sandbox FROM events WHERE sandbox GLOB '*chat:*'")
        return [key for (text,) in rows if (key := SandboxKey(text)).parts.user]

    def forget(self, sandbox: SandboxKey, instead: str) -> None:
        """Deletes the sandbox's events. Where a rollout's event names it, the name is replaced by `instead`."""
        self._database.flush(FLUSH_SECONDS)
        self._database.run("DELETE FROM events WHERE sandbox = ?", [sandbox])
        self._database.run(
            "UPDATE events SET reason = replace(reason, :key, :instead) WHERE kind = 'rollout' AND instr(reason, :key)",
            {"key": sandbox, "instead": instead},
        )

    def latest(self) -> int:
        self._database.flush(FLUSH_SECONDS)
        return int(self._database.run("SELECT coalesce(max(number), 0) FROM events")[0][0])

    def after(self, number: int) -> list[Event]:
        """The events after that number. If the ledger was rebuilt, its numbers began again, so this returns all."""
        latest = self.latest()
        rows = self._database.run(
            "SELECT * FROM events WHERE number > ? ORDER BY number", [number if number <= latest else 0]
        )
        return [_event(*row) for row in rows]

    def backwards(self, start: int) -> Iterator[Event]:
        """The events from that number down to the oldest."""
        statement = "SELECT * FROM events WHERE number <= ? ORDER BY number DESC LIMIT ?"
        while rows := self._database.run(statement, [start, _PAGE]):
            yield from (_event(*row) for row in rows)
            start = rows[-1][0] - 1

    def refused_entries(self, sandbox: SandboxKey, since: float) -> list[str]:
        """What `egress.allow` lacked for the sandbox's latest connections."""
        rows = self._database.run(
            "SELECT * FROM events WHERE sandbox = ? AND kind = 'egress' ORDER BY number DESC LIMIT ?",
            [sandbox, _PAGE],
        )
        found = (_event(*row) for row in reversed(rows) if row[1] >= since)
        return list(dict.fromkeys(event.entry for event in found if event.entry))


def _event(
    number: int, at: float, kind: EventKind, key: str, name: str, outcome: str, took: float | None, text: str
) -> Event:
    reason, _, details = text.partition(_DETAILS)
    return Event(
        number, at, kind, SandboxKey(key), name, outcome, took, reason, **json.loads(details or "{}")
    )
