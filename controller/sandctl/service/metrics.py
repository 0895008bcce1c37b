"""Prometheus metrics and a health check, on `controller.metrics`."""

import http.server
import socket
import threading
import time
from collections import Counter as Tally
from contextlib import suppress
from typing import Any, get_args

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from sandctl.errors import StateError
from sandctl.forking import keep_from_children
from sandctl.planning.actions import SandboxState
from sandctl.service.fleet import Fleet
from sandctl.store.state import State
from sandctl.threads import start_thread
from sandctl_policy.egress import split_authority

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_SLACK = 30.0


class Metrics:
    """Counts come from the ledger's events, so they include other processes' actions. No label is a sandbox's to choose."""

    def __init__(self, state: State, address: str, fleet: Fleet) -> None:
        self._fleet = fleet
        self.address = address
        self._state = state
        self._lock = threading.Lock()
        self._seen = state.events.latest()
        self._healthy_until = 0.0
        self._drifted_at: float | None = None
        self._registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self._sandboxes = Gauge(
            "sandctl_sandboxes", "Sandboxes and browsers, by state.", ["role", "state"], registry=own
        )
        self._ready = Gauge("sandctl_pool_ready", "Spares that can be claimed.", registry=own)
        self._pending = Gauge("sandctl_pending_actions", "Actions in the latest plan.", registry=own)
        self._policy = Gauge("sandctl_policy_valid", "1 where the policy on disk is in force.", registry=own)
        self._converge = Histogram(
            "sandctl_converge_seconds", "From finding drift to having none.", buckets=_SECONDS, registry=own
        )
        self._actions = Counter(
            "sandctl_actions", "Actions, claims of spares included.", ["action", "outcome"], registry=own
        )
        self._errors = Counter(
            "sandctl_errors",
            "Failed passes, actions and servers, and refused policies.",
            ["kind"],
            registry=own,
        )
        self._calls = Counter("sandctl_tool_calls", "Tool calls.", ["outcome"], registry=own)
        self._call_time = Histogram(
            "sandctl_tool_call_seconds", "How long they took.", buckets=_SECONDS, registry=own
        )
        self._egress = Counter(
            "sandctl_egress_connections", "Requests to the proxy.", ["outcome"], registry=own
        )
        self._revision = Gauge("sandctl_revision", "The revision in force.", registry=own)
        self._images = Gauge(
            "sandctl_image_info", "The newest revision's images.", ["image", "id", "revision"], registry=own
        )
        self._rollouts = Gauge("sandctl_rollouts", "Unfinished rollouts, by stage.", ["stage"], registry=own)
        self._paused = Gauge("sandctl_rollouts_paused", "1 after `rollout pause`.", registry=own)
        self._stored = Gauge(
            "sandctl_storage_bytes",
            "Held by sandboxes that have a disk limit, and by snapshots.",
            ["kind"],
            registry=own,
        )
        self._snapshots = Gauge(
            "sandctl_snapshots", "Snapshots of the sandboxes that are listed.", registry=own
        )
        self._storage_errors = Gauge(
            "sandctl_storage_errors",
            "Sandboxes that are over disk, or whose last scheduled snapshot failed.",
            registry=own,
        )
        self._server = _serve(address, self)

    def passed(self, resync: float) -> None:
        self._healthy_until = time.monotonic() + 2 * resync + _SLACK
        self._count_events()

    def note_drift(self, pending: int) -> None:
        now = time.monotonic()
        if self._drifted_at is not None and not pending:
            self._converge.observe(now - self._drifted_at)
        self._drifted_at = (self._drifted_at or now) if pending else None

    def _count_sandboxes(self) -> None:
        roles = (
            ("spare" if k.is_spare else "browser" if k.is_browser else "sandbox", s)
            for k, s in self._fleet.states().items()
        )
        counts = Tally(roles)
        for role in ("sandbox", "browser"):
            for state in get_args(SandboxState):
                self._sandboxes.labels(role, state).set(counts[role, state])
        self._ready.set(counts["spare", "running"])
        self._pending.set(self._fleet.pending)
        with suppress(StateError):
            self._count_rollouts()
            self._count_storage()

    def _count_storage(self) -> None:
        notes, targets = self._state.notes, self._state.applied.current().targets
        disk = size = count = errors = 0
        for key in self._fleet.states():
            target, kept = None if targets.refusal(key) else targets.get(key), notes.snapshots(key)
            used = note.used if target and target.spec.disk and (note := notes.disk(key)) else 0
            disk, size, count = disk + used, size + kept.size, count + kept.count
            errors += bool(target and (used > target.spec.disk or (target.schedule.every and kept.error)))
        self._stored.labels("disk").set(disk)
        self._stored.labels("snapshots").set(size)
        self._snapshots.set(count)
        self._storage_errors.set(errors)

    def _count_rollouts(self) -> None:
        book = self._state.rollouts.read()
        self._revision.set(self._state.applied.current().revision)
        self._paused.set(book.paused)
        stages = Tally(rollout.stage for rollout in book.under_way.values())
        for stage in ("canary", "open", "halted"):
            self._rollouts.labels(stage).set(stages[stage])
        self._images.clear()
        for revision in book.revisions[-1:]:
            for name, found in revision.images.items():
                self._images.labels(name, found or "", revision.number).set(1)

    def turned(self, *, failed: bool, policy_valid: bool) -> None:
        self._policy.set(policy_valid)
        if failed:
            self._healthy_until = 0
            self._errors.labels("pass").inc()

    def _count_events(self) -> None:
        with self._lock, suppress(StateError):
            for event in self._state.events.after(self._seen):
                self._seen = event.number
                if event.kind == "action":
                    self._actions.labels(event.name, event.outcome).inc()
                elif event.kind == "tool":
                    self._calls.labels(event.outcome).inc()
                    if event.duration is not None:
                        self._call_time.observe(event.duration)
                elif event.kind == "egress":
                    self._egress.labels(event.outcome).inc()
                if event.kind in ("action", "policy", "server") and event.outcome != "done":
                    self._errors.labels(event.kind).inc()

    def answer(self, path: str) -> tuple[int, bytes]:
        if path == "/healthz":
            return (
                (200, b"ok\n")
                if time.monotonic() < self._healthy_until
                else (503, b"degraded; see `sandctl status`\n")
            )
        if path != "/metrics":
            return 404, b"try /metrics or /healthz\n"
        self._count_events()
        self._count_sandboxes()
        return 200, generate_latest(self._registry)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _serve(address: str, metrics: Metrics) -> http.server.HTTPServer:
    host, port = split_authority(address)

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = metrics.answer(self.path.partition("?")[0])
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Type", CONTENT_TYPE_LATEST)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            """A client has gone, which is nothing to print a traceback for."""

    server = Server((host, port or 0), Handler)
    keep_from_children(server.socket)
    start_thread("metrics", lambda: server.serve_forever(0.25))
    return server
