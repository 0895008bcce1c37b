"""Whether a cluster enforces NetworkPolicy, tried between two Pods made for that.

One connects to the other while a policy allows it. Then it is labelled as a sandbox is, and must no
longer get through. Without the first step, a broken listener would pass for a working policy.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from secrets import token_hex

from sandctl.engine.capture import capture
from sandctl.engine.kubernetes import manifests, pods
from sandctl.engine.kubernetes.client import Client, Json
from sandctl.engine.protocol import INSTANCE, Engine
from sandctl.errors import EngineError
from sandctl_policy.spec import UNFENCED

_PAIR, _OPEN = "sandctl.trial", "sandctl.trial-open"
_PORT = 8765
_LIFETIME, _START_PATIENCE = 600, 300.0
_ONE_TRY, _TAKES_HOLD_WITHIN = 5.0, 10.0
_REFUSALS_NEEDED = 3
_WAIT = f"exec sleep {_LIFETIME}"
_LISTEN = f"""
command -v python3 >/dev/null && exec python3 -c '
import socket
listener = socket.create_server(("", {_PORT}), dualstack_ipv6=(both := socket.has_dualstack_ipv6()),
                                family=socket.AF_INET6 if both else socket.AF_INET)
while True: listener.accept()[0].close()'
while :; do nc -l -p {_PORT} </dev/null || sleep 1; done
"""
_CONNECT = f"""
exec 3>&2 2>/dev/null
if command -v python3 >/dev/null
then python3 -c 'import socket, sys; socket.create_connection((sys.argv[1], {_PORT}), 1)' "$1"
else command -v nc >/dev/null || exit 127; nc -w 1 "$1" {_PORT} </dev/null
fi && echo reached || echo refused
"""


def passing_pod(role: str, bare: Json, fence: Json, token: str = "", script: str = _WAIT) -> Json:
    """A short-lived Pod that is made only to test the cluster. Pods with the same `token` belong together."""
    container = bare["containers"][0] | {"command": ["/bin/sh", "-c", script], "resources": manifests.SMALL}
    labels = {INSTANCE: fence["metadata"]["labels"][INSTANCE], _PAIR: token, _OPEN: token}
    name = manifests.pod_name(f"sandctl-trial-{role}")
    return {
        "metadata": {"name": name, "labels": labels, "ownerReferences": manifests.owned_by(fence)},
        # With a deadline, so that one that a crash leaves behind holds nothing for long.
        "spec": bare | {"containers": [container], "activeDeadlineSeconds": _LIFETIME},
    }


def is_enforced(engine: Engine, client: Client, bare: Json, fence: Json) -> bool:
    """`bare` is the Pods' specification, and `fence` the policy that should cut one off."""
    token, fenced = token_hex(4), fence["spec"]["podSelector"]["matchLabels"]
    with ExitStack() as stack:

        def make(role: str, script: str) -> Json:
            pod = passing_pod(role, bare, fence, token, script)
            stack.callback(client.find, "DELETE", f"pods/{pod['metadata']['name']}")
            return client.call("POST", "pods", pod)

        listener, caller = make("listener", _LISTEN), make("caller", _WAIT)
        pair = [{"podSelector": {"matchLabels": {_PAIR: token}}}]
        allowed = {
            "podSelector": {"matchLabels": {_OPEN: token}},
            "ingress": [{"from": pair}],
            "egress": [{"to": pair}],
        }
        meta = {"name": f"sandctl-trial-{token}", "ownerReferences": manifests.owned_by(listener)}
        client.call("POST", "networkpolicies", {"metadata": meta, "spec": allowed})
        address = _running(client, listener)["status"]["podIP"]
        name = _running(client, caller)["metadata"]["name"]

        def answer() -> str:
            found = capture(engine, name, ["/bin/sh", "-c", _CONNECT, "sh", address], _ONE_TRY)
            if found.exit_code == 127:
                raise _undecided("the image has neither python3 nor nc")
            return found.output.strip()

        if not _soon(lambda: answer() == "reached", 3 * _TAKES_HOLD_WITHIN):
            raise _undecided("two Pods can't connect even where a policy allows it")
        client.call("PATCH", f"pods/{name}", {"metadata": {"labels": {**fenced, _OPEN: None}}})
        is_cut_off = _comes_to_refuse(answer)
        _running(client, listener)
        return is_cut_off


def _comes_to_refuse(answer: Callable[[], str]) -> bool:
    """Whether connections come to be refused. A try that hangs counts as neither reached nor refused."""
    began, refusals = time.monotonic(), 0
    while (waited := time.monotonic() - began) < _START_PATIENCE:
        word = answer()
        refusals = refusals + 1 if word == "refused" else 0
        if refusals == _REFUSALS_NEEDED or (word == "reached" and waited > _TAKES_HOLD_WITHIN):
            return word == "refused"
        time.sleep(0.2)
    raise _undecided("its Pods do not answer")


def clear_leftovers(client: Client, found: list[Json]) -> None:
    """Deletes the Pods of a trial that was cut short. Recent ones stay, since another process may be using them."""
    for meta in (pod["metadata"] for pod in found if _PAIR in pod["metadata"]["labels"]):
        if time.time() > pods.created_at(meta) + _LIFETIME:
            client.find("DELETE", f"pods/{meta['name']}")


def _undecided(why: str) -> EngineError:
    return EngineError(
        f"can't tell whether this cluster enforces NetworkPolicy ({why}); correct that, or set {UNFENCED}: true"
    )


def _soon(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return holds


def _running(client: Client, pod: Json) -> Json:
    deadline = time.monotonic() + _START_PATIENCE
    while True:
        pod = client.call("GET", f"pods/{pod['metadata']['name']}")
        if (details := pods.details_of(pod)).status == "running":
            return pod
        if details.outlook == "hopeless" or time.monotonic() > deadline:
            raise EngineError(
                f"the Pod that tries this cluster's NetworkPolicy does not run: {details.reason}"
            )
        time.sleep(0.2)
