"""A caller gets only the media types of its grant, wherever a reply holds a part."""

import json

import pytest
from a2a.compat.v0_3.types import Task as OldTask
from starlette.responses import JSONResponse, Response

from tests.a2a.agent import SdkAgent
from tests.a2a.callers import HOOK, configured, old_send, rpc, send

pytestmark = pytest.mark.asyncio(loop_scope="module")

PICTURE = {"raw": "SECRET", "mediaType": "image/png"}
PARTS = [
    PICTURE,
    {"url": "SECRET", "media_type": "Image/PNG; a=b"},
    {"text": "SECRET", "mediaType": "text/html"},
    {"text": "hi", "data": "SECRET"},
    {"data": {"a": "SECRET"}},
    {"raw": "SECRET"},
    {"kind": "file", "file": {"bytes": "SECRET", "mime_type": "image/png"}},
    {"unknown": "SECRET"},
    "SECRET",
]


def answer(served, result):
    served.upstream.answer = lambda _: JSONResponse({"jsonrpc": "2.0", "id": 7, "result": result})


def said(*parts, role="ROLE_AGENT"):
    return {"role": role, "parts": [{"text": "kept"}, *parts]}


async def test_a_note_replaces_each_part_that_is_not_granted(served):
    caller, held = await served.caller(), said(*PARTS)
    task = (await caller.result(send()))["task"]["id"]
    forms = [{"status": {"message": held}}, {"artifacts": [held]}, {"history": [held]}]
    for body, result in [
        (send(), {"message": held}),
        (send(), {"message": held | {"role": "ROLE_USER"}}),
        (send(), held),
        (send(), {"status_update": forms[0]}),
        (send(), {"artifactUpdate": {"artifact": held}}),
        *((send(), {"task": form}) for form in forms),
        *((rpc(method, id=task), forms[1]) for method in ("GetTask", "CancelTask")),
        (rpc("ListTasks"), {"tasks": [{"id": task, **forms[1]}]}),
    ]:
        answer(served, result)
        got = json.dumps(await caller.result(body))
        assert (got.count("SECRET"), got.count("kept"), got.count("withheld")) == (0, 1, len(PARTS))


async def test_what_is_granted_or_the_callers_own_comes_unchanged(served):
    lookalike = {"text": "hi", "metadata": {"message": said({"data": 1})}}
    task = {"artifacts": [said(PICTURE, lookalike)], "history": [said({"data": 1}, role="user")]}
    answer(served, {"task": task})
    assert await (await served.caller("output:image/png")).result(send()) == {"task": task}


@pytest.mark.environment
async def test_a_client_of_the_old_version_can_read_the_note(served):
    artifact = {"artifactId": "a", "parts": [{"kind": "data", "data": {}}]}
    task = {"kind": "task", "id": "old", "contextId": "old", "status": {"state": "completed"}}
    answer(served, task | {"artifacts": [artifact]})
    got = OldTask.model_validate(await (await served.caller(version="0.3")).result(old_send()))
    assert "'output:application/json'" in got.artifacts[0].parts[0].root.text


@pytest.mark.parametrize("observe", [False, True])
async def test_a_stream_goes_on_and_is_recorded_once(serve, observe):
    served = await serve(observe=observe)
    event = json.dumps({"jsonrpc": "2.0", "id": 7, "result": {"message": said(PICTURE)}})
    text = f"data: {event}\n\n" * 3
    served.upstream.answer = lambda _: Response(text, media_type="text/event-stream")
    caller = await served.caller("streaming")
    async with caller.stream(send(method="SendStreamingMessage")) as events:
        assert ["SECRET" in json.dumps(each) async for each in events] == [observe] * 3
    calls = [(call.denied, call.observed) for call in await served.audit(2)]
    assert calls == [(None, False), ("not_granted", observe)]


@pytest.mark.environment
async def test_a_type_that_the_card_omits_can_be_offered(serve):
    served = await serve(output_types=["application/json"])
    answer(served, result := {"message": said({"data": {}})})
    assert await (await served.caller("output:application/json")).result(send()) == result


@pytest.mark.parametrize(
    ("offered", "granted", "passes"),
    [
        (["text/markdown"], "text/markdown", True),
        (["application/json"], "application/json", True),
        (["image/png"], "image/png", True),
        (["text/plain", "text/html"], "text/html", True),
        (["text/markdown", "application/json"], "application/json", False),
        (["application/json", "image/png"], "image/png", False),
    ],
)
async def test_text_with_no_label_is_of_the_type_that_the_agent_writes(
    serve, offered, granted, passes
):
    served = await serve(SdkAgent(defaultOutputModes=offered))
    text = ["input:text/plain", f"output:{granted}"]
    for version, body in (("1.0", send("hello")), ("0.3", old_send("hello"))):
        caller = await served.caller(version=version, text=text)
        assert ("echo: hello" in json.dumps(await caller.result(body))) == passes
    answer(served, {"message": {"parts": PARTS[2:4]}})
    assert json.dumps(await caller.result(old_send())).count("withheld") == 2 - ("html" in granted)


async def test_a_grant_that_names_no_type_has_plain_text_for_every_purpose(serve):
    served = await serve(SdkAgent(defaultOutputModes=["text/plain"]))
    caller = await served.caller("pushNotifications", text=["input:text/plain"])
    for wish in ({"taskPushNotificationConfig": HOOK}, {"acceptedOutputModes": ["text/plain"]}):
        assert "echo: hi" in json.dumps(await caller.result(configured(**wish)))
