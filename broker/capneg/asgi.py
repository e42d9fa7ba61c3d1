"""ASGI middleware, for FastAPI and Starlette, that serves only the holders of a grant.

A request reaches the application only if its route is declared: as public, as a tool or a skill
that the grant must cover, or as one whose handler authorises it.
"""

import asyncio
import contextlib
import logging
import math
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Final, NamedTuple
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from capneg._client import Agent, Caller, Clearance, Guard, serving
from capneg._gateway import Gate, GrantPermit, Renewals
from capneg._tasks import end
from capneg._urls import parse_url
from capneg_schemas.calls import budgets_for
from capneg_schemas.decision import statements_for
from capneg_schemas.documents import applies_to
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable

__all__ = ["HANDLER", "PUBLIC", "GrantMiddleware"]

_ITEMS: Final = ("tool", "skill", "feature")
_METHODS: Final = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "WEBSOCKET")
_PASSING: Final = ("unconfirmed", "busy", "closed")
_POLICY_VIOLATION: Final = 1008

_log = logging.getLogger("capneg")


class _Access(Enum):
    PUBLIC = "needs no grant"
    HANDLER = "its handler authorises"


PUBLIC: Final = _Access.PUBLIC
HANDLER: Final = _Access.HANDLER


class _Route(NamedTuple):
    method: str
    pattern: re.Pattern[str]
    shape: str | None
    """Its path without the parameters' names. None if it covers a whole tree of paths."""
    needs: Mapping[str, str] | _Access


class GrantMiddleware:
    """`agent` is the provider, which the application connects. `url` is the application's root
    as callers see it, for a proof must name that.

    `routes` maps each `"METHOD /path"` to a tool's name, to `{"skill": name}`, to `HANDLER` or to
    `PUBLIC`. `no_files` says that the routes of the first two kinds open no file unchecked.
    """

    def __init__(
        self,
        app: ASGIApp,
        agent: Agent,
        *,
        url: str,
        routes: Mapping[str, str | Mapping[str, str] | _Access],
        no_files: bool = False,
    ) -> None:
        if not isinstance(agent, Agent):
            raise InvalidInput("must be an agent from capneg.connect", field="agent")
        public = parse_url(url, "url")
        if public.userinfo or public.query or public.fragment:
            raise InvalidInput("can have no password, query or fragment", field="url")
        self._app = app
        self._agent = agent
        self._url = str(public).rstrip("/")
        self._no_files = no_files
        self._routes = sorted(
            (_read_route(*each) for each in routes.items()),
            key=lambda route: (
                route.shape is None,
                route.pattern.groups,
                -len(route.pattern.pattern),
            ),
        )
        self._lock = asyncio.Lock()
        self._guard: Guard | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        needs = self._needs(scope)
        if needs is PUBLIC:
            await self._app(scope, receive, send)
            return
        exchange = _Exchange(scope, receive, send)
        try:
            guard, gate = await self._gate()
            permit = await gate.admit(_as_request(scope))
        except Error as error:
            await exchange.refuse(error, 401)
            return
        whom = _WatchedCaller(permit.holder, permit.token, guard, permit)
        try:
            await self._authorize(whom, needs, exchange)
            with serving(whom):
                await exchange.run(self._app, whom)
        except* (Denied, Unavailable) as errors:
            first = _first(errors)
            await exchange.refuse(first, 401 if first is exchange.lapse else 403)

    def _needs(self, scope: Scope) -> Mapping[str, str] | _Access | None:
        method = scope.get("method", "WEBSOCKET")
        path, served = _within_root(scope["path"], scope), _served_shape(scope)
        for route in self._routes:
            # `/users/{id}` must not open the application's `/users/me`.
            is_meant = served is None or route.shape in (None, served)
            is_method = route.method == ("GET" if method == "HEAD" else method)
            if is_meant and is_method and route.pattern.fullmatch(path):
                return route.needs
        return None

    async def _gate(self) -> tuple[Guard, Gate]:
        """Made on first use, as an application adds its middleware before it connects."""
        async with self._lock:
            if self._guard is None or self._guard.closed:
                try:
                    guard = await self._agent.guard()
                except InvalidInput as error:
                    raise Unavailable(f"the provider has no guard: {error}") from None
                renewals = Renewals(self._agent)
                self._following = asyncio.create_task(_follow(renewals, guard))
                self._guard, self._own_gate = guard, Gate(guard, renewals, self._url, observe=False)
            return self._guard, self._own_gate

    async def _authorize(
        self, whom: "_WatchedCaller", needs: Mapping[str, str] | _Access | None, call: "_Exchange"
    ) -> None:
        permit, items = whom.permit, needs if isinstance(needs, Mapping) else {}
        used: list[tuple[str, object]] = [("http", call.method), *items.items()]
        try:
            if needs is None:
                raise Denied("no grant covers this route", code="not_granted")
            permit.require_limits(used)
            permit.require_size(call.declared_size)
            if items:
                self._refuse_unenforceable(permit, items)
        except Denied as denial:
            permit.record(used, denial)
            raise
        if items:
            await whom.authorize(**items)

    def _refuse_unenforceable(self, permit: GrantPermit, items: Mapping[str, str]) -> None:
        """Only a handler knows the arguments that it makes of a request, and the paths in them."""
        for kind, name in items.items():
            permit.require(kind, name)
        agreed, remedy = permit.agreed, "make the route a HANDLER one, and authorise there"
        if (tool := items.get("tool")) and (
            list(statements_for(agreed, tool))
            or any(budget.sum for budget in budgets_for(agreed, tool))
            or any(applies_to(rule.tool, tool) for rule in agreed.confirm)
        ):
            problem = f"the grant has terms for the arguments of {tool!r}: its provider must"
            raise Denied(f"{problem} {remedy}", code="unenforceable")
        if agreed.scope.is_restricted and not self._no_files:
            problem = "the grant restricts paths: its provider must state no_files=True, or"
            raise Denied(f"{problem} {remedy}", code="unmapped")


@dataclass(eq=False)
class _WatchedCaller(Caller):
    """Notes what was authorised, which a lease's next grant must cover for a stream to go on."""

    permit: GrantPermit = field(repr=False)
    cleared: set[str] = field(default_factory=set, repr=False)

    def check(self, **call: Any) -> Clearance:
        return self._note(super().check(**call), call)

    async def authorize(self, **call: Any) -> Clearance:
        return self._note(await super().authorize(**call), call)

    def _note(self, clearance: Clearance, call: Mapping[str, Any]) -> Clearance:
        self.cleared.add(clearance.grant_id)
        for kind in (*_ITEMS, "read", "write"):
            if call.get(kind) is not None:
                self.permit.rely_on(kind, str(call[kind]))
        return clearance


class _Exchange:
    """One request or websocket, of which nothing passes once its grant has ended."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.method: str = scope.get("method", "GET")
        length = dict(scope["headers"]).get(b"content-length", b"")
        self.declared_size = int(length) if length.isdigit() and len(length) < 20 else 0
        self.lapse: Denied | None = None
        self._denial: Denied | None = None
        """Kept, since the application may turn the exception into an answer of its own."""
        self._received = 0
        self._state = "new"

    async def run(self, app: ASGIApp, whom: _WatchedCaller) -> None:
        async def watch() -> None:
            denial = await whom.permit.lapse()
            if self._state != "done":
                self.lapse = self._denial = denial
                deadline.reschedule(0)

        self._whom, watching = whom, asyncio.create_task(watch())
        try:
            async with asyncio.timeout(None) as deadline:
                await app(self._scope, self._checked_receive, self._checked_send)
        except Exception:
            if self._denial is None:
                raise
        finally:
            await end(watching)
        if self._denial:
            whom.permit.record([("http", self.method)], self._denial)
            raise self._denial

    async def refuse(self, error: Error, status: int) -> None:
        """An HTTP response that has begun is left unfinished, so the client sees that it is cut."""
        if self._state == "done":
            return
        is_websocket = self._scope["type"] == "websocket"
        can_answer = not is_websocket or "websocket.http.response" in self._scope.get(
            "extensions", {}
        )
        if self._state == "new" and can_answer:
            await _refusal(error, status)(self._scope, self._receive, self._send)
        elif is_websocket:
            closing = {"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": error.code}
            with contextlib.suppress(OSError, RuntimeError):  # The client has gone.
                await self._send(closing)

    async def _checked_receive(self) -> Message:
        message = await self._receive()
        if message["type"] in ("http.request", "websocket.receive"):
            body = (
                message.get("body") or message.get("bytes") or (message.get("text") or "").encode()
            )
            self._received = len(body) + self._received * (message["type"] == "http.request")
            await self._confirm()
        return message

    async def _checked_send(self, message: Message) -> None:
        kind = message["type"]
        # A framework answers a malformed request before the handler can authorise it.
        is_served = kind == "websocket.accept" or message.get("status", 400) < 400
        if is_served and not self._whom.cleared:
            _log.error("the handler of %r did not authorise its request", self._scope["path"])
            problem = "the route's handler did not authorise the request"
            self._denial = self._denial or Denied(problem, code="unchecked")
        await self._confirm()
        is_last = kind.endswith(".body") and not message.get("more_body")
        self._state = "done" if is_last or kind == "websocket.close" else "begun"
        await self._send(message)

    async def _confirm(self) -> None:
        if self._denial is None and self._state != "done":
            try:
                await self._whom.permit.confirm()
            except Denied as denial:
                self.lapse = self._denial = denial
        try:
            self._whom.permit.require_size(self._received)
        except Denied as denial:
            self._denial = self._denial or denial
        if self._denial:
            raise self._denial


async def _follow(renewals: Renewals, guard: Guard) -> None:
    async with renewals:
        while not guard.closed:  # noqa: ASYNC110 - closing has no event
            await asyncio.sleep(1)


def _read_route(route: str, needs: object) -> _Route:
    method, _, path = route.partition(" ")
    if method not in _METHODS or not path.startswith("/"):
        problem = f"{route!r} must be one of {', '.join(_METHODS)}, a space and a path"
        raise InvalidInput(problem, field="routes")
    items = {"tool": needs} if isinstance(needs, str) else needs
    if not isinstance(items, _Access) and not (
        isinstance(items, Mapping)
        and items
        and all(kind in _ITEMS and isinstance(name, str) for kind, name in items.items())
    ):
        problem = f"{route!r} must map to a tool's name, {{'skill': name}}, HANDLER or PUBLIC"
        raise InvalidInput(problem, field="routes")
    return _Route(method, compile_path(path)[0], None if ":path}" in path else _shape(path), items)


def _shape(path: str) -> str:
    return re.sub(r"\{[^}]*\}", "{}", path)


def _served_shape(scope: Scope) -> str | None:
    """That of the route which the application will choose. None if it cannot be told."""
    return _shape_among(getattr(scope.get("app"), "routes", ()), scope)


def _shape_among(routes: Iterable[Any], scope: Scope) -> str | None:
    if fastapi := sys.modules.get("fastapi.routing"):
        # It keeps an included router as one route, with no path.
        routes = getattr(fastapi, "iter_route_contexts", iter)(routes)
    for route in routes:
        match, changes = route.matches(dict(scope))
        if match == Match.FULL:
            path = _shape(getattr(route, "path", None) or "")
            if (inner := getattr(route, "routes", None)) is None:
                return path or None
            rest = _shape_among(inner, {**scope, **changes})
            return rest and path + rest
    return None


def _within_root(path: str, scope: Scope) -> str:
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path == root or path.startswith(f"{root}/") else path


def _as_request(scope: Scope) -> Request:
    """What a proof is for. A websocket begins with a GET."""
    raw = (scope.get("raw_path") or quote(scope["path"]).encode()).decode("latin-1")
    path = _within_root(raw, scope).encode("latin-1")
    return Request(
        {**scope, "type": "http", "method": scope.get("method", "GET"), "raw_path": path}
    )


def _first(errors: ExceptionGroup[Error]) -> Error:
    first = errors.exceptions[0]
    return _first(first) if isinstance(first, ExceptionGroup) else first


def _refusal(error: Error, status: int) -> Response:
    body, headers = {"code": error.code, "message": str(error)}, {}
    if isinstance(error, Denied) and error.id:
        body["id"] = error.id
    if isinstance(error, Unavailable) or error.code in _PASSING:
        status, headers = 503, {"retry-after": "1"}
    elif status == 401:
        headers = {"www-authenticate": 'DPoP algs="EdDSA"'}
    if seconds := getattr(error, "retry_after", None):
        headers["retry-after"] = str(math.ceil(seconds))
    return JSONResponse({"error": body}, status, headers)
