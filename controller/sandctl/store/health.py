"""The latest result of each sandbox's health check. It lies beside the claim, and so goes wherever that does."""

from contextlib import suppress
from dataclasses import asdict, dataclass

from sandctl.errors import StateError
from sandctl.store.disk import read_json, write_json
from sandctl.store.slots import Slots
from sandctl_policy.identity import SandboxKey


@dataclass(frozen=True)
class Health:
    """`failures` counts failed checks in a row. `replaced` counts the unhealthy containers just before this one."""

    container: str
    check: str
    at: float
    failures: int = 0
    output: str = ""
    replaced: int = 0


class Healths:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._slots = Slots(state_folder, instance_id)

    def _path(self, key: SandboxKey) -> str:
        return self._slots.path(key, "health.json")

    def of(self, key: SandboxKey) -> Health | None:
        with suppress(StateError):  # it is then checked afresh
            if stored := read_json(self._path(key)):
                return Health(**stored["health"])
        return None

    def note(self, key: SandboxKey, health: Health) -> None:
        write_json(self._path(key), {"health": asdict(health)}, durable=False)
