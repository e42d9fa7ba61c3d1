"""The names of the streams and buckets in JetStream, and the settings that they are made with."""

from typing import Final

from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError
from nats.js.kv import KeyValue

from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS

DECISIONS: Final = "capneg-decisions"
DECISION_SUBJECT: Final = "capneg-store.v1.decision"
REVOCATIONS: Final = "capneg-revocations"
REVOCATION_SUBJECT: Final = "capneg-store.v1.revocation"
NOTICES: Final = "capneg-notices"
NOTICE_SUBJECT: Final = "capneg-store.v1.notice"
CALLS: Final = "capneg-calls"
CALL_SUBJECT: Final = "capneg-store.v1.calls"
AGENTS: Final = "capneg-agents"
CONFIG: Final = "capneg-config"
DOCUMENTS: Final = "capneg-documents"
ROSTERS: Final = "capneg-rosters"
APPROVALS: Final = "capneg-approvals"
STATUS: Final = "capneg-status"

AGE_MARGIN: Final = 120
"""A record is kept this much longer than any grant is honoured, as clocks differ."""

_MIB: Final = 1 << 20
_DAY: Final = 86400


def stream_of(bucket: str) -> str:
    return f"KV_{bucket}"


def document_key(digest: str) -> str:
    return digest.replace(":", ".")


def _stream(
    name: str, subjects: list[str], mebibytes: int, age: int, *, keeps: bool
) -> api.StreamConfig:
    """When it is full, a stream that `keeps` refuses new messages instead of dropping old ones."""
    return api.StreamConfig(
        name=name,
        subjects=subjects,
        max_bytes=mebibytes * _MIB,
        max_age=age,
        discard=api.DiscardPolicy.NEW if keeps else api.DiscardPolicy.OLD,
        deny_delete=True,
        deny_purge=True,
        # Longer than any worker accepts a retry for, whatever the clocks say.
        duplicate_window=MAX_TIMEOUT_SECONDS + 6 * CLOCK_SKEW_SECONDS,
    )


_STREAMS: Final = (
    _stream(
        DECISIONS,
        [DECISION_SUBJECT, f"{DECISION_SUBJECT}.>"],
        4096,
        LONGEST_LIFE + AGE_MARGIN,
        keeps=True,
    ),
    # A revocation must outlast its grant. Each grant has at most one, far smaller than its record.
    _stream(REVOCATIONS, [f"{REVOCATION_SUBJECT}.>"], 1792, LONGEST_LIFE + _DAY, keeps=True),
    _stream(NOTICES, [f"{NOTICE_SUBJECT}.>"], 64, LONGEST_LIFE, keeps=False),
    _stream(CALLS, [f"{CALL_SUBJECT}.>"], 768, LONGEST_LIFE, keeps=False),
)
_BUCKETS: Final = (
    api.KeyValueConfig(AGENTS, max_bytes=128 * _MIB),
    api.KeyValueConfig(CONFIG, max_bytes=64 * _MIB, history=16),
    api.KeyValueConfig(ROSTERS, max_bytes=128 * _MIB, history=8),
    api.KeyValueConfig(APPROVALS, max_bytes=128 * _MIB, history=8),
    api.KeyValueConfig(STATUS, max_bytes=16 * _MIB),
    # A document in use is written again every hour, so it outlives each record that names it.
    api.KeyValueConfig(DOCUMENTS, max_bytes=512 * _MIB, ttl=LONGEST_LIFE + _DAY),
)


async def create_missing(jetstream: JetStreamContext) -> dict[str, KeyValue]:
    """Returns the buckets. What exists is left alone, as the operator may have tuned it."""
    for stream in _STREAMS:
        try:
            await jetstream.stream_info(stream.name or "")
        except NotFoundError:
            await jetstream.add_stream(stream)
    buckets = {}
    for config in _BUCKETS:
        try:
            buckets[config.bucket] = await jetstream.key_value(config.bucket)
        except NotFoundError:
            buckets[config.bucket] = await jetstream.create_key_value(config)
    return buckets
