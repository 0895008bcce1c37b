"""What the loop relies on from any engine. The fake and each adapter pass the same tests."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from sandctl.engine.capture import capture
from sandctl.engine.protocol import STDERR, STDOUT, Request
from sandctl.errors import ContainerGone, EngineError, ImageError
from sandctl_policy.load import load_policy
from sandctl_policy.spec import Limits, Mount
from sandctl_policy.targets import Targets
from support.engines import IS_APART, PODMAN
from support.registry import registry
from support.world import until


class Bench:
    def __init__(self, world):
        self.engine = world.engine
        self.labels = {"sandctl.contract": secrets.token_hex(6)}
        sandbox = {
            "mode": "all",
            "docker": {"image": world.outside.base, "user": "1000:1000", "env": {"GIVEN": "at create"}},
        }
        document = {"controller": world.controller_keys, "agents": {"defaults": {"sandbox": sandbox}}}
        spec = Targets(load_policy(document)).get("agent:main").spec
        world.folder.chmod(0o777)
        name = f"sandctl-contract-{secrets.token_hex(6)}"
        source, volume = (str(world.folder), None) if self.engine.mounts_folders else ("workspace", name)
        self.request = Request(name, self.labels, spec, [Mount(source, "/workspace", True)], volume)
        self.can = self.engine.capabilities()

    def all(self):
        return self.engine.containers(self.labels)

    def seen(self, container):
        return next((c for c in self.all() if c.id == container.id), None)

    def running(self):
        container = self.engine.create(self.request)
        self.engine.start(container)
        if self.can.queues:
            until(lambda: self.engine.inspect(container.id).status == "running")
        return self.seen(container)


@pytest.fixture
def world(any_world):
    return any_world


@pytest.fixture
def bench(world):
    yield (bench := Bench(world))
    for container in bench.all():
        bench.engine.remove(container.id)


@pytest.fixture
def can_build_on_base(world):
    if IS_APART and world.engine.address == PODMAN:
        pytest.skip("not run: Podman 4.3 can't build on an image that containerd's store has saved")


def streams(process):
    found = {STDOUT: b"", STDERR: b""}
    while chunk := process.read():
        found[chunk[0]] += chunk[1]
    return found[STDOUT], found[STDERR], process.exit_code()


def test_a_new_container_is_pending_and_stopped_and_lists_as_it_was_returned(bench):
    container = bench.engine.create(bench.request)
    assert (container.name, container.phase, container.status) == (bench.request.name, "pending", "stopped")
    assert container.image_id == bench.engine.image_id(bench.request.spec.image)
    assert bench.all() == [container]


def test_a_listing_holds_only_containers_with_every_label(bench):
    container = bench.engine.create(bench.request)
    assert container in bench.engine.containers({"sandctl.contract": None})
    assert bench.engine.containers({"sandctl.contract": "another"}) == []
    assert bench.engine.containers({**bench.labels, "absent": None}) == []


def test_a_name_has_one_pending_and_one_current_container(bench):
    first = bench.running()
    with pytest.raises(EngineError):
        bench.engine.create(bench.request)
    bench.engine.promote(first)
    second = bench.running()
    with pytest.raises(EngineError):
        bench.engine.promote(second)
    bench.engine.demote(first)
    bench.engine.promote(second)
    assert {c.id: (c.phase, c.status) for c in bench.all()} == {
        first.id: ("old", "running"),
        second.id: ("current", "running"),
    }


def test_nothing_runs_with_a_missing_image_or_source(bench, world):
    absent = world.folder / "absent"
    request = replace(bench.request, spec=replace(bench.request.spec, image=world.outside.fresh_tag()))
    if bench.can.queues:
        bench.engine.start(container := bench.engine.create(request))
        until(lambda: bench.engine.inspect(container.id).outlook == "hopeless")
        assert (bench.seen(container).status, "Image" in bench.seen(container).reason) == ("starting", True)
        return
    with pytest.raises(EngineError):
        bench.engine.create(request)
    with pytest.raises(EngineError):
        bench.engine.create(replace(bench.request, mounts=[Mount(str(absent), "/workspace", True)]))
    assert (bench.all(), absent.exists()) == ([], False)


def test_an_end_shows_and_start_undoes_it_where_the_engine_restarts(bench, world, monkeypatch):
    # The first process heeds no other signal, so a stop must kill it at once, and not after its patience.
    monkeypatch.setattr("sandctl.engine.docker.adapter._STOP_SECONDS", 3600)
    container = bench.running()
    if not bench.can.restarts:
        capture(bench.engine, container.id, ["sh", "-c", "kill -KILL -1"], 60)
        until(lambda: bench.seen(container).status == "stopped")
        assert (bench.engine.inspect(container.id).exit_code, bool(bench.seen(container).reason)) == (
            137,
            True,
        )
        with pytest.raises(EngineError):
            bench.engine.exec(container.id, ["true"])
        bench.engine.stop(container)
        assert bench.all() == []
        return
    ends = (
        (lambda: bench.engine.stop(container), "stopped", 137),
        (lambda: world.outside.kill(container.id), "stopped", 137),
        (lambda: world.outside.pause(container.id), "paused", None),
    )
    # An engine with no cgroups has no way to pause.
    for end, status, code in ends[: 2 if bench.can.unenforced else 3]:
        end()
        until(lambda status=status: bench.seen(container).status == status)
        details = bench.engine.inspect(container.id)
        assert (details.status, details.exit_code) == (status, code)
        with pytest.raises(EngineError):
            bench.engine.exec(container.id, ["true"])
        bench.engine.start(bench.seen(container))
        assert (bench.seen(container).status, bench.engine.inspect(container.id).exit_code) == (
            "running",
            None,
        )


def test_limits_read_back_and_change_in_place(bench):
    container = bench.running()
    asked = bench.request.spec.limits

    def reads_back(limits):
        """An engine may report what it likes for those that it says it can't enforce."""
        found = bench.engine.inspect(container.id).limits
        return found.without(bench.can.unenforced) == limits.without(bench.can.unenforced)

    assert reads_back(replace(asked, pids=asked.pids * bench.can.limits_pids))
    changes = (Limits(2**28, 2**28, 0.5, 50), Limits(2**32, 2**32, 0.75, 2000))
    for limits in changes if bench.can.updates_limits and not bench.can.unenforced else ():
        bench.engine.update(container.id, limits)
        assert bench.engine.inspect(container.id).limits == limits


def test_removal_is_done_on_return_however_many_ask(bench):
    container = bench.running()

    def remove(_):
        bench.engine.remove(container.id)
        return bench.all()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(remove, range(3))) == [[], [], []]
    for call in (
        lambda: bench.engine.inspect(container.id),
        lambda: bench.engine.start(container),
        lambda: bench.engine.demote(container),
    ):
        with pytest.raises(ContainerGone):
            call()


def test_a_process_has_separate_binary_streams_an_environment_and_an_exit_code(bench):
    process = bench.engine.exec(
        bench.running().id, ["sh", "-c", 'cat; echo "$GIVEN, $LATER" >&2; exit 7'], env={"LATER": "at exec"}
    )
    process.write(bytes(range(256)))
    process.close_stdin()
    assert streams(process) == (bytes(range(256)), b"at create, at exec\n", 7)
    process.close()


def test_a_process_starts_in_a_workdir_that_outlives_its_container(bench, world):
    first = bench.running()
    assert capture(bench.engine, first.id, ["sh", "-c", "echo made > file"], 60).exit_code == 0
    bench.engine.remove(first.id)
    second = bench.running()
    assert capture(bench.engine, second.id, ["cat", "file"], 60).output == "made\n"
    if bench.engine.mounts_folders:
        assert (world.folder / "file").read_text() == "made\n"


def test_a_volume_is_made_with_its_first_container_and_stays_until_it_is_removed(bench):
    volumes, name = bench.engine.volumes, bench.request.name
    bench.request = replace(bench.request, mounts=[Mount("workspace", "/workspace", True)], volume=name)
    assert not volumes.exists(name)
    bench.engine.remove(bench.running().id)
    assert volumes.exists(name)
    volumes.remove(name)
    assert not volumes.exists(name)
    volumes.remove(name)


def test_arguments_and_variables_arrive_whole_whatever_they_hold(bench):
    odd = ["", " ", "\n", "a\n\nb\n", ".", "+\n.\n", "$(echo x) `y` 'z\" \\ *", "é\t"]
    script = 'printf "[%s]" "$@" "$ODD"'
    found = capture(
        bench.engine, bench.running().id, ["sh", "-c", script, "sh", *odd], 60, env={"ODD": "".join(odd)}
    )
    assert found.output == "".join(f"[{word}]" for word in (*odd, "".join(odd)))


def test_a_missing_program_is_an_exit_code(bench):
    assert capture(bench.engine, bench.running().id, ["no-such-program"], 60).exit_code in (126, 127)


@pytest.mark.slow
def test_no_early_output_is_lost_under_thread_load(bench):
    container = bench.running()
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(
            lambda n: capture(bench.engine, container.id, ["echo", str(n)], 60).output, range(40)
        )
    assert list(outputs) == [f"{n}\n" for n in range(40)]


def test_closing_a_process_frees_its_reader(bench):
    process = bench.engine.exec(bench.running().id, ["sh", "-c", "echo up; sleep 600"])
    assert process.read() == (STDOUT, b"up\n")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(process.read)
        process.close()
        assert reading.result(60) is None


def test_events_tell_of_containers_and_image_tags_until_closed(bench, world):
    events, seen = bench.engine.events(), []
    reader = threading.Thread(target=lambda: seen.extend(events))
    reader.start()
    container = bench.running()
    until(
        lambda: any(e.container_id == container.id and bench.labels.items() <= e.labels.items() for e in seen)
    )
    seen.clear()
    if bench.can.holds_images:
        world.outside.tag(world.outside.base, world.outside.fresh_tag())
        until(lambda: any(event.container_id is None for event in seen))
    events.close()
    until(lambda: not reader.is_alive())


def test_a_pull_reports_progress_and_a_missing_image_is_an_error(world):
    if not world.engine.capabilities().holds_images:
        with pytest.raises(ImageError):
            world.engine.pull(world.outside.base, print)
        return
    with registry() as (host, _):
        name, lines = f"{host}/tiny:1", []
        if hasattr(world.outside, "registry"):
            world.outside.registry[name] = "sha256:1"
        else:
            world.outside.tags.append(name)
        assert world.engine.image_id(name) is None
        world.engine.pull(name, lines.append)
        assert world.engine.image_id(name)
        assert lines
        with pytest.raises(ImageError):
            world.engine.pull(f"{host}/tiny:2", lines.append)


@pytest.mark.usefixtures("can_build_on_base")
def test_a_build_reports_progress_and_tags_its_image(world):
    (world.folder / "Dockerfile").write_text(f"FROM {world.outside.base}\nLABEL built=yes\n")
    tag, lines = world.outside.fresh_tag(), []
    if not world.engine.capabilities().holds_images:
        with pytest.raises(ImageError):
            world.engine.build(str(world.folder), tag, lines.append)
        return
    world.engine.build(str(world.folder), tag, lines.append)
    assert world.engine.image_id(tag) not in (None, world.engine.image_id(world.outside.base))
    assert lines[0].upper().startswith("STEP 1")


@pytest.mark.usefixtures("can_build_on_base")
def test_an_images_content_is_known_by_its_id_and_differs_from_anothers(world):
    engine = world.engine
    assert engine.image_content(f"sha256:{'0' * 64}") is None
    if engine.capabilities().holds_images:
        one, other = (engine.image_id(tag) for tag in (world.outside.base, world.outside.image()))
        assert (
            None is not engine.image_content(one) == engine.image_content(one) != engine.image_content(other)
        )


def test_a_second_name_for_an_image_comes_and_goes_and_leaves_the_first(bench):
    engine, first = bench.engine, bench.request.spec.image
    image, name = engine.image_id(first), f"sandctl-contract:{secrets.token_hex(6)}"
    if not bench.can.holds_images:
        with pytest.raises(ImageError, match="registries"):
            engine.tag(image, name)
        return
    engine.tag(image, name)
    assert engine.image_id(name) == image
    assert (engine.untag(name), engine.untag(name)) == (True, True)
    assert (engine.image_id(name), engine.image_id(first)) == (None, image)


def test_usage_is_measured_wherever_limits_are_enforced(bench):
    container = bench.running()
    usage = bench.engine.usage(container.id)
    if not bench.can.unenforced:
        assert 0 < usage.memory < 2**30
        assert 0 < usage.processes < 20
        assert usage.cpu_seconds > 0
    bench.engine.remove(container.id)
    with pytest.raises(ContainerGone):
        bench.engine.usage(container.id)
