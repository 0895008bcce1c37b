"""Snapshots by hand and on a schedule, restores and forks."""

import hashlib
import random
import time

from sandctl import Sandbox, SandctlError, SnapshotNotFound
from soak.rig import CallFailed, Part, Rig

SESSION, FORKS = "snapshots", "forks"
# Past this many, the oldest is checked and removed, so that a long run does not fill the disk.
MOST_KEPT = 30
LISTING = "find . -type f ! -name '.sandctl-*' -exec sha256sum {} +"
Files = dict[str, str]


def _files(box: Sandbox) -> Files:
    if (result := box.exec(LISTING, timeout=60)).exit_code:
        raise CallFailed(f"exit code {result.exit_code}")
    return {path: digest for digest, path in map(str.split, result.stdout.splitlines())}


class Snapshots(Part):
    """Those by hand are of a sandbox that nothing else writes to, so what each holds is known."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._held: dict[str, Files] = {}
        rig.sandbox["sessions"].append(SESSION)
        rig.sandbox["snapshots"] = {"every": "15s", "keep": 2}
        self.loads = [self.use]

    @property
    def _box(self) -> Sandbox:
        return self._rig.manager.get(session=SESSION)

    def use(self) -> None:
        time.sleep(0.5)
        self._take()
        if len(self._held) > MOST_KEPT:
            self._restore(oldest := next(iter(self._held)))
            del self._held[oldest]
            self._box.remove_snapshot(oldest)
        elif random.random() < 0.3:
            self._restore(random.choice(list(self._held)))
        if random.random() < 0.1:
            self._fork(random.choice(list(self._held)))

    def _take(self) -> None:
        path, content = f"./{random.randrange(3)}/{random.randrange(3)}", random.randbytes(20_000)
        self._box.write_file(path, content)
        files = _files(self._box) | {path: hashlib.sha256(content).hexdigest()}
        self._box.snapshot(name := f"by-hand-{next(self._rig.numbers)}")
        self._held[name] = files
        self._rig.tally.count("snapshots", "taken by hand")

    def _restore(self, name: str) -> None:
        try:
            self._box.restore(name)
        except SnapshotNotFound:
            self._rig.tally.faults.append(f"snapshot {name} is lost")
            return
        self._rig.tally.check(_files(self._box) == self._held[name], f"snapshot {name} restored other files")
        self._rig.tally.count("snapshots", "restores")

    def _fork(self, name: str) -> None:
        try:
            before = _files(self._box)
            fork = self._box.fork(FORKS, str(next(self._rig.numbers)), snapshot=name)
            self._rig.tally.check(_files(fork) == self._held[name], f"a fork of {name} has other files")
            fork.write_file(f"in-fork-of-{name}", "")
            self._rig.tally.check(_files(self._box) == before, "a write to a fork reached its original")
            self._rig.tally.count("snapshots", "forks")
        finally:
            self._rig.manager.remove(FORKS, purge=True, now=True)

    def _verify_scheduled(self, session: str) -> None:
        """A log only grows, so each snapshot holds a start of it, and no less than the one before."""
        box = self._rig.manager.get(session=session)
        whole, earlier = box.exec("cat log").stdout, ""
        for snapshot in box.snapshots():
            box.write_file("log", "not restored")
            box.restore(snapshot)
            log = box.exec("cat log").stdout
            self._rig.tally.check(
                whole.startswith(log) and log.startswith(earlier),
                f"a scheduled snapshot of sandbox {session} holds a log that never was",
            )
            earlier = log
            if log:
                self._rig.tally.count("snapshots", "scheduled ones restored")
        box.write_file("log", whole)

    def verify(self) -> None:
        rig = self._rig
        # Each restore adds a snapshot, which would push out one that is still to be checked.
        del rig.sandbox["snapshots"]
        rig.save()
        rig.manager.reconcile()
        try:
            for name in self._held:
                self._restore(name)
            if self._held:
                self._fork(next(iter(self._held)))
            for session in rig.sessions:
                self._verify_scheduled(session)
        except SandctlError as error:
            rig.tally.faults.append(f"a snapshot can't be read: {error!r}")
        rig.tally.require("snapshots", "taken by hand", "restores", "forks", "scheduled ones restored")
