"""All calls share one loop, and none of them can hold it up."""

import asyncio
import errno
import itertools
import os
import socket
import sqlite3
import threading
import time

import pytest

from sandctl import AsyncSandboxManager
from sandctl.service.control import watcher_status
from sandctl.store.state import State
from support.world import until

MANY_AT_ONCE = """
import asyncio, sys, threading, sandctl
async def main(path, count):
    async with sandctl.AsyncSandboxManager(path) as manager:
        box = await manager.get_or_create()
        await box.exec('mkdir met; mkfifo gate')
        # None can end until the gate is held open, which it is once all have begun.
        commands = asyncio.gather(*(
            box.exec(f': >met/{n}; : <gate; read n; echo $n', stdin=f'{n}\\n', timeout=250) for n in range(count)
        ))
        most = 0
        while not commands.done() and len(await box.list_dir('met')) < count:
            most = max(most, threading.active_count())
            await asyncio.sleep(0.1)
        async with box.stream('exec sleep 300 >gate'):
            results = await commands
        print([int(r.stdout) for r in results] == list(range(count)), max(most, threading.active_count()))
asyncio.run(main(sys.argv[1], int(sys.argv[2])))
"""


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_async_commands_at_once_use_under_twenty_threads(real_world, count):
    real_world.write(docker={"pidsLimit": 2000, "ulimits": {"nofile": 8192}})
    out, err = real_world.python("-c", MANY_AT_ONCE, real_world.path, count).communicate()
    assert out.startswith(b"True "), err
    assert int(out.split()[1]) < 20


def test_a_warm_get_or_create_asks_the_engine_only_where_no_watcher_runs(fake_world):
    fake_world.write()
    manager, asked = fake_world.manager(watch=False), []
    manager.get_or_create()
    fake_world.engine.before = lambda verb: asked.append(threading.current_thread().name)
    manager.get_or_create()
    assert asked
    with fake_world.controller() as other, other.state.locks.watcher():  # as a watcher that is idle
        asked.clear()
        assert ({manager.get_or_create().key for _ in range(20)}, asked) == ({"agent:main"}, [])


def test_an_async_call_after_a_fork_is_told_to_open_its_own_manager(real_world):
    real_world.write()
    forking = """
        import asyncio, os
        own = sandctl.AsyncSandboxManager('sandctl.yaml')
        box = asyncio.run(own.get_or_create())
        if os.fork() == 0:
            for call in (box.exec('true'), box.stream('true').__anext__(), box.forward(1), own.list()):
                try:
                    asyncio.run(call)
                except sandctl.ManagerClosed:
                    print('closed')
            sys.exit()
        os.wait()
        print(asyncio.run(box.exec('echo parent')).stdout)
    """
    assert real_world.program(forking).communicate()[0].split() == [b"closed"] * 4 + [b"parent"]


def test_a_timeout_covers_bringing_the_sandbox_up_and_the_command_is_never_run(fake_world):
    fake_world.write(docker={"setupCommand": "until [ -e go ]; do sleep 0.02; done"})
    box = fake_world.manager(watch=False).get()
    result = box.exec("exit 3", timeout=0.1, cwd="/")
    with box.stream("exit 3", timeout=0.1, cwd="/") as stream:
        assert (result.timed_out, result.exit_code) == (True, 124)
        assert (list(stream), stream.timed_out, stream.exit_code) == ([], True, 124)
    until(lambda: list(fake_world.state.glob("sandboxes/*/*/workspace")))[0].joinpath("go").touch()
    assert box.exec("exit 3", cwd="/").exit_code == 3


def test_input_that_blocks_holds_up_no_other_call(fake_world):
    fake_world.write()
    may_go_on = threading.Event()

    def slow():
        yield b"first "
        may_go_on.wait()
        yield b"second"

    async def main():
        async with AsyncSandboxManager(fake_world.path, watch=False) as manager:
            box = await manager.get_or_create()
            async with box.stream(["cat"], stdin=slow(), cwd="/") as waiting:
                assert (await anext(waiting)).data == b"first "
                assert (await box.exec("echo other", cwd="/")).stdout == "other\n"
                may_go_on.set()
                assert [piece.data async for piece in waiting] == [b"second"]

    asyncio.run(main())


def test_blocking_calls_work_under_a_callers_own_loop_and_read_data_on_its_thread(fake_world):
    fake_world.write()
    box = fake_world.manager(watch=False).get_or_create()
    path = str(fake_world.mounted() / "rows")

    async def main():
        rows = sqlite3.connect(":memory:").execute("SELECT 'a' UNION SELECT 'b'")
        box.write_file(path, (text for (text,) in rows))
        return box.read_file(path)

    assert asyncio.run(main()) == b"ab"


def test_a_forward_with_no_descriptors_pauses_between_tries_and_recovers(fake_world, monkeypatch, caplog):
    fake_world.write()
    box, accept, tries = fake_world.manager(watch=False).get_or_create(), socket.socket.accept, []

    def exhausted(listener):
        if listener.family == socket.AF_INET and listener is not server and len(tries) < 4:
            tries.append(time.monotonic())
            raise OSError(errno.EMFILE, "Too many open files")
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", exhausted)
    # The fake's sandbox shares this machine's loopback.
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        box.forward(server.getsockname()[1]) as forward,
        socket.create_connection((forward.host, forward.port), 60) as client,
        server.accept()[0] as served,
    ):
        served.sendall(b"hello")
        assert client.recv(5) == b"hello"
    assert min(later - earlier for earlier, later in itertools.pairwise(tries)) > 0.05
    assert caplog.text.count("Too many open files") == 1


@pytest.mark.linux
@pytest.mark.parametrize("image", [pytest.param("base", marks=pytest.mark.slow), "busybox"])
def test_a_stopped_sandbox_leaves_nothing_in_a_process_that_used_it(real_world, image, monkeypatch):
    monkeypatch.setattr("sandctl.workers._IDLE_THREAD_LIFE", 0.05)
    real_world.write(scope="session", docker={"image": getattr(real_world.outside, image)})
    real_world.spawn("watch")
    until(
        lambda: (
            real_world.state.exists() and watcher_status(State(str(real_world.state), "test", writable=False))
        )
    )
    manager = real_world.manager(watch=False)
    router = manager._handle._router
    connections = router.context.connections

    def use(chat):
        box = manager.get_or_create("user", chat)
        assert box.exec("cat", stdin=iter([b"in"]), timeout=60).stdout == "in"
        assert real_world.cli("stop", "--user", "user", "--chat", chat).code == 0
        until(
            lambda: (
                not (router._routes or connections._resident or connections._plain or connections._fallbacks)
            )
        )

    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    use("first")
    before = held()
    for chat in "abc":
        use(chat)
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
