"""What a provider does: keep its descriptor advertised, and answer in handshakes."""

import asyncio
import contextlib
import inspect
import logging
import os
import random
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, NamedTuple

from msgspec import Raw

from capneg._client.channel import Channel, PushSubscription
from capneg._client.inputs import own_document
from capneg._client.retry import may_pass, with_retries
from capneg._client.upkeep import Job, Upkeep, stop
from capneg._tasks import end, pause
from capneg_schemas.decision import Agreement, Decision, digests_in
from capneg_schemas.documents import Descriptor
from capneg_schemas.encoding import Canonical, plain
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    MAX_REASON_LENGTH,
    Advertise,
    Answer,
    Approve,
    Consult,
    Done,
    Heartbeat,
    Message,
    Push,
    Refuse,
    Standing,
    Withdraw,
    presence_seconds,
)

_QUEUE_GROUP: Final = "replicas"
_MAX_OPEN_QUESTIONS: Final = 4096
_AWAIT_REPEAT_SECONDS: Final = 5
_LONGEST_BLOCK_SECONDS: Final = 900
"""Longer than the ten minutes that the usual clients wait for a model."""

_log = logging.getLogger("capneg")


@dataclass(frozen=True)
class Inquiry:
    """What a provider's callbacks are given. `decision` is the proposal, and None in a query."""

    id: str
    requester: str
    delegator: str | None
    request: Mapping[str, Any]
    decision: Decision | None


OnQuery = Callable[[Inquiry], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
Approver = Callable[[Inquiry], bool | Awaitable[bool]]
_Response = tuple[type[Message], dict[str, Any]]


class Callbacks(NamedTuple):
    on_query: OnQuery | None
    approve: Approver | None


class _Advertisement(NamedTuple):
    descriptor: Canonical[Descriptor]
    callbacks: Callbacks
    generation: int


def heartbeat_timing(lifetime: float) -> tuple[float, tuple[float, float]]:
    """A heartbeat's timeout, and the shortest and the longest pause between two."""
    timeout = max(lifetime / 5, 0.5)
    # Heartbeats are most of an idle broker's work. This leaves time to repeat one that is lost.
    longest = min(0.45 * lifetime, 0.75 * lifetime - timeout)
    return timeout, (0.85 * longest, longest)


class Advertiser:
    """Keeps one descriptor advertised: sends heartbeats, and all of it if the broker lost it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._responder = _HandshakeResponder(channel)
        self._id = secrets.token_urlsafe(9)
        self._lock = asyncio.Lock()
        self._generation = 0
        self.is_retired = False
        """Once set, nothing more is advertised."""
        self._current: _Advertisement | None = None
        self._heartbeats: Job | None = None
        self._pins: dict[str, str] = {}
        self._earlier_pins: dict[str, str] = {}

    @property
    def _replica(self) -> str:
        """Children that each connect their copy of one agent are separate replicas."""
        return f"{self._id}{os.getpid()}"

    def inherit_definitions(self, parent: "Advertiser") -> None:
        self._earlier_pins, self._pins = parent._earlier_pins, parent._pins

    def check_definition(self, agreed: Agreement, tool: str) -> None:
        """Raise `Denied` if the grant pins the tool, and not as this replica defines it."""
        name = tool if tool in agreed.tool_digests or tool in self._pins else tool.partition(":")[0]
        pin, own = agreed.tool_digests.get(name), self._pins.get(name)
        if pin and own and pin != own and digests_in(pin).isdisjoint(digests_in(own)):
            # A definition that was replaced here ends its grants, as the broker is about to say.
            was_ours = not digests_in(pin).isdisjoint(digests_in(self._earlier_pins.get(name, "")))
            problem = f"the grant pins another definition of {name[:200]!r} than this replica's"
            raise Denied(problem, code="revoked" if was_ours else "tool_changed")

    async def advertise(
        self, descriptor: Canonical[Descriptor], callbacks: Callbacks, timeout: float
    ) -> None:
        self._channel.check_loop()
        async with self._lock:
            if self.is_retired:
                return
            # Stop first: if the new descriptor cannot be sent, the outdated one must lapse.
            await stop(self._heartbeats)
            self._generation += 1
            self._earlier_pins, self._pins = self._pins, descriptor.value.tool_digests
            self._current = advertisement = _Advertisement(descriptor, callbacks, self._generation)
            await self._responder.serve(descriptor.value, callbacks)
            await with_retries(partial(self._send, self._channel, advertisement), timeout)
            self._heartbeats = Job(self._channel, partial(self._send_heartbeats, advertisement))

    async def withdraw(self) -> None:
        async with self._lock:
            await stop(self._heartbeats)
            advertisement, self._current = self._current, None
            if advertisement:
                # If this is lost, the advertisement lapses by itself.
                with contextlib.suppress(Error):
                    await self._send_by_digest(self._channel, Withdraw, advertisement, 1)
            await self._responder.stop()

    async def _send_heartbeats(self, advertisement: _Advertisement, upkeep: Upkeep) -> None:
        lifetime = presence_seconds(advertisement.descriptor.value)
        timeout, pauses = heartbeat_timing(lifetime)
        last_failure = None
        with upkeep.channel.notifications.watch() as wake:
            while True:
                bounds = (0, 0.1 * lifetime) if last_failure else pauses
                await pause(random.uniform(*bounds), wake)
                try:
                    self._check_running()
                    beat = partial(self._beat, await upkeep.connect(), advertisement)
                    await with_retries(beat, timeout, wake=wake)
                    last_failure = None
                except Error as error:
                    if error.code != last_failure:
                        _log.warning("%s's heartbeat failed: %s", self._channel.name, error)
                    last_failure = error.code

    def _check_running(self) -> None:
        if self._channel.blocked_for > _LONGEST_BLOCK_SECONDS:
            problem = f"its event loop has not run for {_LONGEST_BLOCK_SECONDS} s, and may be hung"
            raise Unavailable(problem, code="blocked")

    async def _beat(self, channel: Channel, advertisement: _Advertisement, timeout: float) -> None:
        standing = await self._send_by_digest(channel, Heartbeat, advertisement, timeout)
        if standing.generation != advertisement.generation:
            await self._send(channel, advertisement, timeout)

    async def _send(
        self, channel: Channel, advertisement: _Advertisement, timeout: float
    ) -> Standing:
        return await channel.ask(
            Advertise,
            Standing,
            timeout,
            replica=self._replica,
            generation=advertisement.generation,
            descriptor=Raw(advertisement.descriptor.json),
            answers=advertisement.callbacks.on_query is not None,
            approves=advertisement.callbacks.approve is not None,
        )

    async def _send_by_digest(
        self,
        channel: Channel,
        kind: type[Heartbeat | Withdraw],
        advertisement: _Advertisement,
        timeout: float,
    ) -> Standing:
        return await channel.ask(
            kind,
            Standing,
            timeout,
            replica=self._replica,
            generation=advertisement.generation,
            digest=advertisement.descriptor.digest,
        )


class _HandshakeResponder:
    """Runs the provider's callbacks on the broker's questions, and sends their answers.

    The broker repeats a question until it has the answer. So each question has one task, which
    calls the callback once and then sends the same answer for each repeat.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._descriptor: dict[str, Any] = {}
        self._callbacks = Callbacks(None, None)
        self._listeners: dict[Push, PushSubscription] = {}
        self._questions: dict[tuple[str, str | None], tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def serve(self, descriptor: Descriptor, callbacks: Callbacks) -> None:
        self._descriptor, self._callbacks = plain(descriptor), callbacks
        # An answer that is silent on them keeps the definitions of every replica.
        self._descriptor.pop("tool_digests", None)
        topics: dict[Push, object] = {"query": callbacks.on_query, "approval": callbacks.approve}
        for topic, callback in topics.items():
            if callback is None and topic in self._listeners:
                await self._listeners.pop(topic).stop()
            elif callback is not None and topic not in self._listeners:
                self._listeners[topic] = await self._channel.listen(
                    topic, Consult, self._receive, _QUEUE_GROUP
                )

    async def stop(self) -> None:
        while self._listeners:
            await self._listeners.popitem()[1].stop()
        await end(*(task for task, _ in self._questions.values()))

    def _receive(self, question: Consult) -> None:
        key = question.id, question.proposal
        if key in self._questions:
            self._questions[key][1].set()
        elif question.provider == self._channel.name and len(self._questions) < _MAX_OPEN_QUESTIONS:
            repeated = asyncio.Event()
            task = asyncio.create_task(self._respond(question, repeated))
            task.add_done_callback(lambda _: self._questions.pop(key))
            self._questions[key] = task, repeated

    async def _respond(self, question: Consult, repeated: asyncio.Event) -> None:
        seconds = question.deadline / 1000 - self._channel.clock.earliest() + CLOCK_SKEW_SECONDS
        try:
            async with asyncio.timeout(seconds):
                response = await self._run_callback(question)
                while True:
                    repeated.clear()
                    response = await self._send(question, response)
                    await asyncio.wait_for(repeated.wait(), _AWAIT_REPEAT_SECONDS)
        except TimeoutError:
            return

    async def _send(self, question: Consult, response: _Response) -> _Response:
        kind, fields = response
        try:
            await self._channel.ask(kind, Done, 2, id=question.id, **fields)
        except (Unavailable, InvalidInput) as error:
            if not may_pass(error):
                _log.error("the broker did not take %s's answer: %s", self._channel.name, error)
                return _FAILURE
        return response

    async def _run_callback(self, question: Consult) -> _Response:
        """A callback that fails, or returns anything unexpected, refuses."""
        inquiry = Inquiry(
            question.id, question.requester, question.delegator, question.request, question.decision
        )
        callback = self._callbacks.approve if question.proposal else self._callbacks.on_query
        try:
            result: Any = callback(inquiry) if callback else None
            if inspect.isawaitable(result):
                result = await result
            if question.proposal:
                if result is not True:
                    return _refusal("not approved")
                return Approve, {"proposal": question.proposal}
            offer = own_document({**self._descriptor, **result}, Descriptor, self._channel.name)
        except Denied as refusal:
            return _refusal(str(refusal))
        except Exception:  # noqa: BLE001 - the provider's own code
            _log.exception(
                "%s refuses %s, as its callback failed", question.provider, question.requester
            )
            return _FAILURE
        return Answer, {"descriptor": Raw(offer.json)}


def _refusal(reason: str) -> _Response:
    printable = "".join(char if char.isprintable() else " " for char in reason)
    return Refuse, {"reason": printable[:MAX_REASON_LENGTH]}


_FAILURE: Final = _refusal("it could not answer")
