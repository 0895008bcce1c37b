"""Reads frames, and resumes each call's task when it can go on. When the stream ends, so does all its work."""

from __future__ import annotations

import errno
import marshal
import os
import select
import signal
from contextlib import suppress

from sandctl.channel.resident import commands, counters, files, sockets, wire
from sandctl.channel.resident.call import Call
from sandctl.process_name import rename

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from sandctl.channel.resident.call import Request, Task, Wait


def _ping(call: Call, request: Request) -> Task:
    yield from ()
    return {}


_OPERATIONS: dict[str, Callable[[Call, Request], Task]] = {
    "ping": _ping,
    "run": commands.run,
    "end": commands.end,
    "find": commands.find,
    "dial": sockets.dial,
    "connect": sockets.connect,
    "accept": sockets.accept,
    "read": files.read,
    "write": files.write,
    "stat": files.describe,
    "direct": files.require_direct,
    "list": files.list_folder,
    "mkdir": files.make_folder,
    "remove": files.remove,
    "rename": files.rename,
}


class _Active:
    def __init__(self, call: Call, request: Request) -> None:
        self.call = call
        self.task = _OPERATIONS[request["op"]](call, request)
        # A command sees to its own cancellation, so that its last output still arrives.
        self.ends_itself = request["op"] == "run"
        self.wait: Wait | None = None


class _Loop:
    def __init__(self) -> None:
        self._active: dict[int, _Active] = {}
        self._input, self._output = 0, 1
        self._inbox = bytearray()
        self._outbox = [wire.frame(wire.HELLO, 0)]
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Only the end of its stream ends this. A caught signal, unlike an ignored one, is not passed on to commands.
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def run(self) -> None:
        try:
            while self._turn():
                pass
        except OSError:
            pass
        finally:
            for active in self._active.values():
                with suppress(Exception):
                    active.task.close()
            commands.hand_over_pipes()

    def _flush(self) -> None:
        unsent = memoryview(b"".join(self._outbox))
        self._outbox.clear()
        while unsent:
            unsent = unsent[os.write(self._output, unsent) :]

    def _turn(self) -> bool:
        self._flush()
        ready = self._poll()
        if self._woken in ready:
            os.read(self._woken, 4096)
        for pipe in [pipe for pipe in commands.left_open if pipe.fileno() in ready]:
            if not os.read(pipe.fileno(), wire.CHUNK):
                commands.left_open.remove(pipe)
                pipe.close()
        spoken_to = set()
        if self._input and 0 in ready:  # after a move, stdin is readable only when the exec has ended
            return False
        if self._input in ready:
            if not (data := os.read(self._input, wire.CHUNK * 2)):
                return False
            spoken_to = self._receive(data)
        for number, active in list(self._active.items()):
            reads, writes, timeout = active.wait or ([], [], 0)
            own = ready.intersection(reads + writes)
            if own or timeout is not None or number in spoken_to or self._woken in ready:
                self._resume(active, own)
        return True

    def _poll(self) -> set[int]:
        poller, timeouts = select.poll(), []
        for descriptor in (0, self._input, self._woken, *(pipe.fileno() for pipe in commands.left_open)):
            poller.register(descriptor, select.POLLIN)
        for active in self._active.values():
            reads, writes, timeout = active.wait or ([], [], 0)
            wanted = dict.fromkeys(reads, select.POLLIN)
            wanted.update({descriptor: wanted.get(descriptor, 0) | select.POLLOUT for descriptor in writes})
            for descriptor, events in wanted.items():
                poller.register(descriptor, events)
            timeouts += [] if timeout is None else [timeout * 1000]
        return {descriptor for descriptor, _ in poller.poll(min(timeouts, default=None))}

    def _receive(self, data: bytes) -> set[int]:
        inbox, spoken_to = self._inbox, set()
        inbox += data
        while len(inbox) >= wire.HEADER.size:
            kind, number, size = wire.HEADER.unpack_from(inbox)
            if len(inbox) < (end := wire.HEADER.size + size):
                break
            payload = bytes(memoryview(inbox)[wire.HEADER.size : end])
            del inbox[:end]
            spoken_to.add(number)
            if kind == wire.OPEN:
                self._active[number] = _Active(Call(number, self._outbox), marshal.loads(payload))
            elif kind == wire.MOVE:
                self._outbox.append(wire.frame(wire.MOVE, 0))
                self._flush()
                self._input = self._output = sockets.dialled.pop().detach()
            elif number in self._active:
                self._active[number].call.receive(kind, payload)
        return spoken_to

    def _resume(self, active: _Active, ready: set[int]) -> None:
        result: dict[str, Any]
        try:
            if active.call.cancelled and not active.ends_itself:
                active.task.throw(OSError(errno.ECANCELED, "cancelled"))
            active.wait = next(active.task) if active.wait is None else active.task.send(ready)
            return
        except StopIteration as ended:
            result = ended.value
        except Exception as error:
            result = {"errno": errno.errorcode.get(getattr(error, "errno", None) or errno.EIO, "EIO")}
        del self._active[active.call.number]
        # It holds only numbers and plain words, so this is JSON. Importing `json` would slow each start by a third.
        active.call.signal(wire.END, repr(result).replace("'", '"').encode())


def main() -> None:
    rename("sandctl")
    counters.open_all()
    _Loop().run()
