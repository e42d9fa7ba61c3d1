"""`capneg watch`: every agent's events, as they happen."""

import asyncio
import json
import sys
from argparse import Namespace

from capneg._clock import now_millis
from capneg._messages import printable
from capneg_ops.commands import _inputs
from capneg_ops.commands._service import until_stopped
from capneg_ops.control import controlling
from capneg_ops.output import Exit, clock_time
from capneg_schemas.canonical import plain
from capneg_schemas.convert import convert
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import Unavailable
from capneg_schemas.events import Cursor, Event
from capneg_schemas.fields import Duration, agent_name
from capneg_workers.feed import Feed
from capneg_workers.ledger import ANY

_POLL_SECONDS = 0.2


def run(arguments: Namespace) -> Exit:
    asyncio.run(until_stopped(_watch(arguments)))
    return Exit.SUCCESS


async def _watch(arguments: Namespace) -> None:
    agent = ANY if arguments.agent is None else agent_name(arguments.agent, "--agent")
    ago = 0 if arguments.since is None else convert(arguments.since, Duration, "--since")
    since = now_millis() - 1000 * ago
    cursor = None if arguments.after is None else Cursor.parse(arguments.after)
    async with controlling(_inputs.credentials(arguments, OperatorCredentials)) as control:
        feed = Feed(control.ledger)
        cursor = cursor or await feed.cursor_at(since)
        print("watching; Ctrl-C stops", file=sys.stderr, flush=True)
        while not control.store.bus.closed.is_set():
            try:
                page = await feed.page(cursor, agent)
            except Unavailable:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            for event in page.events:
                print(json.dumps(plain(event)) if arguments.json else _describe(event))
            cursor = Cursor.parse(page.cursor)
            await asyncio.sleep(0 if page.more else _POLL_SECONDS)
        raise Unavailable("NATS closed the connection", code="bus_unavailable")


def _describe(event: Event) -> str:
    pair = f"{event.requester} -> {event.provider}"
    parts = (clock_time(event.time), f"{event.type:<8}", event.grant_id, pair, event.reason)
    return printable("  ".join(filter(None, parts)))
