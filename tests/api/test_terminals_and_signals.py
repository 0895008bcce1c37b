import asyncio
import signal

import pytest

from sandctl import AsyncSandboxManager, InvalidArgument
from support.world import running_in, until

FULL_SCREEN = """
import curses
def main(screen):
    while True:
        screen.clear(); screen.addstr(2, 2, "size=%dx%d." % screen.getmaxyx()[::-1]); screen.refresh()
        screen.getch()
try:
    curses.wrapper(main)
except KeyboardInterrupt:
    print("interrupted"); raise SystemExit(9)
"""


def read_until(terminal, text):
    shown = b""
    while text not in shown:
        shown += next(terminal)
    return shown


@pytest.mark.parametrize(
    "any_world",
    [pytest.param(name, marks=pytest.mark.engine) for name in ("docker", "podman", "kubernetes")],
    indirect=True,
)
def test_a_full_screen_program_runs_follows_a_resize_and_takes_ctrl_c(any_world):
    any_world.write()
    box = any_world.manager(watch=False).get_or_create()
    with box.terminal(["python3", "-c", FULL_SCREEN], cols=100, rows=30) as terminal:
        assert b"\x1b[?1049h" in read_until(terminal, b"size=100x30.")
        terminal.resize(120, 40)
        read_until(terminal, b"size=120x40.")
        terminal.write("\x03")
        assert (b"interrupted" in b"".join(terminal), terminal.exit_code) == (True, 9)


def test_by_default_it_is_a_shell_and_kill_ends_all_that_it_started(box):
    terminal = box.terminal(env={"WORD": "given"})
    terminal.write("sleep 4711 & echo $WORD-$TERM-$(stty size)\n")
    read_until(terminal, b"given-xterm-256color-24 80")
    until(lambda: running_in(box, "4711"))
    terminal.kill()
    assert (terminal.exit_code, terminal.write("x"), list(terminal), running_in(box, "4711")) == (
        137,
        False,
        [],
        0,
    )
    with pytest.raises(InvalidArgument):
        box.terminal(cols=0)


def test_a_terminal_can_be_awaited(real_world):
    async def main():
        async with AsyncSandboxManager(real_world.path, watch=False) as manager:
            box = await manager.get_or_create()
            async with box.terminal("read line; stty size") as terminal:
                await terminal.write("typed")
                assert await anext(terminal)
                await terminal.resize(cols=50, rows=10)
                await terminal.write("\n")
                return b"".join([piece async for piece in terminal]).split()[-2:], terminal.exit_code

    real_world.write()
    assert asyncio.run(main()) == ([b"10", b"50"], 0)


def test_a_caller_may_wait_for_quiet_and_then_type(real_world):
    async def drive():
        async with AsyncSandboxManager(real_world.path, watch=False) as manager:
            box = await manager.get_or_create()
            async with box.terminal("read line; echo got-$line") as terminal:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(terminal), 0.2)
                await terminal.write("it\n")
                return b"".join([shown async for shown in terminal])

    real_world.write()
    assert b"got-it" in asyncio.run(drive())


@pytest.mark.parametrize("wrong", [{"cols": True}, {"rows": 0}, {"command": "#" * 140_000}], ids=range(3))
def test_a_terminal_that_could_not_work_is_refused(fake_world, wrong):
    fake_world.write()
    with pytest.raises(InvalidArgument):
        fake_world.manager(watch=False).get_or_create().terminal(**wrong)


def test_a_signal_reaches_a_process_and_its_exit_code_tells_of_it(box, real_world):
    at_once, bystander = box.spawn("sleep 600"), box.spawn("sleep 600")
    at_once.send_signal(signal.SIGTERM)
    assert (at_once.wait(30), bystander.poll()) == (143, None)
    at_once.send_signal("KILL")
    trapping = box.spawn("trap 'echo reloaded' HUP; echo up; while :; do sleep 0.05; done")
    until(trapping.read)
    assert real_world.cli("kill", "--signal", "hup", trapping.id).code == 0
    until(lambda: trapping.read() == b"up\nreloaded\n")
    with box.stream("echo up; sleep 600") as stream:
        next(stream)
        stream.send_signal(10)
        list(stream)
    assert (stream.exit_code, trapping.poll()) == (138, None)
    with pytest.raises(InvalidArgument, match="is no signal"):
        trapping.send_signal("9; reboot")
    for process in (bystander, trapping):  # or a helper would stay, and bring the sandbox back
        process.kill()
