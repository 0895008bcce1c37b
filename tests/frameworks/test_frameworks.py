"""The frameworks' own suites and programs, each in a process of its own, from their installed packages."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.world import until

HERE = Path(__file__).parent
INSPECT = [sys.executable, "-m", "inspect_ai._cli.main"]
# They expect what deepagents no longer does, and so fail on its own local backend too.
FAIL_ON_EVERY_BACKEND = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


@pytest.fixture(autouse=True)
def no_way_out(monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        monkeypatch.setenv(name, "unusable://")


def suite(world, name, *chosen):
    """The names of the tests that failed, and how many passed."""
    shutil.copy(HERE / name, world.folder)
    options = ["asyncio_mode=auto", "asyncio_default_test_loop_scope=module"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-plugin-autoload",
        "-p",
        "asyncio",
        *(f"-o{one}" for one in options),
    ]
    ran = subprocess.run(
        [*command, *([f"{name}::{one}" for one in chosen] or [name])],
        env=os.environ | {"POLICY": str(world.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    print(ran.stdout[-20000:], ran.stderr)
    passed = re.search(r"(\d+) passed", ran.stdout)
    return set(re.findall(r"^(?:FAILED|ERROR) \S*?(\w+)(?: |$)", ran.stdout, re.M)), int(
        passed[1]
    ) if passed else 0


def test_inspects_self_check_passes_whole_under_a_policy_that_allows_root(real_world):
    real_world.write(allowUsers=["root", "inspect-ai-test-*"], docker={"readOnlyRoot": False, "capDrop": []})
    assert (suite(real_world, "inspect_self_check.py"), real_world.containers()) == ((set(), 50), [])


def test_langchains_suite_passes_but_for_what_fails_on_its_own_local_backend_too(real_world):
    real_world.write()
    assert suite(real_world, "langchain_suite.py", "TestSandctl") == (
        FAIL_ON_EVERY_BACKEND,
        86 - len(FAIL_ON_EVERY_BACKEND),
    )
    on_local = (f"TestLocal::{name}" for name in FAIL_ON_EVERY_BACKEND)
    assert suite(real_world, "langchain_suite.py", *on_local) == (FAIL_ON_EVERY_BACKEND, 0)


def start_eval(world, samples, gathered, *more):
    shutil.copy(HERE / "eval_task.py", world.folder)
    limits = [f"--max-{what}={samples}" for what in ("samples", "connections")]
    return world.python(
        *INSPECT[1:],
        "eval",
        "eval_task.py",
        f"-Tsamples={samples}",
        "--display=plain",
        "--log-format=json",
        *limits,
        *more,
        env=os.environ | {"GATHER": str(gathered)},
        stderr=subprocess.STDOUT,
        text=True,
    )


def left_behind(world):
    return [*world.containers(), *world.state.glob("slots/*"), *world.state.glob("sandboxes/*/*")]


@pytest.mark.slow
def test_an_eval_runs_twenty_samples_at_once_with_their_files_and_setup_and_leaves_nothing(real_world):
    real_world.write(scope="session", pool=2)
    out = start_eval(real_world, 20, 20, f"--sandbox=sandctl:{real_world.path}").communicate()[0]
    [log] = (json.loads(path.read_text()) for path in real_world.folder.glob("logs/*.json"))
    assert [sample["scores"]["includes"]["value"] for sample in log["samples"]] == ["C"] * 20, out
    assert (left_behind(real_world), log["status"]) == ([], "success")
    assert "spare:main" in real_world.cli("events", "--last", "1000").out


@pytest.mark.slow
def test_ctrl_c_purges_its_sandboxes_and_cleanup_purges_those_of_an_eval_that_was_killed(real_world):
    def until_begun(count):
        process = start_eval(real_world, 2, 3, "--sandbox=sandctl")
        until(
            lambda: (begun := real_world.folder / "begun").exists() and len(begun.read_text()) == count, 120
        )
        return process

    real_world.write()
    kept = real_world.manager(watch=False).get_or_create("ann", "1").key
    (interrupted := until_begun(2)).send_signal(signal.SIGINT)
    out = interrupted.communicate()[0]
    assert (real_world.running(), len(left_behind(real_world))) == ([kept], 3), out
    (killed := until_begun(4)).kill()
    killed.wait()
    assert len(real_world.running()) == 3
    cleaned = subprocess.check_output([*INSPECT, "sandbox", "cleanup", "sandctl"], cwd="/", text=True)
    assert (cleaned.count(": purged"), real_world.running(), len(left_behind(real_world))) == (2, [kept], 3)


def test_the_core_imports_neither_framework():
    names = (
        "{name.partition('.')[0] for name in sys.modules} & {'inspect_ai', 'deepagents', 'langchain_core'}"
    )
    program = (
        f"import sys, sandctl.cli.main; [getattr(sandctl, name) for name in sandctl.__all__]; print({names})"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"set()\n"
