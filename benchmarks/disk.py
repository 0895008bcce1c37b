"""How far work gets past `disk` before it is ended, and what the limit adds to a command."""

from functools import partial

from bench import Results, instance, median_ms
from sandctl import SandboxManager

LIMIT, TRIES = 200, 5
WORK = {
    "one huge file": "cat /dev/zero >huge",
    "a flood of empty files": "python3 -c 'import itertools\nfor n in itertools.count(): open(str(n), \"w\")'",
    "files of 50 MiB, at full speed": "n=0; while head -c 50M /dev/zero >$n; do n=$((n + 1)); done",
}


def measure(results: Results) -> None:
    for storage in ("bind", "volume"):
        with instance() as one:
            one.write({"controller": {"storage": storage}}, disk=f"{LIMIT}m")
            with SandboxManager(one.path) as manager:
                box = manager.get_or_create()
                for work, script in WORK.items():
                    overshoots = []
                    for _ in range(TRIES):
                        assert [hit.key for hit in box.exec(script, timeout=120).limits] == ["disk"]
                        overshoots.append((box.usage().disk or 0) / 2**20 - LIMIT)
                        box.exec("find . -mindepth 1 -delete")
                    results.add(f"worst overshoot with {storage}: {work}", max(overshoots), "MiB")
                limited = median_ms(partial(box.exec, "echo hello"), 500)
                one.write({"controller": {"storage": storage}})
                manager.reconcile()
                unlimited = median_ms(partial(box.exec, "echo hello"), 500)
                results.add(
                    f"a command under a limit, with {storage}", limited, "ms", "itself with none", unlimited
                )
