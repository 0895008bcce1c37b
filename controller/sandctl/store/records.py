"""What the engine can't tell: who asked for a sandbox, when it was last used, and what has failed.

sandctl can do without it. With the ledger lost, every container is adopted as it stands.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from sandctl.ids import ContainerId
from sandctl.store.database import Database
from sandctl_policy.identity import Key, SandboxKey
from sandctl_policy.spec import Fields

Hold = Literal["stopped", "removed", "evicted"]


@dataclass(frozen=True)
class Failure:
    """`subject` identifies what was attempted: a failure says nothing about another spec or image.
    `setup` holds the exit code and output, where a setup command failed.
    """

    subject: str
    message: str
    count: int
    retry_at: float | None
    setup: tuple[int | None, str] | None = None


@dataclass(frozen=True)
class Record:
    key: SandboxKey
    claimed: bool = False
    first_served: float | None = None
    last_used: float | None = None
    hold: Hold | None = None
    orphaned_at: float | None = None
    settings: Fields | None = None
    failure: Failure | None = None
    container: ContainerId | None = None
    """The container that last became current. A tool call takes its lease on this one."""

    @property
    def idle_since(self) -> float | None:
        return self.first_served if self.last_used is None else self.last_used

    def had(self, setting: str) -> Any:
        """The setting's value when the sandbox last followed the policy."""
        return (self.settings or {}).get(setting)

    @property
    def last_wanted(self) -> float | None:
        """What its storage's age counts from."""
        return max(filter(None, (self.idle_since, self.orphaned_at)), default=None)


@dataclass(frozen=True)
class Retirement:
    """A container that gets no new work. With no `deadline`, its work may take as long as it likes."""

    deadline: float | None
    revoked: bool
    reason: str


_STARTS_WITH = "key > :prefix AND key < :prefix || char(127)"
_COLUMNS = "key, claimed, first_served, last_used, hold, orphaned_at, settings, failure, container"


def _record(row: Any) -> Record:
    key, claimed, first_served, last_used, hold, orphaned_at, settings, failure, container = row
    settings, failure = settings and json.loads(settings), failure and Failure(**json.loads(failure))
    return Record(
        SandboxKey(key),
        bool(claimed),
        first_served,
        last_used,
        hold,
        orphaned_at,
        settings,
        failure,
        container,
    )


class Records:
    def __init__(self, database: Database) -> None:
        self._run = database.run
        self._write_later = database.write_later

    def all(self) -> dict[SandboxKey, Record]:
        return {r.key: r for r in map(_record, self._run(f"SELECT {_COLUMNS} FROM sandboxes ORDER BY rowid"))}

    def get(self, key: SandboxKey) -> Record | None:
        return next(map(_record, self._run(f"SELECT {_COLUMNS} FROM sandboxes WHERE key = ?", [key])), None)

    def starting_with(self, prefix: str) -> list[Record]:
        """Oldest first."""
        query = f"SELECT {_COLUMNS} FROM sandboxes WHERE {_STARTS_WITH} ORDER BY rowid"
        return list(map(_record, self._run(query, {"prefix": prefix})))

    def of_user(self, user: str) -> list[Record]:
        """The user's chats with any agent, oldest first. It reads no other user's."""
        rows, after = [], "chat:"
        while found := self._run(
            "SELECT key FROM sandboxes WHERE key > ? AND key < 'chat;' ORDER BY key LIMIT 1", [after]
        ):
            agent = SandboxKey(found[0][0]).parts.agent
            prefix = str(Key(agent, user=user, chat="-")).removesuffix("-")
            rows += self._run(
                f"SELECT rowid, {_COLUMNS} FROM sandboxes WHERE {_STARTS_WITH}", {"prefix": prefix}
            )
            after = f"chat:{agent};"
        return [_record(row[1:]) for row in sorted(rows)]

    def lift_holds(self, prefix: str) -> None:
        self._run(
            f"UPDATE sandboxes SET hold = NULL WHERE {_STARTS_WITH} AND hold IS NOT NULL", {"prefix": prefix}
        )

    def drop(self, key: SandboxKey) -> None:
        self._run("DELETE FROM sandboxes WHERE key = ?", [key])

    def container_of(self, key: SandboxKey) -> ContainerId | None:
        return next(
            (row[0] for row in self._run("SELECT container FROM sandboxes WHERE key = ?", [key])), None
        )

    def number_over(self, most: int) -> bool:
        return bool(self._run("SELECT 1 FROM sandboxes LIMIT 1 OFFSET ?", [most]))

    def add(self, key: SandboxKey, *, claimed: bool) -> None:
        self._run("INSERT OR IGNORE INTO sandboxes (key, claimed) VALUES (?, ?)", [key, claimed])

    def use(self, key: SandboxKey, now: float, *, claimed: bool) -> None:
        """A use lifts any hold."""
        self._run(
            "INSERT INTO sandboxes (key, claimed, last_used) VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE "
            "SET claimed = excluded.claimed, last_used = excluded.last_used, hold = NULL",
            [key, claimed, now],
        )

    def touch(self, key: SandboxKey, now: float) -> None:
        """Notes a use a moment later, without blocking. It makes no record, and never turns time back."""
        self._write_later(
            "UPDATE sandboxes SET last_used = :now WHERE key = :key AND coalesce(last_used, 0) < :now",
            {"key": key, "now": now},
        )

    def change(self, key: SandboxKey, **values: Any) -> None:
        """`values` are fields of Record."""
        stored = [
            json.dumps(asdict(value) if isinstance(value, Failure) else value)
            if isinstance(value, Failure | dict)
            else value
            for value in values.values()
        ]
        self._run(
            f"UPDATE sandboxes SET {', '.join(f'{name} = ?' for name in values)} WHERE key = ?",
            [*stored, key],
        )

    def forget(self, record: Record) -> bool:
        """False where it has been used since `record` was read."""
        self._run("DELETE FROM sandboxes WHERE key = ? AND last_used IS ?", [record.key, record.last_used])
        return self.get(record.key) is None

    def retirements(self) -> dict[ContainerId, Retirement]:
        rows = self._run("SELECT container_id, deadline, revoked, reason FROM retirements")
        return {row[0]: Retirement(row[1], bool(row[2]), row[3]) for row in rows}

    def retirement(self, container_id: ContainerId) -> Retirement | None:
        rows = self._run(
            "SELECT deadline, revoked, reason FROM retirements WHERE container_id = ?", [container_id]
        )
        return Retirement(rows[0][0], bool(rows[0][1]), rows[0][2]) if rows else None

    def standing(self, key: SandboxKey, container_id: ContainerId) -> tuple[bool, bool]:
        """Whether the container is retired, and whether the sandbox is held. It is one query, since every call asks."""
        retired, held = self._run(
            "SELECT EXISTS (SELECT 1 FROM retirements WHERE container_id = ?), "
            "NOT EXISTS (SELECT 1 FROM sandboxes WHERE key = ? AND hold IS NULL)",
            [container_id, key],
        )[0]
        return bool(retired), bool(held)

    def retire(self, container_id: ContainerId, retirement: Retirement, now: float) -> None:
        """A deadline only ever moves closer, and a revocation stays one."""
        sooner = "excluded.deadline < coalesce(deadline, 9e999)"
        self._run(
            "INSERT INTO retirements VALUES (?, ?, ?, ?, ?) ON CONFLICT (container_id) DO UPDATE SET "
            f"reason = CASE WHEN {sooner} THEN excluded.reason ELSE reason END, "
            f"deadline = CASE WHEN {sooner} THEN excluded.deadline ELSE deadline END, "
            "revoked = max(revoked, excluded.revoked), noted_at = excluded.noted_at",
            [container_id, retirement.deadline, retirement.revoked, retirement.reason, now],
        )

    def drop_retirements(self, existing: set[ContainerId], before: float) -> None:
        """Retirements are kept for a while after their containers, so that work that was cut off can be told why."""
        for (container_id,) in self._run("SELECT container_id FROM retirements WHERE noted_at < ?", [before]):
            if container_id not in existing:
                self._run("DELETE FROM retirements WHERE container_id = ?", [container_id])
