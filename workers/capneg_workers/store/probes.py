"""The result of each provider's last probe.

A result counts only while policy names its prober, no hold is on that, and the key that signed it
is still the prober's. It verifies only in the epoch in which it was recorded: a store that has
gone back may have lost a later probe that failed.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from capneg.engine import Party, Rules
from capneg_schemas.decision import Verified
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import InvalidInput
from capneg_schemas.instances import Instance
from capneg_schemas.records import ProbeRecord
from capneg_schemas.signing import PublicKey, body_of
from capneg_schemas.wire import RecordProbe
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import PROBES
from capneg_workers.store.registry import Member, Registry
from capneg_workers.store.streams import latest_values
from capneg_workers.store.ttl_cache import BucketCache


class ProbeResult(NamedTuple):
    """The fields are as in `RecordProbe`. `results` has its `kept`, and then its `verified`."""

    results: tuple[Verified, ...] = ()
    failed_until: int = 0
    probed_until: int = 0
    probed: str = ""
    answered_at: int = 0
    """The Unix second at which the provider answered the prober, if it did."""
    prober: str = ""
    key: str = ""
    epoch: int = 0
    is_void_by_policy: bool = False
    is_by_instance: bool = False

    def is_by(self, prober: Member) -> bool:
        """A prober that is restarted is a new instance, and goes on from the last one's result."""
        if prober.instance:
            return self.is_by_instance and self.prober == prober.name
        return self.key == prober.key_text

    def at(self, second: int) -> Verified:
        """What is verified then. Once all has expired, it is what did so last."""
        last = self.results[-1] if self.results else Verified()
        return next((each for each in self.results if each.expires_at > second), last)

    def ending_by(self, end: int) -> "ProbeResult":
        return self._replace(
            results=tuple(replace(r, expires_at=min(r.expires_at, end)) for r in self.results),
            failed_until=min(self.failed_until, end),
            probed_until=min(self.probed_until, end),
        )


class Probes:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self._results = BucketCache(store, PROBES, self._read)

    async def may_probe(self, prober: str, provider: str, policy: Policy) -> bool:
        members = await self._registry.member(prober), await self._registry.member(provider)
        is_held = (await self._registry.holds()).on(prober, provider) is not None
        return _names_prober(policy, *members) and not is_held

    async def result(self, provider: str, policy: Policy, *, fresh: bool = False) -> ProbeResult:
        """An empty one if there is none that counts."""
        found, registry = await self._results.get(provider, fresh=fresh), self._registry
        prober = await registry.member(found.prober, fresh=fresh) if found.prober else None
        if prober is None or (await registry.holds()).on(prober.name, provider):
            return ProbeResult()
        if not _names_prober(policy, prober, await registry.member(provider)):
            return ProbeResult(is_void_by_policy=True)
        if not found.is_by_instance and found.key != prober.key_text:
            ends = {key.text: end for key, end in prober.earlier_keys}
            if found.key not in ends:
                return ProbeResult()
            found = found.ending_by(ends[found.key])
        is_void = found.epoch != (await registry.epochs()).current
        return ProbeResult(failed_until=found.failed_until) if is_void else found

    async def note_rotation(self, prober: str) -> None:
        """Have the workers check the grants that rest on the results of its earlier keys."""
        for provider in await latest_values(self._store, PROBES, ProbeRecord):
            if (await self._read(provider)).prober == prober:
                await self._store.edit(
                    PROBES,
                    provider,
                    ProbeRecord,
                    lambda held: held and replace(held, rotations=held.rotations + 1),
                )

    async def void_results_of(self, is_ended: Callable[[Instance], bool]) -> None:
        """The workers then check the grants that rested on them."""

        def voided(held: ProbeRecord | None) -> ProbeRecord | None:
            is_void = held and held.instance and is_ended(held.instance)
            return replace(held, key="", instance=None) if held and is_void else None

        for provider, held in (await latest_values(self._store, PROBES, ProbeRecord)).items():
            if voided(held):
                await self._store.edit(PROBES, provider, ProbeRecord, voided)

    async def record(self, message: RecordProbe, frame: bytes, prober: Member) -> None:
        """Of two messages the later one stands, so one that is sent again undoes nothing."""
        epoch = (await self._registry.epochs(fresh=True)).current
        new = ProbeRecord(
            frame.decode(), message.sent, epoch, prober.key_text, instance=prober.instance
        )

        def later(held: ProbeRecord | None) -> ProbeRecord:
            return held if held and held.sent >= new.sent else new

        await self._store.edit(PROBES, message.provider, ProbeRecord, later)

    async def _read(self, provider: str) -> ProbeResult:
        """Never None, which would not be cached."""
        record, _ = await self._store.load(PROBES, provider, ProbeRecord)
        if not (record and record.key):
            return ProbeResult()
        try:
            message = msgspec.json.decode(body_of(record.frame.encode()), type=RecordProbe)
        except UNREADABLE as error:
            raise InvalidInput(f"is damaged: {error}", source=f"{provider} in {PROBES}") from None
        is_signed = PublicKey(record.key).has_signed("message", record.frame.encode())
        if not (is_signed and message.provider == provider):
            return ProbeResult()
        fresh = message.verified
        return ProbeResult(
            tuple(each for each in (*message.kept, fresh) if each.expires_at),
            message.failed_until,
            message.probed_until,
            message.probed,
            message.sent // 1000 if fresh.tools or fresh.skills else 0,
            message.agent,
            record.key,
            record.epoch,
            is_by_instance=record.instance is not None,
        )


def _names_prober(policy: Policy, prober: Member | None, provider: Member | None) -> bool:
    if not (prober and provider):
        return False
    return Rules(policy, *(Party(each.name, each.labels) for each in (prober, provider))).may_probe
