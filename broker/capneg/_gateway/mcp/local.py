"""What stands in for the broker under `wrap`: the decision, its permit, and the log of calls."""

import logging
import os
import secrets
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from capneg._clock import now_millis
from capneg._gateway.mcp.approvals import ApprovalFile
from capneg._gateway.mcp.protocol import CLIENT_FEATURES, STDIO, restrict_revisions
from capneg._gateway.permit import Item, Permit
from capneg._local import LocalDocuments, read_local_documents
from capneg._messages import printable
from capneg._upstream import encode
from capneg.engine import judge, tiers
from capneg_schemas.decision import AgreedProtocol, AgreedScope, Agreement, Decision, PathSet
from capneg_schemas.documents import Descriptor
from capneg_schemas.encoding import FORMAT
from capneg_schemas.errors import Denied, InvalidInput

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
        spelled = [f"{kind}:{item}"[:1024] for kind, item in items]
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


class LocalPermit(Permit):
    def __init__(
        self, holder: str, agreed: Agreement, call_log: LocalLog, *, observe: bool
    ) -> None:
        super().__init__(secrets.token_hex(16), holder, agreed, observe=observe)
        self._call_log = call_log
        self.extend(agreed.ttl_seconds)

    @property
    def seconds_left(self) -> float:
        # By both clocks: one stops while the machine sleeps, and the other can be set.
        return min(self._ends[0] - time.monotonic(), self._ends[1] - time.time())

    def extend(self, seconds: float) -> None:
        self._ends = time.monotonic() + seconds, time.time() + seconds

    def stands(self) -> bool:
        if self.seconds_left <= 0:
            raise Denied("the grant has expired", code="expired")
        return True

    def _note(self, items: Sequence[Item], denial: Denied | None, observed: bool) -> None:
        self._call_log.call(self.grant_id, items, denial, observed)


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
        self._is_named = is_named
        self._labels = labels
        # A pipe can be read only once.
        self._are_files = all(path.is_file() for path in self._paths if path)
        self._documents = self._read()

    @property
    def requester(self) -> str:
        return self._documents.request.agent

    @property
    def client_features(self) -> frozenset[str]:
        """The client features that the request asks for, in any tier."""
        parts = [p for tier, _ in tiers(self._documents.request) for p in (tier.require, tier.want)]
        return frozenset(name for p in parts for name in p.features if name in CLIENT_FEATURES)

    def reread(self) -> None:
        if self._are_files:
            self._documents = self._read()

    def decide(
        self, offer: Descriptor, revisions: Sequence[str], listing: Sequence[Any] | None = None
    ) -> Decision:
        """With the `listing` that the offer pins, approvals count. Without it, this is a guess."""
        request, rules = self._documents.request, self._documents.rules(offer.agent)
        if listing is not None and any(rule.approve_changes for rule in rules.matching):
            try:
                unapproved = self._approvals.unapproved(offer, listing)
                rules = self._documents.rules(offer.agent, unapproved)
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
        return read_local_documents(*self._paths, self._labels, is_named=self._is_named)


def empty_agreement(revision: str) -> Agreement:
    """The terms that `--observe` goes on under after a rejection."""
    nowhere = AgreedScope(PathSet(), PathSet())
    return Agreement(AgreedProtocol("mcp", revision), {}, (), {}, (), (), 60, nowhere)
