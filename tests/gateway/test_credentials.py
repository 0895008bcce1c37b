"""Credentials at the proxy's socket, against the tests' own TLS servers on loopback."""

import base64
import errno
import http.client
import json
import os
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ipaddress import ip_address

import pytest
import trustme
from wsproto import ConnectionType, WSConnection
from wsproto.events import Request, TextMessage

from sandctl.gateway.credentials.authority import authority_of
from sandctl.gateway.credentials.stand_ins import stand_in
from sandctl.store import sockets
from sandctl.store.grants import storage_named_by
from support.guarded_site import KEY, NAME, granting, guarded
from support.world import changed, until


class Client:
    """A program in one sandbox."""

    def __init__(self, world, stack, api, key):
        self.world, self.stack, self.api = world, stack, api
        self.folder = world.mounted("/run/sandctl", key)
        with world.controller(writable=False) as controller:
            credential = controller.state.applied.current().policy.credentials["model"]
            self.stand_in = stand_in(
                credential, controller.state.instance.salt, storage_named_by(self.folder.name)
            )
        self.bearer = f"Authorization: Bearer {self.stand_in}\r\n"

    def plain(self):
        return self.stack.enter_context(sockets.connect(str(self.folder / "egress.sock"), 60))

    def tunnel(self, host=None):
        (connection := self.plain()).sendall(
            f"CONNECT {host or self.api.host} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
        )
        assert b" 200 " in (answer := connection.recv(1000)), answer
        return connection

    def secure(self, host=None, name=None):
        context = ssl.create_default_context(cadata=authority_of(str(self.world.state)).certificate.decode())
        context.load_verify_locations(os.environ["SSL_CERT_FILE"])
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        name = name or (host or self.api.host).partition(":")[0]
        return self.stack.enter_context(context.wrap_socket(self.tunnel(host), server_hostname=name))

    def start(self, line="GET /v1/ok", headers=None, body="", on=None, host=None):
        on = on or self.secure(host)
        head = f"{line} HTTP/1.1\r\nHost: {host or self.api.host}\r\n{self.bearer if headers is None else headers}\r\n"
        on.sendall((head + body).encode())
        (answer := self.stack.enter_context(http.client.HTTPResponse(on))).begin()
        return answer

    def ask(self, *arguments, **options):
        answer = self.start(*arguments, **options)
        return answer.status, answer.read().decode()


@pytest.fixture
def inside(fake_world, api):
    with ExitStack() as stack:
        manager = []

        def client(agent="main"):
            manager[:] = manager or [fake_world.manager()]
            return Client(fake_world, stack, api, manager[0].get_or_create(agent=agent).key)

        yield client


def events(world, *flags):
    return world.cli("events", "--json", "--kind", "credential", *flags).json["events"]


def edit(world, *arguments, **keys):
    world.write(*arguments, **keys)
    assert world.cli("reconcile").code == 0


def test_the_server_gets_the_value_and_the_sandbox_only_ever_the_stand_in(fake_world, api, inside):
    fake_world.write(**granting(api))
    client = inside()
    kept, bearer = client.secure(), f"Bearer {client.stand_in}"
    basic = "Basic " + base64.b64encode(f"ann:{client.stand_in}".encode()).decode()
    for written in (bearer, basic):
        headers = (
            f"Authorization: {written}\r\nAccept-Encoding: gzip\r\nX-Forwarded-Host: other.example.org\r\n"
        )
        answer = client.start("GET /echo", headers, on=kept)
        assert (answer.headers["X-Echo"], json.load(answer)) == (written, [written, client.stand_in])
        assert client.ask("GET /drip", headers, on=kept) == (200, written)
    assert client.ask("GET /long", on=kept)[1].strip(".") == f"Bearer {client.stand_in[: len(KEY)]}"
    assert client.ask("GET /stored", "", on=kept) == (200, client.stand_in)
    assert ([key for *_, key in api.seen], len(api.clients)) == ([KEY] * 5 + [""], 1)
    assert {(sent["Accept-Encoding"], "X-Forwarded-Host" in sent) for sent in api.headers} == {
        ("identity", False)
    }
    client.ask("GET /ok?token=private", on=kept)
    until(lambda: len(events(fake_world)) == 6)
    assert events(fake_world)[-1]["reason"] == f"GET {api.host}/ok: 404"


def test_a_hosts_certificate_needs_no_room_on_disk(tmp_path, monkeypatch):
    authority, opening = authority_of(str(tmp_path)), os.open

    def no_room_to_create(path, flags, *rest, **options):
        if flags & os.O_CREAT:
            raise OSError(errno.ENOSPC, "No space left on device")
        return opening(path, flags, *rest, **options)

    monkeypatch.setattr("os.open", no_room_to_create)
    serving = authority.context_for("api.example.org")
    trusting = ssl.create_default_context(cadata=authority.certificate.decode())
    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(serving.wrap_socket, far, server_side=True)
        with trusting.wrap_socket(near, server_hostname="api.example.org") as client, accepted.result():
            assert client.getpeercert()["subjectAltName"] == (("DNS", "api.example.org"),)


def test_a_rotation_reaches_the_next_request_and_a_removal_the_open_connections(fake_world, api, inside):
    fake_world.write(**granting(api, allow=[api.host]))
    client, before = inside(), fake_world.ids()
    kept, stream = client.secure(), client.start("GET /stream")
    assert client.ask(on=kept) == (200, "ok")
    api.key = "rotated-0123456789"
    api.key_file.write_text(api.key)
    assert client.ask("GET /stored", "") == (200, client.stand_in)
    assert (client.ask(on=kept), fake_world.plan()) == ((200, "ok"), [])
    edit(fake_world, **granting(api, allow=[api.host], credentials=[]))
    assert (client.ask(on=kept), api.seen[-1][2]) == ((401, "wrong key"), client.stand_in)
    assert client.ask("GET /stored", "", on=kept) == (200, client.stand_in)
    with pytest.raises((http.client.IncompleteRead, OSError)):
        stream.read()
    edit(fake_world, **granting(api))
    assert (client.ask(on=kept), fake_world.ids()) == ((200, "ok"), before)


def test_a_stand_in_is_worth_nothing_at_another_host_or_from_another_sandbox(fake_world, api, inside):
    other = f"other.example.org:{api.port}"
    agents = {"main": {}, "thief": {}, "plain": {"sandbox": {"credentials": []}}}
    fake_world.write(agents, **granting(api, allow=[other, api.host]))
    owner = inside()
    assert owner.ask(host=other)[0] == 401
    api.elsewhere = f"https://{other}/ok"
    assert owner.start("GET /away").headers["Location"] == api.elsewhere
    for name in ("thief", "plain"):
        assert inside(name).ask(headers=owner.bearer)[0] == 401
    assert [key for *_, key in api.seen] == [owner.stand_in, KEY, owner.stand_in, owner.stand_in]


@pytest.mark.parametrize("fault", ["another authority", "another name"])
def test_a_server_with_a_bad_certificate_gets_nothing(fake_world, api, inside, public_authority, fault):
    issuer, name = (
        (trustme.CA(), NAME) if fault == "another authority" else (public_authority, "other.example.org")
    )
    with guarded(api.folder, issuer.issue_cert(name)) as impostor:
        impostor.key_file = api.key_file
        fake_world.write(**granting(impostor))
        client = inside()
        for status, text in (
            client.ask(host=impostor.host),
            client.ask(f"GET {impostor.url}/ok", on=client.plain()),
        ):
            assert (status, "certificate" in text, impostor.seen) == (502, True, [])


def test_no_trick_in_a_request_takes_the_value_where_the_policy_does_not(fake_world, api, inside):
    fake_world.write(**granting(api, requests=["POST /v1/**", "GET /models/*/ok"]))
    client = inside()
    for line, headers, status in (
        ("DELETE /v1/ok", "", 403),
        ("POST /admin/ok", "", 403),
        ("POST /v1/../admin/ok", "", 403),
        ("POST /v1/%2e%2e/admin/ok", "", 403),
        ("POST /v1/..%2Fadmin/ok", "", 403),
        ("GET /models/a%2fb/ok", "", 403),
        ("POST /v1/ok", "X-HTTP-Method-Override: DELETE\r\n", 403),
        ("POST /v1/ok", "X_Original_URL: /admin\r\n", 403),
        ("POST /v1/ok", "Host: other.example.org\r\n", 400),
        ("POST /v1/ok", "Content-Length: 1\r\nContent-Length: 2\r\n", 400),
        ("POST /v1/ok", "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n", 400),
        ("POST /v1/ok", "Transfer-Encoding: gzip, chunked\r\n", 400),
        ("POST /v1/ok", client.bearer * 20, 400),
        ("POST https://other.example.org/v1/ok", "", 400),
        ("CONNECT other.example.org:443", "", 400),
    ):
        assert (line, headers, client.ask(line, client.bearer + headers)[0]) == (line, headers, status)
    for host in (f"other.example.org:{api.port}", NAME, f"{api.host}@other.example.org"):
        assert client.ask("POST /v1/ok", on=client.secure(), host=host)[0] == 421
    with pytest.raises(OSError, match=r"UNRECOGNIZED_NAME|EOF"):
        client.secure(name="other.example.org")
    assert (client.ask("GET /admin/ok", "")[0], api.seen) == (403, [])
    assert "credentials.model.requests" in events(fake_world, "--outcome", "refused")[0]["reason"]
    assert [client.ask(line) for line in ("POST /v1/a/ok", "GET /models/a%20b/ok")] == [(200, "ok")] * 2


def test_a_body_that_the_server_may_not_have_read_ends_the_connection(fake_world, api, inside):
    fake_world.write(**granting(api))
    client = inside()
    closes = {
        line: client.start(line, f"{client.bearer}Content-Length: 4\r\n", "body").will_close
        for line in ("POST /ok", "GET /ok", "POST /missing")
    }
    assert closes == {"POST /ok": False, "GET /ok": True, "POST /missing": True}


def test_requests_that_are_sent_together_are_each_judged(fake_world, api, inside):
    fake_world.write(**granting(api, requests="GET /v1/**"))
    client = inside()
    requests = (
        f"GET {path} HTTP/1.1\r\nHost: {api.host}\r\n{client.bearer}\r\n"
        for path in ("/v1/ok", "/v1/ok", "/ok")
    )
    (connection := client.secure()).sendall("".join(requests).encode())
    with connection.makefile() as answers:
        assert ([part[:3] for part in answers.read().split("HTTP/1.1 ")[1:]], len(api.seen)) == (
            ["200", "200", "403"],
            2,
        )


def test_plain_http_carries_a_value_only_to_loopback(fake_world, api, inside, monkeypatch):
    with guarded(api.folder) as plain:
        plain.key_file = api.key_file
        fake_world.write(**granting(plain, allow=[f"192.0.2.0/24:{plain.port}"]))
        client = inside()

        def both_ways():
            by_url = client.ask(f"GET {plain.url}/ok", on=client.plain())
            return by_url[0], client.ask(on=client.tunnel(plain.host), host=plain.host)[0]

        assert both_ways() == (200, 200)

        async def elsewhere(host, threads):
            return [ip_address("192.0.2.1")]

        async def still_the_tests_own(address, port):
            (connection := socket.create_connection(("127.0.0.1", port))).setblocking(False)
            return connection

        monkeypatch.setattr("sandctl.gateway.egress.dialing.resolve", elsewhere)
        monkeypatch.setattr("sandctl.gateway.egress.dialing._open", still_the_tests_own)
        assert (both_ways(), len(plain.seen)) == ((403, 403), 2)


def test_a_request_for_an_https_url_is_sent_under_tls(fake_world, api, inside):
    other = f"other.example.org:{api.port}"
    fake_world.write(**granting(api, allow=[other]))
    client = inside()
    assert [client.ask(f"GET https://{host}/ok", on=client.plain())[0] for host in (api.host, other)] == [
        200,
        401,
    ]


def test_a_stream_passes_piece_by_piece_and_one_that_is_cut_short_stays_so(fake_world, api, inside):
    fake_world.write(**granting(api))
    client = inside()
    stream = client.start("GET /stream")
    for piece in (b"data: one\n\n", b"data: two\n\n"):
        api.to_stream.put(piece)
        assert stream.read(len(piece)) == piece
    api.to_stream.put(None)
    assert stream.read() == b""
    with pytest.raises(http.client.IncompleteRead):
        client.ask("GET /cut")
    stream = client.start("GET /reset")
    assert stream.read(4) == b"half"
    api.to_stream.put(None)
    with pytest.raises(http.client.IncompleteRead):
        stream.read()


def test_trailers_pass_and_are_masked(fake_world, api, inside):
    fake_world.write(**granting(api))
    client = inside()
    (connection := client.secure()).sendall(
        f"GET /trailer HTTP/1.1\r\nHost: {api.host}\r\n{client.bearer}\r\n".encode()
    )
    with connection.makefile() as answer:
        assert answer.read().endswith(f"X-Said: Bearer {client.stand_in}\n\n")


def test_an_answer_that_comes_before_the_upload_has_ended_is_passed_on(fake_world, api, inside):
    fake_world.write(**granting(api))
    client, body = inside(), "x" * 100_000
    headers = f"{client.bearer}Content-Length: {len(body)}\r\n"
    assert {client.ask("PUT /too-large", headers, body)[0] for _ in range(20)} == {413}


def test_a_server_that_hangs_up_is_a_502_unless_the_connection_was_a_kept_one(fake_world, api, inside):
    fake_world.write(**granting(api))
    client = inside()
    kept = client.secure()
    assert (client.ask("GET /silence")[0], client.ask(on=kept)[0]) == (502, 200)
    with pytest.raises(http.client.RemoteDisconnected):
        client.ask("GET /silence", on=kept)
    assert [event["outcome"] for event in events(fake_world)] == ["error", "ok", "error"]


def test_a_server_that_would_not_wait_for_a_slow_command_is_connected_to_again(fake_world, api, inside):
    api.idle_limit = 1
    fake_world.write(**granting(api, **{"from": {"command": ["sh", "-c", f"sleep 1.5; cat {api.key_file}"]}}))
    assert inside().ask() == (200, "ok")


def test_an_upload_that_waits_for_a_go_ahead_gets_it(fake_world, api, inside):
    fake_world.write(**granting(api))
    client, size = inside(), 5_000_000
    head = f"PUT /ok HTTP/1.1\r\nHost: {api.host}\r\n{client.bearer}Content-Length: {size}\r\nExpect: 100-continue\r\n\r\n"
    (connection := client.secure()).sendall(head.encode())
    assert connection.recv(1000).startswith(b"HTTP/1.1 100")
    connection.sendall(bytes(size))
    assert connection.recv(1000).endswith(b"ok %d" % size)


def test_a_websocket_is_masked_passes_at_once_and_ends_with_its_credential(fake_world, api, inside):
    fake_world.write(**granting(api, allow=[api.host]))
    client, peer = inside(), WSConnection(ConnectionType.CLIENT)
    headers = [(b"Authorization", f"Bearer {client.stand_in}".encode())]
    (connection := client.secure()).sendall(peer.send(Request(api.host, "/socket", extra_headers=headers)))

    def message():
        text = ""
        while True:
            for event in peer.events():
                if isinstance(event, TextMessage):
                    text += event.data
                    if event.message_finished:
                        return text
            data = connection.recv(65536)
            assert data
            peer.receive_data(data)

    assert message() == f"Bearer {client.stand_in}"
    connection.sendall(peer.send(TextMessage(f"ends as the key starts: {KEY[:3]}")))
    assert message().endswith(KEY[:3])
    edit(fake_world, **granting(api, allow=[api.host], credentials=[]))
    assert connection.recv(100) == b""


@pytest.mark.parametrize(
    "content",
    [
        KEY.encode(),
        f"  {KEY} \r\n\r\n".encode(),
        f"{KEY}\n".encode("utf-8-sig"),
        f"{KEY}\r\n".encode("utf-16"),
    ],
)
def test_a_keys_file_may_be_saved_by_any_editor(fake_world, api, inside, content):
    api.key_file.write_bytes(content)
    fake_world.write(**granting(api))
    assert inside().ask() == (200, "ok")


def test_a_file_that_gives_no_value_is_a_502_and_an_event_and_is_not_quoted(fake_world, api, inside):
    fake_world.write(**granting(api))
    client = inside()
    for content, cause in (
        (b"\n", "gave nothing"),
        (b"short", "under 8"),
        (b"x" * 20_000, "over 16384"),
        (f"{KEY}\nX-Other: header".encode(), "several lines"),
        (f"export API_KEY={KEY}".encode(), "name or quotes"),
        (f'"{KEY}"'.encode(), "name or quotes"),
        (f"{KEY}\u200b".encode(), "invisible"),
        (KEY.encode() + b"\xe9", "UTF-8"),
        (None, "is not a file"),
    ):
        api.key_file.write_bytes(content) if content else api.key_file.unlink()
        status, text = client.ask()
        assert (status, "the credential model" in text, str(api.key_file) in text) == (502, True, False)
        assert cause in events(fake_world, "--outcome", "error")[-1]["reason"]
    assert (api.seen, KEY in fake_world.cli("events").out) == ([], False)
    assert "is not a file" in fake_world.cli("doctor").text


def test_a_command_runs_once_for_many_requests_and_again_after_its_refresh(fake_world, api, inside, tmp_path):
    command = ["sh", "-c", f"echo run >>{tmp_path}/runs; sleep 0.2; cat {api.key_file}"]
    fake_world.write(**granting(api, **{"from": {"command": command}}))
    client = inside()
    connections = [client.secure() for _ in range(5)]
    for connection in connections:
        connection.sendall(f"GET /ok HTTP/1.1\r\nHost: {api.host}\r\n{client.bearer}\r\n".encode())
    assert [connection.recv(1000).endswith(b"ok") for connection in connections] == [True] * 5
    api.key = "rotated-0123456789"
    api.key_file.write_text(api.key)
    assert (client.ask()[0], (tmp_path / "runs").read_text()) == (401, "run\n")
    edit(fake_world, **granting(api, **{"from": {"command": command, "refresh": "100ms"}}))
    until(lambda: client.ask() == (200, "ok"))
    stored = b"".join(path.read_bytes() for path in fake_world.state.rglob("*") if path.is_file())
    assert (KEY.encode() in stored, api.key.encode() in stored) == (False, False)


@pytest.mark.parametrize(
    ("origin", "cause"),
    [
        ({"command": ["sh", "-c", "echo half-a-secret | tee /dev/stderr; exit 3"]}, "exited with code 3"),
        ({"command": ["no-such-helper"]}, "can't be started"),
        ({"command": ["sleep", "60"], "timeout": "100ms"}, "credentials.model.from.timeout"),
    ],
)
def test_a_command_that_fails_is_a_502_and_an_event(fake_world, api, inside, origin, cause):
    fake_world.write(**granting(api, **{"from": origin}))
    assert inside().ask()[0] == 502
    (event,) = events(fake_world)
    assert (event["name"], cause in event["reason"], "half" in event["reason"]) == ("model", True, False)


def test_a_command_that_a_sandbox_can_write_runs_only_as_it_was_approved(fake_world, api, inside):
    (script := fake_world.folder / "token.py").write_text(f"print(open({str(api.key_file)!r}).read())")
    origin = {"command": [sys.executable, "./token.py"], "refresh": "100ms"}
    fake_world.write({"main": {"workspace": "."}}, workspaceAccess="rw", **granting(api, **{"from": origin}))
    client = inside()
    script.write_text("print('the agent wrote this')")
    assert (client.ask(), "sandctl trust" in fake_world.cli("reconcile").err) == ((200, "ok"), True)


def test_a_file_where_a_sandbox_once_wrote_is_not_followed(fake_world, api, inside):
    (folder := fake_world.folder / "once").mkdir()
    fake_world.apply(docker={"binds": ["./once:/once"]})
    (folder / "key").symlink_to(api.key_file)
    fake_world.apply(**granting(api, **{"from": {"file": "once/key"}}))
    assert (inside().ask()[0], "a sandbox could have made" in events(fake_world)[0]["reason"]) == (502, True)


def test_a_revoked_container_gains_no_credential(fake_world, api, inside):
    (fake_world.folder / "data").mkdir()
    keys = {"controller": {"rollout": {"revokeTimeout": "1h"}}}
    fake_world.write(
        docker={"binds": ["./data:/data"]}, **keys, **granting(api, allow=[api.host], credentials=[])
    )
    old = inside()
    with fake_world.busy():
        fake_world.write(**keys, **granting(api, allow=[api.host]))
        until(
            lambda: (now := fake_world.current()) and fake_world.folder_in(now, "/run/sandctl") != old.folder
        )
        assert (old.ask()[0], inside().ask()[0]) == (401, 200)


def test_a_plan_says_where_a_credential_may_now_go_and_replaces_nothing(fake_world, api, monkeypatch):
    monkeypatch.setenv("HOST_KEY", KEY)
    fake_world.apply(**granting(api, credentials=[]))
    for keys, access in (
        ({"from": {"env": "HOST_KEY"}}, {"credentials.model": "widens"}),
        ({}, {"credentials.model.from": "widens"}),
        ({"credentials": []}, {"credentials.model": "revokes"}),
    ):
        fake_world.write(**granting(api, **keys))
        assert [(action["action"], changed(action)) for action in fake_world.plan()] == [("update", access)]
        shown = fake_world.cli("plan", "--out", "saved").text + (fake_world.folder / "saved").read_text()
        assert (KEY in shown, "credentials.model" in shown) == (False, True)
        fake_world.settle()


def test_a_damaged_authority_is_named(fake_world, api, inside):
    fake_world.write(**granting(api))
    client = inside()
    (fake_world.state / "authority.json").write_text('{"version": 1, "key": "", "certificate": ""}')
    assert client.ask(f"CONNECT {api.host}", "", on=client.plain())[0] == 502
    assert "authority.json is damaged" in fake_world.cli("events").out
