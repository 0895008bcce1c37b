"""Export and import, from a path or an open file. It is loaded on the first of them."""

import gzip
import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

from sandctl.api.arguments import Path
from sandctl.api.copying import host_failure, on_host
from sandctl.api.routing import Router
from sandctl.channel.unpack import new_file, replacing
from sandctl.errors import InvalidArgument, SandboxNotFound
from sandctl.reconcile.contents import transfer
from sandctl.service.long_work import long_work
from sandctl.service.selection import Selection
from sandctl.trees.progress import Progress
from sandctl_policy.identity import SandboxKey

Archive = Path | IO[bytes]


def _path_of(router: Router, archive: Archive, method: str) -> str | None:
    if isinstance(archive, str | os.PathLike):
        return on_host(router, archive)
    if not hasattr(archive, method) or isinstance(archive, io.TextIOBase):
        raise InvalidArgument("an archive is a path, or a file that is open in binary mode")
    return None


@contextmanager
def _written_whole(path: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        try:
            if os.path.exists(path) and not os.path.isfile(path):
                raise InvalidArgument(
                    f"{path} is not a file; name the archive, such as sandboxes.tar, or `-` for stdout"
                )
            if path.endswith((".xz", ".bz2", ".zst", ".zip")):
                raise InvalidArgument(
                    f"{path} names a format that sandctl does not write; end it in .tar or .tar.gz"
                )
            stack.callback(os.close, folder := os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY))
            temporary = stack.enter_context(replacing(folder, os.path.basename(path)))
            file = stack.enter_context(new_file(folder, temporary, 0o600, buffered=True))
            with ExitStack() as inner:
                is_packed = path.endswith((".gz", ".tgz"))
                yield (
                    cast(IO[bytes], inner.enter_context(gzip.GzipFile("", "wb", 3, file)))
                    if is_packed
                    else file
                )
            file.flush()
            os.fsync(file.fileno())  # its sandboxes may be purged next
        except OSError as error:
            raise host_failure(error, path) from None


def selected(router: Router, selection: Selection) -> list[SandboxKey]:
    """The selected sandboxes that have storage, including pruned ones."""
    claims, keys = router.state.claims, router.controller.known_keys(selection, shelved=True)
    found = [key for key in keys if not key.is_spare and (claim := claims.find(key)) and not claim.awaits]
    for key in keys:
        if (claim := claims.find(key)) and claim.awaits == "copy":
            router.context.reporter.warning("left out, since its fork or import was cut short", sandbox=key)
    if not found:
        raise SandboxNotFound("no sandbox that matches has any files; `sandctl list` shows those that exist")
    return found


async def export(router: Router, archive: Archive, keys: list[SandboxKey]) -> None:
    def run(progress: Progress) -> None:
        if (path := _path_of(router, archive, "write")) is None:
            transfer.export(router.context, keys, cast(IO[bytes], archive), progress)
            return
        with _written_whole(path) as file:
            transfer.export(router.context, keys, file, progress)

    await long_work(router.context, "exporting", run)


async def import_(router: Router, archive: Archive, *, force: bool) -> list[SandboxKey]:
    def run(progress: Progress) -> list[SandboxKey]:
        if (path := _path_of(router, archive, "read")) is None:
            return transfer.import_(
                router.context, cast(IO[bytes], archive), "the archive", progress, force=force
            )
        with ExitStack() as stack:
            try:
                file = stack.enter_context(open(path, "rb"))
            except OSError as error:
                raise host_failure(error, path) from None
            return transfer.import_(router.context, file, path, progress, force=force)

    return await long_work(router.context, "importing", run)
