"""`explain` against output recorded from openclaw 2026.1.30."""

import json
import os
from pathlib import Path

import pytest

from support.cli import sandctl

CASES = sorted(path.parent for path in (Path(__file__).parent.parent / "conformance").glob("*/case.json"))


def restricted(found, expected):
    """`found` without the keys that sandctl adds."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {name: restricted(found[name], expected[name]) for name in expected if name in found}
    return found


def test_no_recorded_case_has_gone_missing():
    assert len(CASES) >= 26


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_explain_gives_every_recorded_value(folder, monkeypatch):
    case, expected = (json.loads((folder / name).read_text()) for name in ("case.json", "expected.json"))
    for name, value in case["env"].items():
        monkeypatch.setenv(name, value)

    ran = sandctl("-c", folder / "config.json", "explain", "--json", *case["args"])

    assert ran.code == 0, ran.text
    found = ran.json
    recorded_fixes = expected.pop("fixIt")
    assert [key for key in found["fixIt"] if key in recorded_fixes] == recorded_fixes
    root = expected["sandbox"]["workspaceRoot"]
    if root == "~/.openclaw/sandboxes":
        root = os.path.join(os.path.dirname(found["sandbox"]["workspaceRoot"]), "sandboxes")
        assert root.startswith(os.path.expanduser("~/.local/state/sandctl/config-"))
    expected["sandbox"]["workspaceRoot"] = os.path.normpath(folder / os.path.expanduser(root))
    assert restricted(found, expected) == expected
    assert found["elevated"] == expected["elevated"]
