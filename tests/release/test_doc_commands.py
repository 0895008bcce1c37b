"""The manual's commands run as they are written, on a real engine.

In a `console` block, the text under a `$` line is its output, where `...` stands for anything. A block with a `title`
is a file to save, or a `diff` to make in one. Each line of an `sh` block must succeed, unless `NOT_RUN` says why not.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from support.engines import not_run
from support.guarded_site import granting
from support.openclaw import TOOLS, OpenClaw
from support.world import World

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
GIT = "git -c user.name=test -c user.email=test@example.org"
IN_CLUSTER = "test_the_controller_in_the_cluster_follows_its_config_map_and_outlives_its_pod"
# The start of a line, why it is not run, and the test that does the same in another way.
NOT_RUN = {
    "uv tool install .": ("it installs for the user", "test_it_works_with_only_what_it_declares"),
    "scripts/demo": ("it installs packages, and may start an engine", None),
    "scripts/test": ("it is what runs this test", None),
    ".venv/bin/pip install": ("it changes the environment that the tests run in", None),
    "scripts/with-engine python benchmarks/run.py": ("a benchmark needs the machine to itself", None),
    ".venv/bin/python benchmarks/chart.py": ("it needs the benchmarks' results", None),
    "claude mcp add": (
        "it needs Claude Code on the host",
        "test_an_agent_on_the_host_works_in_one_sandbox_under_its_tool_policy",
    ),
    "sandctl images build claude": (
        "it would replace the user's own image",
        "test_each_option_reaches_the_image_that_it_bears_on_and_moves_no_parents_tag",
    ),
    "sandctl images build controller": ("it takes minutes", IN_CLUSTER),
    "docker push": ("it needs a registry", None),
    "kubectl": ("it needs a cluster that can pull from that registry", IN_CLUSTER),
}


def blocks(page):
    """Each as its language, the file that it names, and its text."""
    return re.findall(r'^```(\w*)(?: title="(.*)")?\n((?s:.*?))^```', PAGES[page].read_text(), re.M)


def shell_lines(page):
    return [line for kind, _, text in blocks(page) if kind == "sh" for line in text.splitlines()]


def lines_to_run(page):
    return [line for line in shell_lines(page) if not line.startswith(tuple(NOT_RUN))]


def first_policy(page):
    return yaml.safe_load(next(text for kind, _, text in blocks(page) if kind == "yaml"))


class Reader:
    """Someone who types what a page says."""

    def __init__(self, world):
        self.world, self.folder = world, world.folder
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SANDCTL_IMAGE": world.outside.base,
        }
        self.instead = {}

    def type(self, line):
        for written, meant in self.instead.items():
            line = line.replace(written, meant)
        where = self.world.folder.parent / "where"
        ran = subprocess.run(
            ["bash", "-o", "pipefail", "-c", f"trap 'pwd >{where}' EXIT\n{line}"],
            cwd=self.folder,
            env=os.environ | self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
            check=False,
        )
        assert (ran.returncode != 0) == line.endswith("# fails"), f"$ {line}\n{ran.stdout}"
        self.folder = Path(where.read_text().strip())
        if line.startswith("sandctl init"):
            # The engine may be the user's own, so their `sandctl-base:latest` is neither used nor made.
            self.edit("sandctl.yaml", "sandctl-base:latest", self.world.outside.base)
        return ran.stdout

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert text.count(old) == 1, f"{old!r} in {text}"
        (self.folder / name).write_text(text.replace(old, new))

    def check(self, session):
        for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.M):
            pattern = re.sub(r"(?m)^\\\.\\\.\\\.\\\n", "(.*\n)?", re.escape(shown)).replace(r"\.\.\.", ".*")
            printed = self.type(line)
            assert re.fullmatch(pattern, printed, re.S), f"$ {line}\n{printed}\nThe page shows:\n{shown}"

    def follow(self, page):
        for kind, name, text in blocks(page):
            if kind == "console":
                self.check(text)
            elif kind == "diff":
                old, new = ("".join(re.findall(rf"^[ {sign}](.*\n)", text, re.M)) for sign in "-+")
                self.edit(name, old, new)
            elif name:
                (self.folder / name).write_text(text)
            elif kind == "sh":
                for line in filter(lines_to_run(page).__contains__, text.splitlines()):
                    self.type(line)


@pytest.fixture
def reader(real_world):
    yield Reader(real_world)
    # The pages choose their own names for instances.
    for found in real_world.folder.parent.rglob("instance.json"):
        real_world.also_clean.append(other := World(real_world.folder, real_world.engine, real_world.outside))
        other.state = found.parent


def test_the_tutorial_runs_as_written_and_prints_what_it_shows(reader):
    reader.follow("tutorial")


# Each of these gives the reader what its page takes for granted. After the `yield`, it checks what the page did.


def in_a_project(reader, request):
    reader.type(f"git init -q && {GIT} commit -q --allow-empty -m first")
    yield


def with_an_agent(reader, request):
    reader.world.write(
        {"work": {}}, {"audit": {"commands": True}, "stateDir": "state"}, workspaceRoot="files"
    )
    reader.variables |= {"STATE": "state", "ROOT": "files", "BACKUP": "backup.tar"}
    reader.type("sandctl exec true")
    yield


def after_an_edit(reader, request):
    reader.world.apply()
    reader.world.apply(docker={"env": {"LOG": "debug"}})
    yield
    assert reader.type("sandctl exec -- sh -c 'echo LOG=$LOG'").endswith("LOG=\n")


def with_a_template_and_a_chat(reader, request):
    reader.world.path.write_text(yaml.safe_dump(first_policy("storage")))
    reader.type("(mkdir -p template/src && cd template && git init -q && echo pass >src/app.py)")
    reader.type("sandctl exec --user user123 --chat chat456 touch kept")
    yield
    assert (reader.folder / "template/src/app.py").read_text() == "pass\n# reviewed\n"
    assert "kept" in reader.type("sandctl exec --user user123 --chat chat456 ls")
    assert "notes.txt" in reader.type("sandctl exec --session third-try ls")


def with_a_git_server(reader, request):
    api = request.getfixturevalue("api")
    served = api.folder / "team/app.git"
    reader.type(f"git init -q source && {GIT} -C source commit -q --allow-empty -m first")
    reader.type(f"git clone -q --bare source {served} && git -C {served} update-server-info")
    reader.world.write(**granting(api, variable="GH_TOKEN"))
    reader.instead["git.example.org"] = api.host
    # The proxy must run in this process, where that name leads to the test's server.
    with reader.world.watching():
        yield


def with_a_task(reader, request):
    task = (ROOT / "tests/frameworks/eval_task.py").read_text()
    (reader.folder / "task.py").write_text(task.replace("samples=20", "samples=1"))
    (reader.folder / "policy.yaml").write_text(reader.world.policy())
    reader.variables |= dict.fromkeys(
        ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), "unusable://"
    )
    reader.variables["INSPECT_LOG_FORMAT"] = "json"
    yield
    (log,) = reader.folder.glob("logs/*.json")
    assert yaml.safe_load(log.read_text())["samples"][0]["scores"]["includes"]["value"] == "C"


SCENES = {
    "README": in_a_project,
    "commands": with_an_agent,
    "credentials": with_a_git_server,
    "frameworks": with_a_task,
    "operating": with_an_agent,
    "policy": in_a_project,
    "rollouts": after_an_edit,
    "storage": with_a_template_and_a_chat,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", SCENES)
def test_a_pages_commands_run(page, reader, request):
    with contextmanager(SCENES[page])(reader, request):
        reader.follow(page)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_openclaw_pages_commands_run(real, tmp_path, request):
    if not (TOOLS and shutil.which("docker")):
        not_run("it needs the docker command, and REAL_OPENCLAW as `scripts/openclaw up` prints it")
    claw = OpenClaw(tmp_path / "home", real.address, real.base)
    request.addfinalizer(claw.clean)
    source = [f"PYTHONPATH={ROOT}/controller:{ROOT}/desired_state"]
    for line in lines_to_run("openclaw"):
        # Some ask first, so each gets a terminal on which the answer is yes.
        typed = f"echo y | script -qec {shlex.quote(line.replace('sandctl-base', real.base))} /dev/null"
        ran = claw.attempt("sh", "-c", typed, env=source)
        assert ran.returncode == 0, f"$ {line}\n{ran.stdout}{ran.stderr}"
        assert (claw.state / "extensions/sandctl").exists() == ("uninstall" not in line)


def test_no_example_goes_unrun():
    def has_commands(page):
        return lines_to_run(page) or any(kind == "console" or name for kind, name, _ in blocks(page))

    assert set(filter(has_commands, PAGES)) == {*SCENES, "tutorial", "openclaw"}
    # test_docs.py takes the policies and programs. Text is for diagrams and output.
    known = {"sh", "console", "diff", "yaml", "json5", "python", "text"}
    assert [(page, kind) for page in PAGES for kind, _, _ in blocks(page) if kind not in known] == []


def test_each_excuse_is_still_needed_and_names_a_real_test():
    lines = [line for page in PAGES for line in shell_lines(page)]
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for start, (_, test) in NOT_RUN.items():
        assert any(line.startswith(start) for line in lines), start
        assert test is None or f"def {test}(" in tests, test
