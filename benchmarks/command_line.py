"""The whole process of each command that agents call, beside Docker's own."""

import json
import subprocess
import sys
from pathlib import Path

from bench import Results, instance, median_ms

PROGRAM = str(Path(sys.executable).with_name("sandctl"))
IMPORTS = "import sandctl.cli.main, sandctl.api.routing, sandctl.engine.docker.adapter"


def _ms(*command: str) -> float:
    return median_ms(lambda: subprocess.run(command, check=True, capture_output=True), 40)


def measure(results: Results) -> None:
    with instance() as one:
        own = (PROGRAM, "-c", str(one.path))
        one.run("reconcile")
        name = json.loads(subprocess.check_output([*own, "list", "--json"]))["containers"][0]["containerName"]
        theirs = _ms("docker", "exec", name, "true")
        results.add(
            "`sandctl exec` with no watcher", _ms(*own, "exec", "--", "true"), "ms", "docker exec", theirs
        )
        results.add("Starting Python", _ms(sys.executable, "-c", "pass"), "ms")
        results.add(
            "Importing what a command with no watcher needs", _ms(sys.executable, "-c", IMPORTS), "ms"
        )
        with one.watcher():
            results.add(
                "`sandctl exec` beside a watcher",
                _ms(*own, "exec", "--", "true"),
                "ms",
                "docker exec",
                theirs,
            )
            results.add(
                "`sandctl list` beside a watcher", _ms(*own, "list"), "ms", "docker ps", _ms("docker", "ps")
            )
            for command in ("status", "reconcile"):
                results.add(f"`sandctl {command}` beside a watcher", _ms(*own, command), "ms")
