"""Files and trees between the host and a sandbox, streamed."""

import errno
import os
import posixpath
import re
import stat
from collections.abc import AsyncGenerator, Iterator
from contextlib import closing, suppress
from functools import partial
from secrets import token_hex

from sandctl.api import arguments
from sandctl.api.arguments import Path
from sandctl.api.chunks import CHUNK, Chunks, consume
from sandctl.api.execution import Execution, Invocation
from sandctl.api.files import describe
from sandctl.api.lease import Lease
from sandctl.api.output import collect
from sandctl.api.routing import Router
from sandctl.api.witness import naming_limits
from sandctl.channel.entries import FileInfo
from sandctl.channel.pack import pack
from sandctl.channel.resident.replacement import write_all
from sandctl.channel.unpack import new_file, replacing, unpack
from sandctl.engine.protocol import STDOUT
from sandctl.errors import FileError, FileMissing, InvalidArgument, ProtocolError, file_error
from sandctl.text import printable
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.paths import within
from sandctl_policy.spec import HOME

MAX_COPY = 16 * 1024**3
_KEPT_COMPLAINT = 64 * 1024
_IN_USE = rb"we read it$|No such file or directory$|previous errors$"


def on_host(router: Router, path: Path) -> str:
    """Resolves a host path. It refuses a link that a sandbox could have made to lead out of its own folder."""
    if arguments.path_text(path) in ("-", "/dev/stdin", "/dev/stdout"):
        raise InvalidArgument("a copy needs a file or folder; for a pipe, run `cat` in the sandbox")
    whole = os.path.join(os.getcwd(), os.path.expanduser(arguments.path_text(path)))
    known, real = router.state.registry.read(), os.path.realpath(whole)
    for link in filter(os.path.islink, known.exposed_steps(whole)):
        if not within(real, _mounted_folder(link, known.writable, known.private)):
            detail = f"{link} is a link that a sandbox could have made, and leads out of its folder"
            raise file_error("EACCES", whole, detail)
    return real


def _mounted_folder(path: str, writable: list[str], private: list[str]) -> str:
    root = max((folder for folder in writable if within(path, folder)), key=len)
    # A root of private storage holds many sandboxes' folders: ID/workspace and ID/home.
    return os.path.join(root, *os.path.relpath(path, root).split(os.sep)[:2]) if root in private else root


def host_failure(error: OSError, path: str) -> FileError:
    if isinstance(error, FileError):
        return error
    return file_error(errno.errorcode.get(error.errno or 0, "EIO"), path, error.strerror or "")


async def copy_to(router: Router, key: SandboxKey, source: Path, destination: Path, user: str | None) -> None:
    real, wanted = await router.core.blocking(on_host, router, source), arguments.path_text(destination)
    name = os.path.basename(os.path.abspath(source))
    try:
        mode = os.stat(real).st_mode
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise file_error("EINVAL", real, "it is neither a file nor a folder")
        async with await router.lease(key, user) as lease:
            target = arguments.inside(wanted, lease.route.target.spec.workdir)
            found = await _find(lease, target)
            if _goes_inside(os.fspath(source), wanted) or (stat.S_ISREG(mode) and found and found.is_dir):
                found = await _find(lease, target := posixpath.join(target, name))
            with naming_limits(lease.route.target.spec, target):
                if stat.S_ISDIR(mode):
                    await _tree_to(router, lease, real, target)
                    return
                with (
                    open(os.open(real, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file,
                    closing(Chunks(file)) as chunks,
                ):
                    await lease.write_file(target, chunks, None if found else mode & 0o777)
    except OSError as error:
        raise host_failure(error, real) from None


async def _tree_to(router: Router, lease: Lease, folder: str, target: str) -> None:
    await lease.transport.make_folder(target)
    argv, env = lease.transport.unpacker(target, staging := f"{HOME}/.sandctl-{token_hex(8)}")
    packed = (
        quota.metered_here(target, pack(folder)) if (quota := await lease.quota(target)) else pack(folder)
    )
    unpacking = Invocation(argv, "/", env, stdin=Chunks(packed), expendable=False)
    try:
        result = await collect(Execution(router, lease.route.key, unpacking, lease), _KEPT_COMPLAINT)
    except BaseException:
        with suppress(SandctlError):
            await lease.transport.remove(staging, recursive=True)
        raise
    if result.exit_code:
        raise _tar_failure(target, result.stderr_bytes)


def _goes_inside(source: str, destination: str) -> bool:
    """Whether the copy goes inside the destination. As for `cp`, it does if the destination can only be a folder,
    unless the source is `folder/.`, which means that folder's contents.
    """
    return posixpath.basename(destination) in ("", ".", "..", "~") and posixpath.basename(source) != "."


async def _find(lease: Lease, path: str) -> FileInfo | None:
    try:
        return await describe(lease.transport, path)
    except FileMissing:
        return None


def _tar_failure(path: str, complaint: bytes) -> FileError:
    lines = complaint.decode(errors="replace").strip().splitlines() or ["the copy failed"]
    causes = {
        "denied": "EACCES",
        "Read-only": "EROFS",
        "Is a directory": "EISDIR",
        "File exists": "EEXIST",
        "No space": "ENOSPC",
    }
    found = ((name, line) for line in reversed(lines) for words, name in causes.items() if words in line)
    name, line = next(found, ("EIO", lines[-1]))
    return file_error(name, path, printable(re.sub(r"^\w+Error: \[Errno \d+\] ", "", line)))


async def copy_from(
    router: Router, key: SandboxKey, source: Path, destination: Path, max_bytes: int, user: str | None
) -> list[str]:
    target, wanted = await router.core.blocking(on_host, router, destination), arguments.path_text(source)
    arguments.size_of(max_bytes, "max_bytes")
    try:
        async with await router.lease(key, user) as lease:
            path = arguments.inside(wanted, lease.route.target.spec.workdir)
            found = await describe(lease.transport, path)
            if _goes_inside(wanted, os.fspath(destination)) or (not found.is_dir and os.path.isdir(target)):
                # The name comes from the caller's path, so that the sandbox has no say in where the copy goes.
                inner = os.path.join(target, posixpath.basename(posixpath.normpath(path)))
                target = await router.core.blocking(on_host, router, inner)
            if found.is_dir:
                return await _tree_from(router, lease, path, target, max_bytes)
            chunks = lease.transport.read_file(path, 0, max_bytes + 1)
            await consume(chunks, partial(_file_from, path, target, found.mode, max_bytes))
    except OSError as error:
        raise host_failure(error, target) from None
    return []


def _file_from(path: str, target: str, mode: int, most: int, chunks: Iterator[bytes]) -> None:
    if os.path.exists(target) and not os.path.isfile(target):
        raise file_error("EEXIST", target, "it exists, and is not a file")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    folder = os.open(os.path.dirname(target), os.O_RDONLY | os.O_DIRECTORY)
    try:
        with (
            replacing(folder, os.path.basename(target)) as temporary,
            new_file(folder, temporary, mode) as file,
        ):
            for chunk in chunks:
                if (most := most - len(chunk)) < 0:
                    raise file_error("EFBIG", path, "it is larger than max_bytes")
                write_all(file.fileno(), chunk)
    finally:
        os.close(folder)


async def _tree_from(router: Router, lease: Lease, path: str, target: str, most: int) -> list[str]:
    complaint = bytearray()

    async def archive() -> AsyncGenerator[bytes, None]:
        while chunk := await packing.read():
            if chunk[0] == STDOUT:
                yield chunk[1]
            else:
                complaint[:] = (complaint + chunk[1])[-_KEPT_COMPLAINT:]
        # GNU tar fails for what changes or vanishes while it reads, as in any folder that is in use.
        lines = complaint.splitlines()
        if packing.exit_code and not (lines and all(re.search(_IN_USE, line) for line in lines)):
            raise _tar_failure(path, bytes(complaint))

    def unpack_all(chunks: Iterator[bytes]) -> list[str]:
        skipped, trailing = unpack(chunks, target, most), 0
        # Read the stream to its end, since only the exit code tells whether the archive is whole.
        for chunk in chunks:
            if (trailing := trailing + len(chunk)) > 8 * CHUNK:
                raise ProtocolError("the sandbox kept sending data after the end of its archive")
        return skipped

    argv, env = lease.transport.packer(path)
    packing = Execution(router, lease.route.key, Invocation(argv, "/", env, expendable=False), lease)
    try:
        await packing.start()
        return await consume(archive(), unpack_all)
    finally:
        await packing.close()
