"""Keep `wrap`'s grant up to date: decide when the server's tools change, and before it expires."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Final

from capneg._gateway.mcp.handshake import Opened
from capneg._gateway.mcp.local import LocalBroker, LocalGrant, empty_agreement
from capneg._gateway.mcp.offer import Listing, LiveOffer, ServerOffer, ServerSettings
from capneg._gateway.mcp.protocol import STDIO, shown_terms
from capneg._gateway.mcp.session import Session
from capneg._readers import quoted
from capneg._tools import Terms
from capneg._upstream import McpUpstream
from capneg_schemas.decision import Agreement, Decision, Rejected
from capneg_schemas.errors import Denied, Error

_LEAD_SECONDS: Final = 5.0
"""How long before expiry it decides again, so that unchanged terms leave no gap."""
_RETRY_SECONDS: Final = 1.0
_LONGEST_PAUSE: Final = 30.0
_REQUESTS_WAIT_SECONDS: Final = 10.0
"""How long the client's requests wait for a required tool, before they are denied."""
_UNANNOUNCED_SECONDS: Final = 3.0
"""How long such a tool is awaited from a server that does not declare that its tools change."""
_MOST_WITHDRAWN: Final = 1000

_log = logging.getLogger("capneg")


class LocalLease(LiveOffer):
    """`report` is shown each decision with new terms, and the provider's name.

    A tool that the server withdraws can no longer be called. It stays on offer until a renewal
    finds it unused, so that a call such as `login` outlives the tool.
    """

    decides_at_once = True

    def __init__(
        self,
        upstream: McpUpstream,
        broker: LocalBroker,
        settings: ServerSettings,
        grant: LocalGrant,
        opened: Opened,
        report: Callable[[str, Decision], None],
    ) -> None:
        self._upstream = upstream
        self._broker = broker
        self._settings = settings
        self._grant = grant
        self._opened = opened
        self._report = report
        self._listed: Listing = {}
        self._tools: Listing = {}
        self._decision: Decision | None = None
        self._decided_at: float | None = None
        self._documents: Sequence[Terms] = ()
        self._has_started = False
        self.offer = ServerOffer(opened.server, (), settings, STDIO)
        self.session = Session(upstream, self, opened.revision, grant.permit(), opened.greeted)
        self.is_settled = asyncio.Event()
        """Set once the client's requests need not wait for the first decision."""

    @property
    def documents(self) -> Sequence[Terms]:
        return self._documents

    def note(self, holder: str, tools: Listing, *, is_told: bool) -> None:
        earlier, self._listed = self._tools, tools
        changed = {
            name: tool
            for name, tool in tools.items()
            if name not in earlier or earlier[name].form != tool.form
        }
        if not changed and self._decided_at is not None:
            return
        withdrawn = (name for name in reversed(earlier) if name not in tools)
        kept = {*tools, *islice(withdrawn, _MOST_WITHDRAWN)}
        self._tools = {name: tool for name, tool in (earlier | changed).items() if name in kept}
        self._decide(is_told=is_told)
        for name in sorted(changed.keys() & earlier.keys() & self._pins().keys()):
            self._upstream.origin.warn(
                f"the tool {quoted(name)} has changed, and is granted as it is now; "
                "a policy's approve_changes would hold it back"
            )

    def retry(self) -> None:
        """Decide again after a refusal, unless that was just now."""
        if self._grant.agreed is None and self._since_decision() > _RETRY_SECONDS:
            self._decide()

    async def settle(self, seconds: float) -> None:
        """Make the first decision, and wait that long for a required tool that may be yet to come.

        Raises `Rejected` if there is no agreement by then, and `InvalidInput` if the request or the
        overlay does not fit the tools. Later, such a tool is only withheld.
        """
        if self._decided_at is None and (error := await self._list(None)):
            self._upstream.origin.warn(f"its tools are not known yet: {error}")
        if self._decided_at is None:
            self._decide()
        if "tools.listChanged" not in self._opened.server.features[self._opened.revision]:
            seconds = min(seconds, _UNANNOUNCED_SECONDS)
        started = time.monotonic()
        while self._grant.is_provisional and self._decision:
            waited = time.monotonic() - started
            if waited >= seconds:
                raise Rejected(self._decision, "local")
            if waited > _REQUESTS_WAIT_SECONDS:
                self.is_settled.set()
            self._upstream.origin.warn(f"has {seconds:g} s to list the tools that are required")
            await asyncio.sleep(_RETRY_SECONDS)
            await self._renew(_LEAD_SECONDS)
        if not self._has_started:
            self._has_started = True
            self.offer.check_overlay()
            self._broker.check_fit(self.offer, self._grant.agreed)
        self.is_settled.set()

    async def keep_renewed(self) -> None:
        pause = _RETRY_SECONDS
        while True:
            if (agreed := self._grant.agreed) is None:
                left, due = 0.0, pause - self._since_decision()
            else:
                left, pause = self._grant.seconds_left, _RETRY_SECONDS
                due = left - min(_LEAD_SECONDS, agreed.ttl_seconds / 3)
            if due > 0:
                # In short steps, as a timer stops while the machine sleeps.
                await asyncio.sleep(min(due, 1))
            else:
                await self._renew(left / 2 if left > 0 else _LEAD_SECONDS)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _renew(self, seconds: float) -> None:
        # If it cannot list them in time, its tools stay pinned as they were.
        await self._list(seconds)
        kept = {*self._listed, *self.session.tools_in_use}
        self._tools = {name: tool for name, tool in self._tools.items() if name in kept}
        self._decide()

    async def _list(self, seconds: float | None) -> Exception | None:
        declared = self._opened.greeted.greeting.get("capabilities")
        # Some servers declare nothing at all, and have tools all the same.
        if self._listed or not (declared and isinstance(declared, dict)) or "tools" in declared:
            try:
                async with asyncio.timeout(seconds):
                    await self.session.list_tools()
            except (Error, TimeoutError) as error:
                return error if declared else None
        return None

    def _decide(self, *, is_told: bool = False) -> None:
        grant, was_settled = self._grant, self.is_settled.is_set()
        shown = shown_terms(grant.agreed)
        self._decided_at = time.monotonic()
        try:
            self._broker.reread()
            self.offer = ServerOffer(
                self._opened.server, self._tools.values(), self._settings, STDIO
            )
            descriptor = self.offer.descriptor
            self._documents = descriptor, *self._broker.documents(descriptor.agent)
            self._adopt(self._broker.decide(self.offer, self._opened.revision))
        except Error as error:
            refusal = Denied(f"the grant cannot be renewed: {error}", code="expired")
            if str(refusal) != str(grant.refusal) or (grant.agreed and not grant.observe):
                _log.warning("cannot decide again: %s", error)
            if grant.observe and grant.agreed:
                grant.refusal = refusal
                grant.hold(grant.agreed)
            else:
                grant.refuse(refusal)
        if not grant.is_provisional:
            self.is_settled.set()
        if was_settled and not is_told and shown_terms(grant.agreed) != shown:
            self.session.announce_tools_changed()

    def _adopt(self, decision: Decision) -> None:
        grant, agreed = self._grant, decision.agreed
        is_new, self._decision = decision != self._decision, decision
        if agreed:
            is_new = grant.hold(agreed)
        elif grant.observe:
            grant.hold(empty_agreement(self._opened.revision))
        elif grant.is_provisional and (hoped := self._hoped()):
            # The server may need its client's roots, or a login, before it has those tools.
            grant.hold_provisionally(hoped)
            grant.refusal = _denial(decision)
        else:
            grant.refuse(_denial(decision))
        provider = self.offer.descriptor.agent
        if agreed or is_new:
            grant.call_log.decision(grant.id if agreed else None, provider, decision)
        if is_new:
            self._report(provider, decision)
        if is_new and agreed:
            self.offer.report_pitfalls(agreed, is_local=self._upstream.is_local)

    def _hoped(self) -> Agreement | None:
        revision, server, _, tools = self._opened
        return self._broker.foresee(server, self._settings, [revision], tools).agreed

    def _pins(self) -> dict[str, str]:
        return self._grant.agreed.tool_digests if self._grant.agreed else {}

    def _since_decision(self) -> float:
        return time.monotonic() - (self._decided_at or 0)


def _denial(decision: Decision) -> Denied:
    first = next(finding for finding in decision.findings if finding.severity == "error")
    return Denied(f"the request is rejected: {first.item}: {first.message}", code="rejected")
