"""Moves sandboxes' keys and private storage through a tar."""

from collections.abc import Sequence
from functools import partial
from typing import IO

from sandctl.reconcile.contents.filling import Copy, fill, require_fillable, require_room
from sandctl.reconcile.contents.reach import Access, access, explained
from sandctl.reconcile.contents.snapshots import Snapshots
from sandctl.reconcile.context import Context
from sandctl.trees import archive
from sandctl.trees.inside.entries import Refusal
from sandctl.trees.progress import Progress
from sandctl.trees.store import scratch_store, spare_room
from sandctl.trees.taking import scanned
from sandctl_policy.errors import InvalidSelection
from sandctl_policy.identity import Key, SandboxKey, file_name

_FORCE = "--force replaces them, and keeps them as a snapshot"


def _warn_of_padding(opened: Access, path: str) -> None:
    opened.context.reporter.warning(
        "a file shrank during the export, so its copy ends in zeros",
        sandbox=opened.key,
        path=opened.layout.absolute(path),
    )


def export(context: Context, keys: Sequence[SandboxKey], file: IO[bytes], progress: Progress) -> None:
    state, packed = context.state, []
    for key in keys:
        with access(context, key, progress, f"export {key}") as opened:
            if key.is_scope:
                raise Refusal("its workspace is OpenClaw's; copy that folder instead")
            files, folder = opened.files("read", private=True), file_name("", key)
            found = scanned(files.tree, files.layout.whole, progress)
            for data in archive.pack(folder, files.tree, found, progress, partial(_warn_of_padding, opened)):
                file.write(data)
            initialised = state.claims.initialised(key) is not None
            packed.append(archive.Packed(key, folder, initialised, state.tool_allowlists.of(key)))
            Snapshots(opened).record("export", "asked for")
    file.write(archive.finish(packed, context.clock.now()))


def _key(text: str) -> SandboxKey:
    try:
        if str(Key.parse(text)) == text:
            return SandboxKey(text)
    except InvalidSelection:
        pass
    raise Refusal(f"{text[:200]!r} is not a sandbox's key")


def import_(
    context: Context, file: IO[bytes], name: str, progress: Progress, *, force: bool
) -> list[SandboxKey]:
    """Nothing is written unless the whole archive is sound, and every sandbox in it can be taken."""
    folder, fix = context.state.folder, None if force else _FORCE
    with explained(f"import {name}"), scratch_store(folder) as (store, connection):
        (unpacked := archive.Unpacked(store, connection, spare_room(folder))).read(file, progress)
        found = {_key(packed.key): packed for packed in unpacked.sandboxes}
        for key, packed in found.items():
            require_fillable(context, key)
            with access(context, key, progress, f"import {key}") as opened:
                require_room(opened, unpacked.listing(packed), fix)
        for left_out in unpacked.left_out:
            context.reporter.warning("a device or a pipe was left out", name=left_out)
        for key, packed in found.items():
            with access(context, key, progress, f"import {key}") as opened:
                fill(
                    opened,
                    Copy(unpacked.listing(packed), store, packed.initialised, packed.tools),
                    "import",
                    fix,
                )
    return list(found)
