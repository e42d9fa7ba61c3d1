"""Names and times that several floors, or a worker and its supervisor, must agree on."""

from typing import Final

DRAIN_SECONDS: Final = 10
"""How long a stopping worker goes on with the messages that it has accepted."""

MAX_STALE_SECONDS: Final = 1.0
"""This long after a write to JetStream, no worker reads the old value from a cache any more."""

METRICS_PATH: Final = "/metrics"
HEALTH_PATH: Final = "/healthz"
READY_PATH: Final = "/readyz"
JWKS_PATH: Final = "/.well-known/jwks.json"

INBOX: Final = "capneg-store.inbox"
"""The prefix of reply subjects on a connection to JetStream."""
