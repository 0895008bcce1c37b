"""A file as E2B describes it. Its metadata is in extended attributes, where programs in the sandbox expect it."""

import json
import os
import posixpath
import stat
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from pydantic import BaseModel, FiniteFloat, TypeAdapter, ValidationError

from sandctl.api.execution import Execution, Invocation
from sandctl.api.output import MAX_OUTPUT, collect
from sandctl.channel import bootstrap
from sandctl.channel.entries import FileInfo
from sandctl.errors import FileError, InvalidArgument, NotAFolder, file_error
from sandctl.integrations.http.e2b.connect import Json
from sandctl.integrations.http.e2b.renting import HOME
from sandctl.integrations.http.e2b.visit import OWN_USER, Visit

_TYPES = {"file": "FILE_TYPE_FILE", "dir": "FILE_TYPE_DIRECTORY", "symlink": "FILE_TYPE_SYMLINK"}
_BITS = {"file": stat.S_IFREG, "dir": stat.S_IFDIR, "symlink": stat.S_IFLNK}


class _Attributes(BaseModel):
    owner: str = ""
    group: str = ""
    metadata: dict[str, str] = {}
    link: str | None = None
    modified: FiniteFloat = 0


_BY_PATH = TypeAdapter(dict[str, _Attributes])


async def attributes(
    visit: Visit, paths: list[str], metadata: dict[str, str] | None = None
) -> dict[str, _Attributes]:
    """It first replaces their `metadata`, if given any. An image with no Python tells nothing."""
    argv = bootstrap.resident("attributes", "user.e2b.", "" if visit.user else OWN_USER)
    invocation = Invocation.of(
        argv, "/", stdin=json.dumps({"paths": paths, "set": metadata}), user=visit.user
    )
    router, key = visit.box._router, visit.rental.key
    async with await router.lease(key, visit.user) as lease:
        ran = await collect(Execution(router, key, invocation, lease), MAX_OUTPUT)
    if metadata and ran.exit_code:
        raise InvalidArgument(
            f"the file was written, but its metadata can't be kept: {ran.stderr[:200].strip()}"
        )
    with suppress(ValidationError, ValueError):
        return _BY_PATH.validate_python(json.loads(ran.stdout))
    return {}


async def entries_of(visit: Visit, infos: list[FileInfo]) -> list[Json]:
    # In sandctl's images the home is a link, but programs take it for a folder.
    paths = [f"{HOME}/" if info.path == HOME else info.path for info in infos]
    entries, known = [], await attributes(visit, paths) if infos else {}
    for path, info in zip(paths, infos, strict=True):
        if info.path == HOME:
            info = await visit.box.stat(HOME, user=visit.user)
            info = replace(info, target=None)
        kind = info.kind
        if kind == "symlink":
            with suppress(FileError):
                kind = (await visit.box.stat(info.path, user=visit.user)).kind
        target = info.target and posixpath.normpath(posixpath.join(posixpath.dirname(info.path), info.target))
        entries.append(
            {
                "name": info.name,
                "path": info.path,
                "type": _TYPES.get(kind, "FILE_TYPE_UNSPECIFIED"),
                "size": info.size,
                "mode": info.mode,
                "permissions": stat.filemode(info.mode | _BITS.get(info.kind, 0)),
                **known.get(path, _Attributes()).model_dump(include={"owner", "group", "metadata"}),
                "modifiedTime": datetime.fromtimestamp(min(max(info.modified, 0), 2**37), UTC).isoformat(),
                **({"symlinkTarget": target, "isSymlink": True} if target else {}),
            }
        )
    return entries


async def info_of(visit: Visit, path: str) -> FileInfo:
    """Unlike `stat`, it also finds a link that leads nowhere."""
    try:
        return await visit.box.stat(path, user=visit.user)
    except NotAFolder:
        failure = file_error("ENOENT", path)
    except FileError as error:
        failure = error
    if not ((found := (await attributes(visit, [path])).get(path)) and found.link):
        raise failure
    size = len(os.fsencode(found.link))
    return FileInfo(posixpath.basename(path), path, "symlink", size, 0o777, found.modified, found.link)


async def entry_of(visit: Visit, path: str) -> Json:
    return {"entry": (await entries_of(visit, [await info_of(visit, path)]))[0]}
