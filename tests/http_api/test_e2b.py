"""E2B's own SDKs, unmodified, against a real watcher and engine."""

import asyncio
import io
import itertools
import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import e2b
import e2b_code_interpreter
import httpx
import pytest
import yaml
from e2b import AsyncSandbox, Sandbox

from sandctl.integrations.http.caller import id_of
from sandctl.integrations.http.e2b import contents, control, folders, interpreter, processes, watches
from sandctl.store import sockets
from support.http_api import KEY, OTHER
from support.world import until


def test_a_sandbox_is_made_listed_paused_forked_and_killed(url, real_world):
    one, two = (Sandbox.create(metadata={"n": f"{n} é&"}, envs={"GIVEN": "yes"}) for n in (1, 2))
    pages = Sandbox.list(limit=1)
    assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [two.sandbox_id, one.sandbox_id]
    assert [info.sandbox_id for info in Sandbox.list(e2b.SandboxQuery({"n": "1 é&"})).next_items()] == [
        one.sandbox_id
    ]
    assert (Sandbox.list(api_key=OTHER).next_items(), Sandbox.kill(one.sandbox_id, api_key=OTHER)) == (
        [],
        False,
    )
    with httpx.Client(base_url=f"{url}/v1/sandboxes", headers={"X-API-Key": OTHER}) as other:
        theirs = id_of(f"chat:main:e2b:{one.sandbox_id}")
        assert (other.get(f"/{theirs}").status_code, other.get(f"{url}/v1/sandboxes?user=e2b").json()) == (
            404,
            {"sandboxes": []},
        )
    one.files.write("kept", "here")
    assert (one.pause(), one.is_running(), one.get_info().state) == (True, False, "paused")
    assert (
        Sandbox.connect(one.sandbox_id).commands.run("echo $GIVEN $(cat ~/kept) $PWD").stdout
        == "yes here /home/user\n"
    )
    [sample] = one.get_metrics()
    assert (sample.mem_used > 0, sample.disk_total > sample.disk_used) == (True, True)
    earlier = two.create_snapshot("team/mine")
    [fork], snapshot = one.fork(), one.create_snapshot("team/mine")
    assert Sandbox.list_snapshots(name="team/mine").next_items() == [snapshot] == [earlier]
    assert [e2b.Template.exists(name) for name in ("base", "team/mine", "typo")] == [True, True, False]
    assert (one.kill(), one.is_running(), fork.files.read("kept")) == (True, False, "here")
    again = Sandbox.create(snapshot.snapshot_id)
    assert again.files.read("kept") == "here"
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    for sandbox in (two, fork, again):
        sandbox.set_timeout(0)
    until(lambda: not list(real_world.state.glob("slots/chat*")))


def test_what_the_policy_decides_is_refused_with_its_key(url):
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_" + "00" * 20)
    for asked, said in (
        ({"network": {"allow_out": ["example.org"]}}, "egress.allow"),
        ({"template": "typo"}, "agent's id"),
        ({"cpu_count": 8}, "docker.cpus"),
        ({"memory_mb": 8192}, "docker.memory"),
    ):
        with pytest.raises(e2b.SandboxException, match=said):
            Sandbox.create(**asked)
    sandbox = Sandbox.create(cpu_count=1, network={"deny_out": ["0.0.0.0/0"]})
    sandbox.update_network({"allow_internet_access": False})
    sandbox.set_paused_retention(None)
    assert sandbox.get_info().allow_internet_access is False
    with pytest.raises(e2b.SandboxException, match="allowUsers"):
        sandbox.commands.run("id", user="root")
    for call, said in (
        (lambda: sandbox.update_network({"allow_out": ["example.org"]}), "egress.allow"),
        (lambda: sandbox.set_paused_retention(86400), "workspaceDays"),
        (lambda: sandbox.pause(mode="full"), "not its memory"),
        (lambda: Sandbox.list(next_token="junk").next_items(), "no page's token"),
        (lambda: e2b.Volume.create("data"), "docker.binds"),
        (lambda: e2b.Template.build(e2b.Template().from_base_image(), "mine"), "docker.build"),
    ):
        with pytest.raises(Exception, match=said):
            call()
    for token in ("", "wrong", KEY):
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        assert httpx.get(f"{url}/files?path=/etc/passwd", headers=headers).status_code == 401


def test_every_route_refuses_a_missing_key_and_another_keys_sandbox(url):
    sandbox, client = Sandbox.create(), httpx.Client(base_url=url)
    # Half a character, which no later list could repeat.
    body = json.dumps({"templateID": "base", "metadata": {"odd": "\udcff"}})
    headers = {"X-API-Key": OTHER, "Content-Type": "application/json"}
    others = client.post("/sandboxes", content=body, headers=headers).json()
    assert list(Sandbox.list(api_key=OTHER).next_items()[0].metadata.values()) == ["?"]

    def calls(*parts):
        for route in (route for part in parts for route in part.routes.routes):
            path = re.sub(r"\{[\w:]+\}", sandbox.sandbox_id, route.path)
            yield from ((method, path) for method in route.methods)

    for method, path in calls(control):
        assert client.request(method, path, json={}).status_code == 401, path
        if path.startswith((f"/sandboxes/{sandbox.sandbox_id}", f"/v2/sandboxes/{sandbox.sandbox_id}")):
            assert client.request(method, path, json={}, headers={"X-API-Key": OTHER}).status_code == 404, (
                path
            )
    inner = list(calls(contents, folders, interpreter, processes, watches))
    assert len(inner) > 20
    for (method, path), token in itertools.product(inner, ("", KEY, others["envdAccessToken"])):
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        assert client.request(method, path, headers=headers).status_code == 401, path
    for port, method, path in (("49983", "GET", "/files?path=/etc/passwd"), ("49999", "POST", "/execute")):
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": port}
        headers |= dict.fromkeys(("E2B-Traffic-Access-Token", "X-Access-Token"), sandbox.traffic_access_token)
        assert client.request(method, path, headers=headers).status_code == 401, path


@pytest.mark.slow
def test_a_call_that_is_under_way_undoes_no_pause_and_no_kill(url, watcher, real_world):
    sandbox = Sandbox.create()
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    headers["Content-Type"] = "multipart/form-data; boundary=b"

    def upload_around(end):
        def form():
            part = '--b\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\ndata\r\n'
            yield part.format(end.__name__).encode() + b"--b\r\n"
            until(lambda: sandbox.files.exists(end.__name__))
            end()
            yield part.format("late").encode().removeprefix(b"--b\r\n") + b"--b--\r\n"

        return httpx.post(f"{url}/files", headers=headers, content=form(), timeout=60).status_code

    assert (upload_around(sandbox.pause), [one.running for one in watcher.list("e2b")]) == (502, [False])
    sandbox.connect()
    assert (upload_around(sandbox.kill), watcher.list("e2b")) == (502, [])
    assert not list(real_world.state.glob("slots/chat*"))


@pytest.mark.slow
def test_a_timeout_that_crosses_a_connect_either_kills_or_spares(url, watcher):
    def cross(delay):
        (sandbox := Sandbox.create()).set_timeout(0)
        time.sleep(delay)
        with suppress(e2b.SandboxNotFoundException):
            return sandbox.connect(timeout=600)

    with ThreadPoolExecutor(3) as pool:
        spared = list(filter(None, pool.map(cross, (0, 0.05, 0.1, 0.15, 0.2, 0.3))))
    until(lambda: {one.chat for one in watcher.list("e2b")} == {one.sandbox_id for one in spared})
    assert all(one.commands.run("echo up").stdout == "up\n" for one in spared)


def test_a_request_that_is_repeated_makes_one_sandbox(url):
    with ThreadPoolExecutor() as pool:
        made = list(pool.map(lambda _: Sandbox.create(idempotency_key="once"), range(2)))
    assert {one.sandbox_id for one in (*made, Sandbox.create(idempotency_key="once"))} == {made[0].sandbox_id}
    with pytest.raises(e2b.SandboxException, match="other options"):
        Sandbox.create(idempotency_key="once", timeout=9)


def test_a_command_is_found_again_under_the_next_watcher(url, watcher, real_world, point_sdks):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    cat = (sandbox := Sandbox.create(lifecycle=lifecycle)).commands.run(
        "exec cat", background=True, stdin=True
    )
    watcher.close()
    real_world.manager()
    point_sdks()
    again = Sandbox.connect(sandbox.sandbox_id)
    assert [one.pid for one in again.commands.list()] == [cat.pid]
    again.commands.send_stdin(cat.pid, "still here")
    again.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "still here"
    again.set_timeout(0)
    until(lambda: again.get_info().state == "paused")
    assert (again.commands.run("echo awake").stdout, again.get_info().state) == ("awake\n", "running")


def test_a_stored_rental_of_version_1_opens(watcher, real_world, point_sdks):
    stored = Path(__file__).with_name("version-1") / "rental.json"
    wanted = json.loads(stored.read_text())["rental"]["id"]
    (box := watcher.get_or_create("e2b", wanted)).write_file("kept", "here")
    box.stop()
    watcher.close()
    shutil.copy(stored, *real_world.state.glob("slots/chat*"))
    until(lambda: not is_listening(real_world.state / "locks/api.sock"))
    real_world.manager()
    point_sdks()
    info = Sandbox.get_info(wanted)
    assert (info.state, info.metadata, info.template_id) == ("paused", {"team": "é"}, "base")
    assert Sandbox.connect(wanted).commands.run("echo $GIVEN $(cat kept)").stdout == "yes here\n"


def is_listening(path):
    with suppress(OSError), sockets.connect(str(path), 1):
        return True


def test_commands_run_in_the_background_take_stdin_and_are_joined_again(url):
    commands = Sandbox.create().commands
    with pytest.raises(e2b.CommandExitException) as failed:
        commands.run("echo out; echo é >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (3, "out\n", "é\n")
    with pytest.raises(e2b.TimeoutException):
        commands.run("sleep 600", timeout=0.5)
    with pytest.raises(e2b.InvalidArgumentException, match="does not exist"):
        commands.run("true", cwd="missing")
    with pytest.raises(e2b.InvalidArgumentException, match="not a folder"):
        commands.run("true", cwd="/etc/passwd")
    assert commands.run("echo ran", envs={"LD_PRELOAD": "missing.so"}).stdout == "ran\n"
    (cat := commands.run("exec cat", background=True, stdin=True)).disconnect()
    until(lambda: [one.pid for one in commands.list()] == [cat.pid])
    joined = commands.connect(cat.pid)
    until(lambda: commands.run(f"cat /proc/{cat.pid}/comm").stdout == "cat\n")
    commands.send_stdin(cat.pid, "a")
    commands.stream_input(cat.pid, ["b", b"c"])
    commands.close_stdin(cat.pid)
    assert joined.wait().stdout == "abc"
    sleeper = commands.run("sleep 600", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="`stdin` true"):
        sleeper.send_stdin("a")
    assert (sleeper.kill(), commands.list(), sleeper.kill()) == (True, [], False)


@pytest.mark.slow
def test_streamed_input_may_be_of_any_size_and_a_full_disk_has_its_own_error(url, declare, real_world):
    declare(disk="8m")
    real_world.cli("reconcile")
    commands = (sandbox := Sandbox.create()).commands
    counter = commands.run("wc -c", background=True, stdin=True)
    commands.stream_input(counter.pid, [bytes(1 << 20)] * 20)
    counter.close_stdin()
    assert counter.wait().stdout == f"{20 << 20}\n"
    with pytest.raises(e2b.NotEnoughSpaceException):
        sandbox.files.write("large", bytes(9 << 20))


@pytest.mark.slow
def test_the_sandbox_of_an_agent_that_has_left_the_policy_is_listed_and_killed(url, real_world):
    policy = yaml.safe_load(real_world.path.read_text())

    def declare(*agents):
        policy["agents"]["list"] = [{"id": name} for name in agents]
        real_world.path.write_text(json.dumps(policy))
        real_world.cli("reconcile")

    declare("main", "brief")
    sandbox = Sandbox.create("brief")
    declare("main")
    assert ([one.template_id for one in Sandbox.list().next_items()], sandbox.kill()) == (["brief"], True)
    assert not list(real_world.state.glob("slots/chat*"))


def test_a_terminal_follows_a_resize_and_can_be_killed(url):
    pty, shown = Sandbox.create().pty, []
    terminal = pty.create(e2b.PtySize(24, 80), envs={"GIVEN": "yes"})
    pty.resize(terminal.pid, e2b.PtySize(30, 100))
    pty.send_stdin(terminal.pid, b"echo $GIVEN $(stty size); exit\n")
    assert (terminal.wait(on_pty=shown.append).exit_code, b"yes 30 100" in b"".join(shown)) == (0, True)
    other = pty.create(e2b.PtySize(24, 80))
    assert (pty.kill(other.pid), pty.kill(other.pid)) == (True, False)


def test_each_file_call_works(url):
    files, content = (sandbox := Sandbox.create()).files, bytes(range(256)) * 20_000
    assert files.write("a/é", content).path == "/home/user/a/é"
    files.write("streamed", io.BytesIO(content), gzip=True)
    files.write_files([{"path": "a/b/empty", "data": ""}, {"path": "/tmp/two", "data": "2"}])
    assert (
        files.read("a/é", "bytes"),
        b"".join(files.read("streamed", "stream")),
        files.read("/tmp/two"),
    ) == (content, content, "2")
    sandbox.commands.run("ln -s b a/link")
    assert [(one.name, one.type.value) for one in files.list("a", depth=2)] == [
        ("b", "dir"),
        ("empty", "file"),
        ("link", "symlink"),
        ("é", "file"),
    ]
    sandbox.commands.run(
        "mkdir odd; cd odd; ln -s nowhere dangling; ln -s loop loop; touch $(printf 'x\\377')"
    )
    assert [one.name for one in files.list("odd")] == ["dangling", "loop", "x?"]
    assert [files.exists(path) for path in ("odd/dangling", "odd/loop", "streamed/x")] == [True, True, False]
    assert files.rename("odd/dangling", "odd/moved").symlink_target == "/home/user/odd/nowhere"
    assert ((home := files.get_info("/home/user")).type.value, home.owner) == ("dir", "user")
    info = files.rename("streamed", "a/moved")
    assert (info.size, info.owner, info.permissions) == (len(content), "user", "-rw-r--r--")
    assert files.write("a/noted", "1", metadata={"By": "ann"}).metadata == {"by": "ann"}
    assert files.rename("a/noted", "noted").metadata == {"by": "ann"}
    files.write("noted", "2")
    assert (files.get_info("noted").metadata, "noted" in [one.name for one in files.list("/home/user")]) == (
        None,
        True,
    )
    watch, seen = files.watch_dir("a", include_entry=True), []
    assert (files.make_dir("a/new"), files.make_dir("a/new")) == (True, False)
    until(lambda: seen.extend(watch.get_new_events()) or seen)
    assert (seen[0].name, seen[0].type.value, seen[0].entry.path) == ("new", "create", "/home/user/a/new")
    sandbox.commands.run("touch a/$(printf 'x\\377')")
    until(lambda: "x?" in [one.name for one in watch.get_new_events()])
    watch.stop()
    files.remove("a")
    assert not files.exists("a")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("a/é")
    assert httpx.post(sandbox.upload_url("signed"), files={"file": b"by url"}).status_code == 200
    link = sandbox.download_url("signed", use_signature_expiration=60)
    assert httpx.get(link).content == httpx.get(link, auth=("root", "")).content == b"by url"
    for wrong in (
        link.replace("signed", "other"),
        sandbox.download_url("signed", use_signature_expiration=-5),
    ):
        assert httpx.get(wrong).status_code == 401


SERVER = """
import http.server
class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.send_response(201); self.end_headers(); self.wfile.write(f"{self.path} {body} {self.headers}".encode())
http.server.HTTPServer(("127.0.0.1", 3000), Echo).serve_forever()
"""


def test_a_port_is_reached_with_the_token_which_its_server_never_sees(url):
    (sandbox := Sandbox.create()).files.write("server.py", SERVER)
    headers = {
        "Host": sandbox.get_host(3000),
        "E2B-Traffic-Access-Token": sandbox.traffic_access_token,
        "X-API-Key": KEY,
    }
    assert httpx.get(url, headers=headers).status_code == 502
    sandbox.commands.run("python3 server.py", background=True)
    said = until(
        lambda: (
            (answer := httpx.post(f"{url}/a%20b?c", headers=headers, content="d")).status_code == 201
            and answer.text
        )
    )
    assert (said.startswith("/a%20b?c b'd'"), KEY in said, sandbox.traffic_access_token in said) == (
        True,
        False,
        False,
    )
    assert httpx.get(url, headers={"Host": sandbox.get_host(3000)}).status_code == 401
    [own] = (
        one
        for one in httpx.get(f"{url}/v1/sandboxes?user=e2b", headers={"X-API-Key": KEY}).json()["sandboxes"]
    )
    said = httpx.post(
        f"{url}/v1/sandboxes/{own['id']}/ports/3000/x/y", headers={"X-API-Key": KEY}, content="d"
    ).text
    assert (said.startswith("/x/y b'd'"), KEY in said) == (True, False)


def test_the_async_sdk_streams_through_an_edit_of_the_policy(url, declare):
    async def use():
        sandbox, seen = await AsyncSandbox.create(), asyncio.Queue()
        watch = await sandbox.files.watch_dir(".", seen.put_nowait)
        with pytest.raises(e2b.InvalidArgumentException):
            await sandbox.files.watch_dir("/etc/passwd", seen.put_nowait)
        long = await sandbox.commands.run(
            "seq 3; until test -e go; do sleep 0.05; done; seq 4 6", background=True
        )
        declare(env={"EDITED": "yes"})
        while (await sandbox.commands.run("echo $EDITED")).stdout != "yes\n":
            await asyncio.sleep(0.1)
        await sandbox.files.write("go", "")
        name = (await seen.get()).name
        await watch.stop()
        return (await long.wait()).stdout.split(), name

    assert asyncio.run(use()) == (list("123456"), "go")


def test_the_code_interpreter_keeps_variables_in_each_context(url, declare, real_world):
    declare(real_world.outside.data)
    real_world.cli("reconcile")
    sandbox = e2b_code_interpreter.Sandbox.create(envs={"GIVEN": "yes"})
    ran = sandbox.run_code(
        "import os; x = 6; print(os.environ['GIVEN'], os.environ['ONCE']); x * 7", envs={"ONCE": "too"}
    )
    assert (ran.text, "".join(ran.logs.stdout), sandbox.run_code("'ONCE' in os.environ").text) == (
        "42",
        "yes too\n",
        "False",
    )
    [shown] = sandbox.run_code(
        "import matplotlib.pyplot as p; p.plot([1, x]); p.xlabel('t (s)'); p.show()"
    ).results
    assert (bool(shown.png), shown.chart.x_unit, shown.chart.elements[0].points) == (
        True,
        "s",
        [(0, 1), (1, 6)],
    )
    assert sandbox.run_code("{'a': [x]}").results[0].json == {"a": [6]}
    assert sandbox.run_code("!pwd").logs.stdout[0].strip() == "/home/user"
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("import os; print(os.getcwd()); x", context=context).error.name == "NameError"
    assert [one.cwd for one in sandbox.list_code_contexts()] == ["/home/user", "/tmp"]
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("while True: pass", timeout=0.5)
    assert sandbox.run_code("x").text == "6"
    with pytest.raises(e2b.SandboxException, match="no Jupyter kernel named r"):
        sandbox.run_code("1", language="r")
    with pytest.raises(e2b.TimeoutException, match="killed"):
        sandbox.run_code("print(flush=True)\nwhile True: pass", on_stdout=lambda _: sandbox.kill())


CHARTS = """
import datetime, matplotlib.pyplot as p
figure, axes = p.subplots(2, 3); figure.suptitle("all"); axes = iter(axes.flat)
next(axes).barh(["a", "b"], [1, 2], label="g")
next(axes).pie([1, 3], labels=["a", "b"])
next(axes).boxplot([[1, 2, 3, 4, 50]])
next(axes).scatter([1], [2])
next(axes).plot([datetime.date(2020, 1, day) for day in (1, 2)], [3, 4])
p.show()
"""


@pytest.mark.slow
def test_a_result_has_a_tables_data_and_each_kind_of_charts(url, declare, real_world):
    declare(real_world.outside.data)
    real_world.cli("reconcile")
    run = e2b_code_interpreter.Sandbox.create().run_code
    table = run("import pandas; pandas.DataFrame({'a': [1, None], 2: ['x', 'y']})")
    assert (table.results[0].data, table.execution_count) == ({"a": [1, None], "2": ["x", "y"]}, 1)
    bar, pie, box, scatter, line, empty = run(CHARTS).results[0].chart.elements
    assert [(one.label, one.group, one.value) for one in bar.elements] == [("a", "g", 1), ("b", "g", 2)]
    assert [(one.label, round(one.angle)) for one in pie.elements] == [("a", 90), ("b", 270)]
    assert [(one.min, one.median, one.max, one.outliers) for one in box.elements] == [(1, 3, 4, [50])]
    assert (scatter.elements[0].points, empty.type) == ([(1, 2)], "unknown")
    assert (line.x_scale, line.elements[0].points[0]) == ("datetime", ("2020-01-01T00:00:00+00:00", 3))
    assert run("[object()]").results[0].formats() == ["text"]
