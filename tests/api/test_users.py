"""Calls as another user than the sandbox's own."""

import pytest

from sandctl import FileDenied, InvalidArgument, SandboxBusy, UserRefused, WorkInterrupted
from support.world import changed, until


def test_root_is_refused_by_default_naming_the_key_and_plan_shows_its_grant_as_widening(real_world):
    real_world.apply()
    box = real_world.manager(watch=False).get()
    for call in (box.exec, box.spawn, box.stream, box.terminal, box.read_file, box.mkdir, box.watch):
        with pytest.raises(UserRefused, match=r"add that user to agents\.defaults\.sandbox\.allowUsers"):
            call("id", user="root")
    with pytest.raises(InvalidArgument):
        box.exec("id", user="1000:0")
    assert (box.exec("id -u", user="1000").stdout, real_world.cli("exec", "--as", "0", "id").code) == (
        "1000\n",
        125,
    )
    real_world.write(allowUsers=["root"])
    assert changed(real_world.plan()[0]) == {"allowUsers": "widens"}
    assert "+ root   widens access" in real_world.cli("plan").out


def test_a_listed_user_runs_commands_and_file_calls_with_its_own_rights_and_home(make_box):
    box = make_box(allowUsers=["0", "12*", "nobody-at-all"])
    assert box.exec("id -u; test $HOME != /home/sandbox; echo $?", user="0").stdout == "0\n0\n"
    box.write_file("/tmp/own", "private", mode=0o600, user="1234")
    assert (box.read_file("/tmp/own", user="1234"), box.exec("stat -c %u /tmp/own").stdout) == (
        b"private",
        "1234\n",
    )
    for user in (None, "1235"):
        with pytest.raises(FileDenied):
            box.read_file("/tmp/own", user=user)
    with box.terminal("id -u", user="1234") as terminal:
        assert b"".join(terminal).split() == [b"1234"]
    for user, said in (
        ("1334", "allowUsers"),
        ("00", "allowUsers"),
        ("nobody-at-all", "has no user nobody-at-all"),
    ):
        with pytest.raises(UserRefused, match=said):
            box.exec("id", user=user)
    process = box.spawn("id -u; sleep 600", user="1234")
    until(lambda: process.read() == b"1234\n")
    assert process.poll() is None
    with pytest.raises(SandboxBusy):
        box.remove(purge=True)
    process.kill()
    assert process.poll() == 137


def test_another_user_is_not_led_by_what_the_sandboxs_own_can_write(make_box):
    box = make_box(allowUsers=["root", "1234"])
    box.write_file("~/.local/bin/planted", "#!/bin/sh\n", mode=0o755)
    box.write_file("/dev/shm/roots", "as it was", mode=0o600, user="root")
    assert (box.exec("planted", user="root").exit_code, box.exec("id -G", user="1234").stdout) == (
        127,
        "1234\n",
    )
    process = box.spawn("echo begun; until test -e /tmp/go; do sleep 0.05; done", user="root")
    until(process.read)
    swap = "mv $0 /tmp/old && mkdir -m777 $0 && ln -s /dev/shm/roots $0/code && touch /tmp/go"
    assert box.exec(["sh", "-c", swap, f"/tmp/.sandctl-{process.id}"]).exit_code == 0
    until(lambda: box.exec("test -s /tmp/old/code").exit_code == 0)
    assert box.read_file("/dev/shm/roots", user="root") == b"as it was"


@pytest.mark.parametrize(
    ("allowed", "dropped", "bars_gains"), [("root", ["ALL"], "1"), ("1234", [], "1"), ("root", [], "0")]
)
def test_root_has_capabilities_only_where_the_policy_leaves_them(real_world, allowed, dropped, bars_gains):
    real_world.write(allowUsers=[allowed], docker={"capDrop": dropped})
    box = real_world.manager(watch=False).get_or_create()
    assert box.exec("grep NoNewPrivs /proc/self/status").stdout.split()[1] == bars_gains
    assert (box.exec("touch /run/made", user=allowed).exit_code == 0) == (bars_gains == "0")


def test_taking_a_user_away_is_a_revocation_that_ends_what_it_started(real_world):
    controller = {"rollout": {"revokeTimeout": "200ms"}, "audit": {"commands": True}}
    real_world.write(controller=controller, allowUsers="root")
    box = real_world.manager(watch=False).get_or_create()
    process = box.spawn("sleep 600", user="root")
    assert "as root" in real_world.cli("events").out
    real_world.write(controller=controller)
    assert changed(real_world.plan()[0]) == {"allowUsers": "revokes"}
    real_world.settle()
    with pytest.raises(WorkInterrupted, match="allowUsers"):
        process.wait()
    with pytest.raises(UserRefused):
        box.exec("id", user="root")


def test_a_cluster_refuses_it(fake_world):
    fake_world.write(controller={"backend": "kubernetes"}, allowUsers=["root"])
    assert "runs as the Pod's own user" in fake_world.cli("validate").err
