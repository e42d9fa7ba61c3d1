"""Check what a client sends, on its body. The message is narrowed in place."""

from typing import Final

from capneg._gateway.jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Fault,
    Message,
    refuse_lookalikes,
)
from capneg._gateway.mcp import features
from capneg._gateway.mcp.definitions import Definitions
from capneg._gateway.mcp.headers import mirrored_arguments
from capneg._gateway.mcp.path_checks import PathChecks
from capneg._gateway.mcp.revisions import CAPABILITIES_KEY, VERSION_KEY, meta_of
from capneg._gateway.mcp.tasks import Tasks
from capneg._gateway.permit import Item, Permit
from capneg._readers.mcp.server import META, STATELESS_REVISION

_COMPLETED: Final = ("ref", "argument", "context")
_CHECKED_PARAMS: Final = (
    *("_meta", "name", "arguments", "uri", *_COMPLETED, "task", "taskId", "notifications"),
    *("inputResponses", "capabilities", "protocolVersion"),
)
_LOG_LEVEL_KEY: Final = f"{META}logLevel"
_CHECKED_META: Final = (VERSION_KEY, CAPABILITIES_KEY, _LOG_LEVEL_KEY, "progressToken")
_ANSWERS: Final = {"roots": "roots", "action": "elicitation", "model": "sampling"}
"""The key by which an answer shows which feature it serves."""


class Inbound:
    def __init__(
        self, revision: str, paths: PathChecks, definitions: Definitions, tasks: Tasks
    ) -> None:
        self._revision = revision
        self._paths = paths
        self._definitions = definitions
        self._tasks = tasks
        self.listing_params: Message = {}
        """What a listing must carry to show what this client would be shown."""

    async def check(self, message: Message, permit: Permit, used: list[Item]) -> dict[str, str]:
        """Raise `Denied`, or return the headers that the message needs over HTTP."""
        method, params = message["method"], message.get("params", {})
        needs = features.client_methods(message, self._revision).get(method)
        if needs is None:
            kind = "request" if "id" in message else "notification"
            problem = f"{method[:100]!r} is no {kind} of MCP {self._revision} that capneg can check"
            raise Fault(METHOD_NOT_FOUND, problem, code="unknown_method")
        refuse_lookalikes(params, _CHECKED_PARAMS)
        refuse_lookalikes(_member(params, "_meta"), _CHECKED_META)
        for feature in dict.fromkeys((*needs, *_finer_needs(method, params))):
            used.append(("feature", feature))
            permit.require("feature", feature)
        if not permit.observe:
            self._narrow(message, permit)
        if self._revision == STATELESS_REVISION and "id" in message:
            meta = meta_of(message)
            self.listing_params = {"_meta": {key: meta[key] for key in _CHECKED_META[:2]}}
        if method.startswith("tasks/") and method != "tasks/list":
            self._tasks.require(_text(params, "taskId"), permit)
        for uri in _uris(method, params):
            used.append(("resource", uri))
            await self._paths.resource(uri, self.listing_params, permit, used)
        if method == "prompts/get":
            given = _member(params, "arguments")
            await self._paths.prompt(_text(params, "name"), given, permit, used)
        if method == "completion/complete":
            self._check_completion(params, permit, used)
        return await self._check_call(params, permit, used) if method == "tools/call" else {}

    async def _check_call(
        self, params: Message, permit: Permit, used: list[Item]
    ) -> dict[str, str]:
        name = _text(params, "name")
        used.append(("tool", name))
        permit.require("tool", name)
        arguments = _member(params, "arguments")
        definition = await self._definitions.confirm(name, permit, self.listing_params)
        await self._paths.tool(name, arguments, definition.get("inputSchema"), permit, used)
        if self._revision != STATELESS_REVISION:
            return {}
        return dict(mirrored_arguments(definition.get("inputSchema"), arguments))

    def _narrow(self, message: Message, permit: Permit) -> None:
        granted, params, meta = permit.agreed.features, message.get("params", {}), meta_of(message)

        def is_granted(name: str) -> bool:
            # A server's tasks on its client are not followed, so the client must not offer them.
            return name in granted and name != "tasks"

        if message["method"] == "initialize":
            params["capabilities"] = features.narrowed(params.get("capabilities"), is_granted)
        if CAPABILITIES_KEY in meta:
            meta[CAPABILITIES_KEY] = features.narrowed(meta[CAPABILITIES_KEY], is_granted)
        if "logging" not in granted:
            meta.pop(_LOG_LEVEL_KEY, None)
        if message["method"] == "subscriptions/listen":
            params["notifications"] = {
                topic: value
                for topic, value in _member(params, "notifications").items()
                if topic in features.TOPICS and all(map(is_granted, features.TOPICS[topic]))
            }

    def _check_completion(self, params: Message, permit: Permit, used: list[Item]) -> None:
        reference, argument, context = (_member(params, key) for key in _COMPLETED)
        refuse_lookalikes(argument, ("name", "value"))
        refuse_lookalikes(context, ("arguments",))
        if reference.get("type") != "ref/prompt":
            self._paths.template(str(reference.get("uri")), permit, used)
            return
        typed = {str(argument.get("name")): argument.get("value")}
        for given in (typed, _member(context, "arguments")):
            self._paths.completion(str(reference.get("name")), given, permit, used)


def _finer_needs(method: str, params: Message) -> list[str]:
    needs = [] if params.get("task") is None else ["tasks"]
    if method == "completion/complete":
        reference = _member(params, "ref")
        refuse_lookalikes(reference, ("type", "uri", "name"))
        needs.append("prompts" if reference.get("type") == "ref/prompt" else "resources")
    # A client can send these before it is asked.
    answers = _member(params, "inputResponses")
    for answer in (_member(answers, key) for key in answers):
        refuse_lookalikes(answer, _ANSWERS)
        needs += [name for key, name in _ANSWERS.items() if key in answer] or _ANSWERS.values()
    return needs


def _uris(method: str, params: Message) -> list[str]:
    if method == "subscriptions/listen":
        uris = _member(params, "notifications").get("resourceSubscriptions") or []
        if isinstance(uris, list) and all(isinstance(uri, str) for uri in uris):
            return uris
        raise _bad("resourceSubscriptions", "a list of text")
    if method.startswith("resources/") and not method.endswith("/list"):
        return [_text(params, "uri")]
    return [_text(params, "uri")] if method == "skills/get" and "uri" in params else []


def _text(params: Message, key: str) -> str:
    if isinstance(value := params.get(key), str):
        return value
    raise _bad(key, "text")


def _member(params: Message, key: str) -> Message:
    if isinstance(value := params.get(key), dict | None):
        return {} if value is None else value
    raise _bad(key, "an object")


def _bad(key: str, kind: str) -> Fault:
    return Fault(INVALID_PARAMS, f"{key[:80]} must be {kind}", code="bad_params")
