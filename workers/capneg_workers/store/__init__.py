"""What a worker keeps in its two servers.

JetStream is trusted, and holds all that must survive: `jetstream`, `streams`, `audit`, `grants`,
`registry`, `offers` and `keys`. Redis is neither trusted nor durable: `redis`, `cache`, `presence`
and `handshakes`.
"""

# SHIM: all that follows. Each name is exported by `capneg_workers`.
# ruff: noqa
from capneg_workers.constants import INBOX as INBOX
from capneg_workers.store.jetstream import AGENTS as AGENTS
from capneg_workers.store.jetstream import AGE_MARGIN as AGE_MARGIN
from capneg_workers.store.jetstream import CALLS as CALLS
from capneg_workers.store.jetstream import CALL_SUBJECT as CALL_SUBJECT
from capneg_workers.store.jetstream import CONFIG as CONFIG
from capneg_workers.store.jetstream import DECISIONS as DECISIONS
from capneg_workers.store.jetstream import DECISION_SUBJECT as DECISION_SUBJECT
from capneg_workers.store.jetstream import DOCUMENTS as DOCUMENTS
from capneg_workers.store.jetstream import NOTICES as NOTICES
from capneg_workers.store.jetstream import REVOCATIONS as REVOCATIONS
from capneg_workers.store.jetstream import ROSTERS as ROSTERS
from capneg_workers.store.jetstream import SWEEPERS as SWEEPERS
from capneg_workers.store.jetstream import Store as Store
from capneg_workers.store.jetstream import document_key as document_key
from capneg_workers.store.jetstream import open_store as open_store
from capneg_workers.store.jetstream import stream_of as stream_of
from capneg_workers.store.jetstream import STORE_TIMEOUT_SECONDS

PATIENCE_SECONDS = STORE_TIMEOUT_SECONDS  # SHIM
