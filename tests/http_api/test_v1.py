"""The routes under /v1, against a real watcher and engine."""

import json
import re
import socket
import ssl
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
import trustme
import yaml

from support.world import until

ALL, OTHER = "key-for-every-agent", "key-for-the-other-agent"
KEYS = {"all": {"key": ALL, "admin": True}, "other": {"key": OTHER, "agents": "other"}}


class Api:
    def __init__(self, world, tmp):
        self.world, self.socket = world, f"{tmp}/api.sock"

    def declare(self, api=None, **keys):
        controller = {"api": {"listen": self.socket, "keys": KEYS, **(api or {})}}
        policy = yaml.safe_load(self.world.policy(controller=controller, **keys))
        policy["agents"]["list"] = [{"id": "main"}, {"id": "other"}]
        (saving := self.world.folder / ".saving").write_text(json.dumps(policy))
        saving.replace(self.world.path)

    def client(self, key=ALL, socket=None, verify=None):
        transport = httpx.HTTPTransport(uds=socket or self.socket, verify=verify or True)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        scheme = "https" if verify else "http"
        client = httpx.Client(
            transport=transport, base_url=f"{scheme}://localhost", headers=headers, timeout=60
        )
        until(lambda: is_up(client))
        return client


def is_up(client):
    with suppress(httpx.TransportError):
        return client.get("/healthz").status_code == 200


def chat_in(client):
    return "/v1/sandboxes/" + client.post("/v1/sandboxes", json={"user": "ann/é", "chat": "1"}).json()["id"]


@pytest.fixture
def api(real_world, tmp_path_factory):
    (made := Api(real_world, tmp_path_factory.mktemp("s"))).declare()
    made.watcher = real_world.manager()
    return made


def test_a_host_runs_commands_and_keeps_files_in_a_users_chat(api):
    box = chat_in(client := api.client())
    content = bytes(range(256)) * 100_000
    assert client.put(f"{box}/files?path=in/data&mode=600", content=content).status_code == 204
    assert client.get(f"{box}/files?path=in/data").content == content
    ran = client.post(
        f"{box}/exec", json={"command": "stat -c %a in/data; cat >&2; exit 3", "stdin": "é"}
    ).json()
    assert ran == {
        "exitCode": 3,
        "stdout": "600\n",
        "stderr": "é",
        "timedOut": False,
        "truncated": False,
        "limits": [],
    }
    snapshot = client.post(f"{box}/snapshots", json={}).json()["id"]
    client.post(f"{box}/exec", json={"command": "rm -r in; touch $(printf '\\377')"})
    assert [entry["name"] for entry in client.get(f"{box}/folders").json()["entries"]] == ["?"]
    client.post(f"{box}/snapshots/{snapshot}/restore", json={})
    fork = client.post(f"{box}/forks", json={"user": "bob", "chat": "1"}).json()["id"]
    assert client.get(f"/v1/sandboxes/{fork}/stat?path=in/data").json()["size"] == len(content)
    process = client.post(f"{box}/processes", json={"command": "echo up; exec sleep 600"}).json()["id"]
    until(lambda: client.get(f"{box}/processes/{process}/stdout").content == b"up\n")
    client.post(f"{box}/processes/{process}", json={"signal": "TERM"})
    assert client.get(f"{box}/processes/{process}?wait=30").json()["exitCode"] == 143
    assert [
        one["state"] for one in client.get("/v1/sandboxes", params={"user": "ann/é"}).json()["sandboxes"]
    ] == ["running"]
    assert (client.delete(f"{box}?purge=true").json(), client.get(box).status_code) == ({"done": True}, 404)


def test_errors_are_problems_and_no_field_widens_the_policy(api):
    box = chat_in(client := api.client())
    answers = [
        (client.get(f"{box}/files?path=missing"), 404, "FileMissing"),
        (client.post(f"{box}/exec", json={"command": "id", "user": "root"}), 403, "UserRefused"),
        (client.post("/v1/sandboxes", json={"image": "another"}), 400, "InvalidArgument"),
        (client.post(f"{box}/stream", json={"command": []}), 400, "InvalidArgument"),
        (client.post(f"{box}/exec", json={"command": "#" * (17 << 20)}), 413, "RequestEntityTooLarge"),
        (client.get(box, headers={"Origin": "https://example.org"}), 403, "Forbidden"),
    ]
    for answer, status, code in answers:
        assert (answer.status_code, answer.headers["content-type"]) == (status, "application/problem+json")
        assert status == 413 or answer.json()["code"] == code
    # JSON can spell half a character, which UTF-8 can't, so no answer may repeat it.
    for path, body in (
        (f"{box}/exec", {"command": "echo \udcff \ud800"}),
        (f"{box}/exec", {"command": "echo \udcff"}),
        (f"{box}/snapshots", {"name": "\udcff"}),
        (f"{box}/forks", {"user": "\udcff", "chat": "\ud800"}),
        ("/sandboxes", {"templateID": "\ud800"}),
        ("/sandboxes", {"templateID": "base", "metadata": {"\ud800": ""}}),
    ):
        headers = {"Content-Type": "application/json"}
        assert client.post(path, content=json.dumps(body), headers=headers).status_code < 500, body
    assert [
        client.get(path).status_code for path in (f"{box}/events", f"{box}/snapshots", "/v1/sandboxes")
    ] == [200] * 3


def test_every_route_refuses_a_missing_key_and_another_agents(api):
    box = chat_in(client := api.client())
    nobody, wrong, other = api.client(None), api.client(ALL + "x"), api.client(OTHER)
    paths = client.get("/v1/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) > 25
    for method, path in routes:
        url = re.sub(r"\{\w+\}", "stdout", path.replace("/v1/sandboxes/{sandbox}", box))
        assert [one.request(method, url).status_code for one in (nobody, wrong)] == [401, 401]
        if not path.startswith("/v1/sandboxes"):
            assert other.request(method, url).status_code == 403
        if "{sandbox}" in path:
            assert other.request(method, url).json()["code"] == "SandboxNotFound", (method, path)
    assert {one["agent"] for one in other.get("/v1/sandboxes").json()["sandboxes"]} <= {"other"}
    for wanted in ({"agent": "main"}, {"agent": "nobody"}, {"session": "agent:main:main"}):
        assert other.post("/v1/sandboxes", json=wanted).status_code in (400, 403)
    assert other.post("/v1/sandboxes", json={}).json()["key"] == "agent:other"


def test_a_stream_outlives_an_edit_a_move_of_the_api_and_its_watcher(api):
    box = chat_in(client := api.client())
    command = "seq 3; until test -e go; do sleep 0.05; done; seq 4 6"
    with client.stream("POST", f"{box}/stream", json={"command": command}) as answer:
        lines = map(json.loads, answer.iter_lines())
        assert next(lines)["started"]
        api.declare({"listen": (moved := f"{api.socket}2")}, docker={"env": {"EDITED": "yes"}})
        second = api.client(socket=moved)
        until(
            lambda: second.post(f"{box}/exec", json={"command": "echo $EDITED"}).json()["stdout"] == "yes\n"
        )
        api.world.manager()
        api.watcher.close()
        api.client(socket=moved).put(f"{box}/files?path=go")
        *pieces, end = lines
    assert ("".join(piece["text"] for piece in pieces).split(), end["exitCode"]) == (list("123456"), 0)


def test_a_stream_takes_input_and_a_terminal_a_size_and_a_signal(api):
    box = chat_in(client := api.client())

    def run(route, asked, *steps):
        with client.stream("POST", f"{box}/{route}", json=asked) as answer:
            lines = map(json.loads, answer.iter_lines())
            own = f"{box}/streams/{next(lines)['id']}"
            assert [client.post(f"{own}/{path}", **body).status_code for path, body in steps] == [204] * len(
                steps
            )
            *pieces, end = lines
        assert client.post(f"{own}/input").status_code == 404
        return "".join(piece["text"] for piece in pieces), end["exitCode"]

    assert run("stream", {"command": "cat", "interactive": True}, ("input?close=true", {"content": "é"})) == (
        "é",
        0,
    )
    assert run("stream", {"command": ["sleep", "600"]}, ("signal", {"json": {"signal": "KILL"}})) == ("", 137)
    typed = ("input", {"content": "stty size; exit 3\n"})
    shown, code = run(
        "terminal", {"cols": 100, "rows": 30}, ("size", {"json": {"cols": 100, "rows": 30}}), typed
    )
    assert ("30 100" in shown, code) == (True, 3)


def test_a_command_ends_when_its_client_goes_or_its_key_is_removed(api):
    box = chat_in(client := api.client())
    sandbox = api.watcher.get("ann/é", "1")

    def sleeps():
        return sandbox.exec("pgrep -x sleep").exit_code == 0

    with pytest.raises(httpx.ReadTimeout):
        client.post(f"{box}/exec", json={"command": "touch begun; sleep 600"}, timeout=2)
    until(lambda: sandbox.list_dir() and not sleeps())
    with client.stream("POST", f"{box}/stream", json={"command": "sleep 600"}) as answer:
        until(sleeps)
        api.declare({"keys": {"other": KEYS["other"]}})
        with pytest.raises(httpx.TransportError):
            answer.read()
    until(lambda: not sleeps())
    assert client.get(box).status_code == 401


def test_tls_can_be_turned_on_while_it_runs(api, tmp_path):
    api.client()
    (leaf := (authority := trustme.CA()).issue_cert("localhost")).private_key_pem.write_to_path(
        tmp_path / "key"
    )
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    authority.configure_trust(trusting := ssl.create_default_context())
    api.declare({"tls": {name: str(tmp_path / name) for name in ("cert", "key")}})
    assert api.client(verify=trusting).get("/v1/sandboxes").status_code == 200


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"listen": "0.0.0.0:8700"}, "behindProxy"),
        ({"keys": {}}, "add a key"),
        ({"keys": {"a": {"key": "too-short"}}}, "16 to 256"),
        ({"keys": {"a": {"key": ALL}, "b": {"key": ALL}}}, "the same as the key a"),
        ({"keys": {"a": {"key": ALL, "agents": ["typo"]}}}, "names no agent"),
        ({"tls": {"cert": "cert.pem"}}, "both cert and key"),
    ],
)
def test_a_policy_that_would_serve_it_unsafely_is_refused_and_no_key_is_shown(
    fake_world, tmp_path, wrong, said
):
    Api(fake_world, tmp_path).declare(wrong)
    told = " ".join(fake_world.cli("validate").err.split())
    assert (said in told, ALL in told, "too-short" in told) == (True, False, False), told


def test_a_diff_shows_no_key(fake_world, tmp_path):
    (api := Api(fake_world, tmp_path)).declare()
    (old := tmp_path / "old.json").write_text(fake_world.path.read_text())
    api.declare({"keys": {"all": {"key": "another-long-secret"}}})
    told = "".join(fake_world.cli("diff", old, fake_world.path, *more).out for more in ([], ["--json"]))
    assert ("api.keys" in told, ALL in told, "another-long" in told) == (True, False, False), told


def test_an_admin_plans_pauses_and_undoes(api):
    box = chat_in(client := api.client())
    assert client.post("/v1/reconcile").status_code == 200
    client.post("/v1/rollouts/pause")
    assert client.get("/v1/rollouts").json()["paused"] is True
    client.post("/v1/rollouts/resume")
    api.declare(docker={"env": {"EDITED": "yes"}})

    def edited():
        return client.post(f"{box}/exec", json={"command": "echo -n $EDITED"}).json()["stdout"]

    until(edited)
    assert (client.post("/v1/rollouts/undo").status_code, "actions" in client.get("/v1/plan").json()) == (
        204,
        True,
    )
    until(lambda: not edited())
    assert "recreate" in [event["name"] for event in client.get(f"{box}/events").json()["events"]]


@pytest.mark.slow
def test_a_connection_that_never_finishes_its_head_is_closed(api):
    api.client()
    with socket.socket(socket.AF_UNIX) as idle:
        idle.connect(api.socket)
        idle.sendall(b"GET /healthz HTTP/1.1\r\n")
        assert idle.recv(1) == b""


@pytest.mark.slow
def test_schemathesis_finds_no_crash_and_no_departure_from_the_document(api, tmp_path):
    api.declare({"listen": "127.0.0.1:0"})
    address = until(lambda: re.search(r"127.0.0.1:\d+", api.world.cli("status", "--json").out))[0]
    made = httpx.post(
        f"http://{address}/v1/sandboxes", json={}, headers={"X-API-Key": ALL}, timeout=60
    ).json()
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.sandbox" = "{made["id"]}"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        sys.executable,
        "-c",
        "import schemathesis.cli as c; c.schemathesis()",
        "run",
        f"http://{address}/v1/openapi.json",
    ]
    command += ["-H", f"X-API-Key: {ALL}", "--checks", checks, "--phases", "fuzzing", "--seed", "1"]
    # These make or remove a container for each example. A watch or a shell never ends, and so is left out.
    costly = "get_or_create|remove|stop|reconcile"
    for chosen in (
        ["-n", "10", "--exclude-operation-id-regex", f"^(watch|terminal|{costly})$"],
        ["-n", "5", "--include-operation-id-regex", f"^({costly})$"],
    ):
        ran = subprocess.run([*command, *chosen], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert ran.returncode == 0, ran.stdout + ran.stderr
