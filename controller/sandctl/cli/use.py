"""Commands that work inside a sandbox."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from sandctl.cli import options
from sandctl.cli.console import emit, say, tell, tell_error
from sandctl.cli.invoker import invoker
from sandctl.cli.opening import open_to_use
from sandctl.cli.thin import OWN_FAILURE
from sandctl.errors import InvalidArgument
from sandctl_policy.errors import InvalidSelection, SandctlError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.units import parse_duration

if TYPE_CHECKING:
    from sandctl.api.routing import Router
    from sandctl.service.selection import Selection
    from sandctl.store.events import Way

_WHY_LEFT_OUT = "a device, a pipe, a link that leads outside the copy, or a name that this disk refuses or takes for another's"
_PREFIXES = ("sandbox:", ":")
Env = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME[=V]", help="Set a variable; with no value, pass yours on."),
]
As = Annotated[str | None, typer.Option("--as", metavar="USER", help="Run as a user that allowUsers lists.")]
Workdir = Annotated[str | None, typer.Option("--workdir", "-w", metavar="DIR", help="Where it starts.")]


@contextmanager
def using(
    context: typer.Context, config: str | None, selection: "Selection", via: "Way" = "cli"
) -> "Iterator[tuple[Router, SandboxKey]]":
    from sandctl.api.routing import Router

    with open_to_use(context, config) as controller:
        yield (
            invoker.get().router or Router(controller, via=via),
            selection.key(controller.state.applied.current().targets),
        )


@contextmanager
def own_failures() -> Iterator[None]:
    """Exits with 125 when sandctl itself fails, since any other status could be the command's."""
    try:
        yield
    except (SandctlError, OSError) as error:
        tell_error(error)
        raise typer.Exit(OWN_FAILURE) from None


def _variables(given: list[str] | None) -> dict[str, str]:
    env, environ = {}, invoker.get().environ
    for name, has_value, value in (entry.partition("=") for entry in given or ()):
        if not has_value and name not in environ:
            raise InvalidArgument(f"--env {name}: it is not set here; set it, or give it as {name}=VALUE")
        env[name] = value if has_value else environ[name]
    return env


def _packed(variable: str | None) -> dict[str, str]:
    with suppress(KeyError, ValueError, TypeError):
        return dict(json.loads(invoker.get().environ[variable])) if variable else {}
    raise InvalidArgument(f"--env-json {variable}: set that variable to a JSON object")


def timeout_of(text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text) or None
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--timeout") from None


def exec_(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="A program and its arguments.")],
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    interactive: Annotated[bool, typer.Option("--interactive", "-i", help="Pass stdin on.")] = False,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal.")] = False,
    env: Env = None,
    workdir: Workdir = None,
    timeout: Annotated[
        str | None,
        typer.Option("--timeout", metavar="DURATION", help="End it, and all it started, after this long."),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it running, and print its id for `logs` and `kill`.")
    ] = False,
    # For OpenClaw's plugin. A model's variables must not be this process's own, nor show in a list of processes.
    env_json: Annotated[str | None, typer.Option("--env-json", metavar="VARIABLE", hidden=True)] = None,
    run_as: As = None,
) -> None:
    """Run a command in a sandbox. Exits as it does; with 124 on a timeout, 125 where sandctl fails.

    Example: sandctl exec --agent work --timeout 5m -- sh -c 'make test | tail'
    """
    from sandctl.api.background import spawn
    from sandctl.api.execution import Invocation
    from sandctl.api.recording import Subject
    from sandctl.cli.attach import attach
    from sandctl.service.selection import Selection

    seconds = timeout_of(timeout)
    if detach and (interactive or tty or seconds):
        message = "it can't go with -i, -t or --timeout; for a limit, run the command under `timeout`"
        raise typer.BadParameter(message, param_hint="--detach")
    if tty:
        invoker.get().require_own_process()
    with own_failures():
        invocation = Invocation.of(
            command, workdir, _packed(env_json) | _variables(env), seconds, user=run_as
        )
        if env_json:
            invocation = replace(invocation, recorded_as=Subject("command", command, "openclaw"))
        with using(context, config, Selection(agent, session, user, chat)) as (router, key):
            if detach:
                say(invoker.get().wait(router.core, spawn(router, key, invocation)).id)
                return
            code = attach(router, key, invocation, stdin=interactive, tty=tty)
    if code == 127 and len(command) == 1 and " " in command[0]:
        tell("note", "cyan", "for shell text, use: sandctl exec -- sh -c 'TEXT'")
    raise typer.Exit(code)


def shell(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    env: Env = None,
    workdir: Workdir = None,
    run_as: As = None,
) -> None:
    """Open a shell in a sandbox: bash where its image has it, else sh.

    Example: sandctl shell --agent work
    """
    from sandctl.api.terminals import SHELL

    tty = os.isatty(0) and os.isatty(1)
    exec_(context, SHELL, config, agent, session, user, chat, True, tty, env, workdir, run_as=run_as)


def _in_sandbox(path: str) -> str | None:
    return next((path.removeprefix(prefix) or "." for prefix in _PREFIXES if path.startswith(prefix)), None)


def cp(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A host path, or :PATH in the sandbox.")],
    destination: Annotated[
        str, typer.Argument(help="The copy's name; with a final /, the folder that it goes in.")
    ],
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    as_json: options.Json = False,
) -> None:
    """Copy a file or folder into or out of a sandbox. Its side starts with a colon.

    Example: sandctl cp --agent work :build/report.html .
    """
    from sandctl.api.sandbox import Sandbox
    from sandctl.service.selection import Selection

    inner_source, inner_destination = _in_sandbox(source), _in_sandbox(destination)
    if (inner_source is None) == (inner_destination is None):
        raise InvalidSelection(
            "start exactly one of the paths with a colon, as in: sandctl cp notes.txt :notes.txt"
        )
    skipped: list[str] = []
    with using(context, config, Selection(agent, session, user, chat)) as opened:
        if inner_source is None:
            Sandbox(*opened).copy_to(source, inner_destination or ".")
        else:
            skipped = Sandbox(*opened).copy_from(inner_source, destination)
    if as_json:
        emit({"skipped": skipped})
        return
    for name in skipped:
        tell("warning", "yellow", f"left out {name}: {_WHY_LEFT_OUT}")


def mcp(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
) -> None:
    """Serve MCP on stdio: exec, run_code, process, read, write and edit in one sandbox, for an agent on the host.

    Example: claude mcp add sandbox -- sandctl mcp --agent work
    """
    from sandctl.integrations.mcp.server import serve_stdio
    from sandctl.memory import prepare_for_long_run
    from sandctl.service.selection import Selection

    prepare_for_long_run()
    with using(context, config, Selection(agent, session, user, chat), "mcp") as opened:
        serve_stdio(*opened)
