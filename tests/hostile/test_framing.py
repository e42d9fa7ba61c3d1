"""No subject, header or payload that NATS delivers can disturb the connection that receives it."""

import asyncio
import random

import pytest

from capneg._nats import Bus
from capneg._readers.credentials import read_credentials
from capneg_schemas.credentials import WorkerCredentials
from tests.support.sweep import seeds
from tests.support.waiting import PATIENCE, eventually
from tests.support.wire import publication, write

# What NATS takes within a subject, and Python for white space, a number or no text at all.
ODD = [b"\x0b", b"\x0c", b"\x1c", b"\x85", b"\xc2\xa0", b"\xff", b"\0", b"1", b"12", b"a", b"MSG"]
PROTOCOL = [
    *(b"\r\n", b"\r\n", b"\n", b"\r", b" ", b"\t", b"0", b"7", b"99999999", b"\xff", b"a: b"),
    *(b"NATS/1.0", b"NATS/1.0 503", b"-ERR 'x'\r\n", b"PING\r\n", b"INFO {\r\n", b"MSG a 1 0\r\n"),
]


class Listener:
    """A worker's connection, on a subject that no worker hears."""

    def __init__(self, wire):
        self.wire = wire
        self.prefix = f"capneg.v0.from.{wire.name}.".encode()
        self.heard = []
        self.unreadable = self.returns = 0
        self.bus = Bus(on_unreadable=self.note_unreadable, on_return=self.note_return)

    def note_unreadable(self):
        self.unreadable += 1

    def note_return(self):
        self.returns += 1

    async def hear(self, *commands):
        """What arrives of them, which is known once a later message has."""
        self.heard.clear()
        write(self.wire.connection, *commands, publication(self.prefix + b"end"))
        await eventually(lambda: self.heard and self.heard[-1].subject.endswith(".end"))
        assert (self.bus.is_connected, self.returns) == (True, 0)
        return self.heard[:-1]


@pytest.fixture
async def listener(stack, wire):
    listener = Listener(wire)

    async def keep(message):
        listener.heard.append(message)

    access = read_credentials(stack.folder / "worker.creds", WorkerCredentials).bus
    await listener.bus.open(access, name="test", inbox="unused")
    try:
        await listener.bus.subscribe(listener.prefix.decode() + "*", cb=keep)
        await asyncio.wait_for(listener.bus.flush(PATIENCE), PATIENCE)
        yield listener
    finally:
        await listener.bus.shut()


@pytest.mark.parametrize("headers", [b"0\r\n\r\n-ERR 'x'\r\n", b"99999999\r\n"])
async def test_headers_are_never_taken_for_the_servers_word(listener, headers):
    """A trap of nats-py: the parser takes a header block that starts with digits for part of the
    control line, and splits a subject at a vertical tab. One message can close or deafen its
    receiver. capneg cuts the stream into messages itself."""
    heard = await listener.hear(publication(listener.prefix + b"a", b"body", headers=headers))
    assert [(each.reply, each.data) for each in heard] == [("", b"body")]


@pytest.mark.parametrize("space", ["\v", "\f"])
async def test_a_subject_is_split_only_where_nats_splits_it(listener, space):
    subject, reply = f"{listener.prefix.decode()}a{space}1", f"b{space}2{space}c"
    heard = await listener.hear(publication(subject.encode(), b"body", reply.encode()))
    assert [(each.subject, each.reply, each.data) for each in heard] == [(subject, reply, b"body")]


async def test_oversized_headers_are_left_out_and_counted(listener):
    """A trap of nats-py: no queue counts the size of headers. capneg leaves out those over 8 KiB,
    and reads 16 lines of the others."""

    def with_lines(count):
        lines = b"".join(b"%d: b\r\n" % n for n in range(count))
        return publication(listener.prefix + b"a", b"body", headers=b"NATS/1.0\r\n%s\r\n" % lines)

    few, many = await listener.hear(with_lines(2), with_lines(200_000))
    assert (few.headers, few.data) == ({"0": "b", "1": "b"}, b"body")
    assert (many.headers, many.data, listener.unreadable) == (None, b"body", 1)


async def test_each_random_message_arrives_as_sent_or_is_counted(listener):
    def some(pieces, least):
        return b"".join(chance.choices(pieces, k=chance.randint(least, 4)))

    chance, sent = random.Random(0), []
    for number in range(seeds(2000, full=50_000)):
        headers = chance.choice([None, some(PROTOCOL, 0), b"NATS/1.0" + some(PROTOCOL, 0)])
        payload = some(PROTOCOL, 0) + b"#%d" % number
        sent.append((listener.prefix + some(ODD, 1), payload, some(ODD, 0), headers))
    heard = await listener.hear(*(publication(*each) for each in sent))
    assert len(heard) + listener.unreadable == len(sent)
    assert len(heard) > len(sent) / 10 < listener.unreadable
    for each in heard:
        original = sent[int(each.data.rpartition(b"#")[2])]
        assert (each.subject.encode(), each.data, each.reply.encode()) == original[:3]
