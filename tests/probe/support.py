import time

from capneg._client import ask_broker
from capneg_schemas import wire
from capneg_schemas.decision import Verified
from tests.support.stack import EVERYTHING

POLICY = {
    "rules": [
        {
            "name": "open",
            "match": {"requester": ["planner*", "careful*"]},
            "allow": EVERYTHING,
            "max_delegation_depth": 1,
        },
        {"name": "careful", "match": {"requester": "careful*"}, "require_verified": True},
        {
            "name": "probers",
            "match": {"requester": "prober*"},
            "allow": EVERYTHING,
            "may_probe": True,
        },
        {
            "name": "guests",
            "match": {"requester": "guest*", "provider": "shop*"},
            "allow": {"tools": "tool_*"},
        },
    ]
}


def needing(agent, tool, **more):
    return {"agent": agent.name, "require": {"tools": [tool]}} | more


async def ranking(agent, request):
    return [(each.provider, each.probe) for each in await agent.find(request)]


async def record(prober, provider, tools, seconds=3600, endpoints=()):
    verified = Verified(int(time.time()) + seconds, tools, (), endpoints)
    await ask_broker(prober, wire.RecordProbe, wire.Done, provider=provider, verified=verified)
    return verified
