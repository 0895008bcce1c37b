"""The manual is true: its policies load, its programs run, and what it names exists.

test_doc_commands.py runs its shell commands.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from sandctl.cli.main import build_app
from support.cli import sandctl

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEAM = "controller: {name: test}\nagents: {defaults: {sandbox: {mode: all}}}"


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
    ]


def example_policies():
    (config_map,) = yaml.safe_load_all((ROOT / "examples/kubernetes/policy.yaml").read_text())
    return [pytest.param(config_map["data"]["sandctl.yaml"], id="config-map")]


def test_the_reference_is_the_schemas():
    page = runpy.run_path(str(ROOT / "scripts/reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == page, (
        "run: python scripts/reference.py >docs/reference.md"
    )


@pytest.mark.parametrize("text", blocks("yaml") + example_policies())
def test_each_policy_is_valid(text, project, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "a token")
    monkeypatch.setenv("CHAT_KEY", "a-key-of-the-tests")
    (Path.home() / ".openclaw").mkdir()
    (Path.home() / ".openclaw/openclaw.json").write_text("{}")
    for folder in ("image", "template", ".git/hooks"):
        (project / folder).mkdir(parents=True)
    (project / "image/Dockerfile").write_text("FROM sandctl-base")
    (project / "sandctl.yaml").write_text(text)
    assert sandctl("validate", "--json").json["errors"] == []


@pytest.mark.parametrize("text", blocks("json5"))
def test_each_openclaw_file_is_valid(text):
    (Path.home() / ".openclaw").mkdir()
    (Path.home() / ".openclaw/openclaw.json").write_text(text)
    assert sandctl("validate", "--json").json["errors"] == []


@pytest.mark.parametrize(
    "path", [*ROOT.glob("examples/*/sandctl.yaml"), ROOT / "examples/team.yaml"], ids=lambda p: p.parent.name
)
def test_each_example_is_valid(path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-of-the-tests")
    assert sandctl("validate", "-c", path, "--json").json["errors"] == []


@pytest.mark.parametrize("text", blocks("python"))
def test_each_program_runs(text, real_world, monkeypatch):
    monkeypatch.setenv(
        "SANDCTL_IMAGE", real_world.outside.data if "run_code" in text else real_world.outside.base
    )
    real_world.path.write_text(TEAM)
    ran = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stderr, len(real_world.containers()) > 0) == (0, "", True)


def test_the_readmes_plan_is_what_its_edit_gives(world, monkeypatch):
    readme = (ROOT / "README.md").read_text()
    after, shown = (re.search(rf"^```{kind}\n(.*?)^```", readme, re.M | re.S)[1] for kind in ("yaml", "text"))
    monkeypatch.setenv("SANDCTL_IMAGE", world.outside.base)
    world.state = world.state.with_name("team")
    before = after.replace("4g", "2g").replace("id: review", "id: old").replace("[api.example.org]", "[]")
    world.path.write_text(before.replace("debug", "info"))
    assert sandctl("reconcile").code == 0
    world.path.write_text(after)
    with world.busy("agent:work"):
        assert sandctl("plan").out == shown


def test_each_command_line_that_is_shown_parses():
    root = typer.main.get_command(build_app())
    commands = {
        f"{name} {step}".strip(): command
        for name, top in root.commands.items()
        for step, command in {"": top, **getattr(top, "commands", {})}.items()
        if not command.hidden
    }
    helps = [command.help for command in commands.values() if not hasattr(command, "commands")]
    assert all("Example: " in text for text in helps)
    shown = [text.partition("Example: ")[2] for text in helps]
    for page in PAGES:
        shown += re.findall(r"`(sandctl [a-z][^`]*)`", page.read_text())
        shown += "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S)).splitlines()
    lines = [found[1] for line in shown if (found := re.search(r"(?:^|-- )sandctl (.*)", line))]
    assert len(lines) > 50
    for line in lines:
        words = shlex.split(line.partition(" -- ")[0], comments=True)
        command = commands.get(" ".join(words[:2])) or commands[words[0]]
        known = {flag for parameter in command.params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known, line


def test_the_commands_page_has_every_command():
    page = (ROOT / "docs/commands.md").read_text()
    assert [name for name in typer.main.get_command(build_app()).commands if f"`{name}" not in page] == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Pages")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_link_leads_somewhere(page):
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
