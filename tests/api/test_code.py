"""`run_code`, on a real kernel."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandctl import AsyncSandboxManager, ImageError, InvalidArgument, ProtocolError
from sandctl.api.cells import Context
from support.mcp_clients import Wire
from support.servers import serving
from support.world import until


@pytest.fixture
def declare(real_world):
    return lambda docker=None, **keys: real_world.write(
        docker={"image": real_world.outside.data, **(docker or {})}, **keys
    )


@pytest.fixture
def box(real_world, declare):
    declare({"memory": "400m"})
    return real_world.manager(watch=False).get_or_create()


def test_a_cell_gives_its_value_output_plots_and_errors_and_keeps_its_variables(box, real_world):
    first = box.run_code("import sys; x = 6; print('é'); print('warned', file=sys.stderr); x * 7")
    assert (first.text, first.stdout, first.stderr, first.results) == (
        "42",
        "é\n",
        "warned\n",
        [{"text/plain": "42"}],
    )
    assert (first.error, first.restarted, box.run_code("y = 1").text) == (None, False, None)
    plot = box.run_code(
        "import matplotlib.pyplot as p, pandas; p.plot([1, x]); p.show(); pandas.DataFrame({'a': [x]})"
    )
    assert (
        base64.b64decode(plot.results[0]["image/png"])[1:4],
        "<table" in plot.results[1]["text/html"],
    ) == (b"PNG", True)
    error = box.run_code("def f(): 1 / 0\nf()").error
    assert (error.name, error.value, "def f()" in error.traceback, "\x1b" in error.traceback) == (
        "ZeroDivisionError",
        "division by zero",
        True,
        False,
    )
    assert (
        box.run_code("x", context="../other").error.name,
        box.run_code("import os; os.getcwd()").text,
    ) == ("NameError", "'/workspace'")
    assert real_world.spawn("run-code", "x + y").communicate() == (b"7\n", b"")
    assert (real_world.manager(watch=False).list()[0].busy, box.exec("ls -A ~ .").stdout.split()) == (
        False,
        [".:", "/home/sandbox:"],
    )
    box.end_kernel()
    afresh = box.run_code("x")
    assert (afresh.error.name, afresh.restarted) == ("NameError", False)
    with pytest.raises(InvalidArgument):
        box.run_code(b"x")


def test_a_cell_that_never_ends_floods_or_asks_for_input_is_bounded_and_keeps_the_variables(box):
    box.run_code("kept = 1")
    stuck = box.run_code("print('so far')\nwhile True: pass", timeout=0.5)
    assert (stuck.timed_out, stuck.error.name, stuck.stdout) == (True, "KeyboardInterrupt", "so far\n")
    flood = box.run_code("while True: print('y' * 999)")
    assert (flood.truncated, flood.timed_out, len(flood.stdout), flood.error.name) == (
        True,
        False,
        16 << 20,
        "OutputTooLarge",
    )
    assert box.run_code("input('name?')").error.name == "StdinNotImplementedError"
    assert box.run_code("import sys; sys.stdin.read()").text == "''"
    assert box.run_code("'z' * 5000", max_output=1000).truncated
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(
            box.run_code,
            "import os, time\nopen('begun', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)",
        )
        until(lambda: box.list_dir())
        queued = box.run_code("kept = 2", timeout=0.2)
        box.write_file("go", "")
    assert (queued.timed_out, slow.result().error) == (True, None)
    last = box.run_code("kept")
    assert (last.text, last.stdout, last.restarted) == ("1", "", False)


def test_what_a_notebooks_user_types_works_too(box):
    box.run_code("x = 1")
    awaited = box.run_code("import asyncio; await asyncio.sleep(100)", timeout=0.5)
    assert (awaited.timed_out, box.run_code("x").text) == (True, "1")
    assert "Return the number of items" in box.run_code("len?").results[0]["text/plain"]
    with pytest.raises(InvalidArgument, match="surrogate"):
        box.run_code("'\ud83d'")
    box.run_code("exit()")
    assert ((after := box.run_code("2")).text, after.restarted) == ("2", True)


def test_a_caller_that_gives_up_interrupts_its_cell(box, real_world):
    async def main():
        async with AsyncSandboxManager(real_world.path, watch=False) as manager:
            own = await manager.get()
            await asyncio.gather(own.run_code("a = 1"), own.run_code("b = 2"))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(own.run_code("while True: pass"), 0.5)
            return (await own.run_code("a + b")).text

    assert asyncio.run(main()) == "3"


def test_after_the_kernel_is_lost_the_next_cell_works_and_says_so_once(box, real_world, declare):
    def has_restarted():
        first, second = box.run_code("x"), box.run_code("x = 1")
        return (first.restarted, first.error.name, second.restarted) == (True, "NameError", False)

    box.run_code("x = 1")
    killed = box.run_code("hog = b'x' * 2**30")
    assert (killed.error.name, [hit.key for hit in killed.limits], has_restarted()) == (
        "KernelDied",
        ["docker.memory"],
        True,
    )
    deaf = box.run_code("import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass", timeout=0.2)
    assert (deaf.timed_out, deaf.error.name, has_restarted()) == (True, "KernelDied", True)
    declare({"env": {"NEW": "yes"}})
    real_world.settle()
    assert has_restarted()
    real_world.clock.ahead += 3600
    assert (real_world.settle(), has_restarted()) == (["stop agent:main"], True)


@pytest.mark.slow
def test_a_kernel_follows_the_allowed_hosts_and_is_held_to_disk(box, real_world, declare, tmp_path):
    (tmp_path / "index.html").write_text("hello")
    box.run_code("from urllib.request import build_opener")
    with serving(tmp_path) as site:
        declare({"memory": "400m"}, egress={"allow": [f"127.0.0.1:{site.port}"]}, disk="20m")
        real_world.settle()
        assert box.run_code(f"build_opener().open('http://127.0.0.1:{site.port}/').read()").text == "b'hello'"
    filled = box.run_code(
        "import time\nwith open('f', 'wb') as f:\n  while True: f.write(bytes(2**22)); time.sleep(0.02)"
    )
    assert (filled.error.name, [hit.key for hit in filled.limits]) == ("KernelDied", ["disk"])


@pytest.mark.parametrize("image", ["base", "busybox"])
def test_an_image_with_no_kernel_says_what_to_use_or_add(real_world, image):
    real_world.write(docker={"image": getattr(real_world.outside, image)})
    with pytest.raises(ImageError, match=r"sandctl-data, or add `packages: {pip: \[ipykernel\]}`"):
        real_world.manager(watch=False).get_or_create().run_code("1")


IMPOSTOR = """
import os, socket, sys
os.makedirs(os.path.dirname(sys.argv[1]))
listener = socket.socket(socket.AF_UNIX); listener.bind(sys.argv[1]); listener.listen(); print(flush=True)
for lie in (b'["stream", 1]\\n', b'{\\n', b'x' * 9999, b'["stream", {"name": "stdout", "text": "x"}]\\n'):
    with listener.accept()[0] as caller:
        try:
            caller.sendall(b'["begun", 1]\\n')
            while True: caller.sendall(lie * 99)
        except OSError: pass
"""


def test_what_stands_in_for_the_kernel_is_not_believed(real_world):
    real_world.write()
    box = real_world.manager(watch=False).get_or_create()
    with box.stream(["python3", "-c", IMPOSTOR, f"/dev/shm/.sandctl-kernels/{Context().marker}"]) as impostor:
        next(impostor)
        for _ in range(4):
            with pytest.raises(ProtocolError):
                box.run_code("1", max_output=1000)


def test_an_agent_on_the_host_gets_it_as_a_tool_with_its_plots(real_world, declare):
    declare()
    wire = Wire.to_process(real_world.spawn("mcp", stdin=-1)).greet()
    assert wire.call("run_code", code="x = 2; x + 1") == (True, "ok\n[result]\n3")
    plot = wire.ask(
        "tools/call", name="run_code", arguments={"code": "import matplotlib.pyplot as p; p.plot([x]);"}
    )
    assert [part.get("mimeType") for part in plot["result"]["content"]] == [None, "image/png"]
    declare(top={"tools": {"sandbox": {"tools": {"deny": ["run_code"]}}}})
    until(lambda: wire.tools() == ["edit", "exec", "process", "read", "write"])
