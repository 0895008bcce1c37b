"""The HTTP API beside the library: one command, many clients at once, and a large file each way."""

import http.client
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench import Results, instance, medians_in_turns_ms, resident_mib, seconds, until
from sandctl import SandboxManager

KEY, CALLS, CLIENTS, MIB = "a-key-for-the-benchmark", 500, 200, 1024


class Client:
    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(address)

    def open(self, method: str, path: str, body: Any = None) -> http.client.HTTPResponse:
        headers = {"X-API-Key": KEY, "Content-Type": "application/json"}
        self._connection.request(method, f"/v1/sandboxes{path}", body, headers)
        answer = self._connection.getresponse()
        assert answer.status < 300, answer.read()
        return answer

    def post(self, path: str, **body: object) -> Any:
        return json.load(self.open("POST", path, json.dumps(body).encode()))


def measure(results: Results) -> None:
    with instance() as one:
        one.write({"controller": {"api": {"listen": "127.0.0.1:0", "keys": {"bench": {"key": KEY}}}}})
        with one.watcher(), SandboxManager(one.path, watch=False) as manager:
            status = one.command("status", "--json")
            address = until(lambda: json.loads(subprocess.check_output(status))["watcher"].get("api"))
            box = "/" + (client := Client(address)).post("")["id"]
            direct = manager.get_or_create()
            ours, library = medians_in_turns_ms(
                lambda: client.post(f"{box}/exec", command="echo hello"),
                lambda: direct.exec("echo hello"),
                runs=CALLS,
            )
            results.add("`echo hello` over HTTP", ours, "ms", "the library", library)

            def failures(number: int) -> int:
                own = Client(address)
                return sum(
                    own.post(f"{box}/exec", command=f"echo {number}")["stdout"] != f"{number}\n"
                    for _ in range(10)
                )

            with ThreadPoolExecutor(CLIENTS) as pool:
                results.add(
                    f"Failures in ten commands each of {CLIENTS} clients",
                    sum(pool.map(failures, range(CLIENTS))),
                    "",
                )
            server = int(subprocess.check_output(["pgrep", "-f", f"http.server {one.folder}"]))
            before, client = resident_mib(server, "VmHWM"), Client(address)

            def download() -> None:
                answer = client.open("GET", f"{box}/files?path=large")
                assert sum(map(len, iter(lambda: answer.read(1 << 20), b""))) == MIB << 20

            pieces = (bytes(1 << 20) for _ in range(MIB))
            results.add(
                "1 GiB in",
                MIB / seconds(lambda: client.open("PUT", f"{box}/files?path=large", pieces).read()),
                "MiB/s",
            )
            results.add("1 GiB out", MIB / seconds(download), "MiB/s")
            results.add("Growth of the server's peak memory", resident_mib(server, "VmHWM") - before, "MiB")
