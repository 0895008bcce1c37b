"""The image that `packages` and `docker.build` declare."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from sandctl_policy.errors import PolicyError
from sandctl_policy.reading.files import Files, decode
from sandctl_policy.reading.limits import MOST_BYTES
from sandctl_policy.sections import Settings
from sandctl_policy.tree import Node, Source, Unresolved

MOST_FILES, MOST_CONTEXT_BYTES = 1000, 16 * 2**20
_APT = "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends"
_TIDY = "rm -rf /var/lib/apt/lists/*"
# Each gets the names as its arguments, so that none is ever read by a shell.
_INSTALLERS = {
    "apt": f'{_APT} -- "$@" && {_TIDY}',
    "pip": f"python3 -m pip --version >/dev/null 2>&1 || {{ {_APT} python3-pip && {_TIDY}; }} && "
    'PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir -- "$@"',
    "npm": f"command -v npm >/dev/null || {{ {_APT} npm && {_TIDY}; }} && "
    'npm install --global --cache /tmp/npm-cache -- "$@" && rm -rf /tmp/npm-cache',
}


@dataclass(frozen=True)
class Recipe:
    """An image to build, from `parent` or else from its own `dockerfile`.

    `files` gives the content of each file in the build context, and whether it is executable.
    """

    parent: str | None
    dockerfile: str = field(repr=False)
    packages: Mapping[str, list[str]]
    arguments: Mapping[str, str] = field(repr=False)
    files: Mapping[str, tuple[bytes, bool]] = field(repr=False)
    platform: str | None

    @classmethod
    def of(cls, settings: Settings, root: Node, files: Mapping[str, bytes | None]) -> Recipe | None:
        """Uses the content that was read with the policy, since that is what was approved."""
        packages = {
            kind: sorted(set(names)) for kind in _INSTALLERS if (names := settings.plain(f"packages.{kind}"))
        }
        platform = settings["docker.platform"]
        if (context := settings["docker.build.context"]) is None:
            return cls(settings["docker.image"], "", packages, {}, {}, platform) if packages else None
        listed = root.at("buildContexts", context, default={})
        found = {name: (files.get(os.path.join(context, name)) or b"", runs) for name, runs in listed.items()}
        steps = decode(files.get(path := dockerfile_of(settings)) or b"", path)
        return cls(None, steps, packages, settings["docker.build.args"], found, platform)

    @property
    def steps(self) -> str:
        installs = [
            f"RUN {json.dumps(['/bin/sh', '-c', _INSTALLERS[kind], 'sh', *names])}"
            for kind, names in self.packages.items()
        ]
        start = f"FROM {self.parent}" if self.parent else self.dockerfile
        return "\n".join([start, *(["USER root", *installs] if installs else ()), ""])

    @cached_property
    def source(self) -> str:
        """Differs whenever what `docker.build` would build from does. It may hold secrets."""
        files = {name: (hashlib.sha256(data).hexdigest(), runs) for name, (data, runs) in self.files.items()}
        return json.dumps([self.dockerfile, self.arguments, files, self.platform], sort_keys=True)


def dockerfile_of(settings: Settings) -> str:
    return os.path.normpath(
        os.path.join(settings["docker.build.context"] or "", settings["docker.build.dockerfile"])
    )


def read_context(settings: Settings, files: Files) -> Node:
    """Reads the build context, and returns its files' names. They are watched, approved and stored with the policy."""
    context, source = settings["docker.build.context"] or "", settings.source("docker.build.context")
    if isinstance(context, Unresolved):
        return Node({})
    if files.text(dockerfile := dockerfile_of(settings), source) is None:
        raise PolicyError.at(source, f"there is no {dockerfile}; correct this, or docker.build.dockerfile")
    ignored = (files.text(os.path.join(context, ".dockerignore"), source) or "").splitlines()
    names, size = {}, 0
    narrow = "leave more out with .dockerignore, or build the image yourself and name it in docker.image"
    for name, mode in _entries(context, ignored):
        path = os.path.join(context, name)
        if not stat.S_ISREG(mode):
            raise PolicyError.at(source, f"{path} is a link or a device, which a build can't use; {narrow}")
        files.keep(path, MOST_BYTES)
        if (content := files.seen.get(path)) is None:
            raise PolicyError.at(source, f"{path} can't be read, or is over {MOST_BYTES >> 20} MiB; {narrow}")
        names[name], size = Node(bool(mode & stat.S_IXUSR)), size + len(content)
        if len(names) > MOST_FILES or size > MOST_CONTEXT_BYTES:
            raise PolicyError.at(
                source, f"{context} holds over {MOST_FILES} files or {MOST_CONTEXT_BYTES >> 20} MiB; {narrow}"
            )
    return Node(dict(sorted(names.items())))


def _entries(context: str, ignored: list[str]) -> Iterator[tuple[str, int]]:
    """Everything in the context but folders.

    It uses Docker's own matcher, since .dockerignore's rules differ from git's.
    """
    from docker.utils.build import PatternMatcher

    patterns = [line.strip() for line in ignored if line.strip() and not line.startswith("#")]
    try:
        for name in PatternMatcher(patterns).walk(context):
            if name != ".dockerignore" and not stat.S_ISDIR(
                mode := os.lstat(os.path.join(context, name)).st_mode
            ):
                yield name, mode
    except OSError as error:
        raise PolicyError.at(
            Source(error.filename), f"can't be read for docker.build: {error.strerror}"
        ) from None
