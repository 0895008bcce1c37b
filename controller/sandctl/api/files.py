"""One sandbox's file calls, each under a lease."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TypeVar

from sandctl.api import arguments
from sandctl.api.arguments import Path
from sandctl.api.lease import Lease
from sandctl.api.routing import Router
from sandctl.api.stored import NeedsSandbox, Stored
from sandctl.api.witness import naming_limits
from sandctl.channel.entries import FileInfo, Listing
from sandctl.channel.transport import Transport
from sandctl.errors import FileError, InvalidArgument, OutcomeUnknown, ProtocolError, file_error
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import HOME, ContainerSpec

T = TypeVar("T")
InSandbox = Callable[[Transport, str], Awaitable[T]]
_ENDLESS = 2**53


async def _listing(transport: Transport, path: str, *, contents: bool) -> list[FileInfo]:
    listing = Listing(path)
    async with aclosing(transport.describe(path, contents=contents)) as records:
        async for chunk in records:
            listing.feed(chunk)
    return listing.finish()


async def describe(transport: Transport, path: str) -> FileInfo:
    found = await _listing(transport, path, contents=False)
    if len(found) != 1 or found[0].path != path:
        raise ProtocolError("the sandbox described a different file from the one asked for")
    return found[0]


async def _read(transport: Transport, path: str, offset: int, most: int) -> bytes:
    content = bytearray()
    async with aclosing(transport.read_file(path, offset, most)) as chunks:
        async for chunk in chunks:
            content += chunk
            if len(content) > most:
                raise ProtocolError("the sandbox sent more than it was asked for")
    return bytes(content)


class Files:
    def __init__(
        self, router: Router, key: SandboxKey, *, lets_sleep: bool = False, user: str | None = None
    ) -> None:
        """With `lets_sleep`, a stopped sandbox's files are read from its storage even if the policy declares it."""
        self._lets_sleep = lets_sleep
        self._user = user
        self._router = router
        self._key = key

    @asynccontextmanager
    async def _leased(self, path: Path) -> AsyncIterator[tuple[Lease, str]]:
        text = arguments.path_text(path)
        async with await self._router.lease(self._key, self._user) as lease:
            spec = lease.spec
            with naming_limits(spec, whole := arguments.inside(text, spec.workdir)):
                yield lease, whole

    async def _once(self, path: Path, call: InSandbox[T]) -> T:
        async with self._leased(path) as (lease, whole):
            return await call(lease.transport, whole)

    async def _repeatable(self, path: Path, call: InSandbox[T]) -> T:
        try:
            return await self._once(path, call)
        except ProtocolError:
            raise
        except OutcomeUnknown:
            return await self._once(path, call)

    async def _look(self, path: Path, call: InSandbox[T], on_host: Callable[[Stored, str], T]) -> T:
        router, text = self._router, arguments.path_text(path)

        def from_storage() -> T:
            stored = Stored(router.context, self._key, even_declared=self._lets_sleep)
            return on_host(stored, arguments.inside(text, stored.spec.workdir))

        if self._user is None and not router.is_up(self._key):
            await router.follow_policy()
            with suppress(NeedsSandbox):
                return await router.core.blocking(from_storage)
        return await self._repeatable(path, call)

    async def read_part(self, path: Path, offset: int, most: int) -> bytes:
        return await self._look(
            path,
            lambda transport, whole: _read(transport, whole, offset, most),
            lambda stored, whole: stored.read(whole, offset, most),
        )

    async def read(self, path: Path, max_bytes: int) -> bytes:
        content = await self.read_part(path, 0, arguments.size_of(max_bytes, "max_bytes") + 1)
        if len(content) > max_bytes:
            detail = f"it is over {max_bytes} bytes; raise max_bytes, or stream it with copy_from"
            raise file_error("EFBIG", arguments.path_text(path), detail)
        return content

    async def write(self, path: Path, chunks: AsyncIterable[bytes], mode: int | None) -> None:
        if mode is not None and not (isinstance(mode, int) and 0 <= mode <= 0o777):
            raise InvalidArgument("mode is permission bits from 0 to 0o777, such as 0o644")
        if arguments.path_text(path).endswith("/"):
            raise file_error("EISDIR", arguments.path_text(path))
        async with self._leased(path) as (lease, whole):
            await lease.write_file(whole, chunks, mode)

    async def stream(self, path: Path) -> AsyncGenerator[bytes, None]:
        """Yields the file's content in pieces, with no limit on its size."""
        async with (
            self._leased(path) as (lease, whole),
            aclosing(lease.transport.read_file(whole, 0, _ENDLESS)) as chunks,
        ):
            async for chunk in chunks:
                yield chunk

    async def stat(self, path: Path) -> FileInfo:
        return await self._look(
            path, describe, lambda stored, whole: stored.describe(whole, contents=False)[0]
        )

    async def list(self, path: Path) -> list[FileInfo]:
        return await self._look(
            path,
            lambda transport, whole: _listing(transport, whole, contents=True),
            lambda stored, whole: stored.describe(whole, contents=True),
        )

    async def mkdir(self, path: Path) -> None:
        await self._repeatable(path, lambda transport, whole: transport.make_folder(whole))

    async def remove(self, path: Path, recursive: bool) -> None:
        async with self._leased(path) as (lease, whole):
            _require_movable(whole, lease.spec, "removed")
            await lease.transport.remove(whole, recursive=recursive)

    async def rename(self, source: Path, destination: Path) -> None:
        wanted = arguments.path_text(destination)
        if wanted.endswith("/"):
            raise InvalidArgument(f"give the whole new name, such as {wanted}NAME")
        async with self._leased(source) as (lease, whole):
            _require_movable(whole, lease.spec, "renamed")
            if (to := arguments.inside(wanted, lease.spec.workdir)).startswith(f"{whole}/"):
                raise file_error("EINVAL", whole, "it can't be moved into itself")
            try:
                await lease.transport.rename(whole, to)
            except FileError as error:
                error.strerror = f"can't be renamed to {to}: {error.strerror}"
                raise


def _require_movable(path: str, spec: ContainerSpec, how: str) -> None:
    """Refuses a folder that can't be moved or removed, since the attempt would empty it before it failed."""
    if path in ("/", spec.workdir, HOME) or path.endswith("/.."):
        raise file_error("EINVAL", path, f"this folder itself can't be {how}; name what is in it")
