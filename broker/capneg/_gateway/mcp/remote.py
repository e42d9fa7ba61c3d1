"""One client's conversation with a served provider, under a lease.

It enforces nothing, since a requester could leave it out. The provider's gateway does.
"""

import asyncio
import contextlib
import logging
import random
import re
from typing import Final

from capneg._gateway.mcp.leases import LeasedServer, pins_of
from capneg._gateway.mcp.protocol import (
    DENIED_KEY,
    PENDING_KEY,
    TOOLS_CHANGED,
    Replies,
    refusal,
    withheld_in,
)
from capneg._messages import printable
from capneg._readers import META, STATELESS_REVISION
from capneg._tasks import end
from capneg._upstream import (
    DENIED,
    INTERNAL_ERROR,
    METHOD_NOT_FOUND,
    Id,
    Mailbox,
    Message,
    StreamableHttpTransport,
    TaskRoutes,
    Unreachable,
    is_id,
    reply_for,
)
from capneg_schemas.errors import Denied, Error

_CANCEL: Final = "notifications/cancelled"
_ACKNOWLEDGED: Final = "notifications/subscriptions/acknowledged"
_CANCELLED: Final[Message] = {}
_NO_SUCH_TOOL: Final = re.compile(
    r"(MCP error \S+ )?(Unknown tool\b|Tool \S+ not found)|capneg\b.* is no longer listed by"
)
_FIRST_PAUSE: Final = 0.05
_LONGEST_PAUSE: Final = 5.0
_MOST_RELISTINGS: Final = 3
"""The next grant may have come for another reason than the tools that a listing waits for."""

_log = logging.getLogger("capneg")


class RemoteSession:
    def __init__(self, server: LeasedServer) -> None:
        self.server = server
        self.is_initialized = False
        routes = server.stateless_tasks if server.revision == STATELESS_REVISION else TaskRoutes()
        self._transport = StreamableHttpTransport(server, self, server.revision, routes=routes)
        server.transports.add(self._transport)
        self._has_listed = False
        self._withheld: dict[str, Message] = {}
        self._waiting: dict[Id, tuple[Message, Mailbox]] = {}
        self._unsolicited = Mailbox()
        self._cancelling: set[asyncio.Task[None]] = set()
        self._readers = 0
        self._is_closed = False
        server.on_tools_changed.add(self._tell_tools_changed)

    @property
    def is_read(self) -> bool:
        """Whether its client is waiting for anything."""
        return bool(self._waiting or self._readers)

    async def ask(self, request: Message) -> Replies:
        replies = self._replies(request)
        # Start the generator, so that the request is sent in its turn.
        await anext(replies)
        return replies

    async def accept(self, message: Message) -> Replies | None:
        """Pass the message on, or raise. Only a request has replies."""
        if "method" in message and "id" in message:
            return await self.ask(message)
        named = message.get("params", {}).get("requestId")
        if message.get("method") == _CANCEL and is_id(named) and named in self._waiting:
            self._waiting.pop(named)[1].put(_CANCELLED)
        await self._transport.send(message)
        return None

    async def unsolicited(self) -> Replies:
        self._readers += 1
        try:
            with contextlib.suppress(Denied):
                while True:
                    yield await self._unsolicited.take(self._is_open)
        finally:
            self._readers -= 1

    async def close(self) -> None:
        self._is_closed = True
        self.server.on_tools_changed.discard(self._tell_tools_changed)
        await end(*self._cancelling)
        await self._transport.aclose()
        self.server.transports.discard(self._transport)

    def received(self, message: Message, during: Id | None) -> None:
        if during is None:
            if "method" in message:
                self._unsolicited.put(message)
        elif waiting := self._waiting.get(during):
            waiting[1].put(message)

    def failed(self, request_id: Id, error: Error) -> None:
        if waiting := self._waiting.get(request_id):
            self._note_outcome(waiting[0], error)
        self.received(reply_for(request_id, error), request_id)

    def ended(self, cause: Error) -> None:
        """Over HTTP, each request fails by itself."""

    def _is_open(self) -> bool:
        if self._is_closed:
            raise Denied("the session is closed", code="closed")
        return True

    async def _replies(self, request: Message) -> Replies:
        """The first is empty, and says that the request is sent."""
        request_id, mailbox = request["id"], Mailbox()
        entry = self._waiting[request_id] = request, mailbox
        pause, is_acknowledged, is_answered = _FIRST_PAUSE, False, False
        pins, waits = self.server.pins, self._waits_for(request)
        is_subscription = request["method"] == "subscriptions/listen"
        try:
            await self._transport.send(request)
            yield {}
            while (message := await mailbox.take(self._is_open)) is not _CANCELLED:
                if is_subscription and message.get("method") == _ACKNOWLEDGED:
                    if not is_acknowledged:
                        yield message
                    is_acknowledged, pause = True, _FIRST_PAUSE
                elif "method" in message:
                    yield message
                elif is_acknowledged and _error_of(message).get("code") == INTERNAL_ERROR:
                    # The subscription's replica has gone, and another can take it over.
                    await asyncio.sleep(pause * random.uniform(0.5, 1))
                    pause = min(2 * pause, _LONGEST_PAUSE)
                    await self._transport.send(request)
                elif waits and _is_pending(request, message) and await self._outgrows(pins):
                    pins, waits = self.server.pins, waits - 1
                    await self._transport.send(request)
                else:
                    is_answered = True
                    self.is_initialized |= request["method"] == "initialize" and "result" in message
                    if request["method"] == "tools/list":
                        self._note_listing(message)
                    self._note_outcome(request, message)
                    yield _for_client(request, message)
                    return
        except Error as error:
            self._note_outcome(request, error)
            yield refusal(request, error)
        finally:
            if self._waiting.get(request_id) is entry:
                del self._waiting[request_id]
                if not (is_answered or self._is_closed):
                    self._cancel(request_id)

    def _note_outcome(self, request: Message, outcome: Message | Error) -> None:
        """Tell the broker of a tool that turns out not to be served."""
        if isinstance(outcome, Unreachable):
            # A provider that is at none of its endpoints serves none of its tools.
            self.server.report_miss(next(iter(self.server.agreed.tools), ""), is_outage=True)
        elif isinstance(outcome, dict) and request["method"] == "tools/call":
            tool = str(request.get("params", {}).get("name"))
            if _lacks_tool(outcome, tool):
                self.server.report_miss(tool)

    def _waits_for(self, request: Message) -> int:
        """How many new grants it may wait for. After its first listing, a client hears of more."""
        if request["method"] == "tools/list":
            return 0 if self._has_listed else _MOST_RELISTINGS
        return int(request["method"] == "tools/call")

    def _note_listing(self, reply: Message) -> None:
        if isinstance(page := reply.get("result"), dict):
            self._has_listed |= page.get("nextCursor") is None
            logged, self._withheld = self._withheld, withheld_in(page)
            for name, note in self._withheld.items():
                if note != logged.get(name):
                    line = f"{name[:200]}: {str(note.get('reason'))[:1000]}"
                    _log.warning("withheld by the provider: %s", printable(line))
            if _meta_of(reply).pop(PENDING_KEY, None) and not page["_meta"]:
                del page["_meta"]

    async def _outgrows(self, pins: object) -> bool:
        """Whether a grant with other tools comes, as one does when the server has a new tool."""
        return await self.server.awaits(lambda grant: pins_of(grant) != pins)

    def _cancel(self, request_id: Id) -> None:
        """For a client that has stopped reading."""

        async def cancel() -> None:
            notice = {"jsonrpc": "2.0", "method": _CANCEL, "params": {"requestId": request_id}}
            with contextlib.suppress(Error):
                await self._transport.send(notice)

        task = asyncio.create_task(cancel())
        self._cancelling.add(task)
        task.add_done_callback(self._cancelling.discard)

    def _tell_tools_changed(self) -> None:
        if self.is_initialized:
            self._unsolicited.put(TOOLS_CHANGED)
        for request_id, (request, mailbox) in self._waiting.items():
            topics = request.get("params", {}).get("notifications")
            if isinstance(topics, dict) and topics.get("toolsListChanged"):
                meta = {f"{META}subscriptionId": request_id}
                mailbox.put(TOOLS_CHANGED | {"params": {"_meta": meta}})


def _error_of(reply: Message) -> Message:
    return error if isinstance(error := reply.get("error"), dict) else {}


def _meta_of(reply: Message) -> Message:
    found = reply.get("result")
    meta = found.get("_meta") if isinstance(found, dict) else None
    return meta if isinstance(meta, dict) else {}


def _lacks_tool(reply: Message, tool: str) -> bool:
    """In the words of `serve`, or else in those of the specification and its SDKs."""
    error, found = _error_of(reply), reply.get("result")
    if error.get("code") == METHOD_NOT_FOUND:
        return True
    is_failure = isinstance(found, dict) and found.get("isError")
    content = found.get("content") if isinstance(found, dict) and is_failure else None
    first = content[0] if isinstance(content, list) and content else None
    words = first.get("text") if isinstance(first, dict) else error.get("message")
    return isinstance(words, str) and bool(_NO_SUCH_TOOL.match(words[:300])) and tool in words


def _is_pending(request: Message, reply: Message) -> bool:
    """Whether `serve` held back a call or a definition because the grant is older than the tool."""
    if request["method"] == "tools/list":
        return PENDING_KEY in _meta_of(reply)
    return _meta_of(reply).get(DENIED_KEY) == "tool_pending"


def _for_client(request: Message, reply: Message) -> Message:
    error = _error_of(reply)
    if error.get("code") != DENIED:
        return reply
    cause = str(error.get("message")).removeprefix("capneg: ")
    code = error["data"].get("capneg") if isinstance(error.get("data"), dict) else None
    _log.warning("denied: %s", printable(cause))
    return refusal(request, Denied(cause, code=str(code or "denied")))
