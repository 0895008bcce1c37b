"""`disk`, on real engines only: on the fake, ending a sandbox's work would end this machine's."""

import pytest

from sandctl import FileError
from support.world import running_in, until

pytestmark = pytest.mark.linux
LIMIT = 200 << 20
HUGE = "cat /dev/zero >huge"
FLOOD = 'python3 -c \'import itertools\nfor n in itertools.count(): open(f"f{n}", "w").close()\''
STEADY = "n=0; while :; do head -c 8000000 /dev/zero >~/part$((n += 1)); sleep 0.02; done"


def keys(hits):
    return [hit.key for hit in hits]


@pytest.mark.users
def test_work_that_goes_past_it_is_ended_by_name_and_rm_makes_the_sandbox_usable_again(real_world):
    real_world.write(disk="200m")
    manager = real_world.manager()
    box, neighbour = manager.get_or_create("ann", "1"), manager.get_or_create("bob", "1")
    bystanders = [one.spawn("sleep 600") for one in (box, neighbour)]

    def is_usable_after(clean_up):
        assert (box.usage().disk > LIMIT, box.exec("ls >/dev/null").limits) == (True, ())
        assert box.exec("echo small >more").exit_code == 0
        assert keys(box.exec("head -c 9000000 /dev/zero >more").limits) == ["disk"]
        assert neighbour.exec("head -c 9000000 /dev/zero >file").exit_code == 0
        cleaned, written = box.exec(clean_up), box.exec("echo again >more")
        return (cleaned.exit_code, cleaned.limits, written.exit_code, written.limits) == (0, (), 0, ())

    huge = box.exec(HUGE, timeout=60)
    assert (huge.exit_code, keys(huge.limits), "disk (now 200m)" in huge.limits[0].message) == (
        153,
        ["disk"],
        True,
    )
    assert is_usable_after("rm huge")
    writer = box.spawn(STEADY)
    assert (writer.wait(60), keys(writer.limits())) == (137, ["disk"])
    assert is_usable_after("rm ~/part*")
    assert [one.poll() for one in bystanders] == [None, None]
    box.exec("head -c 190000000 /dev/zero >ballast")
    flood = box.exec(FLOOD, timeout=60)
    assert (flood.exit_code, keys(flood.limits)) == (137, ["disk"])
    assert is_usable_after("find . -name 'f*' -delete")
    assert bystanders[1].poll() is None
    assert "past disk (200m)" in real_world.cli("events").out


@pytest.mark.parametrize("image", ["base", pytest.param("busybox", marks=pytest.mark.slow)])
@pytest.mark.parametrize("storage", ["bind", "volume"])
def test_with_no_watcher_the_caller_enforces_it(real_world, storage, image):
    real_world.write(
        controller={"storage": storage}, disk="20m", docker={"image": getattr(real_world.outside, image)}
    )
    process = real_world.spawn("exec", "--timeout", "60s", "--", "sh", "-c", STEADY, text=True)
    assert "raise disk (now 20m)" in process.communicate()[1]
    assert (process.returncode, "over disk (20m)" in real_world.cli("plan").out) == (137, True)


def test_with_no_watcher_the_helper_enforces_it_on_background_work(real_world):
    real_world.write(disk="20m")
    started = real_world.spawn("exec", "--detach", "--", "sh", "-c", f"sleep 1; {STEADY}").communicate()[0]
    until(lambda: "end work" in real_world.cli("events").out)
    process = real_world.manager(watch=False).get().process(started.decode().strip())
    assert (process.wait(60), keys(process.limits())) == (137, ["disk"])


def test_a_writer_that_belongs_to_no_command_goes_with_its_container(real_world):
    real_world.write(disk="20m")
    box = real_world.manager().get_or_create()
    box.exec(["sh", "-c", 'env -i HOME="$HOME" setsid sh -c "sleep 1; $0" >/dev/null 2>&1 &', STEADY])
    first = real_world.current().id
    until(lambda: (now := real_world.current()) and now.id != first)
    assert (running_in(box, f"sleep 1; {STEADY}"), box.exec("test -s ~/part1").exit_code) == (0, 0)
    assert "past disk (20m)" in real_world.cli("events").out


def test_a_quick_command_and_a_file_call_are_held_to_it_too(real_world, tmp_path):
    real_world.write(disk="20m")
    box = real_world.manager(watch=False).get_or_create()
    assert keys(box.exec("fallocate -l 100g all").limits) == ["disk"]
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/large").write_bytes(large := bytes(30 << 20))
    for call in (
        lambda: box.write_file("large", large),
        lambda: box.copy_to(tmp_path / "tree/large", "~/large"),
        lambda: box.copy_to(tmp_path / "tree", "tree"),
    ):
        with pytest.raises(FileError, match=r"raise disk \(now 20m\)"):
            call()
    box.exec("rm -rf tree")
    box.write_file("/tmp/large", large)
    crossed = box.exec("fallocate -l 15m a; fallocate -l 15m b")
    assert (crossed.exit_code, keys(crossed.limits)) == (0, ["disk"])
    box.write_file("a", "")
    box.write_file("small", "fits again")


def test_a_lower_limit_ends_no_work_that_adds_nothing_and_a_project_does_not_count(real_world):
    (project := real_world.folder / "app").mkdir(0o777)
    project.chmod(0o777)
    agents = {"main": {"workspace": "app"}}
    real_world.write(agents, workspaceAccess="rw", disk="40m")
    box = real_world.manager().get_or_create()
    assert box.exec("fallocate -l 60m large && fallocate -l 30m ~/own").limits == ()
    server, container = box.spawn("sleep 600"), real_world.current().id
    real_world.apply(agents, workspaceAccess="rw", disk="20m")
    until(lambda: box.exec("true") and "over disk (20m)" in real_world.cli("list").out)
    assert (server.wait(0.5), real_world.current().id) == (None, container)


def test_on_a_cluster_it_is_the_volumes_size_and_is_counted_too(kubernetes_world):
    world = kubernetes_world
    world.write(disk="20m")
    result = world.manager(watch=False).get_or_create().exec(STEADY, timeout=60)
    claim = world.engine.volumes.named(f"sandctl-{world.current().labels['sandctl.slot']}")
    assert (keys(result.limits), claim["spec"]["resources"]["requests"]["storage"]) == (["disk"], "20971520")
