"""The requests that the controller passes on for a named operator. None of them changes anything.

A request's headers are dropped, and its subject must match one of these whole. What could name
another subject, or hold on to resources, is not passed on as it came but written anew.
"""

import asyncio
import re
import secrets
from typing import Annotated, Final, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct
from nats.aio.msg import Msg

from capneg._token_bucket import TokenBucket
from capneg_ops.jetstream import API_TIMEOUT_SECONDS, api_request
from capneg_schemas.encoding import UNREADABLE, encode
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.operators import Operator
from capneg_workers import ARCHIVE_SUBJECT, SYNC_SUBJECT, Store

MOST_CONSUMERS: Final = 16
"""Of one operator on one stream. A reader that gets none goes on by single look-ups."""
_LONGEST_REQUEST: Final = 4096
_SECOND: Final = 10**9

_API: Final = r"\$JS\.API"
_STREAM: Final = r"(?P<stream>(KV_)?capneg-[\w-]+)"
_CONSUMER: Final = r"(?P<consumer>[\w-]+)"


def _subjects(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.ASCII)


_LOOK_UP: Final = _subjects(
    rf"{_API}\.STREAM\.NAMES",
    rf"{_API}\.STREAM\.(INFO|MSG\.GET)\.(KV_)?capneg-[\w-]+",
    rf"{_API}\.DIRECT\.GET\.KV_capneg-[\w-]+\.\$KV(\.[\w=/-]+)+",
    rf"{_API}\.CONSUMER\.INFO\.(KV_)?capneg-[\w-]+\.[\w-]+",
    re.escape(ARCHIVE_SUBJECT),
)
_CREATE: Final = _subjects(rf"{_API}\.CONSUMER\.CREATE\.{_STREAM}")
_PULL: Final = _subjects(rf"{_API}\.CONSUMER\.MSG\.NEXT\.{_STREAM}\.{_CONSUMER}")
_DELETE: Final = _subjects(rf"{_API}\.CONSUMER\.DELETE\.{_STREAM}\.{_CONSUMER}")
_SNAPSHOT: Final = _subjects(rf"{_API}\.STREAM\.SNAPSHOT\.{_STREAM}")
_SNAPSHOT_ACK: Final = _subjects(rf"\$JS\.SNAPSHOT\.ACK\.{_STREAM}(\.\w+)+")
_INBOX_TAIL: Final = _subjects(r"(\.\w{1,64}){1,3}")

T = TypeVar("T")


class Sender(NamedTuple):
    """An operator whose NATS user is the one that the store has for it."""

    operator: Operator
    nats_user: str
    inbox: str


class _Reading(Struct, omit_defaults=True):
    """All that a reader chooses of its consumer."""

    deliver_policy: Literal["all", "by_start_sequence", "last_per_subject"]
    opt_start_seq: Annotated[int, Meta(ge=1)] | None = None
    filter_subject: str | None = None
    headers_only: bool | None = None


class _NewConsumer(Struct):
    config: _Reading


class _Pull(Struct, omit_defaults=True):
    batch: Annotated[int, Meta(ge=1, le=4096)]
    max_bytes: Annotated[int, Meta(ge=1, le=16 << 20)]
    expires: Annotated[int, Meta(ge=0, le=30 * _SECOND)] = 0
    no_wait: bool = False


class _Snapshot(Struct):
    deliver_subject: str
    chunk_size: Annotated[int, Meta(ge=1024, le=1 << 20)]


def is_in_inbox(inbox: str, subject: str) -> bool:
    return subject.startswith(inbox) and bool(_INBOX_TAIL.fullmatch(subject, len(inbox)))


class Relay:
    """For one operator."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._creating = asyncio.Lock()
        # In a cluster, every server takes part in making and deleting a consumer.
        self._creations = TokenBucket(50, 500)

    async def pass_on(self, sender: Sender, subject: str, data: bytes, reply: str) -> Msg | None:
        """`reply` is empty or in the sender's inbox. None if JetStream answers there itself."""
        if len(data) <= _LONGEST_REQUEST:
            # An empty request to `capneg up` only asks about the disk.
            if _LOOK_UP.fullmatch(subject) or (subject == SYNC_SUBJECT and not data):
                return await self._ask(subject, data)
            if found := _CREATE.fullmatch(subject):
                return await self._create(sender, found["stream"], _read(data, _NewConsumer).config)
            if (found := _PULL.fullmatch(subject)) and _is_own(sender, found) and reply:
                await self._store.bus.publish(subject, encode(_read(data, _Pull)), reply)
                return None
            if (found := _DELETE.fullmatch(subject)) and _is_own(sender, found):
                return await self._ask(subject, b"")
            if _SNAPSHOT.fullmatch(subject):
                sender.operator.require("admin", "a backup")
                if is_in_inbox(sender.inbox, (wanted := _read(data, _Snapshot)).deliver_subject):
                    return await self._ask(subject, encode(wanted))
            if _SNAPSHOT_ACK.fullmatch(subject):
                sender.operator.require("admin", "a backup")
                await self._store.bus.publish(subject)
                return None
        problem = f"only root may send that to {subject[:100]!a}: a named operator only reads there"
        raise Denied(problem, code="forbidden")

    async def _create(self, sender: Sender, stream: str, reading: _Reading) -> Msg:
        prefix = _consumer_prefix(sender)
        name = prefix + secrets.token_hex(8)
        config = msgspec.to_builtins(reading) | {
            "name": name,
            "ack_policy": "none",
            "inactive_threshold": 30 * _SECOND,
            "mem_storage": True,
            "num_replicas": 1,
            "max_waiting": 8,
        }
        async with self._creating:
            # JetStream counts them, since other controllers make some too.
            if self._creations.take() and await self._count(stream, prefix) < MOST_CONSUMERS:
                request = encode({"stream_name": stream, "config": config})
                return await self._ask(f"$JS.API.CONSUMER.CREATE.{stream}.{name}", request, 2)
        raise Unavailable(f"{sender.operator.name} has too many consumers", code="rate_limited")

    async def _count(self, stream: str, prefix: str) -> int:
        names: list[str] = []
        while True:
            subject, request = f"$JS.API.CONSUMER.NAMES.{stream}", encode({"offset": len(names)})
            page = await api_request(self._store, subject, request, "list the consumers")
            names += page["consumers"] or []
            if not page["consumers"] or len(names) >= page["total"]:
                return sum(name.startswith(prefix) for name in names)

    async def _ask(self, subject: str, data: bytes, seconds: float = API_TIMEOUT_SECONDS) -> Msg:
        return await self._store.bus.request(subject, data, seconds)


def _consumer_prefix(sender: Sender) -> str:
    return f"reader-{sender.nats_user[-16:]}-"


def _is_own(sender: Sender, found: re.Match[str]) -> bool:
    return found["consumer"].startswith(_consumer_prefix(sender))


def _read(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except UNREADABLE as error:
        raise InvalidInput(str(error)[:200], source="the request") from None
