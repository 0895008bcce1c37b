"""The connection to the engine, and the one place where its errors become sandctl's.

Requests are made directly, because docker-py's own methods leave some calls with no deadline.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import requests
import urllib3

from sandctl.engine.docker.endpoint import Endpoint, locate
from sandctl.engine.docker.transport import open_session
from sandctl.errors import EngineUnavailable, Refused

READ_TIMEOUT = 15.0
WRITE_TIMEOUT = 90.0
# This is Docker 29's version. A later one may drop fields that sandctl reads, and engines still accept earlier ones.
NEWEST_API = "1.52"
# Each write gets a new connection. A Docker that is shutting down refuses those, but still serves the
# ones it has, and a container that it starts then can be left impossible to remove.
_WRITE_HEADERS = {"Content-Type": "application/json", "Connection": "close"}
_WRONG_VERSION = re.compile(r"client version \S+ is too (old|new)")
T = TypeVar("T")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


class Client:
    def __init__(self, address: str | None = None, read_timeout: float = READ_TIMEOUT) -> None:
        self._environ = dict(os.environ) | ({"DOCKER_HOST": address} if address else {})
        self._read_timeout = read_timeout
        self._version: dict[str, Any] | None = None
        self._endpoint: Endpoint | None = None
        self._way: tuple[requests.Session, str] | None = None

    @property
    def address(self) -> str:
        return self._locate().address

    def _locate(self) -> Endpoint:
        """Finds the engine once, so that `docker context use` does not move a running program to another engine."""
        if self._endpoint is None or self._endpoint.fault:
            self._endpoint = locate(self._environ)
        return self._endpoint

    def _open(self) -> tuple[requests.Session, str]:
        if (endpoint := self._locate()).fault:
            raise EngineUnavailable(endpoint.fault)
        return open_session(endpoint, self._environ)

    # No lock guards this. If the engine is silent, callers would wait out each other's timeouts behind one.
    @property
    def version(self) -> dict[str, Any]:
        if (version := self._version) is None:
            version = self._exchange("GET", "/version")
            if not isinstance(version, dict) or not isinstance(version.get("ApiVersion"), str):
                raise self._not_an_engine()
            if _numbers(oldest := version.get("MinAPIVersion") or "") > _numbers(NEWEST_API):
                raise EngineUnavailable(
                    f"the container engine at {self.address} needs version {oldest} of Docker's API, "
                    f"and this sandctl speaks up to {NEWEST_API}; upgrade sandctl"
                )
            self._version = version
        return version

    @property
    def api_version(self) -> str:
        return str(min(self.version["ApiVersion"], NEWEST_API, key=_numbers))

    @property
    def is_podman(self) -> bool:
        return any("Podman" in part["Name"] for part in self.version.get("Components") or ())

    def _versioned(self, send: Callable[[str], T]) -> T:
        """An engine that is upgraded under a running program may refuse the version that they had agreed."""
        try:
            return send(f"/v{self.api_version}")
        except Refused as error:
            if error.status != 400 or not _WRONG_VERSION.match(error.message):
                raise
        self._version = None
        return send(f"/v{self.api_version}")

    def request(
        self, method: str, path: str, *, timeout: float | None = None, **options: Any
    ) -> requests.Response:
        timeout = timeout or (self._read_timeout if method == "GET" else WRITE_TIMEOUT)

        def send(version: str) -> requests.Response:
            session, base = self._way = self._way or self._open()
            with self.translated():
                response = session.request(method, f"{base}{version}{path}", timeout=timeout, **options)
                if (status := response.status_code) >= 400:
                    raise Refused(status, Refused.message_in(response.content, status))
                return response

        return self._versioned(send)

    def call(self, method: str, path: str, body: Any = None, **params: Any) -> Any:
        """Sends and returns JSON. It uses a pool of connections directly, which costs half as much as a session."""
        url = f"{quote(path)}?{urlencode(params)}"
        return self._versioned(lambda version: self._exchange(method, version + url, body))

    def _exchange(self, method: str, url: str, body: Any = None) -> Any:
        reading = method == "GET"
        with self.translated():
            response = (self._readers if reading else self._writers).urlopen(
                method,
                url,
                body and json.dumps(body),
                {} if reading else _WRITE_HEADERS,
                retries=False,
                timeout=self._read_timeout if reading else WRITE_TIMEOUT,
                assert_same_host=False,
            )
        if response.status >= 400:
            raise Refused(response.status, Refused.message_in(response.data, response.status))
        try:
            return json.loads(response.data.strip() or "null")  # Podman answers some calls with a blank line
        except ValueError:
            raise self._not_an_engine() from None

    def _not_an_engine(self) -> EngineUnavailable:
        return EngineUnavailable(
            f"what answers at {self.address} is not a container engine; check DOCKER_HOST"
        )

    def get(self, path: str, **params: Any) -> Any:
        return self.call("GET", path, **params)

    @cached_property
    def _readers(self) -> Any:
        return self._pool()

    @cached_property
    def _writers(self) -> Any:
        return self._pool()

    def _pool(self) -> Any:
        # Each pool needs its own session, since over TCP a session returns the same pool every time.
        session, base = self._open()
        adapter: Any = session.get_adapter(base)
        request = requests.Request("GET", base).prepare()
        connections = adapter.get_connection_with_tls_context(request, session.verify, None, session.cert)
        adapter.cert_verify(connections, base, session.verify, session.cert)
        return connections

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._unavailable(error) from None

    def _unavailable(self, error: BaseException) -> EngineUnavailable:
        causes = list(_causes(error))
        at = f"the container engine at {self.address}"
        if any(isinstance(cause, PermissionError) for cause in causes):
            return EngineUnavailable(
                f"no permission to use {at}; join its group (`sudo usermod -aG docker $USER`, then log in again), "
                "or set DOCKER_HOST to an engine of your own"
            )
        if any(
            isinstance(cause, TimeoutError | requests.Timeout | urllib3.exceptions.ReadTimeoutError)
            for cause in causes
        ):
            return EngineUnavailable(
                f"{at} did not answer in time; check that `docker ps` works, or restart the engine"
            )
        reason = getattr(causes[-1], "strerror", None) or causes[-1]
        return EngineUnavailable(
            f"can't reach {at} ({reason}); start Docker, or set DOCKER_HOST to where it runs"
        )

    def close(self) -> None:
        for pool in {"_readers", "_writers"} & set(vars(self)):
            vars(self).pop(pool).close()
        if self._way is not None:
            self._way[0].close()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
