"""What each container was last allowed. One that a change has revoked keeps at most that while it drains."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache

from sandctl.errors import StateError
from sandctl.ids import ContainerId, StorageId
from sandctl.store.disk import names_in, needing_room, read_json, remove_file, write_json
from sandctl.store.slots import Slots
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import Fields, config_hash
from sandctl_policy.targets import Target


def new_socket_name(storage_id: StorageId) -> str:
    """A name for one container's socket folder. The first release used the storage's id alone."""
    return f"{storage_id}.{os.urandom(4).hex()}"


def storage_named_by(socket_name: str) -> StorageId:
    return StorageId(socket_name.partition(".")[0])


@lru_cache(maxsize=64)
def terms_of(target: Target, salt: str) -> tuple[str, Fields]:
    """A digest of the container that the target asks for, and what it may reach."""
    browser = target.browser and target.browser.spec.fields(salt) | {"hosts": target.settings["egress.allow"]}
    return config_hash(target.spec.fields(salt)), target.live_fields(salt) | {
        "browser": browser and config_hash(browser),
        "unlistedPythonTools": all(agent.tools.allow.level == "default" for agent in target.agents),
    }


@dataclass(frozen=True)
class Grant:
    """What one container was last allowed.

    While the policy still asks for `spec`, the container simply follows the policy. Once it asks for something else,
    the container is also limited to `reach` and `allowlist`. A revoked container's `spec` is None.
    """

    container: ContainerId | None
    spec: str | None
    reach: Fields
    allowlist: list[str] | None


class Grants:
    """Grants are named after the container's socket folder. They lie beside the claim, and move with it."""

    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._slots = Slots(state_folder, instance_id)

    def _folder(self, key: SandboxKey) -> str:
        return self._slots.path(key, "grants")

    def names(self, key: SandboxKey) -> list[str]:
        return names_in(self._folder(key))

    def get(self, key: SandboxKey, name: str) -> Grant | None:
        with suppress(StateError):  # as after a power cut; it is written again when the container starts
            if stored := read_json(os.path.join(self._folder(key), name)):
                return Grant(stored["container"], stored["spec"], stored["reach"], stored["allowlist"])
        return None

    def put(self, key: SandboxKey, name: str, grant: Grant) -> None:
        with suppress(FileNotFoundError):  # its claim has just gone
            with suppress(FileExistsError), needing_room(self._folder(key)):
                os.mkdir(self._folder(key), 0o700)
            write_json(os.path.join(self._folder(key), name), asdict(grant), durable=False)

    def drop(self, key: SandboxKey, name: str) -> None:
        remove_file(os.path.join(self._folder(key), name))
