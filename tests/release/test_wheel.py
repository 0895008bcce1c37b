"""The wheel and the git URL, with each extra, in a clean environment outside the checkout."""

import http.client
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import tomllib
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from uv import find_uv_bin

from sandctl.reconcile.recipes import recipes
from support.http_api import KEY
from support.world import until

ROOT = Path(__file__).parents[2]
# Read before any test hides the user's environment, which says where packages come from.
INSTALLER = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
PROGRAM = "import sandctl; print(sandctl.SandboxManager().get_or_create().read_file('file').decode(), sandctl.__file__)"
BACKEND = """
from sandctl import SandboxManager
from sandctl.integrations.deepagents import SandctlBackend

with SandboxManager() as manager:
    print(SandctlBackend(manager.get_or_create()).execute("cat file").output)
"""
WHOLE_ADAPTER = """
import importlib, pkgutil, sandctl.engine.kubernetes as adapter

for module in pkgutil.walk_packages(adapter.__path__, f"{adapter.__name__}."):
    importlib.import_module(module.name)
"""
NO_WAY_OUT = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), "unusable://")
API = {"listen": "127.0.0.1:0", "keys": {"one": {"key": KEY}}}


def run(*command, **options):
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def test_it_ships_its_types_recipes_and_licence_under_only_its_own_names(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    (info,) = {name.split("/")[0] for name in names} - {"sandctl", "sandctl_policy"}
    shipped = [
        "sandctl/py.typed",
        "sandctl_policy/py.typed",
        "sandctl/cli/starter.yaml",
        f"{info}/licenses/LICENSE",
    ]
    assert {*shipped, *(f"sandctl/recipes/{name}/Dockerfile" for name in recipes())} <= set(names)


@pytest.fixture
def install(request, tmp_path, monkeypatch):
    """Gives the folder of a new environment's programs."""
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def install(source, extra=None):
        if source == "wheel":
            url = request.getfixturevalue("wheel").as_uri()
        else:  # it holds only what is committed
            url = f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT, env=INSTALLER).strip()}"
        programs, wanted = tmp_path / "venv/bin", f"sandctl[{extra}]" if extra else "sandctl"
        run(find_uv_bin(), "venv", "--python", sys.executable, programs.parent, env=INSTALLER)
        options = ("--python", programs / "python", "--constraint", ROOT / "requirements-dev.txt")
        run(find_uv_bin(), "pip", "install", *options, f"{wanted} @ {url}", env=INSTALLER)
        return programs

    return install


@contextmanager
def watching(programs, **options):
    with subprocess.Popen([programs / "sandctl", "watch"], **options) as watcher:
        try:
            yield
        finally:
            watcher.send_signal(signal.SIGTERM)
    assert watcher.returncode == 0


def refusal(*command):
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.returncode == 1, ran.stdout + ran.stderr
    return ran.stderr


def do_the_main_job(world, programs):
    """It leaves `kept` in the default sandbox's `file`."""
    sandctl, image = programs / "sandctl", world.outside.fresh_tag()
    run(sandctl, "images", "build", "base", "--tag", image)
    run(sandctl, "init")
    started = world.path.read_text().replace("sandctl-base:latest", image)
    world.state = world.state.with_name(started.split("name: ")[1].split()[0])
    world.path.write_text(started)
    assert "1 to create" in run(sandctl, "plan")
    assert "1 created" in run(sandctl, "reconcile")
    assert '"result"' in run(
        sandctl,
        "exec",
        "sh",
        "-c",
        """echo -n kept >file; echo '{"jsonrpc":"2.0","id":1,"method":"ping"}' | sandctl-bridge""",
    )
    with watching(programs, stderr=subprocess.DEVNULL):
        world.path.write_text(started.replace("2g", "3g"))
        # The starter mounts its own folder, so a sandbox could have made that edit.
        run(sandctl, "trust", "--force")
        until(lambda: world.memory() == 3072)
        assert run(programs / "python", "-c", PROGRAM).startswith(f"kept {programs.parent}")


def use_no_extra(world, programs):
    (cluster := world.folder.parent / "cluster.yaml").write_text("controller: {backend: kubernetes}")
    assert "[kubernetes]" in refusal(programs / "sandctl", "plan", "-c", cluster)


class EmptyCluster(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.asked.append((self.path.partition("?")[0], self.headers["Authorization"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"items": [], "metadata": {"resourceVersion": "1"}}')


def use_kubernetes(world, programs):
    run(programs / "python", "-c", WHOLE_ADAPTER)
    other = world.sibling("cluster")
    other.write(controller={"backend": "kubernetes"})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyCluster) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {
            "current-context": "mock",
            "contexts": [
                {"name": "mock", "context": {"cluster": "mock", "user": "mock", "namespace": "ours"}}
            ],
            "clusters": [{"name": "mock", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "mock", "user": {"token": "a-token"}}],
        }
        Path(os.environ["KUBECONFIG"]).write_text(json.dumps(config))
        try:
            assert "1 to create" in run(programs / "sandctl", "plan", cwd=other.folder)
        finally:
            server.shutdown()
    assert ("/api/v1/namespaces/ours/pods", "Bearer a-token") in server.asked


def use_api(world, programs):
    def post(path, **body):
        headers = {"X-API-Key": KEY, "Content-Type": "application/json"}
        connection.request("POST", f"/v1/sandboxes{path}", json.dumps(body), headers)
        return json.load(connection.getresponse())

    def address():
        status = [programs / "sandctl", "status", "--json"]
        ran = subprocess.run(status, cwd=other.folder, capture_output=True, check=False)
        return (json.loads(ran.stdout or "{}").get("watcher") or {}).get("api")

    (other := world.sibling("served")).write(controller={"api": API})
    with (
        watching(programs, cwd=other.folder),
        closing(http.client.HTTPConnection(until(address), timeout=60)) as connection,
    ):
        assert post(f"/{post('')['id']}/exec", command="echo hello")["stdout"] == "hello\n"


def use_inspect(world, programs):
    (other := world.sibling("evaluated")).write(scope="session")
    shutil.copy(ROOT / "tests/frameworks/eval_task.py", other.folder)
    options = ("-Tsamples=1", "--sandbox=sandctl", "--display=plain", "--log-format=json")
    out = run(
        programs / "inspect", "eval", "eval_task.py", *options, cwd=other.folder, env=os.environ | NO_WAY_OUT
    )
    [log] = (json.loads(path.read_text()) for path in other.folder.glob("logs/*.json"))
    assert [sample["scores"]["includes"]["value"] for sample in log["samples"]] == ["C"], out


def use_deepagents(world, programs):
    assert run(programs / "python", "-c", BACKEND, env=os.environ | NO_WAY_OUT) == "kept\n"


USES = {
    None: use_no_extra,
    "kubernetes": use_kubernetes,
    "api": use_api,
    "inspect": use_inspect,
    "deepagents": use_deepagents,
}
CASES = [
    pytest.param(source, extra, marks=[] if (source, extra) == ("wheel", None) else pytest.mark.slow)
    for source in ("wheel", "git")
    for extra in USES
]


@pytest.mark.parametrize(("source", "extra"), CASES)
def test_it_works_with_only_what_it_declares(source, extra, install, real_world):
    programs = install(source, extra)
    do_the_main_job(real_world, programs)
    USES[extra](real_world, programs)


@pytest.mark.slow
def test_each_extra_for_users_has_a_case():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(declared) - {"bench", "dev"} == set(USES) - {None}


@pytest.mark.slow
def test_a_feature_names_the_extra_that_it_lacks(install, real_world, tmp_path):
    programs, log = install("wheel"), tmp_path / "watcher.log"
    real_world.write(controller={"api": API})
    with log.open("w") as file, watching(programs, stderr=file):
        until(lambda: "install sandctl[api]" in log.read_text())
        assert run(programs / "sandctl", "exec", "echo", "served") == "served\n"
    for module, extra in {"deepagents": "deepagents", "inspect_ai.environment": "inspect"}.items():
        error = refusal(programs / "python", "-c", f"import sandctl.integrations.{module}")
        assert error.endswith(f"install sandctl[{extra}]\n")
