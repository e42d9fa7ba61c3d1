"""JSON-RPC, read so that what is checked is what is forwarded.

A message is parsed once and written anew, and one that two parsers could read differently is
refused.
"""

import json
import marshal
import math
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, Final, NamedTuple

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

TOO_LARGE: Final = f"larger than {MAX_MESSAGE_BYTES >> 20} MiB"

_TOO_DEEP: Final = f"nested more than {MAX_DEPTH} levels deep"
_MEMBERS: Final = ("jsonrpc", "id", "method", "params", "result", "error")
_COMPACT: Final = json.JSONEncoder(separators=(",", ":"))
_NOT_JSON: Final = {"NaN": None, "Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}

_EDGE: Final = 4096
"""How much is kept of each end of a message that is too large."""
_SCALAR_MEMBER: Final = r'\s*"\w+"\s*:\s*(?:"(?:[^"\\]|\\.)*"|[-+.\w]+)\s*'
_FIRST_MEMBERS: Final = re.compile(rf"\s*\{{((?:{_SCALAR_MEMBER},)*)")
_LAST_MEMBERS: Final = re.compile(rf"(?:,{_SCALAR_MEMBER})+\}}\s*\Z")


class Fault(Denied):
    """A refusal for which the protocol has an error of its own."""

    def __init__(self, rpc_code: int, message: str, *, code: str, data: Message | None = None):
        super().__init__(message, code=code)
        self.rpc_code = rpc_code
        self.data = data or {}
        self.request_id: Id | None = None
        """That of a malformed request, if it can be told, so that its sender does not wait."""


class Frame(NamedTuple):
    """A line or an event. One that `is_clipped` was too large, and has lost its middle."""

    data: bytes
    is_clipped: bool


class Framer:
    """Cuts a stream at a separator of one or two bytes, and holds no more than one message."""

    def __init__(self, separator: re.Pattern[bytes]) -> None:
        self._separator = separator
        self._unread = bytearray()
        self.is_clipping = False

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        searched = max(0, len(self._unread) - 1)
        self._unread += chunk
        while end := self._separator.search(self._unread, searched):
            data, searched = bytes(self._unread[: end.start()]), 0
            del self._unread[: end.end()]
            is_clipped, self.is_clipping = self.is_clipping, False
            yield Frame(data, is_clipped or len(data) > MAX_MESSAGE_BYTES)
        if self.is_clipping or len(self._unread) > MAX_MESSAGE_BYTES:
            self.is_clipping = True
            del self._unread[_EDGE:-_EDGE]

    def rest(self) -> Frame:
        """What follows the last separator."""
        return Frame(bytes(self._unread), self.is_clipping)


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


def read_leniently(data: bytes | str, *, is_clipped: bool = False) -> list[Message]:
    """A server's messages, with only JSON-RPC's members. A log line gives none.

    One that is too large or too deep loses its content, and a reply becomes an error for its id.
    """
    text = data if isinstance(data, str) else data.decode(errors="replace").removeprefix("\ufeff")
    if is_clipped:
        return _salvaged(text, TOO_LARGE)
    try:
        value = _parse(text)
    except json.JSONDecodeError:
        return []
    except ValueError:
        return _salvaged(text, "unreadable: a number has too many digits")
    except RecursionError:
        return _salvaged(text, _TOO_DEEP)
    messages = [
        _members_of(each)
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, dict) and ("jsonrpc" in each or each.keys() >= {"id", "result"})
    ]
    return list(map(_shallow, messages)) if _may_be_deep(text) else messages


def encode(message: object) -> bytes:
    return _COMPACT.encode(message).encode()


def exact_form(value: Any) -> bytes:
    """Equal just for equal JSON, which `==` is not: to Python, 1 is true. It is about as long as
    the JSON, and far quicker to make. It is only compared, and never read."""
    # Later versions also write down which objects are shared.
    return marshal.dumps(value, 2)


def is_id(value: object) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool)


def id_text(value: object) -> str | None:
    """An id in the form that a reply is matched by. A careless server makes 7 "7" or 7.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if is_id(value) else None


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
        # Slower, but it takes what some servers write: half a surrogate pair, a raw tab, NaN.
        return json.loads(text, strict=False, parse_constant=_NOT_JSON.get, parse_float=_clamped)


def _clamped(text: str) -> float:
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _members_of(value: Message) -> Message:
    """Some servers write every member, with null for those that the message does not have."""
    nullable = ("id", "result") if value.get("method") is None else ()
    present = (k for k in _MEMBERS[1:] if k in value and (value[k] is not None or k in nullable))
    return {"jsonrpc": "2.0"} | {key: value[key] for key in present}


def _salvaged(text: str, problem: str) -> list[Message]:
    """A message has one member that can be large, so its id is near one of its ends."""
    if not (first := _FIRST_MEMBERS.match(text[:_EDGE])):
        return []
    last = _LAST_MEMBERS.search(text[-_EDGE:])
    try:
        members = json.loads(f'{{{first[1]}"jsonrpc":"2.0"{last[0] if last else "}"}')
    except ValueError:
        return []
    is_message = "method" in members or "id" in members
    return [_emptied(_members_of(members), problem)] if is_message else []


def _may_be_deep(text: str) -> bool:
    """Each level takes a bracket, and counting those is far quicker than a walk."""
    return text.count("{") + text.count("[") > MAX_DEPTH


def _shallow(message: Message) -> Message:
    if isinstance(found := message.get("result"), dict) and isinstance(found.get("tools"), list):
        # One tool that is too deep must not cost the others. It lies three levels down.
        found["tools"] = [each if _fits([[[each]]]) else None for each in found["tools"]]
    return message if _fits(message) else _emptied(message, _TOO_DEEP)


def _fits(value: object) -> bool:
    try:
        check_depth(value)
    except RecursionError:
        return False
    return True


def _emptied(message: Message, problem: str) -> Message:
    if "method" in message:
        return {k: v for k, v in message.items() if not isinstance(v, dict | list)}
    error = Unavailable(f"the reply is {problem}", code="upstream")
    return failure(message["id"] if is_id(message.get("id")) else None, error)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number


def _invalid(cause: str) -> Fault:
    return Fault(INVALID_REQUEST, f"the message is malformed: {cause}", code="bad_message")
