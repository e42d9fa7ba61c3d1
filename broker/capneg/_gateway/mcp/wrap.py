"""`capneg mcp wrap`: stand between one client and one server, and decide in this process.

The client's first request opens the session (`handshake`) under provisional terms, which cover
only the handshake and what the server asks of its client. The first listing of that session gives
the grant (`local_lease`).
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Final, Self

from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.handshake import Connection, Handshake, Opened, own_request
from capneg._gateway.mcp.local import Call, LocalBroker, LocalGrant, LocalLog, Unconfirmed
from capneg._gateway.mcp.local_lease import LocalLease
from capneg._gateway.mcp.offer import ServerSettings
from capneg._gateway.mcp.protocol import Replies
from capneg._gateway.mcp.questions import Questions, cannot_ask
from capneg._gateway.mcp.session import Session
from capneg._gateway.mcp.stdio import StdioEndpoint
from capneg._readers import HANDSHAKE_REVISIONS, STATELESS_REVISION
from capneg._tasks import end
from capneg._upstream import Fault, McpUpstream, Message, for_operator, result, stated_version
from capneg_schemas.decision import Decision, Rejected
from capneg_schemas.errors import Denied, Error

_GREETINGS: Final = ("initialize", "server/discover")
_WATCH_SECONDS: Final = 0.1
_INITIALIZED_SECONDS: Final = 5.0
"""How long the first listing waits for a client to complete its handshake."""

_log = logging.getLogger("capneg")


class WrapGateway:
    """It ends with `Rejected` once it is clear that no client could get a grant.

    `report` gets new terms.
    """

    def __init__(
        self,
        client: StdioEndpoint,
        upstream: McpUpstream,
        broker: LocalBroker,
        settings: ServerSettings,
        call_log: LocalLog,
        report: Callable[[str, Decision], None],
        *,
        observe: bool,
    ) -> None:
        self._client = client
        self._upstream = upstream
        self._broker = broker
        self._settings = settings
        self._call_log = call_log
        self._report = report
        account = broker.account(settings.agent)
        self._grant = LocalGrant(broker.requester, account, call_log, observe=observe)
        self._questions = Questions(client.tell, settings.agent or upstream.origin.source)
        self._connection = Connection(upstream)
        self._lock = asyncio.Lock()
        self._lease: LocalLease | None = None
        self._probing: asyncio.Task[Opened] | None = None
        self._is_initialized = False
        self._may_list = asyncio.Event()
        self._background: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        with for_operator(self._upstream.origin.source):
            with self._reporting_rejection():
                self._handshake().check_request()
            await self._connection.start()
        self._start(self._watch_start())
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            await end(*self._background, self._probing)
            if failure is None:
                with for_operator(self._upstream.origin.source):
                    await self._decide_at_least_once()
        finally:
            await self._close_session()
            await self._connection.close()

    def malformed(self, fault: Fault) -> None:
        _log.warning("refused: %s", fault)
        self._call_log.call(self._grant.id, [("message", "malformed")], fault, False)

    async def handle(self, message: Message, size: int) -> None:
        if self._questions.take_answer(message):
            return
        can_ask = "method" in message and self._questions.can_ask(message)
        if replies := await self._accept_confirmed(message, size, can_ask=can_ask):
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    self._client.tell(reply)

    async def _accept_confirmed(
        self, message: Message, size: int, *, can_ask: bool
    ) -> Replies | None:
        """Once its user has confirmed a call, that goes through every check again."""
        with self._recording_denial(message):
            confirmed = self._questions.confirmed_in(message)
        while True:
            try:
                return await self._accept(message, size, confirmed)
            except Unconfirmed as unconfirmed:
                if not can_ask:
                    _log.warning("denied: %s", denial := cannot_ask(unconfirmed))
                    raise denial from None
                confirmed = unconfirmed.call
            if stated_version(message) is not None:
                self._client.tell(self._questions.input_required(message, confirmed))
                return None
            with self._recording_denial(message):
                if not await self._questions.ask(message, confirmed):
                    return None

    @contextlib.contextmanager
    def _recording_denial(self, call: Message) -> Iterator[None]:
        try:
            yield
        except Denied as denial:
            _log.warning("denied to %s: %s", self._grant.holder, denial)
            items = ("method", call["method"]), ("tool", call["params"].get("name"))
            self._call_log.call(self._grant.id, items, denial, False)
            raise

    async def _accept(self, message: Message, size: int, confirmed: Call | None) -> Replies | None:
        method = message.get("method")
        if method == "initialize" and self._probing:
            # The client has given up on a server that ignores `server/discover`.
            self._probing.cancel()
        if method not in (None, "ping"):
            async with self._lock:
                await self._prepare_for(message, size)
                if self._lease and method == "initialize":
                    replies = await self._pass_on(self._lease.session, message, size)
                    self._is_initialized = True
                    return replies
        if self._lease is None:
            if method == "ping" and "id" in message:
                self._client.tell(result(message["id"], {}))
            return None
        self._questions.follow_cancellation(message)
        replies = await self._pass_on(self._lease.session, message, size, confirmed)
        if method == "notifications/initialized":
            self._may_list.set()
        return replies

    async def _pass_on(
        self, session: Session, message: Message, size: int, confirmed: Call | None = None
    ) -> Replies | None:
        # An answer goes to the session even with no grant, so that the server is told.
        permit = self._grant.permit(confirmed) if "method" in message else session.permit.anew()
        return await session.accept(message, size, permit)

    async def _prepare_for(self, message: Message, size: int) -> None:
        """Raise `Denied` unless there are terms to check the message against."""
        revision, grant = self._lease.session.revision if self._lease else None, self._grant
        try:
            if protocol.needs_agreement(message, revision, self._is_initialized):
                await self._open_session(message, size)
            if self._lease is None:
                return
            needs_grant = "id" in message and message["method"] not in _GREETINGS
            if needs_grant:
                self._may_list.set()
                await self._lease.is_settled.wait()
            self._lease.retry()
            if grant.agreed is None or (needs_grant and grant.is_provisional):
                raise grant.refusal.with_traceback(None)
        except Denied as denial:
            self._call_log.call(None, [("method", message["method"])], denial, False)
            raise

    async def _open_session(self, request: Message, size: int) -> None:
        await self._close_session()
        opening = asyncio.create_task(self._handshake().open(request, size))
        self._probing = opening if request["method"] == "server/discover" else None
        try:
            await asyncio.wait([opening])
        finally:
            self._probing = None
            if not opening.done():
                await end(opening)
        if opening.cancelled():
            raise protocol.unsupported(request, HANDSHAKE_REVISIONS[0])
        try:
            with self._reporting_rejection():
                lease = self._begin(opening.result())
        except Denied:
            raise
        except Error as error:
            self._stop(error)
            raise
        self._start(self._keep(lease))
        self._start(self._relay(lease.session))

    def _handshake(self) -> Handshake:
        return Handshake(
            self._upstream, self._connection, self._broker, self._settings, self._grant
        )

    def _begin(self, opened: Opened) -> LocalLease:
        self._lease = LocalLease(
            self._upstream, self._broker, self._settings, self._grant, opened, self._publish
        )
        self._connection.deliver_early()
        if opened.revision == STATELESS_REVISION:
            self._may_list.set()
        return self._lease

    async def _keep(self, lease: LocalLease) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._may_list.wait(), _INITIALIZED_SECONDS)
        try:
            await lease.settle(self._upstream.timeout)
        except Rejected:
            # The requests that were waiting are told first.
            lease.is_settled.set()
            await asyncio.sleep(_WATCH_SECONDS)
            raise
        await lease.keep_renewed()

    async def _relay(self, session: Session) -> None:
        """Pass on the server's own messages whenever there is a grant, until the server ends."""
        while True:
            with contextlib.suppress(Denied):
                async for message in session.unsolicited(self._grant.permit()):
                    self._client.tell(message)
            ending = session.ending
            # The requests that were waiting are told first.
            await asyncio.sleep(_WATCH_SECONDS)
            if ending:
                raise ending

    async def _watch_start(self) -> None:
        """A server may end before its client has said anything. Leaving then tells why."""
        while not self._connection.has_failed_to_start:  # noqa: ASYNC110 - its end has no event
            await asyncio.sleep(_WATCH_SECONDS)
        self._client.stop()

    async def _decide_at_least_once(self) -> None:
        """Input that ends early still shows whether the request can be met."""
        lease = self._lease
        for revision in (HANDSHAKE_REVISIONS[0], STATELESS_REVISION):
            if lease is None:
                with contextlib.suppress(Denied), self._reporting_rejection():
                    lease = self._begin(await self._handshake().open(own_request(revision), 0))
        if lease:
            await lease.settle(0)

    @contextlib.contextmanager
    def _reporting_rejection(self) -> Iterator[None]:
        try:
            yield
        except Rejected as rejection:
            provider = self._settings.agent or self._upstream.origin.source
            self._call_log.decision(None, provider, rejection.decision)
            self._publish(provider, rejection.decision)
            raise

    def _publish(self, provider: str, decision: Decision) -> None:
        self._report(f"{self._broker.requester} asks {provider}", decision)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._client.stop(error)

        self._background.append(task := asyncio.create_task(work))
        task.add_done_callback(done)

    def _stop(self, error: Error) -> None:
        try:
            with for_operator(self._upstream.origin.source):
                raise error
        except Error as worded:
            self._client.stop(worded)

    async def _close_session(self) -> None:
        lease, self._lease = self._lease, None
        await end(*self._background)
        self._background.clear()
        self._may_list.clear()
        if lease:
            await lease.session.close()
