import pytest

from policy.writing import docker, fault, faults, load, sandbox, setting, write
from sandctl_policy.errors import PolicyError
from sandctl_policy.load import load_policy

MIB = 1024**2


def padded(size):
    return "{}\n#".ljust(size, "x")


def test_four_mebibytes_load_and_one_byte_more_does_not():
    assert load(padded(4 * MIB)).agents
    assert "over 4 MiB" in fault(padded(4 * MIB + 1))


def test_each_inclusion_counts_towards_the_size():
    write(padded(MIB), "part.yaml")
    assert load({"$include": ["part.yaml"] * 3}).agents
    assert "over 4 MiB" in fault({"$include": ["part.yaml"] * 4})


def test_an_alias_bomb_is_refused_even_in_a_section_that_is_ignored():
    lines = ["x-0: &a0 [lol]"] + [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    assert "over 4 MiB" in fault("\n".join(lines))


def test_a_merge_key_bomb_is_refused():
    lines = ["x-0: &a0 {k: v}"] + [f"x-{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}" for n in range(1, 40)]
    assert "over 4 MiB" in fault("\n".join(lines))


def test_an_include_bomb_is_refused():
    for level in range(9):
        write({"$include": [f"{level + 1}.json"] * 9}, f"{level}.json")
    write({}, "9.json")
    assert all("more than 1000 includes" in message for message in faults({"$include": "0.json"}))


def test_filled_variables_count_towards_the_size():
    assert "over 4 MiB" in fault(docker(env={"A": "${BIG}" * 5}), BIG="x" * MIB)


def nest(levels):
    return '{"other": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


@pytest.mark.parametrize("name", ["p.yaml", "p.json"])
def test_sixty_four_levels_load_and_more_do_not(name):
    assert load(nest(64), name).agents
    for levels in (65, 200_000):
        assert fault(nest(levels), name) == f"{name}:1: nested more than 64 levels deep; flatten it"


def test_depth_is_counted_through_includes_and_aliases():
    write(nest(63), "part.json")
    assert load({"session": {"$include": "part.json"}}).agents
    assert "64 levels" in fault({"agents": {"defaults": {"$include": "part.json"}}})
    assert "64 levels" in fault(f"a: &deep {nest(40)}\nb: {'[' * 30}*deep{']' * 30}")


def test_a_mapping_that_holds_itself_is_refused():
    document = {}
    document["other"] = document
    with pytest.raises(PolicyError, match="64 levels"):
        load_policy(document, {})


@pytest.mark.parametrize("number", ["9" * 350, "9" * 5000, "0x" + "f" * 5000, "1e999", "NaN"], ids=len)
@pytest.mark.parametrize("key", ["idleTimeout: %s", "docker: {cpus: %s}", "docker: {memory: %s}"])
def test_an_enormous_number_is_an_ordinary_fault(key, number):
    assert fault("{agents: {defaults: {sandbox: {" + key % number + "}}}}", "p.json").startswith("p.json:1: ")


@pytest.mark.timeout(30)
def test_a_very_long_value_does_not_hang_the_reader():
    digits = "1" * MIB + "!"
    assert len(faults(sandbox(idleTimeout=digits, docker={"memory": digits, "cpus": digits}))) == 3
    script = "x" * 3 * MIB
    text = "{agents: {defaults: {sandbox: {docker: {setupCommand: '\\x41" + script + "'}}}}}"
    assert setting(load(text, "p.json"), "docker.setupCommand") == "A" + script
