"""Revoke and notify after a change to policy, labels, holds, offers, approvals, probes or grants.

The write that makes a change is also its entry in a JetStream queue that all workers share. An
entry is acknowledged only when its sweep is over, so another worker takes it up if this one dies.
Nothing here needs Redis.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Final

from nats.aio.msg import Msg

from capneg import engine
from capneg._clock import now_millis
from capneg._readers import read_document
from capneg._tasks import end
from capneg.engine import Rules
from capneg_schemas.documents import Descriptor, Policy, Request
from capneg_schemas.encoding import decode_stored
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.records import Approved, DecisionRecord, Enrolment, Notice, Roster
from capneg_workers.constants import MAX_STALE_SECONDS
from capneg_workers.services.clock import ClockMonitor
from capneg_workers.services.revalidation import Revalidator, Violation
from capneg_workers.store.grants import as_revocation, names_a_grant
from capneg_workers.store.jetstream import SWEEP_SILENCE_SECONDS, SWEEPERS, Store
from capneg_workers.store.layout import (
    AGENTS,
    APPROVALS,
    CONFIG,
    PROBES,
    REVOCATIONS,
    ROSTERS,
    stream_of,
)
from capneg_workers.store.offers import NoOffer
from capneg_workers.store.partitions import by_partition, place_of
from capneg_workers.store.records import ANY
from capneg_workers.store.streams import StreamEntry, StreamReader

_Work = Callable[[list[Msg]], Awaitable[None]]
_Concern = Callable[[DecisionRecord, Rules], bool]

_TELLING_SECONDS: Final = 3.0
_BATCH: Final = 64
_BATCHES_AT_ONCE: Final = 4
_WAIT_SECONDS: Final = 2
_REVOKED_AT_ONCE: Final = 256

_log = logging.getLogger("capneg.worker")


@dataclass(frozen=True)
class Sweeper:
    store: Store
    revalidator: Revalidator
    clock: ClockMonitor

    async def run(self) -> None:
        await asyncio.gather(
            self._serve(stream_of(CONFIG), self._follow_config),
            self._serve(stream_of(AGENTS), self._follow_labels),
            self._serve(stream_of(ROSTERS), self._follow_offers),
            self._serve(stream_of(APPROVALS), self._follow_approvals),
            self._serve(stream_of(PROBES), self._follow_probes),
            self._serve(REVOCATIONS, self._follow_revocations),
        )

    async def _serve(self, stream: str, work: _Work) -> None:
        queue, turns = StreamReader(self.store, stream), asyncio.Semaphore(_BATCHES_AT_ONCE)
        async with asyncio.TaskGroup() as tasks:
            while True:
                await turns.acquire()
                batch = await self._take(queue)
                tasks.create_task(self._finish(batch, work)).add_done_callback(
                    lambda _: turns.release()
                )

    async def _take(self, queue: StreamReader) -> list[Msg]:
        while True:
            try:
                self.clock.check_vote()
                if first := await queue.pull(SWEEPERS, 1, _WAIT_SECONDS):
                    return first + await queue.pull(SWEEPERS, _BATCH)
            except Unavailable:
                await asyncio.sleep(0.25)

    async def _finish(self, batch: list[Msg], work: _Work) -> None:
        if self.clock.is_outvoted:
            await self._report(batch, Msg.nak)
            return
        task = asyncio.ensure_future(work(batch))
        try:
            while not (await asyncio.wait([task], timeout=SWEEP_SILENCE_SECONDS / 4))[0]:
                await self._report(batch, Msg.in_progress)
            task.result()
            self.clock.check_vote()
            await self._report(batch, Msg.ack)
        except Error as error:
            _log.warning("a sweep failed, and will be tried again: %s", error)
        except Exception:  # noqa: BLE001 - the other sweeps go on
            _log.exception("a sweep met a fault in capneg, and will be tried again")
        finally:
            await end(task)

    async def _report(self, batch: list[Msg], progress: Callable[[Msg], Awaitable[None]]) -> None:
        with contextlib.suppress(Unavailable), self.store.reaching(expects_answer=False):
            for message in batch:
                await progress(message)

    async def _sweep(self, providers: list[str], batch: list[Msg]) -> None:
        """Check all live grants now, and the newer ones once no worker's cache can be stale.

        `handlers.negotiate` explains why no grant escapes both passes.
        """
        caches_expired = asyncio.ensure_future(asyncio.sleep(MAX_STALE_SECONDS))
        swept = await self._review(providers, [], _time_of(batch))
        await caches_expired
        await self._review(providers, swept, _time_of(batch))

    async def _review(self, providers: list[str], after: list[int], at: float) -> list[int]:
        ledger = self.revalidator.ledger
        # In this order, so that no grant is checked against terms older than its own.
        until = await ledger.ends()
        if until == after:
            return until
        terms, ends = await self.revalidator.current_terms(at), by_partition(until)
        failed: list[tuple[DecisionRecord, Violation]] = []
        for provider in providers:
            live = ledger.live_grants(provider=provider, after=after, at=at)
            async with aclosing(live) as grants:
                async for position, record in grants:
                    partition, sequence = place_of(position)
                    is_older = sequence <= ends.get(partition, 0)
                    if is_older and (violation := await terms.violation_in(record)):
                        failed.append((record, violation))
                    if len(failed) == _REVOKED_AT_ONCE:
                        await self.revalidator.revoke(failed)
                        failed = []
        await self.revalidator.revoke(failed)
        return until

    async def _follow_config(self, batch: list[Msg]) -> None:
        """Sweep, and tell those whom an earlier change left with no grant to try again."""
        await self._sweep([ANY], batch)
        # Their leases try again by themselves in time, so this must not hold up the next sweep.
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_TELLING_SECONDS):
                await self._tell_cut_off(batch)

    async def _follow_labels(self, batch: list[Msg]) -> None:
        """Like a change of policy. A new agent has no grants, so enrolling costs no sweep."""
        if changes := [message for message in batch if _is_relabelled(message)]:
            for name in {message.subject.rpartition(".")[2] for message in changes}:
                await self.revalidator.registry.member(name, fresh=True)
            await self._follow_config(changes)

    async def _tell_cut_off(self, batch: list[Msg]) -> None:
        revalidator, at = self.revalidator, _time_of(batch)
        revoked = await revalidator.ledger.revoked()
        cut_off = {
            (each.requester, each.provider)
            for each in revoked.values()
            if each.cause in ("policy", "offer") and each.time / 1000 < at < each.expires_at
        }
        policy, holds = await revalidator.registry.policy(), await revalidator.registry.holds()
        last = batch[-1].metadata
        for pair in cut_off:
            if not holds.on(*pair) and await self._may_start_anew(pair, revoked, policy.value):
                await self._tell(*pair, f"{last.stream}-{last.sequence.stream}-{pair[1]}")

    async def _may_start_anew(
        self, pair: tuple[str, str], revoked: Container[str], policy: Policy
    ) -> bool:
        """Whether the pair has no standing grant, and the policy admits it."""
        record = None
        async with aclosing(self.revalidator.ledger.live_grants(*pair)) as grants:
            async for _, record in grants:
                if record.id not in revoked:
                    return False
        return record is not None and (await self.revalidator.rules_for(record, policy)).admit_pair

    async def _follow_offers(self, batch: list[Msg]) -> None:
        changes = [(message.subject.rpartition(".")[2], message) for message in batch]

        async def notify() -> None:
            for provider, message in changes:
                roster = decode_stored(message.data, Roster, f"the roster of {provider}")
                if roster.offered_before not in ((), roster.offered):
                    await self._notify(provider, roster, message.metadata.sequence.stream)

        # No grant can be older than its provider's first roster.
        providers = {name: None for name, each in changes if not _is_first(each)}
        # Each runs to its end, so that a fault in the notices holds up no revocation.
        work = notify(), *([self._sweep(list(providers), batch)] if providers else [])
        for fault in await asyncio.gather(*work, return_exceptions=True):
            if fault:
                raise fault

    async def _notify(self, provider: str, roster: Roster, change: int) -> None:
        """Notify each holder of the provider's grants to whom the change is visible."""
        revalidator = self.revalidator
        policy = await revalidator.registry.policy()
        try:
            before = (await revalidator.offers.offer(roster.offered_before, policy)).descriptor
            after = (await revalidator.offers.offer(roster.offered, policy)).descriptor
        except NoOffer:
            return
        await self._tell_holders(provider, str(change), partial(_concerns, before, after))

    async def _follow_approvals(self, batch: list[Msg]) -> None:
        entries = (message for message in batch if message.data)  # A deletion has none.
        changes = [(m, decode_stored(m.data, Approved, "an approval").latest) for m in entries]
        # A first advertisement's entry withholds nothing and frees nothing.
        made = [(m.subject.rpartition(".")[2], m, tools) for m, tools in changes if tools]
        if made:
            # The sweep outlasts the caches, so a holder that is told and asks again gets the tools.
            await self._sweep(list({provider for provider, _, _ in made}), batch)
        for provider, message, tools in made:
            change = f"approval-{message.metadata.sequence.stream}"
            await self._tell_holders(provider, change, partial(_frees, tools))

    async def _follow_probes(self, batch: list[Msg]) -> None:
        await self._sweep(list({each.subject.rpartition(".")[2] for each in batch}), batch)

    async def _tell_holders(self, provider: str, change: str, concerns: _Concern) -> None:
        revalidator = self.revalidator
        policy, holds = await revalidator.registry.policy(), await revalidator.registry.holds()
        compared: set[tuple[str, str | None]] = set()
        told = set()
        async for _, record in revalidator.ledger.live_grants(provider=provider):
            name, asked = record.requester, (record.digests.request, record.skill)
            if not (name in told or asked in compared or holds.on(name, provider)):
                compared.add(asked)
                rules = await revalidator.rules_for(record, policy.value)
                if rules.admit_pair and await asyncio.to_thread(concerns, record, rules):
                    told.add(name)
                    await self._tell(name, provider, change)

    async def _tell(self, requester: str, provider: str, change: str) -> None:
        await self.revalidator.ledger.notify(Notice(requester, provider), change)
        await self.revalidator.notifier.notify("bell.change", requester)

    async def _follow_revocations(self, batch: list[Msg]) -> None:
        revocations = [
            as_revocation(StreamEntry.of(each)) for each in batch if names_a_grant(each.subject)
        ]
        # The operator's commands only write to the store, so a worker must tell the agents.
        await self.revalidator.notifier.announce(r for r in revocations if r.cause == "operator")
        revoked = {revocation.grant_id for revocation in revocations}
        for provider in {revocation.provider for revocation in revocations}:
            await self.revalidator.revoke_exchanged(provider, revoked, at=_time_of(batch))
            await self.revalidator.revoke_delegated(provider, revoked, _time_of(batch))


def _time_of(batch: list[Msg]) -> float:
    """By NATS's clock, as a worker whose own is ahead would take live grants for expired."""
    return min(StreamEntry.of(message).time for message in batch)


def _is_first(message: Msg) -> bool:
    with contextlib.suppress(InvalidInput):
        return not decode_stored(message.data, Roster, "a roster").offered_before
    return False


def _is_relabelled(message: Msg) -> bool:
    """The mark is on each later entry too, as that may replace this one before it is swept."""
    with contextlib.suppress(InvalidInput):
        return decode_stored(message.data, Enrolment, "an enrolment").relabelled_at is not None
    return False


def _frees(tools: tuple[str, ...], _: DecisionRecord, rules: Rules) -> bool:
    return rules.withholding(frozenset(tools)).keeps_waiting


def _concerns(before: Descriptor, after: Descriptor, record: DecisionRecord, rules: Rules) -> bool:
    policy, now = rules.policy, now_millis() // 1000
    if engine.visible_part(before, rules) != engine.visible_part(after, rules):
        return True
    try:
        request = engine.expand(read_document(bytes(record.request), Request, "").value, policy, "")
    except InvalidInput:
        return False
    request = engine.following(request, after) if rules.exchange_context else request
    # As if all were verified, or a holder that requires that would see two equal refusals.
    old, new = (
        engine.judge(request, offer, rules.with_verified(engine.assume_verified(offer)), now)
        for offer in (before, after)
    )
    return old.decision.agreed != new.decision.agreed
