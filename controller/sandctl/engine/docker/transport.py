"""An HTTP session to an engine's address: a Unix socket, TCP with or without TLS, or the ssh client."""

import http.client
import shlex
import shutil
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from docker.errors import DockerException, TLSParameterError
from docker.utils import kwargs_from_env, parse_host

from sandctl.engine.docker.endpoint import Endpoint
from sandctl.errors import EngineUnavailable

_KEPT_CONNECTIONS = 32
Dial = Callable[[float | None], socket.socket]


def open_session(endpoint: Endpoint, environ: Mapping[str, str]) -> tuple[requests.Session, str]:
    """Returns a session and the start of its URLs. docker-py's session is not used, since it fails on any login that it
    can't parse.
    """
    session, address = requests.Session(), endpoint.address
    session.trust_env = False  # the environment's proxy and certificates are meant for the web
    try:
        if address.startswith("ssh://"):
            dial = partial(_dial_ssh, address, _ssh_command(address))
        elif (url := parse_host(address)).startswith("http+unix://"):
            dial = partial(_dial_unix, "/" + url.removeprefix("http+unix://").lstrip("/"))
        else:
            if tls := kwargs_from_env(environ).get("tls") or endpoint.tls:
                tls.configure_client(session)
            url = parse_host(address, tls=bool(tls))
            session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=_KEPT_CONNECTIONS))
            return session, url
    except TLSParameterError:
        raise EngineUnavailable(
            f"TLS to {address} needs ca.pem, cert.pem and key.pem in DOCKER_CERT_PATH, or else in ~/.docker"
        ) from None
    except (DockerException, ValueError):
        raise EngineUnavailable(
            f"{address} is not an engine's address; write DOCKER_HOST as unix:///PATH, tcp://HOST:PORT or ssh://USER@HOST"
        ) from None
    session.mount("http://", _Dialling(dial))
    return session, "http://localhost"


class _Connection(urllib3.connection.HTTPConnection):
    def __init__(self, *arguments: Any, dial: Dial, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._dial = dial

    def connect(self) -> None:
        self.sock = self._dial(self.timeout if isinstance(self.timeout, int | float) else None)


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _Dialling(requests.adapters.HTTPAdapter):
    """Each request has a pool of its own, so no other is ever given a connection that a stream took over."""

    def __init__(self, dial: Dial) -> None:
        super().__init__()
        self._dial = dial

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> _Pool:
        return _Pool("localhost", maxsize=_KEPT_CONNECTIONS, dial=self._dial)


def _dial_unix(path: str, timeout: float | None) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def _ssh_command(address: str) -> list[str]:
    url = urlsplit(address)
    if not url.hostname or url.password:
        raise ValueError(address)
    host = ["--host", f"unix://{url.path}"] if url.path.strip("/") else []
    return [
        *("ssh", "-T", "-o", "BatchMode=yes"),  # nobody is there to answer a prompt
        *(("-l", unquote(url.username)) if url.username else ()),
        *(("-p", str(url.port)) if url.port else ()),
        "--",
        # As it was written, since `Host` in ssh's config minds the case.
        url.hostname if ":" in url.hostname else url.netloc.rpartition("@")[2].partition(":")[0],
        shlex.join(["docker", *host, "system", "dial-stdio"]),
    ]


def _dial_ssh(address: str, command: list[str], timeout: float | None) -> socket.socket:
    """Returns a socket whose other end is ssh's input and output, so that deadlines and half-closing work."""
    if not shutil.which("ssh"):
        raise EngineUnavailable(f"{address} needs the ssh client, which is not on PATH; install OpenSSH")
    near, far = socket.socketpair()
    with tempfile.TemporaryFile() as complaints:
        with far:
            # In a session of its own, since Ctrl-C is for sandctl to pass on.
            process = subprocess.Popen(
                command, stdin=far.fileno(), stdout=far.fileno(), stderr=complaints, start_new_session=True
            )
        end = weakref.finalize(near, _end, process)
        near.settimeout(timeout)
        try:
            near.sendall(b"GET /_ping HTTP/1.1\r\nHost: localhost\r\n\r\n")
            with http.client.HTTPResponse(near) as response:
                response.begin()
                response.read()
        except (OSError, http.client.HTTPException) as error:
            near.close()
            end()
            complaints.seek(0)
            said = complaints.read().decode(errors="replace").strip().splitlines() or [str(error)]
            raise EngineUnavailable(
                f"can't reach the container engine at {address} ({said[-1]}); "
                "ssh must log in there without a prompt, and be able to run `docker ps`"
            ) from None
    return near


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
