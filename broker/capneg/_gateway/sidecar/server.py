"""The sidecar's HTTP: the secret, bodies, failures, streams, and clients that hang up.

Whoever has the base URL acts as the agent, so no request's path is ever logged.
"""

import asyncio
import contextlib
import logging
import math
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Coroutine
from typing import Any, Final, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from capneg._client import Agent
from capneg._gateway.sidecar.bodies import Body, Failure, Json, Problem
from capneg._gateway.sidecar.openapi import describe
from capneg._gateway.sidecar.routes import ROUTES, Route, Sidecar
from capneg._gateway.web import EventStream, LocalListener, json_response, read_body
from capneg._readers import MAX_DEPTH, check_depth, parse_json, unique_keys
from capneg._tasks import end
from capneg._upstream import Fault
from capneg_schemas.decision import Rejected
from capneg_schemas.encoding import UNREADABLE, plain
from capneg_schemas.errors import CallFailed, Denied, Error, InvalidInput, Unavailable

MAX_BODY_BYTES: Final = 4 * 1024 * 1024
MAX_OPEN_REQUESTS: Final = 1024

_STATUSES: Final = {InvalidInput: 400, CallFailed: 502, Unavailable: 503}

T = TypeVar("T")

_log = logging.getLogger("capneg")


@contextlib.asynccontextmanager
async def serve_sidecar(agent: Agent, listener: LocalListener) -> AsyncIterator[str]:
    """Yields the base URL, which ends with a slash."""
    sidecar = Sidecar(agent, await agent.guard())
    application = _Application(sidecar, listener)
    listener.error_body = _error_body
    async with contextlib.aclosing(sidecar), listener.serving(application):
        try:
            yield f"{listener.url}/{application.secret}/"
        finally:
            application.stop()


class _Application:
    def __init__(self, sidecar: Sidecar, listener: LocalListener) -> None:
        self.secret = secrets.token_hex(24)
        self._sidecar = sidecar
        self._listener = listener
        self._open_requests = 0
        self._is_stopping = False
        self._waits: set[asyncio.Timeout] = set()

    def stop(self) -> None:
        """Answer all that is still open with a failure, so that no client is just cut off."""
        self._is_stopping = True
        for wait in self._waits:
            wait.reschedule(0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open_requests += 1
        try:
            try:
                response = await self._respond(Request(scope, receive))
            except Error as error:
                response = _failure(error)
            except ClientDisconnect:
                return
            except Exception:  # noqa: BLE001 - the client gets a failure that it can read
                _log.exception("the sidecar failed to answer a request")
                response = _failure(Error("the sidecar failed: see its log", code="internal"), 500)
            await response(scope, receive, send)
        finally:
            self._open_requests -= 1

    async def _respond(self, request: Request) -> Response:
        secret, _, path = request.scope["path"].removeprefix("/").partition("/")
        if not secrets.compare_digest(secret.encode(), self.secret.encode()):
            raise Denied("use the base URL that this sidecar printed", code="bad_secret")
        # `$URL/v1/call` has two slashes.
        path = path.removeprefix("/")
        route = ROUTES.get(path)
        if route is None and path != "openapi.json":
            return _failure(Error("no such route: see openapi.json", code="not_found"), 404)
        if request.method != (method := route.method if route else "GET"):
            response = _failure(Error(f"{path} takes {method}", code="bad_method"), 405)
            response.headers["allow"] = method
            return response
        if route is None:
            return json_response(describe())
        if self._open_requests > MAX_OPEN_REQUESTS:
            raise Unavailable(f"{MAX_OPEN_REQUESTS} requests are open already", code="overloaded")
        if route.polls:
            self._listener.never_wait_for(request.scope)
        return await self._run(route, await _read(request, route.body), request)

    async def _run(self, route: Route, body: Body, request: Request) -> Response:
        work = self._until_stopped(route.run(self._sidecar, body))
        answer = await _while_connected(work, request)
        if route.streams:
            return EventStream(self._events(answer))
        return Response(msgspec.json.encode(answer), media_type="application/json")

    async def _events(self, events: AsyncGenerator[object, None]) -> AsyncGenerator[Json, None]:
        """The status has gone out, so a failure is the last event."""
        async with contextlib.aclosing(events):
            try:
                while (event := await self._until_stopped(anext(events, None))) is not None:
                    yield plain(event)
            except Error as error:
                yield _error_body(error)

    async def _until_stopped(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(0 if self._is_stopping else None) as wait:
                self._waits.add(wait)
                try:
                    return await work
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            if not wait.expired():
                raise
            raise Unavailable("the sidecar is stopping", code="closed") from None


async def _while_connected(work: Coroutine[Any, Any, T], request: Request) -> T:
    """The work is cancelled if the client hangs up."""

    async def hung_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, watch = asyncio.create_task(work), asyncio.create_task(hung_up())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        watch.cancel()
        if not task.done():
            await end(task)


async def _read(request: Request, kind: type[Body]) -> Body:
    """Whatever the content type says, since `curl -d` calls all that it sends a form."""
    if request.method == "GET":
        try:
            return msgspec.convert(unique_keys(request.query_params.multi_items()), kind)
        except ValueError as error:
            raise InvalidInput(str(error), source="query") from None
    try:
        data = await read_body(request, MAX_BODY_BYTES) or b"{}"
        # msgspec would take the last of a repeated key.
        check_depth(parse_json(data, "body"))
        return msgspec.json.decode(data, type=kind)
    except Fault as fault:
        raise InvalidInput(str(fault), source="body", code=fault.code) from None
    except RecursionError:
        raise InvalidInput(f"is nested more than {MAX_DEPTH} levels deep", source="body") from None
    except UNREADABLE as error:
        raise InvalidInput(str(error)[:300], source="body") from None


def _error_body(error: Error) -> Json:
    problem = Problem(error.code, str(error))
    if isinstance(error, Rejected):
        problem.decision = error.decision
    if isinstance(error, Rejected | Denied) and error.id:
        problem.id = error.id
    if isinstance(error, Unavailable | Denied) and error.retry_after is not None:
        problem.retry_after = error.retry_after
    body: Json = msgspec.to_builtins(Failure(problem))
    return body


def _failure(error: Error, status: int | None = None) -> Response:
    statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    response = json_response(_error_body(error), status or next(statuses, 403))
    if isinstance(error, Unavailable):
        response.headers["retry-after"] = str(math.ceil(error.retry_after))
    return response
