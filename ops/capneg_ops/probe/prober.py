"""Survey every place where a provider claims to serve, and record what held everywhere."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final, Literal, NamedTuple

from capneg import Agent, Error, InvalidInput, Unavailable
from capneg._client import ask_broker
from capneg._upstream import shown
from capneg._urls import parse_url
from capneg_ops.probe.a2a import survey_a2a
from capneg_ops.probe.bus import survey_bus
from capneg_ops.probe.endpoints import KnownEndpoints, opened
from capneg_ops.probe.mcp import survey_mcp
from capneg_ops.probe.results import kept_of, verified_by
from capneg_ops.probe.survey import BrokerAway, NotProbed, Severity, Survey, item_of
from capneg_schemas import wire
from capneg_schemas.decision import Verified, digests_in, pin_of
from capneg_schemas.documents import Descriptor, Endpoint, PinnedTools, convert
from capneg_schemas.encoding import canonical

_MOST_ENDPOINTS: Final = 64
_ENDPOINTS_AT_ONCE: Final = 16
_SECOND_CHANCE_SECONDS: Final = 1
_WAKING_POLL_SECONDS: Final = 0.5


class Outcome(NamedTuple):
    """`skipped` has the claims that could be neither confirmed nor refuted. `verified` is what
    counts now, with what is kept of earlier probes."""

    provider: str
    verified: Verified
    failures: list[str]
    skipped: list[str]

    @property
    def state(self) -> Literal["verified", "incomplete", "failed"]:
        return "failed" if self.failures else "incomplete" if self.skipped else "verified"


class _Visit(NamedTuple):
    survey: Survey
    run: Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Prober:
    """A result counts for `valid` seconds. One endpoint may take `timeout` seconds, and so may a
    provider to wake. The next probe is due after `every`, if that is known."""

    agent: Agent
    known: KnownEndpoints
    valid: int
    timeout: float
    every: int = 0
    _unrecorded: dict[str, list[Survey]] = field(default_factory=dict, init=False)
    """For each provider, the surveys that count against it and that the broker has yet to take."""

    async def providers(self) -> list[str]:
        """Those that are advertising, or were a moment ago, and that the agent may probe."""
        names: list[str] = []
        while True:
            after = names[-1] if names else ""
            page = await ask_broker(self.agent, wire.ListProbed, wire.ProviderPage, after=after)
            if not page.providers:
                return names
            names += page.providers

    async def probe(self, provider: str, *, always_wakes: bool = False) -> Outcome:
        """Raises, and records nothing, if the broker refuses, the provider has no offer, or it is
        away and need not be woken yet."""
        found, offer = await self._inspect(provider)
        if found.away:
            if not (always_wakes or provider in self._unrecorded or self._is_due(found, offer)):
                problem = f"{provider} is away, and its last result still holds"
                raise Unavailable(problem, code="provider_absent")
            found, offer = await self._wake(found, offer)
        surveys, fault = await self._examine(offer, is_away=found.away)
        if not fault and _takes_away(surveys, found.results):
            # That revokes grants, so it must not come of a deploy.
            await asyncio.sleep(_SECOND_CHANCE_SECONDS)
            with contextlib.suppress(Error):  # With no second look, the first stands.
                found, offer = await self._inspect(provider)
                surveys, fault = await self._examine(offer, is_away=found.away)
        if fault and not _takes_away(surveys, found.results):
            raise fault
        outcome = await self._record(found, offer, surveys)
        self._unrecorded.pop(provider, None)
        return outcome

    async def _inspect(self, provider: str) -> tuple[wire.Inspected, Descriptor]:
        found = await ask_broker(self.agent, wire.Inspect, wire.Inspected, provider=provider)
        if found.descriptor is None:
            raise Unavailable(f"{provider} is not advertising", code="provider_absent")
        return found, convert(found.descriptor, Descriptor, f"the descriptor of {provider}")

    def _is_due(self, found: wire.Inspected, offer: Descriptor) -> bool:
        """To wake it in every round would keep it from ever scaling to zero."""
        ends = found.results[0].expires_at if found.results else found.probed_until
        margin = max(self.valid / 2, self.every + 2 * self.timeout)
        return found.probed != canonical(offer).digest or ends < time.time() + margin

    async def _wake(
        self, found: wire.Inspected, offer: Descriptor
    ) -> tuple[wire.Inspected, Descriptor]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.timeout):
                try:
                    with contextlib.suppress(NotProbed):
                        await Survey(self.agent, offer, "", {}).negotiate()
                except BrokerAway as away:
                    raise away.cause from None
                while found.away:
                    await asyncio.sleep(_WAKING_POLL_SECONDS)
                    found, offer = await self._inspect(offer.agent)
        return found, offer

    async def _examine(
        self, offer: Descriptor, *, is_away: bool
    ) -> tuple[list[Survey], Error | None]:
        """With the broker's failure, if that cut a visit short."""
        visits, turns = list(self._visits(offer)), asyncio.Semaphore(_ENDPOINTS_AT_ONCE)
        surveys, paid = [each.survey for each in visits], 0 if is_away else _MOST_ENDPOINTS
        for each in surveys[paid:]:
            if is_away:
                each.excuse(each.whole, f"it is away, and did not wake within {self.timeout:g} s")
            else:
                each.doubt(each.whole, f"only the first {_MOST_ENDPOINTS} are probed")
        faults = await asyncio.gather(*(self._pay(each, turns) for each in visits[:paid]))
        before = {(each.url, each.protocol): each for each in self._unrecorded.pop(offer.agent, ())}
        for each in surveys:
            if earlier := before.get((each.url, each.protocol)):
                each.inherit(earlier)
        if adverse := [each for each in surveys if each.items_with(Severity.DOUBT)]:
            self._unrecorded[offer.agent] = adverse
        return surveys, next(filter(None, faults), None)

    async def _pay(self, visit: _Visit, turns: asyncio.Semaphore) -> Error | None:
        survey = visit.survey
        try:
            async with turns, asyncio.timeout(self.timeout):
                survey.deadline = time.monotonic() + self.timeout
                await visit.run()
        except TimeoutError:
            if not survey.is_reached:
                survey.excuse(survey.whole, f"gave no answer within {self.timeout:g} s")
        except BrokerAway as away:
            survey.excuse(survey.whole, f"the broker is away: {away.cause}")
            return away.cause
        except Exception as error:  # noqa: BLE001 - one odd server must not stop all probing
            survey.is_reached = False
            survey.note_error(survey.whole, error)
        return None

    async def _record(
        self, found: wire.Inspected, offer: Descriptor, surveys: list[Survey]
    ) -> Outcome:
        now = int(time.time())
        until, earlier = now + self.valid, [each for each in found.results if each.expires_at > now]
        failures = [line for each in surveys for line in each.failures]
        skipped, fresh = _skipped(offer, surveys), verified_by(surveys, until)
        # What another key vouched for must end with that key, so this one does not sign it too.
        if not found.is_own:
            has_news = fresh.tools or fresh.skills or _takes_away(surveys, earlier)
            if earlier and skipped and not has_news:
                return Outcome(offer.agent, earlier[0], failures, skipped)
            earlier = []
        kept = kept_of(earlier, surveys, fresh, until)
        await ask_broker(
            self.agent,
            wire.RecordProbe,
            wire.Done,
            provider=offer.agent,
            verified=fresh,
            failures=tuple(
                each.encode(errors="replace").decode()[: wire.MAX_REASON_LENGTH]
                for each in failures[: wire.MAX_PROBE_FAILURES]
            ),
            kept=kept,
            # Or else a liar would shed its failure by making the false claim hard to check.
            failed_until=until if failures else found.failed_until if skipped else 0,
            probed_until=until,
            probed=canonical(offer).digest,
        )
        return Outcome(offer.agent, kept[0] if kept else fresh, failures, skipped)

    def _visits(self, offer: Descriptor) -> Iterator[_Visit]:
        places: defaultdict[tuple[str, str], list[Endpoint]] = defaultdict(list)
        for endpoint in offer.endpoints:
            for protocol in _protocols_at(endpoint, offer):
                places[endpoint.url, protocol].append(endpoint)
        for (url, protocol), entries in places.items():
            survey = Survey(self.agent, offer, _place(url), _pins_at(entries, offer), protocol, url)
            yield _Visit(survey, partial(self._over_http, survey, protocol, entries))
        if offer.tools and all(protocol != "mcp" for _, protocol in places):
            survey = Survey(self.agent, offer, "over the bus", offer.tool_digests)
            yield _Visit(survey, partial(survey_bus, survey, self.timeout))

    async def _over_http(self, survey: Survey, protocol: str, entries: list[Endpoint]) -> None:
        async with opened(survey, entries[0].url, self.known) as endpoint:
            usable = [e for e in entries if e.options.get("transport", "JSONRPC") == "JSONRPC"]
            if protocol == "mcp":
                await survey_mcp(survey, endpoint, self.timeout)
            elif protocol == "a2a" and usable:
                await survey_a2a(survey, endpoint, [e.version for e in usable if e.version])
            else:
                raise NotProbed("only MCP, and A2A over JSON-RPC, are probed")


def _takes_away(surveys: list[Survey], results: Sequence[Verified]) -> bool:
    """Whether there is a failure, or a doubt about anything that was verified at that place."""
    return any(
        each.failures or any(each.has_doubts_about(old) for old in results) for each in surveys
    )


def _protocols_at(endpoint: Endpoint, offer: Descriptor) -> list[str]:
    if endpoint.protocol:
        return [endpoint.protocol]
    stated = list(dict.fromkeys(each.name for each in offer.protocols))
    return stated or ["a2a" if offer.skills and not offer.tools else "mcp"]


def _pins_at(entries: list[Endpoint], offer: Descriptor) -> dict[str, str]:
    """Replicas behind one URL may each have their own definition, and any of them may answer."""
    return {
        tool: pin_of(d for each in entries for d in digests_in(each.tool_digests.get(tool, pin)))
        for tool, pin in offer.tool_digests.items()
    }


def _place(url: str) -> str:
    try:
        return shown(parse_url(url, "URL"))
    except InvalidInput:
        return repr(url[:100])


def _skipped(offer: Descriptor, surveys: list[Survey]) -> list[str]:
    skipped = [line for each in surveys for line in each.skipped]
    if offer.skills and all(each.protocol != "a2a" for each in surveys):
        skipped.append("skills: the descriptor has no A2A endpoint to probe them at")
    claimed = {*offer.skills, *map(PinnedTools(offer.tool_digests).definition_of, offer.tools)}
    strays = (call for call in offer.probes if (call.tool or call.skill) not in claimed)
    skipped += [f"{item_of(call)}: it has a probe call, but is not on offer" for call in strays]
    if not (surveys or skipped):
        skipped.append("provider: the descriptor has no tool, skill or endpoint to probe")
    return skipped
