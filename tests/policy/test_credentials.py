"""Credentials as a policy defines and grants them."""

import pytest

from policy.writing import agent, fault, load, sandbox, sandbox_yaml, write
from sandctl_policy.advice import advice
from sandctl_policy.diff import diff
from sandctl_policy.policy import Policy
from sandctl_policy.request_rules import RequestRule
from sandctl_policy.targets import Targets

VALUE = "a-real-Value-0123"


def policy(*agents, keys=None, **own):
    model = {"from": {"env": "API_KEY"}, "hosts": ["api.example.org"], **own}
    return sandbox(*agents, **{"credentials": ["model"], **(keys or {})}) | {"credentials": {"model": model}}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (policy(**{"from": {}}), "exactly one of env, file and command"),
        (policy(**{"from": {"env": "API_KEY", "file": "key"}}), "exactly one of"),
        (policy(**{"from": {"file": "../key"}}), "name the variable"),
        (policy(**{"from": {"env": "NOT_SET"}}), "NOT_SET is not set"),
        (policy(**{"from": {"env": "AKIA0123"}}), "that variable is not set"),
        (policy() | {"credentials": {"model": VALUE}}, "expected a mapping"),
        (policy(hosts=[f"https://ann:{VALUE}@example.org"]), "no scheme"),
        (policy(**{"from": {"env": VALUE}}), "a variable's name"),
        (policy(**{"from": {"env": "${API_KEY}"}}), "a variable's name"),
        (policy(**{"from": VALUE}), "expected a mapping"),
        (policy(**{"from": {"command": "gh auth token"}}), "expected a list"),
        (policy(**{"from": {"env": "API_KEY", "refresh": "1m"}}), "only beside command"),
        (policy(value=VALUE), "value"),
        (policy(variable="PATH"), "commands need PATH"),
        (policy(hosts=[]), "is empty"),
        (policy(hosts=["*"]), "covers strangers' hosts"),
        (policy(hosts=["*.org"]), "covers strangers' hosts"),
        (policy(hosts=["10.0.0.0/8"]), "covers strangers' hosts"),
        (policy(hosts=["https://api.example.org"]), "no scheme"),
        (policy(requests=[]), "is empty"),
        (policy(requests=["PSOT /v1"]), "one of the methods"),
        (policy(requests=["POST v1"]), "a method and a path"),
        (policy(requests=["GET /v1/**/x"]), "only at the end"),
        (policy(requests=["GET /v1/../x"]), "a plain path"),
        (policy(keys={"credentials": ["modle"]}), "use one of model"),
        (policy(keys={"docker": {"env": {"API_KEY": "${API_KEY}"}}}), "would put in the sandbox"),
        (policy(keys={"docker": {"network": "bridge"}}), "need sandctl's proxy"),
        (
            policy(keys={"docker": {"binds": [".:/p:ro"]}}, variable="K", **{"from": {"file": "key"}}),
            "can read",
        ),
        ({"controller": {"upstreamProxy": f"socks5://ann:{VALUE}@example.org"}}, "an HTTP proxy"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_never_with_the_value(document, message):
    said = fault(document, API_KEY=VALUE)
    assert (message in said, "sandctl.yaml:" in said, VALUE in said) == (True, True, False), said


def test_a_value_from_a_dotenv_that_a_sandbox_can_read_is_refused():
    write(f"API_KEY={VALUE}", ".env")
    assert load(policy()).redact(f"said {VALUE}") == "said ***"
    mounted = policy(keys={"docker": {"binds": [".:/project:ro"]}})
    assert "a sandbox can read" in fault(mounted)
    assert "take the value out of that file" in fault(mounted, API_KEY=VALUE)
    assert load(mounted, API_KEY="exported-0123").variables == {"API_KEY": "exported-0123"}


def test_two_credentials_can_not_share_a_variable_in_one_sandbox():
    document = policy(keys={"credentials": ["model", "other"]})
    document["credentials"]["other"] = document["credentials"]["model"]
    assert "the same variable as model" in fault(document, API_KEY=VALUE)


def test_what_is_likely_a_slip_is_a_warning():
    def warnings(document):
        return " ".join(map(str, advice(load(document, API_KEY=VALUE))))

    assert warnings(policy()) == ""
    assert "no sandbox may use it" in warnings(policy(keys={"credentials": []}))
    said = warnings(policy(variable="K", **{"from": {"file": "${API_KEY}"}}))
    assert ("names no file" in said, VALUE in said) == (True, False)
    assert "with no braces" in warnings(policy(keys={"docker": {"setupCommand": "login ${API_KEY}"}}))
    assert "credentials.model.request:" in warnings(policy(request="GET") | sandbox())
    assert "holds the value" in warnings(policy(keys={"docker": {"env": {"OTHER": "${API_KEY}"}}}))


def test_an_agents_list_replaces_the_defaults_and_no_browser_gets_one():
    document = policy(agent("main"), agent("guest", credentials=[]), keys={"browser": {"enabled": True}})
    document["tools"] = {"sandbox": {"tools": {"alsoAllow": ["browser"]}}}
    targets = Targets(Policy.restore(load(document, API_KEY=VALUE).dump()))
    main, guest = targets.get("agent:main"), targets.get("agent:guest")
    assert [target.egress.allows_name("api.example.org", 443) for target in (main, guest, main.browser)] == [
        True,
        False,
        False,
    ]


def test_a_diff_names_each_use_that_is_gained_or_lost_and_a_rotation_is_none():
    before = load(policy(requests="get"), API_KEY=VALUE)
    assert diff(before, load(policy(requests="GET /**"), API_KEY="rotated-0123")) == []
    (action,) = diff(before, load(policy(requests="post /v1/**"), API_KEY=VALUE))
    assert [(change["from"], change["to"], change["access"]) for change in action["changes"]] == [
        ("GET /** at api.example.org", None, "revokes"),
        (None, "POST /v1/** at api.example.org", "widens"),
    ]


@pytest.mark.parametrize(
    ("rule", "request_line", "matches"),
    [
        ("POST /v1/**", "POST /v1/messages?beta=../true", True),
        ("POST /v1/**", "POST /v1", True),
        ("POST /v1/**", "POST /v1/a/b/", True),
        ("POST /v1/**", "POST /v10/a", False),
        ("POST /v1/**", "post /v1/a", False),
        ("/v1/*/x", "PUT /v1/a/x", True),
        ("/v1/*/x", "PUT /v1/a/b/x", False),
        ("/v1/x", "PUT /v1/x/", False),
        ("/ann/*.git/**", "GET /ann/app.git/info/refs", True),
        ("/a[1]", "GET /a1", False),
        ("GET", "GET /@scope%2fname", True),
        *(
            ("/v1/**", f"GET /v1/{rest}/admin", False)
            for rest in (
                "..",
                ".",
                "%2E%2e",
                "%252e%252e",
                "..;",
                "a%2F..",
                "a%5c..",
                "a\\..",
                "",
                "%00",
                "..%20",
                "%c0%ae",
                "%ef%bc%8e%ef%bc%8e",
                "#",
            )
        ),
    ],
)
def test_a_rule_matches_only_a_path_that_every_server_reads_alike(rule, request_line, matches):
    assert RequestRule.parse(rule).matches(*request_line.split()) is matches


@pytest.mark.parametrize("section", ["&own {TOKEN: a-secret}", "&own {TOKEN: '${TOKEN}', other: x}"])
def test_a_file_that_keeps_something_of_its_own_under_that_name_still_loads(section):
    loaded = load(
        f"credentials: {section}\n" + sandbox_yaml("mode: all", "docker: {env: *own}"), TOKEN="a-secret"
    )
    assert (loaded.credentials, loaded.defaults["docker.env"]["TOKEN"]) == ({}, "a-secret")
    assert ["is ignored" in str(warning) for warning in loaded.warnings] == [True]
