"""A few hundred negotiations, with every kind of record among them."""

import asyncio
import contextlib
import time

import capneg
from capneg_ops.admin.control import controlling
from capneg_ops.admin.enrolment import enrol

SOON = int(time.time()) + 800
READING = {"read": ["/p/**"]}
POLICY = {
    "profiles": {"files@1": {"tools": ["read_file"], "scope": READING}},
    "rules": [
        {
            "name": "planners",
            "match": {"requester": ["planner", "banned", "rogue"]},
            "allow": {"tools": ["*"], "skills": ["*"], "scope": READING},
        },
        {
            "name": "testers",
            "match": {"requester": ["tester", "ghost"]},
            "allow": {"tools": ["*"], "scope": READING},
        },
        {
            "name": "depth",
            "match": {"requester_labels": {"team": "red"}},
            "max_delegation_depth": 1,
        },
        {"name": "vetting", "match": {"provider": "vetted"}, "approve_changes": ["*"]},
        {
            "name": "skills",
            "match": {"requester": "reviewer"},
            "skill_tools": {"review": {"tools": ["*"], "scope": READING}},
        },
        {
            "name": "callers",
            "match": {"requester_labels": {"team": "red"}, "requester": "planner"},
            "deny": {"tools": ["deploy"]},
            "deprecated": [{"tool": "old", "sunset": "2020-01-01"}, {"tool": "ls", "sunset": SOON}],
        },
    ],
}
REQUESTERS = ["planner", "tester", "guest", "banned", "rogue"]
NAMES = [*REQUESTERS, "coder", "live", "twin", "vetted", "reviewer", "stale"]


async def record_traffic(stack):
    """Returns the id of one record of each kind."""
    async for _ in enrol(stack.operator, NAMES, stack.folder / "agents", {"team": "red"}):
        pass
    async with contextlib.AsyncExitStack() as connections:
        agents = {
            name: await connections.enter_async_context(stack.connect(name, timeout=30))
            for name in NAMES
        }
        replica = await connections.enter_async_context(stack.connect("twin"))
        await replica.advertise({"agent": "twin", "profile": "files@1", "tools": ["bash", "more"]})
        await _advertise(agents)
        async with controlling(stack.operator) as control:
            holds = control.hold("banned", "coder", "why"), control.hold("rogue", None, "because")
            await asyncio.gather(*holds)
        ids = await _one_of_each(agents)
        wishes = ["read_file", "bash", "bash:git", "deploy", "old", "ls"]
        for first in wishes:
            await asyncio.gather(
                *(
                    _id(agents[name].negotiate(provider, _wanting(name, first, n)))
                    for name in ("planner", "tester")
                    for provider in ("coder", "twin", "vetted")
                    for n in range(6)
                )
            )
        return ids


def _wanting(name, tool, n):
    wishes = {"tools": [tool], "scope": {"read": [f"/p/{n % 3}/**"]}}
    return {"agent": name, "require" if n % 2 else "want": wishes}


async def _advertise(agents):
    def on_query(inquiry):
        if inquiry.request["ttl"] == 1:
            raise capneg.Denied("too \x1b[31mbrief")
        if inquiry.request["ttl"] == 2:
            return {"options": {"auth": ["mtls"]}}
        return {"tools": ["read_file"]}

    def approve(inquiry):
        return inquiry.request["ttl"] != 3

    tools = ["read_file", "bash", "deploy", "old", "ls"]
    offers = {
        "coder": {"tools": tools, "scope": READING, "options": {"encoding": ["json", "none"]}},
        "twin": {"profile": "files@1", "tools": ["bash"]},
        "vetted": {"tools": ["read_file", "bash"], "tool_digests": {"bash": "one"}},
        "reviewer": {"skills": ["review"]},
        "stale": {"tools": tools, "expires_at": "2020-01-01"},
    }
    for name, offer in offers.items():
        await agents[name].advertise({"agent": name} | offer)
    changed = {"agent": "vetted"} | offers["vetted"] | {"tool_digests": {"bash": "two"}}
    await agents["vetted"].advertise(changed)
    live = {"agent": "live", "tools": tools}
    await agents["live"].advertise(live, on_query=on_query, approve=approve)


async def _id(negotiation):
    try:
        return (await negotiation).id
    except capneg.Rejected as refusal:
        return refusal.id


async def _one_of_each(agents):
    def wanting(name, **more):
        return {"agent": name, "want": {"tools": ["*"], "scope": READING}} | more

    def asking(name, provider, **more):
        return _id(agents[name].negotiate(provider, wanting(name, **more)))

    planner, tester = agents["planner"], agents["tester"]
    encoded = wanting("planner", options={"encoding": ["json"]})
    parent = await planner.negotiate("coder", encoded)
    child = await planner.delegate(parent, "tester", wanting("tester"))
    task = await planner.negotiate("reviewer", wanting("planner", want={"skills": "*"}, ttl=99))
    proposal = await planner.query("coder", wanting("planner"))
    await proposal.reject("no use")
    return {
        "parent": parent.id,
        "delegated": child.id,
        "declined": proposal.id,
        "too deep": await _id(tester.delegate(child, "planner", wanting("planner"))),
        "not enrolled": await _id(planner.delegate(parent, "ghost", wanting("ghost"))),
        "exchanged": await _id(agents["reviewer"].exchange(task, "coder", wanting("reviewer"))),
        "cached": await _id(planner.negotiate("coder", encoded)),
        "answered": await asking("planner", "live", ttl=60),
        "query refused": await asking("planner", "live", ttl=1),
        "disjoint": await asking("planner", "live", ttl=2),
        "approval refused": await asking("planner", "live", ttl=3),
        "replicas": await asking("planner", "twin"),
        "profile": await asking("planner", "coder", profile="files@1"),
        "unapproved": await asking("planner", "vetted", require={"tools": "bash"}),
        "past sunset": await asking("planner", "coder", require={"tools": "old"}),
        "expired": await asking("planner", "stale"),
        "not admitted": await asking("guest", "coder"),
        "blocked": await asking("banned", "coder"),
        "suspended": await asking("rogue", "coder"),
    }
