"""The tasks that one session has started at its server."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Final

from capneg._gateway.permit import Permit, Reliance
from capneg._tasks import end
from capneg._upstream import INVALID_PARAMS, Fault, McpClient, Message, task_in
from capneg_schemas.errors import Denied, Error

_MOST_TASKS: Final = 10_000
_FINISHED: Final = ("completed", "failed", "cancelled")
_WATCH_SECONDS: Final = 0.1
_CANCEL_SECONDS: Final = 1.0
_CANCELLED_AT_ONCE: Final = 100


class TaskRegistry:
    """Each task needs of a grant what its call did, and is cancelled when that call's permit ends.

    `params` is what a request of the gateway's own must carry.
    """

    def __init__(self, server: McpClient, params: Message) -> None:
        self._server = server
        self._params = params
        self._terms: dict[str, Reliance] = {}
        self._unfinished: dict[str, Permit] = {}
        self._uncollected: set[str] = set()
        self._watching: asyncio.Task[None] | None = None
        self._is_closed = False

    @property
    def has_uncollected(self) -> bool:
        return bool(self._uncollected)

    @property
    def permits(self) -> Iterable[Permit]:
        return self._unfinished.values()

    def follow(self, request: Message, result: Message, permit: Permit) -> None:
        """Take from a request's result whether a task has begun or finished."""
        task_id = request.get("params", {}).get("taskId")
        match request["method"]:
            case "tools/call":
                self.begin(result, permit)
            case "tasks/get" | "tasks/cancel":
                self.update(task_id, result.get("status"))
                self._collect(task_id, result)
            case "tasks/result":
                self.update(task_id, "completed")
                self._uncollected.discard(str(task_id))

    def update(self, task_id: object, status: object) -> None:
        if isinstance(task_id, str) and status in _FINISHED:
            self._unfinished.pop(task_id, None)

    def is_own(self, task_id: object, permit: Permit) -> bool:
        terms = self._terms.get(task_id) if isinstance(task_id, str) else None
        return terms is not None and terms.is_met_by(permit.agreed)

    def require(self, task_id: str, permit: Permit) -> None:
        """From now on the permit needs what the task does, as its reply may be the result."""
        if not self.is_own(task_id, permit):
            problem = f"no task {task_id[:100]!r} was started under this grant"
            raise Fault(INVALID_PARAMS, problem, code="unknown_task")
        for item in self._terms[task_id].items:
            permit.rely_on(*item)

    async def close(self, seconds: float) -> None:
        """Cancel the unfinished tasks, as nobody can reach them any more."""
        self._is_closed = True
        await end(self._watching)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._cancel_all(list(self._unfinished)), seconds)

    def _collect(self, task_id: object, task: Message) -> None:
        """Under the extension a task holds its outcome. Otherwise `tasks/result` fetches that."""
        if task.get("status") == "cancelled" or task.keys() & {"result", "error"}:
            self._uncollected.discard(str(task_id))

    def begin(self, result: object, permit: Permit) -> None:
        """Take in the task that a call's result names, if any."""
        if self._is_closed or (task := task_in(result)) is None:
            return
        task_id = task["taskId"]
        self._terms.setdefault(task_id, permit.reliance)
        self._unfinished.setdefault(task_id, permit)
        self._uncollected.add(task_id)
        self.update(task_id, task.get("status"))
        self._collect(task_id, task)
        if len(self._terms) > _MOST_TASKS:
            finished = (each for each in self._terms if each not in self._unfinished)
            oldest = next(finished, next(iter(self._terms)))
            del self._terms[oldest]
            self._unfinished.pop(oldest, None)
            self._uncollected.discard(oldest)
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while self._unfinished:
            await asyncio.sleep(_WATCH_SECONDS * (1 + len(self._unfinished) / 100))
            await self._cancel_all(
                [key for key, each in self._unfinished.items() if _is_over(each)]
            )

    async def _cancel_all(self, ids: list[str]) -> None:
        for start in range(0, len(ids), _CANCELLED_AT_ONCE):
            await asyncio.gather(*map(self._cancel, ids[start : start + _CANCELLED_AT_ONCE]))

    async def _cancel(self, task_id: str) -> None:
        with contextlib.suppress(Error):
            params = self._params | {"taskId": task_id}
            await self._server.request("tasks/cancel", params, _CANCEL_SECONDS)
        self._unfinished.pop(task_id, None)
        self._uncollected.discard(task_id)


def _is_over(permit: Permit) -> bool:
    try:
        permit.stands()
    except Denied:
        return True
    return False
