"""What befalls the instance."""

import signal
import subprocess
import time
from contextlib import closing, suppress

import docker

from sandctl.store.locks import Locks
from soak.engine import Engine
from soak.rig import Rig, wait_for
from soak.writers import Writers

# Well past the 15 s within which a call that needs the leader fails.
FROZEN_FOR = 25


class Mishaps:
    def __init__(self, rig: Rig, engine: Engine, writers: Writers) -> None:
        self._rig, self._engine, self._writers = rig, engine, writers
        self.spares_watcher = False

    def edit(self) -> None:
        rig = self._rig
        if rig.chance.random() < 0.5:
            rig.sandbox["docker"]["memory"] = f"{rig.chance.randrange(400, 900)}m"
        else:
            rig.env.pop("TOKEN", None)
            rig.env["EDIT"] = str(next(rig.numbers))
            rig.env |= {"TOKEN": "secret"} if rig.chance.random() < 0.5 else {}
        rig.save()

    def kill_container(self) -> None:
        chance = self._rig.chance
        with suppress(docker.errors.APIError, IndexError), closing(docker.from_env().api) as api:
            victim = chance.choice(api.containers(quiet=True))
            chance.choice([api.kill, lambda found: api.remove_container(found, force=True)])(victim)

    def kill_watcher(self) -> None:
        if not self.spares_watcher:
            self._rig.kill_watcher()

    def restart_engine(self) -> None:
        self._engine.stop()
        self._engine.start()

    def freeze_watcher(self) -> None:
        """In the middle of a rollout, so that it holds whatever it may."""
        rig, watcher = self._rig, self._rig.watcher
        assert watcher is not None
        leader = Locks(str(rig.state)).leader()
        wait_for("the watcher to lead", lambda: leader.holder() == watcher.pid)
        self.edit()
        time.sleep(rig.chance.uniform(0, 1))
        watcher.send_signal(signal.SIGSTOP)
        try:
            thaw_at = time.monotonic() + FROZEN_FOR
            status = rig.command("status")
            rig.tally.check(
                status.returncode and f"pid {watcher.pid}" in status.stdout,
                f"status did not name the frozen leader:\n{status.stdout}{status.stderr}",
            )
            time.sleep(max(thaw_at - time.monotonic(), 0))
            now = time.monotonic()
            longest = now - min(self._writers.calling_since.copy().values(), default=now)
            rig.tally.check(
                longest <= FROZEN_FOR, f"a call had waited for {longest:.0f} s on the frozen leader"
            )
        finally:
            watcher.send_signal(signal.SIGCONT)

    def fill_disk(self) -> None:
        path = self._rig.disk / "filler"
        with suppress(OSError), path.open("wb", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass
        self.edit()
        time.sleep(10)
        path.unlink()

    def damage_ledger(self) -> None:
        # By another process: closing the file here would drop the locks that this one's SQLite holds on it.
        paths = [self._rig.state / name for name in ("ledger.db", "ledger.db-wal")]
        subprocess.run(["shred", "--exact", "--iterations=1", *paths], check=True)
