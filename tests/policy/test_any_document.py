"""Whatever a file holds, the outcome is a PolicyError or a policy that everything can handle."""

import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from policy.writing import sandbox, write
from sandctl_policy.advice import advice
from sandctl_policy.diff import diff
from sandctl_policy.errors import PolicyError
from sandctl_policy.explain import explain
from sandctl_policy.load import Loader, load_policy
from sandctl_policy.policy import Policy
from sandctl_policy.schema.keys import POLICY
from sandctl_policy.targets import Targets

WORDS = [
    "",
    " ",
    "all",
    "non-main",
    "shared",
    "session",
    "rw",
    "main",
    "1g",
    "5m",
    "-1",
    "a:/b",
    "/",
    "~",
    "*",
]
ODD = ["${SET}", "${UNSET}", "${UNSET}:/a", "agent:Main:main", "agent::", "\0", "\ud800", "é\n", "x" * 300]
SCALARS = [None, True, False, 0, -1, 2, 0.5, 2**70, float("inf"), float("nan"), *WORDS, *ODD]
SHAPES = [[], {}, [[]], [None], [{}], {"": None}, {"$include": "gone"}, {"$include": []}, {"id": []}]
VALUES = [*SCALARS, *SHAPES, *([word] for word in WORDS + ODD)]


def paths(schema, path=()):
    """Every place in a document that the schema describes. 0 stands for a list's item."""
    yield path
    for name, child in schema.get("properties", {}).items():
        yield from paths(child, (*path, name))
    if "properties" in schema.get("items", {}):
        yield from paths(schema["items"], (*path, 0))
    if "additionalProperties" in schema:
        yield from paths(schema["additionalProperties"], (*path, "nofile" if "format" in schema else "main"))


def put(document, path, value):
    if not path:
        return value
    if path[0] == 0:
        first = document[0] if isinstance(document, list) and document else {"id": "main"}
        return [put(first, path[1:], value)]
    document = document if isinstance(document, dict) else {}
    return document | {path[0]: put(document.get(path[0]), path[1:], value)}


def exercise(document):
    path, environ = write(json.dumps(document), "p.json"), {"SET": "2"}
    plain = load_policy(sandbox(), {})
    with suppress(PolicyError):
        Loader(path, environ).controller()
    for keep_unset in (True, False):
        try:
            policy = Loader(path, environ, keep_unset=keep_unset).policy()
        except PolicyError as error:
            assert all(fault.source.file for fault in error.faults)  # noqa: PT017 (either outcome is fine)
            return
        json.dumps([diff(plain, policy), diff(policy, plain)], allow_nan=False)
    restored = Policy.restore(json.loads(json.dumps(policy.dump(), allow_nan=False)))
    assert diff(policy, restored) == []
    assert restored.fingerprint == policy.fingerprint
    for session in (None, "agent:main:main:1"):
        assert explain(restored, session=session) == explain(policy, session=session)
    advice(policy)
    targets = Targets(policy)
    assert not any(map(targets.refusal, targets.declared))


# Each example writes over the one file, so they can share a working folder.
@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([sandbox(), sandbox(scope="shared"), sandbox(mode="non-main", scope="session")]),
    st.lists(
        st.tuples(st.sampled_from(list(paths(POLICY))), st.sampled_from(VALUES)), min_size=1, max_size=3
    ),
)
def test_wrong_shapes_raise_nothing_but_a_policy_error(document, edits):
    for path, value in edits:
        document = put(document, path, value)
    exercise(document)


@pytest.mark.parametrize("session", WORDS + ODD, ids=lambda word: ascii(word)[:20])
def test_every_session_that_can_be_declared_is_one_that_is_allowed(session):
    exercise(sandbox(mode="non-main", scope="session", sessions=[session]))


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.sampled_from([*"{}[]:,-?|>'\"#%@\t\n\\ ", "\n  ", ": ", "&a ", "*a", "!", "<<", "agents", "---"])
    ),
    st.sampled_from(["p.yaml", "p.json"]),
    st.sampled_from([b"", b"", b"\xff\xfe", b"\0"]),
)
def test_scrambled_text_raises_nothing_but_a_policy_error(pieces, name, start):
    with suppress(PolicyError):
        assert load_policy(write(start + "".join(pieces).encode(), name), {}).agents
