"""Read a request into the one form that is both checked and forwarded.

Its params are built anew, in camelCase, from the members that its version defines. So the agent
gets no member that the checks did not know of, whatever its own parser would accept.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from capneg._gateway.a2a import media
from capneg._gateway.a2a.protocol import METHODS, PUSH, Method, Shape, wrong_version
from capneg._readers import camel_case
from capneg._upstream import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Fault,
    Id,
    Message,
    encode,
)

LARGEST_PAGE: Final = 100

_DEFAULT_PAGE: Final = 50
_HOOKS: Final = ("taskPushNotificationConfig", "pushNotificationConfig")
_NEVER_IGNORED: Final = (*_HOOKS, *media.CONTENTS, "tenant", "taskId", "mediaType", "mimeType")
"""Out of place, these are refused: silently dropping one would change what the caller meant."""


@dataclass(frozen=True)
class A2aCall:
    """`activated` has the extensions that the headers name."""

    id: Id
    name: str
    version: str
    method: Method
    params: Message
    activated: list[str]

    @property
    def features(self) -> list[str]:
        """The features that it needs, apart from output types."""
        uris = (*self.activated, *self._message.get("extensions", ()))
        used = [
            *filter(None, [self.method.feature]),
            *(PUSH for _ in self._hooks()),
            *(f"extension:{uri}" for uri in uris),
            *(
                f"input:{t}"
                for part in self._message.get("parts", ())
                for t in media.types_of(part)
            ),
        ]
        return list(dict.fromkeys(used))

    @property
    def tenants(self) -> list[str]:
        return [part["tenant"] for part in (self.params, *self._hooks()) if part.get("tenant")]

    @property
    def webhook(self) -> Message | None:
        """The one that it sets, within a message or by itself."""
        if self.method.action == "hook":
            config: Message = self.params.get("pushNotificationConfig", self.params)
            return config
        return next(self._hooks(), None)

    @property
    def tasks(self) -> list[str]:
        return [*self.targets, *self._message.get("referenceTaskIds", ())]

    @property
    def targets(self) -> list[str]:
        """The tasks that it acts on."""
        own = [self.params[self.method.task_key]] if self.method.task_key else []
        named = (part.get("taskId") for part in (self._message, *self._hooks()))
        return [*own, *filter(None, named)]

    @property
    def context(self) -> str | None:
        return (self._message or self.params).get("contextId") or None

    def set_context(self, context: str) -> None:
        (self._message or self.params)["contextId"] = context

    def body(self, **changes: object) -> bytes:
        params = self.params | changes
        try:
            return encode({"jsonrpc": "2.0", "id": self.id, "method": self.name, "params": params})
        except RecursionError:
            raise _bad_params("params", "is nested too deeply") from None

    @property
    def _message(self) -> Message:
        message: Message = self.params.get("message", {})
        return message

    def _hooks(self) -> Iterator[Message]:
        configuration = self.params.get("configuration", {})
        return (configuration[key] for key in _HOOKS if key in configuration)


def read_call(message: Message, version: str, activated: list[str]) -> A2aCall:
    if "method" not in message or "id" not in message:
        problem = "A2A has only requests, each with a method and an id"
        raise Fault(INVALID_REQUEST, problem, code="bad_message")
    name = message["method"]
    if (method := METHODS[version].get(name)) is None:
        if other := next((each for each, methods in METHODS.items() if name in methods), None):
            raise wrong_version(f"{name} needs 'A2A-Version: {other}', but this is {version}")
        raise Fault(METHOD_NOT_FOUND, f"{name[:80]!r} is no method of A2A", code="unknown_method")
    params = _rebuilt(message.get("params", {}), method.shape, "params")
    if method.task_key and not params.get(method.task_key):
        raise _bad_params(f"params.{method.task_key}", "must name a task")
    if method.action == "send":
        if not (parts := params.get("message", {}).get("parts")):
            raise _bad_params("params.message", "must have parts")
        for part in parts:
            _check_content(part)
    elif method.action == "list":
        page_window(params)
    return A2aCall(message["id"], name, version, method, params, activated)


def page_window(params: Message) -> range:
    """The positions that a list is asked for. A page token is the first of them."""
    size = str(params.get("pageSize", _DEFAULT_PAGE))
    start = params.get("pageToken") or "0"
    if not (re.fullmatch("[0-9]{1,3}", size) and 1 <= int(size) <= LARGEST_PAGE):
        raise _bad_params("params.pageSize", f"must be from 1 to {LARGEST_PAGE}")
    if not re.fullmatch("[0-9]{1,9}", start):
        raise _bad_params("params.pageToken", "is not from an earlier page")
    return range(int(start), int(start) + int(size))


def _bad_params(place: str, problem: str) -> Fault:
    return Fault(INVALID_PARAMS, f"{place} {problem}", code="bad_params")


def _rebuilt(value: object, kind: Any, place: str) -> Any:
    if isinstance(kind, dict):
        if not isinstance(value, dict):
            raise _bad_params(place, "must be an object")
        return _members(value, kind, place)
    if isinstance(kind, list):
        if not isinstance(value, list):
            raise _bad_params(place, "must be a list")
        return [_rebuilt(each, kind[0], f"{place}[]") for each in value]
    if not isinstance(value, kind):
        raise _bad_params(place, "must be text")
    return value


def _members(stated: Message, shape: Shape, place: str) -> Message:
    kept: Message = {}
    for key, member in stated.items():
        if member is None:
            continue
        name = key if key in shape else camel_case(key)
        if name in kept:
            raise _bad_params(f"{place}.{name}", "is stated twice, in two spellings")
        if name in shape:
            kept[name] = _rebuilt(member, shape[name], f"{place}.{name}")
        elif _folded(key) in map(_folded, (*shape, *_NEVER_IGNORED)):
            raise _bad_params(place, f"has no member {key[:80]!r} in this version of A2A")
    return kept


def _folded(key: str) -> str:
    return key.replace("_", "").casefold()


def _check_content(part: Message) -> None:
    """With two contents, the agent could read the one that was not checked."""
    kinds = [kind for key, kind in media.CONTENTS.items() if key in part]
    if len(kinds) != 1 or part.get("kind", kinds[0]) != kinds[0]:
        raise _bad_params("a part", "must have exactly one content, of the kind that it states")
