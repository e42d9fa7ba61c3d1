"""The client of the last release works against today's workers.

The test takes that client from git, and runs this file as a script with it.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import capneg

RELEASE = "1491c71"
ROOT = Path(__file__).parents[2]
URL = "https://coder.test/mcp"


@pytest.fixture
def released_client(tmp_path):
    """The folders to import it from."""
    archive, folders = tmp_path / "release.tar", ("broker", "schemas")
    command = ["git", "-C", ROOT, "archive", "--output", archive, RELEASE, *folders]
    if not shutil.which("git") or subprocess.run(command, check=False).returncode:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs git and the commit {RELEASE}, which a shallow clone lacks")
    shutil.unpack_archive(archive, tmp_path, filter="data")
    return [tmp_path / folder for folder in folders]


async def test_the_released_client_works_against_todays_workers(stack, released_client):
    # Not at the top: the test support needs today's package, which the script does not have.
    from tests.support.processes import cli

    coder, planner = await stack.enrol("coder", "planner")
    script = "-P", __file__, stack.creds(coder), stack.creds(planner)
    env = {"PYTHONPATH": os.pathsep.join(map(str, released_client))}
    result = await asyncio.to_thread(cli, *script, program=sys.executable, env=env)
    for loaded, folder in zip(result.stdout.splitlines(), released_client, strict=True):
        assert Path(loaded).is_relative_to(folder)
    denials = {call.denied for call in await stack.calls(coder)}
    assert denials == {None, "not_granted", "revoked"}


async def test_the_released_client_follows_its_events_past_a_confirmation(
    stack, planner, coder, released_client
):
    from tests.support.confirming import Calls, answer
    from tests.support.processes import cli

    calls = await Calls.of(planner, coder)
    await answer(stack, (await calls.denial({})).id)
    await coder.revoke(calls.grant)
    script = "-P", __file__, stack.creds(planner.name)
    env = {"PYTHONPATH": os.pathsep.join(map(str, released_client))}
    result = await asyncio.to_thread(cli, *script, program=sys.executable, env=env)
    assert result.stdout.split()[:2] == ["agreed", "revoked"]


async def print_two_events(creds):
    async with asyncio.timeout(60), capneg.connect(creds, timeout=30) as agent:
        events = agent.events(after=f"1.0.0.0.{int(time.time() * 1000)}")
        print((await anext(events)).type, (await anext(events)).type)


async def use_the_broker(coder_creds, planner_creds):
    async with (
        asyncio.timeout(60),
        capneg.connect(coder_creds, timeout=30) as coder,
        capneg.connect(planner_creds, timeout=30) as planner,
    ):
        offer = {"agent": coder.name, "version": "1", "tools": ["read_file"]}
        request = {"agent": planner.name, "require": {"tools": ["read_file"]}}
        await coder.advertise(offer)
        guard, events = await coder.guard(), planner.events()

        def verdict(grant, tool="read_file"):
            proof = {"proof": grant.proof("GET", URL), "method": "GET", "url": URL}
            try:
                guard.check(grant.token, tool=tool, **proof)
            except capneg.Denied as denial:
                return denial.code
            return "allowed"

        async def next_event(kind):
            return await anext(event async for event in events if event.type == kind)

        grant = await planner.negotiate(coder.name, request)
        assert (verdict(grant), verdict(grant, "edit")) == ("allowed", "not_granted")
        assert (await next_event("agreed")).grant_id == grant.id

        with pytest.raises(capneg.Rejected) as refusal:
            await planner.negotiate(coder.name, request | {"require": {"tools": ["fly"]}})
        assert (await next_event("rejected")).grant_id == refusal.value.id

        await planner.revoke(grant, "done")
        revoked = await next_event("revoked")
        assert (revoked.grant_id, revoked.reason) == (grant.id, "done")
        while verdict(grant) != "revoked":
            await asyncio.sleep(0.02)

        bundled = await asyncio.gather(*(planner.negotiate(coder.name, request) for _ in range(5)))
        assert len({each.id for each in bundled}) == 5

        async with planner.lease(coder.name, request | {"want": {"tools": ["edit"]}}) as lease:
            first = lease.grant
            await coder.advertise(offer | {"tools": ["read_file", "edit"]})
            assert (await next_event("renewed")).renews == first.id
            while not (await lease.current()).decision.allows(tool="edit"):
                await asyncio.sleep(0.02)
            assert verdict(lease.grant, "edit") == "allowed"
            await coder.revoke(lease.grant)
            assert (await lease.wait()).code == "revoked"

        await coder.advertise(offer, on_query=lambda _: {}, approve=lambda _: True)
        proposal = await planner.query(coder.name, request)
        assert verdict(await proposal.bind()) == "allowed"


if __name__ == "__main__":
    asyncio.run((use_the_broker if sys.argv[2:] else print_two_events)(*sys.argv[1:]))
    print(capneg.__file__, sys.modules["capneg_schemas"].__file__, sep="\n")
