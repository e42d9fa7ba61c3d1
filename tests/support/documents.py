"""Short ways to write the documents that tests need."""

import capneg


def needing(agent, *tools):
    return {"agent": agent.name, "require": {"tools": list(tools or ["read_file"])}}


def offering(agent, *tools, **more):
    return {"agent": agent.name, "version": "1.0", "tools": list(tools)} | more


async def decision_of(negotiation):
    try:
        return (await negotiation).decision
    except capneg.Rejected as refusal:
        return refusal.decision


def decide(request=None, offer=None, *rules, now=None):
    policy = {"rules": [{"name": f"r{n}"} | rule for n, rule in enumerate(rules)]}
    return capneg.decide(
        {"agent": "planner"} | (request or {}),
        {"agent": "coder"} | (offer or {}),
        policy if rules else None,
        now=now,
    )
