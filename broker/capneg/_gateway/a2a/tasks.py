"""Calls that the proxy cannot just pass on, because only the agent's first reply names a new task,
and its lists have every holder's."""

import asyncio
import contextlib
import logging
from typing import Final

from capneg._gateway.a2a.calls import LARGEST_PAGE, A2aCall, page_window
from capneg._gateway.a2a.owners import TaskOwners
from capneg._gateway.a2a.protocol import CURRENT, STREAMING, own_request
from capneg._gateway.a2a.relay import Relay, Replies
from capneg._gateway.a2a.results import Event
from capneg._tasks import end
from capneg._upstream import INVALID_PARAMS, Fault, Message, result
from capneg_schemas.errors import Unavailable

LATE_REPLY_SECONDS: Final = 900.0
MOST_LATE_REPLIES: Final = 256
MOST_LATE_REPLIES_OF_ONE_HOLDER: Final = 64

_MOST_PAGES: Final = 100

_FIRST_PAUSE: Final = 0.02
_LONGEST_PAUSE: Final = 0.5

_log = logging.getLogger("capneg")


class LateReplies:
    """Waits for an agent's first reply after its call has ended, as only that names the task."""

    def __init__(self) -> None:
        self._awaited: dict[asyncio.Task[Message], str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def outlasting(self, holder: str, replies: Replies) -> Replies:
        """The same replies. If this is cancelled before the first, that one is still read."""
        first = asyncio.ensure_future(anext(replies))
        try:
            await asyncio.wait([first])
        except asyncio.CancelledError:
            holders = list(self._awaited.values())
            has_room = (
                len(holders) < MOST_LATE_REPLIES
                and holders.count(holder) < MOST_LATE_REPLIES_OF_ONE_HOLDER
            )
            if has_room:
                self._awaited[first] = holder
            task = asyncio.create_task(
                self._finish(holder, first, replies, LATE_REPLY_SECONDS * has_room)
            )
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            raise
        async with contextlib.aclosing(replies):
            yield first.result()
            async for reply in replies:
                yield reply

    async def _finish(
        self, holder: str, first: asyncio.Task[Message], replies: Replies, seconds: float
    ) -> None:
        await asyncio.wait([first], timeout=seconds)
        if not first.done():
            _log.warning("gave up on the reply to %s: its task will be nobody's", holder)
        self._awaited.pop(first, None)
        await end(first)
        await replies.aclose()

    async def aclose(self) -> None:
        await end(*self._awaited)
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def own_tasks(call: A2aCall, relay: Relay, owners: TaskOwners, holder: str) -> Replies:
    """List one holder's tasks. The agent's own totals and page tokens would reveal everyone's."""
    window = page_window(call.params)
    seen: set[str] = set()
    tasks, token = [], ""
    owned = await owners.count_tasks(holder)
    for _ in range(_MOST_PAGES):
        reply = await relay.reply(call.body(pageSize=LARGEST_PAGE, pageToken=token))
        if "error" in reply and not token:
            yield reply
            return
        page = reply.get("result")
        if not (isinstance(page, dict) and isinstance(listed := page.get("tasks") or [], list)):
            raise Unavailable("the agent's list of tasks cannot be read", code="upstream")
        named = {t["id"]: t for t in listed if isinstance(t, dict) and isinstance(t.get("id"), str)}
        own = await owners.own_tasks(holder, list(named))
        for name, task in named.items():
            if name in own and name not in seen:
                tasks += [task] if len(seen) in window else []
                seen.add(name)
        token = page.get("nextPageToken") or page.get("next_page_token") or ""
        if not token or len(seen) >= owned:
            break
    else:
        # A short page would say that there are no more.
        if len(seen) <= window.stop:
            problem = "the agent has too many tasks: narrow by contextId or statusTimestampAfter"
            raise Fault(INVALID_PARAMS, problem, code="too_many_tasks")
    following = str(window.stop) if len(seen) > window.stop else ""
    counts = {"pageSize": len(window), "totalSize": len(seen)}
    yield result(call.id, {"tasks": tasks, "nextPageToken": following, **counts})


def unblock(call: A2aCall) -> bool:
    """Ask for an immediate answer, if this blocking message begins a task and sets a webhook.

    The agent would otherwise name the task only when it is done, and until then the webhook could
    not be deleted. If this returns True, `once_settled` must do the waiting for the caller.
    """
    if call.webhook is None or call.targets or call.method.feature == STREAMING:
        return False
    key, at_once = ("returnImmediately", True) if call.version == CURRENT else ("blocking", False)
    configuration = call.params["configuration"]
    is_blocking = configuration.get(key) is not at_once
    configuration[key] = at_once
    return is_blocking


async def once_settled(replies: Replies, call: A2aCall, relay: Relay) -> Replies:
    """The reply that the blocking message would have had: its task, ended or interrupted."""
    async with contextlib.aclosing(replies):
        reply = await anext(replies)
    task_id, pause = Event.of(reply).task, _FIRST_PAUSE
    stated = call.params | call.params["configuration"]
    kept = {key: stated.get(key) for key in ("tenant", "historyLength")}
    while task_id and Event.of(reply).is_under_way:
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        reply = await relay.reply(own_request(call.version, "get", task_id, **kept))
        if call.version == CURRENT and "result" in reply:
            reply["result"] = {"task": reply["result"]}
    yield reply
