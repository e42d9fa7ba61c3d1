"""One client's conversation with a server, and the only way between the two.

Nothing reaches the server before `Inbound` has passed it, and nothing reaches the client before
`Outbound` has, under a permit that still stands at that moment.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from importlib.metadata import version
from typing import Any, Final, NamedTuple

from capneg._gateway.jsonrpc import INVALID_REQUEST, Fault, Id, Message, failure, result
from capneg._gateway.mcp import features
from capneg._gateway.mcp.definitions import Definitions
from capneg._gateway.mcp.inbound import Inbound
from capneg._gateway.mcp.offer import Offer
from capneg._gateway.mcp.outbound import Outbound, check_request
from capneg._gateway.mcp.path_checks import PathChecks
from capneg._gateway.mcp.peer import Flight, Mailbox, Peer
from capneg._gateway.mcp.refusals import refusal
from capneg._gateway.mcp.revisions import check_version, meta_of
from capneg._gateway.mcp.tasks import Tasks
from capneg._gateway.mcp.upstream import Upstream
from capneg._gateway.permit import Permit
from capneg._readers.mcp.server import META, STATELESS_REVISION
from capneg_schemas.errors import Denied, Error, Unavailable

Replies = AsyncGenerator[Message, None]
"""What belongs to one request. The last is its reply, unless the client has cancelled it."""

_SUBSCRIPTION_KEY: Final = f"{META}subscriptionId"
_MOST_ASKED: Final = 1000
_CANCELLED: Final[Message] = {}


class _Call(NamedTuple):
    request: Message
    progress_token: object
    permit: Permit


class Session:
    """`on_change` is told when a granted tool is no longer as pinned."""

    def __init__(
        self,
        upstream: Upstream,
        offer: Callable[[], Offer],
        revision: str,
        permit: Permit,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.revision = revision
        self.permit = permit
        """The client's latest, for what the server sends by itself."""
        self._peer = Peer(upstream, revision, self._heard)
        tasks = Tasks()
        self._definitions = Definitions(
            self._peer, lambda *named: offer().is_variant(*named), on_change
        )
        paths = PathChecks(offer, self._peer, is_local=upstream.is_local)
        self._inbound = Inbound(revision, paths, self._definitions, tasks)
        self._outbound = Outbound(revision, self._definitions, tasks)
        self._turn = asyncio.Lock()
        self._calls: dict[Flight, _Call] = {}
        self._queued: dict[int, Id | None] = {}
        """The ids of the messages that are yet to be passed on, and are not cancelled."""
        self._asked: dict[Id, str] = {}
        """The server's requests that the client has yet to answer, with their methods."""
        self._unsolicited = Mailbox()
        self.is_greeted = revision == STATELESS_REVISION
        self._users = 0
        self._last_used = time.monotonic()

    @property
    def ending(self) -> Error | None:
        return self._peer.ending

    @property
    def idle_seconds(self) -> float:
        return 0 if self._users else time.monotonic() - self._last_used

    async def accept(self, message: Message, size: int, permit: Permit) -> Replies | None:
        """Pass the message on, or raise. Only a request has replies."""
        self.permit = permit
        with self._in_use():
            if "method" not in message:
                # It takes no turn: the server may answer nothing until it has this.
                await self._pass_answer(message, size, permit)
                return None
            if message["method"] == "notifications/cancelled" and "id" not in message:
                self._cancel(message.get("params", {}).get("requestId"))
                return None
            self._queued[id(message)] = message.get("id")
            try:
                async with self._turn:
                    return await self._pass_on(message, size, permit)
            finally:
                self._queued.pop(id(message), None)

    async def unsolicited(self, permit: Permit) -> Replies:
        """What the server sends by itself, for as long as the permit and the server last."""

        def confirm() -> None:
            permit.confirm()
            if self.ending:
                raise self.ending

        self.permit = permit
        with self._in_use(), contextlib.suppress(Error):
            while True:
                message = await self._unsolicited.take(confirm)
                if self._is_for(message, permit):
                    yield message

    async def list_tools(self) -> list[Any]:
        return await self._definitions.list_all(self._inbound.listing_params)

    async def close(self) -> None:
        await self._peer.close()

    async def _pass_on(self, message: Message, size: int, permit: Permit) -> Replies | None:
        method = message["method"]
        item = ("method", method)
        try:
            permit.confirm()
            if "id" in message:
                check_version(message, self.revision)
            if method == "initialize" and self.is_greeted:
                raise Fault(INVALID_REQUEST, "the session has begun already", code="bad_message")
        except Denied as denial:
            permit.record([item], denial)
            raise
        if method == "initialize":
            message.setdefault("params", {})
        elif not self.is_greeted and "id" in message:
            await self._greet_for_client()
        headers = {}
        with permit.checking(item) as used:
            permit.require_size(size)
            headers = await self._inbound.check(message, permit, used)
        # The check may have taken a while.
        permit.confirm()
        if id(message) not in self._queued:
            return None
        if "id" not in message:
            if self.is_greeted:
                await self._peer.send(message)
            return None
        if method == "initialize":
            greeting = await self._greet(message["params"])
            return _only(result(message["id"], self._outbound.result(method, greeting, permit)))
        return await self._forward(message, headers, permit)

    async def _greet(self, params: Message) -> Message:
        greeting = await self._peer.ask("initialize", params | {"protocolVersion": self.revision})
        if greeting.get("protocolVersion") != self.revision:
            problem = f"the server no longer speaks {self.revision}, the agreed revision"
            self._peer.ended(error := Unavailable(problem, code="upstream"))
            raise error
        self.is_greeted = True
        return greeting

    async def _greet_for_client(self) -> None:
        identity = {"name": "capneg", "version": version("capneg")}
        await self._greet({"capabilities": {}, "clientInfo": identity})
        await self._peer.send({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def _cancel(self, request_id: object) -> None:
        """It takes no turn, since the turn may be waiting for the very call that it ends."""
        self._queued = {k: v for k, v in self._queued.items() if v is None or v != request_id}
        for flight, call in self._calls.items():
            if call.request["id"] == request_id:
                self._peer.abandon(flight)
                flight.put(_CANCELLED)

    async def _forward(self, request: Message, headers: dict[str, str], permit: Permit) -> Replies:
        flight, meta = self._peer.prepare(), meta_of(request)
        self._calls[flight] = _Call(request, meta.get("progressToken"), permit)
        if "progressToken" in meta:
            meta["progressToken"] = flight.number
        replies = self._replies(flight)
        try:
            await self._peer.send(request | {"id": flight.number}, headers)
        finally:
            # Once started, it cleans up after itself however it is dropped.
            await anext(replies)
        return replies

    async def _replies(self, flight: Flight) -> Replies:
        request, _, permit = self._calls[flight]
        try:
            with self._in_use():
                yield {}
                while "method" in (message := await flight.take(permit.confirm)):
                    if self._is_for(message, permit):
                        yield message
                if message is not _CANCELLED:
                    yield self._reply(request, message, permit)
        except Denied as denial:
            yield refusal(request, denial)
        finally:
            del self._calls[flight]
            self._peer.abandon(flight)

    def _reply(self, request: Message, reply: Message, permit: Permit) -> Message:
        if isinstance(found := reply.get("result"), dict):
            if isinstance(meta := found.get("_meta"), dict) and _SUBSCRIPTION_KEY in meta:
                meta[_SUBSCRIPTION_KEY] = request["id"]
            return result(request["id"], self._outbound.result(request["method"], found, permit))
        if isinstance(error := reply.get("error"), dict):
            return {"jsonrpc": "2.0", "id": request["id"], "error": error}
        return failure(
            request["id"], Unavailable("the server's reply is malformed", code="upstream")
        )

    async def _pass_answer(self, answer: Message, size: int, permit: Permit) -> None:
        method = self._asked.pop(answer.get("id", ""), None)
        try:
            with permit.checking(("answer", method or "?")):
                permit.confirm()
                permit.require_size(size)
                if method is None:
                    raise Fault(INVALID_REQUEST, "nothing was asked by that id", code="unasked")
                for feature in features.SERVER_REQUESTS.get(method, ()):
                    permit.require("feature", feature)
        except Denied as denial:
            if method:
                self._peer.send_aside(failure(answer["id"], denial))
            raise
        await self._peer.send(answer)

    def _heard(self, message: Message, during: Flight | None) -> None:
        method = message["method"]
        if method == "notifications/tools/list_changed":
            self._definitions.doubt()
        if method == "ping" and "id" in message:
            self._peer.send_aside(result(message["id"], {}))
            return
        mailbox = self._mailbox(message, during)
        if mailbox is None:
            return
        if "id" in message:
            permit = self._calls[mailbox].permit if isinstance(mailbox, Flight) else self.permit
            try:
                permit.confirm()
                check_request(message, permit)
            except Denied as denial:
                self._peer.send_aside(failure(message["id"], denial))
                return
            self._asked[message["id"]] = method
            if len(self._asked) > _MOST_ASKED:
                del self._asked[next(iter(self._asked))]
        mailbox.put(message)

    def _mailbox(self, message: Message, during: Flight | None) -> Mailbox | None:
        """Where it goes, with the client's own ids put back. None if its request is over."""
        params, meta = message.get("params"), meta_of(message)
        is_progress = message["method"] == "notifications/progress" and isinstance(params, dict)
        if is_progress or _SUBSCRIPTION_KEY in meta:
            holder = message["params"] if is_progress else meta
            key = "progressToken" if is_progress else _SUBSCRIPTION_KEY
            flight = self._peer.flight(holder.get(key))
            if flight is None or (call := self._calls.get(flight)) is None:
                return None
            holder[key] = call.progress_token if is_progress else call.request["id"]
            return flight
        if during in self._calls:
            return during
        # Over stdio nothing tells what it belongs to, and a client need not keep a stream open.
        waiting = (flight for flight in reversed(self._calls) if self._peer.flight(flight.number))
        return next(waiting, self._unsolicited)

    def _is_for(self, message: Message, permit: Permit) -> bool:
        if "id" not in message:
            return self._outbound.lets_through(message, permit)
        needs = features.SERVER_REQUESTS.get(message["method"], ())
        return all(permit.shows("feature", name) for name in needs)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._last_used = time.monotonic()


async def _only(reply: Message) -> Replies:
    yield reply
