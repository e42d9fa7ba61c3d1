"""The live handshake, as a table. A step that the table lacks changes nothing.

The broker takes a provider's step for it where the provider has not asked to be consulted.
"""

from typing import Final, Literal

from capneg_schemas.records import Side

Phase = Literal["queried", "advertised", "binding", "approved", "bound", "rejected"]
Step = Literal["query", "advertise", "bind", "approve", "issue", "reject"]

TRANSITIONS: Final[dict[tuple[Phase | None, Step], Phase]] = {
    (None, "query"): "queried",
    ("queried", "advertise"): "advertised",
    ("advertised", "bind"): "binding",
    ("binding", "approve"): "approved",
    ("approved", "issue"): "bound",
    ("queried", "reject"): "rejected",
    ("advertised", "reject"): "rejected",
    ("binding", "reject"): "rejected",
    ("approved", "reject"): "rejected",
}

AWAITED: Final[dict[Phase, Side]] = {
    "queried": "provider",
    "advertised": "requester",
    "binding": "provider",
    "approved": "requester",
}
"""The side that each phase waits for, and that is blamed if the handshake times out in it."""
