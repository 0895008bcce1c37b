"""Sandboxes under constant use and random mishaps, and then the load of crowd.py.

Run it by scripts/soak. It exits with 1 on any loss or leak.
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path

from crowd import crowd
from sandctl.memory import prepare_for_long_run
from soak.engine import Engine
from soak.rig import Rig
from soak.schedule import RARE, Soak


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument(
        "--minutes", type=float, default=10, help="of edits and kills; rare mishaps add to it"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sandboxes", type=int, default=30)
    parser.add_argument("--engine", choices=("distro-docker", "docker-26"), default="distro-docker")
    for half in ("first", "second"):
        about = f"the rare mishaps of the {half} half; by default all: {', '.join(RARE)}"
        parser.add_argument(f"--{half}", nargs="*", choices=RARE, default=RARE, metavar="NAME", help=about)
    parser.add_argument("--crowd", action=argparse.BooleanOptionalAction, default=True)
    return parser.parse_args()


def _soak(rig: Rig, engine: Engine, arguments: argparse.Namespace) -> list[str]:
    with ExitStack() as stack:
        stack.callback(rig.command, "down", "--purge", "--force", "--now")
        stack.callback(rig.stop_watcher)
        try:
            return Soak(rig, engine, stack).run(arguments.minutes * 60, arguments.first, arguments.second)
        except (Exception, KeyboardInterrupt):  # what was counted and found until then is still worth seeing
            rig.tally.faults.append(f"the soak ended early:\n{traceback.format_exc()}")
            return []


def main() -> None:
    arguments = _arguments()
    # One heap, as the manual advises hosts. Not by the variable, which the watcher would inherit.
    prepare_for_long_run()
    logging.getLogger("sandctl").addHandler(logging.NullHandler())
    # So that the engine and the mount go with it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    engine = Engine(arguments.engine)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["XDG_STATE_HOME"] = str(folder / "user")
        rig = Rig(folder, arguments.sandboxes, arguments.seed)
        rig.disk.mkdir()
        rig.log.touch()
        # Before the engine starts, since docker-26 sees no later mount.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "soak", rig.disk], check=True)
        stack.callback(lambda: subprocess.run(["umount", "--lazy", rig.disk], check=False))
        stack.callback(engine.stop)
        engine.start()
        lines = _soak(rig, engine, arguments)
        if faults := rig.tally.faults:
            print(f"The end of the watcher's log:\n{rig.log.read_text()[-5000:]}", file=sys.stderr)
        print(*rig.tally.summary(), *lines, sep="\n", flush=True)
        if arguments.crowd and not faults:
            for watch in (True, False):
                faults += crowd(arguments.minutes * 60 / 5, watch=watch)
    verdict = f"FAILED: {len(faults)} faults" if faults else "nothing was lost, repeated, leaked or left over"
    print(*rig.tally.some_faults(), verdict, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
