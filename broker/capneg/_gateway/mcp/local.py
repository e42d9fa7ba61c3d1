"""What stands in for the broker under `wrap`: the decision, its permit, and the log of calls."""

import asyncio
import logging
import math
import os
import secrets
import shlex
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace as replace_fields
from pathlib import Path
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg._clock import now_millis
from capneg._gateway.mcp.approvals import ApprovalFile
from capneg._gateway.mcp.offer import ServerOffer, ServerSettings, Tool
from capneg._gateway.mcp.protocol import STDIO, restrict_revisions
from capneg._gateway.permit import Item, Permit, same_terms
from capneg._gateway.requests import named_tools, refuse_limits, refuse_qualifiers
from capneg._ledger import Account, Ledger
from capneg._local import LocalDocuments, read_local_documents
from capneg._messages import printable
from capneg._readers import Origin, ServerDescription
from capneg._tools import Terms, refuse_misfits
from capneg._upstream import encode
from capneg.engine import judge, tiers
from capneg_schemas.calls import Dues
from capneg_schemas.confirmations import canonical_arguments
from capneg_schemas.decision import AgreedProtocol, AgreedScope, Agreement, Decision, PathSet
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.encoding import FORMAT, digest
from capneg_schemas.errors import Denied, InvalidInput

_ANY_DIGEST: Final = digest(b"")

_log = logging.getLogger("capneg")


class LocalLog:
    """A line for people on standard error, and JSON Lines in a file if there is one."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        # A file that cannot be written is bad input now, and not a surprise later.
        self._append(b"")

    def decision(self, grant_id: str | None, provider: str, decision: Decision) -> None:
        self._write(event="decision", grant_id=grant_id, provider=provider, **decision.to_dict())

    def call(
        self, grant_id: str | None, items: Sequence[Item], denial: Denied | None, observed: bool
    ) -> None:
        spelled = [f"{kind}:{item}"[:1024] for kind, item in items if kind != "arguments"]
        if denial is None and len(items) > 1:
            _log.info("allowed: %s", printable(" ".join(spelled[1:17])))
        outcome = {"denied": denial.code, "message": str(denial)} if denial else {}
        allowed = denial is None or observed
        self._write(event="call", grant_id=grant_id, items=spelled, allowed=allowed, **outcome)

    def _write(self, **entry: object) -> None:
        try:
            self._append(encode({"format": FORMAT, "time": now_millis(), **entry}) + b"\n")
        except OSError as error:
            _log.warning("%s: an entry is lost: %s", self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        # Opened each time, so that the file can be rotated.
        if self._path:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with os.fdopen(os.open(self._path, flags, 0o600), "ab", buffering=0) as file:
                file.write(line)


class Call(NamedTuple):
    """Exactly what a person confirms."""

    tool: str
    arguments: str
    """As canonical JSON."""


class Unconfirmed(Denied):
    """The call has passed every other check."""

    code = "needs_confirmation"

    def __init__(self, call: Call) -> None:
        super().__init__("a person must confirm it")
        self.call = call


class LocalGrant:
    """The terms that are in force. Every permit follows them as they change."""

    def __init__(self, holder: str, account: Account, call_log: LocalLog, *, observe: bool) -> None:
        self.holder = holder
        self.account = account
        self.call_log = call_log
        self.observe = observe
        self.id: str | None = None
        self.agreed: Agreement | None = None
        self.refusal = Denied("nothing is agreed yet")
        """Why there are no terms, or only provisional ones."""
        self.is_provisional = False
        self._ends = 0.0, 0.0

    @property
    def seconds_left(self) -> float:
        # By both clocks: one stops while the machine sleeps, and the other can be set.
        return min(self._ends[0] - time.monotonic(), self._ends[1] - time.time())

    def permit(self, confirmed: Call | None = None) -> "LocalPermit":
        if self.id is None or self.agreed is None:
            raise self.refusal.with_traceback(None)
        return LocalPermit(self, self.id, self.agreed, confirmed)

    def hold(self, agreed: Agreement) -> bool:
        """Whether the terms are new. The same terms are only extended."""
        is_new = self.is_provisional or not (self.agreed and same_terms(self.agreed, agreed))
        if is_new and not self.is_provisional:
            self.id = secrets.token_hex(16)
        self.agreed, self.is_provisional = agreed, False
        self._ends = time.monotonic() + agreed.ttl_seconds, time.time() + agreed.ttl_seconds
        return is_new

    def hold_provisionally(self, agreed: Agreement) -> None:
        """Terms for the handshake, while the server's tools are not known. They cover no tool."""
        if not self.is_provisional:
            self.id = secrets.token_hex(16)
        self.agreed, self.is_provisional = replace(agreed, tools=(), tool_digests={}), True
        self._ends = math.inf, math.inf

    def refuse(self, refusal: Denied) -> None:
        self.id, self.agreed, self.refusal, self.is_provisional = None, None, refusal, False


class LocalPermit(Permit):
    def __init__(
        self, grant: LocalGrant, grant_id: str, agreed: Agreement, confirmed: Call | None
    ) -> None:
        super().__init__(grant_id, grant.holder, agreed, observe=grant.observe)
        self._grant = grant
        self._confirmed = confirmed

    def stands(self) -> bool:
        grant = self._grant
        if grant.id is None or grant.agreed is None:
            raise grant.refusal.with_traceback(None)
        if not (self.observe or self.reliance.is_met_by(grant.agreed)):
            raise Denied("the grant is renewed on other terms", code="expired")
        self.grant_id, self.agreed = grant.id, grant.agreed
        # Once it has expired, the next decision is on its way.
        return grant.seconds_left > 0

    async def settle(self, tool: str, arguments: object, dues: Dues) -> None:
        call = Call(tool, canonical_arguments(arguments)) if dues.needs_confirmation else None
        confirmed, self._confirmed = self._confirmed, None
        must_ask = call not in (None, confirmed)
        # Nobody is asked about a call that its budgets would deny.
        charges = [(self._grant.account, dues)]
        await asyncio.to_thread(Ledger().spend, tool, charges, dry_run=must_ask)
        if call and must_ask:
            raise Unconfirmed(call)

    def _note(self, items: Sequence[Item], denial: Denied | None, observed: bool) -> None:
        self._grant.call_log.call(self.grant_id, items, denial, observed)


class LocalBroker:
    """Decides in this process, from files that are read again for each renewal.

    `is_named` says that the server's name comes from the user, and not from the server.
    `labels` are those of the requester and of the provider, as no enrolment gives them any.
    """

    def __init__(
        self,
        request: Path,
        policy: Path | None,
        approvals: ApprovalFile,
        *,
        is_named: bool,
        labels: tuple[dict[str, str], dict[str, str]],
    ) -> None:
        if Path("-") in (request, policy):
            raise InvalidInput("standard input carries MCP, so name a file", code="usage")
        self._paths = request, policy
        self._approvals = approvals
        # A server that names itself could otherwise choose which rules it meets.
        self._is_named = is_named
        self._labels = labels
        # A pipe can be read only once.
        self._are_files = all(path.is_file() for path in self._paths if path)
        self._documents = self._read()

    @property
    def requester(self) -> str:
        return self._documents.request.agent

    @property
    def tiers(self) -> list[Request]:
        return [tier for tier, _ in tiers(self._documents.request)]

    def account(self, provider: str | None) -> Account:
        """By the user's name for the server, if any: its own name and its command can change."""
        return Account.of_request(self._paths[0], provider or "")

    def documents(self, provider: str) -> list[Terms]:
        return [self._documents.request, *self._documents.rules(provider).matching]

    def check_fit(self, offer: ServerOffer, agreed: Agreement | None) -> None:
        """Raise `InvalidInput` if the request states what cannot be enforced for these tools."""
        request, source = self._documents.request, str(self._paths[0])
        if agreed:
            refuse_qualifiers(named_tools(request), agreed.tools, agreed.tool_digests, source)
        refuse_misfits(request, offer.schemas, source, offer.paths.tools)

    def reread(self) -> None:
        if self._are_files:
            self._documents = self._read()

    def foresee(
        self,
        server: ServerDescription,
        settings: ServerSettings,
        revisions: Sequence[str],
        tools: Iterable[str] | None = None,
    ) -> Decision:
        """The decision if the server has those tools; by default, all that any tier requires."""
        if tools is None:
            tools = (name for tier in self.tiers for name in tier.require.tools)
        assumed = (Tool(name, {}, _ANY_DIGEST, _ANY_DIGEST) for name in dict.fromkeys(tools))
        quiet = replace_fields(server, origin=Origin(server.origin.source, quiet=True))
        return self._decide(ServerOffer(quiet, assumed, settings, STDIO).descriptor, revisions)

    def decide(self, offer: ServerOffer, revision: str) -> Decision:
        tools = [tool for forms in offer.tools.values() for tool in forms]
        return self._decide(offer.descriptor, [revision], tools)

    def _decide(
        self, offer: Descriptor, revisions: Sequence[str], tools: Sequence[Tool] | None = None
    ) -> Decision:
        """Approvals count only with the `tools` that the offer pins."""
        request, rules = self._documents.request, self._documents.rules(offer.agent)
        if tools is not None and any(rule.approve_changes for rule in rules.matching):
            try:
                rules = self._documents.rules(offer.agent, self._approvals.unapproved(tools))
            except OSError as error:
                raise InvalidInput(str(error.strerror), source=str(self._approvals.path)) from None
        now = int(time.time())
        decision = (
            judge(restrict_revisions(request, revisions, STDIO), offer, rules, now).at(now).decision
        )
        fix = f"see it with `{shlex.join(['capneg', 'mcp', 'approve', str(self._approvals.path)])}`"
        findings = (
            replace(finding, fix=fix) if finding.code == "needs_approval" else finding
            for finding in decision.findings
        )
        return replace(decision, findings=tuple(findings))

    def _read(self) -> LocalDocuments:
        documents = read_local_documents(*self._paths, self._labels, is_named=self._is_named)
        refuse_limits(documents.own_limits, str(self._paths[0]))
        return documents


def empty_agreement(revision: str) -> Agreement:
    """The terms that `--observe` goes on under after a rejection."""
    nowhere = AgreedScope(PathSet(), PathSet())
    return Agreement(AgreedProtocol("mcp", revision), {}, (), {}, (), (), 60, nowhere)
