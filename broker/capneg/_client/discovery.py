"""What `find` returns, and how a gateway counts a missed call against a provider in it."""

from capneg._client.misses import MissCause, send_miss
from capneg._client.negotiation import Grant
from capneg_schemas.wire import Found, Match


class Matches(list[Match]):
    """The best first. If it is empty, `why` says why, and `refusals` has the nearest providers."""

    def __init__(self, found: Found) -> None:
        super().__init__(found.matches)
        self.why = found.why
        self.refusals = list(found.refusals)


def report_miss(grant: Grant, item: str, *, is_outage: bool = False) -> None:
    """Report in the background that `tool:NAME` or `skill:NAME` of the grant was not served."""
    if channel := grant._origin.channel:
        cause: MissCause = "unreachable" if is_outage else "not_served"
        send_miss(channel, grant.id, grant.provider, item, cause)
