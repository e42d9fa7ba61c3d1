import json
import stat

import capneg
from tests.support.commands import command
from tests.support.documents import needing
from tests.support.processes import cli


def test_every_file_with_a_secret_is_private_and_has_a_format(stack):
    stack.command("enroll", "private-1", "private-2")
    json_files = [
        *stack.folder.rglob("*.creds"),
        stack.folder / "state.json",
        stack.folder / "stack.json",
    ]
    assert stack.creds("private-2") in json_files
    for path in [*json_files, stack.folder / "redis.conf"]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600, path
    assert {json.loads(path.read_text())["format"] for path in json_files} == {1}


def test_a_name_that_is_taken_keeps_its_key_and_nobody_is_enrolled(stack, tmp_path):
    stack.command("enroll", "taken")
    before = stack.creds("taken").read_bytes()
    refused = stack.command("enroll", "fresh", "taken", code=2)
    assert "taken is enrolled already" in refused.stderr
    assert stack.creds("taken").read_bytes() == before
    assert not stack.creds("fresh").exists()

    (tmp_path / "fresh.creds").write_text("another broker's")
    assert "exists already" in stack.command("enroll", "fresh", "--out", tmp_path, code=2).stderr


async def test_the_operators_credentials_are_enough_and_the_agent_works_at_once(
    stack, coder, tmp_path
):
    creds = ["--creds", stack.folder / "operator.creds", "--label", "team=blue", "--json"]
    (enrolled,) = json.loads(cli("enroll", "planner-far", *creds, cwd=tmp_path).stdout)
    assert enrolled == {"name": "planner-far", "credentials": "agents/planner-far.creds"}
    async with capneg.connect(tmp_path / enrolled["credentials"]) as planner:
        await planner.negotiate(coder.name, needing(planner))
    assert (await stack.records("planner-far"))[0].requester_labels == {"team": "blue"}


def test_an_agents_credentials_are_not_an_operators(stack):
    stack.command("enroll", "humble")
    refused = command("enroll", "friend", "--creds", stack.creds("humble"), code=2)
    assert "credentials of kind 'operator'" in refused.stderr
