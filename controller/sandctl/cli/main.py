"""The `sandctl` program: its commands, and the exit status of each kind of error."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from sandctl.cli import (
    background,
    converge,
    declare,
    diagnose,
    history,
    images,
    inside,
    manage,
    openclaw,
    options,
    ports,
    rollout,
    see,
    separate,
    snapshot,
    thin,
    top,
    transfer,
    use,
)
from sandctl.cli.console import say, tell_error
from sandctl.errors import InvalidArgument
from sandctl_policy.errors import InvalidSelection, NotSandboxed, PolicyError, SandctlError

_PANELS: dict[str, list[Any]] = {
    "Declare": [declare.init, declare.validate, declare.schema, declare.trust, declare.explain, declare.diff],
    "Converge": [converge.plan, converge.reconcile, converge.watch, converge.recreate],
    "See": [see.list_, see.status, top.top, history.events, diagnose.doctor],
    "Use": [
        use.exec_,
        use.shell,
        inside.run_code,
        background.ps,
        background.logs,
        background.kill,
        use.cp,
        inside.mv,
        inside.changes,
        ports.forward,
        ports.browser,
        use.mcp,
        manage.start,
        manage.stop,
        manage.rm,
    ],
    "Storage": [snapshot.fork, transfer.export, transfer.import_],
    "Other": [manage.down, separate.separate],
}


def _as_plain_flags(parameters: list[Any]) -> None:
    """Typer shows `<bool>` beside a flag, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _as_plain_flags(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _as_plain_flags(self.get_params(ctx))
        super().format_help(ctx, formatter)


def build_app(*only: str) -> typer.Typer:
    """Typer prepares every command that it has before it runs one, so it is given `only` where that is known."""
    app = typer.Typer(
        cls=_Group,
        help="Keeps AI-agent sandboxes in the state that one policy file declares.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback()(_root)
    commands = {
        command.__name__.rstrip("_").replace("_", "-"): (panel, command)
        for panel, listed in _PANELS.items()
        for command in listed
    }
    for name, (panel, command) in commands.items():
        if name in only or not commands.keys() & only:
            # For `exec`, what follows the program's name is the program's.
            settings = {"allow_interspersed_args": name != "exec"}
            app.command(name, cls=_Command, rich_help_panel=panel, context_settings=settings)(command)
    own_images = typer.Typer(cls=_Group, help="sandctl's own images.", no_args_is_help=True)
    own_images.command(cls=_Command)(images.build)
    app.add_typer(own_images, name="images", rich_help_panel="Other")
    rollouts = typer.Typer(
        cls=_Group, help="Follow a change, hold it, or take it back.", no_args_is_help=True
    )
    for command in (rollout.status, rollout.history, rollout.pause, rollout.resume, rollout.undo):
        rollouts.command(cls=_Command)(command)
    app.add_typer(rollouts, name="rollout", rich_help_panel="Converge")
    snapshots = typer.Typer(
        cls=_Group, help="Keep a sandbox's files, compare them, and go back.", no_args_is_help=True
    )
    for step in (snapshot.create, snapshot.list_, snapshot.diff, snapshot.restore, snapshot.rm):
        snapshots.command(step.__name__.rstrip("_"), cls=_Command)(step)
    app.add_typer(snapshots, name="snapshot", rich_help_panel="Storage")
    backend = typer.Typer(cls=_Group, help="sandctl as OpenClaw's sandbox backend.", no_args_is_help=True)
    for command in (openclaw.install, openclaw.uninstall, openclaw.bridge):
        backend.command(cls=_Command, hidden=command is openclaw.bridge)(command)
    app.add_typer(backend, name="openclaw", rich_help_panel="Other")
    return app


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"sandctl {version('sandctl')}")
        raise typer.Exit


def _root(
    config: options.Config = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def status_of(error: Exception) -> int:
    return 2 if isinstance(error, PolicyError | InvalidSelection | InvalidArgument | NotSandboxed) else 1


def main(arguments: list[str] | None = None) -> None:
    command = thin.command_of(sys.argv[1:] if arguments is None else arguments)
    try:
        build_app(command or "")(arguments, prog_name="sandctl")
    except (SandctlError, OSError) as error:
        tell_error(error)
        sys.exit(status_of(error))
