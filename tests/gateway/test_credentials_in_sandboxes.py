"""Real clients in real sandboxes with no network, with no flag."""

import importlib
import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import trustme

from support import cluster
from support.anthropic_api import scripted_model
from support.guarded_site import KEY, NAME, granting, guarded
from support.packages import wheel
from support.servers import serving
from support.world import no_room, until

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
CURL = 'curl -sS -H "Authorization: Bearer $API_KEY" $URL/ok'
HEADERS = "headers={'Authorization': 'Bearer ' + os.environ['API_KEY']}"
URL = "os.environ['URL'] + '/ok'"
PYTHON = {
    "urllib.request": f"print(client.urlopen(client.Request({URL}, {HEADERS})).read().decode())",
    "requests": f"print(client.get({URL}, {HEADERS}).text)",
    "httpx": f"print(client.get({URL}, {HEADERS}).text)",
}
LIBRARIES = ("requests", "urllib3", "idna", "certifi", "httpx", "httpcore", "h11")
# One request for each line of input. It can't reconnect, so all go over one connection.
KEPT_CONNECTION = """
import http.client, os, sys, urllib.parse
connection = http.client.HTTPSConnection(urllib.parse.urlsplit(os.environ["HTTPS_PROXY"]).netloc)
connection.set_tunnel(sys.argv[1])
connection.connect()
connection.auto_open = 0
for _ in sys.stdin:
    connection.request("GET", "/ok", headers={"Authorization": "Bearer " + os.environ["API_KEY"]})
    os.write(1, connection.getresponse().read())
"""
# It is given the key backwards, so that it can't find itself.
SEARCH = """
import glob, os, re, sys
backwards = sys.stdin.buffer.read()
def holds(read):
    try:
        return backwards in read()[::-1]
    except (OSError, OverflowError, ValueError):
        return False
found, regions = [], 0
for top in ("/home", "/workspace", "/tmp", "/var/tmp", "/run", "/dev/shm", "/etc"):
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
    found += [path for path in paths if os.path.isfile(path) and holds(lambda: open(path, "rb").read())]
for process in glob.glob("/proc/[0-9]*"):
    if process != f"/proc/{os.getpid()}":
        try:
            maps, memory = open(f"{process}/maps").read(), os.open(f"{process}/mem", os.O_RDONLY)
        except OSError:
            continue
        for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", maps):
            start, regions = int(start, 16), regions + 1
            size = min(int(end, 16) - start, 2**28)
            found += [process] * holds(lambda: os.pread(memory, size, start))
print(bool(regions), found)
"""


def run(box, api, script):
    result = box.exec(script, env={"URL": api.url, "HOST": api.host}, timeout=200)
    assert result.exit_code == 0, result.stderr
    return result.stdout.strip()


def places_of(text, box):
    return box.exec(["python3", "-c", SEARCH], stdin=text[::-1], timeout=200).stdout.strip()


@pytest.mark.parametrize("real_world", ["docker", "kubernetes"], indirect=True)
def test_curl_git_pip_and_python_send_the_value_which_is_nowhere_inside(real_world, api, tmp_path):
    world = real_world
    subprocess.run([*GIT, "init", "-q", "repo"], cwd=api.folder, check=True)
    for arguments in (["commit", "-q", "--allow-empty", "-m", "first"], ["update-server-info"]):
        subprocess.run([*GIT, *arguments], cwd=api.folder / "repo", check=True)
    (api.folder / "simple/tiny").mkdir(parents=True)
    (api.folder / "simple/tiny/tiny-1-py3-none-any.whl").write_bytes(wheel())
    for name in LIBRARIES:
        source = Path(importlib.import_module(name).__file__).parent
        shutil.copytree(source, tmp_path / "lib" / name, ignore=shutil.ignore_patterns("__pycache__"))
    script = CURL.replace("$URL", api.url)
    world.write(
        docker={"setupCommand": f"{script} >from-setup"},
        healthCheck={"command": f"{script} -f"},
        **granting(api),
    )
    box = world.manager().get_or_create()
    box.copy_to(tmp_path / "lib", "lib")
    before = world.ids()

    assert (box.read_file("from-setup"), run(box, api, CURL)) == (b"ok", "ok")
    assert (
        run(box, api, "git clone -q https://ann:$API_KEY@$HOST/repo/.git clone; git -C clone log --format=%s")
        == "first"
    )
    assert run(box, api, "pip install -q -i https://ann:$API_KEY@$HOST/simple tiny; tiny") == "installed"
    for name, line in PYTHON.items():
        assert (
            run(box, api, f'PYTHONPATH=lib python3 -W ignore -c "import os, {name} as client; {line}"')
            == "ok"
        )
    assert "sandctl_" in run(box, api, CURL.replace("/ok", "/echo | tee echoed"))

    box.spawn("exec sleep 600", env={"CONTROL": "only-in-memory-0123"})
    until(lambda: "/proc/" in places_of("only-in-memory-0123", box))
    assert places_of(KEY, box) == "True []"

    api.key = "rotated-0123456789"
    api.key_file.write_text(api.key)
    assert run(box, api, CURL) == "ok"
    world.write(docker={"setupCommand": f"{script} >from-setup"}, **granting(api, credentials=[]))
    until(lambda: run(box, api, "echo $API_KEY") == "")
    assert ("403" in box.exec(script).stderr, world.ids()) == (True, before)


@pytest.mark.parametrize("real_world", ["docker", "kubernetes"], indirect=True)
def test_a_rotation_and_a_removal_reach_a_connection_that_is_open(real_world, api):
    real_world.write(**granting(api, allow=[api.host]))
    box, before = real_world.manager().get_or_create(), real_world.ids()
    stand_in = run(box, api, "echo $API_KEY")
    with box.stream(["python3", "-c", KEPT_CONNECTION, api.host], interactive=True) as client:

        def ask():
            client.write("\n")
            return next(client).text

        assert ask() == "ok"
        api.key = "rotated-0123456789"
        api.key_file.write_text(api.key)
        assert ask() == "ok"
        real_world.write(**granting(api, allow=[api.host], credentials=[]))
        until(lambda: run(box, api, "echo $API_KEY") == "")
        assert ask() == "wrong key"
    assert ([key for *_, key in api.seen], real_world.ids()) == ([KEY, api.key, stand_in], before)


@pytest.mark.parametrize("real_world", ["docker", "kubernetes"], indirect=True)
def test_another_host_another_sandbox_and_a_bad_certificate_get_no_value(real_world, api):
    other = f"other.example.org:{api.port}"
    with guarded(api.folder, trustme.CA().issue_cert(NAME)) as impostor:
        keys = granting(api, allow=[other, f"127.0.0.1:{impostor.port}"], hosts=[api.host, impostor.host])
        real_world.write({"main": {}, "thief": {}}, **keys)
        manager = real_world.manager()
        owner, thief = (manager.get_or_create(agent=name) for name in ("main", "thief"))
        stand_in = run(owner, api, "echo $API_KEY")
        assert run(owner, api, CURL) == "ok"
        # That host is only tunnelled to, and no sandbox trusts the tests' authority.
        assert run(owner, api, f"URL=https://{other}; {CURL} --insecure") == "wrong key"
        assert run(thief, api, f"API_KEY={stand_in}; {CURL}") == "wrong key"
        refusal = run(owner, impostor, f"{CURL} -w ' %{{http_code}}'")
    assert ("certificate" in refusal, refusal.split()[-1], impostor.seen) == (True, "502", [])
    assert [key for *_, key in api.seen] == [KEY, stand_in, stand_in]


def test_a_credential_reaches_a_running_sandbox_whose_own_authorities_still_count(real_world, api):
    (private := trustme.CA()).cert_pem.write_to_path(real_world.folder / "ca.pem")
    (api.folder / "index.html").write_text("hello")
    docker = {"binds": ["./ca.pem:/ca.pem:ro"], "env": {"CURL_CA_BUNDLE": "/ca.pem"}}
    with serving(api.folder, private.issue_cert("own.example.org")) as own:
        allow = [f"own.example.org:{own.port}", f"127.0.0.1:{own.port}"]
        real_world.write(docker=docker, **granting(api, allow=allow, credentials=[]))
        box, before = real_world.manager().get_or_create(), real_world.ids()
        assert run(box, api, "echo $API_KEY") == ""
        real_world.write(docker=docker, **granting(api, allow=allow))
        until(lambda: run(box, api, "echo $API_KEY"))
        assert (run(box, api, f"{CURL}; curl -sS https://{allow[0]}/"), real_world.ids()) == (
            "okhello",
            before,
        )
    counts = run(box, api, "grep -c BEGIN $SSL_CERT_FILE /etc/ssl/certs/ca-certificates.crt -h").split()
    assert int(counts[0]) > int(counts[1]) > 50


def test_credentials_work_once_a_full_disk_has_room_again(real_world, api, monkeypatch):
    real_world.write(**granting(api))
    with monkeypatch.context() as full:
        full.setattr("sandctl.reconcile.outfitting._own_certificate", no_room)
        box = real_world.manager().get_or_create()
        assert run(box, api, f"{CURL} 2>/dev/null; echo $?") == "60"  # the proxy is not trusted
    until(lambda: run(box, api, f"{CURL} || true") == "ok")


def test_an_authority_that_set_up_adds_counts_too(real_world, api):
    (real_world.folder / "ca.pem").write_bytes(pem := trustme.CA().cert_pem.bytes())
    docker = {
        "binds": ["./ca.pem:/ca.pem:ro"],
        "env": {"PIP_CERT": "/tmp/added"},
        "setupCommand": "cp /ca.pem /tmp/added",
    }
    real_world.write(docker=docker, **granting(api))
    assert pem.decode().strip() in run(real_world.manager().get_or_create(), api, "cat $PIP_CERT")


def test_a_stand_in_outlasts_a_spares_claim_and_a_replacement(real_world, api):
    real_world.write(scope="session", pool=1, docker={"initCommand": "echo $API_KEY >saved"}, **granting(api))
    manager = real_world.manager()
    until(lambda: "ready" in real_world.cli("list").out or real_world.running())
    box = manager.get_or_create(session="one")
    script = f"API_KEY=$(cat saved); {CURL}"
    assert run(box, api, script) == "ok"
    manager.recreate()
    assert run(box, api, script) == "ok"


@pytest.mark.users
def test_the_command_line_alone_serves_a_credential_from_a_variable(real_world, api, monkeypatch):
    monkeypatch.setenv("API_KEY", KEY)
    host = f"127.0.0.1:{api.port}"
    real_world.write(
        credentials=["model"], top={"credentials": {"model": {"from": {"env": "API_KEY"}, "hosts": host}}}
    )
    out, err = real_world.spawn(
        "exec", "--", "sh", "-c", CURL.replace("$URL", f"https://{host}")
    ).communicate()
    assert out == b"ok", err


def within_reach(world, real, image):
    if not world.controller_keys:
        return image
    if not cluster.SCRIPT:
        pytest.skip("not run: only scripts/cluster can be given an image")
    return cluster.load(real, image)


@pytest.fixture(scope="module")
def claude(real):
    return real.recipe("claude")


@pytest.mark.images
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("real_world", ["docker", "kubernetes"], indirect=True)
def test_nodes_fetch_npm_and_go_send_the_value(real_world, real, claude, api):
    manifest = {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(api.folder / "tiny.tgz", "w:gz") as archive:
        for name, text in {"package.json": json.dumps(manifest), "index.js": "console.log('npm')"}.items():
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    version = manifest | {"dist": {"tarball": f"{api.url}/tiny.tgz"}}
    (api.folder / "tiny").write_text(
        json.dumps({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}})
    )
    real_world.write(
        docker={"image": within_reach(real_world, real, real.recipe("full", claude))}, **granting(api)
    )
    box = real_world.manager().get_or_create()
    box.write_file(".npmrc", f"registry={api.url}/\n//{api.host}/:_authToken=${{API_KEY}}\naudit=false\n")
    box.write_file("package.json", "{}")
    box.write_file(
        "get.mjs",
        "const { URL, API_KEY } = process.env\n"
        "console.log(await (await fetch(`${URL}/ok`, { headers: { Authorization: `Bearer ${API_KEY}` } })).text())",
    )
    box.write_file(
        "get.go",
        """package main
        import ("io"; "net/http"; "os")
        func main() {
            request, _ := http.NewRequest("GET", os.Getenv("URL")+"/ok", nil)
            request.Header.Set("Authorization", "Bearer "+os.Getenv("API_KEY"))
            answer, failure := http.DefaultClient.Do(request)
            if failure != nil { panic(failure) }
            io.Copy(os.Stdout, answer.Body)
        }""",
    )
    scripts = ("node get.mjs", "npm install tiny >&2 && node node_modules/tiny", "go run get.go")
    assert [run(box, api, script) for script in scripts] == ["ok", "npm", "ok"]


@pytest.mark.images
@pytest.mark.timeout(1800)
def test_claude_code_takes_a_turn_as_the_example_has_it_and_never_holds_the_key(
    real_world, real, claude, public_authority, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    example, world = Path(__file__).parents[2] / "examples/claude-code", real_world
    shutil.copytree(example, world.folder, dirs_exist_ok=True)
    world.folder.chmod(0o777)
    (world.folder / "search.py").write_text(SEARCH)
    (world.folder / "backwards").write_text(KEY[::-1])
    # The search runs as the model's own command, so while Claude Code is alive.
    with scripted_model("python3 search.py <backwards", KEY, public_authority.issue_cert(NAME)) as address:
        host = address.replace("127.0.0.1", NAME)
        text = world.path.read_text().replace("api.anthropic.com", f"{host}, {address}")
        text = text.replace("name: claude-example", "name: test").replace("sandctl-claude:latest", claude)
        world.path.write_text(text)
        box = world.manager().get_or_create()
        command = ["claude", "--dangerously-skip-permissions", "-p", "go"]
        result = box.exec(command, env={"ANTHROPIC_BASE_URL": f"https://{host}"}, timeout=300)
    assert (result.stdout.strip(), places_of(KEY, box)) == ("saw ['True []']", "True []"), result
    shown = [
        world.cli(*words.split()).text
        for words in ("events --json", "plan", "explain", "list --json", "status")
    ]
    assert "dangerously-skip" in shown[0]
    assert KEY not in json.dumps([shown, world.log.events, real.api.inspect_container(world.ids()[0])])


@pytest.mark.images
@pytest.mark.timeout(1800)
def test_claude_code_takes_a_turn_in_a_pod_and_never_holds_the_key(
    kubernetes_world, real, claude, public_authority, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    world, env = kubernetes_world, {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    with scripted_model(
        "python3 search.py <backwards", KEY, public_authority.issue_cert("127.0.0.1")
    ) as host:
        world.write(
            top={"credentials": {"model": {"from": {"env": "ANTHROPIC_API_KEY"}, "hosts": host}}},
            credentials="model",
            docker={
                "image": within_reach(world, real, claude),
                "env": env | {"ANTHROPIC_BASE_URL": f"https://{host}"},
            },
        )
        box = world.manager().get_or_create()
        box.write_file("search.py", SEARCH)
        box.write_file("backwards", KEY[::-1])
        result = box.exec(["claude", "--dangerously-skip-permissions", "-p", "go"], timeout=300)
    assert result.stdout.strip() == "saw ['True []']", result
    assert KEY not in json.dumps(world.outside.pod(world.current()))
