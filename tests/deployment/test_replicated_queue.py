"""Newer servers hold a delivery back until it is replicated, but not the end of its pull."""

from unittest import mock

from nats.aio.msg import Msg

from capneg_workers import StreamReader


async def test_a_pull_gets_the_messages_that_its_end_overtook():
    # Debian's server never does this, so the order is scripted.
    end = Msg(None, headers={"Status": "408", "Nats-Pending-Messages": "3"})
    late = [Msg(None, reply=f"$JS.ACK.s.c.1.{n}.{n}.0.0") for n in (1, 2)]
    inbox = mock.AsyncMock(**{"next_msg.side_effect": [end, *late]})
    store = mock.MagicMock()
    store.bus = mock.AsyncMock(new_inbox=mock.Mock(), **{"subscribe.return_value": inbox})
    assert await StreamReader(store, "s").pull("c", 5) == late
