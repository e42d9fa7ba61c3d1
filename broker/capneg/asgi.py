"""ASGI middleware, for FastAPI and Starlette, that serves only the holders of a grant.

A request reaches the application only if its route is declared: as public, as a tool or a skill
that the grant must cover, or as one whose handler authorises it.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from capneg._client import Agent, Caller, Clearance, Guard, serving
from capneg._frameworks.routes import (
    ITEMS,
    Access,
    Needs,
    Routes,
    choose,
    router_of,
    within_root,
)
from capneg._gateway import Gate, GrantPermit, Renewals
from capneg._tasks import end
from capneg._urls import parse_url
from capneg_schemas.calls import budgets_for
from capneg_schemas.decision import in_baseline, statements_for
from capneg_schemas.documents import applies_to
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable

__all__ = ["HANDLER", "PUBLIC", "GrantMiddleware"]

_CHOICES: Final = "capneg.choices"
_MOST_HELD_BYTES: Final = 1 << 20
_MOST_HELD_SECONDS: Final = 0.25
_PASSING: Final = ("unconfirmed", "busy", "closed")
_POLICY_VIOLATION: Final = 1008

_log = logging.getLogger("capneg")


PUBLIC: Final = Access.PUBLIC
HANDLER: Final = Access.HANDLER


class GrantMiddleware:
    """`agent` is the provider, which the application connects. `url` is the application's root
    as callers see it, for a proof must name that.

    `routes` maps each `"METHOD /path"` to a tool's name, to `{"skill": name}`, to `HANDLER` or to
    `PUBLIC`. `no_files` says that the routes of the first two kinds open no file unchecked.

    No forwarded header is trusted, so `url` must have any prefix that a proxy removes. A
    websocket's proof is for `GET` of its `http` or `https` URL. `HEAD` needs no entry if a `GET`
    handler serves it.
    """

    def __init__(
        self,
        app: ASGIApp,
        agent: Agent,
        *,
        url: str,
        routes: Mapping[str, str | Mapping[str, str] | Access],
        no_files: bool = False,
    ) -> None:
        if not isinstance(agent, Agent):
            raise InvalidInput("must be an agent from capneg.connect", field="agent")
        public = parse_url(url, "url")
        if public.userinfo or public.query or public.fragment:
            raise InvalidInput("can have no password, query or fragment", field="url")
        self.app = app
        self._agent = agent
        self._url = str(public).rstrip("/")
        self._no_files = no_files
        self._routes = Routes(routes)
        self._has_checked_routes = False
        self._lock = asyncio.Lock()
        self._guard: Guard | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if root := getattr(self.app, "root_path", None):
            scope["root_path"] = root  # As a FastAPI application is about to.
        # A server may start a request in the context of an earlier one on its connection.
        with serving(None):
            if scope["type"] == "lifespan" or (needs := self._needs(scope)) is PUBLIC:
                await self.app(scope, receive, send)
            else:
                await self._serve_holder(needs, scope, receive, send)

    async def _serve_holder(self, needs: Needs, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send)
        try:
            guard, gate = await self._gate()
            permit = await gate.admit(_as_request(scope), baseline=True)
        except Error as error:
            await exchange.refuse(error, 401)
            return
        whom = _WatchedCaller(guard, permit)
        try:
            await self._authorize(whom, needs, exchange)
            with serving(whom):
                await exchange.run(self.app, whom)
        except* (Denied, Unavailable) as errors:
            first = _first(errors)
            await exchange.refuse(first, 401 if first is exchange.lapse else 403)

    def _needs(self, scope: Scope) -> Needs:
        """Also holds each router to the choice that was foreseen."""
        router, added = router_of(self.app), getattr(scope.get("app"), "user_middleware", ())
        if router is None and any(each.cls is type(self) for each in added):
            router = router_of(scope["app"])
        if not self._has_checked_routes:
            self._routes.require_served(router)
            self._has_checked_routes = True
        needs, way = self._routes.resolve(router, scope)
        for each, _ in way:
            if not isinstance(each.middleware_stack, _CheckedDispatch):
                each.middleware_stack = _CheckedDispatch(each)
        scope[_CHOICES] = scope.get(_CHOICES, {}) | {self: way}
        return needs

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

    async def _authorize(self, whom: "_WatchedCaller", needs: Needs, call: "_Exchange") -> None:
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


class _CheckedDispatch:
    """In front of a router. Middleware further in may have changed the path or the method."""

    def __init__(self, router: Router) -> None:
        self._router, self._dispatch = router, router.middleware_stack

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ways = scope.get(_CHOICES, {}).values()
        foreseen = {choice for way in ways for router, choice in way if router is self._router}
        if not foreseen or foreseen == {choose(self._router, scope)[0]}:
            await self._dispatch(scope, receive, send)
            return
        problem = (
            "the request was sent to another route after it was checked: "
            "its provider must run what rewrites requests before GrantMiddleware"
        )
        await _Exchange(scope, receive, send).refuse(Denied(problem, code="unchecked"), 403)


class _WatchedCaller(Caller):
    """Notes what was authorised, which a lease's next grant must cover for a stream to go on."""

    def __init__(self, guard: Guard, permit: GrantPermit) -> None:
        self.name, self.guard, self.permit = permit.holder, guard, permit
        self.instance = permit.instance
        self.is_cleared = False
        self._paths: dict[str, str] = {}

    @property
    def token(self) -> str:  # type: ignore[override]
        return self.permit.current_token()

    def check(self, **call: Any) -> Clearance:
        clearance = super().check(**call)
        self._note(call)
        return clearance

    async def authorize(self, **call: Any) -> Clearance:
        clearance = await super().authorize(**call)
        self._note(call)
        return clearance

    def note_enforced(self, tool: str | None = None) -> None:
        self.is_cleared = True
        if tool:
            self._note({"tool": tool})

    def _note(self, call: Mapping[str, Any]) -> None:
        self.is_cleared, permit = True, self.permit
        items = {k: str(call[k]) for k in (*ITEMS, "read", "write") if call.get(k) is not None}
        for kind, name in items.items():
            # One path stands for all, as a renewal must then include the whole scope.
            permit.rely_on(kind, name if kind in ITEMS else self._paths.setdefault(kind, name))
        is_only_tool = items.keys() & set(ITEMS) == {"tool"}
        if not (is_only_tool and in_baseline(permit.agreed, items["tool"])):
            permit.tool = None  # So that an outage ends the request.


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
        self._failure: list[Message] = []
        """A 500, held back: an application sends that first, and then raises what caused it."""
        self._has_failed = asyncio.Event()
        self._releasing = asyncio.Lock()
        self._start: Message | None = None
        """Of an answer that is not authorised yet: a stream may do that before its first part."""

    async def run(self, app: ASGIApp, whom: _WatchedCaller) -> None:
        async def watch() -> None:
            denial = await whom.permit.lapse()
            if self._state != "done":
                self.lapse = self._denial = denial
                deadline.reschedule(0)

        async def release_late() -> None:
            """A 500 that no exception follows is the handler's own, with background tasks."""
            await self._has_failed.wait()
            await asyncio.sleep(_MOST_HELD_SECONDS)
            await self._release()

        self._whom, tasks = whom, [asyncio.create_task(each()) for each in (watch, release_late)]
        try:
            async with asyncio.timeout(None) as deadline:
                await app(self._scope, self._checked_receive, self._checked_send)
            await self._release()
        except Exception as error:
            if self._denial is None:
                if not ExceptionGroup("", [error]).subgroup((Denied, Unavailable)):
                    await self._release()
                raise
        finally:
            await end(*tasks)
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
        with serving(None):  # The server keeps the context for the connection's next request.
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
        if message.get("status", 400) < 400 and not self._whom.is_cleared:
            self._start = message
            return
        if (self._start or kind == "websocket.send") and not self._whom.is_cleared:
            _log.error("the handler of %r did not authorise its request", self._scope["path"])
            problem = "the route's handler did not authorise the request"
            self._denial = self._denial or Denied(problem, code="unchecked")
        await self._confirm()
        if start := self._start:
            self._start = None
            await self._pass_on(start)
        if self._failure or (self._state == "new" and message.get("status") == 500):
            self._failure.append(message)
            if _is_last(message):
                self._has_failed.set()
            if sum(len(each.get("body", b"")) + 100 for each in self._failure) > _MOST_HELD_BYTES:
                await self._release()
        else:
            await self._pass_on(message)

    async def _release(self) -> None:
        async with self._releasing:
            while self._failure and self._denial is None:
                await self._pass_on(self._failure.pop(0))

    async def _pass_on(self, message: Message) -> None:
        self._state = "done" if _is_last(message) else "begun"
        with serving(None):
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


def _is_last(message: Message) -> bool:
    kind: str = message["type"]
    return kind == "websocket.close" or (kind.endswith(".body") and not message.get("more_body"))


async def _follow(renewals: Renewals, guard: Guard) -> None:
    async with renewals:
        while not guard.closed:  # noqa: ASYNC110 - closing has no event
            await asyncio.sleep(1)


def _as_request(scope: Scope) -> Request:
    """What a proof is for. A websocket begins with a GET."""
    raw = (scope.get("raw_path") or quote(scope["path"]).encode()).decode("latin-1")
    path = within_root(raw, scope).encode("latin-1")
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
