"""Sandboxes that were made through E2B's protocol. Each has an owner and an end, which a purge takes with it."""

import os
import re
from dataclasses import asdict, dataclass, field

from sandctl.store.disk import read_json, write_json
from sandctl_policy.identity import Key, SandboxKey, file_name

USER = "e2b"
_RENTED = re.compile(f"chat:[^:]+:{USER}:[0-9a-f]{{20}}")


def is_rented(key: str) -> bool:
    """By its form alone, so it holds of one that was killed too."""
    return _RENTED.fullmatch(key) is not None


@dataclass
class Rental:
    """`owner` is an API key's name. A snapshot is a fork that never starts, and has no `ends_at`."""

    id: str
    agent: str
    owner: str
    template: str
    started_at: float
    ends_at: float | None
    metadata: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    is_paused: bool = False
    pauses_at_end: bool = False
    resumes_on_use: bool = False
    snapshot_of: str | None = None
    name: str | None = None
    contexts: dict[str, dict[str, str]] = field(default_factory=dict)
    has_metadata: bool = False
    made_by: str | None = None
    """Digests of a request's idempotency key and of its body, so that a repeat of it makes no second sandbox."""

    @property
    def key(self) -> SandboxKey:
        return SandboxKey(Key(self.agent, user=USER, chat=self.id))


class Rentals:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._folder = os.path.join(state_folder, "slots")
        self._instance_id = instance_id

    def _path(self, key: SandboxKey) -> str:
        return f"{self._folder}/{file_name(self._instance_id, key)}/rental.json"

    def exists(self, key: SandboxKey) -> bool:
        return os.path.exists(self._path(key))

    def find(self, key: SandboxKey) -> Rental | None:
        stored = read_json(self._path(key))
        return Rental(**stored["rental"]) if stored else None

    def store(self, rental: Rental) -> None:
        """Durably, since a pause or a later end that a crash undid would cost the sandbox its files."""
        write_json(self._path(rental.key), {"rental": asdict(rental)})
