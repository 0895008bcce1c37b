"""The main job against an engine that is reached over ssh, and sees none of sandctl's files."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml

from support.servers import serving
from users.test_main_job import CALLS_A_TOOL, actions

pytestmark = [pytest.mark.engine, pytest.mark.users]

# It stands in for `ssh HOST docker system dial-stdio`.
SSH = """#!{python} -IS
import os, socket, threading
engine = socket.socket(socket.AF_UNIX)
engine.connect({path!r})
def upward():
    while data := os.read(0, 65536):
        engine.sendall(data)
    engine.shutdown(socket.SHUT_WR)
threading.Thread(target=upward, daemon=True).start()
with open(1, "wb") as out:
    while data := engine.recv(65536):
        out.write(data)
        out.flush()
os._exit(0)
"""


def test_a_user_goes_from_a_policy_to_a_purge_with_volumes(
    unshared_folder, terminal, real, tmp_path, monkeypatch
):
    (tmp_path / "ssh").write_text(
        SSH.format(python=sys.executable, path=real.address.removeprefix("unix://"))
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_HOST", "ssh://engine.example.org")
    monkeypatch.setenv("HOME", str(unshared_folder))
    (seed := unshared_folder / "project/seed").mkdir(parents=True)
    (seed / "notes.txt").write_text("from outside\n")
    monkeypatch.chdir(seed.parent)

    def declare(env, **more):
        sandbox = {"mode": "all", "seed": "seed", "docker": {"image": real.base, "env": env}, **more}
        tools = {
            "hostTools": {"whose": {"command": ["id", "-u"]}},
            "tools": {"sandbox": {"tools": {"alsoAllow": ["whose"]}}},
        }
        Path("sandctl.yaml").write_text(
            yaml.safe_dump({"agents": {"defaults": {"sandbox": sandbox}}, **tools})
        )

    def volumes():
        instance = json.loads(terminal.sandctl("status", "--json"))["instance"]["id"]
        return len(real.api.volumes({"label": f"sandctl.instance={instance}"})["Volumes"] or ())

    declare({})
    assert actions(terminal, "reconcile") == [("create", "agent:main", "done")]
    assert terminal.inside("cat notes.txt; echo kept >file; echo mine >~/own") == "from outside\n"
    (tmp_path / "index.html").write_text("hello")
    with serving(tmp_path) as allowed:
        running = terminal.start(
            "exec", "--", "sh", "-c", "echo up; until [ -e go ]; do sleep 0.1; done; echo ${STAGE:-old}"
        )
        assert running.stdout.readline() == "up\n"
        declare({"STAGE": "new"}, egress={"allow": [f"127.0.0.1:{allowed.port}"]})
        assert ("recreate", "agent:main", "draining") in actions(terminal, "reconcile")
        script = f"echo $STAGE; cat file ~/own; touch go; curl -s http://127.0.0.1:{allowed.port}/"
        assert (terminal.inside(script), running.communicate()[0]) == ("new\nkept\nmine\nhello", "old\n")
    assert terminal.sandctl("exec", "--", "python3", "-c", CALLS_A_TOOL) == f"{os.getuid()}\n"
    terminal.sandctl("stop")
    assert (
        terminal.sandctl("snapshot", "diff", "seed")
        == "+ /home/sandbox/own\n+ /workspace/file\n+ /workspace/go\n"
    )
    assert (volumes(), list(unshared_folder.rglob("own"))) == (2, [])
    terminal.sandctl("down", "--purge", "--force")
    assert volumes() == 0
