"""A webhook lasts as long as its holder has a grant for it. No test's agent ever calls one."""

import asyncio
import os
import signal
import time

import pytest
from starlette.responses import Response

from capneg._gateway.a2a import work
from tests.a2a.agent import SdkAgent
from tests.a2a.callers import HOOK, PUSH, TEXT, code_of, configured, old_send, rpc, send
from tests.a2a.conftest import joined
from tests.conftest import POLICY
from tests.faults.clocks import Clock
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.asyncio(loop_scope="module")


def setting(version, task):
    if version == "1.0":
        return rpc("CreateTaskPushNotificationConfig", taskId=task, id="second", **HOOK)
    config = HOOK | {"id": "second"}
    return rpc("tasks/pushNotificationConfig/set", taskId=task, pushNotificationConfig=config)


async def hooked(caller):
    """A new task, with a webhook from its message."""
    if caller.grant.decision.agreed.protocol.version == "1.0":
        hook = {"configuration": {"taskPushNotificationConfig": HOOK}}
        task = (await caller.result(send("ask", params=hook)))["task"]["id"]
    else:
        hook = {"configuration": {"pushNotificationConfig": HOOK}}
        task = (await caller.result(old_send("ask", params=hook)))["id"]
    assert await count(caller.served, task) == 1
    return task


async def count(served, task):
    return len(await served.upstream.webhooks.get_info_for_dispatch(task))


async def until_deleted(served, task):
    async def is_deleted():
        return not await count(served, task)

    await until(is_deleted)


async def test_a_webhook_needs_every_type_that_the_agent_could_post(served):
    caller = await served.caller("pushNotifications")
    task = (await caller.result(send("ask")))["task"]["id"]
    for body in (configured(taskPushNotificationConfig=HOOK), setting("1.0", task)):
        assert await caller.refusal(body) == (403, -32003, "not_granted")
        assert "needs output:image/png" in (await caller.post(body)).text


@pytest.mark.environment
async def test_a_clock_that_is_ahead_for_a_while_deletes_no_webhook(serve, caplog):
    clock = Clock()
    with clock.applied():
        served = await serve()
    caller, other = await served.caller(*PUSH), await served.caller(*PUSH)
    kept, revoked = await hooked(caller), await hooked(other)
    with clock.wrong_by(30 * 86400):
        await eventually(lambda: "events are held up" in caplog.text)
        await other.agent.revoke(other.grant)
    await until_deleted(served, revoked)
    assert await count(served, kept) == 1


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_revoking_deletes_that_grants_webhooks_alone(serve, version):
    served = await serve(SdkAgent([version]))
    caller, other = [await served.caller(*PUSH, version=version) for _ in range(2)]
    kept, inline = await hooked(other), await hooked(caller)
    begun = await caller.result(send("ask") if version == "1.0" else old_send("ask"))
    later = begun.get("task", begun)["id"]
    for task in (inline, later):
        await caller.result(setting(version, task))
    await caller.agent.revoke(caller.grant)
    for task in (inline, later):
        await until_deleted(served, task)
    assert await count(served, kept) == 1


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_revoking_spares_what_a_live_grant_set_on_the_same_task(served, version):
    first, second = [await served.caller(*PUSH, version=version) for _ in range(2)]
    task = await hooked(first)
    await second.result(setting(version, task))

    async def left():
        configs = await served.upstream.webhooks.get_info_for_dispatch(task)
        return len(configs) < 2 and [[config.id for config in configs]]

    await first.agent.revoke(first.grant)
    assert await until(left) == [["second"]]
    await second.agent.revoke(second.grant)
    await until_deleted(served, task)


@pytest.mark.environment
async def test_after_a_change_of_policy_only_a_renewed_grant_keeps_its_webhooks(
    stack, serve, connect, http, rival, monkeypatch
):
    monkeypatch.setattr(work, "RENEWAL_SECONDS", 2)
    served = await serve()
    url = await connect(served, *TEXT, *PUSH)
    body = send("ask", params={"configuration": {"taskPushNotificationConfig": HOOK}})
    reply = await http.post(url, json=body, headers={"a2a-version": "1.0"})
    leased = reply.json()["result"]["task"]["id"]
    lapsed = await hooked(await served.caller(*PUSH, agent=rival))
    shorter = {"name": "short", "match": {"provider": served.provider.name}, "max_ttl": 120}
    await asyncio.to_thread(stack.set_policy, {"rules": [*POLICY["rules"], shorter]})
    await until_deleted(served, lapsed)
    # Deletions go in order, so once a later one is done, none is still to come.
    marker = await hooked(last := await served.caller(*PUSH, agent=rival))
    await rival.revoke(last.grant)
    await until_deleted(served, marker)
    assert await count(served, leased) == 1


def blocking_message(version):
    if version == "1.0":
        return send("hold", params={"configuration": {"taskPushNotificationConfig": HOOK}})
    return old_send("hold", params={"configuration": {"pushNotificationConfig": HOOK}})


async def polled_task(served):
    await eventually(lambda: "id" in served.last_params if served.upstream.received else None)
    return served.last_params["id"]


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_revoking_deletes_the_webhook_of_a_message_that_still_blocks(served, version):
    caller = await served.caller(*PUSH, version=version)
    waiting = asyncio.create_task(caller.post(blocking_message(version)))
    task = await polled_task(served)
    assert await count(served, task) == 1
    await caller.agent.revoke(caller.grant)
    assert code_of((await waiting).json()) == "revoked"
    await until_deleted(served, task)


@pytest.mark.environment
@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_a_blocking_message_with_a_webhook_still_gets_its_finished_task(served, version):
    caller = await served.caller(*PUSH, version=version)
    waiting = asyncio.create_task(caller.result(blocking_message(version)))
    await polled_task(served)
    served.upstream.echo.release.set()
    task = (await waiting)["task"] if version == "1.0" else await waiting
    assert task["status"]["state"].lower().endswith("completed")
    assert task["artifacts"][0]["parts"][0]["text"] == "echo: hold"


async def test_a_delegates_webhook_ends_with_the_parent_grant(stack, later, served, http, rival):
    lead = await joined(stack, later, "planner-lead")
    parent = (await served.caller(*PUSH, agent=lead)).grant
    wish = {"want": {"skills": "*", "features": [*TEXT, *PUSH]}}
    child = await lead.delegate(parent, rival.name, wish)
    headers = {"Authorization": f"DPoP {child.token}", "a2a-version": "1.0"}
    headers["DPoP"] = rival.proof(child.token, "POST", served.url)
    body = configured(taskPushNotificationConfig=HOOK)
    task = (await http.post(served.url, json=body, headers=headers)).json()["result"]["task"]["id"]
    assert await count(served, task) == 1
    await lead.revoke(parent)
    await until_deleted(served, task)


@pytest.mark.environment
async def test_at_expiry_only_a_grant_that_covers_a_webhook_keeps_it(serve, rival):
    served = await serve()
    renewed = await hooked(await served.caller(*PUSH, ttl=3))
    lapsed = await hooked(await served.caller(*PUSH, ttl=4, agent=rival))
    renewal = await served.caller(*PUSH)
    await served.caller("pushNotifications", agent=rival)
    await until_deleted(served, lapsed)
    assert await count(served, renewed) == 1
    await renewal.agent.revoke(renewal.grant)
    await until_deleted(served, renewed)


@pytest.mark.environment
async def test_deleting_waits_for_an_agent_that_fails(serve):
    served, asked = await serve(), []
    caller = await served.caller(*PUSH)
    task = await hooked(caller)
    served.upstream.own_answer = lambda body: asked.append(body) or Response(status_code=503)
    await caller.agent.revoke(caller.grant)
    await eventually(lambda: asked)
    served.upstream.own_answer = None
    await until_deleted(served, task)


@pytest.mark.environment
async def test_past_the_bound_the_oldest_task_loses_its_webhooks(served, monkeypatch):
    monkeypatch.setattr(work, "MOST_OF_ONE_LEASE", 1)
    caller = await served.caller(*PUSH)
    first, second = await hooked(caller), await hooked(caller)
    await until_deleted(served, first)
    assert await count(served, second) == 1


@pytest.mark.environment
@pytest.mark.parametrize("is_revoked_first", [False, True])
async def test_a_webhook_from_before_a_restart_ends_with_its_grant(serve, is_revoked_first):
    served = await serve()
    caller, other = await served.caller(*PUSH), await served.caller(*PUSH)
    task, kept = await hooked(caller), await hooked(other)
    await served.running.aclose()
    if not is_revoked_first:
        await served.start()
    await caller.agent.revoke(caller.grant)
    if is_revoked_first:
        await served.start()
    await until_deleted(served, task)
    assert await count(served, kept) == 1


@pytest.mark.environment
async def test_a_replica_spares_the_live_webhooks_of_another_and_takes_them_over(serve, later):
    served = await serve()
    replica = await served.replica(later)
    first, second = await served.caller(*PUSH), await replica.caller(*PUSH)
    task = await hooked(first)
    await second.result(setting("1.0", task))
    await replica.stop()
    await first.agent.revoke(first.grant)

    async def left():
        configs = await served.upstream.webhooks.get_info_for_dispatch(task)
        return len(configs) < 2 and [[config.id for config in configs]]

    assert await until(left) == [["second"]]
    await second.agent.revoke(second.grant)
    await until_deleted(served, task)


@pytest.mark.environment
async def test_a_replica_that_starts_after_its_grant_has_expired_finds_a_webhooks_heir(
    serve, rival
):
    served = await serve()
    first, last = await served.caller(*PUSH, ttl=3), await served.caller(*PUSH, ttl=3, agent=rival)
    inherited, lapsed = await hooked(first), await hooked(last)
    heir = await served.caller(*PUSH)
    await served.running.aclose()
    await eventually(lambda: time.time() > last.grant.expires_at + 1)
    await served.start()
    await until_deleted(served, lapsed)
    assert await count(served, inherited) == 1
    await heir.agent.revoke(heir.grant)
    await until_deleted(served, inherited)


@pytest.mark.environment
async def test_a_broker_that_is_away_costs_no_webhook_and_no_task(stack, serve):
    served = await serve()
    caller = await served.caller(*PUSH)
    task = await hooked(caller)
    workers = stack.info["pids"]["workers"]
    for pid in workers:
        os.kill(pid, signal.SIGSTOP)
    try:
        response = await caller.post(send("meanwhile"))
        assert (response.status_code, code_of(response.json())) == (503, "unconfirmed")
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGCONT)

    async def has_both():
        reply = (await caller.post(rpc("ListTasks"))).json()
        return reply.get("result", {}).get("totalSize") == 2

    await until(has_both)
    assert await count(served, task) == 1
    await caller.agent.revoke(caller.grant)
    await until_deleted(served, task)
