"""One visit to one place where a provider serves, and what it showed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from capneg import Agent, Error, Grant, Rejected, Unavailable
from capneg._upstream import ErrorAnswer
from capneg.engine import definitions_in
from capneg_schemas.documents import Descriptor, PinnedTools, ProbeCall, applies_to
from capneg_schemas.encoding import plain

_GRANT_SECONDS: Final = 300
_EVERYWHERE: Final = {"read": ["/**"], "write": ["/**"]}


class NotProbed(Exception):
    """The prober could not look, which says nothing against the provider."""


class BrokerAway(Exception):
    """It is no `Error`, so that nothing takes it for the provider's failure."""

    def __init__(self, cause: Error) -> None:
        self.cause = cause


@dataclass
class Survey:
    """`pins` is what the provider claims to serve here, and `place` names that in messages.

    A claim fails only if something else was served in its place. Silence and refusals are skipped.
    """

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
    failures: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    refuted: set[str] = field(default_factory=set)
    is_reached: bool = False

    @property
    def claimed_tools(self) -> list[str]:
        """A qualifier is a label, so `bash:git` is served if `bash` is."""
        pinned = PinnedTools(self.offer.tool_digests)
        return list(dict.fromkeys(map(pinned.definition_of, self.offer.tools)))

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
                raise NotProbed(f"the prober gets no grant: {error}") from None
            raise BrokerAway(error) from None

    def compare_tools(
        self, served: Mapping[str, Collection[str]], grant: Grant, *, may_be_elsewhere: bool = False
    ) -> None:
        """`served` has the digests that stand for each definition that was listed."""
        granted = grant.decision.agreed.tools if grant.decision.agreed else ()
        stems = set(map(PinnedTools(self.offer.tool_digests).definition_of, granted))
        for tool in self.claimed_tools:
            claimed = definitions_in(self.pins.get(tool, ""))
            seen = claimed.intersection(served.get(tool, ())) if tool in self.pins else claimed
            if tool in served and seen:
                self.tools[tool] = seen
            elif tool in served:
                self.fail(f"tool:{tool}", "its definition does not have the stated digest")
            elif tool not in stems:
                self.skip(f"tool:{tool}", "it is not granted to the prober")
            elif tool in (self.offer.session_tools or ()):
                self.skip(f"tool:{tool}", "only some sessions have it")
            elif may_be_elsewhere:
                self.skip(f"tool:{tool}", "is not served here, and has no MCP endpoint")
            else:
                self.fail(f"tool:{tool}", "is not served")

    def calls_to_make(self, grant: Grant) -> list[ProbeCall]:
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
                self.skip(item_of(call), "the prober's grant does not allow its probe call")
        return calls

    def check_result(self, call: ProbeCall, text: str) -> None:
        if call.expect and call.expect not in text:
            self.fail(item_of(call), f"its probe call's result lacks {call.expect!r}")

    def fail(self, item: str, problem: str) -> None:
        self._strike(item)
        self.refuted.add(item)
        self.failures.append(f"{item}: {problem} ({self.place})")

    def skip(self, item: str, cause: str) -> None:
        self._strike(item)
        self.skipped.append(f"{item}: {cause} ({self.place})")

    def _strike(self, item: str) -> None:
        kind, _, name = item.partition(":")
        if kind == "tool":
            self.tools.pop(name, None)
        elif kind == "skill":
            self.skills.discard(name)


def is_outage(error: ErrorAnswer) -> bool:
    return error.is_overload or (error.status or 0) >= 500


def item_of(call: ProbeCall) -> str:
    return f"tool:{call.tool}" if call.tool else f"skill:{call.skill}"
