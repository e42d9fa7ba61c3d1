"""The dashboard's routes: the page, its files, and the JSON that it draws."""

import contextlib
import logging
import re
import time
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, Final, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route, Router

from capneg_ops.admin.control import Control
from capneg_ops.dashboard.access import AccessRules, bearer_token
from capneg_ops.dashboard.commands import Commands
from capneg_ops.dashboard.denials import denied_calls
from capneg_ops.dashboard.detail import (
    describe_negotiation,
    describe_standing,
    position_with_id,
    record_at,
)
from capneg_ops.dashboard.lists import AgentList, GrantList, waiting_calls
from capneg_ops.dashboard.negotiations import NegotiationList
from capneg_ops.dashboard.overview import RANGES, Overview
from capneg_ops.dashboard.search import Search
from capneg_schemas.encoding import FORMAT, UNREADABLE
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.wire import ID
from capneg_workers import History, RecordDecoder, stored_epochs

_MEDIA: Final = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_LONGEST_BODY: Final = 16 << 10
_LONGEST_SEARCH: Final = 256
_STATUSES: Final = {
    "forbidden": 403,
    "not_found": 404,
    "answered": 409,
    "lapsed": 410,
    "too_large": 413,
}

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


def build_application(
    control: Control, overview: Overview, token: str, url: str, deployment: Path | None
) -> Starlette:
    access = AccessRules(control, token, url)
    page, api = _Page(access), _Api(control, overview, Commands(deployment, control))
    api_routes = [
        Route("/overview", api.overview),
        Route("/negotiations", api.negotiations),
        Route("/negotiation", api.negotiation),
        Route("/standing", api.standing),
        Route("/grants", api.grants),
        Route("/agents", api.agents),
        Route("/denials", api.denials),
        Route("/revoke", api.revoke, methods=["POST"]),
        Route("/confirmations", api.confirmations),
        Route("/confirm", api.confirm, methods=["POST"]),
    ]
    needs_token = Middleware(BaseHTTPMiddleware, dispatch=partial(_require_token, access))
    routes = [
        Route("/", page.index),
        Route("/page/{name}", page.file),
        Route("/healthz", api.health),
        Mount("/api", Router(api_routes, redirect_slashes=False), middleware=[needs_token]),
    ]
    application = Starlette(
        routes=[*routes, *_under_prefix(url, routes)],
        middleware=[
            Middleware(BaseHTTPMiddleware, dispatch=_add_security_headers),
            Middleware(BaseHTTPMiddleware, dispatch=partial(_require_own_site, access)),
        ],
        exception_handlers={Unavailable: api.on_outage, Error: _on_error, HTTPException: _on_error},
    )
    application.router.redirect_slashes = False
    return application


def _under_prefix(url: str, routes: list[BaseRoute]) -> list[BaseRoute]:
    """Some proxies take the public address's path off a request, and others leave it on."""

    async def add_slash(request: Request) -> Response:
        return RedirectResponse(f"{url}/?{request.url.query}".removesuffix("?"))

    if not (prefix := unquote(urlsplit(url).path)):
        return []
    return [Route(prefix, add_slash), Mount(prefix, Router(routes, redirect_slashes=False))]


async def _require_own_site(
    access: AccessRules, request: Request, proceed: RequestResponseEndpoint
) -> Response:
    # A health check may come under any name.
    if request.scope["path"] != "/healthz" and (problem := access.objection_to(request)):
        return _failure(403, "forbidden", problem)
    return await proceed(request)


async def _require_token(
    access: AccessRules, request: Request, proceed: RequestResponseEndpoint
) -> Response:
    request.state.visitor = await access.visitor(bearer_token(request))
    if request.state.visitor is None:
        return _failure(401, "unauthenticated", "the operator's token is missing or wrong")
    return await proceed(request)


class _Page:
    def __init__(self, access: AccessRules) -> None:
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
        token, status = bearer_token(request) or request.query_params.get("token", ""), 503
        with contextlib.suppress(Unavailable):  # The page then says so, and tries again.
            status = 200 if await self._access.visitor(token) else 401
        return Response(self._index, status, media_type="text/html")

    async def file(self, request: Request) -> Response:
        if request.path_params["name"] not in self._files:
            raise HTTPException(404)
        content, media = self._files[request.path_params["name"]]
        return Response(content, media_type=media)


class _Api:
    def __init__(self, control: Control, overview: Overview, commands: Commands) -> None:
        self._overview, self._commands = overview, commands
        self._start_over(control)

    def _start_over(self, control: Control) -> None:
        self._control = control
        self._history = History(control.store, RecordDecoder())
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
            self._start_over(Control(store, self._control.credentials, self._control.operator))
        with contextlib.suppress(Unavailable):  # One stream's trouble must not hide the charts.
            await self._control.confirmations.refresh()
        waiting = len(self._control.confirmations.requests)
        figures = await self._overview.report(span, epochs.epochs)
        commands = self._commands.start_worker(_visitor(request))
        more = {"gaps": epochs.epochs, "waiting": waiting, "commands": commands}
        return _reply(request, figures | more)

    async def negotiations(self, request: Request) -> Response:
        outcome = _choice(request, "outcome", "", "agreed", "partial", "rejected")
        search, before = await self._search(request), _number(request, "before")
        page = await self._negotiations.page(search, outcome, before)
        advice = {} if page["total"] else await self._commands.negotiate(_visitor(request))
        return _reply(request, page | advice)

    async def negotiation(self, request: Request) -> Response:
        """By its `id`, or by its `sequence` in the audit."""
        if record_id := request.query_params.get("id"):
            if not re.fullmatch(ID, record_id):
                raise InvalidInput("is not 32 hexadecimal digits", field="id")
            position = await position_with_id(self._control, record_id)
        else:
            position = _number(request, "sequence") or 0
        return _reply(request, await describe_negotiation(self._control, position))

    async def standing(self, request: Request) -> Response:
        record = await record_at(self._control, _number(request, "sequence") or 0)
        return _reply(request, await describe_standing(self._control, record))

    async def grants(self, request: Request) -> Response:
        search, offset = await self._search(request), _number(request, "offset") or 0
        return _reply(request, await self._grants.page(search, offset))

    async def agents(self, request: Request) -> Response:
        search, offset = await self._search(request), _number(request, "offset") or 0
        page = await self._agents.page(search, offset)
        commands = [] if page["found"] else await self._commands.enrol(_visitor(request))
        return _reply(request, page | {"commands": commands})

    async def denials(self, request: Request) -> Response:
        search, before = await self._search(request), _number(request, "before")
        return _reply(request, await denied_calls(self._history, search, before))

    async def confirmations(self, request: Request) -> Response:
        search, offset = await self._search(request), _number(request, "offset") or 0
        return _reply(request, await waiting_calls(self._control.confirmations, search, offset))

    async def confirm(self, request: Request) -> Response:
        visitor, body = _visitor(request), await _read_body(request, _ConfirmBody)
        answer = await visitor.answer(body.id, confirms=body.confirms)
        _log.info("%s %s call %s", visitor.operator.name, answer.state, answer.id)
        return _reply(request, {"state": answer.state})

    async def revoke(self, request: Request) -> Response:
        visitor, body = _visitor(request), await _read_body(request, _RevokeBody)
        effect = await visitor.revoke(
            body.grant_id, body.reason.strip() or "revoked by the operator"
        )
        _log.info("%s revoked grant %s", visitor.operator.name, body.grant_id)
        revoked = [each.grant_id for each in effect.revoked]
        return _reply(request, {"revoked": revoked, "settled": effect.is_settled})

    async def _search(self, request: Request) -> Search:
        given = request.query_params.get("q", "")
        if len(given) > _LONGEST_SEARCH:
            raise InvalidInput(f"is longer than {_LONGEST_SEARCH} characters", field="q")
        return await Search.of(given, self._control.registry)


def _visitor(request: Request) -> Control:
    """Changes go through this one, which checks its operator's role and names it in the audit."""
    visitor: Control = request.state.visitor
    return visitor


def _reply(request: Request, value: dict[str, Any]) -> Response:
    return _json(value | {"operator": _visitor(request).operator})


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
