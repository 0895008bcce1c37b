"""A sandbox's calls for its snapshots and forks. It is loaded on the first of them."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from sandctl.api import arguments
from sandctl.api.arguments import Path
from sandctl.api.routing import Router
from sandctl.errors import InvalidArgument
from sandctl.reconcile.contents import filling
from sandctl.reconcile.contents.layout import Layout
from sandctl.reconcile.contents.reach import access
from sandctl.reconcile.contents.snapshots import Snapshots
from sandctl.service.long_work import long_work
from sandctl.trees.progress import Progress
from sandctl.trees.results import FileChange, Snapshot
from sandctl_policy.identity import SandboxKey

T = TypeVar("T")
_NAME, _ID = re.compile(r"[^\W_][\w.:+-]{0,63}"), re.compile(r"[0-9a-f]{12}")


def _wanted(snapshot: Snapshot | str) -> str:
    if not isinstance(snapshot, Snapshot | str):
        raise InvalidArgument(f"a snapshot is a Snapshot, or its id or name, not {type(snapshot).__name__}")
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


def _optional(snapshot: Snapshot | str | None) -> str | None:
    return None if snapshot is None else _wanted(snapshot)


class Snapshotting:
    def __init__(self, router: Router, key: SandboxKey) -> None:
        self._router = router
        self._key = key

    async def _do(self, doing: str, work: Callable[[Snapshots], T]) -> T:
        context, key = self._router.context, self._key

        def run(progress: Progress) -> T:
            with access(context, key, progress, f"{doing} {key}") as opened:
                return work(Snapshots(opened))

        await self._router.follow_policy()
        return await long_work(context, key, run)

    async def _require_files(self) -> None:
        """Starts a sandbox that has never run, as any other use would, so that it has files."""
        claim = self._router.state.claims.find(self._key)
        if claim is None or claim.awaits == "seed":
            await self._router.open(self._key)

    async def take(self, name: str | None) -> Snapshot:
        if name is not None and not (
            isinstance(name, str) and _NAME.fullmatch(name) and not _ID.fullmatch(name)
        ):
            raise InvalidArgument(
                "a snapshot's name is up to 64 letters, digits and . _ : + -, such as before-refactor. "
                "It starts with a letter or a digit, and does not look like an id"
            )
        if name == filling.SEED:
            raise InvalidArgument(f"the name {name} is for the snapshot of the policy's seed; choose another")
        await self._require_files()
        return await self._do("take a snapshot of", lambda snapshots: snapshots.take(name))

    async def all(self) -> list[Snapshot]:
        return await self._do("list the snapshots of", lambda snapshots: snapshots.store.snapshots())

    async def remove(self, snapshots: Sequence[Snapshot | str]) -> list[Snapshot]:
        wanted = list(map(_wanted, snapshots))
        return await self._do("remove a snapshot of", lambda own: own.remove(wanted))

    async def diff(self, old: Snapshot | str, new: Snapshot | str | None) -> list[FileChange]:
        return await self._do(
            "compare the files of", partial(Snapshots.diff, old=_wanted(old), new=_optional(new))
        )

    async def patch(self, old: Snapshot | str, new: Snapshot | str | None) -> bytes:
        return await self._do(
            "make a patch of", partial(Snapshots.patch, old=_wanted(old), new=_optional(new))
        )

    async def restore(self, snapshot: Snapshot | str, paths: Sequence[Path] | None) -> Snapshot:
        # An empty list, as from a filter that matched nothing, must not come to mean everything.
        if paths is not None and not (isinstance(paths, list | tuple) and paths):
            raise InvalidArgument("paths is a list of one or more paths, or None for everything")
        workdir = Layout.of(self._router.state, self._key).target.spec.workdir
        chosen = [arguments.inside(arguments.path_text(path), workdir) for path in paths or ()]
        return await self._do("restore", partial(Snapshots.restore, wanted=_wanted(snapshot), paths=chosen))

    async def fork(self, key: SandboxKey, snapshot: Snapshot | str | None) -> None:
        context, wanted = self._router.context, _optional(snapshot)
        if wanted is None:
            await self._require_files()
        await long_work(
            context, f"forking {self._key}", partial(filling.fork, context, self._key, key, wanted)
        )
