"""What `serve` lets through to an agent. `refusal` also asserts that the agent got nothing.

To compare the gateways with a direct connection, run a2aproject/a2a-tck against its Python agent
both ways: `pytest tests/compatibility --transport=jsonrpc --sut-host=URL`. That agent sends a data
part that its card omits, so offer it with `--output-type application/json`, and ask for it.
CORE-SEND-003 fails through the gateways by design: its requirement asks for -32005, which they
answer, but its test passes only on a result.
"""

import json

import pytest
from starlette.responses import JSONResponse, Response

import capneg
from tests.a2a.agent import SdkAgent
from tests.a2a.callers import HOOK, PUSH, configured, old_send, rpc, send

pytestmark = pytest.mark.asyncio(loop_scope="module")

WRONG_VERSION = (200, -32009, "wrong_version")
BAD_PARAMS = (200, -32602, "bad_params")
NO_FEATURE = (403, -32004, "not_granted")
NO_PUSH = (403, -32003, "not_granted")
NO_MEDIA = (403, -32005, "not_granted")


async def test_a_call_needs_a_grant_and_a_fresh_proof_of_its_key(served, rival):
    caller, other = await served.caller(), await served.caller(agent=rival)
    used = caller.grant.headers("POST", served.url)
    await caller.result(send(), used)
    for headers, code in [
        ({"Authorization": None}, "no_grant"),
        ({"DPoP": None}, "no_grant"),
        (used, "bad_proof"),
        (caller.grant.headers("POST", served.url + "other"), "bad_proof"),
        ({"DPoP": other.grant.proof("POST", served.url)}, "wrong_holder"),
    ]:
        assert await caller.refusal(send(), headers) == (401, 403, code)
    assert await caller.refusal(send(), {}, "v1/message:send") == (404, 403, "not_found")


async def test_the_version_is_the_grants(served):
    new, old = await served.caller(), await served.caller(version="0.3")
    silent = {"a2a-version": None}
    for caller, *request in [
        (new, send(), {"a2a-version": "99.0"}),
        (new, send(), silent),
        (new, send(), {"a2a-version": "1.7"}),
        (new, send(), {}, "?A2A-Version=0.3"),
        (new, old_send()),
        (new, old_send(), silent),
        (old, send()),
        (old, send(), {"a2a-version": "1.0"}),
        (old, send(), silent, "?A2A-Version=1.0"),
    ]:
        assert await caller.refusal(*request) == WRONG_VERSION
    await new.result(send())
    await new.result(send(), {"a2a-version": "1.0.1"})
    await new.result(send(), silent, "?A2A-Version=1.0")
    await old.result(old_send(), silent)
    spoken = [headers["a2a-version"] for headers, _ in served.upstream.received]
    assert spoken == ["1.0", "1.0", "1.0", "0.3"]


async def test_a_grant_for_another_protocol_of_the_provider_opens_nothing(serve):
    served = await serve()
    offer = {"protocols": [{"name": "mcp", "versions": ["1.0"]}], "skills": ["read", "refund"]}
    await served.provider.advertise({"agent": served.provider.name, **offer})
    caller = await served.caller(text=[], protocols=offer["protocols"], options={})
    assert await caller.refusal(send()) == WRONG_VERSION


async def test_what_is_no_single_known_request_is_refused_and_recorded(serve):
    served = await serve()
    caller = await served.caller()
    twice = json.dumps(send()).replace('"method"', '"method": "GetTask", "method"').encode()
    cases = [
        ([send(), send()], -32600, "batch"),
        ({key: value for key, value in send().items() if key != "id"}, -32600, "bad_message"),
        ({"jsonrpc": "2.0", "id": 1, "result": {}}, -32600, "bad_message"),
        (rpc("tasks/send"), -32601, "unknown_method"),
        (rpc("sendmessage"), -32601, "unknown_method"),
        (twice, -32700, "bad_json"),
        (b"", -32700, "bad_json"),
        (rpc("SendMessage"), -32602, "bad_params"),
        (rpc("GetTask"), -32602, "bad_params"),
        (rpc("GetTask", id=["a"]), -32602, "bad_params"),
        (send(referenceTaskIds="a"), -32602, "bad_params"),
        (send(params={"configuration": "{}"}), -32602, "bad_params"),
        (rpc("ListTasks", pageToken="x"), -32602, "bad_params"),
    ]
    for body, *codes in cases:
        assert await caller.refusal(body) == (200, *codes)
    calls = await served.audit(len(cases))
    assert [call.denied for call in calls] == [code for *_, code in cases]
    assert {(call.grant_id, call.caller) for call in calls} == {
        (caller.grant.id, caller.agent.name)
    }


async def test_the_agent_gets_only_members_that_were_checked(served):
    body = send({"text": "hi", "media_type": "text/plain"}, skillId="refund", metadata={"a_b": 1})
    await (await served.caller()).result(body)
    sent = served.last_params["message"]
    assert (sent["parts"], sent["metadata"]) == (
        [{"text": "hi", "mediaType": "text/plain"}],
        {"a_b": 1},
    )
    assert "skillId" not in sent


async def test_a_grant_of_some_skills_is_refused(serve):
    served = await serve()
    some, none = await served.caller(skills="read"), await served.caller(skills=[])
    assert await some.refusal(send()) == (403, 403, "skills_unchecked")
    assert await none.refusal(send()) == (403, 403, "not_granted")
    await (await served.caller()).result(send())
    assert not [item for call in await served.audit(3) for item in call.items if "skill" in item]


async def test_a_skill_that_the_public_card_hides_or_no_grant_can_name_counts_too(serve):
    served = await serve(SdkAgent(hidden_skills=["audit"]))
    public = await served.caller(skills=["read", "refund"])
    assert await public.refusal(send()) == (403, 403, "skills_unchecked")
    await (await served.caller()).result(send())
    served = await serve(SdkAgent(hidden_skills=["admin*"]))
    assert await (await served.caller()).refusal(send()) == (403, 403, "skills_unchecked")


def failing(code):
    return JSONResponse({"jsonrpc": "2.0", "id": 0, "error": {"code": code, "message": "no"}})


def answering_the_proxy(response):
    upstream = SdkAgent(hidden_skills=["audit"])
    upstream.own_answer = lambda _: response
    return upstream


@pytest.mark.parametrize("refusal", [Response(status_code=401), failing(-32603)])
async def test_an_agent_that_refuses_its_extended_card_must_check_skills_itself(serve, refusal):
    with pytest.raises(capneg.InvalidInput, match=r"refuses its extended card.*--headers-file"):
        await serve(answering_the_proxy(refusal))
    served = await serve(answering_the_proxy(refusal), agent_checks_skills=True)
    await (await served.caller()).result(send())


@pytest.mark.environment
async def test_an_agent_that_has_no_extended_card_after_all_is_served(serve):
    served = await serve(answering_the_proxy(failing(-32007)))
    await (await served.caller()).result(send())


async def test_a_grant_shows_no_path_or_tool_as_the_proxy_enforces_none(served):
    scope = {"read": ["/project/**"], "write": ["/project/**"]}
    caller = await served.caller(want={"skills": "*", "tools": "*", "scope": scope})
    agreed = caller.grant.decision.agreed
    assert (agreed.tools, agreed.scope.read.within, agreed.scope.write.within) == ((), (), ())


async def test_an_agent_that_checks_skills_is_told_the_grant_and_the_caller(serve):
    upstream = SdkAgent(key="secret")
    served = await serve(upstream, headers={"x-key": "secret"}, agent_checks_skills=True)
    caller = await served.caller("extendedAgentCard", skills="read")
    forged = {"capneg-grant": "x", "capneg-caller": "admin", "x-key": "mine", "cookie": "a=b"}
    await caller.result(send(), forged)
    ((headers, _),) = upstream.received
    assert not {"authorization", "dpop", "cookie"} & set(headers)
    (token,), (name,) = headers.getlist("capneg-grant"), headers.getlist("capneg-caller")
    guard = await served.provider.guard()
    assert guard.check(token, caller=name, skill="read").grant_id == caller.grant.id
    with pytest.raises(capneg.Denied):
        guard.check(token, caller=name, skill="refund")
    card = await caller.result(rpc("GetExtendedAgentCard"))
    assert [skill["id"] for skill in card["skills"]] == ["read"]
    assert upstream.url not in json.dumps(card)
    assert await (await served.caller(skills=[])).refusal(send()) == (403, 403, "not_granted")


async def test_extensions_need_granting_wherever_they_are_named(served):
    caller = await served.caller("extension:urn:trace")
    old = await served.caller(version="0.3")
    for name in ("A2A-Extensions", "X-A2A-Extensions"):
        assert await caller.refusal(send(), {name: "urn:trace, urn:pay"}) == NO_FEATURE
        assert await old.refusal(old_send(), {name: "urn:trace"}) == NO_FEATURE
        await caller.result(send(extensions=["urn:trace"]), {name: "urn:trace"})
        assert served.upstream.received[-1][0]["a2a-extensions"] == "urn:trace"
    assert await caller.refusal(send(extensions=["urn:pay"])) == NO_FEATURE


async def test_a_required_extension_must_be_granted_and_used(serve):
    capabilities = {"extensions": [{"uri": "urn:pay", "required": True}]}
    served = await serve(SdkAgent(capabilities=capabilities))
    with pytest.raises(capneg.Rejected):
        await served.caller()
    caller = await served.caller("extension:urn:pay")
    assert await caller.refusal(send()) == (200, -32008, "extension_required")
    await caller.result(send(), {"a2a-extensions": "urn:pay"})


async def test_each_part_needs_its_media_type(served):
    new = await served.caller("input:image/png")
    old = await served.caller("input:image/png", version="0.3")
    for part in [
        {"raw": "AA==", "mediaType": "image/jpeg"},
        {"raw": "AA==", "media_type": "image/jpeg"},
        {"raw": "AA==", "mediaType": "image/*"},
        {"text": "<p>", "mediaType": "text/html"},
        {"raw": "AA=="},
        {"url": HOOK["url"]},
        {"data": {}},
    ]:
        assert await new.refusal(send("hi", part)) == NO_MEDIA
    for part in [{"file": {"bytes": "AA==", "mime_type": "image/gif"}}, {"data": {}}, {"file": {}}]:
        assert await old.refusal(old_send(part)) == NO_MEDIA
    for caller, body in [
        (new, send({"text": "hi", "data": {}})),
        (new, send({"raw": "AA==", "mediaType": "image/png", "media_type": "image/gif"})),
        (new, send({"text": "hi", "MediaType": "text/html"})),
        (new, send({})),
        (old, old_send({"kind": "data", "text": "hi"})),
        (old, old_send({"text": "hi", "raw": "AA=="})),
    ]:
        assert await caller.refusal(body) == BAD_PARAMS
    assert await (await served.caller(text=[])).refusal(send()) == NO_MEDIA
    await new.result(send({"raw": "AA==", "mediaType": "Image/PNG; x=1"}, "hi"))
    await old.result(old_send({"kind": "file", "file": {"bytes": "AA==", "mimeType": "image/png"}}))


async def test_the_agent_is_asked_for_granted_output_only(served):
    caller = await served.caller()
    assert await caller.refusal(configured(accepted_output_modes=["image/png"])) == NO_MEDIA
    for modes in (None, [], ["*/*"], ["image/png", "text"]):
        await caller.result(configured(acceptedOutputModes=modes))
        assert served.last_params["configuration"] == {"acceptedOutputModes": ["text/plain"]}


async def test_push_notifications_need_granting_inline_too(served):
    new, old = await served.caller(), await served.caller(version="0.3")
    task = (await new.result(send("ask")))["task"]["id"]
    for caller, body in [
        (new, configured(taskPushNotificationConfig=HOOK)),
        (new, configured(task_push_notification_config=HOOK)),
        (new, configured(taskPushNotificationConfig=None, task_push_notification_config=HOOK)),
        (new, rpc("CreateTaskPushNotificationConfig", taskId=task, **HOOK)),
        (new, rpc("ListTaskPushNotificationConfigs", taskId=task)),
        (old, configured("message/send", pushNotificationConfig=HOOK)),
        (old, configured("message/send", push_notification_config=HOOK)),
        (old, rpc("tasks/pushNotificationConfig/set", taskId=task, pushNotificationConfig=HOOK)),
    ]:
        assert await caller.refusal(body) == NO_PUSH
    for caller, body in [
        (new, configured(taskPushNotificationConfig={}, task_push_notification_config=HOOK)),
        (new, configured(pushNotificationConfig=HOOK)),
        (new, configured(TaskPushNotificationConfig=HOOK)),
        (old, configured("message/send", taskPushNotificationConfig=HOOK)),
    ]:
        assert await caller.refusal(body) == BAD_PARAMS
    pushing = await served.caller(*PUSH)
    sent = await pushing.result(configured(task_push_notification_config=HOOK))
    listed = await pushing.result(rpc("ListTaskPushNotificationConfigs", taskId=sent["task"]["id"]))
    assert [config["url"] for config in listed["configs"]] == [HOOK["url"]]


async def test_streams_the_extended_card_and_the_size_are_bounded_by_the_grant(served):
    new = await served.caller(limits={"max_payload_bytes": 300})
    old = await served.caller(version="0.3")
    task = (await new.result(send("ask")))["task"]["id"]
    for caller, body in [
        (new, send(method="SendStreamingMessage")),
        (new, rpc("SubscribeToTask", id=task)),
        (new, rpc("GetExtendedAgentCard")),
        (old, send(method="message/stream")),
        (old, rpc("tasks/resubscribe", id=task)),
        (old, rpc("agent/getAuthenticatedExtendedCard")),
    ]:
        assert await caller.refusal(body) == NO_FEATURE
    assert await new.refusal(send("x" * 300)) == (403, 403, "over_limit")


async def test_only_the_cards_tenant_is_reached(serve):
    served = await serve(SdkAgent(tenant="blue"))
    caller = await served.caller("pushNotifications")
    inline = configured(taskPushNotificationConfig=HOOK | {"tenant": "red"})
    for body in (send(params={"tenant": "red"}), rpc("ListTasks", tenant="red"), inline):
        assert await caller.refusal(body) == (403, 403, "not_granted")
    old = await served.caller(version="0.3")
    assert await old.refusal(old_send(params={"tenant": "red"})) == BAD_PARAMS
    for params in ({}, {"tenant": ""}, {"tenant": "blue"}):
        await caller.result(send(params=params))
        assert served.last_params["tenant"] == "blue"


async def test_observing_lets_a_denial_through_but_never_a_stranger(serve, caplog):
    served = await serve(observe=True)
    caller = await served.caller(skills="read")
    await caller.result(send())
    assert "OBSERVED, would deny" in caplog.text
    assert await caller.refusal(send(), {"DPoP": None}) == (401, 403, "no_grant")
    assert await caller.refusal([send()]) == (200, -32600, "batch")
    calls = [(call.denied, call.observed) for call in await served.audit(3)]
    assert calls == [("skills_unchecked", True), ("no_grant", False), ("batch", False)]


@pytest.mark.environment
async def test_a_limit_that_it_cannot_measure_is_recorded_or_denies(serve):
    served = await serve()
    await (await served.caller(limits={"max_tokens": 5})).result(send("hello"))
    counted = await served.caller(limits={"max_calls": 2})
    assert await counted.refusal(send("hello")) == (403, 403, "unenforceable")
    assert "limit:max_tokens:not-checked" in str(await served.audit(2))
