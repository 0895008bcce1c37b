"""Commands that bring a sandbox's ports to the host, for as long as they run."""

import signal
import sys
import time
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from sandctl.cli import options
from sandctl.cli.console import emit, say, tell
from sandctl.cli.use import using


def _stay() -> None:
    sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        tell("note", "cyan", "open until you press Ctrl-C")
        while True:
            time.sleep(0.5)  # so that it notices a signal that another thread was given


def _pair(text: str) -> tuple[int, int]:
    local, colon, port = text.rpartition(":")
    if not port.isdecimal() or not (local or "0").isdecimal():
        raise typer.BadParameter(f"{text} is not PORT, LOCAL:PORT or :PORT")
    return int(local or 0) if colon else int(port), int(port)


def forward(
    context: typer.Context,
    ports: Annotated[
        list[str], typer.Argument(metavar="[LOCAL:]PORT", help="`:PORT` takes any free local port.")
    ],
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    as_json: options.Json = False,
) -> None:
    """Bring a sandbox's ports to 127.0.0.1, until Ctrl-C.

    Example: sandctl forward --agent work 8080:3000
    """
    from sandctl.api.sandbox import Sandbox
    from sandctl.service.selection import Selection

    pairs = [_pair(text) for text in ports]
    with using(context, config, Selection(agent, session, user, chat)) as opened, ExitStack() as stack:
        box = Sandbox(*opened)
        forwards = [stack.enter_context(box.forward(port, local_port=local)) for local, port in pairs]
        if as_json:
            emit(
                {
                    "forwards": [
                        {"host": f.host, "port": f.port, "sandboxPort": f.sandbox_port} for f in forwards
                    ]
                }
            )
        for one in () if as_json else forwards:
            say(f"{one.host}:{one.port} -> {box.key} port {one.sandbox_port}")
        _stay()


def browser(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    as_json: options.Json = False,
) -> None:
    """Print local addresses for a sandbox's browser and its screen, which work until Ctrl-C.

    Example: sandctl browser --agent research
    """
    from sandctl.api.sandbox import Sandbox
    from sandctl.service.selection import Selection

    with (
        using(context, config, Selection(agent, session, user, chat)) as opened,
        Sandbox(*opened).browser() as found,
    ):
        if as_json:
            emit({"cdpUrl": found.cdp_url, "noVncUrl": found.novnc_url})
        else:
            say(f"CDP    {found.cdp_url}" + (f"\nnoVNC  {found.novnc_url}" if found.novnc_url else ""))
        _stay()
