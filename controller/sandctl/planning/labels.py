"""What a container says about itself: enough to name a changed field with no ledger at all."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from sandctl.engine import protocol
from sandctl.ids import StorageId
from sandctl.store.instance import Instance
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import SOCKETS, Fields, config_hash

INSTANCE = protocol.INSTANCE
INSTANCE_NAME = "sandctl.name"
STORAGE_ID = "sandctl.slot"
KEY = "sandctl.key"
ROLE = "sandctl.role"
HASH = "sandctl.hash"
SPEC = "sandctl.spec"
IMAGE = "sandctl.image"
FOLDERS = "sandctl.folders"
CONTENT = "sandctl.imageContent"
TEMPLATE = "sandctl.template"
EDITION = "sandctl.edition"
"""Which of sandctl's defaults it was made with. The first edition's containers have no such label."""


@dataclass(frozen=True)
class Folder:
    """A mounted folder. One that is deleted and made again has a new inode, and the container keeps the old."""

    target: str
    path: str
    real: str
    inode: int
    own: bool
    writable: bool


def labels_for(
    instance: Instance,
    storage_id: StorageId,
    key: SandboxKey,
    image: str,
    fields: Fields,
    folders: list[Folder],
) -> dict[str, str]:
    return {
        INSTANCE: instance.id,
        INSTANCE_NAME: instance.name,
        STORAGE_ID: storage_id,
        KEY: key,
        ROLE: "browser" if key.is_browser else "sandbox",
        HASH: config_hash(fields),
        SPEC: json.dumps(fields, sort_keys=True),
        IMAGE: image,
        EDITION: "2",
        FOLDERS: json.dumps([asdict(folder) for folder in folders]),
    }


def content_label(image_id: str | None, content: str | None) -> dict[str, str]:
    """Records what the image holds, since an engine may forget an image that a container still runs."""
    return {CONTENT: f"{image_id} {content}"} if content else {}


def content_of(container: protocol.Container) -> str | None:
    # The tag may have moved to another image while the container was being made.
    image_id, _, content = container.labels.get(CONTENT, "").partition(" ")
    return content if image_id == container.image_id else None


@lru_cache(maxsize=64)
def _parsed(text: str) -> Any:
    return json.loads(text)


def fields_of(labels: Mapping[str, str]) -> Fields:
    fields: Fields = _parsed(labels.get(SPEC, "{}"))
    return fields


def is_tunnelled(labels: Mapping[str, str]) -> bool:
    return "controller.sockets" in fields_of(labels)


def socket_folder(labels: Mapping[str, str]) -> str | None:
    return next((folder.path for folder in folders_of(labels) if folder.target == SOCKETS), None)


def folders_of(labels: Mapping[str, str]) -> tuple[Folder, ...]:
    return _folders(labels.get(FOLDERS, "[]"))


@lru_cache(maxsize=512)
def _folders(text: str) -> tuple[Folder, ...]:
    return tuple(Folder(**entry) for entry in json.loads(text))


def key_of(container: protocol.Container) -> SandboxKey:
    """The key that the container was made for. A spare's container still has the spare's key once given out."""
    return SandboxKey(container.labels[KEY])
