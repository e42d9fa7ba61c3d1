"""One visit to one place where a provider serves, and what it showed.

Each observation is noted as it is made. Only a check that passes clears it, never an error.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Final, NamedTuple

from capneg import Agent, Error, Grant, Rejected, Unavailable
from capneg._tasks import end
from capneg._upstream import ErrorAnswer, Unusable
from capneg.engine import definitions_in
from capneg_ops.probe.outages import is_outage
from capneg_schemas.decision import Verified
from capneg_schemas.documents import Descriptor, PinnedTools, ProbeCall, applies_to
from capneg_schemas.encoding import plain

_GRANT_SECONDS: Final = 300
_EVERYWHERE: Final = {"read": ["/**"], "write": ["/**"]}


class NotProbed(Exception):
    """The prober could not look, though no claim proved false."""


class NoAnswer(NotProbed):
    """Because the provider is not there."""


class BrokerAway(Exception):
    """It is no `Error`, so that nothing takes it for the provider's failure."""

    def __init__(self, cause: Error) -> None:
        self.cause = cause


class Severity(IntEnum):
    OUTAGE = 1
    """It was not checked, so an earlier verification lasts."""
    DOUBT = 2
    """The answer neither bore the claim out nor proved it false. That ends a verification."""
    FAILURE = 3
    """Something else was served in its place."""


class Finding(NamedTuple):
    severity: Severity
    text: str


@dataclass
class Survey:
    """`pins` is what the provider claims to serve here, and `place` names that in messages."""

    agent: Agent
    offer: Descriptor
    place: str
    pins: Mapping[str, str]
    protocol: str = ""
    url: str | None = None
    """None for the bus."""
    tools: dict[str, frozenset[str]] = field(default_factory=dict)
    """Each that passed, with those of its claimed digests that were seen."""
    skills: set[str] = field(default_factory=set)
    findings: dict[str, Finding] = field(default_factory=dict)
    """The worst for each item that has not passed."""
    is_reached: bool = False
    """Whether it got as far as the probe calls. Until then, nothing counts as passed."""
    deadline: float = 0
    """When the visit is cut off, in monotonic time."""

    @property
    def whole(self) -> str:
        """The item that stands for the place itself."""
        return "endpoint" if self.url else "provider"

    @property
    def failures(self) -> list[str]:
        return self._lines(Severity.FAILURE)

    @property
    def skipped(self) -> list[str]:
        return self._lines(Severity.OUTAGE, Severity.DOUBT)

    def items_with(self, least: Severity) -> set[str]:
        return {item for item, each in self.findings.items() if each.severity >= least}

    @property
    def claimed_tools(self) -> list[str]:
        """A qualifier is a label, so `bash:git` is served if `bash` is."""
        pinned = PinnedTools(self.offer.tool_digests)
        return list(dict.fromkeys(map(pinned.definition_of, self.offer.tools)))

    def has_doubts_about(self, old: Verified) -> bool:
        was_here = self.url in old.endpoints if self.url else bool(old.tools)
        items = self.whole, *_items(old.tools, old.skills)
        return was_here and not self.items_with(Severity.DOUBT).isdisjoint(items)

    async def negotiate(self, protocols: list[dict[str, Any]] | None = None) -> Grant:
        """All that policy allows the prober. Raises NotProbed or BrokerAway."""
        offered = plain(self.offer)
        wishes = {"tools": ["*"], "skills": ["*"], "features": self.offer.features}
        request = {
            "agent": self.agent.name,
            "protocols": protocols or offered.get("protocols"),
            "options": self.offer.options,
            "want": wishes | {"scope": _EVERYWHERE},
            "ttl": _GRANT_SECONDS,
        }
        try:
            return await self.agent.negotiate(self.offer.agent, request)
        except Rejected as refusal:
            raise NotProbed(f"the prober gets no grant: {refusal}") from None
        except Unavailable as error:
            if error.code.startswith("provider_"):
                raise NoAnswer(f"the prober gets no grant: {error}") from None
            raise BrokerAway(error) from None

    def compare_listed(self, served: Mapping[str, Collection[str]]) -> None:
        """`served` has the digests that stand for all the definitions listed so far."""
        for tool in filter(served.__contains__, self.claimed_tools):
            claimed = definitions_in(self.pins.get(tool, ""))
            if seen := claimed.intersection(served[tool]) if tool in self.pins else claimed:
                self.findings.pop(f"tool:{tool}", None)
                self.tools[tool] = seen
            else:
                self.fail(f"tool:{tool}", "its definition does not have the stated digest")

    def note_unlisted(
        self, served: Collection[str], grant: Grant, *, may_be_elsewhere: bool = False
    ) -> None:
        granted = grant.decision.agreed.tools if grant.decision.agreed else ()
        stems = set(map(PinnedTools(self.offer.tool_digests).definition_of, granted))
        for tool in self.claimed_tools:
            if tool in served:
                continue
            if tool not in stems:
                self.doubt(f"tool:{tool}", "it is not granted to the prober")
            elif tool in (self.offer.session_tools or ()):
                self.doubt(f"tool:{tool}", "only some sessions have it")
            elif may_be_elsewhere:
                self.doubt(f"tool:{tool}", "is not served here, and has no MCP endpoint")
            else:
                self.fail(f"tool:{tool}", "is not served")

    def compare_skills(self, served: Iterable[str]) -> None:
        for skill in set(served).intersection(self.offer.skills):
            self.findings.pop(f"skill:{skill}", None)
            self.skills.add(skill)

    async def make_calls(self, grant: Grant, make: Callable[[ProbeCall], Awaitable[None]]) -> None:
        """In turn. One that outlasts its share of the time goes on beside the next."""

        async def attempt(call: ProbeCall) -> None:
            try:
                await make(call)
            except Exception as error:  # noqa: BLE001 - it is about this item alone
                if isinstance(error, ErrorAnswer) and error.is_rate_limit:
                    self.excuse(item_of(call), f"its probe call was put off: {error.detail}")
                else:
                    self.note_error(item_of(call), error, "its probe call failed: ")
            unanswered.remove(call)

        calls = self._calls_to_make(grant)
        tasks: list[asyncio.Task[None]] = []
        unanswered, self.is_reached = list(calls), True
        try:
            for call in calls:
                share = (self.deadline - time.monotonic()) / (len(calls) - len(tasks) + 1)
                tasks.append(task := asyncio.create_task(attempt(call)))
                await asyncio.wait([task], timeout=share)
            await asyncio.gather(*tasks)
        finally:
            for call in unanswered:
                self.excuse(item_of(call), "its probe call got no answer in time")
            await end(*tasks)

    def _calls_to_make(self, grant: Grant) -> list[ProbeCall]:
        """For what has passed so far. They keep to the grant even where nothing enforces it."""
        decision, calls = grant.decision, []
        confirmed = decision.agreed.confirm if decision.agreed else ()
        for call in self.offer.probes:
            if call.skill in self.skills:
                is_allowed = decision.allows(skill=call.skill)
            elif call.tool and call.tool in self.tools:
                waits = any(applies_to(rule.tool, call.tool) for rule in confirmed)
                is_allowed = not waits and decision.allows(tool=call.tool, arguments=call.arguments)
            else:
                continue
            if is_allowed:
                calls.append(call)
            else:
                self.excuse(item_of(call), "the prober's grant does not allow its probe call")
        return calls

    def check_result(self, call: ProbeCall, text: str) -> None:
        if call.expect and call.expect not in text:
            self.fail(item_of(call), f"its probe call's result lacks {call.expect!r}")

    def fail(self, item: str, problem: str) -> None:
        self._note(item, Finding(Severity.FAILURE, problem))

    def doubt(self, item: str, cause: str) -> None:
        self._note(item, Finding(Severity.DOUBT, cause))

    def excuse(self, item: str, cause: str) -> None:
        self._note(item, Finding(Severity.OUTAGE, cause))

    def note_error(self, item: str, error: Exception, lead: str = "") -> None:
        if isinstance(error, NotProbed | Error):
            words = lead + (getattr(error, "detail", None) or str(error))[:400]
        else:
            words = f"{lead}its replies cannot be read ({type(error).__name__})"
        if isinstance(error, Unusable):
            self.fail(item, words)
        elif isinstance(error, NoAnswer) or is_outage(error):
            self.excuse(item, words)
        else:
            self.doubt(item, words)

    def inherit(self, earlier: "Survey") -> None:
        """Take over what an unrecorded visit to this place held against anything not passed since.

        It proves nothing false of a descriptor that has changed meanwhile.
        """
        worst = Severity.FAILURE if earlier.offer == self.offer else Severity.DOUBT
        still_open = {self.whole, *_items(self.claimed_tools, self.offer.skills)}
        if self.is_reached:
            still_open -= {self.whole, *_items(self.tools, self.skills)}
        for item, (severity, text) in earlier.findings.items():
            if item in still_open and severity > Severity.OUTAGE:
                self._note(item, Finding(min(severity, worst), text))

    def _note(self, item: str, finding: Finding) -> None:
        if item not in self.findings or finding.severity > self.findings[item].severity:
            self.findings[item] = finding
        kind, _, name = item.partition(":")
        if kind == "tool":
            self.tools.pop(name, None)
        elif kind == "skill":
            self.skills.discard(name)

    def _lines(self, *severities: Severity) -> list[str]:
        found = self.findings.items()
        return [f"{item}: {f.text} ({self.place})" for item, f in found if f.severity in severities]


def _items(tools: Iterable[str], skills: Iterable[str]) -> list[str]:
    return [*(f"tool:{name}" for name in tools), *(f"skill:{name}" for name in skills)]


def is_server_error(error: ErrorAnswer) -> bool:
    """Such an answer does not say that what was asked for is absent or wrong."""
    return error.is_overload or (error.status or 0) >= 500


def item_of(call: ProbeCall) -> str:
    return f"tool:{call.tool}" if call.tool else f"skill:{call.skill}"
