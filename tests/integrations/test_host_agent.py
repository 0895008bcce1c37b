"""`sandctl mcp`: a sandbox as an agent on the host finds it."""

import subprocess

import pytest

from support.mcp_clients import Wire
from support.world import until


def test_an_agent_on_the_host_works_in_one_sandbox_under_its_tool_policy(real_world):
    real_world.write()
    server = real_world.spawn("mcp", stdin=subprocess.PIPE)
    wire = Wire.to_process(server).greet()
    assert wire.tools() == ["edit", "exec", "process", "read", "run_code", "write"]
    assert wire.call("write", path="a/b.txt", content="one\ntwo\ntwo\n")[0]
    assert "2 times" in wire.call("edit", path="a/b.txt", oldText="two", newText="2")[1]
    assert wire.call("edit", path="a/b.txt", oldText="one", newText="1")[0]
    assert wire.call("read", path="a/b.txt", limit=1) == (True, "1\n\n[3 lines in all; go on with offset 2]")
    assert wire.call("read", path="none") == (False, "/workspace/none: No such file or directory")
    assert wire.call("exec", command="pwd; exit 2", workdir="a") == (
        False,
        "exit code 2\n[stdout]\n/workspace/a\n",
    )
    process = wire.call("exec", command="echo up; sleep 100", background=True)[1].split()[-1]
    until(
        lambda: wire.call("process", action="log", id=process)[1] == "running; next offset 3\n[stdout]\nup\n"
    )
    assert wire.call("process", action="kill", id=process) == (True, "exit code 137")
    assert process in wire.call("process", action="list")[1]
    real_world.write(top={"tools": {"deny": ["group:runtime"]}})
    until(lambda: wire.notifications)
    assert (wire.tools(), wire.call("exec", command="true")[0]) == (["edit", "read", "write"], False)
    wire.close()
    assert server.wait(60) == 0


@pytest.fixture
def serve(real_world):
    def serve(**docker):
        real_world.write(docker=docker)
        return Wire.to_process(real_world.spawn("mcp", stdin=subprocess.PIPE)).greet()

    return serve


def test_text_is_read_and_edited_as_it_really_is(serve, real_world):
    wire = serve()
    assert wire.call("exec", command="true")[0]
    file = real_world.mounted() / "notes"
    assert wire.call("write", path="notes", content="")[0]
    for before, after in [
        (b"\xef\xbb\xbfone\r\ntwo\r\nend", b"\xef\xbb\xbf1\r\n2\r\n3\r\nend"),
        (b"caf\xe9\none\ntwo\n", b"caf\xe9\n1\n2\n3\n"),
    ]:
        file.write_bytes(before)
        assert wire.call("edit", path="notes", oldText="one\ntwo", newText="1\n2\n3")[0]
        assert file.read_bytes() == after
    assert "is not UTF-8" in wire.call("read", path="notes")[1]
    file.write_bytes("one".encode("utf-16"))
    assert "iconv" in wire.call("read", path="notes")[1]

    # The page's end falls inside a character.
    process = wire.call("exec", command="printf x; yes é | tr -d '\\n' | head -c 60000", background=True)[1]
    log = {"action": "log", "id": process.split()[-1]}
    until(lambda: "exit code" in wire.call("process", **log)[1])
    state, _, first = wire.call("process", **log)[1].split("\n")
    rest = wire.call("process", **log, offset=int(state.split()[-1]))[1].split("\n")[2]
    assert first + rest == "x" + "é" * 30000


def test_commands_run_as_models_write_them_and_a_limit_is_named(serve):
    wire = serve(memory="128m")
    bash = "cat >e <<'END'\nX=1\nEND\nsource ./e && [[ -n $X ]] && echo {a,b}"
    assert wire.call("exec", command=bash) == (True, "exit code 0\n[stdout]\na b\n")
    assert wire.call("exec", command=f"wc -c <<<{'x' * 300_000}") == (True, "exit code 0\n[stdout]\n300001\n")
    shown = wire.call("exec", command="seq 100000")[1]
    assert (shown.endswith("\n100000\n"), "characters left out" in shown) == (True, True)
    assert "docker.memory" in wire.call("exec", command="python3 -c 'b\"x\" * 2**29'")[1]


def test_an_error_speaks_of_the_tools_own_arguments(serve):
    wire = serve()
    assert wire.call("exec", command="mkdir folder; truncate -s 17M large")[0]
    assert wire.call("read", path="large") == (
        False,
        "large is over 16 MiB; use `exec`, with head, grep or sed",
    )
    assert "list it with `exec`" in wire.call("read", path="folder")[1]
    assert wire.call("process", action="poll", id="none") == (
        False,
        "there is no process 'none'; `list` shows them",
    )
