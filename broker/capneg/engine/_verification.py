"""Hold an offer to what a probe has verified, where the request or policy requires that.

A result names the definitions and the endpoints that were seen. So a descriptor that changes loses
only what is new: a canary's definition or a new replica's URL is left out until the next probe.
"""

from collections.abc import Iterator
from typing import Final

from capneg.engine._approvals import UNPINNED, definitions_in
from capneg.engine._findings import Reason
from capneg.engine._rules import Rules
from capneg_schemas.decision import Agreement, Verified, Who, pin_of
from capneg_schemas.documents import LAST_MOMENT, Descriptor, PinnedTools, format_moment

UNVERIFIED: Final = "unverified"


def assume_verified(offer: Descriptor) -> Verified:
    """The result of a probe that finds every claim true, for deciding with no broker."""
    definitions = map(PinnedTools(offer.tool_digests).definition_of, offer.tools)
    tools = {name: offer.tool_digests.get(name, UNPINNED) for name in definitions}
    return Verified(LAST_MOMENT, tools, offer.skills, tuple(each.url for each in offer.endpoints))


class Verification:
    """A probe's result, as it applies to an offer at the Unix second `now`."""

    def __init__(self, offer: Descriptor, result: Verified, now: int) -> None:
        self._offer = offer
        self._pinned = PinnedTools(offer.tool_digests)
        self._offered_urls = {each.url for each in offer.endpoints}
        self.endpoints = self._offered_urls.intersection(result.endpoints)
        self.lapse: str | None = None
        """Why the result counts for nothing, if so."""
        if not result.expires_at:
            self.lapse = "no probe has verified it"
        elif result.expires_at <= now:
            self.lapse = f"its last probe expired on {format_moment(result.expires_at)}"
        elif (self._offered_urls or result.endpoints) and not self.endpoints:
            self.lapse = "no probe has verified any of its endpoints"
        self._result = Verified() if self.lapse else result
        self._skills = set(self._result.skills)

    def covers(self, kind: str, name: str) -> bool:
        if kind == "tool":
            tool = self._pinned.definition_of(name)
            offered = definitions_in(self._pinned.pins.get(tool, UNPINNED))
            return not offered.isdisjoint(self._seen(tool))
        return kind != "skill" or name in self._skills

    def narrowed(self, pins: dict[str, str]) -> dict[str, str]:
        """Each pin with only the definitions that were seen, which may be none."""
        return {tool: pin_of(definitions_in(pin) & self._seen(tool)) for tool, pin in pins.items()}

    def gaps(self, agreed: Agreement) -> Iterator[str]:
        """What the agreement has, and the provider still offers, that is not verified."""
        if self.lapse:
            yield f"provider:{self._offer.agent}"
        for kind, names in ("tool", agreed.tools), ("skill", agreed.skills):
            yield from (f"{kind}:{name}" for name in names if not self.covers(kind, name))
        for tool, pin in agreed.tool_digests.items():
            offered = definitions_in(pin) & definitions_in(self._pinned.pins.get(tool))
            if not offered <= self._seen(tool):
                yield f"tool:{tool}"
        if not self._offered_urls.intersection(agreed.endpoints) <= self.endpoints:
            yield "an endpoint"

    def _seen(self, tool: str) -> frozenset[str]:
        return definitions_in(self._result.tools.get(tool))


def lack_of_verification(rules: Rules, problem: str = "no probe has verified it") -> Reason:
    """The reason is public: it is only given for what the requester is allowed and offered."""
    rule = rules.verifying_rule
    message = f"{problem}, and {'policy' if rule else 'the request'} has require_verified"
    fix = f"have the operator run: capneg probe {rules.provider}"
    who: Who = "policy" if rule else "requester"
    return Reason(UNVERIFIED, message, fix, ("provider", who), rule, public=True)
