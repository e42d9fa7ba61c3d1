"""Hold a call to a grant's `limits`, as far as they can be measured from outside the tool."""

import logging
from collections.abc import Iterator, Mapping
from typing import Final

import cachetools

from capneg_schemas.calls import PAYLOAD_LIMIT, counts_calls
from capneg_schemas.errors import Denied

_MOST_LIMITS_NAMED: Final = 8

_log = logging.getLogger("capneg")


def check_size(limits: Mapping[str, float], size: int) -> None:
    if size > (most := limits.get(PAYLOAD_LIMIT, size)):
        problem = f"the message has {size} bytes, above the agreed max_payload_bytes of {most}"
        raise Denied(problem, code="over_limit")


def unmeasured_limits(limits: Mapping[str, float]) -> Iterator[tuple[str, object]]:
    """The items that tell the audit of each. A limit is on what one call uses, and most are on what
    only the tool sees, such as tokens. One on the number of calls raises `Denied`."""
    for place, key in enumerate(sorted(limits.keys() - {PAYLOAD_LIMIT})):
        if counts_calls(key):
            problem = (
                f"the grant has the limit {key!r}, and capneg counts no calls by a limit: "
                "whoever states it must drop it, or for a tool's calls state `budgets`"
            )
            raise Denied(problem, code="unenforceable")
        if place < _MOST_LIMITS_NAMED:
            yield f"limit:{key}", "not-checked"
            _warn_of_limit(key[:200])


@cachetools.cached(cachetools.LRUCache(100))
def _warn_of_limit(key: str) -> None:
    _log.warning("the limit %r is NOT ENFORCED here: only the server can measure it", key)
