import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these heaps")

THREADS_AT_ONCE = """
import ctypes, threading
together = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (bytes(10_000), together.wait())) for _ in range(4)]
for thread in threads: thread.start()
for thread in threads: thread.join()
ctypes.CDLL(None).malloc_stats()
"""
PREPARE = "from sandctl.memory import prepare_for_long_run; prepare_for_long_run()"


def heaps_after(first_line, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    ran = subprocess.run(
        [sys.executable, "-c", first_line + THREADS_AT_ONCE],
        env=environment | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    return ran.stderr.count("Arena ")


def test_a_long_lived_process_keeps_one_heap_for_all_threads():
    assert heaps_after(PREPARE) == 1


def test_the_operators_own_number_of_heaps_stands():
    assert heaps_after(PREPARE, MALLOC_ARENA_MAX="3") == 3


def test_the_library_leaves_its_hosts_heaps_alone():
    assert heaps_after("from sandctl import SandboxManager") > 1
