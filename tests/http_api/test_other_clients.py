"""Clients in other languages, and a framework that is built on E2B's SDK."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.engines import not_run
from support.http_api import KEY
from support.openclaw import TOOLS

HERE = Path(__file__).parent
AGENT = """
import asyncio
import agents
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.testing import ScriptedModel, assistant_message, function_call

call = function_call("exec_command", {"cmd": "echo $((6 * 7)) $E2B_SANDBOX"}, call_id="1")
agent = SandboxAgent(name="one", model=ScriptedModel([[call], [assistant_message("done")]]), capabilities=[Shell()])
sandbox = SandboxRunConfig(client=E2BSandboxClient(), options=E2BSandboxClientOptions("e2b"))
ran = asyncio.run(agents.Runner.run(agent, "go", run_config=agents.RunConfig(sandbox=sandbox, tracing_disabled=True)))
print(ran.new_items[1].output, ran.final_output)
"""


def output_of(command, **env):
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), "http://nowhere.invalid") | {
        "NO_PROXY": "127.0.0.1"
    }
    ran = subprocess.run(command, env=os.environ | proxies | env, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_the_javascript_sdks_work(url, declare, real_world):
    if not TOOLS:
        not_run("it needs REAL_OPENCLAW, as `scripts/openclaw up` prints it")
    declare(real_world.outside.data)
    real_world.cli("reconcile")
    (real_world.folder / "node_modules").symlink_to(f"{TOOLS}/node_modules")
    assert output_of([f"{TOOLS}/node/bin/node", shutil.copy(HERE / "sdk.mjs", real_world.folder)]) == "done\n"


def test_the_openai_agents_sdk_runs_a_scripted_model(url):
    assert output_of([sys.executable, "-c", AGENT]).split()[-3:] == ["42", "true", "done"]


@pytest.mark.slow
def test_the_go_example_does_a_hosts_whole_job(url, real_world):
    if not shutil.which("go"):
        not_run("it needs go")
    source = HERE.parent.parent / "examples/go-host/main.go"
    said = output_of(["go", "run", source], SANDCTL_URL=url, SANDCTL_KEY=KEY, CGO_ENABLED="0", GOPROXY="off")
    assert said.splitlines() == ["hello", "1", "2", "exit 0", "hello", "chat:main:ann:chat-1 running"]
    assert not list(real_world.state.glob("slots/chat*"))
