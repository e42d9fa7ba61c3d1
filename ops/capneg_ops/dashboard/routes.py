"""The dashboard's routes, and who may ask them: the page, its files, and the JSON that it draws.

The token travels in a header that only the page's own script adds, never in a cookie: a browser
would send that to every other port of the same host.
"""

import contextlib
import hashlib
import hmac
import ipaddress
import logging
import re
import time
from importlib import resources
from typing import Any, Final, TypeVar
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route, Router

from capneg._client import check_grant_id, check_reason
from capneg_ops.admin.control import Control
from capneg_ops.dashboard.detail import describe_negotiation, record_at
from capneg_ops.dashboard.lists import AgentList, GrantList, waiting_calls
from capneg_ops.dashboard.negotiations import NegotiationList
from capneg_ops.dashboard.overview import RANGES, Overview
from capneg_schemas.encoding import FORMAT, UNREADABLE
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_workers import stored_epochs

_MEDIA: Final = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_LONGEST_BODY: Final = 16 << 10
_LONGEST_SEARCH: Final = 256
_STATUSES: Final = {"not_found": 404, "answered": 409, "lapsed": 410, "too_large": 413}

_HOST: Final = re.compile(r"(?:\[([0-9a-f:.]+)]|([\w.-]+))(?::\d{1,5})?", re.ASCII)

_SECURITY_HEADERS: Final = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}

_log = logging.getLogger("capneg.dashboard")

T = TypeVar("T")


def build_application(control: Control, overview: Overview, token: str, url: str) -> Starlette:
    access = _AccessRules(token, url)
    page, api = _Page(access), _Api(control, overview)
    api_routes = [
        Route("/overview", api.overview),
        Route("/negotiations", api.negotiations),
        Route("/negotiation", api.negotiation),
        Route("/grants", api.grants),
        Route("/agents", api.agents),
        Route("/revoke", api.revoke, methods=["POST"]),
        Route("/confirmations", api.confirmations),
        Route("/confirm", api.confirm, methods=["POST"]),
    ]
    needs_token = Middleware(BaseHTTPMiddleware, dispatch=access.require_token)
    application = Starlette(
        routes=[
            Route("/", page.index),
            Route("/page/{name}", page.file),
            Route("/healthz", api.health),
            Mount("/api", Router(api_routes, redirect_slashes=False), middleware=[needs_token]),
        ],
        middleware=[
            Middleware(BaseHTTPMiddleware, dispatch=_add_security_headers),
            Middleware(BaseHTTPMiddleware, dispatch=access.require_own_site),
        ],
        exception_handlers={Unavailable: api.on_outage, Error: _on_error, HTTPException: _on_error},
    )
    application.router.redirect_slashes = False
    return application


class _AccessRules:
    """Who may ask. `url` is the address that the operator opens."""

    def __init__(self, token: str, url: str) -> None:
        self._digest = _digest(token)
        parts = urlsplit(url)
        self._names = {"localhost", parts.hostname}
        self._origin = f"{parts.scheme}://{parts.netloc}"

    async def require_own_site(
        self, request: Request, proceed: RequestResponseEndpoint
    ) -> Response:
        # A health check may come under any name.
        if request.scope["path"] == "/healthz":
            return await proceed(request)
        if not self._knows_host(request):
            problem = "the dashboard does not go by this host name; start it with --public-url"
            return _failure(403, "forbidden", problem)
        if not self._knows_origin(request):
            return _failure(403, "forbidden", "the request comes from another site")
        return await proceed(request)

    async def require_token(self, request: Request, proceed: RequestResponseEndpoint) -> Response:
        if not self.has_bearer(request):
            return _failure(401, "unauthenticated", "the operator's token is missing or wrong")
        return await proceed(request)

    def is_token(self, given: str) -> bool:
        # Digests, so that the time taken does not tell the length either.
        return hmac.compare_digest(_digest(given), self._digest)

    def has_bearer(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and self.is_token(given.strip())

    def _knows_host(self, request: Request) -> bool:
        """Against DNS rebinding, which needs a name: any IP address passes.

        So does any port, as a tunnel or a container maps it.
        """
        found = _HOST.fullmatch(request.headers.get("host", "").lower())
        if found is None:
            return False
        try:
            ipaddress.ip_address(found[1] or found[2])
        except ValueError:
            return found[2] in self._names
        return True

    def _knows_origin(self, request: Request) -> bool:
        """A program sends none, and a browser always does with a POST."""
        own = f"{request.scope['scheme']}://{request.headers.get('host', '')}"
        return request.headers.get("origin") in (None, own, self._origin)


class _Page:
    def __init__(self, access: _AccessRules) -> None:
        self._access = access
        folder = resources.files("capneg_ops.dashboard") / "page"
        self._index = (folder / "index.html").read_bytes()
        self._files = {
            file.name: (file.read_bytes(), media)
            for file in folder.iterdir()
            if (media := _MEDIA.get(file.name.rpartition(".")[2]))
        }

    async def index(self, request: Request) -> Response:
        """The page holds no data. Refused, it asks for the token, unless its tab has kept it."""
        given = request.query_params.get("token", "")
        is_operator = self._access.has_bearer(request) or self._access.is_token(given)
        return Response(self._index, 200 if is_operator else 401, media_type="text/html")

    async def file(self, request: Request) -> Response:
        if request.path_params["name"] not in self._files:
            raise HTTPException(404)
        content, media = self._files[request.path_params["name"]]
        return Response(content, media_type=media)


class _Api:
    def __init__(self, control: Control, overview: Overview) -> None:
        self._overview = overview
        self._start_over(control)

    def _start_over(self, control: Control) -> None:
        self._control = control
        self._negotiations = NegotiationList(control.store)
        self._grants, self._agents = GrantList(control.ledger), AgentList(control)

    async def on_outage(self, request: Request, error: Exception) -> Response:
        if isinstance(error, Unavailable):
            error = await self._control.store.explain(error)
        return await _on_error(request, error)

    async def health(self, _: Request) -> Response:
        await self._control.ledger.ends()
        return PlainTextResponse("ok\n")

    async def overview(self, request: Request) -> Response:
        span, store = RANGES[_choice(request, "range", *RANGES)], self._control.store
        epochs = await stored_epochs(store)
        if epochs.current != store.epoch:
            # The lists remember places in streams, which now hold other messages.
            store.epoch = epochs.current
            self._start_over(Control(store, self._control.credentials))
        with contextlib.suppress(Unavailable):  # The charts matter most in an outage.
            await self._control.confirmations.refresh()
        waiting = len(self._control.confirmations.requests)
        figures = await self._overview.report(span)
        return _json(figures | {"gaps": epochs.epochs, "waiting": waiting})

    async def negotiations(self, request: Request) -> Response:
        outcome = _choice(request, "outcome", "", "agreed", "partial", "rejected")
        words, before = _words(request), _number(request, "before")
        return _json(await self._negotiations.page(words, outcome, before))

    async def negotiation(self, request: Request) -> Response:
        return _json(await describe_negotiation(self._control, _number(request, "sequence") or 0))

    async def grants(self, request: Request) -> Response:
        return _json(await self._grants.page(_words(request), _number(request, "offset") or 0))

    async def agents(self, request: Request) -> Response:
        return _json(await self._agents.page(_words(request), _number(request, "offset") or 0))

    async def confirmations(self, request: Request) -> Response:
        words, offset = _words(request), _number(request, "offset") or 0
        return _json(await waiting_calls(self._control.confirmations, words, offset))

    async def confirm(self, request: Request) -> Response:
        body = await _read_body(request, _ConfirmBody)
        answer = await self._control.answer(body.id, confirms=body.confirms, through="dashboard")
        _log.info("the dashboard %s call %s", answer.state, answer.id)
        return _json({"state": answer.state})

    async def revoke(self, request: Request) -> Response:
        body = await _read_body(request, _RevokeBody)
        grant_id = check_grant_id(body.grant_id)
        reason = check_reason(body.reason.strip() or "revoked by the operator")
        record = await record_at(self._control, body.sequence)
        if record.grant_id != grant_id or not record.is_live(int(time.time())):
            raise InvalidInput(f"no live grant has the id {grant_id}", code="not_found")
        effect = await self._control.revoke_grant(record, reason)
        _log.info("the dashboard revoked grant %s", grant_id)
        revoked = [each.grant_id for each in effect.revoked]
        return _json({"revoked": revoked, "settled": effect.is_settled})


async def _add_security_headers(request: Request, proceed: RequestResponseEndpoint) -> Response:
    response = await proceed(request)
    response.headers.update(_SECURITY_HEADERS)
    if response.status_code == 401:
        response.headers["www-authenticate"] = 'Bearer realm="capneg"'
    return response


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, Error):
        status = 503 if isinstance(error, Unavailable) else _STATUSES.get(error.code, 400)
        return _failure(status, error.code, str(error))
    if isinstance(error, HTTPException) and error.status_code == 405:
        response = _failure(405, "wrong_method", f"{request.method} is not allowed here")
        response.headers.update(error.headers or {})
        return response
    return _failure(404, "not_found", "there is no such page")


def _failure(status: int, code: str, message: str) -> Response:
    return _json({"error": {"code": code, "message": message}}, status)


def _json(value: dict[str, Any], status: int = 200) -> Response:
    body = msgspec.json.encode({"format": FORMAT, "now": time.time(), **value})
    return Response(body, status, media_type="application/json")


class _RevokeBody(msgspec.Struct, forbid_unknown_fields=True):
    """With its sequence in the audit, a grant is found without a search."""

    sequence: int
    grant_id: str
    reason: str = ""


class _ConfirmBody(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    confirms: bool


async def _read_body(request: Request, kind: type[T]) -> T:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > _LONGEST_BODY:
                break
    except ClientDisconnect:
        raise InvalidInput("is cut off", source="the body") from None
    if len(body) > _LONGEST_BODY:
        raise InvalidInput(f"the body is over {_LONGEST_BODY >> 10} KiB", code="too_large")
    try:
        return msgspec.json.decode(body, type=kind)
    except UNREADABLE as error:
        raise InvalidInput(str(error), source="the body") from None


def _choice(request: Request, name: str, *choices: str) -> str:
    """The first is the default."""
    given = request.query_params.get(name) or choices[0]
    if given not in choices:
        raise InvalidInput(f"is not one of {', '.join(filter(None, choices))}", field=name)
    return given


def _number(request: Request, name: str) -> int | None:
    given = request.query_params.get(name)
    if given and not re.fullmatch("[0-9]{1,15}", given):
        raise InvalidInput("is not a whole number", field=name)
    return int(given) if given else None


def _words(request: Request) -> list[str]:
    given = request.query_params.get("q", "")
    if len(given) > _LONGEST_SEARCH:
        raise InvalidInput(f"is longer than {_LONGEST_SEARCH} characters", field="q")
    return given.casefold().split()


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
