"""Do the waiting of a blocking message that begins a task and sets a webhook.

The agent would name the task only when it is done, and until then the webhook could not be
deleted. So the agent is asked to answer at once, and the proxy polls the task for the caller.
"""

import asyncio
import contextlib
from typing import Final

from capneg._gateway.a2a.calls import Call
from capneg._gateway.a2a.dialects import CURRENT, STREAMING
from capneg._gateway.a2a.media import members_of
from capneg._gateway.a2a.owners import named_in
from capneg._gateway.a2a.relay import Relay, Replies
from capneg._gateway.jsonrpc import Message, encode

_UNDER_WAY: Final = ("submitted", "working", "TASK_STATE_SUBMITTED", "TASK_STATE_WORKING", 1, 2)
_FIRST_PAUSE: Final = 0.02
_LONGEST_PAUSE: Final = 0.5


def unblock(call: Call) -> bool:
    """Change such a message so that the agent answers at once. False for any other call."""
    if call.webhook is None or call.targets or call.method.feature == STREAMING:
        return False
    key, at_once = ("returnImmediately", True) if call.version == CURRENT else ("blocking", False)
    configuration = call.params["configuration"]
    is_blocking = configuration.get(key) is not at_once
    configuration[key] = at_once
    return is_blocking


async def once_settled(replies: Replies, call: Call, relay: Relay) -> Replies:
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


def _get_task(call: Call, task_id: str) -> bytes:
    stated = call.params | call.params["configuration"]
    kept = {key: stated[key] for key in ("tenant", "historyLength") if key in stated}
    method = "GetTask" if call.version == CURRENT else "tasks/get"
    params = {"id": task_id, **kept}
    return encode({"jsonrpc": "2.0", "id": call.id, "method": method, "params": params})
