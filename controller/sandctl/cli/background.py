"""`sandctl ps`, `logs` and `kill`: background processes, whichever program started them."""

import codecs
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sandctl.cli import options, thin
from sandctl.cli.console import emit, say, table, tell
from sandctl.cli.invoker import invoker
from sandctl.cli.opening import open_existing
from sandctl.errors import WorkInterrupted
from sandctl.text import printable
from sandctl_policy.errors import InvalidSelection
from sandctl_policy.units import format_age

if TYPE_CHECKING:
    from sandctl.api.background import AsyncProcess, Process
    from sandctl.api.routing import Router
    from sandctl.service.selection import Selection

_POLL = 0.2
_CHUNK = 1024 * 1024
_WIDEST_COMMAND = 80
_STREAMS: dict[int, Literal["stdout", "stderr"]] = {1: "stdout", 2: "stderr"}
Id = Annotated[
    str, typer.Argument(metavar="ID", help="An id from `exec --detach` or `ps`, or a prefix of one.")
]


@contextmanager
def _processes(
    context: typer.Context, config: str | None, selection: "Selection"
) -> "Iterator[tuple[Router, list[AsyncProcess]]]":
    from sandctl.api.background import AsyncProcess
    from sandctl.api.routing import Router

    with open_existing(context, config, writable=True) as controller:
        state, router = controller.state, Router(controller, via="cli")
        found = [
            AsyncProcess(router, claim.key, spawned)
            for claim in state.claims.all()
            for spawned in state.processes.of(claim.key)
            if selection.matches(state.applied.current().targets, claim.key)
        ]
        yield router, sorted(found, key=lambda process: process.started_at)


@contextmanager
def _process(context: typer.Context, config: str | None, wanted: str) -> "Iterator[Process]":
    from sandctl.api.background import Process
    from sandctl.service.selection import Selection

    with _processes(context, config, Selection()) as (_, processes):
        found = [process for process in processes if wanted and process.id.startswith(wanted)]
        if len(found) != 1:
            problem = (
                f"several processes' ids start with {wanted}" if found else f"there is no process {wanted!r}"
            )
            raise InvalidSelection(f"{problem}; `sandctl ps --all` lists them")
        yield Process(found[0])


def _described(router: "Router", process: "AsyncProcess", *, ended_too: bool) -> dict[str, Any] | None:
    from sandctl.api.recording import without_secrets

    code, state = None, "running"
    if not router.core.run(process._alive()):
        if not ended_too:
            return None
        with suppress(WorkInterrupted, InvalidSelection):  # or its sandbox has left the policy
            code = router.core.run(process.poll())
        state = "interrupted" if code is None else "exited"
    return {
        "id": process.id,
        "sandbox": str(process._key),
        "state": state,
        "exitCode": code,
        "startedAtMs": round(process.started_at * 1000),
        "command": without_secrets(router, process.command),
    }


def ps(
    context: typer.Context,
    config: options.Config = None,
    agent: options.OnlyAgent = None,
    session: options.Session = None,
    user: options.OnlyUser = None,
    chat: options.Chat = None,
    ended_too: Annotated[bool, typer.Option("--all", "-a", help="Also those that have ended.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the processes that run in the background, in all sandboxes or the chosen ones.

    Example: sandctl ps --all --agent work
    """
    from sandctl.service.selection import Selection

    with _processes(context, config, Selection(agent, session, user, chat)) as (router, processes):
        rows = [row for process in processes if (row := _described(router, process, ended_too=ended_too))]
    if as_json:
        emit({"processes": rows})
    elif rows:
        table(["ID", "SANDBOX", "STATE", "STARTED", "COMMAND"], list(map(_cells, rows)))
    elif processes:
        say("No background process runs. `sandctl ps --all` lists those that have ended.")
    else:
        say("No background processes.")


def _cells(row: dict[str, Any]) -> list[tuple[str, str | None]]:
    from sandctl.api.recording import as_typed

    command, code = " ".join(as_typed(row["command"]).split()), row["exitCode"]
    return [
        (row["id"], None),
        (row["sandbox"], None),
        (row["state"] + ("" if code is None else f" {code}"), "green" if row["state"] == "running" else None),
        (f"{format_age(time.time() - row['startedAtMs'] / 1000)} ago", None),
        (command if len(command) <= _WIDEST_COMMAND else command[: _WIDEST_COMMAND - 3] + "...", None),
    ]


def logs(
    context: typer.Context,
    process_id: Id,
    config: options.Config = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until it ends.")] = False,
) -> None:
    """Print a background process's output so far: its stdout on stdout, and its stderr on stderr.

    Example: sandctl logs --follow 3f9c
    """
    offsets = dict.fromkeys(_STREAMS, 0)
    decoders = {descriptor: codecs.getincrementaldecoder("utf-8")("replace") for descriptor in offsets}
    with _process(context, config, process_id) as process, suppress(KeyboardInterrupt, BrokenPipeError):
        while True:
            # This is asked before reading, so that the process's last output is not missed.
            is_last = not follow or _has_ended(process)
            for descriptor, stream in _STREAMS.items():
                size = _CHUNK
                while size == _CHUNK:
                    data = process.read(stream, offset=offsets[descriptor], max_bytes=_CHUNK)
                    offsets[descriptor] += (size := len(data))
                    if invoker.get().stream(descriptor).isatty():
                        data = printable(decoders[descriptor].decode(data).replace("\r\n", "\n")).encode()
                    thin.write(descriptor, data)
            if is_last:
                return
            time.sleep(_POLL)


def _has_ended(process: "Process") -> bool:
    try:
        return process.poll() is not None
    except WorkInterrupted as error:
        tell("warning", "yellow", error.reason)
        return True


def kill(
    context: typer.Context,
    process_id: Id,
    config: options.Config = None,
    signal: Annotated[
        str | None,
        typer.Option("--signal", "-s", metavar="NAME", help="Only send this signal, such as TERM or HUP."),
    ] = None,
) -> None:
    """End a background process, and all that it started.

    Example: sandctl kill 3f9c
    """
    with _process(context, config, process_id) as process:
        process.kill() if signal is None else process.send_signal(
            int(signal) if signal.isdecimal() else signal
        )
