"""Keeps one Jupyter kernel for the sandbox, and runs a cell for each connection to its socket, one after another.

A connection sends a line of JSON, and gets a line for each thing that the cell does. To stop sending interrupts it.
This program ends with its kernel, so a new one has a new id.
"""

from __future__ import annotations

import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from sandctl.channel.resident import counters, wire
from sandctl.process_name import rename

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_START_PATIENCE, _SEND_PATIENCE = 60.0, 30.0
_INTERRUPT_EVERY, _INTERRUPTS = 1.0, 3
_TICK = 0.2
# A cell's last output, and the kernel's idle status, may come this long after its reply.
_STRAGGLERS = 2.0
_PYTHON_OPTIONS = ["--HistoryManager.enabled=False", "--InteractiveShell.display_page=True"]
_SET_VARIABLES = (
    "(lambda e, a, b: ([e.pop(n, 0) for n in a], e.update(b)))(__import__('os').environ, {!r}, {!r})"
)
_KEPT = {
    "stream": ("name", "text"),
    "display_data": ("data",),
    "update_display_data": ("data",),
    "execute_result": ("data",),
    "error": ("ename", "evalue", "traceback"),
    "execute_input": ("execution_count",),
}


class _Kernel:
    def __init__(self, path: str, name: str, workdir: str) -> None:
        os.environ.setdefault("IPYTHONDIR", f"{path}.ipython")  # or it would be in every snapshot
        import zmq
        from jupyter_client.manager import KernelManager

        self.id = os.urandom(8).hex()
        self._is_python = name.startswith("python")
        self._manager = KernelManager(
            kernel_name=name, transport="ipc", ip=path, connection_file=f"{path}.json"
        )
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self._manager.start_kernel(cwd=workdir, extra_arguments=_PYTHON_OPTIONS * self._is_python, **quiet)
        self.process: subprocess.Popen[bytes] = self._manager.provisioner.process
        with suppress(OSError), open(f"/proc/{self.process.pid}/oom_score_adj", "w") as score:
            score.write("1000")
        self._session, self._poller = self._manager.session, zmq.Poller()
        self._shell, self._output = self._manager.connect_shell(), self._manager.connect_iopub()
        for channel in (self._shell, self._output):
            self._poller.register(channel, zmq.POLLIN)
        self._variables: dict[str, str] = {}
        # Ask until some output is heard, since output is lost until the subscription takes effect.
        give_up_at = time.monotonic() + _START_PATIENCE
        while not self._output.poll(50):
            if self.process.poll() is not None or time.monotonic() > give_up_at:
                self.process.kill()
                raise RuntimeError(
                    "it ended at once" if time.monotonic() < give_up_at else "it did not answer"
                )
            self._session.send(self._shell, "kernel_info_request")

    def _submit(self, code: str, *, silent: bool) -> str:
        request = {
            "code": code,
            "silent": silent,
            "store_history": not silent,
            "allow_stdin": False,
            "stop_on_error": False,
        }
        return str(self._session.send(self._shell, "execute_request", request)["header"]["msg_id"])

    def run(self, request: dict[str, Any], caller: _Caller) -> None:
        if self._is_python and request["env"] != self._variables:
            self._submit(_SET_VARIABLES.format(list(self._variables), request["env"]), silent=True)
            self._variables = request["env"]
        before = counters.read()
        self._poller.register(caller.descriptor, select.POLLIN)
        self._follow(self._submit(request["code"], silent=False), caller)
        with suppress(KeyError):
            self._poller.unregister(caller.descriptor)
        caller.tell("end", {"code": self.process.poll(), "before": before, "after": counters.read()})

    def _follow(self, cell: str, caller: _Caller) -> None:
        replied_at = interrupt_at = None
        is_idle = has_begun = must_wake = exits = False
        interrupts = 0
        while not (is_idle and replied_at):
            ready = dict(self._poller.poll(_TICK * 1000))
            if must_wake:  # a cell that awaits takes its interrupt only when the kernel's loop next wakes
                self._session.send(self._shell, "kernel_info_request")
                must_wake = False
            if not ready and (
                self.process.poll() is not None
                or (replied_at and time.monotonic() > replied_at + _STRAGGLERS)
            ):
                return
            for channel in ready.keys() & (self._shell, self._output):
                message = self._session.recv(channel, 0)[1]
                kind, content = message["msg_type"], message["content"]
                if message["parent_header"].get("msg_id") != cell:
                    continue
                has_begun = True
                replied_at = time.monotonic() if kind == "execute_reply" else replied_at
                exits = exits or any(one.get("source") == "ask_exit" for one in content.get("payload") or ())
                is_idle = is_idle or content.get("execution_state") == "idle"
                if is_idle and interrupts:  # an interrupt just as the cell ends loses its reply
                    replied_at = time.monotonic()
                if kind in _KEPT:
                    caller.pass_on(kind, {name: content.get(name) for name in _KEPT[kind]})
            if interrupt_at is None and (caller.descriptor in ready or caller.has_had_enough):
                self._poller.unregister(caller.descriptor)
                # Output that is too large is often a cell's last, so wait a moment in case it needs no interrupt.
                interrupt_at = time.monotonic() + (0 if has_begun and not caller.has_had_enough else _TICK)
            if interrupt_at is not None and not replied_at and time.monotonic() >= interrupt_at:
                interrupt_at, interrupts = time.monotonic() + _INTERRUPT_EVERY, interrupts + 1
                if interrupts > _INTERRUPTS:
                    self.end()
                    return
                self._manager.interrupt_kernel()
                must_wake = True
        if exits:  # it would go a moment later, in the middle of the next cell
            self.end()

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class _Caller:
    def __init__(self, connection: socket.socket, room: int) -> None:
        self.descriptor = connection.fileno()
        self.has_had_enough = False
        self._connection = connection
        self._room = room

    def tell(self, kind: str, content: Any) -> None:
        try:
            self._connection.sendall(json.dumps([kind, content], default=str).encode() + b"\n")
        except OSError:
            self._room, self.has_had_enough = -1, True
            self._connection.shutdown(socket.SHUT_RDWR)

    def pass_on(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "execute_input":
            self.tell(kind, content)
        if kind == "execute_input" or self._room < 0:
            return
        size = len(content["text"]) if kind == "stream" else len(json.dumps(content, default=str))
        if size > self._room and kind == "stream":
            self.tell(kind, {**content, "text": content["text"][: self._room]})
        self._room -= size
        self.has_had_enough = self.has_had_enough or self._room < 0
        self.tell(*((kind, content) if self._room >= 0 else ("truncated", None)))


def _serve(listener: socket.socket, kernel: _Kernel) -> None:
    while kernel.process.poll() is None:
        if not select.select([listener], [], [], 5)[0] or kernel.process.poll() is not None:
            continue
        with suppress(OSError, ValueError), listener.accept()[0] as connection:
            connection.settimeout(_SEND_PATIENCE)
            with connection.makefile("rb") as lines:
                request = json.loads(lines.readline())
            # It is readable only if its caller gave up while it waited for its turn.
            if not select.select([connection], [], [], 0)[0]:
                (caller := _Caller(connection, request["room"])).tell("begun", kernel.id)
                kernel.run(request, caller)


def _is_served(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == 0


def main(path: str, name: str, workdir: str) -> None:
    """Returns once the socket is served, either by a new child that stays behind or by an earlier one."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    fcntl.flock(starting := os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
    if _is_served(path):
        return
    told, tell = os.pipe()
    if os.fork():
        os.close(tell)
        sys.exit(int(os.read(told, 1) or b"1"))
    os.setsid()
    rename("sandctl-kernel")
    try:
        kernel = _Kernel(path, name, workdir)
    except (ImportError, KeyError):  # jupyter_client's error for a kernel that is not installed
        os.write(tell, b"%d" % wire.NO_KERNEL)
        return
    except Exception as error:
        sys.exit(str(error))
    with suppress(FileNotFoundError):
        os.unlink(path)
    (listener := socket.socket(socket.AF_UNIX)).bind(path)
    listener.listen(1024)
    counters.open_all()
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.write(tell, b"0")
    fcntl.flock(starting, fcntl.LOCK_UN)
    try:
        _serve(listener, kernel)
    finally:
        kernel.end()
        os._exit(0)
