"""The `sandctl` program: its commands, and the exit status of each kind of error."""

import sys
from typing import Annotated

import typer

from sandctl.cli import converge, declare, history, manage, options, ports, see, use
from sandctl.cli.console import say, tell_error
from sandctl.errors import InvalidArgument
from sandctl_policy.errors import InvalidSelection, NotSandboxed, PolicyError, SandctlError

app = typer.Typer(
    help="Keeps AI-agent sandboxes in the state that one policy file declares.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
images = typer.Typer(help="sandctl's own images.", no_args_is_help=True)
images.command()(manage.build)

for _panel, _commands in {
    "Declare": (declare.init, declare.validate, declare.schema, declare.trust, declare.explain, declare.diff),
    "Converge": (converge.plan, converge.reconcile, converge.watch, converge.recreate),
    "See": (see.list_, see.status, history.events),
    "Use": (
        use.exec_,
        use.shell,
        use.cp,
        ports.forward,
        ports.browser,
        use.mcp,
        manage.start,
        manage.stop,
        manage.rm,
    ),
    "Other": (manage.down,),
}.items():
    for _command in _commands:
        # What follows the program's name is the program's.
        _settings = {"allow_interspersed_args": _command is not use.exec_}
        app.command(_command.__name__.rstrip("_"), rich_help_panel=_panel, context_settings=_settings)(
            _command
        )
app.add_typer(images, name="images", rich_help_panel="Other")


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"sandctl {version('sandctl')}")
        raise typer.Exit


@app.callback()
def _root(
    config: options.Config = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="sandctl")
    except (SandctlError, OSError) as error:
        tell_error(error)
        sys.exit(
            2 if isinstance(error, PolicyError | InvalidSelection | InvalidArgument | NotSandboxed) else 1
        )
