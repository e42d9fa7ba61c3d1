"""Copies of a request get round a frozen worker, and never make its outcome worse."""

import asyncio

import pytest

from capneg._client.channel import _tells_to_wait
from capneg._client.retry import hedged
from capneg_schemas.wire import Bundled, Done, Failed

GRANTED, REFUSAL = Done(), Failed(error="unavailable", code="rate_limited", message="")


class Workers:
    """Each request gets a future, which `on_request` may settle."""

    def __init__(self, on_request):
        self.replies = []
        self._on_request = on_request

    async def send(self, seconds):
        self.replies.append(reply := asyncio.Future())
        self._on_request(self.replies)
        return await asyncio.wait_for(reply, seconds)

    async def ask(self, timeout=0.6, may_hedge=True):
        options = {"may_hedge": lambda: may_hedge, "is_refusal": _tells_to_wait}
        return await hedged(self.send, timeout, **options)


@pytest.mark.parametrize("refusal", [REFUSAL, Bundled(replies=(None, REFUSAL))])
@pytest.mark.parametrize("then", [GRANTED, None])
async def test_the_refusal_of_a_copy_counts_only_if_no_other_reply_comes(refusal, then):
    def refuse_the_copy(replies):
        if len(replies) == 2:
            replies[1].set_result(refusal)
            if then:
                asyncio.get_running_loop().call_later(0.01, replies[0].set_result, then)

    workers = Workers(refuse_the_copy)
    assert (await workers.ask(), len(workers.replies)) == (then or refusal, 2)


async def test_a_refusal_before_any_copy_counts_at_once():
    workers = Workers(lambda replies: replies[0].set_result(REFUSAL))
    assert (await workers.ask(60), len(workers.replies)) == (REFUSAL, 1)


async def test_the_reply_to_a_copy_ends_the_wait_for_the_others():
    workers = Workers(lambda replies: len(replies) == 2 and replies[1].set_result(GRANTED))
    assert await workers.ask() is GRANTED
    await asyncio.wait(workers.replies, timeout=0.1)
    assert workers.replies[0].cancelled()


async def test_no_copy_is_sent_past_the_budget():
    workers = Workers(lambda _: None)
    with pytest.raises(TimeoutError):
        await workers.ask(0.4, may_hedge=False)
    assert len(workers.replies) == 1
