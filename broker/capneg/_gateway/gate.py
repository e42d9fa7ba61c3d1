"""Admit an HTTP request by its grant and its proof. `--observe` waives neither."""

import contextlib
import time
from collections.abc import Sequence
from typing import Final, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from capneg._client import GrantVerifier, Guard, RenewedToken, VerifiedGrant, verifier_of
from capneg._gateway.permit import Item, Permit
from capneg._gateway.renewals import KnownGrant, Renewals
from capneg._gateway.web import json_response
from capneg._upstream import Id, failure
from capneg_schemas.calls import Dues
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied, Error, Unavailable
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.instances import address_of
from capneg_schemas.records import ORDERED, Cause
from capneg_schemas.wire import Event, Revoked

_RENEWAL_SECONDS: Final = 3.0
"""How long work waits for a lease's next grant, when a changed offer has revoked its own."""


class GrantPermit(Permit):
    """`grant_id`, `token` and `expires_at` stay those of the grant that was presented."""

    waits_for_return = False
    """Whether its session is kept, once it has lapsed, for as long as an idle one."""

    def __init__(
        self,
        verifier: GrantVerifier,
        renewals: Renewals,
        token: str,
        grant: VerifiedGrant,
        agreed: Agreement,
        *,
        observe: bool,
    ) -> None:
        super().__init__(grant.id, grant.holder, agreed, observe=observe)
        self.instance, self.holder_address = grant.instance, grant.address
        successor = f"{grant.reused_at:020x}" if grant.reused_at else None
        self.address = address_of(grant.holder, grant.instance or successor)
        """Whose its sessions and tasks are. An instance shares none with its siblings, nor an agent
        with a removed one that had its name."""
        self.caller = grant.holder
        """Whose bound on sessions it counts against."""
        self.token = token
        self.expires_at = grant.honoured_until
        self.revoked_by: Cause | None = None
        """Who ordered its end, if anyone did."""
        self.tool: str | None = None
        """In an outage, it stands only if this is in the grant's baseline."""
        self._verifier = verifier
        self._renewals = renewals
        self.presented = renewals.note(grant.address, grant.id, grant.expires_at, grant.epoch)
        self.presented.agreed = agreed
        self._issued_at = grant.expires_at - agreed.ttl_seconds
        self._own = grant
        self._lease = {grant.id: (grant, self.presented)}
        """That grant, and then the latest of its lease."""
        self._standing = grant.id
        self._held_since: float | None = None

    @property
    def grant_ids(self) -> list[str]:
        """Of the lease's grants that it last stood on."""
        return list(self._lease)

    def current_token(self) -> str:
        """For a guard to check: the lease's first grant that stands, or else its latest."""
        loaded = [(grant, known.agreed) for grant, known in self._lease.values() if known.agreed]
        for grant, agreed in loaded:  # noqa: B007 - the last is used below
            with contextlib.suppress(Denied):
                self._verifier.confirm(grant, self.tool)
                break
        if not loaded or grant is self._own:
            return self.token
        return RenewedToken(self.token, grant, agreed)

    async def lease(self) -> str:
        """The same for a grant and all its renewals. Any holder can claim to renew an old grant."""
        first = await self._renewals.lease_of(self.presented, self._issued_at)
        return f"{self.holder_address} {first}"

    def stands(self) -> bool:
        self._follow_renewals()
        revoked = self._verifier.revocations.revoked
        entries = [entry for grant_id in self._lease if (entry := revoked.get(grant_id))]
        # An order is for the lease, whichever of its overlapping grants it names.
        if orders := [entry for entry in entries if entry.cause in ORDERED]:
            # A holder answers another's order by giving back the rest, which must not hide it.
            order = min(orders, key=lambda entry: entry.cause == "requester")
            self.revoked_by = order.cause
            self._lease = {order.grant_id: self._lease[order.grant_id]}
            raise Denied(f"the grant is revoked: {order.reason}", code="revoked")
        newest = next(reversed(self.presented.overlapping.values()), self.presented)
        # Fetched ahead, so that nothing has to wait when the grant before it expires.
        self._renewals.agreement(newest)
        may_be_renewed = newest.id in revoked and revoked[newest.id].cause == "offer"
        denial = Denied("the grant has expired", code="expired")
        # Its own comes first, so that a message is checked against the grant that it presents.
        for grant, known in self._lease.values():
            try:
                self._verifier.confirm(grant, self.tool)
            except Denied as ending:
                denial = denial if denial.code == "revoked" else ending
                continue
            if (agreed := self._renewals.agreement(known)) is None:
                may_be_renewed = True
            elif self.reliance.is_met_by(agreed):
                self.agreed, self._standing, self._held_since = agreed, grant.id, None
                return True
        self._held_since = self._held_since or time.monotonic()
        if may_be_renewed and time.monotonic() < self._held_since + _RENEWAL_SECONDS:
            return False
        raise denial

    async def settle(self, tool: str, arguments: object, dues: Dues) -> None:
        self.tool = None  # No baseline covers what only the broker can settle.
        await self.confirm()
        await self._verifier.settle(self._standing, tool, arguments, dues, whose=self._own.whose)

    def _follow_renewals(self) -> None:
        known = self.presented.overlapping
        if self.revoked_by or known.keys() <= self._lease.keys():
            return
        now, own = self._verifier.revocations.now(), self._own
        others = (
            (_as_verified(each, self.holder, now, own.instance), each) for each in known.values()
        )
        # A new dict, as a copy made by `anew` has the old one.
        self._lease = {own.id: (own, self.presented)} | {
            grant.id: (grant, each) for grant, each in others if grant.id != own.id
        }

    def _note(self, items: Sequence[Item], denial: Denied | None, observed: bool) -> None:
        code = denial.code if denial else None
        self._verifier.record(self.grant_id, self.holder, items, code, observed)


def _as_verified(known: KnownGrant, holder: str, now: float, instance: str | None) -> VerifiedGrant:
    """The broker's signed event stands in for the token."""
    return VerifiedGrant(
        id=known.id,
        holder=holder,
        address=address_of(holder, instance),
        holder_key="",
        instance=instance,
        expires_at=known.expires_at,
        honoured_until=min(known.expires_at, int(now) + LONGEST_LIFE),
        ancestors=(),
        epoch=known.epoch,
        shared=None,
        agreed_digest="",
        token_hash=b"",
        broker_keys={},
    )


P = TypeVar("P", bound=GrantPermit)


class Gate:
    """A proof must name `base_url` followed by the request's path."""

    def __init__(self, guard: Guard, renewals: Renewals, base_url: str, *, observe: bool) -> None:
        self._verifier = verifier_of(guard)
        self._renewals = renewals
        self._base_url = base_url
        self._observe = observe

    async def admit(self, request: Request, *, baseline: bool = False) -> GrantPermit:
        """Raises `Denied` or `Unavailable`, for `not_admitted` to answer with.

        With `baseline`, a grant that has one is admitted in an outage. The caller must then set the
        permit's `tool` to that of the request.
        """
        tokens, proofs = request.headers.getlist("authorization"), request.headers.getlist("dpop")
        scheme, _, token = tokens[0].partition(" ") if len(tokens) == 1 else ("", "", "")
        if scheme.lower() != "dpop" or len(proofs) != 1:
            raise self.without_grant(request)
        url = self._base_url + request.scope["raw_path"].decode("latin-1")
        grant, agreed = await self._verifier.admit(
            token, proofs[0], request.method, url, baseline=baseline
        )
        permit = GrantPermit(
            self._verifier, self._renewals, token, grant, agreed, observe=self._observe
        )
        permit.tool = self._verifier.any_baseline_tool(grant) if baseline else None
        return permit

    async def admit_held(self, token: str, kind: type[P], *, baseline: bool) -> P:
        """Like `admit`, for a grant that this process holds for a client, so needs no proof."""
        verifier = self._verifier
        grant = verifier.verify(token)
        tool = verifier.any_baseline_tool(grant) if baseline else None
        verifier.confirm(grant, tool)
        await verifier.load(grant)
        agreed = verifier.agreement(grant)
        permit = kind(verifier, self._renewals, token, grant, agreed, observe=self._observe)
        permit.tool = tool
        return permit

    def without_grant(self, request: Request) -> Denied:
        self.record_refusal(request, "no_grant")
        problem = "send a grant as 'Authorization: DPoP TOKEN', and its proof as 'DPoP: PROOF'"
        return Denied(problem, code="no_grant")

    def record_refusal(self, request: Request, code: str) -> None:
        self._verifier.record(None, None, [("http", request.method)], code)

    def permit_for(self, event: Event, agreed: Agreement) -> GrantPermit:
        """For work that no request here began."""
        holder = event.requester
        known = self._renewals.note(
            address_of(holder, event.instance),
            event.grant_id or "",
            event.expires_at or 0,
            event.epoch,
        )
        grant = _as_verified(known, holder, self._verifier.revocations.now(), event.instance)
        return GrantPermit(self._verifier, self._renewals, "", grant, agreed, observe=self._observe)

    def revocation_of(self, grant_id: str) -> Revoked | None:
        return self._verifier.revocations.revoked.get(grant_id)


def not_admitted(error: Error, request_id: Id | None = None) -> Response:
    body = failure(request_id, error)
    if isinstance(error, Unavailable) or error.code in ("unconfirmed", "busy", "closed"):
        return json_response(body, 503, {"retry-after": "1"})
    return json_response(body, 401, {"www-authenticate": 'DPoP algs="EdDSA"'})
