"""The dashboard's routes: the page, its files, and the JSON that it draws."""

import logging
import re
import time
from importlib import resources
from typing import Any, Final

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from capneg._client.inputs import check_grant_id, check_reason
from capneg_ops.control import Control
from capneg_ops.dashboard.access import HEADERS, Access
from capneg_ops.dashboard.agents import Agents
from capneg_ops.dashboard.detail import describe, record_at
from capneg_ops.dashboard.grants import Grants
from capneg_ops.dashboard.negotiations import Negotiations, Refusals
from capneg_ops.dashboard.traffic import RANGES, Traffic
from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.stored import FORMAT

_REVOKE: Final = "/api/revoke"
_MEDIA: Final = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_LONGEST_BODY: Final = 16 << 10
_LONGEST_SEARCH: Final = 256
_STATUSES: Final = {
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "wrong_method": 405,
    "too_large": 413,
}

_log = logging.getLogger("capneg.dashboard")


class _Order(msgspec.Struct, forbid_unknown_fields=True):
    """With its place in the audit, a grant is found without a search."""

    sequence: int
    grant_id: str
    reason: str = ""


class Site:
    def __init__(self, control: Control, traffic: Traffic, access: Access) -> None:
        self._control, self._traffic, self._access = control, traffic, access
        self._negotiations, self._refusals = Negotiations(control.store), Refusals(control.store)
        self._grants, self._agents = Grants(control.ledger), Agents(control)
        folder = resources.files("capneg_ops.dashboard") / "page"
        self._page = (folder / "index.html").read_bytes()
        self._files = {
            f"/page/{file.name}": (file.read_bytes(), media)
            for file in folder.iterdir()
            if (media := _MEDIA.get(file.name.rpartition(".")[2]))
        }
        self._readers = {
            "/api/overview": self._overview,
            "/api/negotiations": self._list_negotiations,
            "/api/negotiation": self._one_negotiation,
            "/api/grants": self._list_grants,
            "/api/agents": self._list_agents,
        }

    async def handle(self, request: Request) -> Response:
        try:
            response = await self._route(request)
        except Error as error:
            status = 503 if isinstance(error, Unavailable) else _STATUSES.get(error.code, 400)
            response = _json({"error": {"code": error.code, "message": str(error)}}, status)
        if response.status_code == 401:
            response.headers["www-authenticate"] = 'Bearer realm="capneg"'
        if response.status_code == 405:
            response.headers["allow"] = "POST" if request.scope["path"] == _REVOKE else "GET, HEAD"
        response.headers.update(HEADERS)
        return response

    async def _route(self, request: Request) -> Response:
        path = request.scope["path"]
        if request.method not in (("POST",) if path == _REVOKE else ("GET", "HEAD")):
            raise Error(f"{request.method} is not allowed here", code="wrong_method")
        if path == "/healthz":
            await self._control.ledger.decisions.last_sequence()
            return PlainTextResponse("ok\n")
        if not self._access.knows_host(request):
            problem = "the dashboard does not go by this host name; start it with --public-url"
            raise Error(problem, code="forbidden")
        if not self._access.knows_origin(request):
            raise Error("the request comes from another site", code="forbidden")
        if path in self._files:
            content, media = self._files[path]
            return Response(content, media_type=media)
        is_operator = self._access.has_bearer(request)
        if path == "/":
            is_operator |= self._access.is_token(request.query_params.get("token", ""))
            # The page holds no data. Refused, it asks for the token, unless its tab has kept it.
            return Response(self._page, 200 if is_operator else 401, media_type="text/html")
        if not is_operator:
            raise Error("the operator's token is missing or wrong", code="unauthenticated")
        if answer := self._revoke if path == _REVOKE else self._readers.get(path):
            return _json(await answer(request))
        raise Error("there is no such page", code="not_found")

    async def _overview(self, request: Request) -> dict[str, Any]:
        span, now = RANGES[_choice(request, "range", *RANGES)], time.time()
        traffic = self._traffic.over(span, now)
        return {
            "traffic": traffic,
            "workers": self._traffic.workers(now),
            "health": self._traffic.health(now),
            "refusals": await self._refusals.top(traffic["start"]),
        }

    async def _list_negotiations(self, request: Request) -> dict[str, Any]:
        outcome = _choice(request, "outcome", "", "agreed", "partial", "rejected")
        return await self._negotiations.page(_words(request), outcome, _number(request, "before"))

    async def _one_negotiation(self, request: Request) -> dict[str, Any]:
        return await describe(self._control, _number(request, "sequence") or 0)

    async def _list_grants(self, request: Request) -> dict[str, Any]:
        return await self._grants.page(_words(request), _number(request, "offset") or 0)

    async def _list_agents(self, request: Request) -> dict[str, Any]:
        return await self._agents.page(_words(request), _number(request, "offset") or 0)

    async def _revoke(self, request: Request) -> dict[str, Any]:
        order = await _read_order(request)
        grant_id = check_grant_id(order.grant_id)
        reason = check_reason(order.reason.strip() or "revoked by the operator")
        record = await record_at(self._control, order.sequence)
        if record.grant_id != grant_id or not record.is_live(int(time.time())):
            raise InvalidInput(f"no live grant has the id {grant_id}", code="not_found")
        effect = await self._control.revoke_grant(record, reason)
        _log.info("the dashboard revoked grant %s", grant_id)
        return {"revoked": [each.grant_id for each in effect.revoked], "settled": effect.is_settled}


async def _read_order(request: Request) -> _Order:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LONGEST_BODY:
            raise InvalidInput(f"the body is over {_LONGEST_BODY >> 10} KiB", code="too_large")
    try:
        return msgspec.json.decode(body, type=_Order)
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


def _json(value: dict[str, Any], status: int = 200) -> Response:
    body = msgspec.json.encode({"format": FORMAT, "now": time.time(), **value})
    return Response(body, status, media_type="application/json")
