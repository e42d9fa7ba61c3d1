"""Copies of a request get round a frozen worker, and never make its outcome worse."""

import asyncio

import pytest

from capneg._client.channel import _tells_to_wait
from capneg._client.retry import hedged
from capneg_schemas.wire import Done, Failed

GRANTED, REFUSAL = Done(), Failed(error="unavailable", code="rate_limited", message="")


class Workers:
    """`on_request` gets the number of each request, and the function that delivers a reply."""

    def __init__(self, on_request):
        self.sent = 0
        self._arrivals = asyncio.Queue()
        self._on_request = on_request

    async def send(self):
        self.sent += 1
        self._on_request(self.sent, self._arrivals.put_nowait)

    async def ask(self, timeout=0.6, may_hedge=True):
        options = {"may_hedge": lambda: may_hedge, "is_refusal": _tells_to_wait}
        return await hedged(self.send, self._arrivals, lambda reply: reply, timeout, **options)


@pytest.mark.parametrize("then", [GRANTED, None])
async def test_the_refusal_of_a_copy_counts_only_if_no_other_reply_comes(then):
    def refuse_the_copy(number, deliver):
        if number == 2:
            deliver(REFUSAL)
            if then:
                asyncio.get_running_loop().call_later(0.01, deliver, then)

    workers = Workers(refuse_the_copy)
    assert (await workers.ask(), workers.sent) == (then or REFUSAL, 2)


async def test_a_refusal_before_any_copy_counts_at_once():
    workers = Workers(lambda _, deliver: deliver(REFUSAL))
    assert (await workers.ask(60), workers.sent) == (REFUSAL, 1)


async def test_the_reply_to_a_copy_ends_the_wait_for_the_others():
    workers = Workers(lambda number, deliver: number == 2 and deliver(GRANTED))
    assert (await workers.ask(), workers.sent) == (GRANTED, 2)


@pytest.mark.parametrize(("timeout", "may_hedge"), [(0.4, False), (0.1, True), (-1, True)])
async def test_no_copy_is_sent_past_the_budget_or_in_a_short_wait(timeout, may_hedge):
    workers = Workers(lambda *_: None)
    with pytest.raises(TimeoutError):
        await workers.ask(timeout, may_hedge)
    assert workers.sent == 1
