"""A program serves tools through its sidecar, and Python agents call them."""

import asyncio

import pytest

import capneg
from capneg._gateway.sidecar import call_queue, declared
from tests.support.instances import fleet_of
from tests.support.waiting import PATIENCE


def tool(name, properties=None, **more):
    schema = {"type": "object", "properties": properties or {}}
    return {"name": name, "input_schema": schema, **more}


async def taken(coder):
    return (await coder.post("take", wait=PATIENCE - 1))["call"]


async def test_the_program_gets_only_calls_that_are_granted_and_fit(sidecar, planner, tmp_path):
    coder = await sidecar("coder")
    assert (await coder.post("take", 400))["code"] == "not_serving"
    properties = {
        "source": {},
        "edits": {"type": "array", "items": {"properties": {"target": {"type": "string"}}}},
        "lines": {"type": "integer", "default": 10},
        "tags": {"uniqueItems": True},
    }
    copy = tool("copy", properties, paths={"source": "read", "edits.target": "write"})
    await coder.post("serve", tools=[copy, tool("other")])
    scope = {"read": [f"{tmp_path}/in/**"], "write": [f"{tmp_path}/out/**"]}
    request = {
        "require": {"tools": ["copy"], "scope": scope},
        "budgets": [{"tool": "copy", "calls": 2}],
    }
    grant = await planner.negotiate(coder.name, request)
    good = {"source": f"{tmp_path}/in/a", "edits": [{"target": f"{tmp_path}/out/a"}]}
    for kind, change in [
        (capneg.Denied, {"source": f"{tmp_path}/out/a"}),
        (capneg.Denied, {"source": [good["source"], f"{tmp_path}/a"]}),
        (capneg.Denied, {"edits": [{"target": good["source"]}]}),
        (capneg.InvalidInput, {"edits": [{"TARGET": good["source"]}]}),
        (capneg.Denied, {"edits": [[{"target": good["source"]}]]}),
        (capneg.Denied, {"source": 5}),
        (capneg.InvalidInput, {"lines": "5"}),
        (capneg.InvalidInput, {"unlisted": 1}),
        (capneg.InvalidInput, {"tags": [{"a": 1}, {"a": 1.0}]}),
        (capneg.InvalidInput, {"tags": list(range(declared.MAX_VALUES))}),
    ]:
        with pytest.raises(kind):
            await grant.call("copy", good | change, timeout=PATIENCE)
    with pytest.raises(capneg.Denied):
        await grant.call("other")
    assert await coder.post("take", wait=0) == {"call": None}

    good["tags"] = [1, True]
    calling = asyncio.create_task(grant.call("copy", good))
    call = await taken(coder)
    assert (call["tool"], call["caller"], call["token"]) == ("copy", planner.name, grant.token)
    assert call["arguments"] == good | {"lines": 10}
    await coder.post("yield", 400, call=call["id"], item=1)
    await coder.post("reply", 400, call=call["id"], result=1, error="both")
    await coder.post("reply", call=call["id"], result={"copied": 1})
    assert await calling == {"copied": 1}
    assert (await coder.post("reply", 403, call=call["id"]))["code"] == "call_ended"

    calling = asyncio.create_task(grant.call("copy", good))
    await coder.post("reply", call=(await taken(coder))["id"], error="the disk is full")
    with pytest.raises(capneg.CallFailed, match="the disk is full"):
        await calling
    with pytest.raises(capneg.Denied, match="budget"):
        await grant.call("copy", good)


async def test_the_program_streams_and_hears_of_cancellation_and_revocation(sidecar, planner):
    coder = await sidecar("coder")
    await coder.post("serve", tools=[tool("tail", streams=True)])
    grant = await planner.negotiate(coder.name, {"require": {"tools": ["tail"]}})

    async def read():
        return [each async for each in grant.stream("tail")]

    reading = asyncio.create_task(read())
    call = (await taken(coder))["id"]
    for item in ("a", None, "c"):
        await coder.post("yield", call=call, item=item)
    await coder.post("reply", call=call)
    assert await reading == ["a", None, "c"]

    for is_revoked in (False, True):
        reading = asyncio.create_task(read())
        call = (await taken(coder))["id"]
        assert await coder.post("watch", call=call, wait=0) == {"ended": False}
        await planner.revoke(grant) if is_revoked else reading.cancel()
        assert await coder.post("watch", call=call) == {"ended": True}
        assert (await coder.post("yield", 403, call=call, item=1))["code"] == "call_ended"
    with pytest.raises(capneg.Denied, match="revoked"):
        await reading


async def test_calls_do_not_wait_for_a_program_that_has_gone(sidecar, planner, monkeypatch):
    monkeypatch.setattr(call_queue, "ABSENT_SECONDS", 0.05)
    monkeypatch.setattr(call_queue, "SILENT_SECONDS", 0.05)
    coder = await sidecar("coder")
    await coder.post("serve", tools=[tool("work")])
    taking = asyncio.create_task(taken(coder))
    grant = await planner.negotiate(coder.name, {"require": {"tools": ["work"]}})
    await grant.tools()
    with pytest.raises(capneg.CallFailed, match="did not answer"):
        await grant.call("work")
    await coder.post("reply", 403, call=(await taking)["id"])
    monkeypatch.setattr(call_queue, "ABSENT_SECONDS", 0)
    with pytest.raises(capneg.Unavailable, match="not taking calls"):
        await grant.call("work", timeout=0.5)


async def test_a_declaration_that_cannot_be_enforced_is_refused(sidecar):
    coder = await sidecar("coder")
    for cause, tools in {
        '"type": "object"': [{"name": "a", "input_schema": {}}],
        "not a JSON Schema": [tool("a", {"b": {"type": "text"}})],
        "nothing is fetched": [tool("a", {"b": {"$ref": "other.json"}})],
        "paths.file": [tool("a", {"path": {}}, paths={"file": "read"})],
        "in `paths`": [tool("a", {"path": {"x-capneg-read": True}})],
        "'#/nope'": [tool("a", {"b": {"$ref": "#/nope"}})],
        "cannot be read": [tool("a", {"b": {"pattern": "("}})],
        "`$schema`": [{"name": "a", "input_schema": {"type": "object", "$schema": "http://[x"}}],
        "two are named": [tool("a"), tool("a")],
        "from 1 to": [],
    }.items():
        assert cause in (await coder.post("serve", 400, tools=tools))["message"]


async def test_an_instances_call_passes_authorize_as_it_was_taken(stack, sidecar, tmp_path):
    coder = await sidecar("coder")
    await coder.post("serve", tools=[tool("t")])
    async with fleet_of(stack, tmp_path) as fleet:
        pod = await fleet.join(await fleet.agent("planner"))
        grant = await pod.negotiate(coder.name, {"require": {"tools": ["t"]}})
        calling = asyncio.create_task(grant.call("t"))
        work = await taken(coder)
        assert work["caller"] == pod.address
        await coder.post("authorize", token=work["token"], caller=work["caller"], tool="t")
        await coder.post("reply", call=work["id"], result=1)
        assert await calling == 1
