"""Puts the parts together, and says what happens when."""

import sys
import threading
import time
import traceback
from collections.abc import Collection
from contextlib import ExitStack

from sandctl import SandboxManager, SandctlError
from soak import leaks
from soak.credentials import Credentials
from soak.engine import Engine
from soak.http_api import HttpApi
from soak.journal import Journal
from soak.mishaps import Mishaps
from soak.rig import Action, CallFailed, Rig
from soak.rollouts import Rollouts
from soak.snapshots import Snapshots
from soak.writers import Writers

# Each takes many seconds, and so happens once in each half.
RARE = (
    "long_streams",
    "bad_release",
    "freeze_watcher",
    "restart_engine",
    "bad_canary",
    "fill_disk",
    "pause_and_resume",
    "damage_ledger",
)


class Soak:
    def __init__(self, rig: Rig, engine: Engine, stack: ExitStack) -> None:
        self._rig, journal = rig, Journal(rig.tally)
        writers = Writers(rig, journal)
        self._mishaps = mishaps = Mishaps(rig, engine, writers)
        rollouts, self._api = Rollouts(rig, writers, mishaps), HttpApi(rig, journal, mishaps)
        # They are verified in this order. The API adds to the writers' logs, and snapshots are restored over them.
        self._parts = [self._api, writers, rollouts, Credentials(rig), Snapshots(rig)]
        for part in self._parts:
            stack.callback(part.close)
        owners = (mishaps, rollouts, self._api)
        self._rare = {name: getattr(one, name) for name in RARE for one in owners if hasattr(one, name)}

    def _repeat(self, load: Action, stop: threading.Event) -> None:
        while not stop.wait(0.02):
            try:
                load()
            except (SandctlError, CallFailed) as error:
                kind = error.args[0] if isinstance(error, CallFailed) else type(error).__name__
                self._rig.tally.count(f"calls that failed, in {load.__name__}", kind)
                time.sleep(0.2)
            except Exception:
                self._rig.tally.faults.append(f"an error that is not sandctl's:\n{traceback.format_exc()}")
                return

    def _spell(self, seconds: float, often: list[Action], once: Collection[str] = ()) -> None:
        """The time of what happens `once` is extra, so that it leaves room for the rest."""
        rig, stop = self._rig, threading.Event()
        loads = [load for part in self._parts for load in part.loads]
        workers = [threading.Thread(target=self._repeat, args=(load, stop)) for load in loads]
        for worker in workers:
            worker.start()
        try:
            for name in (*once, None):
                end = time.monotonic() + seconds / (len(once) + 1)
                while (left := end - time.monotonic()) > 0:
                    time.sleep(min(rig.chance.uniform(1, 6), left))
                    self._befall(rig.chance.choice(often))
                if name:
                    print(time.strftime("%H:%M:%S"), name, file=sys.stderr)
                    self._befall(self._rare[name])
        finally:
            stop.set()
            for worker in workers:
                worker.join()

    def _befall(self, mishap: Action) -> None:
        self._rig.tally.count("mishaps", mishap.__name__)
        mishap()

    def run(self, seconds: float, first: Collection[str], second: Collection[str]) -> list[str]:
        """Takes the rare mishaps of each half, and gives lines for the summary."""
        rig, mishaps = self._rig, self._mishaps
        rig.save()
        rig.one.run("reconcile")
        rig.kill_watcher()
        usual = [mishaps.edit, mishaps.kill_container] * 2 + [self._api.edit_keys]
        with SandboxManager(rig.one.path, watch=False) as rig.manager:
            for part in self._parts:
                part.start()
            self._spell(seconds * 0.4, usual + [mishaps.kill_watcher] * 2, first)
            # From here on one watcher lives, so that its growth can be seen.
            mishaps.spares_watcher = True
            self._spell(seconds * 0.1, usual)
            before = leaks.at_rest(rig, self._api)
            self._spell(seconds * 0.5, usual, second)
            lines = leaks.compare(rig, before, leaks.at_rest(rig, self._api))
            for part in self._parts:
                part.verify()
            leaks.take_down(rig)
        return lines
