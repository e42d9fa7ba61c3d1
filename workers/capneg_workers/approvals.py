"""The tool definitions that each provider is trusted with.

The first that it advertised are taken on trust, whatever the policy says at the time. From then on
only the operator changes the entry, and nothing removes it.
"""

from capneg import engine
from capneg.engine import Rules
from capneg_schemas.documents import Descriptor
from capneg_schemas.records import Approved
from capneg_workers.followed import Followed
from capneg_workers.store import APPROVALS, Store


class Approvals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._approved = Followed(store, APPROVALS, self._read)

    async def knows(self, provider: str) -> bool:
        return await self._approved.get(provider) is not None

    async def of(self, offer: Descriptor, *, fresh: bool = False) -> Approved:
        """What is approved for the offer's provider: this offer's pins, if it is the first."""
        if held := await self._approved.get(offer.agent, fresh=fresh):
            return held
        first = Approved(engine.awaiting(offer, {}))
        held, _ = await self._store.edit(APPROVALS, offer.agent, Approved, lambda h: h or first)
        return held or first

    async def heeded(self, rules: Rules, offer: Descriptor, *, fresh: bool = False) -> Rules:
        """The rules, knowing which of the offer's tools to withhold."""
        if not rules.asks_for_approval:
            return rules
        approved = await self.of(offer, fresh=fresh)
        return rules.withholding(engine.unapproved(offer, approved.pins))

    async def approve(self, provider: str, pins: dict[str, str]) -> None:
        """Each takes the place of the tool's earlier one. Workers heed it once a lease is over."""

        def edited(held: Approved | None) -> Approved:
            return Approved((held.pins if held else {}) | pins, latest=tuple(pins))

        await self._store.edit(APPROVALS, provider, Approved, edited)

    async def _read(self, provider: str) -> Approved | None:
        return (await self._store.load(APPROVALS, provider, Approved))[0]
