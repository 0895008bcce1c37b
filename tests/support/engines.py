"""Fixtures for the real engine and the fake. Tests remove only what they made."""

import hashlib
import io
import os
import secrets
import sqlite3
import tempfile
from functools import cached_property, partial
from pathlib import Path

import docker
import pytest

from sandctl.engine import connect
from sandctl.engine.docker.adapter import DockerEngine
from sandctl.engine.protocol import Owner
from sandctl.errors import EngineError
from sandctl.reconcile.recipes import recipes
from sandctl.store.locks import Lock
from sandctl_policy.load import load_policy
from support.base_image import kept_tag
from support.fake_engine import FakeEngine
from support.world import World, until

# Read before any test hides the user's environment.
ADDRESS = DockerEngine().address
HOME = os.path.expanduser("~")
PODMAN = os.environ.get("PODMAN_HOST")
KUBECONFIG = os.environ.get("KUBECONFIG")
# Set by `scripts/engines run`: which engine it is, and where that engine finds this machine's loopback.
KIND = os.environ.get("ENGINE_KIND")
LOOPBACK = os.environ.get("ENGINE_LOOPBACK", "127.0.0.1")
# The private Docker 26 has no bridge, and sees no file system that is mounted after its start.
IS_APART = "/docker-26/" in ADDRESS


class _Unsynced(sqlite3.Connection):
    """The fake is for speed, so with it nothing waits for the disk."""

    def executescript(self, script):
        return super().executescript(f"PRAGMA synchronous = OFF; {script.replace('= NORMAL', '= OFF')}")


def one_at_a_time(*subject):
    """So that the other workers find an image's layers in the engine's cache."""
    name = hashlib.sha256(repr((os.getuid(), ADDRESS, subject)).encode()).hexdigest()[:12]
    return Lock(os.path.join(tempfile.gettempdir(), f"sandctl-tests-{name}.lock"))


def not_run(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not run: {reason}")


def build(folder, tag):
    with one_at_a_time(Path(folder, "Dockerfile").read_text().partition("\n")[2]):
        DockerEngine(ADDRESS).build(folder, tag, lambda line: None)


class Real:
    """The engine, as an outsider sees it."""

    def __init__(self, address, like=None):
        """With `like`, its base image is copied from that engine's."""
        self.address = address
        self.api = docker.from_env(environment={**os.environ, "DOCKER_HOST": address}, timeout=300).api
        self.tags = [like.base] if like else []
        self.base = like.base if like else self.fresh_tag()
        if like:
            with one_at_a_time(address):
                try:  # another worker may have brought it
                    self.tag(like.id_of(like.base), self.base)
                except docker.errors.NotFound:
                    list(self.api.load_image(like.api.get_image(like.base)))
        elif KIND:
            self.tag(self._kept_base(), self.base)
        else:
            build(str(recipes()["base"]), self.base)

    def _kept_base(self):
        tag, engine = kept_tag(), DockerEngine(self.address)
        with one_at_a_time(tag):
            if not engine.image_id(tag):
                engine.build(str(recipes()["base"]), tag, lambda line: None)
        return tag

    def fresh_tag(self):
        self.tags.append(f"localhost/sandctl-tests:{secrets.token_hex(6)}")
        return self.tags[-1]

    def image(self, steps="", tag=None, parent=None):
        """A new image, with an id of its own. It keeps a private tag, so that it can be removed."""
        own = self.fresh_tag()
        dockerfile = f"FROM {parent or self.base}\n{steps}\nLABEL build={secrets.token_hex(4)}"
        for message in self.api.build(
            fileobj=io.BytesIO(dockerfile.encode()), tag=own, decode=True, forcerm=True, network_mode="none"
        ):
            assert "error" not in message, message
        if tag:
            self.tag(own, tag)
        return tag or own

    @cached_property
    def busybox(self):
        """An image with nothing else in it."""
        dockerfile = f"""
            FROM {self.base} AS parts
            USER root
            RUN apt-get update && apt-get install -y busybox-static && mkdir -p /new/bin /new/etc \\
             && mkdir -m 1777 /new/tmp && grep ^root: /etc/passwd >/new/etc/passwd \\
             && cp /bin/busybox /new/bin && chroot /new /bin/busybox --install -s /bin
            FROM scratch
            COPY --from=parts /new /
            USER 1000
        """
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "Dockerfile").write_text(dockerfile)
            build(folder, tag := self.fresh_tag())
        return tag

    @cached_property
    def browser(self):
        return self.recipe("browser")

    @cached_property
    def data(self):
        return self.recipe("data")

    def recipe(self, name, parent=None):
        """One of the project's images, on this run's own parent."""
        with tempfile.TemporaryDirectory() as folder:
            steps = (recipes()[name] / "Dockerfile").read_text().partition("\n")[2]
            Path(folder, "Dockerfile").write_text(f"FROM {parent or self.base}\n{steps}")
            build(folder, tag := self.fresh_tag())
        return tag

    @cached_property
    def no_python(self):
        return self.image("USER root\nRUN rm /usr/bin/python3*\nUSER sandbox")

    def id_of(self, tag):
        return self.api.inspect_image(tag)["Id"]

    def tag(self, image, tag):
        self.api.tag(image, *tag.rsplit(":", 1))

    def kill(self, container_id):
        def run():
            state = self.api.inspect_container(container_id)["State"]
            return state["Running"], state["StartedAt"]

        # Not the engine's own wait, which would go on for ever where a watcher has already started it again.
        before = run()
        self.api.kill(container_id)
        until(lambda: run() != before)

    def pause(self, container_id):
        self.api.pause(container_id)

    def clean(self):
        for tag in reversed(self.tags):
            if self.api.images(tag):
                self.api.remove_image(tag, force=True)


@pytest.fixture(scope="session")
def real():
    try:
        DockerEngine(ADDRESS).containers({"sandctl.instance": "none"})
    except EngineError as error:
        not_run(error)
    yield (real := Real(ADDRESS))
    real.clean()


@pytest.fixture(scope="session")
def podman(real):
    if not PODMAN:
        not_run("PODMAN_HOST names no Podman socket")
    yield (podman := Real(PODMAN, like=real))
    podman.clean()


@pytest.fixture(scope="session")
def cluster_image(request):
    from support import cluster

    if not KUBECONFIG:
        pytest.skip("not run: KUBECONFIG names no cluster")
    if not cluster.SCRIPT:
        return cluster.PUBLIC_IMAGE
    real = request.getfixturevalue("real")
    with one_at_a_time("cluster"):
        return cluster.load(real, real.base)


def _cluster_world(request, project, monkeypatch):
    from support import cluster

    image = request.getfixturevalue("cluster_image")
    monkeypatch.setenv("KUBECONFIG", KUBECONFIG)
    with monkeypatch.context() as patched:
        patched.setenv("HOME", HOME)  # a login helper may keep its token there
        namespace = cluster.Namespace(image)
    request.addfinalizer(namespace.clean)
    namespace.write_kubeconfig(project.parent / "kubeconfig")
    monkeypatch.setenv("KUBECONFIG", str(project.parent / "kubeconfig"))
    keys = {"backend": "kubernetes", "kubernetes": {"allowUnenforcedNetworkPolicy": True, "reserve": 0.01}}
    settings = load_policy({"controller": keys}).controller
    world = World(project, connect(Owner("contract", "contract"), lambda: settings), namespace)
    world.controller_keys = keys
    return world


def _world(request, kind, project, monkeypatch):
    if kind == "kubernetes":
        world = _cluster_world(request, project, monkeypatch)
    elif kind != "fake":
        real = request.getfixturevalue("real" if kind == "docker" else kind)
        monkeypatch.setenv("DOCKER_HOST", real.address)
        world = World(project, DockerEngine(real.address), real)
    else:
        fake = FakeEngine()
        monkeypatch.setattr("os.fsync", lambda descriptor: None)
        monkeypatch.setattr("sqlite3.connect", partial(sqlite3.connect, factory=_Unsynced))
        monkeypatch.setattr("sandctl.engine.connect", lambda *settings: fake)
        monkeypatch.setattr("sandctl.engine.local", lambda: fake)
        world = World(project, fake, fake)
    yield world
    world.clean()


@pytest.fixture(params=["fake", pytest.param("docker", marks=[pytest.mark.engine, pytest.mark.repeat])])
def world(request, project, monkeypatch):
    """The same test on both engines. Mark it `every_case` where Docker shows something that the fake can't."""
    yield from _world(request, request.param, project, monkeypatch)


@pytest.fixture(params=[pytest.param("docker", marks=pytest.mark.engine)])
def real_world(request, project, monkeypatch):
    yield from _world(request, "docker", project, monkeypatch)


@pytest.fixture(params=["base", pytest.param("no_python", marks=pytest.mark.repeat), "busybox"])
def box(request, real_world):
    """A sandbox on each transport: the resident program, and plain execs on two kinds of `sh`."""
    real_world.write(docker={"image": getattr(real_world.outside, request.param)})
    return real_world.manager(watch=False).get_or_create()


one_transport = pytest.mark.parametrize(
    "box",
    ["base", *(pytest.param(name, marks=pytest.mark.slow) for name in ("no_python", "busybox"))],
    indirect=True,
)
"""For a test of what the host does, whatever the transport."""


@pytest.fixture(
    params=[
        "fake",
        pytest.param("docker", marks=[pytest.mark.engine, pytest.mark.users]),
        *(pytest.param(name, marks=pytest.mark.engine) for name in ("podman", "kubernetes")),
    ]
)
def any_world(request, project, monkeypatch):
    yield from _world(request, request.param, project, monkeypatch)


@pytest.fixture
def podman_world(request, project, monkeypatch):
    yield from _world(request, "podman", project, monkeypatch)


@pytest.fixture
def kubernetes_world(request, project, monkeypatch):
    yield from _world(request, "kubernetes", project, monkeypatch)


@pytest.fixture
def gvisor_world(request, project, monkeypatch, real):
    if "runsc" not in real.api.info()["Runtimes"]:
        pytest.skip("not run: the engine has no runsc runtime")
    yield from _world(request, "docker", project, monkeypatch)


@pytest.fixture
def unshared_folder():
    """A folder that the engine can't see, as one in a virtual machine sees only what is shared with it."""
    if "UNSHARED_FOLDER" not in os.environ:
        pytest.skip("not run: it needs `scripts/engines run`")
    with tempfile.TemporaryDirectory(dir=os.environ["UNSHARED_FOLDER"]) as folder:
        yield Path(folder)


@pytest.fixture
def fake_world(request, project, monkeypatch):
    yield from _world(request, "fake", project, monkeypatch)
