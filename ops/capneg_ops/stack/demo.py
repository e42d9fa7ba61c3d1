"""`capneg demo`: real negotiations and calls, on a stack that lasts a few seconds."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from typing import Any, Final

import capneg
from capneg._readers import parse
from capneg_ops.admin.enrolment import enrol
from capneg_ops.admin.folder import Folder
from capneg_ops.output import describe_decision, describe_findings
from capneg_ops.stack.network import Exposure
from capneg_ops.stack.supervisor import Archiving, Stack, running_stack
from capneg_ops.starter import starter_text
from capneg_schemas.documents import Policy, convert
from capneg_workers import open_store, read_records

_PLANNER: Final = {"agent": "planner", "protocols": [{"name": "mcp", "min": "2025-03-26"}]}
_READING: Final = {"tools": ["read_file"], "scope": {"read": ["/project/**"]}}
_EXAMPLES: Final[list[tuple[str, dict[str, Any]]]] = [
    ("An agreement: planner needs to read the project", {"require": _READING}),
    (
        "A partial agreement: it would also like to write anywhere, and a shell",
        {"want": {"tools": ["write_file", "bash"], "scope": {"write": ["/**"]}}},
    ),
    (
        "A fallback: it needs read_database, or failing that, read_file",
        {
            "require": {"tools": ["read_database"]},
            "fallback": [{"require": {"tools": ["read_file"]}}],
        },
    ),
    ("A refusal: it insists on bash:rm", {"require": {"tools": ["bash:rm"]}}),
    ("A cache hit: the first request again", {"require": _READING}),
]
_SHOP_RULE: Final = {
    "name": "small-refunds",
    "match": {"provider": "shop"},
    "allow": {"tools": ["refund", "watch_orders"]},
    "arguments": {"refund": {"order": "any", "amount": {"max": 100}}},
    "max_delegation_depth": 1,
}


async def refund(order: str, amount: int) -> str:
    """Pay a customer back."""
    return f"refunded {amount} for {order}"


async def watch_orders() -> AsyncIterator[str]:
    """Report each new order, without end."""
    for number in itertools.count(2):
        yield f"order A-{number}"
        await asyncio.sleep(0.3)


async def show_demo(folder: Folder) -> None:
    rules = parse(starter_text("policy.yaml"), "policy.yaml")["rules"]
    policy = convert({"rules": [*rules, _SHOP_RULE]}, Policy, "policy.yaml")
    descriptor = parse(starter_text("descriptor.yaml"), "descriptor.yaml")
    print("Starting NATS, Redis and two workers on loopback ports.")
    async with running_stack(
        folder, policy, 2, Exposure(), archiving=Archiving(is_on=False)
    ) as stack:
        names = ["coder", "planner", "shop", "clerk"]
        enrolling = enrol(stack.operator, names, folder.agents, labels={})
        paths = {name: path async for name, path in enrolling}
        async with (
            capneg.connect(paths["coder"]) as coder,
            capneg.connect(paths["planner"]) as planner,
            capneg.connect(paths["shop"]) as shop,
            capneg.connect(paths["clerk"]) as clerk,
        ):
            await coder.advertise(descriptor)
            print(f"coder offers {', '.join(descriptor['tools'])}; a policy says who may use what.")
            for number, (title, asking) in enumerate(_EXAMPLES, start=1):
                print(f"\n{number}. {title}")
                for line in await _negotiate(stack, planner, _PLANNER | asking):
                    print(f"   {line}")
            await shop.serve([refund, watch_orders])
            await _work(planner, clerk)
    print("\nThe stack has stopped. To write these documents and edit them, run: capneg init")


async def _work(planner: capneg.Agent, clerk: capneg.Agent) -> None:
    print("\n6. Real work: planner finds who serves refund, negotiates, and calls it")
    request = {"require": {"tools": ["refund", "watch_orders"]}}
    best, *_ = await planner.find(request)
    print(f"   found      {best.provider}")
    grant = await planner.negotiate(best.provider, request)
    print(f"   granted    {', '.join(tool.name for tool in await grant.tools())}")
    print(f"   called     {await grant.call('refund', {'order': 'A-1', 'amount': 20})}")

    print("\n7. A denied argument: it tries to refund 5000")
    try:
        await grant.call("refund", {"order": "A-1", "amount": 5000})
    except capneg.Denied as denial:
        print(f"   denied     {denial}")

    print("\n8. A delegation: planner gives clerk only watch_orders, which streams")
    child = await planner.delegate(grant, clerk.name, {"require": {"tools": ["watch_orders"]}})
    orders = (await clerk.accept(child.token)).stream("watch_orders")
    for _ in range(3):
        print(f"   streamed   {await anext(orders)}")

    print(
        "\n9. A revocation in mid-stream: planner revokes its own grant, and clerk's ends with it"
    )
    await planner.revoke(grant, "the work is done")
    try:
        async for order in orders:
            print(f"   streamed   {order}")
    except capneg.Denied as denial:
        print(f"   stopped    {denial}")


async def _negotiate(stack: Stack, planner: capneg.Agent, request: dict[str, Any]) -> list[str]:
    started = time.perf_counter()
    try:
        grant = await planner.negotiate("coder", request)
    except capneg.Rejected as refusal:
        lines = [*describe_decision(refusal.decision), "and the operator finds, in the audit:"]
        async with open_store(stack.operator.store, "capneg-demo") as store:
            async for _, record in read_records(store):
                if record.id == refusal.id:
                    lines += describe_findings(record.decision.findings)
        return lines
    took = (time.perf_counter() - started) * 1000
    origin = "from the cache" if grant.cached else "afresh"
    signed = f"  {'grant':<9} {grant.id}, decided {origin} and signed in {took:.1f} ms"
    return [*describe_decision(grant.decision), signed]
