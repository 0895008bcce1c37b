"""`sandctl export` and `sandctl import`."""

import signal
import sys
from typing import IO, Annotated

import typer

from sandctl.cli import options
from sandctl.cli.manage import report_outcomes
from sandctl.cli.opening import open_to_use
from sandctl_policy.errors import InvalidSelection

_STANDARD = "-"


def _standard(descriptor: int, mode: str) -> IO[bytes]:
    """Opens stdin or stdout anew, since Python aborts at exit if a thread is still blocked on one of `sys`'s own
    streams.
    """
    return open(descriptor, mode, closefd=False)


def export(
    context: typer.Context,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A tar; compressed if it ends in .gz. `-` is stdout.")
    ],
    config: options.Config = None,
    agent: options.OnlyAgent = None,
    session: options.Session = None,
    user: options.OnlyUser = None,
    chat: options.Chat = None,
    everything: Annotated[bool, typer.Option("--all", help="Every sandbox that has files.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write sandboxes' keys and private storage to a tar, for `import` on any machine or engine.

    Example: sandctl export alice.tar --user alice
    """
    from sandctl.api import transferring
    from sandctl.api.routing import Router
    from sandctl.service.selection import Selection

    selection = Selection(agent, session, user, chat)
    if everything and selection != Selection():
        raise InvalidSelection("pass --all or a selection, not both")
    if file == _STANDARD and (as_json or sys.stdout.isatty()):
        raise typer.BadParameter("the archive needs stdout to itself, and no terminal", param_hint="FILE")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished archive is removed
    with open_to_use(context, config) as controller:
        router = Router(controller, via="cli")
        if selection == Selection() and not everything:
            selection = Selection(session=controller.known_key(selection))
        keys = transferring.selected(router, selection)
        archive = _standard(1, "wb") if file == _STANDARD else file
        router.core.run(transferring.export(router, archive, keys))
        if not isinstance(archive, str):
            archive.flush()
    if file != _STANDARD:
        report_outcomes(dict.fromkeys(keys, "exported"), as_json)


def import_(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help="What `export` wrote. `-` is stdin.")],
    config: options.Config = None,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Replace files that exist, and keep those as a snapshot.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Take in the sandboxes in an archive. Each starts on its first use.

    Example: sandctl import alice.tar
    """
    from sandctl.api import transferring
    from sandctl.api.routing import Router

    with open_to_use(context, config) as controller:
        router = Router(controller, via="cli")
        keys = router.core.run(
            transferring.import_(router, _standard(0, "rb") if file == _STANDARD else file, force=force)
        )
    report_outcomes(dict.fromkeys(keys, "imported"), as_json)
