"""Work outlives renewals and deploys, and ends with a revocation."""

import asyncio
import contextlib

import pytest
from starlette.responses import StreamingResponse

from capneg._gateway import connect_a2a
from capneg._gateway.a2a import replicas
from capneg_schemas.documents import Request, convert
from tests.a2a.agent import ANY_PORT, SdkAgent, skill
from tests.a2a.callers import HOOK, PUSH, TEXT, Caller, code_of, events_of, rpc, send
from tests.conftest import POLICY
from tests.support.processes import CAPNEG, background
from tests.support.waiting import eventually, take, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

STREAM = {"1.0": "SendStreamingMessage", "0.3": "message/stream"}
NEW = {"a2a-version": "1.0"}


@contextlib.asynccontextmanager
async def streaming(http, url, version, text="count"):
    body = send({"kind": "text", "text": text}, method=STREAM[version])
    async with (
        http.stream("POST", url, json=body, headers={"a2a-version": version}) as response,
        contextlib.aclosing(events_of(response)) as events,
    ):
        yield events


def check_counted(events, upstream):
    """One task, each number once and in order, and the end."""
    assert not [event for event in events if "error" in event]
    results = [event["result"] for event in events]
    bare = [each if "kind" in each else next(iter(each.values())) for each in results]
    parts = [part["text"] for each in bare for part in each.get("artifact", {}).get("parts", ())]
    assert parts == list(map(str, range(upstream.echo.counted)))
    assert sum("id" in each for each in bare) == 1
    assert bare[-1]["status"]["state"].lower().endswith("completed")


async def collected(events):
    return [event async for event in events]


async def renewed(agent, provider, times):
    """Wait until one lease has been renewed that often, and return its last grant's id."""
    counts = {}
    async with asyncio.timeout(120), contextlib.aclosing(agent.events()) as events:
        async for event in events:
            if event.type == "renewed" and event.provider == provider.name:
                counts[event.grant_id] = counts.get(event.renews, 0) + 1
                if counts[event.grant_id] == times:
                    return event.grant_id
    raise AssertionError


def leasing(planner, served, *features, ttl=900):
    request = {
        "agent": planner.name,
        "protocols": [{"name": "a2a", "versions": ["1.0"]}],
        "options": {"transport": ["JSONRPC"]},
        "want": {"skills": "*", "features": [*TEXT, "streaming", *features]},
        "ttl": ttl,
    }
    return planner.lease(served.provider.name, request)


@pytest.mark.environment
async def test_streams_calls_and_webhooks_outlive_ten_renewals(serve, connect, http, planner):
    served = await serve()
    url = await connect(served, "streaming", ttl=4)
    async with leasing(planner, served, *PUSH, ttl=4) as lease:
        caller = Caller(http, served, planner, lease.grant)
        hook = {"configuration": {"taskPushNotificationConfig": HOOK}}
        hooked = (await caller.result(send("ask", params=hook)))["task"]["id"]
        blocking = [
            asyncio.create_task(http.post(url, json=send("hold"), headers=NEW, timeout=150)),
            asyncio.create_task(
                http.request(**caller.request(send("hold")), timeout=150),
            ),
        ]
        async with (
            streaming(http, url, "0.3") as through_connect,
            caller.stream(send("hold", method=STREAM["1.0"])) as direct,
        ):
            reading = asyncio.gather(collected(through_connect), collected(direct))
            await renewed(planner, served.provider, 10)
            served.upstream.echo.release.set()
            counted, held = await reading
        assert await served.upstream.webhooks.get_info_for_dispatch(hooked)
    check_counted(counted, served.upstream)
    assert "echo: hold" in str(held)
    assert all("echo: hold" in each.text for each in await asyncio.gather(*blocking))


@pytest.mark.environment
@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_a_stream_and_calls_go_on_through_a_rolling_deploy(
    serve, connect, http, later, version
):
    agent = SdkAgent()
    replica = await (first := await serve(agent)).replica(later)
    await first.stop()
    url, replies = await connect(replica, "streaming"), []

    async def keep_calling():
        while not agent.echo.release.is_set():
            for body in (send(), rpc("ListTasks", pageSize=1)):
                replies.append((await http.post(url, json=body, headers=NEW)).json())
            await asyncio.sleep(0.05)

    async with streaming(http, url, version) as events:
        reading, calling = map(asyncio.create_task, (collected(events), keep_calling()))
        for _ in range(3):
            replica, old = await replica.replica(later), replica
            await old.stop()
            due = agent.echo.counted + 30
            await eventually(lambda due=due: agent.echo.counted > due)
        agent.echo.release.set()
        check_counted(await reading, agent)
    await calling
    assert [reply for reply in replies if "result" not in reply] == []


@pytest.mark.environment
@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_a_task_that_ends_between_two_replicas_still_ends_its_stream(
    serve, connect, http, version, monkeypatch
):
    monkeypatch.setattr("capneg._gateway.a2a.replicas.NEXT_GRANT_SECONDS", 20)
    served = await serve()
    url = await connect(served, "streaming")
    async with streaming(http, url, version) as events:
        begun = await take(events, 4)
        await served.running.aclose()
        due = served.upstream.echo.counted + 2
        await eventually(lambda: served.upstream.echo.counted > due)
        served.upstream.echo.release.set()
        await served.start()
        check_counted(begun + await collected(events), served.upstream)


@pytest.mark.environment
@pytest.mark.parametrize("ending", ["terminate", "kill"])
async def test_a_stream_outlives_the_command_that_carried_it(
    stack, planner, http, later, tmp_path, ending
):
    (provider,), agent = await stack.enrol("coder"), SdkAgent()
    await agent.start()
    later.push_async_callback(agent.stop)

    async def replica(log):
        flags = "--creds", stack.creds(provider), "--upstream", agent.url, "--drain", 1
        process = later.enter_context(background([CAPNEG, "a2a", "serve", *flags], log))
        await eventually(lambda: "http://" in log.read_text())
        return process

    old = await replica(tmp_path / "old.log")
    asked = {"agent": planner.name, "want": {"skills": "*", "features": ["streaming"]}}
    front = connect_a2a(planner, provider, convert(asked, Request, "request"), ANY_PORT)
    async with front as url, streaming(http, url, "1.0") as events:
        begun = await take(events, 4)
        await replica(tmp_path / "new.log")
        getattr(old, ending)()
        await eventually(lambda: old.poll() is not None)
        due = agent.echo.counted + 30
        await eventually(lambda: agent.echo.counted > due)
        agent.echo.release.set()
        check_counted(begun + await collected(events), agent)
    assert "Traceback" not in (tmp_path / "old.log").read_text()


@pytest.mark.environment
async def test_connect_closes_the_client_of_a_replica_that_is_gone_but_not_under_a_call(
    serve, connect, http, later, monkeypatch
):
    clients = set()

    class Noted(replicas.HttpClient):
        def __init__(self, url):
            super().__init__(url)
            clients.add(self)

        async def aclose(self):
            clients.remove(self)
            await super().aclose()

    monkeypatch.setattr(replicas, "HttpClient", Noted)
    old = await (first := await serve()).replica(later)
    await first.stop()
    url = await connect(old)
    holding = asyncio.create_task(http.post(url, json=send("hold"), headers=NEW))
    await eventually(lambda: old.upstream.received)
    new = await old.replica(later)
    draining = asyncio.create_task(old.drain(600))
    await eventually(lambda: old.listener.is_draining)
    assert "result" in (await http.post(url, json=send(), headers=NEW)).json()
    old.upstream.echo.release.set()
    assert "echo: hold" in (await holding).text
    await draining
    await eventually(lambda: [str(each.url) for each in clients] == [new.url])


@pytest.mark.environment
async def test_a_deploy_that_rewords_the_card_and_adds_a_skill_fails_no_call(
    serve, connect, http, later
):
    old = await (first := await serve()).replica(later)
    await first.stop()
    url = await connect(old)
    skills = [skill("read") | {"description": "Reads."}, skill("refund"), skill("wire")]
    agent = SdkAgent(description="Reworded.", version="2.2", skills=skills)
    await agent.start()
    later.push_async_callback(agent.stop)

    async def call():
        assert "result" in (await http.post(url, json=send(), headers=NEW)).json()

    await old.replica(later, agent)
    await call()
    await old.stop()
    await call()
    assert len(old.upstream.received) == len(agent.received) == 1


@pytest.mark.environment
async def test_a_replica_that_drains_gets_new_tasks_only_while_there_is_no_other(
    serve, connect, http, later
):
    old = await (first := await serve()).replica(later)
    await first.stop()
    url = await connect(old)
    holding = asyncio.create_task(http.post(url, json=send("hold"), headers=NEW))
    await eventually(lambda: old.upstream.received)
    draining = asyncio.create_task(old.drain(600))
    await eventually(lambda: old.listener.is_draining)
    assert "result" in (await http.post(url, json=send(), headers=NEW)).json()
    await (agent := SdkAgent()).start()
    later.push_async_callback(agent.stop)
    await old.replica(later, agent)
    assert "result" in (await http.post(url, json=send(), headers=NEW)).json()
    assert (len(old.upstream.received), len(agent.received)) == (2, 1)
    old.upstream.echo.release.set()
    assert "echo: hold" in (await holding).text
    await draining


@pytest.mark.environment
async def test_a_message_that_the_agent_has_received_is_never_sent_again(
    serve, connect, http, later
):
    old = await (first := await serve()).replica(later)
    url = await connect(old)
    holding = asyncio.create_task(http.post(url, json=send("hold"), headers=NEW))
    await eventually(lambda: old.upstream.received)
    await (first if first.listener._calls else old).stop()
    assert code_of((await holding).json()) == "upstream"
    assert len(old.upstream.received) == 1


@pytest.mark.environment
async def test_connect_keeps_trying_while_there_is_no_agreement(stack, serve, connect, http, later):
    served = await serve()
    url = await connect(served)
    rule = {"name": "not now", "match": {"provider": served.provider.name}}
    later.push_async_callback(asyncio.to_thread, stack.set_policy, POLICY)

    async def is_answered(expected):
        reply = (await http.post(url, json=send(), headers=NEW)).json()
        return ("result" in reply) == expected

    for rules in ([rule | {"min_versions": {"a2a": "2.0"}}], []):
        await asyncio.to_thread(stack.set_policy, {"rules": POLICY["rules"] + rules})
        await until(lambda rules=rules: is_answered(not rules))


@pytest.mark.environment
async def test_revoking_a_later_grant_of_the_lease_ends_a_stream_and_its_task(
    serve, connect, http, planner
):
    served = await serve(SdkAgent(["1.0"]))
    url = await connect(served, "streaming", ttl=4)
    async with streaming(http, url, "1.0", "hold") as events:
        task = (await anext(events))["result"]["task"]["id"]
        await served.provider.revoke(await renewed(planner, served.provider, 3))
        *_, last = await collected(events)
    assert code_of(last) == "revoked"
    await eventually(lambda: served.upstream.echo.cancelled == [task])


async def test_the_providers_revocation_cancels_that_leases_running_tasks_alone(served):
    served.upstream.echo.cancelled.clear()
    at_once = {"configuration": {"returnImmediately": True}}
    given_up, _, revoked = callers = [await served.caller() for _ in range(3)]
    await revoked.result(send("ask"))
    tasks = [(await each.result(send("hold", params=at_once)))["task"]["id"] for each in callers]
    await given_up.agent.revoke(given_up.grant)
    await served.provider.revoke(revoked.grant.id)
    await eventually(lambda: tasks[-1] in served.upstream.echo.cancelled)
    assert served.upstream.echo.cancelled == tasks[-1:]


@pytest.mark.environment
async def test_a_stream_ends_with_a_renewal_that_lacks_its_feature(serve, http, planner):
    served = await serve()
    async with leasing(planner, served) as lease:
        served.upstream.answer = lambda _: StreamingResponse(
            never_ending(), media_type="text/event-stream"
        )
        caller = Caller(http, served, planner, lease.grant)
        async with caller.stream(send(method=STREAM["1.0"])) as events:
            await anext(events)
            offer = {
                "agent": served.provider.name,
                "protocols": [{"name": "a2a", "versions": ["1.0"]}],
                "options": {"transport": ["JSONRPC"]},
                "skills": ["read", "refund"],
                "features": TEXT,
            }
            await served.provider.advertise(offer)
            (last,) = await collected(events)
        assert code_of(last) == "revoked"
        assert not (await lease.current()).decision.allows(feature="streaming")


async def never_ending():
    yield 'data: {"jsonrpc": "2.0", "id": 7, "result": {"message": {}}}\n\n'
    await asyncio.Future()
