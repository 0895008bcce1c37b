"""Sandboxes call a mock server through the proxy, while the value that it wants is rotated."""

import http.server
import os
import random
import re
import secrets
import ssl
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

import trustme

from soak.rig import CallFailed, Part, Rig


class _Handler(http.server.BaseHTTPRequestHandler):
    server: "_Server"

    def log_message(self, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        """It repeats the value, as a careless server would."""
        value = self.headers.get("Authorization", "")
        self.server.credentials.judge(value, int(self.path[1:]))
        self.send_response(200)
        self.send_header("X-Seen", value)
        self.send_header("Content-Length", str(len(body := f"seen {value}\n".encode())))
        self.end_headers()
        self.wfile.write(body)


class _Server(http.server.ThreadingHTTPServer):
    credentials: "Credentials"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client may be killed at any moment."""


class Credentials(Part):
    def __init__(self, rig: Rig) -> None:
        self._rig, self._file = rig, rig.one.folder / "key"
        self._secret, self._generation = secrets.token_hex(12), 0
        self._store()
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(pem := str(rig.one.folder / "ca.pem"))
        os.environ["SSL_CERT_FILE"] = pem
        self._server = server = _Server(("127.0.0.1", 0), _Handler)
        server.credentials = self
        # Each handshake is left to its own thread, so that a frozen proxy holds up no other.
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self._host = f"127.0.0.1:{server.server_port}"
        rig.top["credentials"] = {
            "mock": {"variable": "API_KEY", "from": {"file": "key"}, "hosts": [self._host]}
        }
        rig.sandbox["credentials"] = ["mock"]
        self.loads = [self.call, self.rotate]

    def _store(self) -> None:
        (new := self._file.with_suffix(".new")).write_text(f"{self._secret}-{self._generation + 1}")
        new.replace(self._file)
        self._generation += 1

    def rotate(self) -> None:
        time.sleep(1)
        self._store()
        self._rig.tally.count("credentials", "rotations")

    def judge(self, value: str, oldest: int) -> None:
        """A value is valid unless it had been replaced before the command began."""
        secret, _, generation = value.rpartition("-")
        if secret != self._secret:
            self._rig.tally.faults.append("the server got a request without the real value")
        elif int(generation) < oldest:
            self._rig.tally.faults.append(f"the server got value {generation} after {oldest} had replaced it")
        else:
            self._rig.tally.count("credentials", "valid requests")

    def call(self) -> None:
        time.sleep(0.2)
        box = self._rig.manager.get(session=random.choice(self._rig.sessions))
        request = f'curl -fsSi -m 20 -H "Authorization: $API_KEY" https://{self._host}/{self._generation}'
        result = box.exec(f"env; cat /proc/[0-9]*/environ; {request} >answer && cat answer", timeout=60)
        self._rig.tally.check(self._secret not in result.stdout + result.stderr, "a sandbox saw the value")
        if result.exit_code:
            status = re.search(r"returned error: (\d+)", result.stderr)
            raise CallFailed(f"status {status[1]}" if status else f"exit code {result.exit_code}")
        self._rig.tally.check("\nseen " in result.stdout, "a sandbox got an answer that is not the server's")
        self._rig.tally.count("credentials", "answers")

    def verify(self) -> None:
        rig = self._rig
        self.call()  # at rest, nothing excuses a failure
        # By another process: closing a database here would drop the locks that this one's SQLite holds on it.
        search: list[str | Path] = [
            "grep",
            "-rlsF",
            "--devices=skip",
            self._secret,
            rig.one.folder / "storage",
            rig.state,
            rig.log,
        ]
        holders = subprocess.run(search, capture_output=True, text=True, check=False).stdout
        rig.tally.check(not holders, f"the value is stored in:\n{holders}")
        rig.tally.require("credentials", "rotations", "valid requests", "answers")

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
