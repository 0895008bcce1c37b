"""Flags that several commands share."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from sandctl_policy.errors import SandctlError

Config = Annotated[
    str | None,
    typer.Option(
        "--config",
        "-c",
        metavar="FILE",
        help="The policy file. Default: $SANDCTL_CONFIG, ./sandctl.yaml, ~/.config/sandctl/sandctl.yaml, then OpenClaw's.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ExitCode = Annotated[bool, typer.Option("--exit-code", help="Exit with 3 where there are changes.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Don't ask first.")]
Now = Annotated[bool, typer.Option("--now", help="End running work instead of letting it finish.")]
Purge = Annotated[
    bool, typer.Option("--purge", help="Also delete private storage. Never an agent's own workspace.")
]
Browser = Annotated[bool, typer.Option("--browser", help="Act on the sandboxes' browsers instead.")]


def agent_option(text: str) -> Any:
    return typer.Option("--agent", metavar="ID", help=text, autocompletion=_agents)


def _agents(context: typer.Context) -> list[str]:
    from sandctl.cli.opening import find_source

    with suppress(SandctlError, OSError):
        return list(find_source(context, context.params.get("config")).load_controller().agents)
    return []


Agent = Annotated[str | None, agent_option("An agent. Default: the default one.")]
OnlyAgent = Annotated[str | None, agent_option("Only this agent's sandboxes.")]
OnlyUser = Annotated[str | None, typer.Option("--user", metavar="ID", help="Only this user's sandboxes.")]
Session = Annotated[
    str | None, typer.Option("--session", metavar="KEY", help="A session, or any key that `list` prints.")
]
User = Annotated[str | None, typer.Option("--user", metavar="ID", help="A user, with --chat.")]
Chat = Annotated[str | None, typer.Option("--chat", metavar="ID", help="A chat, with --user.")]

PENDING = 3
