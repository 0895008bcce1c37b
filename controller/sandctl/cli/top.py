"""`sandctl top`."""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sandctl.cli import options
from sandctl.cli.console import emit, say, table
from sandctl.cli.opening import open_existing
from sandctl.text import size_text

_NEAR_ITS_LIMIT = 0.9


def top(
    context: typer.Context,
    config: options.Config = None,
    once: Annotated[bool, typer.Option("--once", help="Show it once, as it does with no terminal.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what each running sandbox uses, beside its limits, until Ctrl-C.

    Example: sandctl top --once
    """
    from sandctl.service.usage import usage_of_all

    is_live = sys.stdout.isatty() and not (once or as_json)
    with open_existing(context, config, writable=False) as controller:
        while True:
            rows = usage_of_all(controller.context) if controller.state.applied.find() else []
            rows.sort(key=lambda row: (-(row["cpu"]["used"] or 0), row["sessionKey"]))
            if is_live:
                typer.echo("\x1b[H\x1b[2J", nl=False)
            if as_json:
                emit({"sandboxes": rows})
            elif rows:
                table(
                    ["SANDBOX", "CORES", "MEMORY", "PROCESSES", "DISK", "SNAPSHOTS", "WORK"],
                    list(map(_cells, rows)),
                )
            else:
                say("No sandbox is running.")
            if not (is_live and controller.state.applied.find()):
                return


def _cells(row: dict[str, Any]) -> list[tuple[str, str | None]]:
    work = row["work"]
    doing = [
        *["calls"] * work["calls"],
        *[f"{work['background']} in the background"] * bool(work["background"]),
    ]
    return [
        (row["sessionKey"] + " (browser)" * row["browser"], None),
        _against(row["cpu"], "{:.2f}".format),
        _against(row["memory"], size_text),
        _against(row["processes"], str),
        _against(row["disk"], size_text),
        (
            f"{kept['count']} in {size_text(kept['size'])}" if (kept := row["snapshots"])["count"] else "-",
            None,
        ),
        (", ".join(doing) or "idle", None),
    ]


def _against(figure: dict[str, Any], show: Callable[[Any], str]) -> tuple[str, str | None]:
    used, limit = figure["used"], figure["limit"]
    text = ("-" if used is None else show(used)) + (f" / {show(limit)}" if limit else "")
    return text, "red" if used and limit and used >= limit * _NEAR_ITS_LIMIT else None
