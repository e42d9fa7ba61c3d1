"""The names of the streams and buckets in JetStream, and the settings that they are made with.

Decisions and calls are logs: the archiver moves their oldest entries out. Revocations, documents
and carried grants have no limit in bytes, and the archiver clears them of what nothing needs.
"""

from typing import Final

from nats.js import JetStreamContext, api
from nats.js.errors import KeyNotFoundError, NotFoundError
from nats.js.kv import KeyValue

from capneg_schemas.documents import MAX_DURATION
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.records import LONGEST_CONFIRMATION
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS, OWNERSHIP_SECONDS

DECISIONS: Final = "capneg-decisions"
DECISION_SUBJECT: Final = "capneg-store.v1.decision"
GRANTS: Final = "capneg-grants"
"""The records of live grants that have left the decisions. Each partition has its own."""
GRANT_SUBJECT: Final = "capneg-store.v1.grant"
REVOCATIONS: Final = "capneg-revocations"
REVOCATION_SUBJECT: Final = "capneg-store.v1.revocation"
NOTICES: Final = "capneg-notices"
NOTICE_SUBJECT: Final = "capneg-store.v1.notice"
CALLS: Final = "capneg-calls"
CALL_SUBJECT: Final = "capneg-store.v1.calls"
CONFIRMATIONS: Final = "capneg-confirmations"
CONFIRMATION_SUBJECT: Final = "capneg-store.v1.confirmation"
CHANGES: Final = "capneg-changes"
"""What operators have changed. Workers and the archiver may not write it."""
CHANGE_SUBJECT: Final = "capneg-store.v1.change"
SEGMENTS: Final = "capneg-segments"
SEGMENT_SUBJECT: Final = "capneg-store.v1.segment"
METRICS: Final = "capneg-metrics"
"""The workers' snapshots, for the dashboard."""
METRIC_SUBJECT: Final = "capneg-store.v1.metrics"
AGENTS: Final = "capneg-agents"
INSTANCES: Final = "capneg-instances"
ACCESS: Final = "capneg-access"
"""Trusted issuers, named operators, and the NATS users that were cut off."""
CONFIG: Final = "capneg-config"
DOCUMENTS: Final = "capneg-documents"
ARGUMENTS: Final = "capneg-arguments"
ROSTERS: Final = "capneg-rosters"
APPROVALS: Final = "capneg-approvals"
PROBES: Final = "capneg-verifications"
MISSES: Final = "capneg-misses"
"""Reports of calls that a provider did not serve. They only order what `find` returns."""
OWNERS: Final = "capneg-owners"
WORK: Final = "capneg-work"
BUDGETS: Final = "capneg-budgets"
"""The meters of the budgets with `per`."""
LEASES: Final = "capneg-leases"
"""The meters of the others, and the lease of each renewal that has any."""
RECEIPTS: Final = "capneg-receipts"
STATUS: Final = "capneg-status"
ARCHIVER: Final = "archiver"
"""The key of the archiver's status in that bucket."""

WORKERS_BUCKETS: Final = (
    *(APPROVALS, ARGUMENTS, BUDGETS, DOCUMENTS, LEASES, MISSES),
    *(OWNERS, PROBES, RECEIPTS, ROSTERS, STATUS, WORK),
)
"""Those that NATS lets a worker write."""

SPANS: Final = (1200, 7200, 2 * 86400, LONGEST_LIFE)
"""In seconds. A grant is filed under the shortest that its lifetime fits in."""
AGE_MARGIN: Final = 120
"""A record is kept this much longer than any grant is honoured, as clocks differ."""
NOTICES_OF_A_PAIR: Final = 8
"""They are all alike, so a provider that keeps changing drops only its own."""

_MIB: Final = 1 << 20
_DAY: Final = 86400

LEASE_SECONDS: Final = LONGEST_LIFE + _DAY
METER_HISTORY: Final = 64


def stream_of(bucket: str) -> str:
    return f"KV_{bucket}"


def document_key(digest: str) -> str:
    return digest.replace(":", ".")


def remaking_key(log: str) -> str:
    """In the status bucket, while the archiver makes that log anew."""
    return f"remaking.{log}"


def in_partition(name: str, partition: int) -> str:
    """The name of a stream or subject of the decisions, or of carried grants, in a partition."""
    return f"{name}-{partition}" if partition else name


def subjects_of(log: str) -> list[str]:
    if log == CALLS:
        return [f"{CALL_SUBJECT}.>"]
    if log == CONFIRMATIONS:
        return [f"{CONFIRMATION_SUBJECT}.>"]
    if log.startswith(GRANTS):
        return [f"{GRANT_SUBJECT}{log.removeprefix(GRANTS)}.>"]
    subject = DECISION_SUBJECT + log.removeprefix(DECISIONS)
    return [subject, f"{subject}.>"]


def closed_subjects(log: str) -> list[str]:
    """A log listens only here while the archiver makes it anew, so nothing is written to it."""
    return [f"capneg-store.v1.closed.{log}"]


def is_ours(stream: str) -> bool:
    return stream.startswith(("capneg-", "KV_capneg-"))


def _stream(
    name: str, subjects: list[str], age: int, mebibytes: int = 0, *, is_purged: bool = False
) -> api.StreamConfig:
    """An age or a size of 0 is no limit. A full stream refuses new messages."""
    return api.StreamConfig(
        name=name,
        subjects=subjects,
        max_bytes=mebibytes * _MIB or -1,
        max_age=age,
        discard=api.DiscardPolicy.NEW,
        deny_delete=True,
        deny_purge=not is_purged,
        # Longer than any worker accepts a retry for, whatever the clocks say.
        duplicate_window=MAX_TIMEOUT_SECONDS + 6 * CLOCK_SKEW_SECONDS,
    )


_STREAMS: Final = (
    _stream(DECISIONS, subjects_of(DECISIONS), LONGEST_LIFE + AGE_MARGIN, 4096, is_purged=True),
    _stream(CALLS, subjects_of(CALLS), LONGEST_LIFE, 768, is_purged=True),
    _stream(CONFIRMATIONS, subjects_of(CONFIRMATIONS), LONGEST_LIFE + AGE_MARGIN, is_purged=True),
    _stream(GRANTS, subjects_of(GRANTS), LONGEST_LIFE + AGE_MARGIN, is_purged=True),
    # A revocation must outlast its grant. Each grant has at most one.
    _stream(REVOCATIONS, [f"{REVOCATION_SUBJECT}.>"], LONGEST_LIFE + _DAY).evolve(
        deny_delete=False
    ),
    _stream(NOTICES, [f"{NOTICE_SUBJECT}.>"], LONGEST_LIFE, 64).evolve(
        discard=api.DiscardPolicy.OLD, max_msgs_per_subject=NOTICES_OF_A_PAIR
    ),
    # With no limit, so that it neither loses a change nor refuses one, such as a revocation.
    _stream(CHANGES, [f"{CHANGE_SUBJECT}.>"], 0),
    _stream(METRICS, [METRIC_SUBJECT], _DAY + 3600, 256).evolve(discard=api.DiscardPolicy.OLD),
    _stream(SEGMENTS, [f"{SEGMENT_SUBJECT}.>"], 0).evolve(deny_delete=False),
)
_BUCKETS: Final = (
    api.KeyValueConfig(AGENTS, max_bytes=128 * _MIB),
    api.KeyValueConfig(INSTANCES, ttl=_DAY),
    api.KeyValueConfig(ACCESS),
    api.KeyValueConfig(CONFIG, max_bytes=64 * _MIB, history=16),
    api.KeyValueConfig(ROSTERS, max_bytes=128 * _MIB, history=8),
    api.KeyValueConfig(APPROVALS, max_bytes=128 * _MIB, history=8),
    # Each has one entry of bounded size for a provider.
    api.KeyValueConfig(PROBES, history=2),
    api.KeyValueConfig(MISSES, ttl=_DAY),
    api.KeyValueConfig(STATUS, max_bytes=16 * _MIB),
    # A document in use is written again and again, so it outlives each record that names it.
    api.KeyValueConfig(DOCUMENTS, ttl=LONGEST_LIFE + _DAY),
    # Quotas bound these. One provider could use up a limit in bytes for all.
    api.KeyValueConfig(ARGUMENTS, ttl=LONGEST_CONFIRMATION + AGE_MARGIN),
    api.KeyValueConfig(OWNERS, ttl=OWNERSHIP_SECONDS),
    api.KeyValueConfig(WORK, ttl=OWNERSHIP_SECONDS),
    api.KeyValueConfig(BUDGETS, ttl=MAX_DURATION + _DAY, history=METER_HISTORY),
    api.KeyValueConfig(LEASES, ttl=LEASE_SECONDS, history=METER_HISTORY),
    # Far longer than any worker accepts a retry for, and short enough to need no quota.
    api.KeyValueConfig(RECEIPTS, ttl=5 * MAX_TIMEOUT_SECONDS),
)


async def create_missing(jetstream: JetStreamContext) -> dict[str, KeyValue]:
    """Returns the buckets. What exists is left alone, as the operator may have tuned it."""

    async def replicas() -> int:
        """A stream that a new release adds is kept as safe as the others."""
        try:
            return (await jetstream.stream_info(REVOCATIONS)).config.num_replicas or 1
        except NotFoundError:
            return 1

    buckets = {}
    for config in _BUCKETS:
        try:
            buckets[config.bucket] = await jetstream.key_value(config.bucket)
        except NotFoundError:
            copies = config.evolve(replicas=await replicas())
            buckets[config.bucket] = await jetstream.create_key_value(copies)
    for stream in _STREAMS:
        try:
            await jetstream.stream_info(stream.name or "")
        except NotFoundError:
            # A log that is made here would count from 1 again.
            try:
                await buckets[STATUS].get(remaking_key(stream.name or ""))
            except KeyNotFoundError:
                await jetstream.add_stream(stream.evolve(num_replicas=await replicas()))
    return buckets
