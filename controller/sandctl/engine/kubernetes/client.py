"""The connection to a cluster, and the one place where its errors become sandctl's.

The official client finds the cluster and signs requests. Objects stay plain JSON, since its models
take seconds to import and to fill.
"""

import json
import os
import random
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from time import monotonic, sleep
from typing import Any
from urllib.parse import urlencode

import urllib3
import websocket
import yaml
from kubernetes import config
from kubernetes.client.configuration import Configuration
from kubernetes.client.exceptions import ApiException
from kubernetes.client.rest import RESTClientObject, should_bypass_proxies
from kubernetes.stream.ws_client import websocket_proxycare

from sandctl.errors import EngineError, EngineUnavailable, Refused

Json = dict[str, Any]
TIMEOUT = 30.0
PAGE = 500
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_USUAL_FILE = "~/.kube/config"
_UNUSABLE_CONFIG = (
    config.ConfigException,
    yaml.YAMLError,
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
)
_TOO_MANY, _EXPIRED = 429, 410
_FIRST_WAIT, _MOST_WAITS = 0.25, 6
# The first version that can end a command's stdin without ending its output.
_EXEC_PROTOCOL = "v5.channel.k8s.io"


class Client:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        self._context = context
        self._namespace = namespace

    @cached_property
    def _is_own_cluster(self) -> bool:
        """Whether to use this Pod's service account, which is the last choice, as for kubectl.

        It is decided once, so that a later login can't change it.
        """
        if os.environ.get("KUBECONFIG") or self._context or not _OWN_NAMESPACE.exists():
            return False
        return _current_context(_USUAL_FILE) is None

    @cached_property
    def _found(self) -> tuple[Any, str]:
        configuration = Configuration()
        files = os.environ.get("KUBECONFIG") or os.path.expanduser(_USUAL_FILE)
        # So that a write whose answer was lost is never sent again.
        configuration.retries, configuration.connection_pool_maxsize = False, 32
        configuration.keep_alive = True
        try:
            if self._is_own_cluster:
                return configuration, self._log_in_as_pod(configuration)
            contexts, current = _contexts(files, self._context)
            config.load_kube_config(files, current, configuration, persist_config=False)
        except _UNUSABLE_CONFIG as error:
            # The client's and the parser's messages quote the file, which holds credentials.
            lacking = re.search(r"Expected key ([\w-]+) in", str(error))
            reason = (
                f"it lacks {lacking[1]}"
                if lacking
                else "it, or a file that it names, is malformed or missing"
            )
            reason = str(error) if isinstance(error, _NoContext | OSError) else reason
            raise EngineUnavailable(
                f"can't use the kubeconfig {files} ({reason}); set KUBECONFIG, or correct controller.kubernetes.context"
            ) from None
        # Fixed from here on, so that logging in again can't lead to another cluster.
        self._context, self._namespace = (
            current,
            self._namespace or contexts[current].get("namespace") or "default",
        )
        return configuration, self._namespace

    def _log_in_as_pod(self, configuration: Any) -> str:
        """Loads the service account's credentials, and returns the namespace."""
        try:
            config.load_incluster_config(configuration)
            return self._namespace or _OWN_NAMESPACE.read_text().strip()
        except (config.ConfigException, OSError) as error:
            raise EngineUnavailable(
                f"can't use this Pod's service account ({str(error).rstrip('.')}); set KUBECONFIG"
            ) from None

    @property
    def configuration(self) -> Any:
        return self._found[0]

    @property
    def namespace(self) -> str:
        return self._found[1]

    @property
    def address(self) -> str:
        return f"{self.configuration.host}/namespaces/{self.namespace}"

    @cached_property
    def _rest(self) -> Any:
        self.configuration.proxy_ssl_context = self._tls
        rest = RESTClientObject(self.configuration)
        # The client has no option for a TLS context. Its files are cleared, or urllib3 would load them into ours at
        # each connection.
        rest.pool_manager.connection_pool_kw.update(
            ssl_context=self._tls, ca_certs=None, cert_file=None, key_file=None
        )
        return rest

    def _url(self, path: str, params: Json) -> str:
        """A path with no leading slash is in the namespace, such as `pods/NAME`."""
        if not path.startswith("/"):
            group = "apis/networking.k8s.io/v1" if path.startswith("networkpolicies") else "api/v1"
            path = f"/{group}/namespaces/{self.namespace}/{path}"
        return f"{self.configuration.host.rstrip('/')}{path}?{urlencode(params, doseq=True)}"

    def _signed(self) -> dict[str, str]:
        return {entry["key"]: entry["value"] for entry in self.configuration.auth_settings().values()}

    def open(self, method: str, path: str, body: Any = None, *, wait: float = TIMEOUT, **params: Any) -> Any:
        """The response, unread. `wait` bounds each silence."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"

        def attempt() -> Any:
            headers = {"Content-Type": kind, **self._signed()}
            send = partial(
                self._rest.request, method, self._url(path, params), headers, body, None, (TIMEOUT, wait)
            )
            try:
                response = send()
            except urllib3.exceptions.ProtocolError:
                if method != "GET":
                    raise
                response = send()  # a balancer may have dropped the idle connection
            if response.status >= 300:
                raise _Declined(response.status, response.read(), response.getheader("Retry-After"))
            return response.response

        return self._patiently(attempt)

    def call(self, method: str, path: str, body: Any = None, **params: Any) -> Json:
        with self.translated():
            content = self.open(method, path, body, **params).data
        with suppress(ValueError):
            if isinstance(answer := json.loads(content), dict):
                return answer
        raise EngineUnavailable(f"what answers at {self.address} is not a cluster; check KUBECONFIG")

    def find(self, method: str, path: str, body: Any = None) -> Json | None:
        """None where there is no such object."""
        try:
            return self.call(method, path, body)
        except Refused as error:
            if error.status == 404:
                return None
            raise

    def all(self, kind: str, selector: str = "") -> list[Json]:
        """Lists every page.

        If the listing expires between pages it starts again, so that a part is never taken for the whole.
        """
        found: list[Json] = []
        token, restarts = "", 0
        while True:
            try:
                page = self.call("GET", kind, labelSelector=selector, limit=PAGE, **{"continue": token})
            except Refused as error:
                if error.status != _EXPIRED or (restarts := restarts + 1) > _MOST_WAITS:
                    raise
                found, token = [], ""
                continue
            found += page["items"] or []
            if not (token := page["metadata"].get("continue")):
                return found

    def remove(self, path: str, stuck: str) -> None:
        """Returns once it is gone. `stuck` says what to do where it stays."""
        deadline, found = monotonic() + 2 * TIMEOUT, self.find("DELETE", path)
        while found and (found := self.find("GET", path)):
            if monotonic() > deadline:
                raise EngineError(f"{path} is still being deleted; {stuck}")
            sleep(0.1)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The TLS context for every connection. It verifies the chain and the name as kubectl does, on any Python."""
        configuration = self.configuration
        context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        # Python 3.13 asks for extensions that an older cluster's certificates lack, and it keeps them for life.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.hostname_checks_common_name = False
        if configuration.cert_file:
            context.load_cert_chain(configuration.cert_file, configuration.key_file)
        if not configuration.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def upgrade(self, path: str, **params: Any) -> Any:
        """Opens a WebSocket.

        The client's own `stream` is not used, since it connects with no deadline and keeps a copy of all output.
        """
        configuration, url = self.configuration, self._url(path, params)

        def attempt() -> websocket.WebSocket:
            options: Json = {"http_no_proxy": ["*"]}
            if configuration.proxy and not should_bypass_proxies(url, configuration.no_proxy or ""):
                options = websocket_proxycare({}, configuration, url, {})
            tls = {"context": self._tls, "server_hostname": configuration.tls_server_name}
            stream = websocket.WebSocket(sslopt=tls)
            headers = {**self._signed(), "Sec-WebSocket-Protocol": _EXEC_PROTOCOL}
            try:
                stream.connect("ws" + url.removeprefix("http"), header=headers, timeout=TIMEOUT, **options)
            except websocket.WebSocketBadStatusException as error:
                after = (error.resp_headers or {}).get("retry-after")
                raise _Declined(error.status_code, error.resp_body or b"", after) from None
            return stream

        return self._patiently(attempt)

    def _patiently(self, attempt: Callable[[], Any]) -> Any:
        """Retries a request that was refused for load or for its login. That is safe, since it was not carried out."""
        waits, renewed = 0, False
        while True:
            try:
                with self.translated():
                    return attempt()
            except _Declined as declined:
                if declined.is_about_login and not renewed:
                    renewed = True
                    for kept in ("_found", "_rest", "_tls"):
                        vars(self).pop(kept, None)
                    continue
                if declined.status != _TOO_MANY or waits == _MOST_WAITS:
                    raise self._explained(declined) from None
                sleep(min(max(declined.after, _FIRST_WAIT * 2**waits), TIMEOUT) * random.uniform(1, 1.25))
                waits += 1

    def _explained(self, declined: "_Declined") -> EngineError:
        status, message = declined.status, declined.message
        if declined.is_about_login:
            return EngineUnavailable(
                f"the cluster at {self.address} does not accept your credentials; log in again"
            )
        if status == _TOO_MANY or status in (502, 503, 504):
            return EngineUnavailable(f"the cluster at {self.address} is not answering ({message}); try again")
        if status == 403 and " cannot " in message:
            message += "; grant the Role in examples/kubernetes"
        if status == 404 and message.startswith("namespaces "):
            return EngineError(f"{message}; create it, or correct controller.kubernetes.namespace")
        return Refused(status, message)

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except config.ConfigException:
            raise EngineUnavailable(f"can't renew your login to {self.address}; log in again") from None
        except (
            urllib3.exceptions.HTTPError,
            websocket.WebSocketException,
            ApiException,
            OSError,
        ) as error:
            cause = error.__cause__ or error
            reason = getattr(cause, "strerror", None) or getattr(error, "reason", None) or error
            reason = str(reason).rpartition("\n")[2]  # the client puts a class's name on a line before it
            raise EngineUnavailable(
                f"can't reach the cluster at {self.address} ({reason}); check that `kubectl get pods` works"
            ) from None

    def close(self) -> None:
        if "_rest" in vars(self):
            self._rest.close()


class _NoContext(LookupError):
    pass


class _Declined(Exception):
    def __init__(self, status: int, content: bytes, after: str | None) -> None:
        self.status, self.after = status, int(after) if after and after.isdigit() else 0
        self.message = Refused.message_in(content, status)
        # A login helper that fails leaves the client with no name at all.
        self.is_about_login = status == 401 or '"system:anonymous"' in self.message


def _current_context(files: str) -> str | None:
    """The current context of the first file that sets one, as for kubectl. The client would take the last file's."""
    for path in filter(os.path.exists, map(os.path.expanduser, files.split(os.pathsep))):
        if name := dict(yaml.safe_load(Path(path).read_bytes()) or {}).get("current-context"):
            return str(name)
    return None


def _contexts(files: str, wanted: str | None) -> tuple[dict[str, Json], str]:
    """The contexts by name, and the name to use. The client's own listing fails if no context is current."""
    merged = config.kube_config.KubeConfigMerger(files).config
    if merged is None:
        raise _NoContext("there is no such file")
    contexts = {entry["name"]: entry["context"].value for entry in merged["contexts"]}
    if not (name := wanted or _current_context(files)) or name not in contexts:
        raise _NoContext(f"it has no context {name or 'in use'}, only: {', '.join(contexts)}")
    return contexts, name
