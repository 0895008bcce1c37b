"""What holds of every plan, whatever the policy and the world."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from planning.scenes import (
    CLUSTER,
    DAY,
    DOCKER,
    HOUR,
    IMAGE,
    MINUTE,
    NOW,
    REBUILT,
    Box,
    Failed,
    Made,
    Scene,
    box,
    policy,
)
from sandctl.planning.actions import NEVER, Prune, Purge, Stop

KEYS = ("agent:main:a", "agent:main:b", "chat:main:ann:1")
BASE = "scope: session, sessions: [a]"
NETWORK = "docker.network: bridge"
EDITS = (
    NETWORK,
    "docker.workdir: /src",
    "docker.memory: 1g",
    "docker.initCommand: make",
    "alwaysOn: true",
    "idleTimeout: 0",
    "prune.workspaceDays: 1",
    "controller.rollout.drainTimeout: never",
)
REVOKE_TIMEOUT = 30


def one_of(*values):
    return st.sampled_from(values)


def policies(*further):
    """There are few enough policies to load each only once."""
    edits = st.lists(one_of(*EDITS, *further), max_size=2, unique=True)
    return edits.map(lambda chosen: ", ".join([BASE, *sorted(chosen)]))


engines = one_of(DOCKER, CLUSTER, replace(DOCKER, maps_user=True, selinux=True))


@st.composite
def containers(draw):
    status = draw(one_of("running", "running", "paused", "stopped"))
    return Made(
        under=draw(policies()),
        status=status,
        busy=status == "running" and draw(st.booleans()),
        age=draw(one_of(HOUR, 8 * DAY)),
        image=draw(one_of(IMAGE, REBUILT)),
        retired=draw(one_of(None, None, -1, 5, HOUR, "never")),
    )


def boxes(key):
    return st.builds(
        Box,
        st.just(key),
        current=st.one_of(containers(), st.none()),
        old=st.lists(containers(), max_size=1),
        under=policies(),
        recorded=one_of(True, True, False),
        idle=one_of(MINUTE, HOUR, 2 * DAY, -DAY, None),
        hold=one_of(None, None, "stopped", "removed", "evicted"),
        orphaned=one_of(None, 10, 2 * DAY),
        failure=one_of(None, None, Failed(8), Failed("never")),
    )


scenes = st.builds(
    lambda text, found, **options: Scene(text, *found, **options),
    policies("mode: 'off'", "controller.maxContainers: 1", "pool: 1"),
    st.tuples(*map(boxes, KEYS)),
    engine=engines,
    patient=st.booleans(),
    renew=st.sets(one_of(*KEYS), max_size=1),
)
sampled = settings(max_examples=60)


@sampled
@given(
    policies("pool: 1", "browser.enabled: true, tools.sandbox.tools.alsoAllow: [browser]"),
    engines,
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_a_converged_world_plans_nothing(text, engine, patient, busy, recorded):
    keys = [*KEYS, *(f"browser:{key}" for key in KEYS), "spare:main:1"]
    found = [
        box(key, busy=busy and key in KEYS, recorded=recorded)
        for key in keys
        if not policy(text).refusal(key)
    ]
    scene = Scene(text, *found, engine=engine, patient=patient)
    assert (scene.plan().to_json(), scene.deadlines()) == ({"actions": []}, {})
    assert [state for state, _ in scene.outcome().values()] == ["running"] * len(found)


@sampled
@given(scenes)
def test_no_busy_container_is_stopped_or_removed_before_its_deadline(scene):
    seen, deadlines = scene.containers(), scene.deadlines()
    for action in scene.plan().actions:
        assert not (isinstance(action, Stop) and seen[action.key, action.container.id].busy)
        for container in action.containers if isinstance(action, Prune) else ():
            if seen[place := (action.key, container.id)].busy:
                assert max(action.due, NOW) >= (action.deadline or NEVER)
                assert scene.targets.refusal(action.key) or action.deadline == deadlines[place]


@sampled
@given(scenes)
def test_a_deadline_only_moves_closer_and_lost_access_always_sets_one(scene):
    deadlines = scene.deadlines()
    for place, seen in scene.containers().items():
        if seen.retirement:
            assert deadlines[place] <= (seen.retirement.deadline or NEVER)
        had_network = "bridge" in seen.container.labels["sandctl.spec"]
        if seen.busy and had_network and NETWORK not in scene.text and not scene.targets.refusal(place[0]):
            assert deadlines[place] <= NOW + REVOKE_TIMEOUT


@sampled
@given(scenes)
def test_storage_goes_only_by_workspace_days_and_after_all_its_containers(scene):
    left = set(scene.containers())
    for action in scene.plan().actions:
        if isinstance(action, Prune) and action.due <= NOW:
            left -= {(action.key, container.id) for container in action.containers}
        if isinstance(action, Purge):
            assert "prune.workspaceDays" in scene.text
            assert action.key not in {key for key, _ in left}


@sampled
@given(scenes)
def test_whatever_is_put_off_is_woken_for_and_nothing_is_woken_for_in_the_past(scene):
    outcome = scene.outcome()
    assert all(wake_at >= NOW for _, wake_at in outcome.values())
    assert all(outcome[action.key][1] <= action.due for action in scene.plan().actions if action.due > NOW)


@sampled
@given(scenes)
def test_only_running_work_takes_the_count_past_max_containers(scene):
    busy = {key for (key, _), seen in scene.containers().items() if seen.busy}
    up = {
        key
        for key, (state, _) in scene.outcome().items()
        if state in ("starting", "running", "stale", "failed")
    }
    assert len(up) <= scene.targets.policy.controller["maxContainers"] or up <= busy
