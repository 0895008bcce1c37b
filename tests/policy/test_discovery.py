import os

from policy.writing import sandbox, write
from sandctl_policy.reading.discovery import find_policy
from support.cli import sandctl


def test_files_are_tried_in_the_documented_order():
    names = ["sandctl.yaml", "sandctl.yml", "sandctl.json"]
    peers = ["openclaw", "clawdbot", "moltbot", "moldbot"]
    order = [*names, *(f"~/.config/sandctl/{name}" for name in names), "state/moltbot.json"]
    order += [f"~/.{folder}/{name}.json" for folder in peers for name in peers]
    paths = [write({}, os.path.expanduser(path)) for path in order]
    for path in paths:
        assert find_policy(None, {"OPENCLAW_STATE_DIR": "state"}) == path
        os.remove(path)
    assert find_policy(None, {}) is None


def test_a_named_file_is_never_fallen_back_from(project):
    write({}, os.path.expanduser("~/.openclaw/openclaw.json"))
    environ = {"SANDCTL_CONFIG": "own", "OPENCLAW_CONFIG_PATH": "new", "CLAWDBOT_CONFIG_PATH": "old"}
    assert find_policy("flag", environ) == f"{project}/flag"
    for name, value in list(environ.items()):
        assert find_policy(None, environ) == f"{project}/{value}"
        del environ[name]


def test_sandctls_own_file_beats_openclaws_variable():
    path = write({})
    assert find_policy(None, {"OPENCLAW_CONFIG_PATH": "other.json"}) == path


def test_a_dangling_link_is_not_passed_over_for_another_policy(project):
    write({}, "sandctl.json")
    os.symlink("gone", "sandctl.yaml")
    assert find_policy(None, {}) == f"{project}/sandctl.yaml"


def test_the_config_flag_works_before_or_after_the_command():
    write(sandbox(mode="non-main"), "p.yaml")
    for arguments in (["-c", "p.yaml", "explain"], ["explain", "--config", "p.yaml"]):
        assert sandctl(*arguments, "--json").json["sandbox"]["mode"] == "non-main"


def test_reading_a_moltbot_file_leaves_the_home_as_it_was(project):
    home = project.parent / "home"
    write(sandbox(), home / ".clawdbot/moltbot.json")
    before = sorted(home.rglob("*"))
    assert sandctl("explain", "--json").json["sandbox"]["mode"] == "all"
    assert sorted(home.rglob("*")) == before
