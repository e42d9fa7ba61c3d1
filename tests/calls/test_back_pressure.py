"""Honest calls wait their turn, however many or large, and are never taken for a flood."""

import asyncio
import contextlib
from collections import Counter

import pytest

from capneg._client import sessions
from capneg._client.replica import admission
from capneg_schemas.frames import MAX_OPEN_CALLS, MAX_UNRESERVED_BYTES
from tests.calls.support import ALL, Work, needing, outcome
from tests.support.waiting import eventually

LARGE = "x" * (2 * MAX_UNRESERVED_BYTES)


@pytest.fixture(autouse=True)
def nobody_floods(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "floods" in each.getMessage()]


@pytest.fixture
def little_waste(monkeypatch):
    """A hundred frames of no use make a flood."""
    monkeypatch.setattr(sessions, "_WASTE_BURST", 100)
    monkeypatch.setattr(sessions, "_WASTE_IN_HAND", 60)
    monkeypatch.setattr(sessions, "_WASTE_PER_SECOND", 200)


@contextlib.asynccontextmanager
async def processes(stack, grant, count):
    """The grant, over that many connections of its holder."""
    async with contextlib.AsyncExitStack() as exits:
        agents = [
            await exits.enter_async_context(stack.connect(grant.holder)) for _ in range(count)
        ]
        yield [await each.accept(grant) for each in agents]


@pytest.mark.usefixtures("little_waste")
@pytest.mark.parametrize("text", ["small", LARGE], ids=["many", "large"])
async def test_calls_past_a_holders_allowance_wait(stack, join, monkeypatch, text):
    monkeypatch.setattr(admission, "_MOST_CALLS", 4)
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions)
    grant = await planner.negotiate(coder.name, ALL)
    running = await work.running(grant)
    async with processes(stack, grant, 2) as grants:
        calls = (each.call("echo", {"text": text}) for each in grants * 80)
        assert await asyncio.gather(*calls) == [text] * 160
    work.go.set()
    assert await running == grant.id


@pytest.mark.usefixtures("little_waste")
async def test_calls_that_are_denied_are_slowed(join, monkeypatch):
    monkeypatch.setattr(admission, "_MOST_CALLS", 4)
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions)
    grant = await planner.negotiate(coder.name, needing("wait"))
    running = await work.running(grant)
    calls = (outcome(grant.call("echo", {"text": LARGE})) for _ in range(30))
    assert set(await asyncio.gather(*calls)) == {"not_granted"}
    work.go.set()
    assert await running == grant.id


async def test_a_call_that_gives_up_waiting_was_not_sent_and_keeps_no_room(join, monkeypatch):
    monkeypatch.setattr(admission, "_MOST_CALLS", 1)
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions)
    grant = await planner.negotiate(coder.name, ALL)
    running = await work.running(grant)
    with pytest.raises(Exception, match="before the call was sent"):
        await grant.call("echo", {"text": LARGE}, timeout=0.1)
    running.cancel()
    assert await grant.call("echo", {"text": LARGE}, timeout=20) == LARGE
    allowance = coder._replica._holders[planner.name].allowance
    await eventually(lambda: not (allowance.calls or allowance.line))


@pytest.mark.usefixtures("little_waste")
async def test_what_is_on_its_way_when_a_stream_is_closed_is_no_flood(join):
    async def pages():
        while True:
            yield "x" * 400_000

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([pages])
    grant = await planner.negotiate(coder.name, needing("pages"))
    for _ in range(3):
        async with contextlib.aclosing(grant.stream("pages")) as items:
            assert len(await anext(items)) == 400_000


@pytest.mark.environment
@pytest.mark.parametrize(
    ("count", "each", "size"), [(1, 120, 900_000), (8, 15, 3_000_000), (24, MAX_OPEN_CALLS, 1)]
)
async def test_at_the_real_limits(stack, join, count, each, size):
    async def embed(text: str):
        await asyncio.sleep(0.2)
        return len(text)

    coder, planner, text = await join("coder"), await join("planner"), "x" * size
    await coder.serve([embed], concurrency=256)
    grant = await planner.negotiate(coder.name, needing("embed"))
    async with processes(stack, grant, count) as grants:
        calls = (outcome(one.call("embed", {"text": text})) for one in grants * each)
        assert Counter(await asyncio.gather(*calls)) == {size: count * each}
