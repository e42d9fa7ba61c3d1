"""What A2A 0.3 and 1.0 call each thing, and how a request says which of them it speaks."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request

from capneg._upstream import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Fault,
    Id,
    Message,
    encode,
    failure,
)
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Error

PROTOCOL: Final = "a2a"
BINDING: Final = "JSONRPC"
CURRENT: Final = "1.0"
LEGACY: Final = "0.3"
VERSIONS: Final = (CURRENT, LEGACY)

STREAMING: Final = "streaming"
PUSH: Final = "pushNotifications"
EXTENDED_CARD: Final = "extendedAgentCard"

TASK_NOT_FOUND: Final = -32001
TASK_NOT_CANCELABLE: Final = -32002
PUSH_UNSUPPORTED: Final = -32003
OPERATION_UNSUPPORTED: Final = -32004
CONTENT_TYPE_UNSUPPORTED: Final = -32005
NO_EXTENDED_CARD: Final = -32007
EXTENSION_REQUIRED: Final = -32008
VERSION_UNSUPPORTED: Final = -32009

_ERROR_INFO: Final = "type.googleapis.com/google.rpc.ErrorInfo"
_REASONS: Final = {
    TASK_NOT_FOUND: "TASK_NOT_FOUND",
    PUSH_UNSUPPORTED: "PUSH_NOTIFICATION_NOT_SUPPORTED",
    OPERATION_UNSUPPORTED: "UNSUPPORTED_OPERATION",
    CONTENT_TYPE_UNSUPPORTED: "CONTENT_TYPE_NOT_SUPPORTED",
    NO_EXTENDED_CARD: "EXTENDED_AGENT_CARD_NOT_CONFIGURED",
    EXTENSION_REQUIRED: "EXTENSION_SUPPORT_REQUIRED",
    VERSION_UNSUPPORTED: "VERSION_NOT_SUPPORTED",
    INVALID_REQUEST: "INVALID_REQUEST",
    METHOD_NOT_FOUND: "METHOD_NOT_FOUND",
    INVALID_PARAMS: "INVALID_PARAMS",
    INTERNAL_ERROR: "INTERNAL_ERROR",
}

EXTENSION_HEADERS: Final = ("a2a-extensions", "x-a2a-extensions")
FORWARDED_HEADER: Final = "capneg-forwarded"
"""`no` on a refusal of which the agent has received nothing, so that a retry is safe."""
CAN_MOVE_HEADER: Final = "capneg-can-move"
"""On a call whose sender will try other replicas, so that one that is stopping may refuse it."""
_VERSION_HEADER: Final = "a2a-version"

Shape = Mapping[str, Any]
"""An object's members. Each is `str`, a shape, a list of one of those, or `object` if unchecked."""


class Method(NamedTuple):
    """`task_key` is the member that must name a task."""

    action: Literal["send", "list", "card", "task", "hook"]
    shape: Shape
    feature: str | None = None
    task_key: str | None = None


def _send(part: Shape, configuration: Shape) -> Shape:
    message = {
        **dict.fromkeys(("kind", "messageId", "role", "metadata"), object),
        "taskId": str,
        "contextId": str,
        "referenceTaskIds": [str],
        "extensions": [str],
        "parts": [{"kind": str, "text": str, "data": object, "metadata": object, **part}],
    }
    common = {"acceptedOutputModes": [str], "historyLength": object}
    return {"message": message, "configuration": {**common, **configuration}, "metadata": object}


_HOOK: Final = {"id": str, "url": str, "token": str, "authentication": object}
_PAGE: Final = {"pageSize": object, "pageToken": str}

_OLD_TASK: Final = {"id": str, "metadata": object}
_OLD_HOOK_ID: Final = _OLD_TASK | {"pushNotificationConfigId": str}
_OLD_SEND: Final = _send(
    {"file": {"bytes": str, "uri": str, "mimeType": str, "name": str}},
    {"pushNotificationConfig": _HOOK, "blocking": object},
)

_TASK: Final = {"tenant": str, "id": str}
_TASK_HOOK: Final = _HOOK | {"tenant": str, "taskId": str}
_HOOK_ID: Final = _TASK | {"taskId": str}
_SEND: Final = {
    "tenant": str,
    **_send(
        {"raw": str, "url": str, "mediaType": str, "filename": str},
        {"taskPushNotificationConfig": _TASK_HOOK, "returnImmediately": object},
    ),
}
_FILTERS: Final = ("status", "historyLength", "statusTimestampAfter", "includeArtifacts")

METHODS: Final[Mapping[str, Mapping[str, Method]]] = {
    CURRENT: {
        "SendMessage": Method("send", _SEND),
        "SendStreamingMessage": Method("send", _SEND, STREAMING),
        "GetTask": Method("task", _TASK | {"historyLength": object}, None, "id"),
        "CancelTask": Method("task", _TASK | {"metadata": object}, None, "id"),
        "SubscribeToTask": Method("task", _TASK, STREAMING, "id"),
        "ListTasks": Method(
            "list", {"tenant": str, "contextId": str, **_PAGE, **dict.fromkeys(_FILTERS, object)}
        ),
        "CreateTaskPushNotificationConfig": Method("hook", _TASK_HOOK, PUSH, "taskId"),
        "GetTaskPushNotificationConfig": Method("task", _HOOK_ID, PUSH, "taskId"),
        "DeleteTaskPushNotificationConfig": Method("task", _HOOK_ID, PUSH, "taskId"),
        "ListTaskPushNotificationConfigs": Method(
            "task", {"tenant": str, "taskId": str, **_PAGE}, PUSH, "taskId"
        ),
        "GetExtendedAgentCard": Method("card", {"tenant": str}, EXTENDED_CARD),
    },
    LEGACY: {
        "message/send": Method("send", _OLD_SEND),
        "message/stream": Method("send", _OLD_SEND, STREAMING),
        "tasks/get": Method("task", _OLD_TASK | {"historyLength": object}, None, "id"),
        "tasks/cancel": Method("task", _OLD_TASK, None, "id"),
        "tasks/resubscribe": Method("task", _OLD_TASK, STREAMING, "id"),
        "tasks/pushNotificationConfig/set": Method(
            "hook", {"taskId": str, "pushNotificationConfig": _HOOK}, PUSH, "taskId"
        ),
        "tasks/pushNotificationConfig/get": Method("task", _OLD_HOOK_ID, PUSH, "id"),
        "tasks/pushNotificationConfig/delete": Method("task", _OLD_HOOK_ID, PUSH, "id"),
        "tasks/pushNotificationConfig/list": Method("task", _OLD_TASK, PUSH, "id"),
        "agent/getAuthenticatedExtendedCard": Method("card", {}, EXTENDED_CARD),
    },
}
READING_METHODS: Final = frozenset(
    name
    for methods in METHODS.values()
    for name in methods
    if re.search("^(Get|List|Subscribe)|/(get|list|resubscribe)", name)
)
CARD_METHODS: Final = {
    version: name
    for version, methods in METHODS.items()
    for name, method in methods.items()
    if method.action == "card"
}

Action = Literal["get", "subscribe", "cancel", "list_webhooks", "delete_webhook"]
"""What a gateway itself asks about a task."""

_OWN_METHODS: Final[Mapping[Action, tuple[str, str]]] = {
    "get": ("GetTask", "tasks/get"),
    "subscribe": ("SubscribeToTask", "tasks/resubscribe"),
    "cancel": ("CancelTask", "tasks/cancel"),
    "list_webhooks": ("ListTaskPushNotificationConfigs", "tasks/pushNotificationConfig/list"),
    "delete_webhook": ("DeleteTaskPushNotificationConfig", "tasks/pushNotificationConfig/delete"),
}


def own_request(version: str, action: Action, task: str, **params: object) -> bytes:
    """Params that are None are left out. `webhook` is the id of one."""
    name = _OWN_METHODS[action][VERSIONS.index(version)]
    params["id" if version == CURRENT else "pushNotificationConfigId"] = params.pop("webhook", None)
    params[METHODS[version][name].task_key or "id"] = task
    return request_body(name, params)


def request_body(method: str, params: Mapping[str, object]) -> bytes:
    stated = {key: value for key, value in params.items() if value is not None}
    return encode({"jsonrpc": "2.0", "id": 0, "method": method, "params": stated})


def error_reply(request_id: Id | None, error: Error, version: str) -> Message:
    """In 1.0 `data` is a list of typed details, so the stable code goes in an ErrorInfo."""
    reply = failure(request_id, error)
    if version == CURRENT:
        details = reply["error"]
        reason = _REASONS.get(details["code"])
        info = {
            "@type": _ERROR_INFO,
            "reason": reason or error.code.upper(),
            "domain": "a2a-protocol.org" if reason else "capneg",
            "metadata": details["data"],
        }
        details["data"] = [info]
    return reply


def stable_code(reply: Message) -> object:
    """That of an `error_reply` in either version. None for any other reply."""
    match reply:
        case {"error": {"data": {"capneg": code} | [{"metadata": {"capneg": code}}]}}:
            return code
    return None


def dialect_of(version: str) -> str | None:
    """`1.0` or `0.3`, whatever the patch number. None for any other version."""
    found = re.fullmatch(r"(1\.0|0\.3)(?:\.[0-9]{1,4})?", version)
    return found[1] if found else None


def agreed_dialect(agreed: Agreement) -> str | None:
    protocol = agreed.protocol
    if protocol and protocol.name == PROTOCOL and agreed.options.get("transport") == BINDING:
        return dialect_of(protocol.version)
    return None


def read_version(request: Request) -> str:
    """From the header or the query. To state none is to speak 0.3."""
    asked = (v for key, v in request.query_params.multi_items() if key.lower() == _VERSION_HEADER)
    stated = {each.strip() for each in (*request.headers.getlist(_VERSION_HEADER), *asked)}
    version, *others = {dialect_of(each or LEGACY) for each in stated} or {LEGACY}
    if version is None or others:
        named = " and ".join(sorted(stated))[:80]
        raise wrong_version(f"A2A-Version must be either 1.0 or 0.3, not {named!r}")
    return version


def version_for_errors(request: Request) -> str:
    """A client that states an unknown version is newer than 0.3."""
    try:
        return read_version(request)
    except Fault:
        return CURRENT


def wrong_version(problem: str) -> Fault:
    return Fault(VERSION_UNSUPPORTED, problem, code="wrong_version")


def read_extensions(headers: Headers) -> list[str]:
    """Under both names, since a server may read either in either version."""
    listed = ",".join(value for name in EXTENSION_HEADERS for value in headers.getlist(name))
    uris = list(dict.fromkeys(filter(None, (uri.strip(" \t") for uri in listed.split(",")))))
    if not all(uri.isascii() and uri.isprintable() for uri in uris):
        raise Fault(INVALID_REQUEST, "an extension's URI is not ASCII", code="bad_message")
    return uris


def headers_for(version: str, extensions: Sequence[str], *, streams: bool) -> dict[str, str]:
    names = EXTENSION_HEADERS if version == LEGACY else EXTENSION_HEADERS[:1]
    return {
        _VERSION_HEADER: version,
        "accept": "text/event-stream" if streams else "application/json",
        **dict.fromkeys(names if extensions else (), ",".join(extensions)),
    }
