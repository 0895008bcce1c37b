"""A warm cell, beside jupyter_client with a kernel on the host."""

import subprocess

from jupyter_client.manager import run_kernel

from bench import Results, instance, median_ms
from sandctl import SandboxManager

CELLS = 300


def measure(results: Results) -> None:
    with instance() as one, run_kernel(stderr=subprocess.DEVNULL) as client:
        one.write(docker={"image": "sandctl-data:latest"})
        with SandboxManager(one.path, watch=False) as manager:
            box = manager.get_or_create()
            assert box.run_code("1+1").text == "2"
            ours = median_ms(lambda: box.run_code("1+1"), CELLS)
        theirs = median_ms(lambda: client.execute_interactive("1+1", output_hook=lambda _: None), CELLS)
        results.add('A warm `run_code("1+1")`', ours, "ms", "jupyter_client on the host", theirs)
