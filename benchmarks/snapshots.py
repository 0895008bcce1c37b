"""Snapshots of a real tree, made of installed packages, beside `cp -a`, restic and a shadow git repository."""

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from bench import Instance, Results, instance, seconds
from sandctl import SandboxManager

FILES, EDITS, EDITED_FILES, TIMES_THE_FILES = 14_000, 5, 10, 10
# A small process goes between, since a child starts with its parent's peak.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=2)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _run(*command: object, **env: str) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=os.environ | env)


def _timed(action: Callable[[], object]) -> float:
    """Each starts with nothing waiting to be written."""
    os.sync()
    return seconds(action)


def _mib(path: Path) -> float:
    return sum(one.stat().st_size for one in (path, *path.rglob("*")) if one.is_file()) / 2**20


def _peers(folder: Path, tree: Path) -> dict[str, tuple[Callable[[], None], Path]]:
    def git() -> None:
        shadow = ("git", "--git-dir", folder / "git", "--work-tree", tree, "-c", "gc.auto=0")
        _run(*shadow, "add", "--all", "--force")
        _run(*shadow, "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-qm", "snapshot")

    _run("git", "init", "--bare", folder / "git")
    peers: dict[str, tuple[Callable[[], None], Path]] = {"git": (git, folder / "git")}
    if shutil.which("restic"):
        restic = partial(
            _run, "restic", "-r", folder / "restic", "--cache-dir", folder / "cache", RESTIC_PASSWORD="x"
        )
        restic("init")
        peers["restic"] = partial(restic, "backup", tree), folder / "restic"
    else:
        print("restic is not installed, so it is not compared")
    return peers


def _against_peers(results: Results, one: Instance, tree: Path) -> None:
    peers = _peers(one.folder, tree)
    with SandboxManager(one.path, watch=False) as manager:
        box = manager.get_or_create()
        first = _timed(partial(box.snapshot, "first"))
        results.add(
            "the first snapshot",
            first,
            "s",
            "cp -a",
            _timed(partial(_run, "cp", "-a", tree, one.folder / "copy")),
        )
        for name, (take, store) in peers.items():
            results.add("the first snapshot", first, "s", name, _timed(take))
            results.add(
                f"its size, where {name}'s is {_mib(store):.0f}", box.usage().snapshots_size / 2**20, "MiB"
            )
        command = partial(one.run, "snapshot", "create")
        ways = {"library": box.snapshot, "command": command, "command beside a watcher": command}
        times: dict[str, list[float]] = {name: [] for name in (*ways, *peers)}
        sources, before = sorted(tree.rglob("*.py")), box.usage().snapshots_size
        for number in range(EDITS):
            for way, take in ways.items():
                for path in sources[number :: len(sources) // EDITED_FILES][:EDITED_FILES]:
                    path.write_bytes(path.read_bytes() + b"# edited\n")
                with one.watcher() if "watcher" in way else nullcontext():
                    one.run("list")  # which starts the watcher's command server
                    times[way].append(_timed(take))
            for name, (take, _) in peers.items():
                times[name].append(_timed(take))
        for way in ways:
            for name in peers:
                work = f"a snapshot after a small edit, from the {way}"
                results.add(work, statistics.median(times[way]), "s", name, statistics.median(times[name]))
        results.add(
            "what each such snapshot adds",
            (box.usage().snapshots_size - before) / EDITS / len(ways) / 2**20,
            "MiB",
        )
        results.add("a restore of those files", _timed(partial(box.restore, "first")), "s")
        box.exec("find . -mindepth 1 -delete")
        results.add("a restore of everything", _timed(partial(box.restore, "first")), "s")


def _peak_mib(one: Instance, *arguments: str) -> float:
    return (
        int(
            subprocess.check_output(
                [sys.executable, "-c", PEAK, *one.command(*arguments)], stderr=subprocess.DEVNULL
            )
        )
        / 1024
    )


def _memory(results: Results, one: Instance, tree: Path) -> None:
    """Each copy of a file has only its start, and a line of its own, so that no two are alike."""
    one.write()
    one.run("start")
    [workspace] = one.folder.glob("state/sandctl/*/sandboxes/*/*/workspace")
    files = [path for path in tree.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            start = file.read(2048)
        for number in range(TIMES_THE_FILES):
            (copy := workspace / str(number) / path.relative_to(tree)).parent.mkdir(
                parents=True, exist_ok=True
            )
            copy.write_bytes(start + os.fsencode(copy))
    archive, count = str(one.folder / "all.tar"), len(files) * TIMES_THE_FILES

    def measure(*command: str) -> None:
        results.add(
            f"peak memory of `{' '.join(command[:2]).removesuffix(archive).strip()}` on {count:,} files",
            _peak_mib(one, *command),
            "MiB",
        )

    measure("snapshot", "create", "--name", "many")
    measure("export", archive)
    for number in range(TIMES_THE_FILES):
        shutil.rmtree(workspace / str(number))
    measure("snapshot", "restore", "many", "--force")
    measure("import", archive, "--force")
    measure("snapshot", "rm", "many")


def _packages() -> Iterator[Path]:
    """Enough of them to hold `FILES`, those with the largest files first, however many are installed."""
    folders = filter(Path.is_dir, Path(sysconfig.get_path("purelib")).iterdir())
    counts = {folder: sum(path.is_file() for path in folder.rglob("*")) for folder in folders}
    left = FILES
    for folder in sorted(counts, key=lambda folder: -_mib(folder) / max(counts[folder], 1)):
        if counts[folder] <= left:
            left -= counts[folder]
            yield folder


def measure(results: Results) -> None:
    with instance() as one:
        (tree := one.folder / "tree").mkdir()
        _run("cp", "-a", *_packages(), tree)
        if os.geteuid() == 0:
            _run("chown", "-hR", "1000:1000", tree)
        results.add(
            f"the tree, of {sum(path.is_file() for path in tree.rglob('*')):,} files", _mib(tree), "MiB"
        )
        defaults = {"workspace": str(tree), "sandbox": {"mode": "all", "workspaceAccess": "rw"}}
        one.write({"agents": {"defaults": defaults}})
        _against_peers(results, one, tree)
        _memory(results, one, tree)
