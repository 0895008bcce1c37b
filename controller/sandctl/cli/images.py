"""The command that builds sandctl's own images."""

import re
from typing import Annotated

import typer

from sandctl.cli import options
from sandctl.cli.console import ConsoleReporter, emit, say
from sandctl_policy.errors import InvalidSelection


def _recipes() -> list[str]:
    from sandctl.reconcile.recipes import recipes

    return list(recipes())


def _checked(flag: str, form: str, value: str) -> str:
    from sandctl_policy.schema.forms import canonical

    try:
        return str(canonical(form, value))
    except ValueError as error:
        raise InvalidSelection(f"{flag}: {error}") from None


def build(
    name: Annotated[
        str,
        typer.Argument(
            help="The recipe: base, claude, data, full, browser or controller.", autocompletion=_recipes
        ),
    ],
    tag: Annotated[str | None, typer.Option("--tag", "-t", help="Default: sandctl-NAME:latest.")] = None,
    config: options.Config = None,
    as_json: options.Json = False,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Run each step again, for newer packages.")
    ] = False,
    pull: Annotated[
        bool, typer.Option("--pull", help="Fetch Debian's image again, and build on that.")
    ] = False,
    platform: Annotated[
        str | None, typer.Option(help="Such as linux/amd64. Default: the engine's own.")
    ] = None,
    claude_version: Annotated[
        str | None, typer.Option(help="Claude Code's version, such as 2.1.0, or `latest` for the newest.")
    ] = None,
) -> None:
    """Build one of sandctl's images. Sandboxes that use it follow at the next reconcile.

    Example: sandctl images build claude --claude-version latest
    """
    from contextlib import closing

    from sandctl.engine import local
    from sandctl.engine.protocol import Build
    from sandctl.reconcile.recipes import CLAUDE_VERSION, arguments_of, build_recipe, recipes

    if name not in recipes():
        raise InvalidSelection(f"there is no recipe {name}; choose one of: {', '.join(recipes())}")
    tag = _checked("--tag", "image", tag or f"sandctl-{name}:latest")
    if platform is not None:
        platform = _checked("--platform", "platform", platform)
    arguments = {}
    if claude_version is not None:
        if CLAUDE_VERSION not in arguments_of(name):
            raise InvalidSelection(f"--claude-version: {name} has no Claude Code; build claude or full")
        # npm would also take a URL, or another package's name.
        if not re.fullmatch(r"\w[\w.+-]*", claude_version, re.ASCII):
            raise InvalidSelection("--claude-version: expected a version such as 2.1.0, or latest")
        arguments[CLAUDE_VERSION] = claude_version
        # The cache would answer a name such as `latest` with what it meant the last time.
        no_cache |= not re.match(r"v?\d+\.\d+\.\d", claude_version)
    with closing(local()) as engine:
        build_recipe(engine, ConsoleReporter(), name, tag, Build(platform, not no_cache, pull, arguments))
        image_id = engine.image_id(tag)
    emit({"image": tag, "id": image_id}) if as_json else say(f"Built {tag} ({image_id}).")
