"""Values as people copy them from Compose files and shells."""

import pytest
from jsonschema import Draft7Validator

from policy.writing import agent, docker, fault, load, sandbox, spec, write
from sandctl.reconcile.recipes import recipes
from sandctl_policy.advice import advice
from sandctl_policy.diff import diff, load_pair
from sandctl_policy.environment import USUAL_PATH
from sandctl_policy.schema.publish import json_schema
from sandctl_policy.spec import Mount, config_hash


@pytest.mark.parametrize(
    ("options", "writable", "relabel"),
    [("ro,z", False, "z"), ("Z", True, "Z"), ("z, RO", False, "z"), ("rw,Z,cached", True, "Z")],
)
def test_a_bind_may_ask_for_an_selinux_label(project, options, writable, relabel):
    mounts = spec(load(docker(binds=[f"./data:/data:{options}"]))).host_mounts
    assert mounts == [Mount(f"{project}/data", "/data", writable, relabel)]


def test_a_bind_has_one_label_at_most():
    assert "one of z and Z" in fault(docker(binds=["./data:/data:z,Z"]))


@pytest.mark.parametrize(
    ("old", "new", "access"), [("ro", "ro,z", "same"), ("rw,z", "ro,z", "revokes"), ("ro,Z", "Z", "widens")]
)
def test_a_label_neither_gives_nor_takes_access(old, new, access):
    before, after = (load(docker(binds=[f"./data:/data:{options}"])) for options in (old, new))
    assert [change["access"] for change in diff(before, after)[0]["changes"]] == [access]


def test_an_agents_bind_wins_over_a_defaults_with_the_same_target(project):
    own = agent("a", docker={"binds": ["./mine:/data/:rw"]})
    policy = load(sandbox(own, agent("b"), docker={"binds": ["./common:/data:ro", "./docs:/docs:ro"]}))
    assert spec(policy, "agent:a").binds == (f"{project}/docs:/docs:ro", f"{project}/mine:/data:rw")
    assert spec(policy, "agent:b").binds == (f"{project}/common:/data:ro", f"{project}/docs:/docs:ro")


def test_two_binds_of_one_list_with_the_same_target_are_refused():
    assert "/data is already used" in fault(docker(binds=["./one:/data", "./two:/data"]))


def hash_of(**keys):
    return config_hash(spec(load(docker(**keys))).fields("salt"))


def warnings(document, **environ):
    return [fault.message for fault in advice(load(document, **environ))]


LONG = {"type": "bind", "source": "./data", "target": "/data"}


@pytest.mark.parametrize(
    ("key", "copied", "own"),
    [
        ("env", ["A=1", "B=x=y z", "export C=", {"D": 2}], {"A": "1", "B": "x=y z", "C": "", "D": "2"}),
        ("env", [{"name": "A", "value": "1"}], {"A": "1"}),
        ("env", {"PATH": "~/bin:/opt/bin:$PATH"}, {"PATH": f"/home/sandbox/bin:/opt/bin:{USUAL_PATH}"}),
        ("env", ["PATH=$${PATH}:$HOME/go/bin"], {"PATH": f"{USUAL_PATH}:/home/sandbox/go/bin"}),
        ("binds", "./data:/data", ["./data:/data:rw"]),
        *(
            ("binds", [f"data:/data:{mode}"], ["data:/data"])
            for mode in ("cached", "delegated", "rw,consistent")
        ),
        ("binds", ["data:/data:readonly"], ["data:/data:ro"]),
        (
            "binds",
            ["data:~/.cache", "more:$HOME/more"],
            ["data:/home/sandbox/.cache", "more:/home/sandbox/more"],
        ),
        ("binds", [LONG], ["data:/data"]),
        ("binds", [LONG | {"read_only": True, "bind": {"selinux": "z"}}], ["data:/data:ro,z"]),
        ("binds", [LONG | {"consistency": "cached", "bind": {"create_host_path": True}}], ["data:/data"]),
        ("binds", ["type=bind,src=./data,dst=/data,readonly"], ["data:/data:ro"]),
        ("binds", ["source=data,target=/data,type=bind,consistency=cached"], ["data:/data"]),
        ("tmpfs", "/tmp", ["/tmp"]),
        ("tmpfs", {"/tmp": "rw,size=64M", "/run": None}, ["/run", "/tmp:size=64m,rw"]),
        ("tmpfs", ["/tmp:tmpfs-size=64m,tmpfs-mode=1777"], ["/tmp:size=64m,mode=1777"]),
        ("dns", "192.0.2.1", ["192.0.2.1"]),
        ("capDrop", "NET_RAW", ["NET_RAW"]),
        (
            "extraHosts",
            {"example.org": ["192.0.2.1", "2001:db8::1"]},
            ["example.org:192.0.2.1", "example.org:2001:db8::1"],
        ),
        ("ulimits", ["nofile=1024:2048"], {"nofile": {"soft": 1024, "hard": 2048}}),
        ("user", 1000, "1000"),
        ("workdir", "~/app", "/home/sandbox/app"),
    ],
    ids=str,
)
def test_a_copied_form_gives_the_same_container_and_editors_accept_it(key, copied, own):
    assert hash_of(**{key: copied}) == hash_of(**{key: own})
    assert list(Draft7Validator(json_schema()).iter_errors(docker(**{key: copied}))) == []


@pytest.mark.parametrize(
    "size", ["512m", "512M", "512mb", "512Mi", "512 MiB", "0.5g", 536870912, "536870912b"]
)
def test_sizes_are_read_as_docker_and_kubernetes_write_them(size):
    assert spec(load(docker(memory=size))).limits.memory == 512 * 2**20


def test_a_name_alone_in_a_list_is_the_hosts_variable():
    assert spec(load(docker(env=["REGION"]), REGION="north")).env == {"REGION": "north"}
    assert "REGION is not set" in fault(docker(env=["REGION"]))


def test_a_list_of_variables_merges_with_an_included_mapping():
    write(docker(env={"A": "1", "B": "1"}), "base.yaml")
    assert spec(load({"$include": "base.yaml"} | docker(env=["B=2"]))).env == {"A": "1", "B": "2"}


def test_the_long_form_holds_paths_with_colons(project):
    policy = load(docker(binds=[{"source": "a:b", "target": "/c: d", "read_only": True}]))
    assert spec(policy).host_mounts == [Mount(f"{project}/a:b", "/c: d", False)]


def test_diff_reads_a_long_bind_whose_variable_is_unset():
    old, new = write(sandbox(), "old.yaml"), write(docker(binds=[LONG | {"source": "${DATA}"}]))
    (change,) = diff(*load_pair(old, new, {}))[0]["changes"]
    assert (change["to"], change["access"]) == ("${DATA}:/data:rw", "widens")


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"environment": {}}, "sandbox.docker.env"),
        ({"volumes": []}, "sandbox.docker.binds"),
        ({"mem_limit": "1g"}, "sandbox.docker.memory"),
        ({"network_mode": "none"}, "sandbox.docker.network"),
        ({"read_only": True}, "sandbox.docker.readOnlyRoot"),
        ({"working_dir": "/a"}, "sandbox.docker.workdir"),
        ({"cap_add": []}, "docker.capDrop"),
        ({"command": "x"}, "docker.setupCommand"),
        ({"env_file": ".env"}, "`NAME: ${NAME}`"),
        ({"healthcheck": {}}, "sandbox.healthCheck.command"),
        ({"ports": []}, "`sandctl forward`"),
        ({"user": "$(id -u):$(id -g)"}, "leave docker.user out"),
        ({"user": "${UID}:${GID}"}, "leave docker.user out"),
        ({"user": "${UID:-1000}"}, "leave docker.user out"),
        ({"memory": "${MEM:-2g}"}, "write ${MEM}, and put `MEM: 2g` under a top-level `env:`"),
        ({"image": "$IMAGE"}, "write ${IMAGE}"),
        ({"cpus": "500m"}, "write 0.5"),
        ({"env": {"A": None}}, "${NAME} for this machine's"),
        ({"tmpfs": ["/tmp:64m"]}, "write size=64m"),
        ({"binds": ["/app/node_modules"]}, "use docker.tmpfs"),
        ({"binds": ["${DATA:-./data}:/data"]}, "write ${DATA}"),
        ({"binds": [LONG | {"type": "volume"}]}, "no named volumes"),
        ({"binds": ["type=tmpfs,target=/a,tmpfs-size=1m"]}, "list its target in docker.tmpfs"),
        ({"binds": [{"type": "tmpfs", "target": "/a", "tmpfs": {"size": 1}}]}, "docker.tmpfs"),
        ({"binds": [LONG | {"readonly": True}]}, "did you mean read"),
        ({"binds": [LONG | {"read_only": True, "readOnly": False}]}, "the mode ro or rw"),
        ({"binds": ["type=bind,source=a,target=/a,readonyl"]}, "and readonly"),
    ],
    ids=str,
)
def test_what_cannot_be_taken_is_refused_with_what_to_write(keys, fix):
    assert fix in fault(docker(**keys))


@pytest.mark.parametrize(
    ("env", "fix"),
    [
        ({"PATH": "/opt/bin:/usr/bin:$PATH"}, f"write {USUAL_PATH} in its place"),
        ({"PATH": "/opt/bin"}, "end it with :$PATH"),
        ({"GOPATH": "$HOME/go"}, "write /home/sandbox in its place"),
        ({"CACHE": "~/.cache"}, "write /home/sandbox in its place"),
        ({"PYTHONPATH": "/lib:$PYTHONPATH"}, "write the image's value in its place"),
        ({"TOKEN": "$TOKEN"}, "write ${TOKEN}"),
        ({"LOG": "${LOG:-info}"}, "write ${LOG}"),
    ],
    ids=str,
)
def test_a_variable_that_only_a_shell_would_expand_stays_as_written_with_a_warning(env, fix):
    assert spec(load(docker(env=env))).env == env
    (warning,) = warnings(docker(env=env))
    assert fix in warning


def test_the_hosts_path_or_home_in_a_variable_is_warned_of():
    found = warnings(docker(env={"PATH": "/opt/bin:${PATH}", "GOPATH": "${HOME}/go"}), PATH="/bin", HOME="/h")
    assert [message.partition(";")[0] for message in found] == [
        "${PATH} is this machine's",
        "${HOME} is this machine's",
    ]


def test_a_secret_with_a_dollar_in_it_draws_no_warning():
    assert warnings(docker(env={"A": "pa$WORD1x", "B": "$2b$12$abc", "PS1": "$PWD $ "})) == []


def test_the_usual_path_is_the_base_images_and_another_image_is_warned_of():
    assert f"PATH={USUAL_PATH} " in (recipes()["base"] / "Dockerfile").read_text()
    assert warnings(docker(env={"PATH": "/opt/bin:$PATH"})) == []
    assert "a PATH of its own" in warnings(docker(env={"PATH": "/opt/bin:$PATH"}, image="example.org/go"))[0]


def test_a_path_that_extends_itself_finds_its_own_programs_and_the_images(real_world):
    real_world.write(docker={"env": {"PATH": "~/tools:$PATH"}})
    box = real_world.manager(watch=False).get_or_create()
    script = "mkdir ~/tools && echo 'echo found' > ~/tools/mine && chmod +x ~/tools/mine && mine"
    assert box.exec(script).stdout == "found\n"


@pytest.mark.parametrize(
    ("document", "fix"),
    [
        (docker(binds=["$HOME/data:/data"]), "in place of $HOME write ~"),
        (docker(binds=["$(pwd)/data:/data"]), "in place of $(pwd) write ."),
        (docker(binds=["$DATA:/data"]), "write ${DATA}"),
        (docker(binds=["cache:/cache"]), "no named volumes"),
        (sandbox({"id": "a", "workspace": "$PWD"}, workspaceAccess="rw"), "in place of $PWD write ."),
        (sandbox({"id": "a", "volumes": []}), "sandbox.docker.binds"),
        (sandbox({"id": "a", "image": "x"}), "belongs at agents.list[0].sandbox.docker.image"),
        ({"services": {}}, "agents.defaults.sandbox.docker"),
    ],
)
def test_what_is_valid_but_not_what_was_meant_is_warned_of_with_what_to_write(document, fix):
    (warning,) = warnings(document)
    assert fix in warning


def access_of(old, new):
    before, after = (load(docker(env=env), HOST="a", OTHER="b") for env in (old, new))
    return [change["access"] for change in diff(before, after)[0]["changes"]]


@pytest.mark.parametrize(
    "pair",
    [
        *(
            "LOG=debug",
            "TZ=Europe/Paris",
            "GIT_AUTHOR_NAME=Zoë",
            "MAX_TOKENS=4096",
            "KEYBOARD=us",
            "BYPASS=1",
        ),
        *(
            "TOKENIZERS_PARALLELISM=false",
            "INDEX=https://example.org/simple",
            "PATH=/opt/python3.13/bin:$PATH",
        ),
    ],
)
def test_a_plain_variable_does_not_widen_access(pair):
    assert access_of([], [pair]) == ["same"]


@pytest.mark.parametrize(
    "pair",
    [
        *(
            "GITHUB_TOKEN=x",
            "api_key=x",
            "PGPASSWORD=x",
            "AWS_ACCESS_KEY_ID=x",
            "DB_PASS=x",
            "CLIENT_SECRET=x",
        ),
        *(
            "DB=postgres://me:x@example.org/db",
            "X=Bearer x",
            "X=ab-0a1b2c3d4e5f6a7b8c9d",
            "LOG=${HOST}",
            "HOST",
        ),
    ],
)
def test_a_secret_or_a_variable_of_the_hosts_widens_access(pair):
    assert access_of([], [pair]) == ["widens"]


@pytest.mark.parametrize(("old", "new"), [("LOG=debug", "LOG=${HOST}"), ("KEY=${HOST}", "KEY=${OTHER}")])
def test_filling_a_variable_from_a_new_one_of_the_hosts_widens_access(old, new):
    assert access_of([old], [new]) == ["widens"]


def test_a_build_outside_docker_is_pointed_to_its_key():
    assert "docker.build.context" in fault(sandbox(build="."))
