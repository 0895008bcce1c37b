"""Runs sandctl and its peers on one engine, prints medians and ratios, and can write them as JSON."""

import argparse
import compileall
import importlib
import json
import os
import platform
from pathlib import Path

import docker

import sandctl
import sandctl_policy
from bench import Results

SUITES = (
    "reaction",
    "channel",
    "command_line",
    "tools",
    "egress",
    "credentials",
    "sessions",
    "fleet",
    "scale",
    "history",
    "snapshots",
    "disk",
    "evals",
    "cells",
    "http_api",
    "inside_openclaw",
    "cluster",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all"
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    machine = {
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "engine": docker.from_env().version()["Version"],
    }
    print(machine)
    # As an installer would, since a checkout may have no bytecode.
    for package in (sandctl, sandctl_policy):
        compileall.compile_dir(package.__path__[0], quiet=1)
    results = Results()
    for suite in arguments.suites or SUITES:
        importlib.import_module(suite).measure(results)
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "results": results.rows}, indent=2))


if __name__ == "__main__":
    main()
