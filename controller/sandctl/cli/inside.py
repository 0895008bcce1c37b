"""`sandctl run-code`, `mv` and `changes`."""

import json
import re
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from sandctl.cli import options
from sandctl.cli.console import emit, say, tell
from sandctl.cli.use import own_failures, timeout_of, using
from sandctl.errors import InvalidArgument


def run_code(
    context: typer.Context,
    code: Annotated[str, typer.Argument(metavar="CODE", help="Python, or `-` to read it from stdin.")],
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    name: Annotated[
        str | None, typer.Option("--context", metavar="NAME", help="Each context has its own variables.")
    ] = None,
    timeout: Annotated[
        str, typer.Option("--timeout", metavar="DURATION", help="Interrupt it after this long.")
    ] = "5m",
    as_json: options.Json = False,
) -> None:
    """Run Python on the sandbox's kernel, which keeps its variables. Exits with 1 where the code fails.

    Example: sandctl run-code 'total = 6 * 7; total'
    """
    from sandctl.api.arguments import seconds_of
    from sandctl.api.cells import Cell, Context, run_cell
    from sandctl.api.execution import TIMED_OUT
    from sandctl.api.output import MAX_OUTPUT
    from sandctl.cli.shown_cell import ShownCell
    from sandctl.service.selection import Selection

    seconds = timeout_of(timeout)
    text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if code == "-" else code
    with own_failures(), using(context, config, Selection(agent, session, user, chat)) as (router, key):
        if re.search("[\ud800-\udfff]", text):  # how Python keeps an argument's stray bytes
            raise InvalidArgument("the code is not valid UTF-8")
        cell = (Cell if as_json else ShownCell)(
            router, key, text, Context(name), seconds_of(seconds), MAX_OUTPUT
        )
        try:
            ran = router.core.run(run_cell(cell))
        except BrokenPipeError:
            raise typer.Exit(128 + signal.SIGPIPE) from None
    if as_json:
        emit({name.replace("_out", "Out"): value for name, value in asdict(ran).items()})
    else:
        for hit in ran.limits:
            tell("limit", "yellow", hit.message)
        if ran.timed_out:
            tell("error", "red", f"it was interrupted after {timeout}; raise --timeout")
        if ran.error:
            tell("error", "red", ran.error.traceback or ran.error.value)
    raise typer.Exit(TIMED_OUT if ran.timed_out else int(ran.error is not None))


def mv(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A path in the sandbox.")],
    destination: Annotated[str, typer.Argument(help="Its new name there.")],
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
) -> None:
    """Rename a file or folder within a sandbox.

    Example: sandctl mv draft.md docs/final.md
    """
    from sandctl.api.sandbox import Sandbox
    from sandctl.service.selection import Selection

    with using(context, config, Selection(agent, session, user, chat)) as opened:
        Sandbox(*opened).rename(source, destination)


def changes(
    context: typer.Context,
    path: Annotated[str, typer.Argument(help="A folder in the sandbox.")] = ".",
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", help="Also in the folders within it.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Print each change in a sandbox's folder as it happens, until Ctrl-C.

    Example: sandctl changes --recursive src
    """
    from sandctl.api.sandbox import Sandbox
    from sandctl.service.selection import Selection

    with (
        using(context, config, Selection(agent, session, user, chat)) as opened,
        suppress(KeyboardInterrupt, BrokenPipeError),
        Sandbox(*opened).watch(path, recursive=recursive) as watch,
    ):
        tell("note", "cyan", f"watching {path}")
        for one in watch:
            say(json.dumps(asdict(one)) if as_json else f"{one.change:<8}" + one.path.replace("\n", "\\n"))
