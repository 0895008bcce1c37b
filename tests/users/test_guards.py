"""The guards that `init` puts over git's hooks and config, for a user who is not root."""

import json

import pytest

from policy import checkouts
from policy.checkouts import git

pytestmark = [pytest.mark.engine, pytest.mark.users]

IS_GUARDED = """
common=$(git rev-parse --git-common-dir)
if touch "$common/hooks/pre-push" || git config alias.st status || mv "$common" "$common.old"; then exit 9; fi
git commit -q --allow-empty -m inside
"""


@pytest.mark.parametrize("make", [pytest.param(checkouts.plain, marks=pytest.mark.slow), checkouts.worktree])
def test_they_pass_doctor_and_hold_after_the_host_saves_its_config(terminal, project, monkeypatch, make):
    monkeypatch.chdir(folder := make(project))
    terminal.sandctl("init")
    terminal.inside(IS_GUARDED)
    findings = json.loads(terminal.sandctl("doctor", "--json"))["findings"]
    mounts = [finding for finding in findings if finding["check"] == "mounts"]
    assert {finding["status"] for finding in mounts} == {"ok"}
    assert any(finding["detail"].endswith(".git/hooks") for finding in mounts)
    git(folder, "config", "color.ui", "never")
    assert terminal.inside(f"{IS_GUARDED}git config color.ui") == "never\n"
    assert json.loads(terminal.sandctl("plan", "--json"))["actions"] == []
    assert git(folder, "log", "--format=%s").split() == ["inside", "inside", "first"]
    terminal.sandctl("down", "--purge", "--force")
