"""What a holder sees when it calls a served function."""

from pathlib import Path
from typing import Annotated

import pytest

import capneg


async def refund(order: str, amount: float) -> str:
    """Give money back."""
    return f"{capneg.caller().name} refunded {amount} of {order}"


def count(up_to: int = 3):
    yield from range(up_to)


def read_file(path: Annotated[Path, capneg.READ]) -> str:
    return path.read_text()


def needing(*tools, **keys):
    return {"require": {"tools": list(tools)}, **keys}


async def test_serve_call_stream_and_list(stack, join, tmp_path):
    coder, planner = await join("coder"), await join("planner")
    await coder.serve([refund, count, read_file])
    (tmp_path / "a").write_text("hello")
    request = needing("refund", "count", "read_file")
    request["require"]["scope"] = {"read": [f"{tmp_path}/**"]}
    request["arguments"] = {"refund": {"amount": {"max": 100}, "order": "any"}}
    grant = await planner.negotiate(coder.name, request)

    answer = await grant.call("refund", {"order": "A-1", "amount": 20})
    assert answer == f"{planner.name} refunded 20.0 of A-1"
    assert [each async for each in grant.stream("count", {"up_to": 50})] == list(range(50))
    assert await grant.call("count") == [0, 1, 2]
    assert await grant.call("read_file", {"path": tmp_path / "a"}) == "hello"
    with pytest.raises(capneg.Denied, match="amount"):
        await grant.call("refund", {"order": "A-1", "amount": 101})

    tools = {tool.name: tool for tool in await grant.tools()}
    assert tools["refund"].description == "Give money back."
    assert tools["refund"].input_schema["properties"]["amount"]["maximum"] == 100
    assert {name: each.digest for name, each in tools.items()} == grant.decision.agreed.tool_digests
    assert [name for name, tool in tools.items() if tool.streams] == ["count"]

    await coder.close()
    calls = await stack.calls(coder.name)
    assert [call.denied for call in calls] == [None] * 4 + ["not_granted"]
    assert f"read:{tmp_path}/a" in calls[3].items


async def test_a_delegate_accepts_a_token_and_a_lease_calls(join):
    coder, lead, helper = await join("coder"), await join("planner-lead"), await join("planner")
    await coder.serve([refund, count])
    async with lead.lease(coder.name, needing("refund", "count")) as lease:
        assert [each async for each in lease.stream("count")] == await lease.call("count")
        part = await lead.delegate(lease.grant, helper.name, needing("count"))
        grant = await helper.accept(part.token)
        assert await grant.call("count", {"up_to": 1}) == [0]
        with pytest.raises(capneg.Denied, match="does not cover"):
            await grant.call("refund", {"order": "A-1", "amount": 1})
        for attempt in (part.call("count"), lead.accept(part.token)):
            with pytest.raises(capneg.Denied) as denial:
                await attempt
            assert denial.value.code == "wrong_holder"
