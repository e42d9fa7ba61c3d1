"""A provider's part in handshakes: its callbacks answer each query and each proposal."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from msgspec import Raw

from capneg._client.channel import Channel, Listening
from capneg._client.inputs import own_document
from capneg._clock import now_millis
from capneg._tasks import end
from capneg_schemas.canonical import plain
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.messages import (
    CLOCK_SKEW_SECONDS,
    MAX_REASON_LENGTH,
    Answer,
    Approve,
    Message,
    Refuse,
)
from capneg_schemas.replies import Consult, Done
from capneg_schemas.subjects import Push

_REPLICAS: Final = "replicas"
_MOST_IN_HAND: Final = 4096
_REPEATS_WITHIN: Final = 5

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
_Word = tuple[type[Message], dict[str, Any]]


class Callbacks(NamedTuple):
    on_query: OnQuery | None
    approve: Approver | None


class Consultant:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._standing: dict[str, Any] = {}
        self._callbacks = Callbacks(None, None)
        self._listening: dict[Push, Listening] = {}
        # The broker asks again until it has heard, so each question has one task, kept for a while.
        self._in_hand: dict[tuple[str, str | None], tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def serve(self, descriptor: Descriptor, callbacks: Callbacks) -> None:
        self._standing, self._callbacks = plain(descriptor), callbacks
        topics: dict[Push, object] = {"query": callbacks.on_query, "approval": callbacks.approve}
        for topic, callback in topics.items():
            if callback is None and topic in self._listening:
                await self._listening.pop(topic).stop()
            elif callback is not None and topic not in self._listening:
                self._listening[topic] = await self._channel.listen(
                    topic, Consult, self._hear, _REPLICAS
                )

    async def stop(self) -> None:
        while self._listening:
            await self._listening.popitem()[1].stop()
        await end(*(task for task, _ in self._in_hand.values()))

    def _hear(self, question: Consult) -> None:
        key = question.id, question.proposal
        if key in self._in_hand:
            self._in_hand[key][1].set()
        elif question.provider == self._channel.name and len(self._in_hand) < _MOST_IN_HAND:
            again = asyncio.Event()
            task = asyncio.create_task(self._attend(question, again))
            task.add_done_callback(lambda _: self._in_hand.pop(key))
            self._in_hand[key] = task, again

    async def _attend(self, question: Consult, again: asyncio.Event) -> None:
        seconds = (question.deadline - now_millis()) / 1000 + CLOCK_SKEW_SECONDS
        try:
            async with asyncio.timeout(seconds):
                word = await self._consider(question)
                while True:
                    again.clear()
                    word = await self._say(question, word)
                    await asyncio.wait_for(again.wait(), _REPEATS_WITHIN)
        except TimeoutError:
            return

    async def _say(self, question: Consult, word: _Word) -> _Word:
        kind, fields = word
        try:
            await self._channel.ask(kind, Done, 2, id=question.id, **fields)
        except Unavailable:
            pass
        except InvalidInput as error:
            _log.error("the broker did not take %s's answer: %s", self._channel.name, error)
            return _FAILURE
        return word

    async def _consider(self, question: Consult) -> _Word:
        """Anything but a clear yes is a no."""
        inquiry = Inquiry(
            question.id, question.requester, question.delegator, question.request, question.decision
        )
        callback = self._callbacks.approve if question.proposal else self._callbacks.on_query
        try:
            result: Any = callback(inquiry) if callback else None
            if inspect.isawaitable(result):
                result = await result
            if question.proposal:
                is_approved = result is True
                return (
                    (Approve, {"proposal": question.proposal})
                    if is_approved
                    else _refusal("not approved")
                )
            offer = own_document({**self._standing, **result}, Descriptor, self._channel.name)
        except Denied as refusal:
            return _refusal(str(refusal))
        except Exception:  # noqa: BLE001 - the provider's own code
            _log.exception(
                "%s refuses %s, as its callback failed", question.provider, question.requester
            )
            return _FAILURE
        return Answer, {"descriptor": Raw(offer.json)}


def _refusal(reason: str) -> _Word:
    printable = "".join(char if char.isprintable() else " " for char in reason)
    return Refuse, {"reason": printable[:MAX_REASON_LENGTH]}


_FAILURE: Final = _refusal("it could not answer")
