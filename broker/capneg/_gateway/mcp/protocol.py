"""MCP's rules as the gateways apply them: features, revisions, and the form of a refusal.

Each method that may pass is listed with the features that it needs. What is not listed is refused.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Final

from capneg._gateway.requests import restrict_protocol
from capneg._readers import (
    HANDSHAKE_REVISIONS,
    META,
    OLDEST_REVISION,
    STATELESS_REVISION,
    features_of,
)
from capneg._upstream import (
    CAPABILITIES_KEY,
    INVALID_PARAMS,
    Fault,
    Message,
    failure,
    meta_of,
    result,
    stated_version,
)
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Request
from capneg_schemas.errors import Denied, Error, Unavailable

Table = Mapping[str, tuple[str, ...]]
Replies = AsyncGenerator[Message, None]
"""What belongs to one request. The last is its reply, unless the client has cancelled it."""

CLIENT_FEATURES: Final = (
    "elicitation",
    "elicitation.url",
    "roots",
    "sampling",
    "sampling.context",
    "sampling.tools",
)
"""What a client may do for a server. No server declares these, so a gateway offers them all."""

TASKS_EXTENSION: Final = f"extension:{META}tasks"
SKILLS: Final = (f"extension:{META}skills", "resources")
SUBSCRIBE: Final = ("resources", "resources.subscribe")

DENIED_KEY: Final = "capneg/denied"
WORDINGS_KEY: Final = "capneg/wordings"
"""In the `_meta` of `tools/list`, it asks for the definitions as they are pinned, not narrowed.
Each then has under this key the lists of digests of which its pin may be the digest."""
PENDING_KEY: Final = "capneg/pending"
"""In the `_meta` of a listing, if the lease's next grant is likely to show more of it."""
WITHHELD_KEY: Final = "capneg/withheld"
"""In the `_meta` of a listing: the schema of each tool that the grant's rules do not fit."""
TOOLS_CHANGED: Final = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}

_GROUPS: Final = {"extensions": "extension", "experimental": "experimental"}
_PARTS_OF_THEIR_FEATURE: Final = ("listChanged", "form", "requests")

_ALWAYS: Final[Table] = {
    "tools/list": (),
    "tools/call": (),
    "resources/list": ("resources",),
    "resources/templates/list": ("resources",),
    "resources/read": ("resources",),
    "prompts/list": ("prompts",),
    "prompts/get": ("prompts",),
    "completion/complete": ("completions",),
    **dict.fromkeys(("skills/list", "skills/get", "resources/directory/read"), SKILLS),
}
_WITH_HANDSHAKE: Final[Table] = {
    **_ALWAYS,
    "initialize": (),
    "ping": (),
    "logging/setLevel": ("logging",),
    "resources/subscribe": SUBSCRIBE,
    "resources/unsubscribe": SUBSCRIBE,
    "tasks/get": ("tasks",),
    "tasks/result": ("tasks",),
    "tasks/list": ("tasks", "tasks.list"),
    "tasks/cancel": ("tasks", "tasks.cancel"),
}
_CLIENT_REQUESTS: Final[Mapping[str, Table]] = {
    # This revision has completions, but no capability for them.
    OLDEST_REVISION: {**_WITH_HANDSHAKE, "completion/complete": ()},
    STATELESS_REVISION: {
        **_ALWAYS,
        "server/discover": (),
        "subscriptions/listen": (),
        **dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), (TASKS_EXTENSION,)),
    },
}
_CLIENT_NOTIFICATIONS: Final[Table] = {
    "notifications/initialized": (),
    "notifications/progress": (),
    "notifications/roots/list_changed": ("roots",),
}
SERVER_REQUESTS: Final[Table] = {
    "roots/list": ("roots",),
    "sampling/createMessage": ("sampling",),
    "elicitation/create": ("elicitation",),
}
SERVER_NOTIFICATIONS: Final[Table] = {
    "notifications/cancelled": (),
    "notifications/progress": (),
    "notifications/subscriptions/acknowledged": (),
    "notifications/tools/list_changed": (),
    "notifications/message": ("logging",),
    "notifications/prompts/list_changed": ("prompts",),
    "notifications/resources/list_changed": ("resources",),
    "notifications/resources/updated": SUBSCRIBE,
    "notifications/elicitation/complete": ("elicitation", "elicitation.url"),
    "notifications/tasks/status": ("tasks",),
    "notifications/tasks": (TASKS_EXTENSION,),
}
TOPICS: Final[Table] = {
    "toolsListChanged": (),
    "promptsListChanged": ("prompts",),
    "resourcesListChanged": ("resources",),
    "resourceSubscriptions": SUBSCRIBE,
    "taskIds": (TASKS_EXTENSION,),
}
"""What `subscriptions/listen` can ask for."""

REVISIONS: Final = (STATELESS_REVISION, *HANDSHAKE_REVISIONS)
UNSUPPORTED_VERSION: Final = -32022
STDIO: Final = "stdio"
STREAMABLE_HTTP: Final = "streamable-http"


def client_methods(message: Message, revision: str) -> Table:
    if "id" not in message:
        return _CLIENT_NOTIFICATIONS
    return _CLIENT_REQUESTS.get(revision, _WITH_HANDSHAKE)


def implied_client_features(params: object) -> Iterator[str]:
    """What a server's request to its client needs, beyond the feature of its method."""
    if isinstance(params, dict):
        if params.get("mode") not in (None, "form"):
            yield "elicitation.url"
        if params.get("tools") or params.get("toolChoice"):
            yield "sampling.tools"
        if params.get("includeContext") not in (None, "none"):
            yield "sampling.context"


def narrowed(capabilities: object, is_granted: Callable[[str], bool]) -> Message:
    """Either side's capabilities, less what is not granted. Tools are granted one by one."""
    kept: Message = {}
    for name, details in capabilities.items() if isinstance(capabilities, dict) else ():
        parts = details if isinstance(details, dict) else {}
        if name in _GROUPS:
            if members := {k: v for k, v in parts.items() if is_granted(f"{_GROUPS[name]}:{k}")}:
                kept[name] = members
        elif (name == "tools" or is_granted(name)) and details not in (None, False):
            flags = {
                flag: value
                for flag, value in parts.items()
                if flag in _PARTS_OF_THEIR_FEATURE or is_granted(f"{name}.{flag}")
            }
            # An empty one would claim forms for a client that only opens URLs.
            if flags or not parts or name != "elicitation":
                kept[name] = flags
    return kept


def client_features(request: Message) -> list[str]:
    """What a client declares in its first request, of all that could be granted to it."""
    stated = meta_of(request).get(CAPABILITIES_KEY) or request.get("params", {}).get("capabilities")
    groups = tuple(f"{group}:" for group in _GROUPS.values())
    names = features_of({"capabilities": stated})
    return [name for name in names if name in CLIENT_FEATURES or name.startswith(groups)]


def own_greeting() -> Message:
    """The params of `initialize` for a client that sends none, less the revision."""
    return {"capabilities": {}, "clientInfo": {"name": "capneg", "version": version("capneg")}}


def needs_agreement(message: Message, revision: str | None, is_initialized: bool) -> bool:
    """Whether a revision must be agreed first. Before `initialize`, a client may still switch."""
    if "id" not in message or message.get("method") in (None, "ping") or is_initialized:
        return False
    is_stateless = stated_version(message) is not None
    return (
        revision is None
        or message["method"] == "initialize"
        or (is_stateless and revision != STATELESS_REVISION)
    )


def choices(request: Message) -> list[tuple[str, ...]]:
    """The sets of revisions to try in turn, for the request that opens a conversation."""
    if (stated := stated_version(request)) is not None:
        return [(STATELESS_REVISION,)] if stated == STATELESS_REVISION else []
    if request["method"] == "initialize":
        offer = str(request.get("params", {}).get("protocolVersion", ""))
        known = tuple(revision for revision in HANDSHAKE_REVISIONS if revision <= offer)
        # A later one is a counter-offer, which the client may turn down.
        return list(dict.fromkeys(filter(None, (known, HANDSHAKE_REVISIONS))))
    # It states no version. Assuming a later one could get it past a policy's minimum.
    return [(OLDEST_REVISION,)]


def check_version(request: Message, revision: str) -> None:
    """Raise unless the request is stateless exactly if the agreed revision is."""
    stated = stated_version(request)
    if revision != STATELESS_REVISION:
        if stated is not None:
            raise unsupported(request, revision)
    elif stated != revision or request["method"] == "initialize":
        raise unsupported(request, revision)
    elif not isinstance(meta_of(request).get(CAPABILITIES_KEY), dict):
        raise Fault(INVALID_PARAMS, f"_meta lacks {CAPABILITIES_KEY}", code="bad_params")


def unsupported(request: Message, agreed: str, cause: str = "") -> Fault:
    asked = stated_version(request) or request.get("params", {}).get("protocolVersion")
    start = "" if agreed == STATELESS_REVISION else ", which starts with initialize"
    problem = f"the agreed revision of MCP is {agreed}{start}{cause and f'; {cause}'}"
    data = {"supported": [agreed], "requested": str(asked or OLDEST_REVISION)[:40]}
    return Fault(UNSUPPORTED_VERSION, problem, code="wrong_version", data=data)


def agreed_revision(agreed: Agreement) -> str | None:
    protocol = agreed.protocol
    is_ours = protocol and protocol.name == "mcp" and protocol.version in REVISIONS
    return protocol.version if protocol and is_ours else None


def shown_terms(agreed: Agreement | None) -> object:
    """All that a listing of the tools depends on."""
    if not (agreed and agreed.tool_digests):
        return None
    return agreed.tool_digests, agreed.arguments, agreed.budgets, agreed.confirm


def restrict_revisions(request: Request, revisions: Sequence[str], transport: str) -> Request:
    others = [revision for revision in REVISIONS if revision not in revisions]
    return restrict_protocol(request, "mcp", revisions, transport, others=others)


def refusal(request: Message, error: Error) -> Message:
    """A denied tool call gets a result and no error, since clients show only that to the model."""
    if request.get("method") != "tools/call" or isinstance(error, Fault | Unavailable):
        return failure(request.get("id"), error)
    meta: Message = {DENIED_KEY: error.code}
    if isinstance(error, Denied):
        details = {"capneg/id": error.id, "capneg/retryAfter": error.retry_after}
        meta |= {key: value for key, value in details.items() if value}
    denial = {
        "content": [{"type": "text", "text": f"capneg denied this call: {error}"}],
        "isError": True,
        "_meta": meta,
    }
    complete = {"resultType": "complete"} if stated_version(request) else {}
    return result(request.get("id"), denial | complete)


def withheld_in(page: Message) -> dict[str, Message]:
    """The `inputSchema` and the `reason` of each tool that a gateway has left out of a listing."""
    meta = page.get("_meta")
    notes = meta.get(WITHHELD_KEY) if isinstance(meta, dict) else None
    listed = notes.items() if isinstance(notes, dict) else ()
    return {name: note for name, note in listed if isinstance(note, dict)}
