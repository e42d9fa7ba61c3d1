"""The server's side of Streamable HTTP, for `serve` and `connect --listen`: headers, statuses."""

import contextlib
from typing import Final

from starlette.requests import Request
from starlette.responses import Response

from capneg._gateway.mcp.protocol import UNSUPPORTED_VERSION, Replies, refusal, unsupported
from capneg._gateway.web import EventStream, JsonOrEventStream, json_response
from capneg._readers import STATELESS_REVISION
from capneg._upstream import (
    CAPABILITIES_KEY,
    EVENT_STREAM,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
    SESSION_HEADER,
    VERSION_HEADER,
    VERSION_KEY,
    Fault,
    Message,
    decoded_header,
    failure,
    meta_of,
    mirrored_headers,
    stated_version,
)
from capneg_schemas.errors import Denied, Error, Unavailable

PATH: Final = "/mcp"
METHODS: Final = ("GET", "POST", "DELETE")

_HEADER_MISMATCH: Final = -32020
_MISSING_CAPABILITY: Final = -32021
_STATUSES: Final = {
    **dict.fromkeys((_HEADER_MISMATCH, _MISSING_CAPABILITY, UNSUPPORTED_VERSION), 400),
    METHOD_NOT_FOUND: 404,
}
"""Under the stateless revision, whoever gives the error."""
_MALFORMED: Final = (PARSE_ERROR, INVALID_REQUEST, UNSUPPORTED_VERSION, _HEADER_MISMATCH)

_PROMPT_SECONDS: Final = 0.05
_STATUS_SECONDS: Final = 1.0
"""Under the stateless revision an error has a status, which a stream that has begun cannot send."""


def check_envelope(request: Request, message: Message) -> None:
    """A stateless request has a whole `_meta`, and headers that mirror its body."""
    stated, header = stated_version(message), request.headers.get(VERSION_HEADER)
    is_stateless = stated is not None or header == STATELESS_REVISION
    if not (is_stateless and "method" in message and "id" in message):
        return
    if not (isinstance(stated, str) and isinstance(meta_of(message).get(CAPABILITIES_KEY), dict)):
        problem = f"params._meta must have {VERSION_KEY} and {CAPABILITIES_KEY}"
        raise Fault(INVALID_PARAMS, problem, code="bad_meta")
    for key, value in (mirrored_headers(message) | {VERSION_HEADER: stated}).items():
        given = request.headers.getlist(key)
        if list(map(decoded_header, given)) != [decoded_header(value)]:
            problem = "does not match the body" if given else "is missing"
            raise Fault(_HEADER_MISMATCH, f"the header {key} {problem}", code="header_mismatch")
    if message["method"] == "initialize":
        raise Fault(METHOD_NOT_FOUND, "stateless MCP has no initialize", code="unknown_method")


def check_header(request: Request, message: Message, revision: str, *, assumed: str = "") -> None:
    """The version header must name the revision. Without one, `assumed` counts if it is given."""
    if request.headers.get(VERSION_HEADER, assumed or revision) != revision:
        raise unsupported(message, revision)


async def answered(
    request: Request, message: Message, replies: Replies | None, new_session: str | None = None
) -> Response:
    if replies is None:
        return Response(status_code=202)
    accepted = request.headers.get("accept", "")
    if new_session or EVENT_STREAM not in accepted:
        reply = await _last(replies)
        named = {SESSION_HEADER: new_session} if new_session else None
        return json_response(reply, _status(message, reply), named)
    if "application/json" not in accepted:
        return EventStream(replies)
    seconds = _PROMPT_SECONDS if stated_version(message) is None else _STATUS_SECONDS
    return JsonOrEventStream(replies, seconds, lambda reply: _status(message, reply))


def refused(message: Message, error: Error) -> Response:
    """A denied request gets HTTP 200, since clients read a JSON-RPC error only then."""
    reply = refusal(message, error)
    if isinstance(error, Fault) and (error.rpc_code in _MALFORMED or error.code == "bad_meta"):
        return json_response(reply, 400)
    if "method" in message and "id" in message:
        return json_response(reply, _status(message, reply))
    return json_response(reply, 503 if isinstance(error, Unavailable) else 403)


def no_session() -> Denied:
    """To be sent with HTTP 404."""
    return Denied("no such session is open: initialize a new one", code="no_session")


def is_standing(message: Message) -> bool:
    """Whether the request opens a stream that has no end of its own."""
    return message.get("method") == "subscriptions/listen"


def _status(request: Message, reply: Message) -> int:
    code = reply.get("error", {}).get("code")
    is_stateless = stated_version(request) is not None
    return _STATUSES.get(code, 200) if is_stateless and isinstance(code, int) else 200


async def _last(replies: Replies) -> Message:
    last = failure(None, Unavailable("the request was cancelled", code="cancelled"))
    async with contextlib.aclosing(replies):
        async for message in replies:
            last = last if "method" in message else message
    return last
