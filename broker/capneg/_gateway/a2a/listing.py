"""List one holder's tasks. The agent's own totals and page tokens would tell of everyone's."""

import re
from typing import Final

from capneg._gateway.a2a.calls import Call, bad_params
from capneg._gateway.a2a.owners import Owners
from capneg._gateway.a2a.relay import Relay, Replies
from capneg._gateway.jsonrpc import result
from capneg_schemas.errors import Unavailable

_DEFAULT_PAGE: Final = 50
_LARGEST_PAGE: Final = 100
_MOST_PAGES: Final = 100


def read_window(call: Call) -> range:
    """The positions that are asked for. A page token is the first of them."""
    size = str(call.params.get("pageSize", _DEFAULT_PAGE))
    start = call.params.get("pageToken") or "0"
    if not (re.fullmatch("[0-9]{1,3}", size) and 1 <= int(size) <= _LARGEST_PAGE):
        raise bad_params("params.pageSize", f"must be from 1 to {_LARGEST_PAGE}")
    if not re.fullmatch("[0-9]{1,9}", start):
        raise bad_params("params.pageToken", "is not from an earlier page")
    return range(int(start), int(start) + int(size))


async def own_tasks(
    call: Call, window: range, relay: Relay, owners: Owners, holder: str
) -> Replies:
    seen: set[str] = set()
    tasks, token = [], ""
    for _ in range(_MOST_PAGES if owners.owns_any(holder) else 0):
        reply = await relay.reply(call.body(pageSize=_LARGEST_PAGE, pageToken=token))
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
    following = str(window.stop) if len(seen) > window.stop else ""
    counts = {"pageSize": len(window), "totalSize": len(seen)}
    yield result(call.id, {"tasks": tasks, "nextPageToken": following, **counts})
