"""An Inspect eval beside Inspect's own Docker provider. That needs Docker 24 and `docker compose`."""

import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from bench import IMAGE, Instance, Results, instance, seconds

SAMPLES, EVALS = 20, 3
TASK = Path(__file__).parent.parent / "tests/frameworks/eval_task.py"
# What Inspect writes for itself, with an image that is here already.
SERVICE = {
    "image": IMAGE,
    "x-local": True,
    "command": "tail -f /dev/null",
    "working_dir": "/tmp",
    "init": True,
    "network_mode": "none",
    "stop_grace_period": "1s",
}


def _eval_seconds(one: Instance, sandbox: str) -> float:
    """Of the whole command, with Inspect's own start and the clean-up."""
    at_once = (f"--max-{what}={SAMPLES}" for what in ("samples", "connections", "sandboxes"))
    command = [
        sys.executable,
        "-m",
        "inspect_ai._cli.main",
        "eval",
        TASK.name,
        f"-Tsamples={SAMPLES}",
        *at_once,
    ]
    command += ["--display=none", "--log-format=json", f"--sandbox={sandbox}"]
    took = seconds(lambda: subprocess.run(command, cwd=one.folder, check=True, capture_output=True))
    [log] = one.folder.glob("logs/*.json")
    scores = [sample["scores"]["includes"]["value"] for sample in json.loads(log.read_text())["samples"]]
    assert scores == ["C"] * SAMPLES, scores
    log.unlink()
    return took


def measure(results: Results) -> None:
    with instance() as one:
        shutil.copy(TASK, one.folder)
        (one.folder / "compose.yaml").write_text(json.dumps({"services": {"default": SERVICE}}))
        kinds = f"sandctl:{one.path}", "docker:compose.yaml", "local"
        rounds = [[_eval_seconds(one, sandbox) for sandbox in kinds] for _ in range(EVALS)]
        ours, theirs, unsandboxed = map(statistics.median, zip(*rounds, strict=True))
        results.add(f"An Inspect eval of {SAMPLES} samples at once", ours, "s", "its Docker provider", theirs)
        results.add("The same eval with no container", unsandboxed, "s")
