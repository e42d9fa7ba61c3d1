"""Each method that may pass, with the features that it needs. What is not listed does not pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Final

from capneg._gateway.jsonrpc import Message
from capneg._readers.mcp.server import META, OLDEST_REVISION, STATELESS_REVISION, features_of

Table = Mapping[str, tuple[str, ...]]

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
SUBSCRIBE: Final = ("resources", "resources.subscribe")

TOOLS_CHANGED: Final = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}

_SKILLS: Final = (f"extension:{META}skills", "resources")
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
    **dict.fromkeys(("skills/list", "skills/get", "resources/directory/read"), _SKILLS),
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
    # It has completions, but no capability for them.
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
}
TOPICS: Final[Table] = {
    "toolsListChanged": (),
    "promptsListChanged": ("prompts",),
    "resourcesListChanged": ("resources",),
    "resourceSubscriptions": SUBSCRIBE,
}
"""What `subscriptions/listen` can ask for."""


def client_methods(message: Message, revision: str) -> Table:
    if "id" not in message:
        return _CLIENT_NOTIFICATIONS
    return _CLIENT_REQUESTS.get(revision, _WITH_HANDSHAKE)


def finer_needs(params: object) -> Iterator[str]:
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


def client_features(capabilities: object) -> frozenset[str]:
    return frozenset(features_of({"capabilities": capabilities})) & frozenset(CLIENT_FEATURES)


def as_capabilities(features: Iterable[str]) -> Message:
    """What a client with those features would declare."""
    capabilities: Message = {}
    for name, _, flag in (feature.partition(".") for feature in sorted(features)):
        if not flag:
            capabilities[name] = {"form": {}} if name == "elicitation" else {}
        elif name in capabilities:
            capabilities[name][flag] = {}
    return capabilities
