"""Decisions in Redis, refusals included.

The key covers every input of the decision, so an entry is never stale, only unused. The value has
a MAC over key and verdict, so whoever can write to Redis can neither forge nor move one.
"""

import contextlib
import hashlib
import random
from typing import Final

import msgspec

from capneg import engine
from capneg.engine import Party, Verdict
from capneg_schemas.canonical import encode
from capneg_schemas.decision import Decision, Finding
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import Digests
from capneg_schemas.signing import encode_quickly
from capneg_workers.keyring import Keyring
from capneg_workers.memo import Memo
from capneg_workers.redis_link import KEY_PREFIX
from capneg_workers.trips import Trips

CLAIM_SECONDS: Final = 5

_FORMAT: Final = 2
_TTL_SECONDS: Final = (240, 300)
_LARGEST_ENTRY: Final = 4 << 20
_KEPT_BYTES: Final = 4 << 20


class _Entry(msgspec.Struct, frozen=True):
    """`disclosed` is left out if it is the decision's own findings, as it mostly is."""

    decision: Decision
    disclosed: tuple[Finding, ...] | None
    ends_at: int | None


_DECODER: Final = msgspec.json.Decoder(_Entry)


class DecisionCache:
    """What Redis has been asked for once is likely to be asked for again, so that is kept here."""

    def __init__(self, trips: Trips, keyring: Keyring) -> None:
        self._trips = trips
        self._keyring = keyring
        self._kept: Memo[str, Verdict] = Memo(_KEPT_BYTES)

    def key(self, requester: Party, provider: Party, digests: Digests, others: object) -> str:
        """Among the `others` is the next sunset, which stands for the time."""
        # With the sealing key, what a retired one sealed is forgotten by the workers too.
        sealer = self._keyring.identity.public.thumbprint
        inputs = encode([engine.VERSION, _FORMAT, sealer, requester, provider, digests, others])
        names = f"{requester.name}:{provider.name}"
        return f"{KEY_PREFIX}:decision:{names}:{hashlib.sha256(inputs).hexdigest()}"

    async def get(self, key: str) -> Verdict | None:
        if verdict := self._kept.get(key):
            return verdict
        if data := self._keyring.unseal(key, await self._trips.send(("GET", key)).result()):
            entry = _DECODER.decode(data)
            disclosed = entry.decision.findings if entry.disclosed is None else entry.disclosed
            verdict = Verdict(entry.decision, disclosed, entry.ends_at)
            self._kept.put(key, verdict, len(data))
        return verdict

    def put(self, key: str, verdict: Verdict) -> None:
        disclosed = None if verdict.disclosed == verdict.decision.findings else verdict.disclosed
        data = encode_quickly(_Entry(verdict.decision, disclosed, verdict.ends_at))
        if len(data) > _LARGEST_ENTRY:
            return
        command = "SET", key, self._keyring.seal(key, data), "EX", random.randint(*_TTL_SECONDS)
        # The decision stands whether or not Redis has room for it, so nothing waits for this.
        with contextlib.suppress(Unavailable):
            self._trips.send(command)

    async def claim(self, key: str) -> bool:
        """False while another worker is at this decision."""
        with contextlib.suppress(Unavailable):
            command = "SET", _claim(key), 1, "NX", "EX", CLAIM_SECONDS
            return bool(await self._trips.send(command).result())
        return True

    def release(self, key: str) -> None:
        with contextlib.suppress(Unavailable):
            self._trips.send(("DEL", _claim(key)))


def _claim(key: str) -> str:
    return f"{KEY_PREFIX}:claim:{key.rpartition(':')[2]}"
