"""The stateless worker, and the stores that it uses. Internal to capneg.

Each floor imports only from those after it: `worker`, `server`, `handlers`, `services`, `store`,
`telemetry`. The names here load on first use, as most commands need neither Redis nor metrics.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports

if TYPE_CHECKING:
    from capneg_workers.constants import (
        DRAIN_SECONDS,
        INBOX,
        JWKS_PATH,
        MAX_STALE_SECONDS,
        METRICS_PATH,
    )
    from capneg_workers.handlers.events import EventFeed
    from capneg_workers.services.replay import (
        NoDecision,
        NotReplayable,
        Replayed,
        Replayer,
        circumstances_of,
    )
    from capneg_workers.services.verdicts import as_judged, narrowed
    from capneg_workers.store.audit import (
        ANY,
        FULL_AT,
        RESERVE,
        AuditCapacity,
        RecordDecoder,
        as_record,
        decisions_of,
        read_records,
        read_reports,
        sender_of,
        subject_of,
    )
    from capneg_workers.store.grants import Ledger, as_revocation, revocations_of
    from capneg_workers.store.jetstream import STORE_TIMEOUT_SECONDS, SWEEPERS, Store, open_store
    from capneg_workers.store.keys import KEYS
    from capneg_workers.store.layout import (
        AGE_MARGIN,
        AGENTS,
        CALLS,
        CONFIG,
        DECISION_SUBJECT,
        DECISIONS,
        DOCUMENTS,
        NOTICES,
        REVOCATIONS,
        ROSTERS,
        document_key,
        stream_of,
    )
    from capneg_workers.store.offers import Approvals, NoOffer, Offers, ResolvedOffer
    from capneg_workers.store.redis import check_redis_url
    from capneg_workers.store.registry import Registry, ensure_policy
    from capneg_workers.store.streams import StreamEntry, StreamReader, latest_values
    from capneg_workers.telemetry.logs import (
        REDACTED,
        names_a_secret,
        redact,
        secrets_in,
        start_json_logs,
    )
    from capneg_workers.telemetry.snapshot import SNAPSHOT_SUBJECT, MetricsSnapshot, Totals
    from capneg_workers.worker import WorkerSettings, run_worker
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg_workers.constants": (
                "DRAIN_SECONDS",
                "INBOX",
                "JWKS_PATH",
                "MAX_STALE_SECONDS",
                "METRICS_PATH",
            ),
            "capneg_workers.handlers.events": ("EventFeed",),
            "capneg_workers.services.replay": (
                "NoDecision",
                "NotReplayable",
                "Replayed",
                "Replayer",
                "circumstances_of",
            ),
            "capneg_workers.services.verdicts": ("as_judged", "narrowed"),
            "capneg_workers.store.audit": (
                "ANY",
                "AuditCapacity",
                "FULL_AT",
                "RESERVE",
                "RecordDecoder",
                "as_record",
                "sender_of",
                "decisions_of",
                "read_records",
                "read_reports",
                "subject_of",
            ),
            "capneg_workers.store.grants": ("Ledger", "as_revocation", "revocations_of"),
            "capneg_workers.store.jetstream": (
                "STORE_TIMEOUT_SECONDS",
                "SWEEPERS",
                "Store",
                "open_store",
            ),
            "capneg_workers.store.layout": (
                "AGENTS",
                "AGE_MARGIN",
                "CALLS",
                "CONFIG",
                "DECISIONS",
                "DECISION_SUBJECT",
                "DOCUMENTS",
                "NOTICES",
                "REVOCATIONS",
                "ROSTERS",
                "document_key",
                "stream_of",
            ),
            "capneg_workers.store.keys": ("KEYS",),
            "capneg_workers.store.offers": ("Approvals", "NoOffer", "Offers", "ResolvedOffer"),
            "capneg_workers.store.redis": ("check_redis_url",),
            "capneg_workers.store.registry": ("Registry", "ensure_policy"),
            "capneg_workers.store.streams": ("StreamEntry", "StreamReader", "latest_values"),
            "capneg_workers.telemetry.logs": (
                "REDACTED",
                "names_a_secret",
                "redact",
                "secrets_in",
                "start_json_logs",
            ),
            "capneg_workers.telemetry.snapshot": ("MetricsSnapshot", "SNAPSHOT_SUBJECT", "Totals"),
            "capneg_workers.worker": ("WorkerSettings", "run_worker"),
        },
    )

__all__ = [
    "AGENTS",
    "AGE_MARGIN",
    "ANY",
    "CALLS",
    "CONFIG",
    "DECISIONS",
    "DECISION_SUBJECT",
    "DOCUMENTS",
    "DRAIN_SECONDS",
    "FULL_AT",
    "INBOX",
    "JWKS_PATH",
    "KEYS",
    "MAX_STALE_SECONDS",
    "METRICS_PATH",
    "NOTICES",
    "REDACTED",
    "RESERVE",
    "REVOCATIONS",
    "ROSTERS",
    "SNAPSHOT_SUBJECT",
    "STORE_TIMEOUT_SECONDS",
    "SWEEPERS",
    "Approvals",
    "AuditCapacity",
    "EventFeed",
    "Ledger",
    "MetricsSnapshot",
    "NoDecision",
    "NoOffer",
    "NotReplayable",
    "Offers",
    "RecordDecoder",
    "Registry",
    "Replayed",
    "Replayer",
    "ResolvedOffer",
    "Store",
    "StreamEntry",
    "StreamReader",
    "Totals",
    "WorkerSettings",
    "as_judged",
    "as_record",
    "as_revocation",
    "check_redis_url",
    "circumstances_of",
    "decisions_of",
    "document_key",
    "ensure_policy",
    "latest_values",
    "names_a_secret",
    "narrowed",
    "open_store",
    "read_records",
    "read_reports",
    "redact",
    "revocations_of",
    "run_worker",
    "secrets_in",
    "sender_of",
    "start_json_logs",
    "stream_of",
    "subject_of",
]
