"""What a sandbox finds on its own loopback, and the variables that tell its commands so."""

from dataclasses import dataclass

from sandctl.gateway.folder import BROWSER_SOCKET, EGRESS_SOCKET
from sandctl_policy.spec import PROXY_PORT, SOCKETS
from sandctl_policy.targets import Target

AUTHORITIES = f"{SOCKETS}/authorities.pem"
TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
)
_LOCAL_NAMES = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class Loopback:
    """`listeners` gives, by port, the command that makes it listen."""

    env: dict[str, str]
    listeners: dict[int, list[str]]
    lacks_trust: bool = False
    """The sandbox has credentials, but could not be made to trust the proxy."""

    @classmethod
    def of(cls, target: Target) -> "Loopback":
        env, sockets = {}, {}
        # A loopback name that is allowed means the host's, and so must go through the proxy.
        own = [name for name in _LOCAL_NAMES if not target.egress.lists(name)]
        # If both IPv4 names lead to the host, 0.0.0.0 still reaches the sandbox's own loopback.
        own = own if set(own) - {"::1"} else ["0.0.0.0", *own]
        if target.settings["egress.allow"] or target.credentials:
            sockets[PROXY_PORT] = EGRESS_SOCKET
            env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), f"http://127.0.0.1:{PROXY_PORT}")
            env["NO_PROXY"] = ",".join(own)
            env |= {name.lower(): value for name, value in env.items()} | {"NODE_USE_ENV_PROXY": "1"}
        if target.browser:
            sockets[port := target.settings["browser.cdpPort"]] = BROWSER_SOCKET
            env["SANDCTL_CDP_URL"] = f"http://{own[0]}:{port}"
        program = ["python3", "-I", "-S", f"{SOCKETS}/process_name.py", "sandctl-port", "forwarder.py"]
        return cls(env, {port: [*program, str(port), name] for port, name in sockets.items()})
