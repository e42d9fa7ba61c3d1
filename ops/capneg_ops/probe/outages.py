"""The only setbacks through which a verification lasts. Any other is an answer, and ends it."""

from typing import Final

from capneg import Error
from capneg._gateway import stable_code
from capneg._upstream import BrokeOff, ErrorAnswer, NoReply, Unreachable, UpstreamError

_NOT_NOW: Final = (429, 502, 503, 504)
_NO_ANSWER: Final = ("no_replica", "replica_lost", "timeout", "closing", "closed", "busy")
_FROM_A_GATEWAY: Final = ("upstream", "overloaded")
"""Its own words for a 502 and a 503."""
BROKER_AWAY: Final = ("bus_unavailable", "credentials_expired", "unconfirmed", "old_credentials")
_PROBERS_GRANT: Final = (
    "not_granted",
    "over_limit",
    "over_budget",
    "needs_confirmation",
    "expired",
    "revoked",
)
"""The call was skipped for what the prober may do, not for what the provider serves."""


def is_outage(error: Exception) -> bool:
    if isinstance(error, ErrorAnswer):
        return error.status in _NOT_NOW or is_outage_code(stable_code(error.reply or {}))
    if isinstance(error, UpstreamError):
        return isinstance(error, Unreachable | BrokeOff | NoReply)
    return isinstance(error, Error) and is_outage_code(error.code)


def is_outage_code(code: object) -> bool:
    return code in (*_NO_ANSWER, *_FROM_A_GATEWAY, *BROKER_AWAY, *_PROBERS_GRANT)
