"""The proxy, against the tests' own servers on loopback. Names are resolved by the tests too."""

import ensurepip
import io
import os
import socket
import subprocess
import threading
import zipfile
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path

import pytest
import trustme

from sandctl.store import sockets
from support.servers import serving
from support.world import changed, until

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]


@pytest.fixture
def lookups(monkeypatch):
    asked = []

    async def resolve(host, threads):
        asked.append(host)
        if host.startswith("missing."):
            raise socket.gaierror(0, "no such name")
        return [ip_address("127.0.0.1")]

    monkeypatch.setattr("sandctl.gateway.egress.dialing.resolve", resolve)
    return asked


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    (folder / "index.html").write_text("hello")
    with serving(folder) as server:
        server.folder = folder
        yield server


def allowing(*servers, name="ok.example.org"):
    return {"allow": [f"{host}:{server.port}" for server in servers for host in (name, "127.0.0.1")]}


def opened(world, request):
    connection = sockets.connect(str(world.mounted("/run/sandctl") / "egress.sock"), 60)
    connection.sendall(request.encode())
    return connection


def exchange(world, request):
    with opened(world, request) as connection, connection.makefile("rb") as answer:
        return answer.read().decode()


def get(host, headers=""):
    return f"GET http://{host}/ HTTP/1.1\r\nHost: other.example.org\r\n{headers}\r\n"


def test_each_refusal_says_why_and_is_recorded_and_no_refused_name_is_looked_up(fake_world, site, lookups):
    port = site.port
    fake_world.write(egress={"allow": [f"*.example.org:{port}"]})
    fake_world.manager().get_or_create()
    for request, status, text in (
        (get(f"secret.example.net:{port}"), 403, "add it to agents.defaults.sandbox.egress.allow"),
        ("CONNECT ok.example.org:22 HTTP/1.1\r\nHost: x\r\n\r\n", 403, "ok.example.org:22 is not allowed"),
        (get(f"127.0.0.1:{port}"), 403, "is not allowed"),
        (get(f"inner.example.org:{port}"), 403, f"add 127.0.0.1:{port} to"),
        (get(f"missing.example.org:{port}"), 502, "can't resolve"),
        (get(f"ok.example.org:{port}@other.example.net"), 400, "CONNECT host:port"),
        ("GET / HTTP/1.1\r\nHost: ok.example.org\r\n\r\n", 400, "CONNECT host:port"),
        ("x" * 100_000, 400, "CONNECT host:port"),
    ):
        answer = exchange(fake_world, request)
        assert (int(answer.split()[1]), text in answer) == (status, True), answer
    assert (lookups, site.seen) == (["inner.example.org", "missing.example.org"], [])
    events = [e for e in fake_world.cli("events", "--json").json["events"] if e["kind"] == "egress"]
    assert (len(events), events[0]["name"], events[0]["outcome"]) == (
        8,
        f"secret.example.net:{port}",
        "refused",
    )


def test_a_plain_request_reaches_only_the_host_that_was_checked(fake_world, site, lookups):
    fake_world.write(egress=allowing(site))
    fake_world.manager().get_or_create()
    host = f"ok.example.org:{site.port}"
    answer = exchange(fake_world, get(host, "Proxy-Authorization: x\r\n") + get("other.example.org"))
    assert (answer.count("HTTP/1.1"), "Connection: close" in answer, answer.endswith("hello")) == (
        1,
        True,
        True,
    )
    assert (site.seen, lookups) == ([("/", {"Host": host, "Connection": "close"})], ["ok.example.org"])
    assert exchange(
        fake_world, f"POST http://{host} HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\n\r\nbody"
    ).endswith("\r\n\r\nbody")


def test_a_sandbox_that_has_stopped_looking_up_names_keeps_no_thread(fake_world, site, monkeypatch):
    monkeypatch.setattr("sandctl.workers._IDLE_THREAD_LIFE", 0.05)
    used = []

    def lookup(host, *arguments, real=socket.getaddrinfo, **options):
        if host.startswith("ok."):
            used.append(threading.current_thread())
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    fake_world.write(egress=allowing(site))
    fake_world.manager().get_or_create()
    for count in (1, 2):
        assert exchange(fake_world, get(f"ok.example.org:{site.port}")).endswith("hello")
        assert len(used) == count
        until(lambda: not used[-1].is_alive())


@pytest.mark.parametrize("surplus", [0, 1000, -1000], ids=["exact", "followed by more", "cut short"])
def test_a_long_plain_download_arrives_whole_and_ends_at_its_stated_length(fake_world, surplus):
    length = 8 << 20
    content = os.urandom(length + surplus)

    def serve():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (length, content))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        fake_world.write(egress={"allow": [host]})
        fake_world.manager().get_or_create()
        threading.Thread(target=serve, daemon=True).start()
        with opened(fake_world, get(host)) as connection, connection.makefile("rb") as answer:
            head, _, body = answer.read().partition(b"\r\n\r\n")
    assert (b"Content-Length: %d" % length in head, len(body), body == content[:length]) == (
        True,
        min(length, len(content)),
        True,
    )


def test_an_edit_closes_only_the_connections_that_it_no_longer_allows(fake_world, site, lookups):
    fake_world.write(egress={"allow": [f"*.example.org:{site.port}", f"127.0.0.1:{site.port}"]})
    fake_world.manager().get_or_create()
    tunnels = [
        opened(fake_world, f"CONNECT {name}.example.org:{site.port} HTTP/1.1\r\nHost: x\r\n\r\n")
        for name in ("ok", "gone")
    ]
    with tunnels[0] as kept, tunnels[1] as closed:
        assert [b" 200 " in tunnel.recv(100) for tunnel in tunnels] == [True, True]
        before = fake_world.ids()
        fake_world.write(egress=allowing(site))
        assert closed.recv(100) == b""
        kept.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert (kept.makefile().read().endswith("hello"), fake_world.ids()) == (True, before)


def test_a_plan_says_which_hosts_are_gained(fake_world):
    fake_world.apply(egress={"allow": ["*"]})
    fake_world.write(egress={"allow": ["*", "10.0.0.1"]})
    assert [(action["action"], changed(action)) for action in fake_world.plan()] == [
        ("update", {"egress.allow": "widens"})
    ]


def test_one_of_two_servers_is_reached_by_name_until_its_entry_is_removed(real_world, site, lookups):
    with serving(site.folder) as other:
        real_world.write(egress=allowing(site))
        box = real_world.manager().get_or_create()

        def fetch(url, *flags):
            return box.exec(["curl", "-sS", "--max-time", "20", *flags, url]).stdout

        assert fetch(f"http://ok.example.org:{site.port}/") == "hello"
        assert "is not allowed" in fetch(f"http://other.example.org:{other.port}/")
        assert (fetch(f"http://127.0.0.1:{site.port}/", "--noproxy", "*"), other.seen) == ("", [])
        assert "refused" in real_world.cli("events").out
        # It may hold its port for a moment after `pkill` has returned.
        port_closed = "until curl -s -m 1 --noproxy '*' $HTTP_PROXY; [ $? = 7 ]; do :; done"
        assert box.exec(f"pkill -9 -x sandctl-port && {port_closed}", timeout=60).exit_code == 0
        assert fetch(f"http://ok.example.org:{site.port}/") == "hello"
        real_world.write(egress=allowing(other))
        until(lambda: "is not allowed" in fetch(f"http://ok.example.org:{site.port}/"))


def test_curl_git_and_pip_work_over_tls_in_setup_and_commands(real_world, site, lookups):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(real_world.folder / "ca.pem")
    subprocess.run([*GIT, "init", "-q", "repo"], cwd=site.folder, check=True)
    for arguments in (["commit", "-q", "--allow-empty", "-m", "first"], ["update-server-info"]):
        subprocess.run([*GIT, *arguments], cwd=site.folder / "repo", check=True)
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("tiny.py", "print('tiny')")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        archive.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        archive.writestr("tiny-1.dist-info/RECORD", "")
    (site.folder / "simple/tiny").mkdir(parents=True)
    (site.folder / "simple/tiny/tiny-1-py3-none-any.whl").write_bytes(wheel.getvalue())
    with serving(site.folder, authority.issue_cert("ok.example.org", "other.example.org")) as secure:
        docker = {
            "binds": ["./ca.pem:/ca.pem:ro", f"{pip_wheel()}:/pip.whl:ro"],
            "env": dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"), "/ca.pem"),
            "setupCommand": f"curl -fsS https://ok.example.org:{secure.port}/ > from-setup",
        }
        real_world.write(egress=allowing(secure), docker=docker)
        box = real_world.manager().get_or_create()
        assert box.read_file("from-setup") == b"hello"
        scripts = (
            "curl -fsS $URL/",
            "rm -rf clone; git clone -q $URL/repo/.git clone && git -C clone log --format=%s",
            "python3 /pip.whl/pip -q install --retries 0 -U -t lib -i $URL/simple tiny && python3 lib/tiny.py",
        )
        url = f"https://ok.example.org:{secure.port}"
        assert [box.exec(script, env={"URL": url}).stdout.strip() for script in scripts] == [
            "hello",
            "first",
            "tiny",
        ]
        served = len(secure.seen)
        for env in (
            {"URL": url.replace("ok.", "other.")},
            {"URL": url, "no_proxy": "*", "NO_PROXY": "*", "all_proxy": "", "ALL_PROXY": ""},
        ):
            assert [box.exec(script, env=env).exit_code != 0 for script in scripts] == [True] * 3
        assert len(secure.seen) == served


def pip_wheel():
    """The base image has no pip, and Python carries one."""
    return next(Path(ensurepip.__file__).parent.rglob("pip-*.whl"), None) or next(
        Path("/usr/share/python-wheels").glob("pip-*.whl")
    )


def test_exec_reaches_an_allowed_host_with_no_watcher(real_world, site):
    real_world.write(egress={"allow": [f"127.0.0.1:{site.port}"]})
    for flags in ([], ["-t"]):
        out, _ = real_world.spawn(
            "exec", *flags, "curl", "-sS", f"http://127.0.0.1:{site.port}/"
        ).communicate()
        assert out == b"hello"
        real_world.cli("stop")


def test_a_request_that_its_client_has_left_does_not_wait_for_a_silent_server(fake_world, monkeypatch):
    monkeypatch.setattr("sandctl.gateway.egress.exchange._ABANDONED_AFTER", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        fake_world.write(egress={"allow": [host]})
        fake_world.manager().get_or_create()
        with opened(fake_world, get(host)):
            far, _ = silent.accept()
        with far:
            far.settimeout(60)
            assert far.makefile("rb").read().startswith(b"GET / ")


def test_one_sandboxs_slow_lookups_hold_up_no_other(fake_world, site, monkeypatch):
    go_on, real = threading.Event(), socket.getaddrinfo

    def look_up(host, *rest):
        go_on.wait(60 if host.startswith("slow") else 0)
        return real("127.0.0.1", *rest)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    fake_world.write({"main": {}, "slow": {}}, egress=allowing(site, name="*.example.org"))
    manager = fake_world.manager()
    folders = [
        fake_world.mounted("/run/sandctl", manager.get_or_create(agent=name).key) for name in ("slow", "main")
    ]
    with ExitStack() as stack:
        stack.callback(go_on.set)
        for number in range(40):
            waiting = stack.enter_context(sockets.connect(str(folders[0] / "egress.sock"), 60))
            waiting.sendall(get(f"slow{number}.example.org:{site.port}").encode())
        assert exchange(fake_world, get(f"ok.example.org:{site.port}")).endswith("hello")
        assert len(site.seen) == 1


def test_sandboxes_together_cannot_use_up_the_processs_descriptors(fake_world, monkeypatch):
    monkeypatch.setattr("sandctl.gateway.server._most_in_all", lambda: 4)
    fake_world.write()
    fake_world.manager().get_or_create()
    with ExitStack() as stack:
        path = str(fake_world.mounted("/run/sandctl") / "mcp.sock")
        last = [stack.enter_context(sockets.connect(path, 60)) for _ in range(5)][-1]
        assert "ulimit -n" in stack.enter_context(last.makefile()).read()
    assert "ulimit -n" in fake_world.cli("events").out
