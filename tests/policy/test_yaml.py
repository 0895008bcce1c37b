import pytest

from policy.writing import fault, faults, load, sandbox_yaml, setting


def env_value(typed):
    return setting(load(sandbox_yaml("docker:", "  env:", f"    V: {typed}")), "docker.env")["V"]


def test_off_is_a_word_and_not_a_boolean():
    assert setting(load(sandbox_yaml("mode: off")), "mode") == "off"


def test_numbers_joined_by_a_colon_stay_text():
    policy = load(sandbox_yaml("docker:", "  user: 10:10", "  ulimits:", "    nofile: 30:59"))
    assert setting(policy, "docker.user") == "10:10"
    assert setting(policy, "docker.ulimits") == {"nofile": "30:59"}


@pytest.mark.parametrize(
    "typed",
    ["no", "NO", "on", "True", "1.10", "007", "0x1F", "1e3", "1_000", "2026-01-30", ".inf", "9" * 120],
)
def test_a_bare_scalar_reaches_a_text_key_as_typed(typed):
    assert env_value(typed) == typed


@pytest.mark.parametrize(
    ("typed", "number"), [("010", 10), ("0o10", 8), ("0x10", 16), ("+7", 7), ("1e2", 100)]
)
def test_integers_follow_yaml_1_2(typed, number):
    assert setting(load(sandbox_yaml(f"docker: {{pidsLimit: {typed}}}")), "docker.pidsLimit") == number


def test_block_scalars_keep_or_fold_their_lines():
    policy = load(
        sandbox_yaml("docker:", "  setupCommand: |", "    a", "    b", "  initCommand: >", "    a", "    b")
    )
    assert setting(policy, "docker.setupCommand") == "a\nb"
    assert setting(policy, "docker.initCommand") == "a b"


def test_a_key_given_twice_is_an_error_that_names_both_lines():
    message = fault(sandbox_yaml("mode: all", "scope: agent", "mode: off"))
    assert message == "sandctl.yaml:6: mode is given twice (also on line 4); keep one"


def test_a_key_given_twice_does_not_hide_other_faults():
    first, second = faults(sandbox_yaml("mode: all", "mode: all", "scope: nope"))
    assert "given twice" in first
    assert "nope" in second


def test_an_alias_repeats_its_anchor():
    policy = load(
        "x-box: &box {mode: all, docker: {cpus: 3}}\n"
        "agents: {list: [{id: a, sandbox: *box}, {id: b, sandbox: *box}]}"
    )
    assert [setting(policy, "docker.cpus", name) for name in "ab"] == [3, 3]


def test_own_keys_beat_merged_ones_and_the_first_merged_beats_the_next():
    policy = load(
        "x-a: &a {cpus: 2, pidsLimit: 20}\nx-b: &b {cpus: 3, pidsLimit: 30, network: bridge}\n"
        + sandbox_yaml("docker:", "  cpus: 4", "  <<: [*a, *b]")
    )
    assert [setting(policy, f"docker.{key}") for key in ("cpus", "pidsLimit", "network")] == [4, 20, "bridge"]
    assert policy.default_agent.settings.source("docker.pidsLimit").line == 1


def test_standard_tags_are_honoured():
    assert env_value("!!str null") == "null"
    assert setting(load(sandbox_yaml('docker: {cpus: !!int "3"}')), "docker.cpus") == 3


@pytest.mark.parametrize(
    "tagged", ["!!python/name:os.getcwd ''", "!!binary aGk=", "!include a.yaml", "!!set {a}"]
)
def test_any_other_tag_is_refused(tagged):
    message = fault(f"a: 1\nb: {tagged}\n")
    assert message.startswith("sandctl.yaml:2: ")
    assert "tag" in message


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("agents:\n\tdefaults: {}\n", 2, "indent with spaces"),
        ("a: 1\nb: *nowhere\n", 2, "anchor"),
        ("a: &loop [*loop]\n", 1, "anchor"),
        ("a: 1\n<<: 3\n", 2, "<< takes a mapping"),
        ("a: 1\n---\nb: 2\n", 3, "second YAML document"),
        ("a: 1\nb: {{ template }}\n", 2, "quote a value that starts with {"),
        ("a: 1\nb: [${NAME}]\n", 2, "in quotes"),
        ("a: 1\nb: \x07\n", 2, "control character"),
        ("a: 1\nb: c: d\n", 2, "not valid YAML"),
        ("a: 'open\nb: 2\n", 3, "from line 1"),
    ],
)
def test_broken_yaml_is_reported_with_its_line(text, line, said):
    message = fault(text)
    assert message.startswith(f"sandctl.yaml:{line}: ")
    assert said in message


def test_document_markers_around_one_document_are_fine():
    assert setting(load("%YAML 1.2\n---\n" + sandbox_yaml("mode: all") + "...\n---\n"), "mode") == "all"
