"""100 sandboxes, beside Docker Compose and the engine's own API. COMPOSE names Compose's command."""

import json
import os
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from bench import (
    IMAGE,
    TMPFS,
    Instance,
    Raw,
    Results,
    cpu_seconds,
    instance,
    median_ms,
    resident_mib,
    seconds,
    until,
    until_converged,
)
from sandctl.reconcile.survey import survey_active
from sandctl.service.controller import Controller
from sandctl.service.logs import LogReporter
from sandctl.service.policy_source import PolicySource

SIZE = 100
IDLE_FOR = 125  # two resyncs


def _compose(folder: Path, raw: Raw) -> dict[str, float]:
    command = [
        *shlex.split(os.environ.get("COMPOSE", "docker compose")),
        "-f",
        str(folder / "compose.json"),
        "-p",
        "sandctl-bench",
    ]
    volumes = [raw.volumes() for _ in range(SIZE)]

    def up(edit: str, memory: str) -> None:
        service = {
            "image": IMAGE,
            "entrypoint": ["sleep", "infinity"],
            "user": "1000:1000",
            "network_mode": "none",
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "init": True,
            "read_only": True,
            "tmpfs": TMPFS,
            "mem_limit": memory,
            "cpus": 1,
            "pids_limit": 1024,
            "environment": {"EDIT": edit},
        }
        services = {f"s{n}": service | {"volumes": own} for n, own in enumerate(volumes)}
        (folder / "compose.json").write_text(json.dumps({"services": services}))
        subprocess.run([*command, "up", "--detach"], check=True, capture_output=True)

    try:
        return {
            "up": seconds(lambda: up("0", "2g")),
            "same": median_ms(lambda: up("0", "2g"), 9),
            "edit": seconds(lambda: up("1", "2g")),
            "memory": seconds(lambda: up("1", "3g")),
        }
    finally:
        subprocess.run([*command, "down", "--timeout", "0"], check=False, capture_output=True)


def _write(one: Instance, edit: str, memory: str) -> None:
    one.write(
        scope="session",
        sessions=[f"s{n}" for n in range(SIZE)],
        docker={"env": {"EDIT": edit}, "memory": memory},
    )


def measure(results: Results) -> None:
    with instance() as one, closing(Raw(one.folder)) as raw:
        compose = _compose(one.folder, raw)
        with ThreadPoolExecutor(4) as pool:
            by_api = seconds(lambda: list(pool.map(lambda _: raw.start(), range(SIZE))))
        raw.close()
        _write(one, "0", "2g")
        ours = seconds(lambda: one.run("reconcile"))
        results.add(f"{SIZE} sandboxes from nothing", ours, "s", "Compose up", compose["up"])
        results.add(f"{SIZE} sandboxes from nothing", ours, "s", "the raw API, 4 threads", by_api)
        quiet = median_ms(lambda: one.run("reconcile"), 9)
        results.add("`sandctl reconcile` with nothing to do", quiet, "ms", "Compose up", compose["same"])
        source = PolicySource(str(one.path))
        with Controller(source, source.locate(), LogReporter("library"), writable=True) as controller:
            targets = controller.state.applied.current().targets
            survey = median_ms(lambda: survey_active(controller.context, targets, (), watching=True), 20)
            engine, own = controller.context.engine, {"sandctl.instance": controller.state.instance.id}
            results.add(
                f"The engine's listing of the {SIZE}", median_ms(lambda: engine.containers(own), 9), "ms"
            )
            ids = [container.id for container in engine.containers(own)]
            results.add("Inspecting each in turn", median_ms(lambda: list(map(engine.inspect, ids)), 9), "ms")
        results.add("The watcher's resync", survey, "ms", "Compose up", compose["same"])
        with one.watcher() as watcher:
            quiet = median_ms(lambda: one.run("reconcile"), 9)
            results.add("`sandctl reconcile` beside a watcher", quiet, "ms", "Compose up", compose["same"])
            _watched(results, one, watcher, compose)


def _watched(
    results: Results, one: Instance, watcher: "subprocess.Popen[bytes]", compose: dict[str, float]
) -> None:
    def until_served(edit: str, memory: str) -> None:
        _write(one, edit, memory)
        until_converged(watcher)

    took = seconds(lambda: until_served("1", "2g"))
    results.add(
        f"Saved edit until {SIZE} serve it, and the old ones are gone",
        took,
        "s",
        "Compose up",
        compose["edit"],
    )
    time.sleep(2)
    took = seconds(lambda: until_served("1", "3g"))
    results.add(f"A memory change for {SIZE}", took, "s", "Compose up", compose["memory"])
    until(
        lambda: (
            subprocess.run(one.command("plan", "--exit-code"), capture_output=True, check=False).returncode
            == 0
        )
    )
    before = cpu_seconds(watcher.pid)
    time.sleep(IDLE_FOR)
    results.add(
        "The idle watcher's share of a core", (cpu_seconds(watcher.pid) - before) / IDLE_FOR * 100, "%"
    )
    results.add("The idle watcher's memory", resident_mib(watcher.pid), "MiB")
