"""JSON-RPC, read so that what is checked is what is forwarded.

A message is parsed once and written anew, and one that two parsers could read differently is
refused.
"""

import json
import math
from collections.abc import Collection
from typing import Any, Final

import msgspec

from capneg._readers import MAX_DEPTH, check_depth, unique_keys
from capneg_schemas.errors import Denied, Error, Unavailable

Message = dict[str, Any]
Id = str | int

MAX_MESSAGE_BYTES: Final = 32 * 1024 * 1024

PARSE_ERROR: Final = -32700
INVALID_REQUEST: Final = -32600
METHOD_NOT_FOUND: Final = -32601
INVALID_PARAMS: Final = -32602
INTERNAL_ERROR: Final = -32603
DENIED: Final = 403
"""capneg's own error code. MCP and A2A keep -32768 to -32000 for themselves."""

_TOO_DEEP: Final = f"nested more than {MAX_DEPTH} levels deep"
_MEMBERS: Final = ("jsonrpc", "id", "method", "params", "result", "error")
_COMPACT: Final = json.JSONEncoder(separators=(",", ":"))


class Fault(Denied):
    """A refusal for which the protocol has an error of its own."""

    def __init__(self, rpc_code: int, message: str, *, code: str, data: Message | None = None):
        super().__init__(message, code=code)
        self.rpc_code = rpc_code
        self.data = data or {}
        self.request_id: Id | None = None
        """That of a malformed request, if it can be told, so that its sender does not wait."""


def read_message(data: bytes) -> Message:
    """One request, notification or response from a client, with only the members of its kind."""
    try:
        return _read_strictly(data)
    except Fault as fault:
        if data.lstrip().startswith(b"{"):
            for message in read_leniently(data):
                if "method" in message and is_id(message.get("id")):
                    fault.request_id = message["id"]
        raise


def _read_strictly(data: bytes) -> Message:
    try:
        text = data.decode()
        value = json.loads(
            text, object_pairs_hook=unique_keys, parse_float=_finite, parse_constant=_finite
        )
        if _may_be_deep(text):
            check_depth(value)
    except RecursionError:
        raise Fault(PARSE_ERROR, f"the message is {_TOO_DEEP}", code="bad_json") from None
    except ValueError as error:
        raise Fault(PARSE_ERROR, f"not valid JSON: {str(error)[:100]}", code="bad_json") from None
    if isinstance(value, list):
        raise Fault(INVALID_REQUEST, "batches are refused: send one message", code="batch")
    if not isinstance(value, dict) or value.get("jsonrpc") != "2.0":
        raise _invalid("it is not JSON-RPC 2.0")
    if "id" in value and not is_id(value["id"]):
        raise _invalid("its id is neither text nor a whole number")
    if sum(key in value for key in ("method", "result", "error")) != 1:
        raise _invalid("it needs exactly one of method, result and error")
    if value.get("params") is None or "method" not in value:
        value.pop("params", None)
    if not (isinstance(value.get("method", ""), str) and isinstance(value.get("params", {}), dict)):
        raise _invalid("its method is not text, or its params are not an object")
    return {key: value[key] for key in _MEMBERS if key in value}


def read_leniently(data: bytes | str) -> list[Message]:
    """A server's messages, with only JSON-RPC's members. A log line gives none."""
    text = data if isinstance(data, str) else data.decode(errors="replace").removeprefix("\ufeff")
    try:
        value = _parse(text)
    except (ValueError, RecursionError):
        return []
    messages = [
        {"jsonrpc": "2.0"} | {key: each[key] for key in _MEMBERS[1:] if key in each}
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, dict) and ("jsonrpc" in each or each.keys() >= {"id", "result"})
    ]
    return list(map(_shallow, messages)) if _may_be_deep(text) else messages


def encode(message: object) -> bytes:
    return _COMPACT.encode(message).encode()


def is_id(value: object) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool)


def refuse_lookalikes(members: Collection[str], checked: Collection[str]) -> None:
    """Some parsers ignore case, and would take `Name` for the `name` that is checked."""
    folded = {key.casefold() for key in checked}
    for key in members:
        if key not in checked and key.casefold() in folded:
            problem = f"the key {key[:80]!r} differs from a known one only in its case"
            raise Fault(INVALID_PARAMS, problem, code="bad_params")


def result(request_id: Id | None, value: Message) -> Message:
    return {"jsonrpc": "2.0", "id": request_id, "result": value}


def failure(request_id: Id | None, error: Error) -> Message:
    """The error's stable code travels as `data.capneg`."""
    number, data = DENIED, {}
    if isinstance(error, Fault):
        number, data = error.rpc_code, error.data
    elif isinstance(error, Unavailable):
        number = INTERNAL_ERROR
    details = {"code": number, "message": f"capneg: {error}", "data": data | {"capneg": error.code}}
    return {"jsonrpc": "2.0", "id": request_id, "error": details}


def _parse(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:
        # Slower, but it takes NaN and half a surrogate pair, as some servers write them.
        return json.loads(text)


def _may_be_deep(text: str) -> bool:
    """Each level takes a bracket, and counting those is far quicker than a walk."""
    return text.count("{") + text.count("[") > MAX_DEPTH


def _shallow(message: Message) -> Message:
    """A message too deep to encode loses its content. A reply becomes an error for its request."""
    try:
        check_depth(message)
    except RecursionError:
        if "method" in message:
            return {k: v for k, v in message.items() if not isinstance(v, dict | list)}
        problem = Unavailable(f"the reply is {_TOO_DEEP}", code="upstream")
        return failure(message["id"] if is_id(message.get("id")) else None, problem)
    return message


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number


def _invalid(cause: str) -> Fault:
    return Fault(INVALID_REQUEST, f"the message is malformed: {cause}", code="bad_message")
