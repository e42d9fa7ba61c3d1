"""Hold a session's messages to the grant, in both directions.

`RequestChecker` judges what the client sends, by its body alone. `ReplyFilter` screens what the
server sends, so that the client is shown and asked only what is granted.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final
from urllib.parse import unquote

from capneg._client import CallShape
from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.call_terms import CallTerms, refuse_encoded
from capneg._gateway.mcp.path_checks import PathChecks
from capneg._gateway.mcp.tasks import TaskRegistry
from capneg._gateway.mcp.tool_pins import ToolPins
from capneg._gateway.permit import Item, Permit
from capneg._paths import Schema, file_path
from capneg._readers import META, STATELESS_REVISION
from capneg._tools import has_terms, own_schema
from capneg._upstream import (
    CAPABILITIES_KEY,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    VERSION_KEY,
    Fault,
    Message,
    meta_of,
    mirrored_arguments,
    refuse_lookalikes,
)
from capneg_schemas.arguments import ArgumentDenied
from capneg_schemas.calls import Dues
from capneg_schemas.errors import Denied

_COMPLETED: Final = ("ref", "argument", "context")
_CHECKED_PARAMS: Final = (
    *("_meta", "name", "arguments", "uri", *_COMPLETED, "task", "taskId", "notifications"),
    *("inputResponses", "requestState", "capabilities", "protocolVersion"),
)
_LOG_LEVEL_KEY: Final = f"{META}logLevel"
_CHECKED_META: Final = (VERSION_KEY, CAPABILITIES_KEY, _LOG_LEVEL_KEY, "progressToken")
_ANSWERS: Final = {"roots": "roots", "action": "elicitation", "model": "sampling"}
"""The feature that a client's answer needs, by a key that only such an answer has."""


@dataclass
class Checked:
    """What is known of a message so far, even if `--observe` lets it through after a denial."""

    headers: dict[str, str] = field(default_factory=dict)
    """For HTTP."""
    dues: Dues | None = None


class RequestChecker:
    """It keeps `listing_params` at what a listing must carry to show what this client is shown."""

    def __init__(
        self,
        revision: str,
        paths: PathChecks,
        pins: ToolPins,
        terms: CallTerms,
        tasks: TaskRegistry,
        listing_params: Message,
    ) -> None:
        self._revision = revision
        self._paths = paths
        self._pins = pins
        self._terms = terms
        self._tasks = tasks
        self.listing_params = listing_params

    async def check(
        self, message: Message, permit: Permit, used: list[Item], found: Checked
    ) -> None:
        """Raise `Denied`, or narrow the message in place."""
        method, params = message["method"], message.get("params", {})
        needs = protocol.client_methods(message, self._revision).get(method)
        if needs is None:
            kind = "request" if "id" in message else "notification"
            problem = f"{method[:100]!r} is no {kind} of MCP {self._revision} that capneg can check"
            raise Fault(METHOD_NOT_FOUND, problem, code="unknown_method")
        narrow(message, permit)
        for feature in dict.fromkeys((*needs, *_implied_features(method, params))):
            used.append(("feature", feature))
            # Skills are resources, but their replies are not filtered one by one.
            is_whole = needs == protocol.SKILLS
            permit.require("feature", feature if is_whole else _granted_part(feature, permit))
        if method == "subscriptions/listen" and not permit.observe:
            self._narrow_topics(params, permit)
        if self._revision == STATELESS_REVISION and "id" in message:
            meta = meta_of(message)
            self.listing_params["_meta"] = {key: meta[key] for key in _CHECKED_META[:2]}
        if method.startswith("tasks/") and method != "tasks/list":
            self._tasks.require(_text(params, "taskId"), permit)
        for uri in _uris(method, params):
            used.append(("resource", uri))
            permit.require("feature", f"resources:{uri}")
            await self._paths.resource(uri, permit, used)
        if method == "prompts/get":
            name, given = _text(params, "name"), _member(params, "arguments")
            used.append(("prompt", name))
            permit.require("feature", f"prompts:{name}")
            if self._terms.withholds_prompt(name, permit.agreed):
                problem = (
                    f"the prompt {name!r} is withheld, as it may do what the tool of that name "
                    "does, and the grant restricts that tool or leaves it out"
                )
                raise Denied(problem, code="not_granted")
            await self._paths.prompt(name, given, permit, used)
        if method == "completion/complete":
            self._check_completion(params, permit, used)
        if method == "tools/call":
            await self._check_call(params, permit, used, found)

    async def _check_call(
        self, params: Message, permit: Permit, used: list[Item], found: Checked
    ) -> None:
        name = _text(params, "name")
        used.append(("tool", name))
        arguments = _member(params, "arguments")
        definition = await self._pins.confirm(name, permit)
        schema = Schema(stated := own_schema(definition))
        is_placed = await self._paths.place(name, arguments, schema)
        # From here on the arguments stay as they are, so the server gets what is checked.
        if self._revision == STATELESS_REVISION:
            found.headers = dict(mirrored_arguments(stated, arguments))
        used.append(("arguments", CallShape(permit.agreed, name, arguments, stated or {})))
        permit.require_limits(used)
        terms = self._terms.of(definition, permit.agreed)
        if has_terms(terms):
            try:
                refuse_encoded(terms, arguments, schema)
                found.dues = await self._paths.terms(terms, name, arguments, permit, used)
            except ArgumentDenied as denial:
                # A name that the caller made up may be a secret.
                if (argument := denial.argument.partition(".")[0]) in (schema.names or ()):
                    used.append(("argument", argument))
                hint = "; relative paths are made absolute first" if is_placed else ""
                raise Denied(f"{denial}{hint}", code=denial.code) from None
        vouched = self._terms.vouched(name) if terms.arguments else []
        await self._paths.tool(name, arguments, schema, vouched, permit, used)

    def _narrow_topics(self, params: Message, permit: Permit) -> None:
        params["notifications"] = topics = {
            topic: value
            for topic, value in _member(params, "notifications").items()
            if topic in protocol.TOPICS
            and all(_is_open(name, permit) for name in protocol.TOPICS[topic])
        }
        if "taskIds" in topics:
            asked = _listed(topics, "taskIds")
            topics["taskIds"] = [each for each in asked if self._tasks.is_own(each, permit)]

    def _check_completion(self, params: Message, permit: Permit, used: list[Item]) -> None:
        reference, argument, context = (_member(params, key) for key in _COMPLETED)
        refuse_lookalikes(argument, ("name", "value"))
        refuse_lookalikes(context, ("arguments",))
        if reference.get("type") != "ref/prompt":
            permit.require("feature", f"resources:{_text(reference, 'uri')}")
            self._paths.template(reference["uri"], permit, used)
            return
        permit.require("feature", f"prompts:{_text(reference, 'name')}")
        typed = {str(argument.get("name")): argument.get("value")}
        for given in (typed, _member(context, "arguments")):
            self._paths.completion(reference["name"], given, permit, used)


def narrow(message: Message, permit: Permit) -> None:
    """Take the capabilities that are not granted out of a client's message, or raise `Fault`."""
    granted, params, meta = permit.agreed.features, message.get("params", {}), meta_of(message)

    def is_granted(name: str) -> bool:
        # A server's tasks on its client are not followed, so the client must not offer them.
        return name in granted and name != "tasks"

    refuse_lookalikes(params, _CHECKED_PARAMS)
    refuse_lookalikes(_member(params, "_meta"), _CHECKED_META)
    if permit.observe:
        return
    if message["method"] == "initialize":
        params["capabilities"] = protocol.narrowed(params.get("capabilities"), is_granted)
    if CAPABILITIES_KEY in meta:
        meta[CAPABILITIES_KEY] = protocol.narrowed(meta[CAPABILITIES_KEY], is_granted)
    if "logging" not in granted:
        meta.pop(_LOG_LEVEL_KEY, None)


def _granted_part(feature: str, permit: Permit) -> str:
    """The feature itself, unless only single prompts or resources are granted: then one of them.

    That opens the feature's methods, each of which is then held to the items that it names.
    """
    granted = permit.agreed.features
    if feature in granted or feature not in ("prompts", "resources"):
        return feature
    return next((each for each in granted if each.startswith(f"{feature}:")), feature)


def _is_open(feature: str, permit: Permit) -> bool:
    return permit.observe or _granted_part(feature, permit) in permit.agreed.features


def _implied_features(method: str, params: Message) -> list[str]:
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


class ReplyFilter:
    def __init__(
        self, revision: str, pins: ToolPins, terms: CallTerms, tasks: TaskRegistry
    ) -> None:
        self._revision = revision
        self._pins = pins
        self._terms = terms
        self._tasks = tasks

    def result(self, request: Message, result: Message, permit: Permit) -> Message:
        """Raises `Denied` if it asks the client for something that is not granted."""
        method, params = request["method"], request.get("params", {})
        _check_input_requests(result, permit)
        self._tasks.follow(request, result, permit)
        if "cacheScope" in result:
            # It holds for one grant, which can end at any moment.
            result |= {"cacheScope": "private", "ttlMs": 0}
        meta = found if isinstance(found := result.get("_meta"), dict) else {}
        match method:
            case "initialize" | "server/discover" if not permit.observe:
                is_open = partial(_is_open, permit=permit)
                result["capabilities"] = protocol.narrowed(result.get("capabilities"), is_open)
            case "tools/list":
                notes = self._filter_tools(params, result, permit)
                result |= {"_meta": meta | notes} if notes else {}
            case "tools/call" if meta.get(protocol.DENIED_KEY) == "tool_pending":
                # That code makes `connect` send the call again, and this one reached the server.
                meta[protocol.DENIED_KEY] = "tool_changed"
            case "prompts/list":
                _keep(result, "prompts", partial(self._shows_prompt, permit))
            case "resources/templates/list":
                is_granted = partial(_is_granted, "resources", "uriTemplate", permit)
                _keep(result, "resourceTemplates", is_granted)
            case "resources/list" | "resources/directory/read":
                _keep(result, "resources", lambda each: _is_shown(each, permit))
            case "resources/read":
                _keep(result, "contents", lambda each: _is_shown(each, permit))
            case "tasks/list":
                _keep(result, "tasks", lambda each: self._is_own_task(each, permit))
        if method == "server/discover":
            result["supportedVersions"] = [self._revision]
        return result

    def _filter_tools(self, params: Message, result: Message, permit: Permit) -> Message:
        """In place. It returns what to add to the `_meta`."""
        is_whole = params.get("cursor") is None and result.get("nextCursor") is None
        tools, is_pending = self._pins.shown(_listed(result, "tools"), permit, is_whole=is_whole)
        withheld: Message = {}
        if _member(params, "_meta").get(protocol.WORDINGS_KEY):
            # Narrowing only tells a model what to expect. Each call is checked all the same.
            tools = [self._pins.with_wordings(each) for each in tools]
        elif not permit.observe:
            tools, withheld = self._terms.shown(tools, permit.agreed)
        result["tools"] = tools
        notes = {protocol.PENDING_KEY: is_pending, protocol.WITHHELD_KEY: withheld}
        return {key: note for key, note in notes.items() if note}

    def _shows_prompt(self, permit: Permit, prompt: object) -> bool:
        name = prompt.get("name") if isinstance(prompt, dict) else None
        is_withheld = not permit.observe and self._terms.withholds_prompt(str(name), permit.agreed)
        return not is_withheld and _is_granted("prompts", "name", permit, prompt)

    def lets_through(self, notification: Message, permit: Permit) -> bool:
        method, params = notification["method"], notification.get("params")
        needs = protocol.SERVER_NOTIFICATIONS.get(method)
        if needs is None or not all(_is_open(name, permit) for name in needs):
            return permit.observe
        if method == "notifications/resources/updated":
            return _is_shown(params, permit)
        return not method.startswith("notifications/tasks") or self._tells_of_task(params, permit)

    def _tells_of_task(self, task: Any, permit: Permit) -> bool:
        if not (isinstance(task, dict) and self._is_own_task(task, permit)):
            return permit.observe
        self._tasks.update(task.get("taskId"), task.get("status"))
        try:
            _check_input_requests(task, permit.anew())
        except Denied:
            return False
        return True

    def _is_own_task(self, task: object, permit: Permit) -> bool:
        task_id = task.get("taskId") if isinstance(task, dict) else None
        return permit.observe or self._tasks.is_own(task_id, permit)


def check_server_request(request: object, permit: Permit) -> None:
    """Check a request that the server makes of its client."""
    method, params = "", None
    if isinstance(request, dict):
        method, params = str(request.get("method")), request.get("params")
    with permit.checking(("server", method)) as used:
        needs = protocol.SERVER_REQUESTS.get(method)
        if needs is None:
            problem = f"the server asked its client for {method[:100]!r}, which cannot be checked"
            raise Fault(METHOD_NOT_FOUND, problem, code="unknown_method")
        for feature in (*needs, *protocol.implied_client_features(params)):
            used.append(("feature", feature))
            permit.require("feature", feature)


def _check_input_requests(holder: Message, permit: Permit) -> None:
    if asked := holder.get("inputRequests"):
        for request in asked.values() if isinstance(asked, dict) else [None]:
            check_server_request(request, permit)


def _listed(result: Message, key: str) -> list[Any]:
    return found if isinstance(found := result.get(key), list) else []


def _keep(result: Message, key: str, is_shown: Callable[[object], bool]) -> None:
    if key in result:
        result[key] = list(filter(is_shown, _listed(result, key)))


def _is_granted(feature: str, key: str, permit: Permit, entry: object) -> bool:
    name = entry.get(key) if isinstance(entry, dict) else None
    return permit.shows("feature", f"{feature}:{name}" if isinstance(name, str) else feature)


def _is_shown(resource: object, permit: Permit) -> bool:
    if not _is_granted("resources", "uri", permit, resource):
        return False
    uri = resource.get("uri") if isinstance(resource, dict) else None
    try:
        path = file_path(uri) if isinstance(uri, str) else ""
    except Denied:
        return permit.observe
    return permit.observe or path is None or unquote(path) in permit.agreed.scope.read
