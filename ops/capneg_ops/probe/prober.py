"""Survey every place where a provider claims to serve, and record what held everywhere."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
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
from capneg_ops.probe.survey import BrokerAway, NotProbed, Survey, item_of
from capneg_schemas import wire
from capneg_schemas.decision import Verified, digests_in, pin_of
from capneg_schemas.documents import Descriptor, Endpoint, PinnedTools, convert

_MOST_ENDPOINTS: Final = 64
_ENDPOINTS_AT_ONCE: Final = 16
_SECOND_CHANCE_SECONDS: Final = 1


class Outcome(NamedTuple):
    """`skipped` has the claims that could be neither confirmed nor refuted."""

    provider: str
    verified: Verified
    failures: list[str]
    skipped: list[str]

    @property
    def state(self) -> Literal["verified", "incomplete", "failed"]:
        return "failed" if self.failures else "incomplete" if self.skipped else "verified"


class _Visit(NamedTuple):
    survey: Survey
    protocol: str
    url: str | None
    """None for the bus."""
    run: Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Prober:
    """A result counts for `valid` seconds. One endpoint may take `timeout` seconds."""

    agent: Agent
    known: KnownEndpoints
    valid: int
    timeout: float

    async def providers(self) -> list[str]:
        """Those that are advertising, or were a moment ago, and that the agent may probe."""
        names: list[str] = []
        while True:
            after = names[-1] if names else ""
            page = await ask_broker(self.agent, wire.ListProbed, wire.ProviderPage, after=after)
            if not page.providers:
                return names
            names += page.providers

    async def probe(self, provider: str) -> Outcome:
        """Raises, and records nothing, if the broker refuses or the provider is not advertising."""
        outcome = await self._examine(provider)
        if outcome.failures:
            # A failure revokes grants, so it must not come of one lost packet or a deploy.
            await asyncio.sleep(_SECOND_CHANCE_SECONDS)
            outcome = await self._examine(provider)
        brief = tuple(
            each.encode(errors="replace").decode()[: wire.MAX_REASON_LENGTH]
            for each in outcome.failures[: wire.MAX_PROBE_FAILURES]
        )
        fields = {"provider": provider, "verified": outcome.verified, "failures": brief}
        await ask_broker(self.agent, wire.RecordProbe, wire.Done, **fields)
        return outcome

    async def _examine(self, provider: str) -> Outcome:
        found = await ask_broker(self.agent, wire.Inspect, wire.Inspected, provider=provider)
        if found.descriptor is None:
            raise Unavailable(f"{provider} is not advertising", code="provider_absent")
        offer = convert(found.descriptor, Descriptor, f"the descriptor of {provider}")
        visits, turns = list(self._visits(offer)), asyncio.Semaphore(_ENDPOINTS_AT_ONCE)
        for extra in visits[_MOST_ENDPOINTS:]:
            extra.survey.skip("endpoint", f"only the first {_MOST_ENDPOINTS} are probed")
        work = (self._pay(each, turns) for each in visits[:_MOST_ENDPOINTS])
        for fault in await asyncio.gather(*work, return_exceptions=True):
            if fault:
                raise fault.cause if isinstance(fault, BrokerAway) else fault
        return _combined(offer, visits, int(time.time()) + self.valid)

    async def _pay(self, visit: _Visit, turns: asyncio.Semaphore) -> None:
        survey, item = visit.survey, "endpoint" if visit.url else "provider"
        try:
            async with turns, asyncio.timeout(self.timeout):
                await visit.run()
            survey.is_reached = True
        except NotProbed as cause:
            survey.skip(item, str(cause))
        except TimeoutError:
            survey.fail(item, f"gave no answer within {self.timeout:g} s")
        except Error as error:
            survey.fail(item, getattr(error, "detail", None) or str(error))
        except BrokerAway:
            raise
        except Exception as fault:  # noqa: BLE001 - one odd server must not stop all probing
            survey.fail(item, f"its replies cannot be read ({type(fault).__name__})")

    def _visits(self, offer: Descriptor) -> Iterator[_Visit]:
        places: defaultdict[tuple[str, str], list[Endpoint]] = defaultdict(list)
        for endpoint in offer.endpoints:
            for protocol in _protocols_at(endpoint, offer):
                places[endpoint.url, protocol].append(endpoint)
        for (url, protocol), entries in places.items():
            survey = Survey(self.agent, offer, _place(url), _pins_at(entries, offer))
            yield _Visit(survey, protocol, url, partial(self._over_http, survey, protocol, entries))
        if offer.tools and all(protocol != "mcp" for _, protocol in places):
            survey = Survey(self.agent, offer, "over the bus", offer.tool_digests)
            yield _Visit(survey, "", None, partial(survey_bus, survey, self.timeout))

    async def _over_http(self, survey: Survey, protocol: str, entries: list[Endpoint]) -> None:
        async with opened(survey, entries[0].url, self.known) as endpoint:
            usable = [e for e in entries if e.options.get("transport", "JSONRPC") == "JSONRPC"]
            if protocol == "mcp":
                await survey_mcp(survey, endpoint, self.timeout)
            elif protocol == "a2a" and usable:
                await survey_a2a(survey, endpoint, [e.version for e in usable if e.version])
            else:
                raise NotProbed("only MCP, and A2A over JSON-RPC, are probed")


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


def _combined(offer: Descriptor, visits: list[_Visit], expires_at: int) -> Outcome:
    """A grant may lead to any verified endpoint, so an item must have passed at each."""
    reached = [each for each in visits if each.survey.is_reached]
    missed = {each.url for each in visits if not each.survey.is_reached}
    urls = tuple(dict.fromkeys(v.url for v in reached if v.url and v.url not in missed))
    with_tools = [each.survey.tools for each in reached if each.protocol != "a2a"]
    with_skills = [each.survey.skills for each in reached if each.protocol == "a2a"]
    tools = {
        tool: pin_of(digest for each in with_tools for digest in each[tool])
        for tool in (with_tools[0] if with_tools else ())
        if all(tool in each for each in with_tools)
    }
    skills = tuple(sorted(set.intersection(*with_skills))) if with_skills else ()
    failures = [line for each in visits for line in each.survey.failures]
    skipped = [line for each in visits for line in each.survey.skipped]
    if offer.skills and all(each.protocol != "a2a" for each in visits):
        skipped.append("skills: the descriptor has no A2A endpoint to probe them at")
    claimed = {*offer.skills, *map(PinnedTools(offer.tool_digests).definition_of, offer.tools)}
    strays = (call for call in offer.probes if (call.tool or call.skill) not in claimed)
    skipped += [f"{item_of(call)}: it has a probe call, but is not on offer" for call in strays]
    if not (visits or skipped):
        skipped.append("provider: the descriptor has no tool, skill or endpoint to probe")
    verified = Verified(expires_at, tools, skills, urls) if reached else Verified()
    return Outcome(offer.agent, verified, failures, skipped)
