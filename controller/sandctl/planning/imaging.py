"""Which image a sandbox runs, and the names of those that sandctl builds or keeps."""

import json
from collections.abc import Mapping

from sandctl_policy.spec import ContainerSpec, digest
from sandctl_policy.targets import Target

Images = Mapping[str, str | None]
"""Image ids by name. The id is None if the engine lacks that image."""


def starting_image(spec: ContainerSpec) -> str | None:
    return spec.recipe.parent if spec.recipe else spec.image


def image_name(spec: ContainerSpec, images: Images, instance_id: str, salt: str) -> str:
    """The image to run.

    A built image is named after its content, so it is built only once. While its parent is missing, this gives the
    parent's name, so that the parent is fetched first.
    """
    parent = starting_image(spec)
    if spec.recipe is None or (parent and not images.get(parent)):
        return spec.image
    content = json.dumps([images.get(parent or ""), spec.recipe.packages, spec.recipe.source])
    return f"{built_prefix(instance_id)}{digest(salt, content)[1:]}"


def built_prefix(instance_id: str) -> str:
    return f"sandctl-built-{instance_id}:"


def kept_name(instance_id: str, image_id: str) -> str:
    return f"sandctl-kept-{instance_id}:{image_id.removeprefix('sha256:')[:24]}"


def template_of(target: Target, images: Images, salt: str) -> str:
    return digest(salt, f"{images.get(starting_image(target.spec) or '')} {target.template}")
