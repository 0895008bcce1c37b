"""`sandctl --help` is written by hand, so these keep it complete and short."""

import re

import typer

from sandctl.cli.main import build_app
from support.cli import sandctl


def groups():
    """Each heading, with the names that are listed under it."""
    found = re.findall(r"^(\S.*):\n((?:  .*\n)+)", sandctl("--help").out, re.M)
    return {
        heading: [name for row in rows.splitlines() for name in row.strip().split("  ")[0].split(", ")]
        for heading, rows in found
    }


def test_it_fits_on_two_screens_of_80_by_24():
    lines = sandctl("--help").out.splitlines()
    assert len(lines) <= 48
    assert [line for line in lines if len(line) > 80] == []


def test_each_command_is_listed_once_under_a_task():
    listed = [name for heading, names in groups().items() if heading != "Options" for name in names]
    assert sorted(listed) == sorted(typer.main.get_command(build_app()).commands)
    assert ("init" in groups()["Write a policy"], "exec" in groups()["Work in a sandbox"]) == (True, True)


def test_each_option_is_named():
    flags = {flag for option in typer.main.get_command(build_app()).params for flag in option.opts}
    assert set(re.findall(r"(?<= )--?[a-z-]+", sandctl("--help").out)) == flags | {"-h", "--help"}


def test_no_arguments_give_the_same_overview():
    assert sandctl().out.strip() == sandctl("-h").out.strip() == sandctl("--help").out.strip()
