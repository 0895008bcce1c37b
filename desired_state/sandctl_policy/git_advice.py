"""Warnings about a workspace that is in a git repository."""

import json
from collections.abc import Iterator

from sandctl_policy.errors import Fault
from sandctl_policy.repositories import Layout
from sandctl_policy.spec import Mount
from sandctl_policy.targets import Target


def git_advice(target: Target, *, thorough: bool) -> Iterator[Fault]:
    """A subfolder is often mounted alone on purpose, so only a `thorough` check speaks of it."""
    spec, settings = target.spec, target.settings
    if spec.workspace_access != "rw":
        return
    workspace, *others = spec.host_mounts
    if (layout := Layout.of(workspace, others)) is None:
        return
    named, repository = settings.source("workspace"), layout.repository
    source = named if named.key else settings.source("workspaceAccess")
    if repository.is_redirected:
        message = (
            f"{repository.own}/commondir makes git take its hooks and config from {repository.common}; "
            "a sandbox may have written it, so look before you run git there"
        )
        yield Fault(source, message)
        return
    if (layout.is_subfolder and not (thorough and named.key)) or not layout.binds:
        return
    keys: dict[str, object] = {"workdir": layout.workdir} if layout.workdir != spec.workdir else {}
    keys["binds"] = [as_written(bind) for bind in layout.binds]
    what = f"a folder of the git repository {repository.top}" if layout.is_subfolder else repository.kind
    yield Fault(
        source,
        f"{workspace.source} is {what}, so git can't work in the sandbox; to give the sandbox the paths that git needs, "
        f"add to the agent's sandbox.docker: {json.dumps(keys, ensure_ascii=False)}",
    )


def as_written(mount: Mount) -> str | dict[str, object]:
    """The bind as a policy would write it. A path with a colon needs the long form."""
    if ":" in mount.source + mount.target:
        return {"source": mount.source, "target": mount.target, "read_only": not mount.writable}
    return f"{mount.source}:{mount.target}:{'rw' if mount.writable else 'ro'}"
