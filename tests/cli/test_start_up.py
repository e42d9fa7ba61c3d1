"""A command that runs for each call loads nothing that it does not need."""

import argparse
import json
import sys

import pytest

import capneg
from capneg_ops.cli import AUDIENCES, GROUPS, build_parser
from tests.hook import support
from tests.support.commands import command
from tests.support.processes import cli

LISTING = """
import sys
from capneg_ops.cli import main
try:
    sys.exit(main())
finally:
    print(*sys.modules)
"""
NEVER = {
    *("asyncio", "capneg_workers", "cryptography", "httpx", "importlib.metadata", "jwt", "logging"),
    *("nats", "opentelemetry", "redis", "rich", "ssl", "subprocess", "tenacity", "tomllib"),
    "capneg_ops.cli.admin",
}


def loaded_by(*words, **options):
    listed = cli("-c", LISTING, *words, program=sys.executable, **options).stdout
    return set(listed.splitlines()[-1].split())


def groups_among(loaded):
    return {group for group in GROUPS if f"capneg_ops.cli.{group}" in loaded}


@pytest.mark.environment
def test_help_loads_every_group_and_nothing_heavy():
    loaded = loaded_by("--help")
    assert groups_among(loaded) == GROUPS.keys()
    assert loaded & {*NEVER, "msgspec", "yaml"} == {"capneg_ops.cli.admin"}


@pytest.mark.environment
def test_check(tmp_path):
    command("init", tmp_path)
    loaded = loaded_by("check", "request.yaml", "descriptor.yaml", cwd=tmp_path)
    assert {"capneg.engine", "yaml"} <= loaded
    assert groups_among(loaded) == {"check"}
    assert not loaded & {*NEVER, "nacl", "capneg.manifest"}


def test_check_still_shows_a_readers_warning(tmp_path):
    (tmp_path / "request.json").write_text('{"agent": "a"}')
    (tmp_path / "tools.json").write_text('{"tools": [{"name": "t"}]}')
    warned = cli("check", "request.json", "tools.json", code=1, cwd=tmp_path).stderr
    assert "capneg: warning: tools.json: states no name" in warned


def test_the_hook_with_a_binding(tmp_path):
    flags = support.wide(tmp_path / "project")
    call = json.dumps(support.event(tmp_path / "project", "Write", {"file_path": "a"}))
    loaded = loaded_by("hook", *flags, input=call, env={"CAPNEG_SECRET_KEY": support.KEY})
    assert "capneg.manifest" in loaded
    assert groups_among(loaded) == {"hook"}
    assert not loaded & {*NEVER, "nacl", "yaml", "capneg.engine"}


async def test_the_hook_with_saved_keys(stack, coder, planner, tmp_path):
    grant = await planner.negotiate(coder.name, {"agent": planner.name, "want": {"tools": "bash"}})
    flags = ["--grant", grant.token, "--jwks", stack.folder / "jwks.json"]
    loaded = loaded_by("hook", *flags, input=json.dumps(support.event(tmp_path, "TodoWrite", {})))
    assert "nacl" in loaded
    assert not loaded & {*NEVER, "yaml", "capneg.engine", "capneg.manifest"}


def commands_in(parser):
    (action,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return tuple(action.choices)


def test_each_command_is_listed_under_the_group_that_adds_it():
    for names in GROUPS.values():
        assert commands_in(build_parser(names[0])) == names
    assert commands_in(build_parser("--help")) == sum(GROUPS.values(), ())


def test_help_lists_each_command_once_under_those_who_use_it():
    sections = [part.splitlines() for part in build_parser().format_help().split("\n\n")]
    listed = {
        heading.removesuffix(":"): tuple(line.split()[0] for line in lines)
        for heading, *lines in sections
        if heading.startswith("for ")
    }
    assert listed == AUDIENCES
    assert sorted(sum(listed.values(), ())) == sorted(sum(GROUPS.values(), ()))


def test_every_public_name_loads_on_first_use():
    assert set(capneg.__all__) <= set(dir(capneg))
    for name in capneg.__all__:
        value = getattr(capneg, name)
        assert name.isupper() or value.__name__.rpartition(".")[2] == name
    with pytest.raises(AttributeError, match="no attribute 'decided'"):
        _ = capneg.decided
