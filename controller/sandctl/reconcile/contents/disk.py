"""Measures a sandbox's private storage, and ends the work that fills it."""

import os
from contextlib import suppress
from dataclasses import replace

from sandctl.channel.plain.processes import PATIENCE, writers_ender
from sandctl.engine.capture import capture
from sandctl.errors import EngineError
from sandctl.ids import ContainerId
from sandctl.reconcile.contents.layout import Layout
from sandctl.reconcile.contents.reach import is_near
from sandctl.reconcile.context import Context
from sandctl.store.notes import DiskNote
from sandctl.trees.inside.entries import Refusal
from sandctl.trees.measuring import ENTRY_COST, measure_here, measure_inside
from sandctl_policy.identity import SandboxKey


def measure(context: Context, key: SandboxKey, container_id: ContainerId | None) -> int | None:
    """The bytes in use. None if they can't be counted, as when that needs a running container and there is none."""
    state, layout = context.state, Layout.of(context.state, key)
    if (claim := state.claims.find(key)) is None:
        return 0
    if is_near(context, claim):
        with suppress(Refusal):
            return measure_here(layout.on_host(state, claim, layout.private))
    with suppress(Refusal, EngineError):
        if container_id:
            return measure_inside(
                context.engine, container_id, [layout.inside[name] for name in layout.private]
            )
    return None


def measure_and_note(context: Context, key: SandboxKey, container_id: ContainerId | None) -> DiskNote | None:
    if (used := measure(context, key, container_id)) is None:
        return None
    notes, limit = context.state.notes, Layout.of(context.state, key).target.spec.disk
    before = notes.disk(key)
    note = DiskNote(used, before.ended_at if before else 0)
    if used > limit:
        note = replace(
            note, strikes=before.strikes if before else 0, least=min(used, (before and before.least) or used)
        )
    if note != before:
        notes.write(key, note)
    return note


def folder_to_watch(context: Context, key: SandboxKey) -> str | None:
    """A folder on the same disk as the sandbox's storage, if that is on this machine."""
    claim = context.state.claims.find(key)
    return claim.storage.path if claim and os.path.isdir(claim.storage.path) else None


def room_left(folder: str) -> tuple[int, int] | None:
    with suppress(OSError):
        disk = os.statvfs(folder)
        return disk.f_bfree * disk.f_frsize, disk.f_ffree * ENTRY_COST
    return None


def taken_between(before: tuple[int, int] | None, after: tuple[int, int] | None) -> int:
    """The room that the disk lost between two readings. No sandbox grew by more, unless something was deleted."""
    return sum(max(then - now, 0) for then, now in zip(before, after, strict=True)) if before and after else 0


def end_writers(context: Context, container_id: ContainerId, *, everything: bool) -> None:
    argv, env = writers_ender(everything=everything)
    with suppress(EngineError):  # if its files keep growing, the container is replaced later
        capture(context.engine, container_id, argv, PATIENCE, env=env, cwd="/")
