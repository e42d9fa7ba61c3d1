"""Which server has which task, for a conversation that moves from one replica to another."""

from collections.abc import MutableMapping
from typing import Final

import cachetools

from capneg._upstream.http import HttpClient
from capneg._upstream.jsonrpc import Message

_MOST_TASKS: Final = 10_000
_IDLE_SECONDS: Final = 900


def task_in(result: object) -> Message | None:
    """The task that a call's result begins, under either revision's form. It has a `taskId`."""
    if not isinstance(result, dict):
        return None
    task = result if result.get("resultType") == "task" else result.get("task")
    return task if isinstance(task, dict) and isinstance(task.get("taskId"), str) else None


class TaskRoutes:
    """A task that nobody asks about is forgotten in the end."""

    def __init__(self) -> None:
        self._servers: MutableMapping[str, HttpClient] = cachetools.TTLCache(
            _MOST_TASKS, _IDLE_SECONDS
        )

    @property
    def servers(self) -> set[HttpClient]:
        return set(filter(None, map(self._servers.get, list(self._servers))))

    def note(self, reply: Message, server: HttpClient) -> None:
        if task := task_in(reply.get("result")):
            self._servers[task["taskId"]] = server

    def server_for(self, request: Message) -> HttpClient | None:
        task_id = request.get("params", {}).get("taskId")
        if not (request["method"].startswith("tasks/") and isinstance(task_id, str)):
            return None
        if server := self._servers.get(task_id):
            self._servers[task_id] = server
        return server

    def forget(self, server: HttpClient) -> None:
        for task_id in list(self._servers):
            if self._servers.get(task_id) is server:
                self._servers.pop(task_id, None)
