"""From asking for a new session to its first output; and from an edit to a busy sandbox serving it."""

import itertools
import statistics
import time
from contextlib import closing

from llm_sandbox import SandboxSession
from llm_sandbox.pool import PoolConfig, create_pool_manager

from bench import LLM_SANDBOX, Raw, Results, instance, seconds, until
from sandctl import SandboxManager

RUNS = 15
# So that what the last run left the engine to do is over.
REST = 0.7


def _median_ms(times: list[float]) -> float:
    return statistics.median(times[1:]) * 1000


def _llm_sandbox_ms(**options: object) -> float:
    times = []
    for _ in range(RUNS):
        time.sleep(REST)
        began = time.perf_counter()
        with SandboxSession(**options) as session:
            assert session.execute_command("echo hello").exit_code == 0
            times.append(time.perf_counter() - began)
    return _median_ms(times)


def measure(results: Results) -> None:
    names = map(str, itertools.count())
    with instance() as one, closing(Raw(one.folder)) as raw:
        one.write(scope="session")
        with SandboxManager(one.path) as manager:

            def first_output() -> None:
                assert manager.get_or_create(session=next(names)).exec(["echo", "hello"]).stdout == "hello\n"

            def raw_first_output() -> None:
                raw.api.exec_start(raw.api.exec_create(raw.start(), ["echo", "hello"]))

            cold, raw_cold, warm = list[float](), list[float](), list[float]()
            for _, (times, action) in itertools.product(
                range(RUNS), ((cold, first_output), (raw_cold, raw_first_output))
            ):
                time.sleep(REST / 2)
                times.append(seconds(action))
            results.add(
                "New session to first output, no pool",
                _median_ms(cold),
                "ms",
                "raw create, start and exec",
                _median_ms(raw_cold),
            )
            one.write(scope="session", pool=2)
            for _ in range(RUNS):
                until(lambda: sum(i.is_spare and i.running for i in manager.list(spares=True)) == 2, 0.1)
                time.sleep(REST)
                warm.append(seconds(first_output))
    work = "New session to first output, from the pool"
    results.add(work, _median_ms(warm), "ms", "llm-sandbox, cold", _llm_sandbox_ms(**LLM_SANDBOX))
    with create_pool_manager(config=PoolConfig(min_pool_size=2, max_pool_size=2), **LLM_SANDBOX) as pool:
        theirs = _llm_sandbox_ms(pool=pool, workdir="/tmp")
    results.add(work, _median_ms(warm), "ms", "llm-sandbox's pool, which reuses containers", theirs)
    _busy_edit(results)


def _busy_edit(results: Results) -> None:
    with instance() as one, closing(Raw(one.folder)) as raw, SandboxManager(one.path) as manager:
        box, ours, theirs = manager.get_or_create(), [], []
        for edit in map(str, range(RUNS)):
            with box.stream(["sleep", "600"]):
                began = time.perf_counter()
                one.write(docker={"env": {"EDIT": edit}})
                until(lambda edit=edit: box.exec(["printenv", "EDIT"]).stdout.strip() == edit)
                ours.append(time.perf_counter() - began)
            until(lambda: manager.list()[0].state == "running" and not manager.plan()["actions"], 0.1)
            time.sleep(REST)
            theirs.append(seconds(raw.start))
    results.add(
        "Saved edit until one busy sandbox serves it",
        _median_ms(ours),
        "ms",
        "raw create and start",
        _median_ms(theirs),
    )
