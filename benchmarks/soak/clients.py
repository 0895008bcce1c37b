"""Two clients of the HTTP API. Each gives a command's output as it comes."""

import http.client
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from soak.rig import CallFailed


class KeyRefused(Exception):
    pass


class CutShort(Exception):
    """Nothing kills the API's server, so an answer that has begun must end with an exit code or an error."""


def _output(lines: Iterable[str | bytes]) -> Iterator[str]:
    for event in map(json.loads, lines):
        event = event.get("error", event)
        if event.get("stream") == "stdout":
            yield event["text"]
        elif event.get("code") == "AuthenticationException":
            raise KeyRefused(event["detail"])
        elif "code" in event:
            raise CallFailed(event["code"], event["detail"])
        elif event.get("exitCode"):
            raise CallFailed(f"exit code {event['exitCode']}")
        elif "exitCode" in event:
            return
    raise CutShort


class V1:
    def __init__(self, address: str, key: str) -> None:
        self._address, self._key = address, key

    @contextmanager
    def _post(self, path: str, **body: object) -> Iterator[http.client.HTTPResponse]:
        headers = {"X-API-Key": self._key, "Content-Type": "application/json"}
        answer = None
        try:
            with closing(http.client.HTTPConnection(self._address, timeout=120)) as connection:
                connection.request("POST", f"/v1/sandboxes{path}", json.dumps(body), headers)
                if (answer := connection.getresponse()).status == 401:
                    raise KeyRefused(answer.read())
                if answer.status == 500:
                    raise RuntimeError(f"the API's server failed: {answer.read()!r}")
                if answer.status >= 300:
                    raise CallFailed(json.load(answer)["code"])
                yield answer
        except (ConnectionError, http.client.HTTPException) as error:
            raise (CutShort() if answer else CallFailed("no connection")) from error

    def find(self, session: str) -> str:
        with self._post("", session=session) as answer:
            return str(json.load(answer)["id"])

    def exec(self, session: str, command: str) -> Iterator[str]:
        with self._post(f"/{self.find(session)}/exec", command=command, timeout=60) as answer:
            ran = json.load(answer)
        yield ran["stdout"]
        if ran["exitCode"]:
            raise CallFailed(f"exit code {ran['exitCode']}")

    def stream(self, session: str, command: str) -> Iterator[str]:
        with self._post(f"/{self.find(session)}/stream", command=command, timeout=60) as answer:
            yield from _output(answer)


class Sdk:
    """In a process of its own, with none of the user's settings and no way out but to the API."""

    def __init__(self, address: str, key: str, home: Path) -> None:
        urls = dict.fromkeys(
            ("E2B_API_URL", "E2B_SANDBOX_URL", "HTTP_PROXY", "HTTPS_PROXY"), f"http://{address}"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sdk_process.py")],
            env={**urls, "E2B_API_KEY": key, "NO_PROXY": "127.0.0.1", "HOME": str(home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def stream(self, command: str) -> Iterator[str]:
        assert self._process.stdout is not None
        print(command, file=self._process.stdin, flush=True)
        yield from _output(self._process.stdout)

    def close(self) -> None:
        with self._process:
            self._process.kill()
