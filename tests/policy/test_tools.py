import pytest

from policy.writing import allows, load, tools


def agent_of(shared, own=None):
    return load(shared | {"agents": {"list": [{"id": "a", **(own or {})}]}}).default_agent


def allowed(found):
    return [name for name in ("exec", "read", "image", "browser", "deploy") if allows(found, name)]


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({}, ["exec", "read", "image"]),
        ({"allow": []}, ["exec", "read", "image", "deploy"]),
        ({"allow": [], "deny": []}, ["exec", "read", "image", "browser", "deploy"]),
        ({"allow": ["read"]}, ["read", "image"]),
        ({"allow": ["read"], "deny": ["image"]}, ["read"]),
        ({"allow": ["read", "browser"]}, ["read", "image"]),
        ({"allow": ["*"], "deny": ["group:runtime"]}, ["read", "image", "browser", "deploy"]),
        ({"allow": ["exec"], "deny": ["*"]}, []),
        ({"deny": [" BASH "]}, ["read", "image"]),
        ({"alsoAllow": ["deploy", "group:ui"]}, ["exec", "read", "image", "browser", "deploy"]),
        ({"alsoAllow": ["browser"], "deny": ["browser"]}, ["exec", "read", "image"]),
        ({"allow": [], "alsoAllow": ["browser"]}, ["exec", "read", "image", "browser", "deploy"]),
    ],
    ids=str,
)
def test_a_tool_passes_when_nothing_denies_it_and_the_allow_list_is_empty_or_matches(lists, expected):
    assert allowed(agent_of(tools(**lists))) == expected


def test_allow_and_deny_are_each_chosen_from_the_agent_else_the_global_list():
    found = agent_of(tools(allow=["exec", "read"], deny=["read"]), tools(deny=[]))
    assert (found.tools.allow.level, found.tools.deny.level) == ("global", "agent")
    assert allowed(found) == ["exec", "read", "image"]


def test_the_outer_deny_lists_of_both_levels_apply_and_nothing_lifts_them():
    shared = {"tools": {"deny": ["exec"], "sandbox": {"tools": {"alsoAllow": ["exec"]}}}}
    found = agent_of(shared, {"tools": {"deny": ["group:fs"]}})
    assert allowed(found) == ["image"]
    assert found.tools.denial("bash")[1].key == "tools.deny[0]"


def test_one_agents_also_allow_does_not_reach_another():
    policy = load({"agents": {"list": [{"id": "a", **tools(alsoAllow=["browser"])}, {"id": "b"}]}})
    assert [allows(found, "browser") for found in policy.agents.values()] == [True, False]


def test_entries_are_normalised_and_groups_expand_in_place():
    found = agent_of(tools(allow=["Write", "", "group:fs", "apply-patch", "group:plugins"]))
    assert list(found.tools.allow.rules) == ["write", "read", "edit", "apply_patch", "group:plugins", "image"]


@pytest.mark.parametrize(
    ("pattern", "tool", "passes"),
    [
        ("github__get_*", "GitHub__get_issue", True),
        ("github__get_*", "x_github__get_issue", False),
        ("*_status", "deploy_status_set", False),
        ("a?c", "abc", False),
        ("a.c", "abc", False),
        ("a[b]c", "abc", False),
        ("a[b]c", "a[b]c", True),
    ],
)
def test_only_a_star_is_special_in_a_pattern(pattern, tool, passes):
    assert allows(agent_of(tools(allow=[pattern])), tool) is passes
