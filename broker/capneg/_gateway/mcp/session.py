"""One client's conversation with a server. It is the only way between the two.

Nothing reaches the server before `RequestChecker` has passed it, and nothing reaches the client
before `ReplyFilter` has, under a permit that is still valid at that moment.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, NamedTuple

from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.call_terms import CallTerms
from capneg._gateway.mcp.checks import Checked, ReplyFilter, RequestChecker, check_server_request
from capneg._gateway.mcp.offer import LiveOffer
from capneg._gateway.mcp.path_checks import PathChecks
from capneg._gateway.mcp.protocol import TOOLS_CHANGED, Replies, check_version, refusal
from capneg._gateway.mcp.rounds import Rounds
from capneg._gateway.mcp.tasks import TaskRegistry
from capneg._gateway.mcp.tool_pins import ToolPins
from capneg._gateway.permit import Permit
from capneg._readers import META, STATELESS_REVISION
from capneg._upstream import (
    INITIALIZED,
    INVALID_REQUEST,
    Fault,
    Id,
    Mailbox,
    McpClient,
    McpUpstream,
    Message,
    PendingRequest,
    failure,
    meta_of,
    result,
)
from capneg_schemas.calls import Dues
from capneg_schemas.errors import Denied, Error, Unavailable

_SUBSCRIPTION_KEY: Final = f"{META}subscriptionId"
_MOST_ASKED: Final = 1000
_CANCELLED: Final[Message] = {}
_CLOSING_SECONDS: Final = 3.0


class _Forwarded(NamedTuple):
    request: Message
    progress_token: object
    permit: Permit
    round: int
    """Which request of its call it is, if the call had dues. Otherwise 0."""


class Greeted(NamedTuple):
    """A connection whose first exchange is over. It stays its maker's to close."""

    attach: Callable[[Callable[[Message, PendingRequest | None], None]], McpClient]
    """Takes the handler of the server's own messages."""
    greeting: Message
    """The result of `initialize` or `server/discover`."""
    listing_params: Message


class Session:
    """It opens a connection of its own, unless it is given one that is `greeted`."""

    def __init__(
        self,
        upstream: McpUpstream,
        source: LiveOffer,
        revision: str,
        permit: Permit,
        greeted: Greeted | None = None,
    ) -> None:
        self.revision = revision
        self.permit = permit.anew()
        """That of the client's latest message. It governs what the server sends by itself."""
        self._greeted = greeted
        attach = greeted.attach if greeted else partial(upstream.client, revision)
        self._server = attach(self._on_server_message)
        self._listing_params = greeted.listing_params if greeted else {}
        self._tasks = TaskRegistry(self._server, self._listing_params)
        self._pins = ToolPins(
            self._server, upstream.origin, source, permit.holder, self._listing_params
        )
        paths = PathChecks(lambda: source.offer, self._server, upstream, self._listing_params)
        terms = CallTerms(source, self._pins)
        self._checker = RequestChecker(
            revision, paths, self._pins, terms, self._tasks, self._listing_params
        )
        self._filter = ReplyFilter(revision, self._pins, terms, self._tasks)
        self._rounds = Rounds()
        self._lock = asyncio.Lock()
        self._forwarded: dict[PendingRequest, _Forwarded] = {}
        self._queued: dict[int, Id | None] = {}
        """The ids of the messages that are yet to be passed on, and are not cancelled."""
        self._asked: dict[Id, str] = {}
        """The server's requests that the client has yet to answer, with their methods."""
        self._unsolicited = Mailbox()
        self.is_initialized = revision == STATELESS_REVISION
        self._may_list = self.is_initialized
        """Whether the handshake is complete."""
        self._is_closed = False
        self._users = 0
        self._last_used = time.monotonic()

    @property
    def ending(self) -> Error | None:
        return self._server.ending

    @property
    def idle_seconds(self) -> float:
        return 0 if self._users else time.monotonic() - self._last_used

    async def accept(self, message: Message, size: int, permit: Permit) -> Replies | None:
        """Pass the message on, or raise. Only a request has replies."""
        self.permit = permit.anew()
        with self._in_use():
            if "method" not in message:
                # It skips the lock, since the server may answer nothing until it has this.
                await self._pass_answer(message, size, permit)
                return None
            if message["method"] == "notifications/cancelled" and "id" not in message:
                self._cancel(message.get("params", {}).get("requestId"))
                return None
            self._queued[id(message)] = message.get("id")
            try:
                async with contextlib.AsyncExitStack() as turn:
                    await turn.enter_async_context(self._lock)
                    return await self._pass_on(message, size, permit, turn)
            finally:
                self._queued.pop(id(message), None)

    async def unsolicited(self, permit: Permit) -> Replies:
        """What the server sends by itself, for as long as the permit and the server last."""

        def stands() -> bool:
            if self.ending:
                raise self.ending
            return permit.stands()

        self.permit = permit.anew()
        with self._in_use(), contextlib.suppress(Error):
            while True:
                message = await self._unsolicited.take(stands)
                if self._may_receive(message, permit):
                    yield message

    @property
    def tools_in_use(self) -> set[str]:
        """Those of the open calls and of the unfinished tasks."""
        permits = (*(call.permit for call in self._forwarded.values()), *self._tasks.permits)
        return {name for each in permits for kind, name in each.reliance.items if kind == "tool"}

    @property
    def has_tasks(self) -> bool:
        """Whether its client has yet to fetch the outcome of one."""
        return self._tasks.has_uncollected

    async def list_tools(self) -> None:
        """For a new grant: have the offer follow what the server lists now."""
        if not self.is_initialized:
            async with self._lock:
                await self._initialize_for_client()
        await self._pins.list_all()
        self._pins.accept_changes()

    def announce_tools_changed(self) -> None:
        if self.revision != STATELESS_REVISION:
            self._unsolicited.put(TOOLS_CHANGED)
        for pending, (request, *_) in self._forwarded.items():
            topics = request.get("params", {}).get("notifications")
            if isinstance(topics, dict) and topics.get("toolsListChanged"):
                meta = {_SUBSCRIPTION_KEY: request["id"]}
                pending.put(TOOLS_CHANGED | {"params": {"_meta": meta}})

    async def close(self) -> None:
        """The server is told to cancel the open calls and the unfinished tasks."""
        self._is_closed = True
        try:
            await self._pins.close()
            for pending in self._forwarded:
                self._follow_unread(pending)
            await asyncio.gather(
                self._server.cancel(self._forwarded, _CLOSING_SECONDS),
                self._tasks.close(_CLOSING_SECONDS),
            )
        finally:
            if not self._greeted:
                await self._server.aclose()

    async def _pass_on(
        self, message: Message, size: int, permit: Permit, turn: contextlib.AsyncExitStack
    ) -> Replies | None:
        """Closing the `turn` lets later messages go ahead of this one."""
        method = message["method"]
        item = ("method", method)
        try:
            await permit.confirm()
            if "id" in message:
                check_version(message, self.revision)
            if method == "initialize" and self.is_initialized:
                raise Fault(INVALID_REQUEST, "the session has begun already", code="bad_message")
        except Denied as denial:
            permit.record([item], denial)
            raise
        if method == "initialize":
            message.setdefault("params", {})
        elif "id" in message:
            await self._initialize_for_client()
        checked, paid_round = Checked(), 0
        with permit.checking(item) as used:
            permit.require_size(size)
            await self._checker.check(message, permit, used, checked)
            if checked.dues:
                await turn.aclose()
                paid_round = await self._settle(message, checked.dues, permit)
        # The check may have taken a while.
        await permit.confirm()
        if id(message) not in self._queued:
            return None
        if "id" not in message:
            if self.is_initialized:
                await self._server.send(message)
                self._may_list = True
            return None
        if method == "initialize":
            greeting = await self._initialize(message["params"])
            return _only(result(message["id"], self._filter.result(message, greeting, permit)))
        self._may_list = True
        return await self._forward(message, checked.headers, permit, paid_round)

    async def _settle(self, call: Message, dues: Dues, permit: Permit) -> int:
        """Which round of its call the request is. One that will not be forwarded pays nothing."""
        params = call["params"]
        if permit.observe:
            if dues.needs_confirmation:
                raise Denied("a person would have to confirm it", code="needs_confirmation")
            return 0
        await permit.confirm()
        if self._is_closed or self.ending:
            raise Unavailable("the session is over", code="upstream")
        if id(call) not in self._queued:
            return 0
        if not (rounds := self._rounds.take(params, permit)):
            await permit.settle(params["name"], params.get("arguments") or {}, dues)
        return rounds + 1

    async def _initialize(self, params: Message) -> Message:
        if self._greeted:
            greeting = self._greeted.greeting
        else:
            offer = params | {"protocolVersion": self.revision}
            greeting = await self._server.request("initialize", offer)
        if greeting.get("protocolVersion") != self.revision:
            problem = f"the server no longer speaks {self.revision}, the agreed revision"
            self._server.ended(error := Unavailable(problem, code="upstream"))
            raise error
        self.is_initialized = True
        return greeting

    async def _initialize_for_client(self) -> None:
        if not self.is_initialized:
            await self._initialize(protocol.own_greeting())
            await self._server.send(INITIALIZED)
            self._may_list = True

    def _cancel(self, request_id: object) -> None:
        """It skips the lock, whose holder may be waiting for the very call that is cancelled."""
        self._queued = {k: v for k, v in self._queued.items() if v is None or v != request_id}
        for pending, call in self._forwarded.items():
            if call.request["id"] == request_id:
                self._server.abandon(pending)
                pending.put(_CANCELLED)

    async def _forward(
        self, request: Message, headers: dict[str, str], permit: Permit, paid_round: int
    ) -> Replies:
        if self._is_closed:
            raise Unavailable("the session is over", code="upstream")
        pending, meta = self._server.new_request(), meta_of(request)
        self._forwarded[pending] = _Forwarded(
            request, meta.get("progressToken"), permit, paid_round
        )
        if "progressToken" in meta:
            meta["progressToken"] = pending.number
        replies = self._replies(pending)
        try:
            await self._server.send(request | {"id": pending.number}, headers)
        finally:
            # Start the generator, so that its `finally` runs even if nobody reads it.
            await anext(replies)
        return replies

    async def _replies(self, pending: PendingRequest) -> Replies:
        request, _, permit, paid_round = self._forwarded[pending]
        is_read = False
        try:
            with self._in_use():
                yield {}
                while "method" in (message := await pending.take(permit.stands)):
                    if self._may_receive(message, permit):
                        yield message
                if message is not _CANCELLED:
                    reply, is_read = self._reply(request, message, permit), True
                    if paid_round and self.revision == STATELESS_REVISION:
                        found = reply.get("result", {})
                        self._rounds.follow(request["params"], found, paid_round, permit)
                    yield reply
        except Denied as denial:
            problem = f"{denial}. The server had begun this call, so it may have taken effect"
            yield refusal(request, Denied(problem, code=denial.code))
        finally:
            if not is_read:
                self._follow_unread(pending)
            del self._forwarded[pending]
            self._server.abandon(pending)
            for message in filter(_outlasts_its_call, pending.drain()):
                self._latest_mailbox().put(message)

    def _follow_unread(self, pending: PendingRequest) -> None:
        """Even a reply that its client does not get may begin a task, to be cancelled in time."""
        request, _, permit, _ = self._forwarded[pending]
        if request["method"] == "tools/call" and pending.reply:
            self._tasks.begin(pending.reply.get("result"), permit)

    def _reply(self, request: Message, reply: Message, permit: Permit) -> Message:
        if isinstance(found := reply.get("result"), dict):
            if isinstance(meta := found.get("_meta"), dict) and _SUBSCRIPTION_KEY in meta:
                meta[_SUBSCRIPTION_KEY] = request["id"]
            return result(request["id"], self._filter.result(request, found, permit))
        if isinstance(error := reply.get("error"), dict):
            return {"jsonrpc": "2.0", "id": request["id"], "error": error}
        return failure(
            request["id"], Unavailable("the server's reply is malformed", code="upstream")
        )

    async def _pass_answer(self, answer: Message, size: int, permit: Permit) -> None:
        method = self._asked.pop(answer.get("id", ""), None)
        try:
            with permit.checking(("answer", method or "?")):
                await permit.confirm()
                permit.require_size(size)
                if method is None:
                    raise Fault(INVALID_REQUEST, "nothing was asked by that id", code="unasked")
                for feature in protocol.SERVER_REQUESTS.get(method, ()):
                    permit.require("feature", feature)
        except Denied as denial:
            if method:
                self._server.send_soon(failure(answer["id"], denial))
            raise
        await self._server.send(answer)

    def _on_server_message(self, message: Message, during: PendingRequest | None) -> None:
        method = message["method"]
        if method == TOOLS_CHANGED["method"] and self._may_list:
            self._pins.follow_change()
        mailbox = self._mailbox(message, during)
        if mailbox is None:
            return
        if "id" in message:
            permit = (
                self._forwarded[mailbox].permit
                if isinstance(mailbox, PendingRequest)
                else self.permit
            )
            try:
                permit.stands()
                check_server_request(message, permit)
            except Denied as denial:
                self._server.send_soon(failure(message["id"], denial))
                return
            self._asked[message["id"]] = method
            if len(self._asked) > _MOST_ASKED:
                del self._asked[next(iter(self._asked))]
        mailbox.put(message)

    def _mailbox(self, message: Message, during: PendingRequest | None) -> Mailbox | None:
        """The stream for a server's message, or None if its request is over.

        It also puts the client's own progress token or subscription id back into the message.
        """
        params, meta = message.get("params"), meta_of(message)
        is_progress = message["method"] == "notifications/progress" and isinstance(params, dict)
        if is_progress or _SUBSCRIPTION_KEY in meta:
            holder = message["params"] if is_progress else meta
            key = "progressToken" if is_progress else _SUBSCRIPTION_KEY
            pending = self._server.pending(holder.get(key))
            if pending is None or (call := self._forwarded.get(pending)) is None:
                return None
            holder[key] = call.progress_token if is_progress else call.request["id"]
            return pending
        return during if during in self._forwarded else self._latest_mailbox()

    def _latest_mailbox(self) -> Mailbox:
        """Stdio does not say which request a message belongs to, and the client may have no stream
        of its own open, so it goes with the latest request."""
        waiting = (
            pending for pending in reversed(self._forwarded) if self._server.pending(pending.number)
        )
        return next(waiting, self._unsolicited)

    def _may_receive(self, message: Message, permit: Permit) -> bool:
        if "id" not in message:
            return self._filter.lets_through(message, permit)
        needs = protocol.SERVER_REQUESTS.get(message["method"], ())
        return all(permit.shows("feature", name) for name in needs)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._last_used = time.monotonic()


def _outlasts_its_call(message: Message) -> bool:
    """A server's request, or news of a change, may only have travelled with that call."""
    if "method" not in message or _SUBSCRIPTION_KEY in meta_of(message):
        return False
    return "id" in message or message["method"].endswith("/list_changed")


async def _only(reply: Message) -> Replies:
    yield reply
