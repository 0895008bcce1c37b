"""Files as editors save them, and values as people spell them."""

import codecs
import os

import pytest

from policy.writing import docker, fault, load, sandbox, sandbox_yaml, setting
from sandctl_policy.advice import advice
from sandctl_policy.errors import PolicyError
from sandctl_policy.load import load_policy
from sandctl_policy.units import format_age, format_duration, format_size, parse_duration, parse_size

MIB = 1024**2
TEXTS = {
    "sandctl.yaml": sandbox_yaml("docker:", "  env: {CITY: Zürich}", "mode:\tall"),
    "sandctl.json": "{\n\tagents: {\n\t\tdefaults: {\n\t\t\tsandbox: {\n"
    "\t\t\t\tdocker: {env: {CITY: 'Zürich'}},\n\t\t\t\tmode: 'all'}}}}\n",
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("mark", "encoding", "newline"),
    [
        (b"", "utf-8", "\r\n"),
        (b"", "utf-8", "\r"),
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
        (b"", "utf-16-le", "\n"),
        (b"", "utf-16-be", "\n"),
        (codecs.BOM_UTF32_LE, "utf-32-le", "\n"),
    ],
)
def test_encoding_and_line_ends_change_neither_values_nor_lines(name, mark, encoding, newline):
    policy = load(mark + TEXTS[name].replace("\n", newline).encode(encoding), name)
    assert setting(policy, "docker.env") == {"CITY": "Zürich"}
    assert policy.default_agent.settings.source("mode").line == 6


def test_a_legacy_encoding_is_refused_with_the_line_and_the_fix():
    message = fault(TEXTS["sandctl.yaml"].encode("latin-1"))
    assert message == "sandctl.yaml:5: this is not UTF-8 text; save the file as UTF-8"


@pytest.mark.parametrize(
    ("name", "like"),
    [("P.YML", "sandctl.yaml"), ("p.json5", "sandctl.json"), *(("p", like) for like in TEXTS)],
)
def test_the_format_is_told_by_the_suffix_or_else_the_content(name, like):
    assert setting(load(TEXTS[like], name), "mode") == "all"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("p.yaml", text) for text in ("", "# later\n", "---\n", "null")),
        *(("p.json", text) for text in (" \n", "// later", "null")),
    ],
)
def test_an_empty_file_never_means_no_sandboxes(name, text):
    assert "the file is empty; write {}" in fault(text, name)


@pytest.mark.parametrize(
    ("make", "said"), [(str, "sandctl init"), (os.mkdir, "is a folder"), (os.mkfifo, "not a regular file")]
)
def test_a_path_that_is_no_file_gets_a_clear_error(project, make, said):
    make(project / "p.yaml")
    with pytest.raises(PolicyError, match=said):
        load_policy(str(project / "p.yaml"))


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("512MB", 512),
        ("512m", 512),
        ("1.5 GiB", 1536),
        (" 2G ", 2048),
        (".5g", 512),
        (64 * MIB, 64),
        ("8192kb", 8),
    ],
)
def test_sizes_are_read_in_any_usual_spelling(typed, size):
    assert setting(load(docker(memory=typed)), "docker.memory") == size * MIB


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("1h30m", 5400),
        ("1H 30M", 5400),
        ("1.5h", 5400),
        ("90 minutes", 5400),
        ("250ms", 0.25),
        ("2d", 172800),
        (0, 0),
    ],
)
def test_durations_are_read_in_any_usual_spelling(typed, seconds):
    policy = load(sandbox(idleTimeout=typed))
    assert setting(policy, "idleTimeout") == seconds
    assert not policy.warnings


@pytest.mark.parametrize("typed", [30, "30"])
def test_a_bare_number_is_seconds_with_a_warning(typed):
    policy = load(sandbox(idleTimeout=typed))
    assert setting(policy, "idleTimeout") == 30
    assert "read as 30 seconds" in str(policy.warnings[0])


@pytest.mark.parametrize("text", ["0s", "0.25s", "45s", "1h30m", "2d3s"])
def test_a_duration_prints_as_a_policy_would_spell_it(text):
    assert format_duration(parse_duration(text)) == text


def test_sizes_and_ages_print_in_one_unit():
    assert [format_size(parse_size(text)) for text in ("2048m", "1.5g", "1025")] == ["2g", "1536m", "1025"]
    assert [format_age(seconds) for seconds in (-1, 59, 119, 7200, 90000)] == ["0s", "59s", "1m", "2h", "1d"]


def test_quoted_numbers_and_booleans_are_understood():
    policy = load(sandbox(alwaysOn="Yes", docker={"cpus": "2", "pidsLimit": " 64", "readOnlyRoot": "false"}))
    keys = ("alwaysOn", "docker.cpus", "docker.pidsLimit", "docker.readOnlyRoot")
    assert [setting(policy, key) for key in keys] == [True, 2, 64, False]


def test_letter_case_of_a_keyword_does_not_matter():
    policy = load(
        sandbox(
            mode="Non-Main", workspaceAccess=" RO", docker={"network": "None", "capDrop": ["cap_net_raw"]}
        )
    )
    keys = ("mode", "workspaceAccess", "docker.network", "docker.capDrop")
    assert [setting(policy, key) for key in keys] == ["non-main", "ro", "none", ["NET_RAW"]]


def test_a_section_with_nothing_in_it_adds_nothing():
    text = (
        "controller:\ntools:\nenv:\n"
        + sandbox_yaml("mode: all", "docker:", "prune:")
        + "  list:\n  entries:\n"
    )
    policy = load(text)
    assert list(policy.agents) == ["main"]
    assert setting(policy, "docker.memory") == 2048 * MIB


def test_paths_may_hold_accents_and_spaces(project):
    document = sandbox(
        {"id": "a", "workspace": "Mes Projets/été"}, docker={"binds": ["~/döner kebab:/my data:RO"]}
    )
    policy = load(document, "a: b/política.yaml")
    assert policy.agents["a"].workspace.value == f"{project}/a: b/Mes Projets/été"
    assert setting(policy, "docker.binds") == [f"{project.parent}/home/döner kebab:/my data:ro"]
    assert policy.controller["name"].startswith("pol-tica-")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("```yaml\nagents: {}\n```", "sandctl.yaml:1: this is a Markdown"),
        ("agents:\n  list:\xa0[]", "sandctl.yaml:2: a no-break space"),
    ],
)
def test_what_pasting_leaves_behind_is_named(text, said):
    assert said in fault(text)


def test_an_id_that_loses_its_letters_is_pointed_out():
    assert "is read as agent main" in str(advice(load({"agents": {"list": [{"id": "\u52a9\u624b"}]}}))[0])
