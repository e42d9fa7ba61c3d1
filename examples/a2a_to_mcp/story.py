"""From an A2A task to an MCP tool call, and how revoking the first grant ends the second.

    planner ─▶ capneg a2a serve ─▶ reviewer ─▶ capneg mcp serve ─▶ files

It starts a broker of its own in a temporary folder, and needs the two protocols' SDKs:

    ./ops/run demo    # installs capneg, NATS and Redis
    .venv/bin/pip install mcp 'a2a-sdk[http-server]'
    .venv/bin/python examples/a2a_to_mcp/story.py
"""

import asyncio
import contextlib
import tempfile
import uuid
from pathlib import Path

import files
import httpx
from processes import command, hosted, run
from reviewer import Reviewer

import capneg

HERE = Path(__file__).parent
REQUEST = {
    "agent": "planner",
    "protocols": [{"name": "a2a", "versions": ["1.0"]}],
    "options": {"transport": ["JSONRPC"]},
    "require": {"skills": ["review"], "features": ["input:text/plain"]},
}


async def send_task(grant: capneg.Grant, text: str) -> str:
    (url,) = grant.decision.agreed.endpoints
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    headers = grant.headers("POST", url) | {"A2A-Version": "1.0"}
    async with httpx.AsyncClient(timeout=30, trust_env=False) as http:
        reply = (await http.post(url, json=call, headers=headers)).json()
    return reply["result"]["task"]["artifacts"][0]["parts"][0]["text"]


async def story(planner: capneg.Agent, reviewer: Reviewer, files_url: str, project: Path) -> None:
    source, secret = str(project / "src/app.py"), str(project / "key")

    def show(what: str, answer: str) -> None:
        print(f"  {what}: {answer.replace(str(project), '/project')}")

    print("The planner gets a grant for a review, and sends two tasks.")
    grant = await planner.negotiate("reviewer", REQUEST)
    show("the source", await send_task(grant, source))
    show("a secret", await send_task(grant, secret))

    print("The reviewer holds only the skill's tools, and the planner holds none.")
    tools = reviewer.tool_grant
    show("the reviewer reads", await files.call(files_url, tools, "read_file", path=source))
    show("the reviewer deletes", await files.call(files_url, tools, "delete_file", path=source))
    show("the planner reads", await files.call(files_url, grant, "read_file", path=source))

    print("The planner revokes its grant, and the tool grant dies with it.")
    await planner.revoke(grant, "the review is called off")
    # The news may reach the tools' gateway a moment after `revoke` returns.
    async with asyncio.timeout(10):
        answer = ""
        while not answer.startswith("capneg"):
            answer = await files.call(files_url, tools, "read_file", path=source)
    show("the reviewer reads", answer)


async def main(folder: Path) -> None:
    project, stack = folder / "project", folder / "stack"
    (project / "src").mkdir(parents=True)
    (project / "src/app.py").write_text("print('hello')")
    (project / "key").write_text("hush")
    creds = {name: stack / f"agents/{name}.creds" for name in ("planner", "reviewer", "files")}
    async with contextlib.AsyncExitStack() as running:
        start = running.enter_async_context
        up = ["up", "--dir", stack, "--policy", HERE / "policy.yaml", "--workers", 1]
        await start(command(*up, ready="capneg is up"))
        await run("enroll", *creds, "--dir", stack)

        upstream = await start(hosted(files.server.streamable_http_app())) + "/mcp"
        serve = ["--creds", creds["files"], "--upstream", upstream, "--paths", HERE / "paths.yaml"]
        files_url = await start(command("mcp", "serve", *serve, ready="http"))

        reviewer = Reviewer(await start(capneg.connect(creds["reviewer"])))
        serve = [
            "--creds",
            creds["reviewer"],
            "--upstream",
            await start(hosted(reviewer.application())),
        ]
        await start(command("a2a", "serve", *serve, ready="http"))

        await story(await start(capneg.connect(creds["planner"])), reviewer, files_url, project)


with tempfile.TemporaryDirectory() as temporary:
    asyncio.run(main(Path(temporary).resolve()))
