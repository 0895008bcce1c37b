import os

import pytest

from policy.writing import SANDBOX, docker, fault, load, sandbox, setting, write
from sandctl_policy.load import Loader, load_policy

USES_V = docker(env={"OUT": "${V}"})


def filled(document, **environ):
    return setting(load(document, **environ), "docker.env")["OUT"]


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("a${V}b${V}", "a1b1"),
        ("$${V} $${UNSET}", "${V} ${UNSET}"),
        ("${v} ${V:-x} $V ${}", "${v} ${V:-x} $V ${}"),
        ("${NESTED}", "${V}"),
    ],
)
def test_only_upper_case_references_are_filled_and_only_once(text, result):
    assert filled(docker(env={"OUT": text}), V="1", NESTED="${V}") == result


def test_keys_are_never_filled():
    assert setting(load(docker(env={"${V}": "x"}), V="A"), "docker.env") == {"${V}": "x"}


def test_a_number_or_boolean_may_come_from_a_variable():
    policy = load(
        sandbox(alwaysOn="${ON}", docker={"cpus": "${N}", "env": {"N": "${N}"}}), ON="true", N="0.50"
    )
    assert [setting(policy, key) for key in ("alwaysOn", "docker.cpus", "docker.env")] == [
        True,
        0.5,
        {"N": "0.50"},
    ]


@pytest.mark.parametrize("environ", [{}, {"V": ""}, {"V": "  "}])
def test_an_unset_or_blank_variable_is_an_error_with_the_ways_to_set_it(environ):
    message = fault(USES_V, **environ)
    assert f"{SANDBOX}.docker.env.OUT: V is not set; export it, put it in .env" in message


def test_the_process_beats_dotenv_which_beats_flat_keys_which_beat_vars():
    nested = {"vars": {"V": "vars"}}
    assert filled(USES_V | {"env": nested}) == "vars"
    both = USES_V | {"env": {"V": "flat"} | nested}
    assert filled(both) == "flat"
    write("V=dotenv\n", ".env")
    assert filled(both) == "dotenv"
    assert filled(both, V="") == "dotenv"
    assert filled(both, V="process") == "process"


def test_a_number_in_the_env_block_counts_also_in_a_policy_given_as_values():
    document = USES_V | {"env": {"V": 8}}
    assert filled(document) == "8"
    assert setting(load_policy(document, {}), "docker.env") == {"OUT": "8"}


def test_an_env_block_that_only_repeats_the_reference_gets_a_warning():
    policy = load(USES_V | {"env": {"V": "${V}"}})
    assert setting(policy, "docker.env") == {"OUT": "${V}"}
    assert "stays as written" in str(policy.warnings[0])


def test_dotenv_is_read_as_people_write_it():
    write("\ufeff# note\r\nnot a setting\r\nexport V='a b # c'  # why\r\n", ".env")
    assert filled(USES_V) == "a b # c"


def test_dotenv_is_read_only_beside_the_policy():
    write("V=cwd\n", ".env")
    write("V=part\n", "conf/parts/.env")
    write(USES_V, "conf/parts/a.yaml")
    assert "V is not set" in fault({"$include": "parts/a.yaml"}, "conf/p.yaml")


def test_dotenv_is_a_file_of_the_policy_only_when_it_is_consulted(project):
    path = write("V=1\n", ".env")
    assert path not in load(USES_V, V="2").files
    assert load(USES_V).files[path] == b"V=1\n"
    os.remove(path)
    assert load(USES_V | {"env": {"V": "3"}}).files[path] is None


def test_a_virtual_environment_named_dotenv_is_passed_over():
    os.mkdir(".env")
    assert filled(USES_V | {"env": {"V": "block"}}) == "block"


@pytest.mark.parametrize("prefix", ["SANDCTL_", "YAO_SANDBOX_"])
def test_variables_replace_built_in_defaults(prefix, project):
    values = {"IMAGE": "example.org/a:1", "WORKSPACE": "ws", "IPC": "/srv/ipc", "MAX": "7"}
    values |= {"IDLE_TIMEOUT": "5m", "MEMORY": "1g", "CPU": "1.5"}
    policy = load(sandbox(), "conf/p.yaml", **{prefix + name: value for name, value in values.items()})
    keys = ("docker.image", "workspaceRoot", "idleTimeout", "docker.memory", "docker.cpus")
    assert [setting(policy, key) for key in keys] == ["example.org/a:1", f"{project}/ws", 300, 2**30, 1.5]
    assert (policy.controller["ipcDir"], policy.controller["maxContainers"]) == ("/srv/ipc", 7)


def test_the_file_beats_sandctl_variables_which_beat_yaos():
    both = {"SANDCTL_CPU": "2", "YAO_SANDBOX_CPU": "3"}
    assert setting(load(docker(cpus=4), **both), "docker.cpus") == 4
    assert setting(load(sandbox(), **both), "docker.cpus") == 2
    assert setting(load(sandbox(), **both | {"SANDCTL_CPU": ""}), "docker.cpus") == 3


def test_yaos_data_root_places_workspaces_and_sockets():
    policy = load(sandbox(), YAO_DATA_ROOT="/srv/yao/")
    assert setting(policy, "workspaceRoot") == "/srv/yao/sandbox/workspace"
    assert policy.controller["ipcDir"] == "/srv/yao/sandbox/ipc"


def test_a_bad_default_is_blamed_on_its_variable():
    assert fault(sandbox(), SANDCTL_MEMORY="lots").startswith(
        f"$SANDCTL_MEMORY: {SANDBOX}.docker.memory: found"
    )


def test_the_instances_folders_follow_its_name_or_its_state_folder():
    named = load({}, SANDCTL_NAME="team").controller
    assert named["stateDir"] == os.path.expanduser("~/.local/state/sandctl/team")
    placed = load({}, SANDCTL_STATE_DIR="/srv/state")
    assert (placed.controller["ipcDir"], setting(placed, "workspaceRoot")) == (
        "/srv/state/ipc",
        "/srv/state/sandboxes",
    )


def test_an_unnamed_instance_is_named_for_its_file_whichever_way_leads_there(project):
    name = load({}, "a/p.yaml").controller["name"]
    os.symlink("a", "link")
    assert load_policy(f"{project}/link/p.yaml", {}).controller["name"] == name
    assert load({}, "b/p.yaml").controller["name"] != name
    assert load_policy({}, {}).controller["name"] == "default"


def test_the_instance_is_found_though_the_rest_of_the_policy_is_wrong():
    document = docker(image="${UNSET}", memory="lots") | {"controller": {"name": "${N}", "resync": "soon"}}
    assert (
        Loader(write(document | {"env": {"N": "team"}}), {"SANDCTL_MAX": "x"}).controller()["name"] == "team"
    )
