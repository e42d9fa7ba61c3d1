"""List one holder's tasks. The agent's own totals and page tokens would tell of everyone's."""

from typing import Final

from capneg._gateway.a2a.calls import LARGEST_PAGE, Call, page_window
from capneg._gateway.a2a.owners import Owners
from capneg._gateway.a2a.relay import Relay, Replies
from capneg._gateway.jsonrpc import INVALID_PARAMS, Fault, result
from capneg_schemas.errors import Unavailable

_MOST_PAGES: Final = 100


async def own_tasks(call: Call, relay: Relay, owners: Owners, holder: str) -> Replies:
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
