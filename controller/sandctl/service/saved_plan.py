"""A plan in a file, to be applied later only if all that it was made from is the same. It holds no secret."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandctl.errors import InvalidArgument
from sandctl.planning.drift import short_id
from sandctl.planning.imaging import Images, built_prefix
from sandctl.reconcile.survey import Survey
from sandctl.store.instance import Instance
from sandctl_policy.policy import Policy
from sandctl_policy.reading.files import read_regular_file
from sandctl_policy.spec import digest
from sandctl_policy.tree import short_path

_KIND, _VERSION = "sandctl plan", 1
_AGAIN = "make it again with `sandctl plan --out`"


def _basis(instance: Instance, policy: Policy, images: Images) -> dict[str, Any]:
    """What the plan was made from.

    Values are digests under the instance's salt, which is in no plan, so a guess at a secret can't be checked.
    """

    def hidden(value: object) -> str:
        return digest(instance.salt, json.dumps(value, sort_keys=True))

    return {
        "instance": {"id": instance.id, "name": instance.name},
        "files": {
            path: hidden(hashlib.sha256(data).hexdigest())
            for path, data in policy.files.items()
            if data is not None
        },
        "variables": {name: hidden([name, value]) for name, value in policy.variables.items()},
        "settings": hidden(policy.root.plain()),
        # A built image is named for its content, so it does not matter whether it has been built since.
        "images": {
            name: None if name.startswith(built_prefix(instance.id)) else found
            for name, found in images.items()
        },
    }


def _seal(instance: Instance, content: dict[str, Any]) -> str:
    return digest(
        instance.salt,
        json.dumps({name: part for name, part in content.items() if name != "seal"}, sort_keys=True),
    )


def save(path: str, instance: Instance, policy: Policy, survey: Survey) -> None:
    content = {
        "kind": _KIND,
        "version": _VERSION,
        **_basis(instance, policy, survey.observed.images),
        **survey.plan.to_json(),
    }
    if Path(path).is_file() and Path(path).stat().st_size and _parsed(path) is None:
        raise InvalidArgument(f"{path} exists, and is not a saved plan; name another file")
    Path(path).write_text(json.dumps(content | {"seal": _seal(instance, content)}, indent=2) + "\n")


def _parsed(path: str) -> dict[str, Any] | None:
    try:
        content = json.loads(read_regular_file(path) or b"")
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.get("kind") == _KIND else None


def require_current(path: str, instance: Instance, policy: Policy, images: Images) -> None:
    if (saved := _parsed(path)) is None:
        raise InvalidArgument(f"{path} is missing, is not a saved plan, or is over 4 MiB; {_AGAIN}")
    if saved.get("version") != _VERSION:
        raise InvalidArgument(f"{path} was saved by another version of sandctl; {_AGAIN}")
    now = _basis(instance, policy, images)
    if (theirs := saved.get("instance")) != now["instance"]:
        raise InvalidArgument(
            f"{path} is a plan for another instance, {theirs}, and not for {instance.name} ({instance.id})"
        )
    if saved.get("seal") != _seal(instance, saved):
        raise InvalidArgument(f"{path} was edited after it was saved; {_AGAIN}")
    if differences := list(_differences(saved, now)):
        raise InvalidArgument(
            f"{path} is stale, and nothing was applied: {'; '.join(differences)}. Review a new plan"
        )


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    def changed(part: str) -> list[str]:
        return [name for name in {**saved[part], **now[part]} if saved[part].get(name) != now[part].get(name)]

    yield from (f"{short_path(path)} has changed" for path in changed("files"))
    yield from (f"the variable {name} has another value" for name in changed("variables"))
    if saved["settings"] != now["settings"] and not (changed("files") or changed("variables")):
        yield "a setting that comes from the environment has changed"
    for name in set(changed("images")) & saved["images"].keys() & now["images"].keys():
        was, found = (short_id(side["images"][name] or "missing") for side in (saved, now))
        yield f"the image {name} was {was}, and is {found}"
