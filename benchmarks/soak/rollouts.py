"""Releases that pass, fail at once or fail on trial, with halts, undos and pauses."""

import time
from functools import partial

from soak.mishaps import Mishaps
from soak.rig import Part, Rig, wait_for
from soak.writers import Writers

CANARIES, CANARY_SECONDS = 1, 3
# A `late` release passes once in each container, so only a canary's trial can catch it.
CHECK = "case $RELEASE in bad*) exit 3 ;; late*) mkdir /tmp/checked ;; esac"


class Rollouts(Part):
    def __init__(self, rig: Rig, writers: Writers, mishaps: Mishaps) -> None:
        self._rig, self._writers, self._mishaps = rig, writers, mishaps
        rig.controller["rollout"] |= {"canary": CANARIES, "canaryTime": f"{CANARY_SECONDS}s"}
        rig.sandbox["healthCheck"] = {"command": CHECK, "interval": "1m", "failures": 2}
        rig.env["RELEASE"] = "good-0"

    def _release(self, kind: str) -> str:
        self._rig.env["RELEASE"] = release = f"{kind}-{next(self._rig.numbers)}"
        self._rig.save()
        return release

    def _steer(self, *arguments: str) -> None:
        ran = self._rig.command("rollout", *arguments)
        self._rig.tally.check(
            ran.returncode == 0, f"rollout {arguments[0]} failed:\n{ran.stdout}{ran.stderr}"
        )

    def _is(self, stage: str) -> bool:
        return any(one["stage"] == stage for one in self._rig.report("rollout", "status")["rollouts"])

    def _serving(self) -> set[str]:
        return {wait_for("an answer", partial(self._writers.run, one)) for one in self._rig.sessions}

    def _expect(self, release: str, when: str) -> None:
        serving = self._serving()
        self._rig.tally.check(serving == {release}, f"{when}, sandboxes ran {serving} and not {release}")

    def _shake(self) -> None:
        """A stage must outlast its watcher, and a container that is lost in it must come back as it was."""
        self._mishaps.kill_watcher()
        self._mishaps.kill_container()
        time.sleep(2 * CANARY_SECONDS)

    def _halt_and_undo(self, kind: str, most_served: int) -> None:
        rig = self._rig
        rig.settle()
        good, bad = rig.env["RELEASE"], self._release(kind)
        wait_for(f"{bad} to halt", lambda: self._is("halted") or len(self._writers.served[bad]) > most_served)
        self._shake()
        rig.tally.check(self._is("halted"), f"{bad} did not stay halted")
        rig.tally.count("rollouts", "halts")
        self._serving()
        self._steer("undo", "--force")
        self._mishaps.kill_watcher()
        rig.settle()
        rig.tally.check(rig.report("rollout", "status")["undoneTo"], f"the undo of {bad} did not last")
        self._expect(good, "after an undo")
        rig.tally.count("rollouts", "undos")
        served = len(self._writers.served[bad])
        rig.tally.check(served <= most_served, f"{bad} served in {served} sandboxes")
        self._release("good")

    def bad_release(self) -> None:
        self._halt_and_undo("bad", 0)

    def bad_canary(self) -> None:
        self._halt_and_undo("late", CANARIES)

    def pause_and_resume(self) -> None:
        rig = self._rig
        rig.settle()
        self._steer("pause")
        old, new = rig.env["RELEASE"], self._release("good")
        self._shake()
        self._expect(old, "in a pause")
        self._steer("resume")
        rig.settle()
        self._expect(new, "after a pause")
        rig.tally.count("rollouts", "pauses")

    def verify(self) -> None:
        self._expect(self._rig.env["RELEASE"], "at the end")
