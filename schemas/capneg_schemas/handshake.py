"""The live handshake, as a table. A step that the table lacks changes nothing.

The broker takes a provider's step for it where the provider has not asked to be consulted.
"""

from typing import Final, Literal

Phase = Literal["queried", "advertised", "binding", "approved", "bound", "rejected"]
Step = Literal["query", "advertise", "bind", "approve", "issue", "reject"]
Side = Literal["requester", "provider"]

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
"""Whose silence it is, if a handshake's time runs out in that phase."""
