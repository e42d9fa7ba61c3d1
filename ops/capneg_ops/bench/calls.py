"""Calls over the bus, in turn with bare NATS requests between the same two processes."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Final, NamedTuple, Self

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

import capneg
from capneg_ops.bench.harness import Measurement, Target, Testbed, run_on_uvloop, running_testbed
from capneg_ops.bench.load import IN_FLIGHT, Round, Series, closed_loop, connect_plain, interleave
from capneg_ops.bench.remote import in_subprocess
from capneg_schemas.credentials import BusAccess
from capneg_workers import open_store, read_reports

_SUBJECT: Final = "bench.refund"
_SUBJECTS: Final = [_SUBJECT, "_INBOX.>"]
_PATIENCE_SECONDS: Final = 30
_ITEMS: Final = 1000
_RESULT: Final = "refunded"
_TOOLS: Final = ["refund", "refund_in_thread", "refunds"]
_RULES: Final = {"order": {"one_of": ["A-1", "A-2"]}, "amount": {"max": 100}, "receipt": "any"}


class _Case(NamedTuple):
    name: str
    tool: str = "refund"
    has_rules: bool = False
    is_sync: bool = False
    in_flight: int = 1


_CASES: Final = (
    _Case("p50 of a call to an async function"),
    _Case("p50 under argument rules, with a path", "refund_by_receipt", has_rules=True),
    _Case("p50 of a call to a plain function", "refund_in_thread"),
    _Case("p50 from connect_sync", is_sync=True),
    _Case(f"calls with {IN_FLIGHT} in flight", in_flight=IN_FLIGHT),
)


async def refund(order: str, amount: float, receipt: str) -> str:
    return _RESULT


async def refund_by_receipt(order: str, amount: float, receipt: Annotated[str, capneg.READ]) -> str:
    return _RESULT


def refund_in_thread(order: str, amount: float, receipt: str) -> str:
    return _RESULT


async def refunds() -> AsyncIterator[str]:
    for _ in range(_ITEMS):
        yield _RESULT


async def _provide(credentials: list[Path], url: str, access: BusAccess) -> tuple[object, ...]:
    """Two providers, since one that offers paths has the text of all its calls checked for them."""
    coder, filer = [
        await capneg.connect(each, url=url, timeout=_PATIENCE_SECONDS) for each in credentials
    ]
    await coder.serve([refund, refund_in_thread, refunds])
    await filer.serve([refund_by_receipt])

    async def answer(message: Msg) -> None:
        result = await refund(**msgspec.json.decode(message.data))
        await message.respond(msgspec.json.encode(result))

    bus = await connect_plain(access)
    await bus.subscribe(_SUBJECT, cb=answer)
    await bus.flush()
    return coder, filer, bus


class _Caller:
    """In a process of its own. Every kind of call has the same arguments and the same result."""

    def __init__(self, bus: Client, receipt: Path) -> None:
        self._bus = bus
        self._arguments = {"order": "A-1", "amount": 19.99, "receipt": str(receipt)}
        self._grants: dict[bool, capneg.Grant] = {}
        """By whether it has rules."""
        self._sync_grant: capneg.SyncGrant
        self._made = 0

    @classmethod
    async def start(cls, credentials: Path, url: str, access: BusAccess, receipt: Path) -> Self:
        self = cls(await connect_plain(access), receipt)
        options: dict[str, Any] = {"url": url, "timeout": _PATIENCE_SECONDS}
        agent = await capneg.connect(credentials, **options).__aenter__()
        plain = {"require": {"tools": _TOOLS}}
        ruled = {
            "require": {
                "tools": ["refund_by_receipt"],
                "scope": {"read": [f"{receipt.parent}/**"]},
            },
            "arguments": {"refund_by_receipt": _RULES},
        }
        self._grants[False] = await agent.negotiate("coder", plain)
        self._grants[True] = await agent.negotiate("filer", ruled)
        self._sync_grant = await asyncio.to_thread(
            lambda: capneg.connect_sync(credentials, **options).negotiate("coder", plain)
        )
        for wrong in ({"amount": 101}, {"receipt": f"{receipt.parent}-other/receipt"}):
            with contextlib.suppress(capneg.Denied):
                await self._grants[True].call("refund_by_receipt", self._arguments | wrong)
                raise RuntimeError(f"the grant with rules allows {wrong}")
        return self

    async def request(self, in_flight: int, seconds: float) -> Round:
        async def once() -> None:
            payload = msgspec.json.encode(self._arguments)
            reply = await self._bus.request(_SUBJECT, payload, _PATIENCE_SECONDS)
            _require_result(msgspec.json.decode(reply.data))

        return await closed_loop(once, in_flight, seconds)

    async def call(self, case: _Case, seconds: float) -> Round:
        async def once() -> None:
            _require_result(await self._grants[case.has_rules].call(case.tool, self._arguments))

        if case.is_sync:
            done = await asyncio.to_thread(self._call_blocking, case.tool, seconds)
        else:
            done = await closed_loop(once, case.in_flight, seconds)
        self._made += len(done.latencies)
        return done

    async def stream(self, seconds: float) -> Round:
        async def once() -> None:
            if [each async for each in self._grants[False].stream("refunds")] != [_RESULT] * _ITEMS:
                raise RuntimeError("a stream did not give its items")

        done = await closed_loop(once, 1, seconds)
        self._made += len(done.latencies)
        return done

    async def made(self) -> int:
        return self._made

    def _call_blocking(self, tool: str, seconds: float) -> Round:
        latencies: list[float] = []
        start = now = time.perf_counter()
        while now < start + seconds:
            _require_result(self._sync_grant.call(tool, self._arguments))
            began, now = now, time.perf_counter()
            latencies.append(1000 * (now - began))
        return Round(now - start, latencies)


def _require_result(result: object) -> None:
    if result != _RESULT:
        raise RuntimeError(f"a call gave {result!r}")


def measure(quick: bool) -> list[Measurement]:
    return run_on_uvloop(_measure(*((1, 0.05) if quick else (7, 0.6))))


async def _measure(rounds: int, seconds: float) -> list[Measurement]:
    allowed = {"coder": {"tools": "*"}, "filer": {"tools": "*", "scope": {"read": ["/**"]}}}
    rules = [{"name": n, "match": {"provider": n}, "allow": each} for n, each in allowed.items()]
    async with running_testbed({"rules": rules}, ["planner", *allowed]) as testbed:
        enter, url = testbed.exits.enter_async_context, testbed.stack.nats_url
        receipt = await asyncio.to_thread(_new_receipt, testbed)
        access = testbed.user("bare", _SUBJECTS, _SUBJECTS)
        credentials = [*map(testbed.credentials, allowed)]
        provider = await enter(in_subprocess(_provide, credentials, url, access))
        starting = _Caller.start, testbed.credentials("planner"), url, access, receipt
        caller = await enter(in_subprocess(*starting))
        pids = {"caller": caller.pid, "provider": provider.pid, "worker": testbed.pids["worker-1"]}
        series = partial(Series, pids | {"nats": testbed.pids["nats"]})
        # Each case has its own baseline, whose round comes just before.
        runs = [
            run
            for case in _CASES
            for run in (
                partial(caller.call, _Caller.request, case.in_flight, seconds),
                partial(caller.call, _Caller.call, case, seconds),
            )
        ]
        runs.append(partial(caller.call, _Caller.stream, seconds))
        for run in runs:
            await run()
        *paired, streams = await interleave(rounds, *map(series, runs))
        await _require_records(testbed, await caller.call(_Caller.made))
    rate = _ITEMS * streams.rate
    return [
        *map(_row, _CASES, paired[::2], paired[1::2]),
        Measurement(name="items of one stream", unit="/s", value=rate, details=streams.details()),
    ]


def _new_receipt(testbed: Testbed) -> Path:
    folder = testbed.exits.enter_context(tempfile.TemporaryDirectory(prefix="capneg-bench-"))
    (receipt := Path(folder).resolve() / "receipt").touch()
    return receipt


def _row(case: _Case, bare: Series, ours: Series) -> Measurement:
    is_lone = case.in_flight == 1
    tails = {"p99_ms": ours.latency(99), "bare_p99_ms": bare.latency(99)}
    return Measurement(
        name=case.name,
        unit="µs" if is_lone else "/s",
        value=1000 * ours.latency(50) if is_lone else ours.rate,
        baseline="a bare request",
        baseline_value=1000 * bare.latency(50) if is_lone else bare.rate,
        target=Target("at most", 2) if is_lone else None,
        details=tails | ours.details() | bare.details("bare_"),
    )


async def _require_records(testbed: Testbed, made: int) -> None:
    """The provider sends them in the background."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    async with open_store(testbed.stack.operator.store, "capneg-bench") as store:
        while True:
            counts = [sum(not c.denied for c in each.calls) async for each in read_reports(store)]
            if sum(counts) == made:
                return
            if time.monotonic() > deadline:
                raise RuntimeError(f"{made:,} calls were made, but {sum(counts):,} are recorded")
            await asyncio.sleep(0.5)
