"""What the benchmarks share: a throwaway instance, timing, and the table of results."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import docker

IMAGE = "sandctl-base:latest"
TMPFS = ["/tmp", "/var/tmp", "/run"]
MOUNTS = {"workspace": "/workspace", "home": "/home/sandbox", "sockets": "/run/sandctl:ro"}
HARDENING = {
    "network_mode": "none",
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges"],
    "init": True,
    "mem_limit": "2g",
    "nano_cpus": 10**9,
    "pids_limit": 1024,
}
# sandctl's defaults, as far as llm-sandbox runs under them: it needs a writable root.
LLM_SANDBOX = {
    "image": IMAGE,
    "skip_environment_setup": True,
    "keep_template": True,
    "workdir": "/tmp",
    "runtime_configs": {"user": "1000:1000", **HARDENING},
}


@dataclass
class Results:
    rows: list[dict[str, Any]] = field(default_factory=list)

    def add(
        self, work: str, value: float, unit: str, peer: str | None = None, theirs: float | None = None
    ) -> None:
        """A ratio is the peer's figure over sandctl's."""
        row: dict[str, Any] = {"work": work, "sandctl": round(value, 3), "unit": unit}
        text = f"{work:<58}{value:>9.2f} {unit:<5}"
        if peer and theirs:
            row |= {"peer": peer, "theirs": round(theirs, 3), "ratio": round(theirs / value, 2)}
            text += f"{theirs / value:>7.2f}x  {peer} ({theirs:.2f} {unit})"
        self.rows.append(row)
        print(text, flush=True)


def median_ms(action: Callable[[], object], runs: int, pause: float = 0) -> float:
    action()
    times = []
    for _ in range(runs):
        time.sleep(pause)
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def medians_in_turns_ms(*actions: Callable[[], object], runs: int) -> list[float]:
    """For a close comparison, since the machine's speed drifts from one second to the next."""
    rounds = [[seconds(action) for action in actions] for _ in range(runs + 1)]
    return [statistics.median(times) * 1000 for times in zip(*rounds[1:], strict=True)]


def until(condition: Callable[[], Any], pause: float = 0.01, within: float = 600) -> Any:
    deadline = time.monotonic() + within
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark's condition never held")
        time.sleep(pause)
    return value


def resident_mib(pid: int | str = "self", field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cpu_seconds(pid: int) -> float:
    """Of all its threads, also those that have ended."""
    return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) gives it


class Instance:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "sandctl.json"

    def write(self, top: dict[str, Any] | None = None, **sandbox: Any) -> None:
        docker = {"image": IMAGE, **sandbox.pop("docker", {})}
        agents = {"defaults": {"sandbox": {"mode": "all", "docker": docker, **sandbox}}}
        self.path.write_text(json.dumps({"agents": agents, **(top or {})}))

    def command(self, *arguments: str) -> list[str]:
        return [sys.executable, "-m", "sandctl", "-c", str(self.path), *arguments]

    def run(self, *arguments: str) -> None:
        subprocess.run(self.command(*arguments), check=True, capture_output=True)

    @contextmanager
    def watcher(self) -> "Iterator[subprocess.Popen[bytes]]":
        """Once it has converged. The rest of its log is left to read."""
        with subprocess.Popen(
            self.command("watch", "--log-format", "json"), stderr=subprocess.PIPE
        ) as process:
            try:
                until_converged(process)
                yield process
            finally:
                process.terminate()


def until_converged(watcher: "subprocess.Popen[bytes]") -> None:
    next(line for line in watcher.stderr or () if json.loads(line)["event"] == "converged")


class Raw:
    """Containers like sandctl's, by the engine's API alone."""

    def __init__(self, folder: Path) -> None:
        self.api = docker.from_env(max_pool_size=16).api
        self._folder = folder
        self._made: list[str] = []

    def volumes(self) -> list[str]:
        own = tempfile.mkdtemp(dir=self._folder)
        for name in MOUNTS:
            os.mkdir(f"{own}/{name}")
        return [f"{own}/{name}:{target}" for name, target in MOUNTS.items()]

    def start(self) -> str:
        host = self.api.create_host_config(
            binds=self.volumes(), tmpfs=dict.fromkeys(TMPFS, ""), read_only=True, **HARDENING
        )
        made = self.api.create_container(
            IMAGE, entrypoint=["sleep", "infinity"], user="1000:1000", host_config=host
        )["Id"]
        self._made.append(made)
        self.api.start(made)
        return str(made)

    def close(self) -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda made: self.api.remove_container(made, force=True), self._made))
        self._made = []


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


@contextmanager
def llm_sandbox_session() -> Iterator[Any]:
    from llm_sandbox import SandboxSession

    with SandboxSession(**LLM_SANDBOX) as session:
        yield session


@contextmanager
def instance() -> Iterator[Instance]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = state = f"{folder}/state"
        made = Instance(Path(folder))
        made.write()
        try:
            yield made
        finally:
            os.environ["XDG_STATE_HOME"] = state  # an instance that was opened meanwhile has changed it
            made.run("down", "--purge", "--force", "--now")
