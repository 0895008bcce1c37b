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

_COMMANDS: list[Any] = [
    *(declare.init, declare.validate, declare.schema, declare.trust, declare.explain, declare.diff),
    *(converge.plan, converge.reconcile, converge.watch, converge.recreate),
    *(see.list_, see.status, top.top, history.events, diagnose.doctor),
    *(use.exec_, use.shell, inside.run_code, background.ps, background.logs, background.kill),
    *(use.cp, inside.mv, inside.changes, ports.forward, ports.browser, use.mcp),
    *(manage.start, manage.stop, manage.rm, manage.down, separate.separate),
    *(snapshot.fork, transfer.export, transfer.import_),
]

# What `sandctl --help` shows. Commands that belong together share a line, so that it fits on two small screens.
_OVERVIEW = {
    "Write a policy": {
        "init": "Write a first policy, for the project in this folder.",
        "validate, schema": "Check the policy, or print its JSON Schema.",
        "explain, diff": "Show what it grants, or what an edit would change.",
        "trust": "Approve edits to a policy that a sandbox can write.",
    },
    "Apply the policy": {
        "plan": "Show what would change, and change nothing.",
        "reconcile, watch": "Make the containers match it, once or continually.",
        "rollout": "Follow a change, pause it, or undo it.",
    },
    "Work in a sandbox": {
        "exec, shell": "Run a command, or open a shell.",
        "run-code": "Run Python code that keeps its variables.",
        "ps, logs, kill": "List background commands, read their output, end them.",
        "forward, browser": "Reach its ports or its browser from this machine.",
    },
    "Handle a sandbox's files": {
        "cp, mv, changes": "Copy files in or out, rename them, or follow changes.",
        "snapshot, fork": "Save and restore them, or copy them to a new sandbox.",
        "export, import": "Move them to another machine, through a tar file.",
    },
    "See what is happening": {
        "list, top": "List the sandboxes, or show what each one uses.",
        "status, events": "Show whether all is well, or what has happened.",
        "doctor": "Look for problems, and say how to fix them.",
    },
    "Start and remove sandboxes": {
        "start, stop, rm": "Start a sandbox, stop it, or remove its container.",
        "recreate, down": "Replace containers with fresh ones, or remove them all.",
    },
    "Set up": {
        "openclaw": "Make sandctl OpenClaw's sandbox backend, or go back.",
        "mcp": "Offer a sandbox to an agent on this machine, over MCP.",
        "images": "Build one of sandctl's own images.",
        "separate": "Make a copied state folder independent of its original.",
    },
    "Options": {
        "-c, --config FILE": "The policy file, if it is not ./sandctl.yaml.",
        "-h, --help": "Show this. After a command, show its options.",
        "--version": "Print the version.",
        "--install-completion": "Set up tab completion. --show-completion prints it.",
    },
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


class _Program(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        lines = ["Usage: sandctl [OPTIONS] COMMAND [ARGS]...", self.help or ""]
        for task, rows in _OVERVIEW.items():
            lines += ["", typer.style(f"{task}:", bold=True)]
            lines += [f"  {names:<22}{summary}" for names, summary in rows.items()]
        # Typer expects help to be printed here: with no arguments, it does not show what the formatter holds.
        typer.echo("\n".join(lines))


def build_app(*only: str) -> typer.Typer:
    """Typer prepares every command that it has before it runs one, so it is given `only` where that is known."""
    app = typer.Typer(
        cls=_Program,
        help="Keeps AI-agent sandboxes in the state that one policy file declares.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback()(_root)
    commands = {command.__name__.rstrip("_").replace("_", "-"): command for command in _COMMANDS}
    for name, command in commands.items():
        if name in only or not commands.keys() & only:
            # For `exec`, what follows the program's name is the program's.
            settings = {"allow_interspersed_args": name != "exec"}
            app.command(name, cls=_Command, context_settings=settings)(command)
    own_images = typer.Typer(cls=_Group, help="sandctl's own images.", no_args_is_help=True)
    own_images.command(cls=_Command)(images.build)
    app.add_typer(own_images, name="images")
    rollouts = typer.Typer(
        cls=_Group, help="Follow a change, hold it, or take it back.", no_args_is_help=True
    )
    for command in (rollout.status, rollout.history, rollout.pause, rollout.resume, rollout.undo):
        rollouts.command(cls=_Command)(command)
    app.add_typer(rollouts, name="rollout")
    snapshots = typer.Typer(
        cls=_Group, help="Keep a sandbox's files, compare them, and go back.", no_args_is_help=True
    )
    for step in (snapshot.create, snapshot.list_, snapshot.diff, snapshot.restore, snapshot.rm):
        snapshots.command(step.__name__.rstrip("_"), cls=_Command)(step)
    app.add_typer(snapshots, name="snapshot")
    backend = typer.Typer(cls=_Group, help="sandctl as OpenClaw's sandbox backend.", no_args_is_help=True)
    for command in (openclaw.install, openclaw.uninstall, openclaw.bridge):
        backend.command(cls=_Command, hidden=command is openclaw.bridge)(command)
    app.add_typer(backend, name="openclaw")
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
