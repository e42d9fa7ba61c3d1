"""The one HTTP client and the one MCP client, for describing a server and for calling it.

Each name loads its module on first use, so that `mcp wrap` starts without the HTTP library.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports

if TYPE_CHECKING:
    from capneg._upstream.describe import CARD_PATHS, describe_command, describe_url, fetch_json
    from capneg._upstream.errors import (
        BrokeOff,
        ErrorAnswer,
        ExchangeFailed,
        NoReply,
        Unreachable,
        Unusable,
        UpstreamError,
        for_operator,
    )
    from capneg._upstream.http import EVENT_STREAM, HttpClient, HttpResponse, shown
    from capneg._upstream.jsonrpc import (
        DENIED,
        INTERNAL_ERROR,
        INVALID_PARAMS,
        INVALID_REQUEST,
        MAX_MESSAGE_BYTES,
        METHOD_NOT_FOUND,
        PARSE_ERROR,
        Fault,
        Id,
        Message,
        encode,
        exact_form,
        failure,
        is_id,
        read_leniently,
        read_message,
        refuse_lookalikes,
        result,
    )
    from capneg._upstream.mcp.client import (
        INITIALIZED,
        Mailbox,
        McpClient,
        PendingRequest,
        reply_for,
    )
    from capneg._upstream.mcp.http import HttpUpstream, StreamableHttpTransport
    from capneg._upstream.mcp.http_session import Destination
    from capneg._upstream.mcp.messages import (
        CAPABILITIES_KEY,
        SESSION_HEADER,
        VERSION_HEADER,
        VERSION_KEY,
        decoded_header,
        meta_of,
        mirrored_arguments,
        mirrored_headers,
        stated_version,
    )
    from capneg._upstream.mcp.probe import MADE_UP_REVISION, patience_after
    from capneg._upstream.mcp.server import McpUpstream
    from capneg._upstream.mcp.stdio import CommandUpstream
    from capneg._upstream.mcp.task_routes import TaskRoutes, task_in
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._upstream.describe": [
                "CARD_PATHS",
                "describe_command",
                "describe_url",
                "fetch_json",
            ],
            "capneg._upstream.errors": [
                "BrokeOff",
                "ErrorAnswer",
                "ExchangeFailed",
                "NoReply",
                "Unreachable",
                "Unusable",
                "UpstreamError",
                "for_operator",
            ],
            "capneg._upstream.http": ["EVENT_STREAM", "HttpClient", "HttpResponse", "shown"],
            "capneg._upstream.jsonrpc": [
                "DENIED",
                "Fault",
                "INTERNAL_ERROR",
                "INVALID_PARAMS",
                "INVALID_REQUEST",
                "Id",
                "MAX_MESSAGE_BYTES",
                "METHOD_NOT_FOUND",
                "Message",
                "PARSE_ERROR",
                "encode",
                "exact_form",
                "failure",
                "is_id",
                "read_leniently",
                "read_message",
                "refuse_lookalikes",
                "result",
            ],
            "capneg._upstream.mcp.client": [
                "INITIALIZED",
                "Mailbox",
                "McpClient",
                "PendingRequest",
                "reply_for",
            ],
            "capneg._upstream.mcp.http": ["HttpUpstream", "StreamableHttpTransport"],
            "capneg._upstream.mcp.messages": [
                "CAPABILITIES_KEY",
                "SESSION_HEADER",
                "VERSION_HEADER",
                "VERSION_KEY",
                "decoded_header",
                "meta_of",
                "mirrored_arguments",
                "mirrored_headers",
                "stated_version",
            ],
            "capneg._upstream.mcp.probe": ["MADE_UP_REVISION", "patience_after"],
            "capneg._upstream.mcp.server": ["McpUpstream"],
            "capneg._upstream.mcp.stdio": ["CommandUpstream"],
            "capneg._upstream.mcp.task_routes": ["TaskRoutes", "task_in"],
            "capneg._upstream.mcp.http_session": ["Destination"],
        },
    )

__all__ = [
    "CAPABILITIES_KEY",
    "CARD_PATHS",
    "DENIED",
    "EVENT_STREAM",
    "INITIALIZED",
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "INVALID_REQUEST",
    "MADE_UP_REVISION",
    "MAX_MESSAGE_BYTES",
    "METHOD_NOT_FOUND",
    "PARSE_ERROR",
    "SESSION_HEADER",
    "VERSION_HEADER",
    "VERSION_KEY",
    "BrokeOff",
    "CommandUpstream",
    "Destination",
    "ErrorAnswer",
    "ExchangeFailed",
    "Fault",
    "HttpClient",
    "HttpResponse",
    "HttpUpstream",
    "Id",
    "Mailbox",
    "McpClient",
    "McpUpstream",
    "Message",
    "NoReply",
    "PendingRequest",
    "StreamableHttpTransport",
    "TaskRoutes",
    "Unreachable",
    "Unusable",
    "UpstreamError",
    "decoded_header",
    "describe_command",
    "describe_url",
    "encode",
    "exact_form",
    "failure",
    "fetch_json",
    "for_operator",
    "is_id",
    "meta_of",
    "mirrored_arguments",
    "mirrored_headers",
    "patience_after",
    "read_leniently",
    "read_message",
    "refuse_lookalikes",
    "reply_for",
    "result",
    "shown",
    "stated_version",
    "task_in",
]
