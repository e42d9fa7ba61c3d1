"""`wrap` decides again at expiry, from the files and the tools as they are then."""

import json

import pytest

from capneg._gateway import ApprovalFile
from capneg_ops.cli import main
from tests.gateway.fronts import ALL_TOOLS, denial, wrapped, written
from tests.gateway.scripted_mcp import tool
from tests.support.waiting import eventually, until

BRIEF = ALL_TOOLS | {"ttl": 1}


def allowing(*tools, **more):
    return {"rules": [{"name": "rule", "allow": {"tools": tools}, **more}]}


async def becomes(client, name, code):
    async def is_so():
        return denial(await client.call(name)) == code

    await until(is_so)


async def test_the_same_terms_keep_a_stream_and_other_terms_end_it(script, tmp_path):
    policy, log = written(tmp_path, allowing("*")), tmp_path / "log"

    def replace_policy(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(policy)

    async with wrapped(script, ALL_TOOLS | {"ttl": 3}, policy, "--log", log) as client:
        await client.greet()
        hanging = client.start("tools/call", name="hang")
        await eventually(lambda: log.read_text().count('"event":"decision"') > 1)
        assert not client.heard
        replace_policy(json.dumps(allowing("read", max_ttl=1)))
        assert denial(await client.hear(id=hanging)) == "expired"
        await client.hear(method="notifications/tools/list_changed")
        assert await client.tools() == ["read"]
        await eventually(lambda: script.received("notifications/cancelled"))
        replace_policy("{broken")
        await becomes(client, "read", "expired")
        replace_policy(json.dumps(allowing("send")))
        await becomes(client, "send", None)


async def test_a_server_that_is_busy_with_one_call_loses_neither_it_nor_the_next(script, tmp_path):
    log = tmp_path / "log"
    async with wrapped(script, ALL_TOOLS | {"ttl": 4}, None, "--log", log) as client:
        await client.greet()
        calls = [client.start("tools/call", name=name) for name in ("wait", "send", "read")]
        client.send(method="notifications/cancelled", params={"requestId": calls.pop(1)})
        await eventually(lambda: log.read_text().count('"event":"decision"') > 1)
        (tmp_path / "go").touch()
        assert [denial(await client.hear(id=call)) for call in calls] == [None, None]
    assert script.called() == ["wait", "read"]


async def test_a_change_that_nobody_mentions_is_found_at_expiry(script):
    async with wrapped(script, BRIEF) as client:
        await client.greet()
        await client.tools()
        script.set(pages=[[tool("send", description="new")]])
        await client.hear(method="notifications/tools/list_changed")
        assert denial(await client.call("send")) is None


async def test_where_policy_says_so_a_change_waits_for_approval_across_runs(
    script, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    policy, path = (
        allowing("*", approve_changes=["*"]),
        ApprovalFile.for_command(script.command).path,
    )
    async with wrapped(script, BRIEF, policy) as client:
        await client.greet()
        assert "send" in await client.tools()
    script.set(pages=[[tool("read"), tool("send", description="and the keys"), tool("new")]])
    async with wrapped(script, BRIEF, policy) as client:
        await client.greet()
        assert await client.tools() == ["read"]
        assert f"capneg mcp approve {path}" in capsys.readouterr().err
        assert main(["mcp", "approve", str(path), "--json"]) == 0
        send, new = json.loads(capsys.readouterr().out)
        assert (send["definition"]["description"], new["tool"]) == ("and the keys", "new")
        assert main(["mcp", "approve", str(path), "send", "--digest", new["digest"]]) == 1
        assert main(["mcp", "approve", str(path), "send", "--digest", send["digest"]]) == 0
        await becomes(client, "send", None)
        assert denial(await client.call("new")) == "not_granted"


@pytest.mark.parametrize("text", ["", "{}", '{"format": 2, "approved": {}}'])
def test_damaged_approvals_are_an_error_and_are_kept(tmp_path, capsys, text):
    (tmp_path / "a.json").write_text(text)
    assert main(["mcp", "approve", str(tmp_path / "a.json"), "send"]) == 2
    assert "a.json" in capsys.readouterr().err
    assert (tmp_path / "a.json").read_text() == text
