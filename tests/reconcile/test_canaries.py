"""A bad change reaches few sandboxes or none, and can be held or taken back."""

import threading

import pytest

from sandctl import SetupFailed
from support.world import until

CHECK = {"command": 'test "$V" != bad || { echo "V is bad"; exit 3; }'}


def write(world, value, rollout=None, count=4, **keys):
    keys = {"healthCheck": CHECK, **keys, "docker": {"env": {"V": value}, **keys.get("docker", {})}}
    world.write(
        scope="session",
        sessions=[f"s{n}" for n in range(count)],
        controller={"rollout": rollout or {}},
        **keys,
    )


def values(world):
    return sorted(world.run("echo $V", f"agent:main:s{n}")[1].strip() for n in range(4))


def status(world):
    return world.cli("status", "--json").json


def stages(world):
    return [one["stage"] for one in status(world)["rollouts"]]


def events(world, name, outcome):
    found = world.cli("events", "--json", "--last", "1000").json["events"]
    return [event for event in found if (event["name"], event["outcome"]) == (name, outcome)]


def test_a_failing_check_halts_at_the_canary_and_new_sandboxes_get_the_last_good(world):
    write(world, "good", {"canary": 1})
    world.settle()
    before = world.ids()
    write(world, "bad", {"canary": 1})
    assert [action["action"] for action in world.plan()] == ["recreate"] * 4
    ran = world.cli("reconcile", "--json")
    assert (ran.code, sorted(action["outcome"] for action in ran.json["actions"])) == (
        1,
        ["failed", *["waiting"] * 3],
    )
    assert world.ids() == before
    world.use("agent:main:new")
    assert world.run("echo $V", "agent:main:new")[1] == "good"
    shown = world.cli("status")
    assert (shown.code, "halted: revision 2 (docker.env.V)" in shown.out, "| V is bad" in shown.out) == (
        1,
        True,
        True,
    )
    write(world, "mended", {"canary": 1})
    world.settle()
    assert (values(world), status(world)["health"]) == (["mended"] * 4, "converged")


def test_with_no_canary_it_halts_after_max_failures(fake_world):
    write(fake_world, "good", count=12)
    fake_world.settle()
    write(fake_world, "bad", {"maxFailures": 2, "maxParallel": 1}, count=12)
    outcomes = [action["outcome"] for action in fake_world.reconcile()]
    assert (2 <= outcomes.count("failed") < 12, set(outcomes), stages(fake_world)) == (
        True,
        {"failed", "waiting"},
        ["halted"],
    )


def test_a_new_sandbox_gets_the_last_good_set_up_but_a_first_policy_has_none(fake_world):
    fake_world.write(scope="session", docker={"setupCommand": "exit 1"})
    manager = fake_world.manager(watch=False)
    with pytest.raises(SetupFailed):
        manager.get_or_create("ann", "0")
    for number, setup in enumerate(("touch set-up", "exit 2"), 1):
        fake_world.write(scope="session", docker={"setupCommand": setup})
        key = manager.get_or_create("ann", str(number)).key
        assert (fake_world.mounted(key=key) / "set-up").exists()


def test_a_halt_lifts_by_itself_once_the_cause_has_passed(fake_world):
    write(fake_world, "one")
    with fake_world.watching():
        until(lambda: status(fake_world)["health"] == "converged")
        write(fake_world, "two", docker={"setupCommand": f"test -e {fake_world.folder}/up"})
        until(lambda: stages(fake_world) == ["halted"])
        (fake_world.folder / "up").touch()
        until(lambda: status(fake_world)["health"] == "converged")
    assert values(fake_world) == ["two"] * 4


def test_a_canary_that_goes_bad_within_its_time_goes_back_and_nobody_else_gets_it(world):
    # It passes once in each workspace.
    check = {"command": 'test "$V" = good || mkdir checked', "failures": 2}
    write(world, "good", {"canary": 1, "canaryTime": "5s"}, healthCheck=check)
    with world.watching():
        until(lambda: status(world)["health"] == "converged")
        before = set(world.ids())
        with world.busy("agent:main:s0"):
            write(world, "later", {"canary": 1, "canaryTime": "5s"}, healthCheck=check)
            until(lambda: stages(world) == ["halted"] and len(events(world, "recreate", "done")) == 2)
            assert world.current("agent:main:s0").id in before
        until(lambda: len(world.ids()) == 4)
        assert (values(world), len(before - set(world.ids()))) == (["good"] * 4, 1)
    assert world.cli("reconcile").code == 1
    assert len(events(world, "recreate", "done")) == 2


@pytest.mark.slow
def test_reconcile_stays_through_the_canarys_time(fake_world):
    write(fake_world, "one", {"canary": 2, "canaryTime": "30s"})
    fake_world.settle()
    write(fake_world, "two", {"canary": 2, "canaryTime": "30s"})
    assert {action["outcome"] for action in fake_world.reconcile()} == {"done"}
    times = sorted(event["atMs"] for event in events(fake_world, "recreate", "done"))
    assert (values(fake_world), times[2] - times[1] >= 30_000) == (["two"] * 4, True)


@pytest.mark.every_case
def test_a_bad_edit_that_revokes_a_mount_revokes_it_all_the_same(world):
    for name in ("data", "other"):
        (world.folder / name).mkdir()
    write(world, "good", {"canary": 1}, docker={"binds": ["./data:/data:ro"]})
    with world.watching():
        until(lambda: status(world)["health"] == "converged")
        before = set(world.ids())
        with world.busy("agent:main:s0"):
            write(world, "bad", {"canary": 1, "revokeTimeout": "1s"}, docker={"binds": ["./other:/other:ro"]})
            until(lambda: not before & set(world.ids()) and len(world.running()) == 4)
        world.use("agent:main:new")
        until(lambda: stages(world) == ["halted"])
    assert values(world) == ["good"] * 4
    assert [one for one in world.containers() if "/data" in one.labels["sandctl.spec"]] == []


def test_a_pause_holds_all_but_revocations(fake_world):
    write(fake_world, "one", docker={"readOnlyRoot": False})
    fake_world.settle()
    assert fake_world.cli("rollout", "pause").code == 0
    write(fake_world, "two", docker={"readOnlyRoot": False, "memory": "1g"})
    before = fake_world.ids()
    assert ({action["outcome"] for action in fake_world.reconcile()}, fake_world.ids()) == (
        {"waiting"},
        before,
    )
    assert (fake_world.cli("rollout", "status", "--wait").code, stages(fake_world)) == (3, ["paused"])
    write(fake_world, "two")
    fake_world.reconcile()
    assert (values(fake_world), set(before) & set(fake_world.ids())) == (["one"] * 4, set())
    assert "resume" in fake_world.cli("rollout", "undo", "--force").err
    assert fake_world.cli("rollout", "resume").code == 0
    fake_world.settle()
    assert (values(fake_world), fake_world.cli("rollout", "status", "--wait").code) == (["two"] * 4, 0)


def test_an_unhealthy_container_is_replaced_and_a_check_is_no_use(world):
    world.apply()
    before = world.ids()
    check = {"command": "! rm sick 2>/dev/null", "interval": "1s", "failures": 1}
    assert world.apply(healthCheck=check) == ["update agent:main"]
    assert (world.ids(), world.plan()) == (before, [])
    used = world.cli("list", "--json").json["containers"][0]["lastUsedAtMs"]
    with world.watching():
        (world.mounted() / "sick").touch()
        until(lambda: (current := world.current()) and current.id not in before)
    assert (
        "it is unhealthy: healthCheck.command exited with code 1"
        in events(world, "recreate", "done")[0]["reason"]
    )
    assert world.cli("list", "--json").json["containers"][0]["lastUsedAtMs"] == used


def test_a_mistyped_check_replaces_nothing_and_new_sandboxes_still_start(fake_world):
    write(fake_world, "one")
    with fake_world.watching():
        until(lambda: status(fake_world)["health"] == "converged")
        before = set(fake_world.ids())
        write(fake_world, "one", healthCheck={"command": "no-such-program", "failures": 1})
        until(lambda: stages(fake_world) == ["halted"])
        fake_world.use("agent:main:new")
    assert before < set(fake_world.ids())


def test_a_check_that_hangs_is_ended_and_its_output_keeps_secrets(real_world):
    check = {"command": 'echo "$API_TOKEN"; sleep 1234', "timeout": "1s"}
    real_world.write(healthCheck=check, docker={"env": {"API_TOKEN": "hunter2"}})
    assert real_world.reconcile()[0]["error"] == "healthCheck.command was still running after 1s:\n  | ***"


def rebuild(world, tag, steps=""):
    return world.outside.image(steps, tag) if hasattr(world.outside, "api") else world.outside.image(tag)


@pytest.mark.every_case
def test_undo_brings_back_the_image_and_settings_until_the_next_change(world):
    image = rebuild(world, world.outside.fresh_tag())

    def running():
        return {one.image_id for one in world.containers()}, set(values(world))

    write(world, "one", docker={"image": image})
    world.settle()
    first = running()
    rebuild(world, image)
    write(world, "two", docker={"image": image})
    world.settle()
    second = running()
    [recreated, *_] = events(world, "recreate", "done")
    assert ({recreated["previousImageId"]}, {recreated["imageId"]}, recreated["revision"]) == (
        first[0],
        second[0],
        2,
    )
    asked = world.cli("rollout", "undo")
    assert (asked.code, "docker.image" in asked.out, running()) == (2, True, second)
    assert (world.cli("rollout", "undo", "--force").code, running()) == (0, first)
    with world.watching():
        until(lambda: world.log.named("converged"))
        assert (world.cli("reconcile").code, world.plan(), running()) == (0, [], first)
        write(world, "three", docker={"image": image})
        until(lambda: status(world)["health"] == "converged" and len(world.ids()) == 4)
        assert running() == (second[0], {"three"})
        assert (world.cli("rollout", "undo", "--to", "1", "--force").code, running()) == (0, first)
        rebuild(world, image)
        until(lambda: not status(world)["policy"]["undoneTo"] and status(world)["health"] == "converged")
        assert running() == ({world.engine.image_id(image)}, {"three"})
    assert "no earlier revision 99" in world.cli("rollout", "undo", "--to", "99").err


def test_history_is_bounded_keeps_the_last_good_and_down_gives_its_images_back(fake_world):
    image = fake_world.outside.image()
    for value in ("good", *["bad"] * 4):
        fake_world.outside.image(image)
        write(fake_world, value, {"historyLimit": 2}, docker={"image": image})
        fake_world.reconcile()
    revisions = fake_world.cli("rollout", "history", "--json").json["revisions"]
    assert [(one["revision"], one["outcome"]) for one in revisions] == [
        (1, "good"),
        (4, "halted"),
        (5, "halted"),
    ]

    def kept():
        return {found for name, found in fake_world.engine._images.items() if name.startswith("sandctl-kept")}

    assert kept() == {one["images"][image] for one in revisions}
    assert (fake_world.cli("down", "--force").code, kept()) == (0, set())


def test_one_of_sandctls_images_must_be_able_to_run_python(real_world):
    real, name = real_world.outside, f"sandctl-base:{real_world.outside.fresh_tag().rpartition(':')[2]}"
    real.tags.append(name)
    real.image(tag=name)
    real_world.apply(docker={"image": name})
    before = real_world.ids()
    real.image("USER root\nRUN rm -r /usr/lib/python3*/encodings", name)
    assert ("the image's python3 exited" in real_world.reconcile()[0]["error"], real_world.ids()) == (
        True,
        before,
    )


@pytest.mark.slow
def test_twenty_busy_sandboxes_through_a_broken_image_a_prune_and_its_mending(real_world):
    world, real = real_world, real_world.outside
    image = real.fresh_tag()

    def build(steps):
        """With no other tag, so that only sandctl's keeps it."""
        real.image(f"USER root\n{steps}", image)
        real.api.remove_image(real.tags.pop())
        return real.id_of(image)

    good = build("RUN echo good >/build")
    world.write(
        scope="session",
        controller={"rollout": {"canary": 1}},
        healthCheck={"command": "python3 -c pass"},
        docker={"image": image},
    )
    manager, done, seen = world.manager(), threading.Event(), []

    def work(box):
        while not done.is_set():
            try:
                seen.append(box.exec("sleep 1; python3 -c pass && cat /build").stdout.strip())
            except Exception as error:
                seen.append(repr(error))

    threads = [threading.Thread(target=work, args=[manager.get_or_create("user", str(n))]) for n in range(20)]
    try:
        for thread in threads:
            thread.start()
        build("RUN echo broken >/build && rm -r /usr/lib/python3*/encodings")
        until(lambda: stages(world) == ["halted"])
        dangling = {one["Id"] for one in real.api.images(filters={"dangling": True})}
        real.api.prune_images({"label": f"build={real.api.inspect_image(good)['Config']['Labels']['build']}"})
        assert (good in dangling, manager.get_or_create("user", "new").exec("cat /build").stdout) == (
            False,
            "good\n",
        )
        shown = world.cli("status")
        assert (shown.code, "degraded" in shown.out, "encodings" in shown.out) == (1, True, True)
        mended = build("RUN echo mended >/build")
        until(lambda: {one.image_id for one in world.containers()} == {mended}, 200)
        until(lambda: "mended" in seen)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert (set(seen), status(world)["health"]) == ({"good", "mended"}, "converged")
