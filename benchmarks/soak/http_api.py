"""Writers and streams over /v1 and through E2B's SDK, while keys come and go."""

import random
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from soak.clients import V1, CutShort, KeyRefused, Sdk
from soak.journal import Journal
from soak.mishaps import Mishaps
from soak.relay import Relay
from soak.rig import CallFailed, Part, Rig, wait_for

BY_EXEC, BY_STREAM, BY_SDK = "by /v1's exec", "by /v1's stream", "by E2B's SDK"
RENTED = "e2b"


def _new_key() -> str:
    return f"e2b_{secrets.token_hex(20)}"


def _counting(to: int, pause: float) -> tuple[str, str]:
    """A command, and its whole output."""
    return f"for n in $(seq {to}); do echo $n; sleep {pause}; done", "".join(f"{n + 1}\n" for n in range(to))


class HttpApi(Part):
    def __init__(self, rig: Rig, journal: Journal, mishaps: Mishaps) -> None:
        self._rig, self._journal, self._mishaps = rig, journal, mishaps
        self._relay, key = Relay(rig.one.folder / "api.sock"), _new_key()
        self._keys = {"lasting": {"key": key}, "passing": {"key": _new_key()}}
        rig.controller["api"] = {"listen": str(self._relay.path), "keys": self._keys}
        # The SDK needs that folder, and an image from an earlier build may lack it.
        rig.sandbox["docker"]["workdir"] = "/home/user"
        (home := rig.one.folder / "sdk-home").mkdir()
        self._new_sdk = partial(Sdk, self._relay.address, key, home)
        self._v1, self._sdk = V1(self._relay.address, key), self._new_sdk()
        self.loads = [self.v1_exec, self.v1_stream, self.sdk_command]

    def start(self) -> None:
        wait_for("the API", lambda: self._v1.find("0"))
        wait_for("the SDK's sandbox", lambda: list(self._sdk.stream("echo")))

    def _write(self, sandbox: str, way: str, run: Callable[[str], Iterator[str]]) -> None:
        time.sleep(0.1)
        line, (count, whole), output = next(self._rig.numbers), _counting(5, 0.03), ""
        try:
            for piece in run(f"{count}; echo {line} >> log"):
                output += piece
        except (CutShort, KeyRefused) as error:
            self._rig.tally.faults.append(f"a call {way} ended with {error!r}, which no mishap excuses")
            return
        finally:
            self._rig.tally.check(whole.startswith(output), f"output {way} was garbled: {output!r}")
        self._rig.tally.check(output == whole, f"output {way} was incomplete: {output!r}")
        self._journal.acknowledge(sandbox, line, way)

    def touch(self, session: str) -> None:
        list(self._v1.exec(session, "true"))

    def v1_exec(self) -> None:
        self._write(session := random.choice(self._rig.sessions), BY_EXEC, partial(self._v1.exec, session))

    def v1_stream(self) -> None:
        self._write(
            session := random.choice(self._rig.sessions), BY_STREAM, partial(self._v1.stream, session)
        )

    def sdk_command(self) -> None:
        self._write(RENTED, BY_SDK, self._sdk.stream)

    def _works(self, key: str) -> bool:
        try:
            return bool(V1(self._relay.address, key).find("0"))
        except KeyRefused:
            return False

    def edit_keys(self) -> None:
        old, new = self._keys["passing"]["key"], _new_key()
        self._keys["passing"]["key"] = new
        self._rig.save()
        wait_for("a new key to work", lambda: self._works(new))
        [works] = wait_for("an answer to an old key", lambda: [self._works(old)])
        self._rig.tally.check(not works, "a key that was replaced still works")
        self._rig.tally.count("http", "old keys refused")

    def long_streams(self) -> None:
        """No container is killed or revoked meanwhile, so nothing excuses a stream that breaks."""
        self._rig.settle()
        wait_for("the API", lambda: self._v1.find("0"))
        command, whole = _counting(40, 0.25)
        with closing(self._new_sdk()) as sdk:
            streams = {BY_SDK: sdk.stream(command), BY_STREAM: self._v1.stream("0", command)}
            try:
                first = {way: next(stream) for way, stream in streams.items()}
                self._mishaps.kill_watcher()
                self.edit_keys()
                for way, stream in streams.items():
                    output = first[way] + "".join(stream)
                    self._rig.tally.check(output == whole, f"a long stream {way} gave {output!r}")
                    self._rig.tally.count("http", "long streams")
            except (CallFailed, CutShort, KeyRefused) as error:
                self._rig.tally.faults.append(f"a long stream broke: {error!r}")

    def verify(self) -> None:
        for load in self.loads:  # at rest, nothing excuses a failure
            load()
        self._journal.compare(RENTED, "".join(self._sdk.stream("cat log || true")))
        self._rig.tally.require("acknowledged writes", BY_EXEC, BY_STREAM, BY_SDK)
        self._rig.manager.remove(RENTED, purge=True, now=True)

    def close(self) -> None:
        self._sdk.close()
        self._relay.shutdown()
        self._relay.server_close()
