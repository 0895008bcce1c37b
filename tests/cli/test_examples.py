"""The examples, as written; only the image is this run's own. And the programs that each image promises."""

import shutil
from pathlib import Path

import pytest

from support.mcp_clients import Wire

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(real_world, monkeypatch):
    def open_example(name, instance, **replaced):
        shutil.copytree(EXAMPLES / name, real_world.folder, dirs_exist_ok=True)
        for old, new in replaced.items():
            real_world.path.write_text(real_world.path.read_text().replace(old, new))
        real_world.state = real_world.state.with_name(instance)
        return real_world

    monkeypatch.setenv("SANDCTL_IMAGE", real_world.outside.base)
    return open_example


def test_the_chat_host_analyses_an_upload_plots_it_undoes_a_cell_and_deletes_its_users(example, real):
    world = example("chat-host", "chat-example", **{"sandctl-data:latest": real.data})
    out, err = world.python("host.py", text=True).communicate()
    assert ([line for line in out.splitlines() if line[:2] != "bo"], err) == (
        [
            "ann: 3",
            "ann: 435",
            "ann: 'plotted'",
            "ann: 'overwritten'",
            "undone: /workspace/sales.csv",
            "ann: 3",
        ],
        "",
    )
    assert ("bo: NameError" in out, (world.folder / "sales.png").read_bytes()[1:4]) == (True, b"PNG")
    assert (world.containers(), list(world.state.rglob("*-ann-*"))) == ([], [])


def test_the_openclaw_file_gains_sandctls_keys(example):
    world = example("openclaw", "openclaw-example")
    assert world.settle() == ["create agent:main", "create agent:family"]
    settings = world.cli("explain", "--agent", "family", "--json").json["settings"]
    assert (settings["egress.allow"]["value"], world.memory("agent:family")) == (["*.example.org"], 1024)


@pytest.mark.slow
def test_the_browsing_agent_is_refused_what_is_not_listed(example, real):
    world = example(
        "browsing", "browsing-example", **{"{enabled: true}": f"{{enabled: true, image: '{real.browser}'}}"}
    )
    out, err = world.python("browse.py", "http://unlisted.example.net").communicate()
    assert (out.split()[:1], err, (world.mounted() / "page.png").read_bytes()[1:4]) == ([b"403"], b"", b"PNG")


def test_claude_codes_project_has_its_tool_and_can_not_rewrite_its_policy(example, real, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-of-the-tests")
    world = example("claude-code", "claude-example", **{"sandctl-claude:latest": real.base})
    world.folder.chmod(0o777)
    box = world.manager().get_or_create()
    assert "Filesystem" in Wire.to_bridge(box).greet().call("disk_space")[1]
    assert box.exec("echo $ANTHROPIC_API_KEY").stdout.startswith("sandctl_")
    assert box.exec("sed -i 's/api.anthropic.com/unlisted.example.net/' sandctl.yaml").exit_code == 0
    assert "sandctl trust" in world.cli("reconcile").err
    assert "is not allowed" in box.exec("curl -sS http://unlisted.example.net").stdout


def test_the_base_image_works_under_any_uid(real_world):
    real_world.write(docker={"user": "4321:4321"})
    script = (
        "whoami && git init -q repo && curl --version >/dev/null && python3 -c 'import ssl' && sandctl-bridge"
    )
    result = real_world.manager().get_or_create().exec(script)
    assert (result.exit_code, result.stdout) == (0, "agent\n")


@pytest.mark.images
def test_the_coding_images_install_and_build_under_any_uid_and_keep_it(real_world, real):
    claude = real.recipe("claude")
    sources = {
        "py/pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']",
        "py/backend.py": """def build_wheel(folder, *_, **__):
            import zipfile
            with zipfile.ZipFile(f'{folder}/tiny-1-py3-none-any.whl', 'w') as wheel:
                wheel.writestr('tiny.py', "print('pip')")
                wheel.writestr('tiny-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1')
                wheel.writestr('tiny-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any')
                wheel.writestr('tiny-1.dist-info/RECORD', '')
            return 'tiny-1-py3-none-any.whl'""",
        "js/package.json": '{"name": "tiny", "version": "1.0.0", "bin": {"tiny": "index.js"}}',
        "js/index.js": "#!/usr/bin/env node\nconsole.log('npm', require('os').userInfo().uid)",
        "go/go.mod": "module example.org/tiny\ngo 1.23",
        "go/main.go": 'package main\nimport "fmt"\nfunc main() { fmt.Println("go") }',
    }
    real_world.write(docker={"image": claude, "user": "4321:4321"})
    manager = real_world.manager(watch=False)
    box = manager.get_or_create()
    for path, text in sources.items():
        box.write_file(path, text)

    def run(script):
        result = box.exec(f"set -e; {script}", timeout=200)
        assert result.exit_code == 0, result
        return result.stdout

    assert "Claude Code" in run(
        "claude --version; node -e 'process.exit(+(parseInt(process.versions.node) < 20))'"
    )
    run("python3 -m venv venv; venv/bin/pip install ./py; npm pack ./js")
    run("npm install --offline ./tiny*.tgz; npm install -g ./tiny*.tgz")
    before = real_world.ids()
    real_world.apply(docker={"image": real.recipe("full", claude), "user": "4321:4321"})
    run("cd go; go build")
    manager.recreate()
    assert (
        run("venv/bin/python -m tiny; node_modules/.bin/tiny; tiny; go/tiny")
        == "pip\nnpm 4321\nnpm 4321\ngo\n"
    )
    assert real_world.ids() != before


def test_an_image_is_built_after_its_missing_parents(fake_world):
    built = fake_world.cli("images", "build", "full")
    started = dict.fromkeys(line.split(": ")[0] for line in built.err.splitlines())
    assert list(started) == [f"building sandctl-{name}:latest" for name in ("base", "claude", "full")]
    assert "sandctl-base" not in fake_world.cli("images", "build", "browser").err
