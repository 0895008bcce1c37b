"""Commands and files over the channel, beside the engine's own ways into the same container."""

import asyncio
import filecmp
import itertools
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import docker

from bench import Results, instance, llm_sandbox_session, median_ms, resident_mib, seconds
from sandctl import AsyncSandboxManager, Sandbox, SandboxManager

GIB, SMALL_FILES = 2**30, 50_000
ECHO = ["echo", "hello"]
FLOOR = f"""
import statistics, subprocess, timeit
print(1000 * statistics.median(timeit.repeat(lambda: subprocess.run({ECHO}, capture_output=True), number=1, repeat=500)))
"""


def measure(results: Results) -> None:
    with instance() as one, SandboxManager(one.path) as manager:
        box = manager.get_or_create()
        container = docker.from_env().containers.get(box.name)
        resident = _resident_pid(container.id)

        def echo() -> None:
            assert box.exec(ECHO).stdout == "hello\n"

        ours = median_ms(echo, 500)
        by_cli = ["docker", "exec", box.name, *ECHO]
        with llm_sandbox_session() as session:
            for peer, action in {
                "docker-py exec_run": lambda: container.exec_run(ECHO),
                "docker exec": lambda: subprocess.run(by_cli, check=True, capture_output=True),
                "llm-sandbox": lambda: session.execute_command("echo hello"),
            }.items():
                results.add("A trivial command", ours, "ms", peer, median_ms(action, 40))
        results.add(
            "Starting that program from Python in the sandbox",
            float(box.exec(["python3", "-c", FLOOR]).stdout),
            "ms",
        )
        # As an agent's commands come: the stream is tried first, and the processor has gone idle.
        theirs = median_ms(lambda: container.exec_run(ECHO), 10, pause=1.1)
        results.add(
            "A trivial command after a second's silence",
            median_ms(echo, 10, pause=1.1),
            "ms",
            "docker-py exec_run",
            theirs,
        )

        box.write_file("small", os.urandom(1024))
        theirs = median_ms(lambda: b"".join(container.get_archive("/workspace/small")[0]), 40)
        results.add(
            "Reading 1 KiB",
            median_ms(lambda: box.read_file("small"), 500),
            "ms",
            "get_archive",
            theirs,
        )
        results.add("The resident program", resident_mib(resident), "MiB")
        _large(results, box, one.folder, resident)
        _copies(results, box, one.folder)
        _spawns(results, box)
        results.add("A warm get_or_create", median_ms(manager.get_or_create, 500), "ms")
    with instance() as one:
        one.write(docker={"pidsLimit": 4096})
        results.add("Threads with 1,000 async commands at once", asyncio.run(_most_threads(one.path)), "")


def _resident_pid(container_id: str) -> int:
    """As this process sees it. An engine in a PID namespace of its own would give another number."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            if (process / "comm").read_text() == "sandctl\n" and container_id in (
                process / "cgroup"
            ).read_text():
                return int(process.name)
    raise LookupError("the sandbox's own program is not running on this machine")


async def _most_threads(policy: Path) -> int:
    async with AsyncSandboxManager(policy) as manager:
        box, most = await manager.get_or_create(), 0
        commands = asyncio.gather(*(box.exec(["sleep", "10"]) for _ in range(1000)))
        while not commands.done():
            most = max(most, len(os.listdir("/proc/self/task")))
            await asyncio.sleep(0.02)
        assert not any(result.exit_code for result in commands.result())
        return most


def _spawns(results: Results, box: Sandbox) -> None:
    """A sandbox keeps the records of 50 processes that have ended, so each later one also drops the oldest."""
    times = []
    for _ in range(120):
        times.append(seconds(lambda: box.spawn(["true"])) * 1000)
        time.sleep(0.05)
    early, late = statistics.median(times[5:45]), statistics.median(times[80:])
    results.add("`spawn`, past 50 records", late, "ms", "itself, with fewer", early)


def _copies(results: Results, box: Sandbox, folder: Path) -> None:
    """Each side takes turns, to a new name, and the best of three counts: the disk's own pauses are long."""
    for number in range(SMALL_FILES):
        (parent := folder / f"small/{number // 100}").mkdir(parents=True, exist_ok=True)
        (parent / str(number)).write_bytes(os.urandom(1024))

    def best(*copies: Callable[[], object], then: Callable[[], object]) -> list[float]:
        times: list[list[float]] = [[] for _ in copies]
        for _, (own, copy) in itertools.product(range(3), zip(times, copies, strict=True)):
            os.sync()
            own.append(seconds(copy))
            then()
        return list(map(min, times))

    mounts = docker.from_env().containers.get(box.name).attrs["Mounts"]
    workspace = next(mount["Source"] for mount in mounts if mount["Destination"] == "/workspace")

    def remove(path: object) -> None:
        """From the host, since what Docker copies in is root's."""
        subprocess.run(["rm", "-r", str(path)], check=True)

    def by_docker(*ends: object) -> None:
        subprocess.run(["docker", "cp", *map(str, ends)], check=True, capture_output=True)

    for work, name in (("1 GiB", "large"), (f"{SMALL_FILES:,} small files", "small")):
        source, out = folder / name, folder / "out"
        ours, theirs = best(
            partial(box.copy_to, source, "in"),
            partial(by_docker, source, f"{box.name}:/workspace/in"),
            then=partial(remove, f"{workspace}/in"),
        )
        results.add(f"Copying {work} in", ours, "s", "docker cp", theirs)
        box.copy_to(source, "in")
        ours, theirs = best(
            partial(box.copy_from, "in", out),
            partial(by_docker, f"{box.name}:/workspace/in", out),
            then=partial(remove, out),
        )
        results.add(f"Copying {work} out", ours, "s", "docker cp", theirs)
        box.remove_file("in", recursive=True)


def _large(results: Results, box: Sandbox, folder: Path, resident: int) -> None:
    source, back = folder / "large", folder / "back"
    with source.open("wb") as file:
        file.writelines(os.urandom(2**20) for _ in range(1024))

    def stream_out() -> None:
        assert sum(len(piece.data) for piece in box.stream(["cat", "large"])) == GIB

    def stream_in() -> None:
        with source.open("rb") as file:
            assert int(box.exec(["wc", "-c"], stdin=file).stdout) == GIB

    transfers: dict[str, Callable[[], object]] = {
        "copy_to": lambda: box.copy_to(source, "large"),
        "copy_from": lambda: box.copy_from("large", back),
        "stdin": stream_in,
        "stdout": stream_out,
    }
    for name, transfer in transfers.items():
        sides: dict[str, int | str] = {"caller": "self", "resident program": resident}
        for pid in sides.values():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before, began = {side: resident_mib(pid) for side, pid in sides.items()}, time.perf_counter()
        transfer()
        results.add(f"1 GiB by {name}", 1024 / (time.perf_counter() - began), "MiB/s")
        for side, pid in sides.items():
            results.add(
                f"1 GiB by {name}: peak growth of the {side}",
                resident_mib(pid, "VmHWM") - before[side],
                "MiB",
            )
    assert filecmp.cmp(source, back, shallow=False)
