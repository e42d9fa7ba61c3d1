"""Get the verdict on a request, from the cache or from the engine."""

import asyncio
import random
import time
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Rules, Verdict
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.encoding import Canonical
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import Digests, Side
from capneg_workers.services import verdicts
from capneg_workers.services.context import RequestContext
from capneg_workers.services.documents import CpuQuota
from capneg_workers.store.cache import CLAIM_SECONDS, DecisionCache
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.tracing import Tracing

_QUICK_STEPS: Final = 10_000
_LONGEST_QUEUE_SECONDS: Final = 5
_LOOK_AGAIN_SECONDS: Final = (0.02, 0.08)


class DecisionResult(NamedTuple):
    """A verdict, and what the audit record needs of how it came about."""

    verdict: Verdict
    descriptor: Canonical[Descriptor] | None = None
    """The offer that the engine was given."""
    cached: bool = False
    valid_until: int | None = None
    """The Unix second of the next sunset or expiry that could change the verdict."""
    answer: Canonical[Descriptor] | None = None
    """The provider's answer in a handshake."""
    refusal: tuple[Side, str] | None = None
    """The side that refused a handshake, and its reason."""


class EngineInput(NamedTuple):
    request: Request
    offer: Descriptor
    rules: Rules
    now: int


@dataclass(frozen=True)
class DecisionService:
    cache: DecisionCache
    runner: "EngineRunner"
    metrics: Metrics

    async def decide(
        self, context: RequestContext, answer: Descriptor | None = None
    ) -> DecisionResult:
        """`answer` is what the provider offers this requester, if it was asked."""
        parent, rules = context.delegated, context.rules
        if context.offer is None:
            return DecisionResult(context.refusal or engine.refuse_pair(context.expanded, rules))
        left = verdicts.narrowed(context.offer, answer, parent.as_parent if parent else None)
        if isinstance(left, Verdict):
            return DecisionResult(left)
        stated, offer = left.stated, left.descriptor

        now = now_millis() // 1000
        until = engine.next_sunset(offer, rules, now)
        digests = Digests(context.request.digest, stated.digest, context.policy.digest)
        parent_id = parent.id if parent else None
        others = offer.version, until, parent_id, rules.exchange_context, sorted(rules.unapproved)
        inherited = rules.parent and (
            rules.parent.arguments,
            rules.parent.budgets,
            rules.parent.confirm,
            rules.parent.scope,
        )
        key = self.cache.key(
            context.requester, context.provider, digests, (*others, inherited, rules.verified)
        )
        inputs = EngineInput(verdicts.as_judged(context.expanded, offer, rules), offer, rules, now)
        verdict, cached = await self.runner.verdict(key, context.sender, inputs)
        self.metrics.count_lookup(hit=cached)

        if rules.exchange_context and context.parent and (exchanged := context.parent.as_parent):
            # After the cache, so that all of a caller's grants share one entry.
            inherits = context.sent.digest != context.request.digest
            verdict = verdicts.for_exchange(verdict, exchanged, inherits_forbids=inherits)
            until = min(until or exchanged.expires_at, exchanged.expires_at)
        return DecisionResult(verdict, stated, cached, until)


class EngineRunner:
    """Runs the engine on a cache miss, once for equal requests that are in flight together.

    Most decisions take few steps, and are made on the event loop. A costly one queues for this
    worker's one engine thread, so it delays only other costly ones, and is claimed in Redis, so
    that other workers wait for the result instead of repeating the work.
    """

    def __init__(self, cache: DecisionCache, quota: CpuQuota, tracing: Tracing) -> None:
        self._cache = cache
        self._quota = quota
        self._tracing = tracing
        self._thread = asyncio.Lock()
        self._in_flight: dict[str, asyncio.Task[tuple[Verdict, bool]]] = {}

    async def verdict(self, key: str, sender: str, inputs: EngineInput) -> tuple[Verdict, bool]:
        """The verdict, and whether it came from the cache. `key` stands for all the inputs."""
        if verdict := self._cache.known(key):
            return verdict, True
        if (flight := self._in_flight.get(key)) is None:
            flight = self._in_flight[key] = asyncio.create_task(self._get(key, sender, inputs))
            flight.add_done_callback(lambda _: self._in_flight.pop(key))
        return await asyncio.shield(flight)

    async def _get(self, key: str, sender: str, inputs: EngineInput) -> tuple[Verdict, bool]:
        if verdict := await self._cache.get(key):
            return verdict, True
        with self._tracing.span("decide"):
            verdict = self._quota.run(sender, partial(engine.judge_within, _QUICK_STEPS, *inputs))
            if verdict is None:
                return await self._run_costly(key, sender, inputs), False
        await self._cache.put(key, verdict, sender)
        return verdict, False

    async def _run_costly(self, key: str, sender: str, inputs: EngineInput) -> Verdict:
        is_claimed = await self._claim(key)
        try:
            verdict = await self._cache.get(key)
            if verdict is None:
                verdict = await self._run_in_thread(sender, inputs)
                await self._cache.put(key, verdict, sender)
            return verdict
        finally:
            if is_claimed:
                await self._cache.release(key)

    async def _claim(self, key: str) -> bool:
        # The wait has its own limit, as Redis is not trusted to let another worker's claim expire.
        end = time.monotonic() + CLAIM_SECONDS
        while time.monotonic() < end:
            if await self._cache.claim(key):
                return True
            await asyncio.sleep(random.uniform(*_LOOK_AGAIN_SECONDS))
        return False

    async def _run_in_thread(self, sender: str, inputs: EngineInput) -> Verdict:
        try:
            async with asyncio.timeout(_LONGEST_QUEUE_SECONDS):
                await self._thread.acquire()
        except TimeoutError:
            raise Unavailable("the worker is busy with costly requests", code="busy") from None
        try:
            return await self._quota.run_in_thread(sender, partial(engine.judge, *inputs))
        finally:
            self._thread.release()
