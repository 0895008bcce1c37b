"""The command that makes a copied state folder an instance of its own."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from sandctl.cli import options
from sandctl.cli.console import confirm, emit, say, tell
from sandctl.cli.opening import find_source, open_for
from sandctl.errors import StateError
from sandctl.store.disk import same_file
from sandctl_policy.errors import PolicyError

_KEYS_SHOWN = 5


def separate(
    context: typer.Context,
    folder: Annotated[
        str | None, typer.Argument(help="The copy. Default: the policy's state folder.")
    ] = None,
    config: options.Config = None,
    assume_copy: Annotated[
        bool,
        typer.Option("--assume-copy", help="Treat it as a copy, though its original is on another machine."),
    ] = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Make a copied state folder an instance of its own. The original is not changed.

    Example: sandctl separate
    """
    from sandctl.storage.separating import Separation

    source, own = find_source(context, config, required=False), None
    with suppress(*[PolicyError] if folder else []):
        own = source.locate()
    if folder and not (own and same_file(own.folder, folder)):
        own = None
    folder = own.folder if own else os.path.abspath(folder or ".")
    separation = Separation(folder, source.workspace_roots() if own else set())
    if not (separation.original or separation.is_begun or assume_copy):
        raise StateError(
            f"{folder} is not a copy of any state folder on this machine, so nothing was changed; "
            "if its original is on another machine, pass --assume-copy"
        )
    if empty := separation.start_empty():
        more = f" and {len(empty) - _KEYS_SHOWN} more" if len(empty) > _KEYS_SHOWN else ""
        tell(
            "warning",
            "yellow",
            f"the files of {', '.join(empty[:_KEYS_SHOWN])}{more} were not copied, and stay the original's; "
            "to have them here too, first copy workspaceRoot, and set that key to the copy",
        )
        confirm("Start those sandboxes empty?", force)
    instance = separation.carry_out(own.name if own else None)
    if own and source.path:
        with suppress(PolicyError), open_for(source, own, writable=True) as controller:
            controller.core.run(controller.refresh())
    if as_json:
        emit({"instance": {"name": instance.name, "id": instance.id, "stateDir": folder}, "empty": empty})
    else:
        say(f"{folder} is now an instance of its own ({instance.id}).")
