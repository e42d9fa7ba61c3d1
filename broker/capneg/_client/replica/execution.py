"""One call at a replica: authorise it, record it, run its function, and send what comes of that."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import math
import time
import traceback
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

from msgspec import Raw

from capneg._client.callers import Caller, serving
from capneg._client.guard import Guard, verifier_of
from capneg._client.replica.checks import Catalogue, Checked, Used, asks_no_more
from capneg._client.replica.slots import Slots
from capneg._client.sessions import NotFinite, Session, to_exact_json, to_json
from capneg._client.tracing import server_span
from capneg._client.verification import VerifiedGrant
from capneg._clock import now_millis
from capneg_schemas.errors import CallFailed, Denied, Error, InvalidInput, Unavailable
from capneg_schemas.frames import (
    MAX_FAILURE_LENGTH,
    STREAM_WINDOW,
    Call,
    Failure,
    Item,
    Result,
)
from capneg_schemas.instances import split_address
from capneg_schemas.records import ORDERED
from capneg_schemas.wire import CLOCK_SKEW_SECONDS

_RENEWAL_SECONDS: Final = 3.0
"""How long a call waits for its lease's next grant: after a new offer, or being checked."""
_MOST_GRANTS: Final = 32
_END: Final = object()
_NULL: Final = b"null"
_AS_A_REQUESTER: Final = frozenset(
    f"capneg._client.{module}" for module in ("agent", "calling", "lease", "negotiation")
)
"""An error that came through one of these is about the provider's own grants and calls."""

_log = logging.getLogger("capneg")


@dataclass
class Service:
    """What the calls of one replica share."""

    guard: Guard
    catalogue: Catalogue
    slots: Slots
    threads: ThreadPoolExecutor
    running: set["Execution"] = field(default_factory=set)
    is_draining: bool = False


class Execution:
    """`key` is the one that the session's hello was signed with. `on_end` is called once."""

    def __init__(
        self, service: Service, session: Session, key: str, call: Call, on_end: Callable[[], None]
    ) -> None:
        self._service = service
        self._verifier = verifier_of(service.guard)
        self._catalogue = service.catalogue
        self._session = session
        self._holder, instance = split_address(session.peer.name)
        self._key = key
        self._call = call
        self._on_end = on_end
        self._caller = Caller(self._holder, call.token, service.guard, instance)
        self._deadline = time.monotonic() + (math.inf if call.seconds is None else call.seconds)
        self._grants: deque[VerifiedGrant] = deque()
        """The one that it was sent with, and the renewals that allow it too."""
        self._checked: Checked | None = None
        self._slots: Slots | None = None
        """Where it holds a slot."""
        self._thread: Future[Any] | None = None
        self._renewal: str | None = None
        self._renewing: asyncio.Task[None] | None = None
        self._held_since: float | None = None
        self._credit = STREAM_WINDOW
        self._news: asyncio.Event | None = None
        self.has_started = False
        self._may_have_spent = False
        self._is_over = False
        self._denial = "cancelled"
        """For the record, if it is stopped before it starts."""
        service.running.add(self)
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._clean_up)

    def give_credit(self, amount: int) -> bool:
        if not 0 < amount <= STREAM_WINDOW - self._credit:
            return False
        self._credit += amount
        self._wake()
        return True

    def renew(self, token: str) -> None:
        """One that comes before the call has been checked waits for that."""
        self._renewal = token
        if self._renewing:
            self._renewing.cancel()
        if self._checked:
            self._renewing = asyncio.create_task(self._renew(token, self._checked))

    def cancel(self) -> None:
        """For a caller that no longer listens."""
        if self._end():
            self.task.cancel()

    async def stop(self, error: Error) -> None:
        """The caller is told at once, even if the function does not give way."""
        self._denial = error.code
        if self._end():
            self.task.cancel()
            await self._session.send(self._failure(error))

    async def review(self) -> None:
        """Stop it if its time or its grant is over."""
        try:
            if time.monotonic() > self._deadline:
                raise Unavailable("the call's time ran out, and it was cancelled", code="timeout")
            if self._grants and self._stands():
                self._wake()
        except Error as error:
            await self.stop(error)

    async def _run(self) -> None:
        call = self._call
        facts = {"capneg.requester": self._holder, "capneg.provider": self._session.board.name}
        answer: Result | Failure
        try:
            with server_span(f"serve {call.tool}" if call.tool else "tools", call.trace, facts):
                answer = Result(call.id, Raw(await self._answer()))
        except Error as error:
            answer = self._failure(error)
        except asyncio.CancelledError:
            if self._is_over:
                raise
            answer = failure_of(call.id, self._fault(), started=True)
        except (Exception, SystemExit, BaseExceptionGroup):  # noqa: BLE001 - the replica goes on
            answer = failure_of(call.id, self._fault(), started=True)
        if self._end():
            await self._session.send(answer)
        if not self.has_started:
            await self._session.peer.charge(len(call.arguments))

    async def _answer(self) -> bytes:
        if (tool := self._call.tool) is None:
            grant = await self._admit()
            tools = to_json(self._catalogue.tools(self._verifier.agreement(grant)))
            self._check_size(len(tools))
            return tools
        used: Used = [("tool", tool)]
        denial = None
        try:
            checked = await self._authorize(tool, used)
        except BaseException as error:
            is_stop = isinstance(error, asyncio.CancelledError)
            denial = (
                error.code if isinstance(error, Error) else self._denial if is_stop else "internal"
            )
            raise
        finally:
            grant_id = self._grants[0].id if self._grants else None
            self._verifier.record(grant_id, self._holder, tuple(used), denial)
        self.has_started = True
        with serving(self._caller):
            try:
                return await self._invoke(checked)
            except (Denied, CallFailed) as error:
                if not _is_from_downstream(error):
                    await self._clear()  # Its message is an answer too.
                    raise
                self._stands()  # The caller's grant may be why: an exchanged one ends with it.
                raise self._fault() from None
            except Exception:  # noqa: BLE001 - the provider's own code
                raise self._fault() from None

    def _failure(self, error: Error) -> Failure:
        """A call that has spent a budget or a confirmation is not to be sent again either."""
        return failure_of(self._call.id, error, started=self.has_started or self._may_have_spent)

    def _fault(self) -> CallFailed:
        """While an exception is handled. Its text may hold secrets, so only the log has it."""
        name, tool = self._session.board.name, self._call.tool
        _log.exception("%s's %.200r failed in a call from %s", name, tool, self._holder)
        return CallFailed(f"{name}'s {tool!r:.200} failed; the provider's log has the cause")

    async def _admit(self) -> VerifiedGrant:
        grant = self._verifier.verify(self._call.token)
        self._grants.append(grant)
        self._check_holder(grant)
        self._verifier.confirm(grant, self._call.tool or self._verifier.any_baseline_tool(grant))
        if (
            deadline := self._call.deadline
        ) and now_millis() > deadline + 2000 * CLOCK_SKEW_SECONDS:
            problem = "the call arrived after its deadline, unless one side's clock is wrong"
            raise Unavailable(problem, code="timeout")
        await self._verifier.load(grant)
        return grant

    def _check_holder(self, grant: VerifiedGrant) -> None:
        if (grant.holder, grant.holder_key) != (self._holder, self._key):
            raise Denied("the grant is another agent's", code="wrong_holder")

    async def _authorize(self, tool: str, used: Used) -> Checked:
        """A wait for a person holds no slot. Other calls have theirs before they spend."""
        agreed = self._verifier.agreement(await self._admit())
        check = partial(self._catalogue.check, self._holder, agreed, tool, self._call.arguments)
        checked = self._checked = await check(used)
        if self._renewal:
            self.renew(self._renewal)
        asks_person = bool(checked.dues and checked.dues.needs_confirmation)
        if asks_person:
            await self._settle(tool, checked)
        slots = self._service.slots
        if has_waited := not slots.take(self._holder):
            await slots.wait(self._holder)
        self._slots = slots
        # A link on the disk may have been changed meanwhile.
        if (has_waited or asks_person) and not asks_no_more((await check([])).dues, checked.dues):
            raise Denied("a path of the call changed while it waited", code="bad_path")
        if not asks_person:
            await self._settle(tool, checked)
        await self._clear()
        return checked

    async def _settle(self, tool: str, checked: Checked) -> None:
        if checked.dues is None:
            return
        until = time.monotonic() + self._call.wait
        while True:
            grant, wait = self._grants[-1], max(0, until - time.monotonic())
            self._verifier.confirm(grant)  # No baseline covers what only the broker can settle.
            call = grant.id, tool, checked.arguments, checked.dues, wait
            self._may_have_spent = True
            try:
                await self._verifier.settle(
                    *call, partial(self._verifier.confirm, grant), whose=grant.whose
                )
            except Denied as denial:
                if denial.code == "expired" and grant is not self._grants[-1]:
                    continue
                self._may_have_spent = denial.code == "unconfirmed"
                raise
            return

    async def _renew(self, token: str, checked: Checked) -> None:
        with contextlib.suppress(Error):
            grant = self._verifier.verify(token)
            self._check_holder(grant)
            self._verifier.confirm(grant, self._call.tool)
            await self._verifier.load(grant)
            if await self._is_allowed_by(grant, checked):
                self._grants.append(grant)
                self._caller.token = token
                if len(self._grants) > _MOST_GRANTS:
                    del self._grants[1]
            else:
                self._held_since = -math.inf  # If it is held, this is what it waited for.
            await self.review()

    async def _is_allowed_by(self, grant: VerifiedGrant, checked: Checked) -> bool:
        call = self._verifier.agreement(grant), checked.function.name, self._call.arguments
        try:
            later = await self._catalogue.check(self._holder, *call, [])
        except Error:
            return False
        return asks_no_more(later.dues, checked.dues)

    def _stands(self) -> bool:
        """Raises `Denied` once it is over. False while a renewal is awaited."""
        revoked = self._verifier.revocations.revoked
        # An order ends the call, whichever of its grants it names.
        for grant in self._grants:
            for grant_id in (grant.id, *grant.ancestors):
                if (entry := revoked.get(grant_id)) and entry.cause in ORDERED:
                    raise Denied(f"the grant is revoked: {entry.reason}", code="revoked")
        try:
            self._verifier.confirm(self._grants[-1], self._call.tool)
        except Denied as denial:
            entry = revoked.get(self._grants[-1].id)
            self._held_since = since = self._held_since or time.monotonic()
            if entry:
                is_renewable = self._call.leased and entry.cause == "offer"
            else:
                is_checking = self._renewing is not None and not self._renewing.done()
                is_renewable = is_checking and denial.code == "expired"
            if is_renewable and time.monotonic() < since + _RENEWAL_SECONDS:
                return False
            raise
        self._held_since = None
        return True

    async def _clear(self, *, needs_credit: bool = False) -> None:
        """Wait until the call may go on."""
        while not (self._is_over or (self._stands() and (self._credit > 0 or not needs_credit))):
            self._news = asyncio.Event()
            await self._news.wait()
        if self._is_over:
            # The function has swallowed its cancellation.
            raise asyncio.CancelledError

    def _wake(self) -> None:
        if self._news:
            self._news.set()

    async def _invoke(self, checked: Checked) -> bytes:
        function = checked.function
        run = partial(function.run, **checked.bound)
        result = run() if function.is_async else await self._in_thread(run)
        if inspect.isawaitable(result):
            result = await result
        if not isinstance(result, (Generator, AsyncGenerator)):
            value = self._sendable(result)
            await self._clear()
            if not self._call.streams:
                return value
            await self._session.send(Item(self._call.id, Raw(value)))
            return _NULL
        items = self._in_threads(result) if isinstance(result, Generator) else result
        async with contextlib.aclosing(items):
            return await (self._stream(items) if self._call.streams else self._collect(items))

    async def _stream(self, items: AsyncGenerator[object, None]) -> bytes:
        async for item in items:
            frame = Item(self._call.id, Raw(self._sendable(item)))
            await self._clear()
            self._credit -= frame.cost
            await self._session.send(frame)
            await self._clear(needs_credit=True)
        return _NULL

    async def _collect(self, items: AsyncGenerator[object, None]) -> bytes:
        values, size = [], 0
        async for item in items:
            values.append(self._sendable(item))
            size += len(values[-1]) + 1
            self._check_size(size)
            # A generator that never waits must not keep the others from running.
            await asyncio.sleep(0)
            await self._clear()
        return b"[%s]" % b",".join(values)

    def _sendable(self, value: object) -> bytes:
        try:
            data = to_exact_json(value)
        except NotFinite as error:
            raise CallFailed(f"the answer cannot be sent: {error}") from None
        self._check_size(len(data))
        return data

    def _check_size(self, size: int) -> None:
        if size > (most := self._session.board.largest_frame):
            problem = f"the answer takes over {most:,} bytes, more than NATS carries: stream it"
            raise CallFailed(problem, code="too_large")

    async def _in_thread(
        self, work: Callable[[], Any], context: contextvars.Context | None = None
    ) -> Any:
        def run() -> Any:
            try:
                return (context or own).run(work)
            except StopIteration as error:  # A future cannot hold one.
                raise RuntimeError("the function raised StopIteration") from error

        own = contextvars.copy_context()
        self._thread = self._service.threads.submit(run)
        return await asyncio.wrap_future(self._thread)

    async def _in_threads(
        self, items: Generator[object, None, None]
    ) -> AsyncGenerator[object, None]:
        context = contextvars.copy_context()
        try:
            while (item := await self._in_thread(partial(next, items, _END), context)) is not _END:
                yield item
        finally:
            # A generator cannot be closed while a thread is in it.
            if self._thread and not self._thread.done():
                await asyncio.gather(asyncio.wrap_future(self._thread), return_exceptions=True)
            await self._in_thread(items.close, context)

    def _end(self) -> bool:
        """Whether this was the first to end it."""
        if self._is_over:
            return False
        self._is_over = True
        self._on_end()
        return True

    def _clean_up(self, _: object) -> None:
        """A thread cannot be stopped, so it keeps its slot until it returns."""
        if self._thread and not self._thread.done():
            asyncio.wrap_future(self._thread).add_done_callback(self._after_thread)
            return
        self._end()
        self._service.running.discard(self)
        if self._renewing:
            self._renewing.cancel()
        if self._slots:
            self._slots.release(self._holder)

    def _after_thread(self, thread: "asyncio.Future[Any]") -> None:
        if not thread.cancelled() and (error := thread.exception()):
            _log.info("%.200r failed after it was cancelled: %r", self._call.tool, error)
        self._clean_up(thread)


def _is_from_downstream(error: Error) -> bool:
    """Then it tells of another pair's terms, and would pass for a verdict on the caller's grant."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") in _AS_A_REQUESTER for frame, _ in frames)


def failure_of(call_id: int, error: Error, *, started: bool) -> Failure:
    kinds = {Denied: "denied", InvalidInput: "invalid", Unavailable: "unavailable"}
    kind: Any = next((word for each, word in kinds.items() if isinstance(error, each)), "failed")
    retry_after, asked = getattr(error, "retry_after", None), getattr(error, "id", None)
    is_delay = isinstance(retry_after, int | float) and 0 <= retry_after < math.inf
    return Failure(
        call_id,
        kind,
        _text(error.code, 128),
        _text(error, MAX_FAILURE_LENGTH),
        started,
        retry_after if is_delay else None,
        None if asked is None else _text(asked, 128),
    )


def _text(value: object, most: int) -> str:
    return str(value)[:most].encode(errors="replace").decode()
