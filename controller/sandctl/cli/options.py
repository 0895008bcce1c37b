"""Flags that several commands share."""

from typing import Annotated

import typer

Config = Annotated[
    str | None,
    typer.Option(
        "--config",
        "-c",
        metavar="FILE",
        help="The policy file. Default: $SANDCTL_CONFIG, then ./sandctl.yaml.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ExitCode = Annotated[bool, typer.Option("--exit-code", help="Exit with 3 where there are changes.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Don't ask first.")]
Now = Annotated[bool, typer.Option("--now", help="End running work instead of letting it finish.")]
Purge = Annotated[
    bool, typer.Option("--purge", help="Also delete private storage. Never an agent's own workspace.")
]
Browser = Annotated[bool, typer.Option("--browser", help="Their browsers instead.")]
Agent = Annotated[
    str | None, typer.Option("--agent", metavar="ID", help="An agent. Default: the default one.")
]
Session = Annotated[
    str | None, typer.Option("--session", metavar="KEY", help="A session, or any key that `list` prints.")
]
User = Annotated[str | None, typer.Option("--user", metavar="ID", help="A user, with --chat.")]
Chat = Annotated[str | None, typer.Option("--chat", metavar="ID", help="A chat, with --user.")]

PENDING = 3
