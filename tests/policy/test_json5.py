import json

import json5
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policy.writing import fault, load, setting
from sandctl_policy.errors import PolicyError
from sandctl_policy.reading.json_format import parse_json


def parse(text):
    return parse_json(text, "/policy.json", 0, [])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('// one\n/* two { " */ [1, /**/ 2,] // three', [1, 2]),
        ("[1, // a line separator ends a comment\u2028 2]", [1, 2]),
        ("{bare: 1, $_x9: 2, 'single': 3, null: 4,}", {"bare": 1, "$_x9": 2, "single": 3, "null": 4}),
        ("{größe: 1, \\u0061b: 2}", {"größe": 1, "ab": 2}),
        ("{cafe\u0301: 1, नाम: 2}", {"cafe\u0301": 1, "नाम": 2}),
        ("{a\ufeff:\u00a0\v\f1}", {"a": 1}),
        ("[0xFF, -0x10, .5, 5., +5e8, 1E-2]", [255, -16, 0.5, 5.0, 5e8, 0.01]),
        ("[Infinity, -Infinity, +Infinity]", [float("inf"), float("-inf"), float("inf")]),
        (r"""['it\'s "so"', "\x41\u00e9\v\0\q\/"]""", ['it\'s "so"', "Aé\v\0q/"]),
        (r"""['\ud83e\udd80', "\ud83e\udd80", '\ud83e']""", ["🦀", "🦀", "\ud83e"]),
        ("['non-\\\nmain', 'a\tb', \"a\tb\"]", ["non-main", "a\tb", "a\tb"]),
        ("['http://example.org/*x*/']", ["http://example.org/*x*/"]),
    ],
)
def test_all_of_json5_is_read(text, value):
    assert parse(text).plain() == value


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("{\na: 1\nb: 2}", 3, "a comma or }"),
        ("{\na 1}", 2, "a colon"),
        ("{\nmode: all}", 2, "text needs quotes"),
        ("{\nmy-key: 1}", 2, "a key"),
        ("{\n1a: 1}", 2, "a key"),
        ("{a: [1,\n,2]}", 2, "a value"),
        ("{\na: 010}", 2, "a value"),
        ("{\na: '\\xZZ'}", 2, "escape"),
        ('{\na: "C:\\users"}', 2, "escape"),
        ("{\na: 'open\n}", 2, "to be closed"),
        ("{}\n/* open", 2, "to be closed"),
        ("{a: {\n", 2, "before the file ends"),
        ("{}\n{}", 2, "the end of the file"),
    ],
)
def test_broken_json5_is_reported_with_its_line(text, line, said):
    message = fault(text, "sandctl.json")
    assert message.startswith(f"sandctl.json:{line}: not valid JSON5")
    assert said in message


def test_lines_are_counted_through_comments_and_continued_strings():
    root = parse("/* 1\n2 */ {a: 'x\\\ny',\n// 4\nb:\n[\n7,\n8]}")
    assert [root.get(name).source.line for name in "ab"] == [2, 5]
    assert [item.source.line for item in root.get("b").value] == [7, 8]


def test_a_repeated_key_replaces_the_earlier_one_whole_with_a_warning():
    policy = load(
        "{agents: {defaults: {\nsandbox: {mode: 'all'},\nsandbox: {scope: 'shared'}}}}", "sandctl.json"
    )
    assert (setting(policy, "mode"), setting(policy, "scope")) == ("off", "shared")
    assert [str(warning) for warning in policy.warnings] == [
        "sandctl.json:3: sandbox is given twice; this one replaces that on line 2"
    ]


GAPS = st.sampled_from(["", "", " ", "\n", "\t", "\u00a0", "\ufeff", "/* ' */", "// ]\n", "//\u2028"])
PIECES = st.sampled_from([*"aé🦀 /*{,:\t", "//", *(f"\\{e}" for e in [*"ntv0q\\'\"/\n", "x41", "u00e9"])])
STRINGS = st.builds(
    lambda q, parts: q + "".join(parts) + q, st.sampled_from("'\""), st.lists(PIECES, max_size=4)
)
NUMBERS = st.builds(
    str.__add__,
    st.sampled_from(["", "-", "+"]),
    st.sampled_from(["0", "12", "1.5", ".5", "5.", "1e3", "2.E-2", "0xfF", "0X1", "Infinity", "NaN"]),
)
KEYS = STRINGS | st.sampled_from(["a", "$b", "_1", "é", "e\u0301", "\\u0061", "true", "NaN"])


def spaced(tokens):
    return st.tuples(GAPS, tokens, GAPS).map("".join)


def bracketed(brackets, items):
    return st.builds(
        lambda found, comma: brackets[0] + ",".join(found) + (comma if found else "") + brackets[1],
        st.lists(items, max_size=3),
        st.sampled_from(["", ","]),
    )


DOCUMENTS = st.recursive(
    spaced(STRINGS | NUMBERS | st.sampled_from(["true", "false", "null"])),
    lambda inner: spaced(
        bracketed("[]", inner) | bracketed("{}", st.tuples(spaced(KEYS), inner).map(":".join))
    ),
    max_leaves=6,
)


def ours(text):
    """As JSON text, in which NaN equals itself and 1 differs from true. None for a refusal."""
    try:
        root = parse(text)
    except PolicyError:
        return None
    return root and json.dumps(root.plain())


def theirs(text):
    try:
        return json.dumps(json5.loads(text))
    except ValueError:
        return None


@settings(max_examples=120)
@given(DOCUMENTS)
def test_a_valid_document_reads_as_the_json5_library_reads_it(text):
    assert ours(text) == theirs(text) is not None


@settings(max_examples=150)
@given(DOCUMENTS, st.integers(0, 200), st.integers(0, 1), st.sampled_from(["", *"{}[]:,'\"\\/*\n0x.-e\x1c²"]))
def test_a_damaged_document_is_accepted_or_refused_as_by_the_json5_library(text, at, cut, put):
    at %= len(text)
    damaged = text[:at] + put + text[at + cut :]
    assert ours(damaged) == theirs(damaged)
