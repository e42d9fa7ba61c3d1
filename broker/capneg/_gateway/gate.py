"""Admit an HTTP request by its grant and its proof. `--observe` waives neither."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from capneg._client import GrantVerifier, Guard, VerifiedGrant, verifier_of
from capneg._gateway.permit import Item, Permit
from capneg._gateway.web import json_response
from capneg._upstream import Id, failure
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied, Error, Unavailable


class GrantPermit(Permit):
    def __init__(
        self,
        verifier: GrantVerifier,
        token: str,
        grant: VerifiedGrant,
        agreed: Agreement,
        *,
        observe: bool,
    ) -> None:
        super().__init__(grant.id, grant.holder, agreed, observe=observe)
        self.token = token
        self.expires_at = grant.honoured_until
        self._verifier = verifier
        self._grant = grant

    def confirm(self) -> None:
        self._verifier.confirm(self._grant)

    def _note(self, items: Sequence[Item], denial: Denied | None, observed: bool) -> None:
        code = denial.code if denial else None
        self._verifier.record(self.grant_id, self.holder, items, code, observed)


class Gate:
    """A proof must name `base_url` followed by the request's path."""

    def __init__(self, guard: Guard, base_url: str, *, observe: bool) -> None:
        self._verifier = verifier_of(guard)
        self._base_url = base_url
        self._observe = observe

    async def admit(self, request: Request) -> GrantPermit:
        """Raises `Denied` or `Unavailable`, for `not_admitted` to answer with."""
        tokens, proofs = request.headers.getlist("authorization"), request.headers.getlist("dpop")
        scheme, _, token = tokens[0].partition(" ") if len(tokens) == 1 else ("", "", "")
        if scheme.lower() not in ("dpop", "bearer") or len(proofs) != 1:
            self._verifier.record(None, None, [("http", request.method)], "no_grant")
            problem = "send a grant as 'Authorization: DPoP TOKEN', and its proof as 'DPoP: PROOF'"
            raise Denied(problem, code="no_grant")
        url = self._base_url + request.scope["raw_path"].decode("latin-1")
        grant, agreed = await self._verifier.admit(token, proofs[0], request.method, url)
        return GrantPermit(self._verifier, token, grant, agreed, observe=self._observe)


def not_admitted(error: Error, request_id: Id | None = None) -> Response:
    body = failure(request_id, error)
    if isinstance(error, Unavailable) or error.code in ("unconfirmed", "busy", "closed"):
        return json_response(body, 503, {"retry-after": "1"})
    return json_response(body, 401, {"www-authenticate": 'DPoP algs="EdDSA"'})
