"""Go on with a stream at another replica, when the one that carried it stops.

`connect` subscribes to the task again, and makes up what was missed from the task as it then is. So
the client sees one stream, with no second task event and no part twice.

An agent reads the task and begins the subscription in two steps, so the first updates may be in the
task already. Updates have no numbers, and two parts may be equal. So each update is matched against
the artifact, and the task is read again for as long as its place there is in doubt.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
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
    is_first = True
    async with contextlib.aclosing(subscription):
        async for reply in subscription:
            progress.has_news, event = True, Event.of(reply)
            if "error" in reply:
                # An agent refuses a subscription to a task that has ended meanwhile.
                event = await current()
                if event.kind != "task" or event.is_under_way:
                    yield reply
                    return
            # In 0.3 a subscription need not begin with the task.
            elif event.kind != "task" and (is_first or progress.needs_task_before(event)):
                for missed in progress.missed_artifacts(await current()):
                    yield missed
            for update in progress.news(reply, event, is_first=is_first):
                yield update
            is_first = False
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
        self._places: dict[str, Sequence[int]] = {}
        """Where the subscription's next parts may belong, in each artifact that is ahead of it."""
        self._may_repeat_status = False

    def take_news(self) -> bool:
        had_news, self.has_news = self.has_news, False
        return had_news

    def note(self, event: Event) -> None:
        self.task, self._status = self.task or event.task, event.status or self._status
        if event.kind == "statusUpdate":
            self.is_over = not event.is_under_way
        for artifact in _artifacts_in(event):
            sent = self._parts.setdefault(_id_of(artifact), [])
            if not event.members.get("append"):
                sent.clear()
            sent += map(_digest, artifact["parts"])

    def news(self, reply: Message, event: Event, *, is_first: bool) -> Iterator[Message]:
        """What the client lacks of a subscription's next event."""
        if event.kind == "task":
            yield from self.missed(event)
        if is_first:
            self._places = {name: range(len(sent) + 1) for name, sent in self._parts.items()}
            self._may_repeat_status = True
        if event.kind != "task" and self._is_news(event):
            yield reply

    def needs_task_before(self, update: Event) -> bool:
        """If it is the last, or only the task can tell whether the client has its parts already."""
        if update.kind == "statusUpdate":
            return not update.is_under_way
        repeats = self._repeats_of(update)
        if not (repeats and update.members.get("append")):
            return bool(repeats)
        name = _id_of(_artifacts_in(update)[0])
        return len(self._parts[name]) in self._places[name]

    def _is_news(self, update: Event) -> bool:
        """Take the subscription's next update. False if the client has had it already."""
        if update.kind == "statusUpdate":
            may_repeat, self._may_repeat_status = self._may_repeat_status, False
            return not (may_repeat and update.is_under_way and update.status == self._status)
        repeats = self._repeats_of(update)
        for artifact in _artifacts_in(update):
            if repeats:
                self._places[_id_of(artifact)] = [each + len(artifact["parts"]) for each in repeats]
            else:
                self._places.pop(_id_of(artifact), None)
        return not repeats

    def _repeats_of(self, update: Event) -> list[int]:
        """The places at which the client may have been sent these very parts."""
        for artifact in _artifacts_in(update):
            if artifact["parts"] and (name := _id_of(artifact)) in self._places:
                sent, parts = self._parts[name], list(map(_digest, artifact["parts"]))
                places = self._places[name] if update.members.get("append") else [0]
                return [each for each in places if sent[each : each + len(parts)] == parts]
        return []

    def missed(self, task: Event) -> Iterator[Message]:
        """The updates that bring the client up to the task."""
        yield from self.missed_artifacts(task)
        if task.status != self._status:
            final = {"final": not task.is_under_way} if self._version == LEGACY else {}
            yield self._update("statusUpdate", task, {"status": task.status, **final})

    def missed_artifacts(self, task: Event) -> Iterator[Message]:
        for artifact in _artifacts_in(task):
            sent = self._parts.get(name := _id_of(artifact), [])
            # An artifact that does not begin with what was sent has been replaced.
            kept = len(sent) if list(map(_digest, artifact["parts"][: len(sent)])) == sent else 0
            if rest := artifact["parts"][kept:]:
                if not kept:
                    self._places[name] = range(len(rest) + 1)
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


def _id_of(artifact: Message) -> str:
    return str(artifact.get("artifactId"))


def _digest(part: object) -> bytes:
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).digest()[:16]
