"""`capneg demo`: real negotiations on a stack that lasts a few seconds."""

import time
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


async def show_demo(folder: Folder) -> None:
    policy = convert(parse(starter_text("policy.yaml"), "policy.yaml"), Policy, "policy.yaml")
    descriptor = parse(starter_text("descriptor.yaml"), "descriptor.yaml")
    print("Starting NATS, Redis and two workers on loopback ports.")
    async with running_stack(
        folder, policy, 2, Exposure(), archiving=Archiving(is_on=False)
    ) as stack:
        enrolling = enrol(stack.operator, ["coder", "planner"], folder.agents, labels={})
        paths = {name: path async for name, path in enrolling}
        async with (
            capneg.connect(paths["coder"]) as coder,
            capneg.connect(paths["planner"]) as planner,
        ):
            await coder.advertise(descriptor)
            print(f"coder offers {', '.join(descriptor['tools'])}; a policy says who may use what.")
            for number, (title, asking) in enumerate(_EXAMPLES, start=1):
                print(f"\n{number}. {title}")
                for line in await _negotiate(stack, planner, _PLANNER | asking):
                    print(f"   {line}")
    print("\nThe stack has stopped. To write these documents and edit them, run: capneg init")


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
