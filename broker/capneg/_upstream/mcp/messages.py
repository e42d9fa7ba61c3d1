"""What an MCP message states in its `_meta`, and the HTTP headers that mirror it.

The headers are made from the body. A gateway never decides anything by them.
"""

import base64
import contextlib
import re
from collections.abc import Iterator
from typing import Any, Final

from capneg._readers import META
from capneg._upstream.jsonrpc import Message

VERSION_KEY: Final = f"{META}protocolVersion"
CAPABILITIES_KEY: Final = f"{META}clientCapabilities"
SESSION_HEADER: Final = "mcp-session-id"
VERSION_HEADER: Final = "mcp-protocol-version"

_NAMED_BY: Final = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_PLAIN: Final = re.compile(r"(?!=\?base64\?)(?:[!-~](?:[ -~]*[!-~])?)?")
_ENCODED: Final = re.compile(r"=\?base64\?(.*)\?=")
_TOKEN: Final = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def meta_of(message: Message) -> Message:
    params = message.get("params")
    meta = params.get("_meta") if isinstance(params, dict) else None
    return meta if isinstance(meta, dict) else {}


def stated_version(message: Message) -> Any:
    """The revision that a stateless request says it speaks. None for any other message."""
    return meta_of(message).get(VERSION_KEY)


def mirrored_headers(message: Message) -> dict[str, str]:
    method, params = message["method"], message.get("params", {})
    name = params.get("taskId" if method.startswith("tasks/") else _NAMED_BY.get(method))
    named = {"mcp-name": _value(name)} if isinstance(name, str) else {}
    return {"mcp-method": _value(method)} | named


def mirrored_arguments(schema: object, arguments: object) -> Iterator[tuple[str, str]]:
    """The headers for the arguments that a tool's input schema marks with `x-mcp-header`."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not (isinstance(properties, dict) and isinstance(arguments, dict)):
        return
    for key in properties.keys() & arguments.keys():
        inner, value = properties[key], arguments[key]
        name = inner.get("x-mcp-header") if isinstance(inner, dict) else None
        if (
            isinstance(name, str)
            and _TOKEN.fullmatch(name)
            and isinstance(value, str | int | float)
        ):
            text = str(value).lower() if isinstance(value, bool) else str(value)
            yield f"mcp-param-{name}", _value(text)
        yield from mirrored_arguments(inner, value)


def decoded_header(value: str) -> bytes:
    """Any value may be sent in base64, and one that is no plain text must be."""
    if encoded := _ENCODED.fullmatch(value):
        with contextlib.suppress(ValueError):
            return base64.b64decode(encoded[1], validate=True)
    return value.encode(errors="replace")


def _value(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="
