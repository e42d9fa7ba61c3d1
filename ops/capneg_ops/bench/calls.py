"""A call over the bus against a bare NATS request, and spending a budget against a negotiation."""

from functools import partial
from pathlib import Path
from typing import Final

import msgspec
from nats.aio.msg import Msg

import capneg
from capneg_ops.bench.harness import PATIENCE_SECONDS, Measurement, compared, running_testbed
from capneg_ops.bench.load import Operation, Series, closed_loop, connect_plain, interleave
from capneg_ops.bench.remote import in_subprocess
from capneg_ops.bench.workload import Workload
from capneg_schemas.credentials import BusAccess

_SUBJECTS: Final = ["bench.refund", "_INBOX.>"]
_POLICY: Final = {"rules": [{"name": "refunds", "allow": {"tools": ["refund"]}}]}
_REQUEST: Final = {"require": {"tools": ["refund"]}}
_DAILY: Final = {"tool": "refund", "calls": 1_000_000, "per": "1d"}
_ARGUMENTS: Final = {"order": "A-1", "amount": 19.99}


async def refund(order: str, amount: float) -> str:
    return "refunded"


async def _provide(credentials: Path, access: BusAccess) -> tuple[object, ...]:
    async def answer(message: Msg) -> None:
        result = await refund(**msgspec.json.decode(message.data))
        await message.respond(msgspec.json.encode(result))

    coder = await capneg.connect(credentials, timeout=PATIENCE_SECONDS)
    await coder.serve([refund])
    bus = await connect_plain(access)
    await bus.subscribe(_SUBJECTS[0], cb=answer)
    await bus.flush()
    return coder, bus


async def measure(_: Workload, quick: bool) -> list[Measurement]:
    rounds, seconds = (1, 0.05) if quick else (7, 0.6)
    async with running_testbed(_POLICY, ["planner", "coder"]) as testbed:
        access = testbed.user("bare", _SUBJECTS, _SUBJECTS)
        providing = in_subprocess(_provide, testbed.credentials("coder"), access)
        await testbed.exits.enter_async_context(providing)
        planner, bus = await testbed.connect("planner"), await connect_plain(access)
        testbed.exits.push_async_callback(bus.close)
        guard = await (await testbed.connect("coder")).guard()
        grant = await planner.negotiate("coder", _REQUEST)
        metered = await planner.negotiate("coder", _REQUEST | {"budgets": [_DAILY]})

        async def request() -> object:
            reply = await bus.request(_SUBJECTS[0], msgspec.json.encode(_ARGUMENTS), 30)
            return msgspec.json.decode(reply.data)

        works: list[Operation] = [
            request,
            partial(grant.call, "refund", _ARGUMENTS),
            partial(planner.negotiate, "coder", _REQUEST),
            partial(guard.authorize, metered.token, caller="planner", tool="refund"),
        ]
        for work in works:
            await work()
        series = (Series(testbed.pids, partial(closed_loop, work, 1, seconds)) for work in works)
        bare, called, negotiated, spent = await interleave(rounds, *series)
    return [
        compared("grant.call", called, "a bare request", bare, 2, rank=50),
        compared("guard.authorize with a budget", spent, "a negotiation", negotiated, 1.5, rank=50),
    ]
