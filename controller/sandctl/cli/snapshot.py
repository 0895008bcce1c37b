"""`sandctl snapshot`, and `fork`."""

import os
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from sandctl.cli import options, thin
from sandctl.cli.console import confirm, emit, out, say, styled, table
from sandctl.cli.invoker import invoker
from sandctl.cli.opening import open_to_use
from sandctl.text import printable, size_text
from sandctl_policy.units import format_age

if TYPE_CHECKING:
    from sandctl.api.sandbox import AsyncSandbox
    from sandctl.trees.results import Snapshot

T = TypeVar("T")
_MARKS = {"added": ("+", "green"), "changed": ("~", "yellow"), "removed": ("-", "red")}
Wanted = Annotated[str, typer.Argument(metavar="ID", help="A snapshot's id or name.")]


@contextmanager
def _sandbox(context: typer.Context, config: str | None, *selection: str | None) -> "Iterator[AsyncSandbox]":
    """Opens a sandbox that exists, even if it has left the policy. A mistyped name does not create one."""
    from sandctl.api.routing import Router
    from sandctl.api.sandbox import AsyncSandbox
    from sandctl.service.selection import Selection

    with open_to_use(context, config) as controller:
        key = controller.known_key(Selection(*selection))
        controller.require_known(key, "`sandctl list` shows those that exist")
        yield AsyncSandbox(invoker.get().router or Router(controller, via="cli"), key)


def _wait(box: "AsyncSandbox", work: Coroutine[Any, Any, T]) -> T:
    return invoker.get().wait(box._core, work)


def _described(snapshot: "Snapshot") -> dict[str, Any]:
    at = round(snapshot.created_at * 1000)
    return {"id": snapshot.id, "name": snapshot.name, "createdAtMs": at, "size": snapshot.size}


def create(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="A named snapshot stays until you remove it.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Take a snapshot of a sandbox's workspace and home, and print its id.

    Example: sandctl snapshot create --agent work --name before-refactor
    """
    with _sandbox(context, config, agent, session, user, chat) as box:
        made = _wait(box, box.snapshot(name))
    emit(_described(made)) if as_json else say(made.id)


def list_(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    as_json: options.Json = False,
) -> None:
    """List a sandbox's snapshots, oldest first.

    Example: sandctl snapshot list --agent work
    """
    with _sandbox(context, config, agent, session, user, chat) as box:
        found = _wait(box, box.snapshots())
    if as_json:
        emit({"snapshots": list(map(_described, found))})
    elif found:
        rows = (
            (one.id, one.name or "-", f"{format_age(time.time() - one.created_at)} ago", size_text(one.size))
            for one in found
        )
        table(["ID", "NAME", "TAKEN", "FILES' SIZE"], [[(text, None) for text in row] for row in rows])
    else:
        say("No snapshots. `sandctl snapshot create` takes one.")


def diff(
    context: typer.Context,
    old: Annotated[str, typer.Argument(metavar="A", help="A snapshot's id or name.")],
    new: Annotated[
        str | None, typer.Argument(metavar="[B]", help="A second snapshot. Default: the files now.")
    ] = None,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    patch: Annotated[bool, typer.Option("--patch", help="The workspace's changes, for `git apply`.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show which files have changed since a snapshot, or between two.

    Example: sandctl snapshot diff seed --patch | git apply
    """
    if patch and as_json:
        raise typer.BadParameter("it can't go with --json", param_hint="--patch")
    if patch:
        invoker.get().require_own_process()
    with _sandbox(context, config, agent, session, user, chat) as box:
        if patch:
            text = _wait(box, box.patch(old, new))
            thin.write(1, printable(text.decode(errors="replace")).encode() if os.isatty(1) else text)
            return
        changes = _wait(box, box.diff(old, new))
    if as_json:
        emit({"changes": [{"path": one.path, "change": one.change} for one in changes]})
        return
    for one in changes:
        mark, colour = _MARKS[one.change]
        out(styled(f"{mark} " + one.path.replace("\n", "\\n"), colour))
    if not changes:
        say("No changes.")


def restore(
    context: typer.Context,
    snapshot: Wanted,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Restore only these paths in the sandbox.")
    ] = None,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Put a sandbox's files back as they were. What that replaces is kept as a new snapshot.

    Example: sandctl snapshot restore before-refactor src/app.py
    """
    if not force:
        invoker.get().require_own_process()
    with _sandbox(context, config, agent, session, user, chat) as box:
        what = ", ".join(paths) if paths else "the workspace and home"
        confirm(f"Put {what} of {box.key} back to snapshot {snapshot}?", force)
        undo = _wait(box, box.restore(snapshot, paths or None))
    if as_json:
        emit({"undo": _described(undo)})
    else:
        say(f"Restored {snapshot}. To undo that, restore {undo.id}.")


def rm(
    context: typer.Context,
    snapshots: Annotated[list[str], typer.Argument(metavar="ID...", help="Snapshots' ids or names.")],
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    as_json: options.Json = False,
) -> None:
    """Remove snapshots, and free the room that only they used.

    Example: sandctl snapshot rm before-refactor
    """
    with _sandbox(context, config, agent, session, user, chat) as box:
        removed = _wait(box, box._snapshotting().remove(snapshots))
    if as_json:
        emit({"removed": list(map(_described, removed))})
    else:
        say(f"Removed {', '.join(one.name or one.id for one in removed)}.")


def fork(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    to_session: Annotated[
        str | None, typer.Option("--to-session", metavar="KEY", help="The new session.")
    ] = None,
    to_user: Annotated[
        str | None, typer.Option("--to-user", metavar="ID", help="The new chat's user, with --to-chat.")
    ] = None,
    to_chat: Annotated[str | None, typer.Option("--to-chat", metavar="ID", help="The new chat.")] = None,
    snapshot: Annotated[
        str | None,
        typer.Option("--snapshot", metavar="ID", help="Copy this snapshot. Default: the files now."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make another sandbox of the same agent, with a copy of this one's files.

    Example: sandctl fork --session review --to-session second-try
    """
    with _sandbox(context, config, agent, session, user, chat) as box:
        key = _wait(box, box.fork(to_user, to_chat, session=to_session, snapshot=snapshot)).key
    emit({"key": key}) if as_json else say(key)
