"""Decide in this process, from files that are read anew each time."""

import secrets
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from capneg._gateway.asking import read_request
from capneg._gateway.mcp.approvals import ApprovalFile
from capneg._gateway.mcp.features import CLIENT_FEATURES
from capneg._gateway.mcp.journal import Journal
from capneg._gateway.mcp.revisions import STDIO, fitted
from capneg._gateway.permit import Item, Permit
from capneg._readers import load_as
from capneg.engine import Party, Rules, expand, judge, tiers
from capneg_schemas.decision import AgreedProtocol, AgreedScope, Agreement, Decision, PathSet
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.policy import Policy

_REQUESTER: Final = "client"
"""For a request that names no agent."""


class LocalPermit(Permit):
    def __init__(self, holder: str, agreed: Agreement, journal: Journal, *, observe: bool) -> None:
        super().__init__(secrets.token_hex(16), holder, agreed, observe=observe)
        self._journal = journal
        self.extend(agreed.ttl_seconds)

    @property
    def seconds_left(self) -> float:
        # By both clocks: one stops while the machine sleeps, and the other can be set.
        return min(self._ends[0] - time.monotonic(), self._ends[1] - time.time())

    def extend(self, seconds: float) -> None:
        self._ends = time.monotonic() + seconds, time.time() + seconds

    def confirm(self) -> None:
        if self.seconds_left <= 0:
            raise Denied("the grant has expired", code="expired")

    def _note(self, items: Sequence[Item], denial: Denied | None, observed: bool) -> None:
        self._journal.call(self.grant_id, items, denial, observed)


class _Documents(NamedTuple):
    request: Request
    policy: Policy | None


class LocalBroker:
    """`is_named` says that the user has named the server, and not the server itself."""

    def __init__(
        self, request: Path, policy: Path | None, approvals: ApprovalFile, *, is_named: bool
    ) -> None:
        if Path("-") in (request, policy):
            raise InvalidInput("standard input carries MCP, so name a file", code="usage")
        self._paths = request, policy
        self._approvals = approvals
        self._is_named = is_named
        # A pipe can be read only once.
        self._are_files = all(path.is_file() for path in self._paths if path)
        self._documents = self._read()

    @property
    def requester(self) -> str:
        return self._documents.request.agent

    @property
    def client_features(self) -> frozenset[str]:
        """Those that the request asks for, in any tier."""
        parts = [p for tier, _ in tiers(self._documents.request) for p in (tier.require, tier.want)]
        return frozenset(name for p in parts for name in p.features if name in CLIENT_FEATURES)

    def reread(self) -> None:
        if self._are_files:
            self._documents = self._read()

    def decide(
        self, offer: Descriptor, revisions: Sequence[str], listing: Sequence[Any] | None = None
    ) -> Decision:
        """With the `listing` that the offer pins, approvals count. Without it, this is a guess."""
        request, policy = self._documents
        parties = Party(request.agent, {}), Party(offer.agent, {})
        rules = Rules(policy, *parties)
        if listing is not None and any(rule.approve_changes for rule in rules.matching):
            try:
                rules = Rules(
                    policy, *parties, unapproved=self._approvals.unapproved(offer, listing)
                )
            except OSError as error:
                raise InvalidInput(str(error.strerror), source=str(self._approvals.path)) from None
        now = int(time.time())
        decision = judge(fitted(request, revisions, STDIO), offer, rules, now).at(now).decision
        fix = f"see it with `{shlex.join(['capneg', 'mcp', 'approve', str(self._approvals.path)])}`"
        findings = (
            replace(finding, fix=fix) if finding.code == "needs_approval" else finding
            for finding in decision.findings
        )
        return replace(decision, findings=tuple(findings))

    def _read(self) -> _Documents:
        request, policy_path = self._paths
        policy = load_as(policy_path, Policy) if policy_path else None
        for rule in policy.rules if policy and not self._is_named else ():
            if "*" not in rule.match.provider or rule.match.provider_labels:
                problem = (
                    f"the rule {rule.name!r} matches on the provider, and a server would choose "
                    "its rules with its name: name it with --agent"
                )
                raise InvalidInput(problem, source=str(policy_path), code="usage")
        return _Documents(expand(read_request(request, _REQUESTER), policy, str(request)), policy)


def empty_agreement(revision: str) -> Agreement:
    """What observing goes on with after a refusal."""
    nowhere = AgreedScope(PathSet(), PathSet())
    return Agreement(AgreedProtocol("mcp", revision), {}, (), {}, (), (), 60, nowhere)
