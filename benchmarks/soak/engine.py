"""The soak's own engine."""

import os
import subprocess
import sys
from pathlib import Path

ENGINES = Path(__file__).parents[2] / "scripts/engines"


class Engine:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        if subprocess.run([ENGINES, "running", kind], check=False).returncode == 0:
            sys.exit(f"{kind} is running, and the soak restarts only an engine that it has started")

    def start(self) -> None:
        os.environ["DOCKER_HOST"] = subprocess.check_output([ENGINES, "up", self._kind], text=True).strip()

    def stop(self) -> None:
        subprocess.run([ENGINES, "down", self._kind], check=True)
