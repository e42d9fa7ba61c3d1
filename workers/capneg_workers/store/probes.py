"""The result of each provider's last probe.

A result counts only while policy names its prober and no hold is on that, and only in the epoch in
which it was recorded: a store that has gone back may have lost a later probe that failed.
"""

from typing import NamedTuple

import msgspec

from capneg.engine import Party, Rules
from capneg_schemas.decision import Verified
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import ProbeRecord
from capneg_schemas.signing import body_of
from capneg_schemas.wire import RecordProbe
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import PROBES
from capneg_workers.store.registry import Registry
from capneg_workers.store.ttl_cache import BucketCache


class ProbeResult(NamedTuple):
    verified: Verified = Verified()
    has_failed: bool = False
    prober: str = ""
    epoch: int = 0


class Probes:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self._results = BucketCache(store, PROBES, self._read)

    async def may_probe(self, prober: str, provider: str, policy: Policy) -> bool:
        members = await self._registry.member(prober), await self._registry.member(provider)
        parties = [Party(each.name, each.labels) for each in members if each]
        if len(parties) < len(members) or not Rules(policy, *parties).may_probe:
            return False
        return (await self._registry.holds()).on(prober, provider) is None

    async def result(self, provider: str, policy: Policy, *, fresh: bool = False) -> ProbeResult:
        """An empty one if there is none that counts."""
        found = await self._results.get(provider, fresh=fresh)
        if not (found.prober and await self.may_probe(found.prober, provider, policy)):
            return ProbeResult()
        is_void = found.epoch != (await self._registry.epochs()).current
        return found._replace(verified=Verified()) if is_void else found

    async def record(self, message: RecordProbe, frame: bytes) -> None:
        """Of two messages the later one stands, so one that is sent again undoes nothing."""
        epoch = (await self._registry.epochs(fresh=True)).current
        new = ProbeRecord(frame.decode(), message.sent, epoch)

        def later(held: ProbeRecord | None) -> ProbeRecord:
            return held if held and held.sent >= new.sent else new

        await self._store.edit(PROBES, message.provider, ProbeRecord, later)

    async def _read(self, provider: str) -> ProbeResult:
        """Never None, which would not be cached."""
        record, _ = await self._store.load(PROBES, provider, ProbeRecord)
        if record is None:
            return ProbeResult()
        try:
            message = msgspec.json.decode(body_of(record.frame.encode()), type=RecordProbe)
        except UNREADABLE as error:
            raise InvalidInput(f"is damaged: {error}", source=f"{provider} in {PROBES}") from None
        return ProbeResult(message.verified, bool(message.failures), message.agent, record.epoch)
