"""Keep each holder to its own tasks and contexts.

The proxy learns of a task from the agent's first reply. An id that it does not remember is
nobody's, so forgetting one can only deny a call.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections import OrderedDict
from typing import Final, Literal

from capneg._gateway.a2a.calls import LARGEST_PAGE, A2aCall, page_window
from capneg._gateway.a2a.media import members_of
from capneg._gateway.a2a.protocol import CURRENT, STREAMING
from capneg._gateway.a2a.relay import Relay, Replies
from capneg._tasks import end
from capneg._upstream import INVALID_PARAMS, Fault, Message, encode, result
from capneg_schemas.errors import Unavailable

MOST_REMEMBERED: Final = 200_000

Kind = Literal["task", "context"]

# No agent has this name. It holds the ids that were given to two, so that neither gets one back.
_NOBODY: Final = ""

LATE_REPLY_SECONDS: Final = 900.0
MOST_LATE_REPLIES: Final = 256
MOST_LATE_REPLIES_OF_ONE_HOLDER: Final = 64

_MOST_PAGES: Final = 100

_UNDER_WAY: Final = ("submitted", "working", "TASK_STATE_SUBMITTED", "TASK_STATE_WORKING", 1, 2)
_FIRST_PAUSE: Final = 0.02
_LONGEST_PAUSE: Final = 0.5

_log = logging.getLogger("capneg")


class TaskOwners:
    """An owner is a holder's name, and so outlasts each of its grants."""

    def __init__(self, most: int = MOST_REMEMBERED) -> None:
        self._most = most
        self._owner: dict[bytes, str] = {}
        self._held: dict[str, OrderedDict[bytes, None]] = {}

    def owns(self, holder: str, kind: Kind, name: str) -> bool:
        key = _key(kind, name)
        if self._owner.get(key) != holder:
            return False
        self._held[holder].move_to_end(key)
        return True

    def count_tasks(self, holder: str) -> int:
        return sum(key.startswith(b"t") for key in self._held.get(holder, ()))

    def claim(self, holder: str, kind: Kind, name: str) -> bool:
        """False if it was ever another's. It is then nobody's, as it may hold either's work."""
        key = _key(kind, name)
        if (owner := self._owner.setdefault(key, holder)) != holder:
            if owner != _NOBODY:
                problem = "the agent gave the %s id %r to both %s and %s, so it is now nobody's"
                _log.warning(problem, kind, name[:200], owner, holder)
                self._forget(key)
                self.claim(_NOBODY, kind, name)
            return False
        self._held.setdefault(holder, OrderedDict())[key] = None
        if len(self._owner) > self._most:
            self._forget_one()
        return True

    def _forget_one(self) -> None:
        # The holder with the most loses one, so that it cannot push out the others' tasks.
        holder = max(self._held, key=lambda each: len(self._held[each]))
        self._forget(next(iter(self._held[holder])))

    def _forget(self, key: bytes) -> None:
        holder = self._owner.pop(key)
        del self._held[holder][key]
        if not self._held[holder]:
            del self._held[holder]


def named_in(result: object) -> list[tuple[Kind, str]]:
    """The task and the context that the answer to a message belongs to, in either version."""
    outer = members_of(result)
    wrappers = [
        key for key in ("task", "message", "statusUpdate", "artifactUpdate") if key in outer
    ]
    if wrappers:
        event, is_task = members_of(outer[wrappers[0]]), wrappers[0] == "task"
    else:
        event, is_task = outer, "status" in outer and "taskId" not in outer
    found: list[tuple[Kind, object]] = [
        ("task", event.get("id" if is_task else "taskId")),
        ("context", event.get("contextId")),
    ]
    return [(kind, name) for kind, name in found if isinstance(name, str) and name]


def _key(kind: Kind, name: str) -> bytes:
    """Of one size, however long the agent's ids are. It starts with the initial of its kind."""
    return kind[0].encode() + hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:16]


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
    owned = owners.count_tasks(holder)
    for _ in range(_MOST_PAGES):
        if len(seen) >= owned:
            break
        reply = await relay.reply(call.body(pageSize=LARGEST_PAGE, pageToken=token))
        if "error" in reply and not token:
            yield reply
            return
        page = reply.get("result")
        if not (isinstance(page, dict) and isinstance(listed := page.get("tasks") or [], list)):
            raise Unavailable("the agent's list of tasks cannot be read", code="upstream")
        for task in listed:
            name = task.get("id") if isinstance(task, dict) else None
            if isinstance(name, str) and name not in seen and owners.owns(holder, "task", name):
                tasks += [task] if len(seen) in window else []
                seen.add(name)
        if not (token := page.get("nextPageToken") or page.get("next_page_token") or ""):
            break
    else:
        # A short page would say that there are no more.
        if len(seen) <= window.stop and len(seen) < owned:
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
    task_id, pause = dict(named_in(reply.get("result"))).get("task"), _FIRST_PAUSE
    while task_id and _is_under_way(reply):
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        reply = await relay.reply(_get_task(call, task_id))
        if call.version == CURRENT and "result" in reply:
            reply["result"] = {"task": reply["result"]}
    yield reply


def _is_under_way(reply: Message) -> bool:
    result = members_of(reply.get("result"))
    status = members_of(result.get("task", result)).get("status")
    return members_of(status).get("state") in _UNDER_WAY


def _get_task(call: A2aCall, task_id: str) -> bytes:
    stated = call.params | call.params["configuration"]
    kept = {key: stated[key] for key in ("tenant", "historyLength") if key in stated}
    method = "GetTask" if call.version == CURRENT else "tasks/get"
    params = {"id": task_id, **kept}
    return encode({"jsonrpc": "2.0", "id": call.id, "method": method, "params": params})
