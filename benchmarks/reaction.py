"""From a saved edit to the watcher's first act on it, and to the engine's word that it is done."""

import json
import statistics
import subprocess
import time

import docker

from bench import Results, instance

EDITS = 30


def measure(results: Results) -> None:
    with instance() as one:
        one.run("reconcile")
        events = docker.from_env().api.events(decode=True, filters={"event": "update"})
        watcher = subprocess.Popen(one.command("watch", "--log-format", "json"), stderr=subprocess.PIPE)
        log = map(json.loads, watcher.stderr or ())
        acting, done = [], []
        try:
            for edit in range(EDITS):
                next(line for line in log if line["event"] == "converged")
                time.sleep(0.3)
                saved = time.time()
                one.write(docker={"memory": f"{3000 + edit}m"})
                next(line for line in log if line["event"] == "applying")
                acting.append(time.time() - saved)
                done.append(next(events)["timeNano"] / 1e9 - saved)
        finally:
            events.close()
            watcher.terminate()
            watcher.wait()
    results.add("Saved edit until the watcher acts, median", statistics.median(acting) * 1000, "ms")
    results.add("Saved edit until the watcher acts, slowest", max(acting) * 1000, "ms")
    results.add(
        "Saved edit until a new memory limit is in force, median", statistics.median(done) * 1000, "ms"
    )
