"""The official client, through `connect` and `serve`, to an agent of the official SDK."""

import asyncio
import subprocess

import pytest
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.helpers.proto_helpers import get_stream_response_text, new_data_message, new_text_message
from a2a.utils.errors import ContentTypeNotSupportedError, TaskNotFoundError

import capneg
from capneg._gateway import read_request
from capneg_ops.cli import main
from tests.a2a.agent import SdkAgent
from tests.a2a.callers import HOOK, PUSH, TEXT, code_of, old_send, rpc, send
from tests.support.processes import CAPNEG, environment
from tests.support.waiting import PATIENCE, eventually, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

NEW = {"a2a-version": "1.0"}
CARD = ".well-known/agent-card.json"


async def sdk_client(http, url, version):
    """One that knows only that version."""
    card = await A2ACardResolver(http, url).get_agent_card()
    (interface,) = (each for each in card.supported_interfaces if each.protocol_version == version)
    card.ClearField("supported_interfaces")
    card.supported_interfaces.append(interface)
    return ClientFactory(ClientConfig(httpx_client=http)).create(card)


@pytest.fixture(autouse=True)
def no_default_version(http):
    """The SDK leaves one on the client that it is lent."""
    http.headers.pop("a2a-version", None)


def say(client, text, build=new_text_message):
    message = build(text, role=types.Role.ROLE_USER)
    return client.send_message(types.SendMessageRequest(message=message))


async def versions_at(http, url):
    card = (await http.get(url + CARD)).json()
    return [interface["protocolVersion"] for interface in card["supportedInterfaces"]]


@pytest.mark.environment
@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_the_sdks_client_streams_and_manages_its_tasks(served, connect, http, version):
    url = await connect(served, "streaming", *PUSH, *TEXT, "extendedAgentCard")
    client = await sdk_client(http, url, version)
    events = say(client, "hold")
    task = (await anext(events)).task
    # The first event came while the agent was still at work.
    served.upstream.echo.release.set()
    assert "echo: hold" in [get_stream_response_text(event) async for event in events]
    done = await client.get_task(types.GetTaskRequest(id=task.id))
    assert done.status.state == types.TaskState.TASK_STATE_COMPLETED

    asking, *_ = [event.task.id async for event in say(client, "ask")]
    hook = {"task_id": asking, "id": "hook"}
    await client.create_task_push_notification_config(
        types.TaskPushNotificationConfig(**hook, **HOOK)
    )
    found = await client.get_task_push_notification_config(
        types.GetTaskPushNotificationConfigRequest(**hook)
    )
    assert found.url == HOOK["url"]
    await client.delete_task_push_notification_config(
        types.DeleteTaskPushNotificationConfigRequest(**hook)
    )
    cancelled = await client.cancel_task(types.CancelTaskRequest(id=asking))
    assert cancelled.status.state == types.TaskState.TASK_STATE_CANCELED
    extended = await client.get_extended_agent_card(types.GetExtendedAgentCardRequest())
    assert {interface.url for interface in extended.supported_interfaces} == {url}
    assert {headers["a2a-version"] for headers, _ in served.upstream.received} == {version}

    served.upstream.received.clear()
    with pytest.raises(ContentTypeNotSupportedError, match="input:application/json"):
        await anext(say(client, {"a": 1}, new_data_message))
    with pytest.raises(TaskNotFoundError):
        await client.get_task(types.GetTaskRequest(id="none"))
    assert not served.upstream.received


@pytest.mark.environment
async def test_asking_for_the_skills_is_enough_for_plain_text(served, connect, http):
    url = await connect(served)
    card = (await http.get(url + CARD)).json()
    assert not any(card["capabilities"].values())
    assert (card["defaultInputModes"], card["defaultOutputModes"]) == (["text/plain"],) * 2
    assert (card["url"], "securitySchemes" in card) == (url, False)
    for version in ("1.0", "0.3"):
        (event,) = [event async for event in say(await sdk_client(http, url, version), "hi")]
        assert get_stream_response_text(event) == "echo: hi"


async def test_naming_a_type_in_the_request_adds_no_other(served, connect, http):
    url = await connect(served, "input:application/json")
    assert (await http.post(url, json=send(), headers=NEW)).json()["error"]["code"] == -32005
    assert (await http.post(url, json=[send()], headers=NEW)).json()["error"]["code"] == -32600
    assert not served.upstream.received


@pytest.mark.parametrize(
    ("offered", "prefix", "asked", "left"),
    [
        (["0.3"], "coder", {}, "0.3"),
        (None, None, {"protocols": [{"name": "a2a", "min": "1.0"}]}, "1.0"),
        (["1.0", "0.3"], "modern", {}, "1.0"),
    ],
    ids=["provider", "request", "policy"],
)
async def test_a_version_needs_both_sides_and_policy(
    serve, served, connect, http, offered, prefix, asked, left
):
    if offered:
        served = await serve(SdkAgent(offered), prefix)
    url = await connect(served, **asked)
    assert await versions_at(http, url) == [left]
    calls = {"1.0": {"json": send(), "headers": NEW}, "0.3": {"json": old_send()}}
    allowed = calls.pop(left)
    assert (await http.post(url, **calls.popitem()[1])).json()["error"]["code"] == -32009
    assert not served.upstream.received
    assert "result" in (await http.post(url, **allowed)).json()


async def test_a_web_page_cannot_use_the_grant(served, connect, http):
    url = await connect(served)
    for headers in [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "page.example"},
        {"sec-fetch-site": "cross-site"},
    ]:
        assert (await http.post(url, json=old_send(), headers=headers)).status_code == 403
        assert (await http.get(url + CARD, headers=headers)).status_code == 403
    assert not served.upstream.received
    with pytest.raises(capneg.InvalidInput, match="loopback"):
        await connect(served, address=("0.0.0.0", 0))


@pytest.mark.environment
async def test_a_task_survives_the_leases_renewal(served, connect, http):
    url = await connect(served, ttl=3, protocols=[{"name": "a2a", "min": "1.0"}])
    task = (await http.post(url, json=send(), headers=NEW)).json()["result"]["task"]

    async def read_under_another_grant():
        await asyncio.sleep(0.2)  # A poll is a whole call.
        reply = await http.post(url, json=rpc("GetTask", id=task["id"]), headers=NEW)
        assert "result" in reply.json()
        return len({headers["capneg-grant"] for headers, _ in served.upstream.received}) > 1

    await until(read_under_another_grant)


async def test_revoking_the_grant_of_one_version_ends_both(stack, planner, served, connect, http):
    url = await connect(served, "streaming")
    events = say(await sdk_client(http, url, "0.3"), "hold")
    await anext(events)
    *_, newer, _ = await stack.records(planner.name)
    await served.provider.revoke(newer.grant_id, "enough")
    with pytest.raises(Exception, match="revoked"):
        [event async for event in events]
    for call in ({"json": send(), "headers": NEW}, {"json": old_send()}):
        assert code_of((await http.post(url, **call)).json()) == "revoked"
    assert len(served.upstream.received) == 1


@pytest.mark.environment
async def test_a_provider_that_moves_and_gains_a_version_is_followed(
    serve, connect, http, monkeypatch
):
    served = await serve(SdkAgent(["0.3"]))
    url = await connect(served)
    await served.running.aclose()
    await served.upstream.stop()
    interfaces = served.upstream.card["supportedInterfaces"]
    interfaces.append(interfaces[0] | {"protocolVersion": "1.0"})
    await served.upstream.start()
    with monkeypatch.context() as patched:
        patched.setattr("capneg._gateway.a2a.replicas.NEXT_GRANT_SECONDS", 0)
        assert (await http.post(url, json=old_send())).json()["error"]["code"] == -32603
    await served.start()

    async def answered():
        return "result" in (await http.post(url, json=old_send())).json()

    await until(answered)
    assert await versions_at(http, url) == ["1.0", "0.3"]


@pytest.mark.environment
async def test_the_commands(stack, http, later, tmp_path):
    provider, holder = await stack.enrol("coder", "planner")
    upstream = SdkAgent(key="secret")
    await upstream.start()
    later.push_async_callback(upstream.stop)
    (tmp_path / "headers").write_text("X-Key: secret\n")
    (tmp_path / "all.yaml").write_text('want: {skills: ["*"], features: [streaming]}')
    processes = []

    async def start(name, *arguments):
        out, log = tmp_path / f"{name}.out", tmp_path / f"{name}.log"
        command = [CAPNEG, "a2a", *arguments, "--creds", stack.creds(name)]
        with out.open("w") as stdout, log.open("w") as stderr:
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment())
        later.callback(process.kill)
        processes.append((process, log))
        await eventually(lambda: out.read_text() or process.poll() is not None)
        assert out.read_text(), log.read_text()
        (url,) = out.read_text().splitlines()
        return url

    flags = ("--headers-file", tmp_path / "headers", "--observe")
    await start(provider, "serve", "--upstream", upstream.url, *flags)
    url = await start(holder, "connect", provider, "--request", tmp_path / "all.yaml")
    client = await ClientFactory(ClientConfig(httpx_client=http)).create_from_url(url)
    assert "echo: hi" in [get_stream_response_text(event) async for event in say(client, "hi")]
    # An open stream does not hold up the exit.
    held = say(client, "hold")
    await anext(held)
    later.push_async_callback(held.aclose)
    for process, _ in processes:
        process.terminate()
    for process, log in processes:
        assert (process.wait(PATIENCE), "Traceback" in log.read_text()) == (0, False)
    assert "OBSERVING ONLY" in processes[0][1].read_text()


@pytest.mark.environment
async def test_a_rejection_shows_its_findings(
    stack, planner, served, tmp_path, monkeypatch, capsys
):
    # These would change the whole process, and signals need its main thread.
    monkeypatch.setattr("logging.lastResort", None)
    monkeypatch.setattr("capneg_ops.cli.a2a.start_logging", lambda: None)
    monkeypatch.setattr("capneg_ops.process.on_stop_signal", lambda _: None)
    (tmp_path / "request.yaml").write_text("require: {skills: [fly, swim]}")
    flags = ["--creds", stack.creds(planner.name), "--request", tmp_path / "request.yaml"]
    command = ["a2a", "connect", served.provider.name, *map(str, flags)]
    assert await asyncio.to_thread(main, command) == 1
    out, err = capsys.readouterr()
    assert (out, "skill:fly" in err, "skill:swim" in err) == ("", True, True)


@pytest.mark.environment
async def test_a_grant_of_only_some_skills_is_warned_of(served, connect, caplog):
    await connect(served)
    assert "skills_unchecked" not in caplog.text
    await connect(served, want={"skills": ["read"]})
    assert "(refund): calls will fail with skills_unchecked" in caplog.text


@pytest.mark.environment
async def test_it_shows_nothing_as_enforced_that_is_not(served, connect, tmp_path, caplog):
    await connect(served, budgets=[{"calls": 1}])
    assert "do NOT hold for messages" in caplog.text
    (request := tmp_path / "request.yaml").write_text("limits: {max_calls: 2}")
    with pytest.raises(capneg.InvalidInput, match=r"limits.max_calls.*nothing counts A2A"):
        read_request(request, "planner", has_tools=False)
