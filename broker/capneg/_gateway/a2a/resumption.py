"""Go on with a stream at another replica, when the one that carried it stops.

`connect` subscribes to the task again, and makes up what was missed from the task as it then is. So
the client sees one stream, with no second task event and no part twice.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Final

from capneg._gateway.a2a.media import members_of
from capneg._gateway.a2a.protocol import LEGACY, own_request
from capneg._gateway.a2a.relay import Replies
from capneg._gateway.a2a.replicas import ProviderRelay
from capneg._gateway.a2a.results import Event
from capneg._upstream import ExchangeFailed, Message, result
from capneg_schemas.errors import Unavailable

_MOST_TRIES: Final = 3
"""In a row, with no event between them."""
_LEGACY_KINDS: Final = {"statusUpdate": "status-update", "artifactUpdate": "artifact-update"}


async def resuming(relay: ProviderRelay, body: bytes) -> Replies:
    """The replies to a streaming call."""
    progress = _Progress(relay.version)
    replies, tries = relay.replies(body, streams=True), 0
    while True:
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    progress.note(Event.of(reply))
                    yield reply
            return
        except ExchangeFailed:
            if progress.is_over:
                return
            tries = 1 if progress.take_news() else tries + 1
            if progress.task is None or tries > _MOST_TRIES:
                raise
        relay.is_repeatable = True
        replies = _rest(relay, progress, progress.task)


async def _rest(relay: ProviderRelay, progress: "_Progress", task: str) -> Replies:
    async def current() -> Event:
        reply = await relay.reply(own_request(relay.version, "get", task))
        return Event.of(reply)

    subscription = relay.replies(own_request(relay.version, "subscribe", task), streams=True)
    async with contextlib.aclosing(subscription):
        async for reply in subscription:
            progress.has_news, event = True, Event.of(reply)
            if "error" in reply:
                # An agent refuses a subscription to a task that has ended meanwhile.
                event = await current()
                if event.kind != "task" or event.is_under_way:
                    yield reply
                    return
            elif event.kind == "statusUpdate" and not event.is_under_way:
                # In 0.3 a subscription need not begin with the task, so a part may be missing.
                for missed in progress.missed_artifacts(await current()):
                    yield missed
            for missed in progress.missed(event) if event.kind == "task" else [reply]:
                yield missed
            if progress.is_over or "error" in reply:
                return
    event = await current()
    if event.kind != "task" or event.is_under_way:
        raise Unavailable("the stream broke off, and cannot be resumed", code="upstream")
    for missed in progress.missed(event):
        yield missed


class _Progress:
    """What the client has been sent of a task."""

    def __init__(self, version: str) -> None:
        self._version = version
        self.task: str | None = None
        self.is_over = False
        self.has_news = False
        self._status: Message = {}
        self._parts: dict[str, list[bytes]] = {}
        """Their digests, by artifact."""

    def take_news(self) -> bool:
        had_news, self.has_news = self.has_news, False
        return had_news

    def note(self, event: Event) -> None:
        self.task, self._status = self.task or event.task, event.status or self._status
        if event.kind == "statusUpdate":
            self.is_over = not event.is_under_way
        for artifact in _artifacts_in(event):
            sent = self._parts.setdefault(str(artifact.get("artifactId")), [])
            if not event.members.get("append"):
                sent.clear()
            sent += map(_digest, artifact["parts"])

    def missed(self, task: Event) -> Iterator[Message]:
        """The updates that bring the client up to the task."""
        yield from self.missed_artifacts(task)
        if task.status != self._status:
            final = {"final": not task.is_under_way} if self._version == LEGACY else {}
            yield self._update("statusUpdate", task, {"status": task.status, **final})

    def missed_artifacts(self, task: Event) -> Iterator[Message]:
        for artifact in _artifacts_in(task):
            sent = self._parts.get(str(artifact.get("artifactId")), [])
            # An artifact that does not begin with what was sent has been replaced.
            kept = len(sent) if list(map(_digest, artifact["parts"][: len(sent)])) == sent else 0
            if rest := artifact["parts"][kept:]:
                update = {"artifact": artifact | {"parts": rest}, "append": kept > 0}
                yield self._update(
                    "artifactUpdate", task, update | {"lastChunk": not task.is_under_way}
                )

    def _update(self, kind: str, task: Event, members: Message) -> Message:
        event = {"taskId": task.task, "contextId": task.context, **members}
        is_legacy = self._version == LEGACY
        return result(None, {"kind": _LEGACY_KINDS[kind], **event} if is_legacy else {kind: event})


def _artifacts_in(event: Event) -> list[Message]:
    listed = event.members.get("artifacts", [event.members.get("artifact")])
    artifacts = map(members_of, listed if isinstance(listed, list) else ())
    return [each for each in artifacts if isinstance(each.get("parts"), list)]


def _digest(part: object) -> bytes:
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).digest()[:16]
