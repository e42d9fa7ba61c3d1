"""A planner gets a grant from a coder, passes a part of it to a tester, and takes it all back.

Start a broker, and run the rest in a second terminal:

    ./ops/run up --dir stack --policy examples/delegation-policy.yaml
    ./ops/run enroll planner coder tester --dir stack
    .venv/bin/python examples/delegation.py

The three agents share a process here. Apart, they would hand each other only tokens and proofs.
"""

import asyncio
import contextlib
from typing import Any

import capneg

CODER_URL = "https://coder.example/tools"  # Only named in proofs: nothing connects to it.

OFFER = {
    "agent": "coder",
    "tools": ["read_file", "write_file", "run_tests", "bash"],
    "scope": {"read": ["/project/**"], "write": ["/project/**"], "forbid": ["/project/secrets"]},
}
TASK = {
    "agent": "planner",
    "require": {
        "tools": ["read_file", "write_file", "run_tests"],
        "scope": {"read": ["/project/**"], "write": ["/project/src/**"]},
    },
}
TESTING = {"require": {"tools": ["run_tests"], "scope": {"read": ["/project/tests/**"]}}}


def serve(guard: capneg.Guard, what: str, token: str, **call: Any) -> None:
    """What the coder does with each call that reaches it."""
    try:
        clearance = guard.check(token, **call)
    except capneg.Denied as denial:
        print(f"  {what}: denied, {denial.code}")
    else:
        print(f"  {what}: allowed for {clearance.holder}")


async def until_revoked(guard: capneg.Guard, grant: capneg.Grant) -> None:
    """A revocation is pushed to guards, and may arrive a moment after `revoke` returns."""
    with contextlib.suppress(capneg.Denied):
        while True:
            guard.check(grant.token, caller=grant.address, tool="run_tests")
            await asyncio.sleep(0.01)


async def story(planner: capneg.Agent, coder: capneg.Agent, tester: capneg.Agent) -> None:
    await coder.advertise(OFFER)
    guard = await coder.guard()
    news = tester.events()

    print("The planner looks for a provider, and negotiates.")
    best, *_ = await planner.find(TASK)
    grant = await planner.negotiate(best.provider, TASK)
    print(f"  {grant.provider}: {grant.decision.outcome}")

    print("The coder checks each call. Its transport says who is calling.")
    writing = {"caller": "planner", "tool": "write_file"}
    serve(guard, "write the source", grant.token, **writing, write="/project/src/app.py")
    serve(guard, "write the tests", grant.token, **writing, write="/project/tests/test_app.py")
    serve(guard, "open a shell", grant.token, caller="planner", tool="bash")
    serve(guard, "use another's token", grant.token, caller="tester", tool="run_tests")

    print("The planner delegates the testing.")
    child = await planner.delegate(grant, "tester", TESTING)
    event = await anext(news)
    print(f"  the tester hears: {event.type}, with {event.provider}")

    def signed_post() -> dict[str, str]:
        proof = tester.proof(child.token, "POST", CODER_URL)
        return {"proof": proof, "method": "POST", "url": CODER_URL}

    print("The tester calls over HTTP, and proves its key each time.")
    testing = {"tool": "run_tests", "read": "/project/tests/test_app.py"}
    post = signed_post()
    serve(guard, "run the tests", child.token, **post, **testing)
    serve(guard, "replay that call", child.token, **post, **testing)
    serve(guard, "read the source", child.token, **signed_post(), read="/project/src/app.py")

    print("The planner revokes its own grant, and the child dies with it.")
    await planner.revoke(grant, "the task is done")
    event = await anext(news)
    print(f"  the tester hears: {event.type}, by {event.cause}")
    await until_revoked(guard, grant)
    serve(guard, "write the source", grant.token, **writing, write="/project/src/app.py")
    serve(guard, "run the tests", child.token, **signed_post(), **testing)


async def main() -> None:
    async with (
        capneg.connect("stack/agents/planner.creds") as planner,
        capneg.connect("stack/agents/coder.creds") as coder,
        capneg.connect("stack/agents/tester.creds") as tester,
    ):
        await story(planner, coder, tester)


asyncio.run(main())
