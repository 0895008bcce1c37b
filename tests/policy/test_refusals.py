"""These only load policies: no path named here is opened or mounted."""

import os

import pytest

from policy.writing import agent, docker, fault, load, sandbox, spec
from sandctl_policy.refusals import MountRules

OVERRIDE = {"dangerouslyAllowHostAccess": True}


def binding(source, **keys):
    return docker(binds=[f"{source}:/mnt:ro"], **keys)


@pytest.mark.parametrize(
    "unsafe",
    [
        {"network": "host"},
        {"network": " HOST "},
        {"network": "Container:db"},
        {"seccompProfile": "Unconfined"},
        {"apparmorProfile": " UNCONFINED"},
    ],
    ids=str,
)
def test_host_networks_and_unconfined_profiles_need_the_override(unsafe):
    assert "set docker.dangerouslyAllowHostAccess: true" in fault(docker(**unsafe))
    assert load(docker(**unsafe, **OVERRIDE)).agents


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        *((path, "system folder") for path in ("/etc", "/etc/ssl", "/proc", "/sys", "/dev", "/boot", "/var")),
        ("/srv/../etc/", "system folder /etc"),
        ("//etc", "system folder /etc"),
        ("elsewhere/docker.sock", "engine's socket"),
        ("elsewhere/podman.sock", "engine's socket"),
        *(
            (f"~/.{name}", "credentials")
            for name in ("aws", "cargo", "config", "docker", "gnupg", "netrc", "npm")
        ),
        ("~/.ssh/id_example", "credentials"),
    ],
)
def test_system_folders_credentials_and_engine_sockets_need_the_override_also_through_a_link(source, reason):
    os.symlink(os.path.abspath(os.path.expanduser(source)), "link")
    for path in (source, "link"):
        assert reason in fault(binding(path))
        assert spec(load(binding(path, **OVERRIDE))).binds


def test_a_path_that_does_not_exist_yet_is_checked_through_its_parents_link():
    os.symlink(os.path.expanduser("~/.ssh"), "link")
    assert f"(really {os.path.expanduser('~/.ssh/new')})" in fault(binding("link/new"))


def test_the_folder_of_the_configured_engines_socket_needs_the_override(project):
    assert "engine's socket" in fault(binding("engine"), DOCKER_HOST=f"unix://{project}/engine/api")


def test_openclaws_overrides_do_not_stand_in_for_sandctls():
    assert "isolation" in fault(docker(network="container:db", dangerouslyAllowContainerNamespaceJoin=True))


def test_one_agents_override_does_not_cover_another():
    document = sandbox(agent("a", docker=OVERRIDE), agent("b"), docker={"network": "host"})
    assert "isolation" in fault(document)


def test_an_agent_cannot_grant_the_override_to_the_shared_sandbox():
    document = sandbox(agent("a", docker=OVERRIDE), scope="shared", docker={"network": "host"})
    assert "isolation" in fault(document)


@pytest.mark.parametrize(
    "source", ["~/code", "~/.sshfs", "/etcetera", "/root/projects", "/srv/data", "../sibling"]
)
def test_ordinary_folders_are_fine_even_under_the_workspace(source):
    assert spec(load(sandbox(workspaceAccess="rw", docker={"binds": [f"{source}:/workspace/data"]}))).binds


def test_a_workspace_is_checked_only_where_it_is_mounted():
    keys = {"id": "a", "workspace": "~/.ssh"}
    assert "agents.list[0].workspace: can't mount" in fault(sandbox(keys, workspaceAccess="ro"))
    assert load(sandbox(keys)).agents
    assert load(sandbox(keys, mode="off", workspaceAccess="rw")).agents
    assert load(sandbox(keys, agent("b"), mode="off", scope="shared", workspaceAccess="rw")).agents


def test_a_policy_in_the_users_config_folder_may_mount_its_default_workspace():
    policy = load(sandbox(workspaceAccess="rw"), os.path.expanduser("~/.config/sandctl/sandctl.yaml"))
    assert spec(policy).workspace == os.path.expanduser("~/.config/sandctl/workspace")


@pytest.mark.parametrize(
    "source",
    [
        "/",
        ".",
        "~",
        "state",
        "state/slots",
        "~/.local/state/sandctl/other",
        "ipc",
        "boxes",
    ],
)
def test_state_storage_and_sockets_are_never_mounted_even_with_the_override(source):
    os.symlink(os.path.abspath(os.path.expanduser(source)), "../link")
    for path in (source, "../link"):
        document = sandbox(workspaceRoot="boxes", docker={"binds": [f"{path}:/mnt:ro"], **OVERRIDE})
        document["controller"] = {"stateDir": "state", "ipcDir": "ipc"}
        assert "holds sandctl's state or sandboxes' storage" in fault(document)


def test_an_ordinary_folder_beside_private_storage_is_fine():
    assert load(sandbox(workspaceRoot="data", docker={"binds": ["data/models:/models:ro"]})).agents


def test_another_instances_folders_are_never_mounted(project):
    rules = MountRules(load(binding("theirs", **OVERRIDE)), None, [f"{project}/theirs/state"])
    assert "theirs/state" in rules.fault(rules.mounts[0]).message


def writer_and_reader(source, mode="rw"):
    writer = {"id": "a", "workspace": "app", "sandbox": {"workspaceAccess": mode}}
    return sandbox(writer, agent("b", docker={"binds": [f"{source}:/mnt:ro"], **OVERRIDE}))


@pytest.mark.parametrize("source", ["app/docs", "into", "app/out", "through/x"])
def test_a_source_that_a_sandbox_could_swap_for_a_link_is_never_mounted(source):
    os.mkdir("app")
    os.symlink("app/docs", "into")
    os.symlink("../safe", "app/out")
    os.symlink("app/out", "through")
    assert "could be swapped for a link" in fault(writer_and_reader(source))
    assert load(writer_and_reader(source, "ro")).agents


def test_a_writable_folder_itself_may_be_mounted_again():
    assert spec(load(writer_and_reader("app")), "agent:b").binds


def test_a_link_made_after_loading_is_caught_by_the_next_check():
    policy = load(binding("data"))
    os.symlink(os.path.expanduser("~/.aws"), "data")
    rules = MountRules(policy, None)
    assert "credentials" in rules.fault(rules.mounts[0]).message


def test_a_loop_of_links_does_not_hang_the_check():
    os.symlink("loop", "loop")
    assert spec(load(binding("loop/x"))).binds
