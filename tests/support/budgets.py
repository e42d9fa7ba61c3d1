"""A provider of two tools, and calls of them under budgets."""

import capneg

TOOLS = ["mail", "refund"]


async def provide(agent, **more):
    """Returns its guard."""
    await agent.advertise({"agent": agent.name, "tools": TOOLS, **more})
    return await agent.guard()


def asking(agent, *budgets, **require):
    return {"agent": agent.name, "require": {"tools": TOOLS, **require}, "budgets": list(budgets)}


async def outcome(guard, grant, **arguments):
    """The code of the denial, or "allowed". With arguments it is a refund."""
    tool = "refund" if arguments else "mail"
    try:
        await guard.authorize(grant.token, caller=grant.address, tool=tool, arguments=arguments)
    except capneg.Denied as denial:
        return denial.code
    return "allowed"


async def left(grant):
    return [each.left for each in await grant.budgets()]
