"""The whole process of each command that agents call, beside Docker's own."""

import json
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench import Results, instance, medians_in_turns_ms

PROGRAM = str(Path(sys.executable).with_name("sandctl"))
IMPORTS = "import sandctl.cli.main, sandctl.api.routing, sandctl.engine.docker.adapter"


def _ms(*commands: Sequence[str]) -> list[float]:
    calls = (partial(subprocess.run, command, check=True, capture_output=True) for command in commands)
    return medians_in_turns_ms(*calls, runs=40)


def measure(results: Results) -> None:
    with instance() as one:
        own = (PROGRAM, "-c", str(one.path))
        one.run("reconcile")
        name = json.loads(subprocess.check_output([*own, "list", "--json"]))["containers"][0]["containerName"]
        execs = (*own, "exec", "--", "true"), ("docker", "exec", name, "true")
        ours, theirs, importing = _ms(*execs, (sys.executable, "-c", IMPORTS))
        results.add("`sandctl exec` with no watcher", ours, "ms", "docker exec", theirs)
        results.add("Importing what a command with no watcher needs", importing, "ms")
        with one.watcher():
            ours, theirs, starting = _ms(*execs, (sys.executable, "-c", "pass"))
            results.add("`sandctl exec` beside a watcher", ours, "ms", "docker exec", theirs)
            results.add("Starting Python", starting, "ms")
            ours, theirs = _ms((*own, "list"), ("docker", "ps"))
            results.add("`sandctl list` beside a watcher", ours, "ms", "docker ps", theirs)
            for command in ("status", "reconcile"):
                results.add(f"`sandctl {command}` beside a watcher", _ms((*own, command))[0], "ms")
