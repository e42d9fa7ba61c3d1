"""Under the stateless revision one call can take several requests, and it pays for the first.

A server that needs input ends a round with `input_required`, and the client sends the call again.
What the client says of an earlier round proves nothing. So each such result that the server gives
leaves one credit, for the same tool, arguments and `requestState`.
"""

import hashlib
import json
from typing import Final, NamedTuple

import cachetools

from capneg._gateway.permit import Permit, Reliance
from capneg._upstream import Message

_MOST_CALLS: Final = 1000
_MOST_ROUNDS: Final = 32
"""A server may do work in each, so a call that goes on for longer pays again."""
_SECONDS: Final = 3600


class _Credit(NamedTuple):
    paid_under: Reliance
    rounds: int


class Rounds:
    def __init__(self) -> None:
        self._credits: cachetools.TTLCache[bytes, list[_Credit]]
        self._credits = cachetools.TTLCache(_MOST_CALLS, _SECONDS, getsizeof=len)

    def take(self, params: Message, permit: Permit) -> int:
        """Use up a credit, and return how many rounds the call has had. 0 if it has to pay."""
        key = _key(params, params.get("requestState"))
        if not (left := self._credits.pop(key, None)):
            return 0
        if left[1:]:
            self._credits[key] = left[1:]
        return left[0].rounds if left[0].paid_under.is_met_by(permit.agreed) else 0

    def follow(self, params: Message, result: Message, rounds: int, permit: Permit) -> None:
        """`rounds` counts the one that has this result."""
        if result.get("resultType") == "input_required" and rounds < _MOST_ROUNDS:
            key = _key(params, result.get("requestState"))
            left = [*self._credits.get(key, ()), _Credit(permit.reliance, rounds)]
            self._credits[key] = left[-_MOST_CALLS:]


def _key(params: Message, state: object) -> bytes:
    call = [params["name"], params.get("arguments") or {}, state]
    return hashlib.sha256(json.dumps(call, sort_keys=True).encode()).digest()
