"""`wrap` has no broker, so it asks its client's user to confirm a call, by elicitation.

A question and its answer stay between the gateway and the client. The server sees neither, and
cannot guess the random name that ties them together.
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import Final, NamedTuple

import cachetools

from capneg._gateway.mcp.local import Call, Unconfirmed
from capneg._upstream import CAPABILITIES_KEY, Id, Message, meta_of, result, stated_version
from capneg_schemas.confirmations import show_arguments, visible
from capneg_schemas.errors import Denied

_SECONDS: Final = 3600
_MOST_OPEN: Final = 100
_ROUND: Final = ("requestState", "inputResponses")
_CANCELLED: Final = "notifications/cancelled"


class _Asked(NamedTuple):
    call: Call
    round: Message
    """What the request had of a round with the server, which the question's own replaces."""


class Questions:
    def __init__(self, tell: Callable[[Message], None], provider: str) -> None:
        self._tell = tell
        self._provider = provider
        self._prefix = f"capneg-confirm-{secrets.token_hex(8)}-"
        self._capabilities: object = None
        self._waiting: dict[str, tuple[Id, asyncio.Future[Message | None]]] = {}
        self._in_results: cachetools.TTLCache[str, _Asked]
        self._in_results = cachetools.TTLCache(_MOST_OPEN, _SECONDS)

    def can_ask(self, request: Message) -> bool:
        """Call it with each request, before its capabilities are narrowed for the server."""
        if request["method"] == "initialize" and self._capabilities is None:
            self._capabilities = request.get("params", {}).get("capabilities")
        stated = meta_of(request).get(CAPABILITIES_KEY, self._capabilities)
        modes = stated.get("elicitation") if isinstance(stated, dict) else None
        return isinstance(modes, dict) and ("form" in modes or "url" not in modes)

    def take_answer(self, message: Message) -> bool:
        """Whether it answers a question, be that open or not."""
        if "method" in message or not self._is_own(name := message.get("id")):
            return False
        if (waiting := self._waiting.get(str(name))) and not waiting[1].done():
            waiting[1].set_result(message)
        return True

    def follow_cancellation(self, message: Message) -> None:
        if message.get("method") == _CANCELLED:
            for name, (request_id, answer) in list(self._waiting.items()):
                if request_id == message.get("params", {}).get("requestId"):
                    del self._waiting[name]
                    if not answer.done():
                        answer.set_result(None)

    async def ask(self, request: Message, call: Call) -> bool:
        """Under a handshake. True for a yes, and False if the client has cancelled the call."""
        if len(self._waiting) >= _MOST_OPEN:
            problem = f"{_MOST_OPEN} calls are waiting for the user's confirmation already"
            raise Denied(problem, code="too_many_confirmations")
        name, answer = self._name(), asyncio.get_running_loop().create_future()
        self._waiting[name] = request["id"], answer
        self._tell({"jsonrpc": "2.0", "id": name} | self._question(call))
        try:
            await asyncio.wait([answer], timeout=_SECONDS)
        finally:
            is_wanted = self._waiting.pop(name, None) is not None
        if (reply := answer.result() if answer.done() else None) is None:
            self._tell({"jsonrpc": "2.0", "method": _CANCELLED, "params": {"requestId": name}})
        if is_wanted:
            _require_yes(reply and reply.get("result"))
        return is_wanted

    def input_required(self, request: Message, call: Call) -> Message:
        """Under the stateless revision: the reply that has the client ask, and call again."""
        name, params = self._name(), request["params"]
        self._in_results[name] = _Asked(call, {k: params[k] for k in _ROUND if k in params})
        asking = {"inputRequests": {name: self._question(call)}, "requestState": name}
        return result(request["id"], {"resultType": "input_required"} | asking)

    def confirmed_in(self, request: Message) -> Call | None:
        """Take a question's round out of a request. Raises `Denied` for any answer but yes."""
        params = request.get("params", {})
        if stated_version(request) is None or not self._is_own(params.get("requestState")):
            return None
        name, answers = (params.pop(key, None) for key in _ROUND)
        if (asked := self._in_results.pop(name, None)) is None:
            return None
        _require_yes(answers.get(name) if isinstance(answers, dict) else None)
        params |= asked.round
        return asked.call

    def _name(self) -> str:
        return self._prefix + secrets.token_hex(16)

    def _is_own(self, name: object) -> bool:
        return isinstance(name, str) and name.startswith(self._prefix)

    def _question(self, call: Call) -> Message:
        # Indented, so that a client which renders Markdown shows it as it is.
        lines = [visible(call.tool), *show_arguments(call.arguments).split("\n")]
        shown = "\n".join(f"    {line}" for line in lines)
        text = f"capneg: allow this call to {visible(self._provider)}, once?\n\n{shown}"
        form = {"type": "object", "properties": {}}
        return {
            "method": "elicitation/create",
            "params": {"message": text, "requestedSchema": form},
        }


def cannot_ask(unconfirmed: Unconfirmed) -> Denied:
    cause = "this client cannot ask its user: it does not declare elicitation by forms"
    return Denied(f"{unconfirmed}, and {cause}", code=unconfirmed.code)


def _require_yes(answer: object) -> None:
    action = answer.get("action") if isinstance(answer, dict) else None
    if action == "decline":
        raise Denied("the user refused it", code="confirmation_refused")
    if action != "accept":
        problem = "a person must confirm it, and the client's question got no answer"
        raise Denied(problem, code="needs_confirmation")
