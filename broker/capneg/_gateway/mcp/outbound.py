"""Screen what a server sends, so that its client is shown and asked only what is granted."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from capneg._gateway.jsonrpc import METHOD_NOT_FOUND, Fault, Message
from capneg._gateway.mcp import features
from capneg._gateway.mcp.definitions import Definitions
from capneg._gateway.mcp.tasks import Tasks
from capneg._gateway.permit import Permit
from capneg._paths.uris import file_path
from capneg_schemas.errors import Denied


class Outbound:
    def __init__(self, revision: str, definitions: Definitions, tasks: Tasks) -> None:
        self._revision = revision
        self._definitions = definitions
        self._tasks = tasks

    def result(self, method: str, result: Message, permit: Permit) -> Message:
        """Raises `Denied` if it asks the client for something that is not granted."""
        if asked := result.get("inputRequests"):
            for request in asked.values() if isinstance(asked, dict) else [None]:
                check_request(request, permit)
        if "cacheScope" in result:
            # It holds for one grant, which can end at any moment.
            result |= {"cacheScope": "private", "ttlMs": 0}
        match method:
            case "initialize" | "server/discover" if not permit.observe:
                is_granted = permit.agreed.features.__contains__
                result["capabilities"] = features.narrowed(result.get("capabilities"), is_granted)
            case "tools/list":
                result["tools"] = self._definitions.shown(_listed(result, "tools"), permit)
            case "tools/call":
                self._tasks.note(result, permit)
            case "resources/list" | "resources/directory/read":
                _keep(result, "resources", lambda each: _is_shown(each, permit))
            case "resources/read":
                _keep(result, "contents", lambda each: _is_shown(each, permit))
            case "tasks/list":
                _keep(result, "tasks", lambda each: self._is_own_task(each, permit))
        if method == "server/discover":
            result["supportedVersions"] = [self._revision]
        return result

    def lets_through(self, notification: Message, permit: Permit) -> bool:
        method, params = notification["method"], notification.get("params")
        needs = features.SERVER_NOTIFICATIONS.get(method)
        if needs is None or not all(permit.shows("feature", name) for name in needs):
            return permit.observe
        if method == "notifications/resources/updated":
            return _is_shown(params, permit)
        return method != "notifications/tasks/status" or self._is_own_task(params, permit)

    def _is_own_task(self, task: object, permit: Permit) -> bool:
        task_id = task.get("taskId") if isinstance(task, dict) else None
        return permit.observe or self._tasks.is_own(task_id, permit)


def check_request(request: object, permit: Permit) -> None:
    """One that the server makes of its client."""
    method, params = "", None
    if isinstance(request, dict):
        method, params = str(request.get("method")), request.get("params")
    with permit.checking(("server", method)) as used:
        needs = features.SERVER_REQUESTS.get(method)
        if needs is None:
            problem = f"the server asked its client for {method[:100]!r}, which cannot be checked"
            raise Fault(METHOD_NOT_FOUND, problem, code="unknown_method")
        for feature in (*needs, *features.finer_needs(params)):
            used.append(("feature", feature))
            permit.require("feature", feature)


def _listed(result: Message, key: str) -> list[Any]:
    return found if isinstance(found := result.get(key), list) else []


def _keep(result: Message, key: str, is_shown: Callable[[object], bool]) -> None:
    if key in result:
        result[key] = list(filter(is_shown, _listed(result, key)))


def _is_shown(resource: object, permit: Permit) -> bool:
    uri = resource.get("uri") if isinstance(resource, dict) else None
    try:
        path = file_path(uri) if isinstance(uri, str) else ""
    except Denied:
        return permit.observe
    return permit.observe or path is None or unquote(path) in permit.agreed.scope.read
