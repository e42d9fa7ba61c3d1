"""A JSON-RPC client that asks one thing at a time, over any transport."""

import itertools
import time
from typing import Any, Final, Protocol

from capneg._readers.foreign import Origin
from capneg._readers.mcp.server import describe_error
from capneg_schemas.errors import Unavailable

METHOD_NOT_FOUND: Final = -32601

Message = dict[str, Any]


class Failed(Unavailable):
    """The server was reached, but this exchange failed. Another may work."""


class Refused(Failed):
    """The server answered with an error. `status` is HTTP's, if it refused at that level."""

    def __init__(self, message: str, *, rpc_code: object = None, status: int | None = None) -> None:
        super().__init__(message)
        self.rpc_code = rpc_code
        self.status = status


class Silent(Failed):
    """The server did not answer in time."""


class Transport(Protocol):
    """One connection. Deadlines are on the monotonic clock, and TimeoutError marks a missed one."""

    revision: str | None
    """The revision in force, for a transport that states it with each message."""
    received: int
    """The bytes read so far."""

    def send(self, message: Message, deadline: float) -> None: ...

    def receive(self, deadline: float) -> object:
        """The next JSON value that the server sent."""

    def close(self) -> None: ...

    def last_words(self) -> str:
        """What may explain a failure, ready to append to a message."""


class Client:
    def __init__(self, transport: Transport, origin: Origin) -> None:
        self.transport = transport
        self._origin = origin
        self._ids = itertools.count(1)

    def notify(self, method: str, timeout: float) -> None:
        try:
            self.transport.send({"jsonrpc": "2.0", "method": method}, time.monotonic() + timeout)
        except TimeoutError:
            raise self._silent(method, timeout) from None

    def request(self, method: str, params: Message, timeout: float) -> Message:
        deadline, number = time.monotonic() + timeout, next(self._ids)
        request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        try:
            self.transport.send(request, deadline)
            reply = self._reply_to(number, deadline)
        except TimeoutError:
            raise self._silent(method, timeout) from None
        result, error = reply.get("result"), reply.get("error")
        if error is None and isinstance(result, dict):
            return result
        answer = "no result" if error is None else f"the {describe_error(error)}"
        raise Refused(
            f"{self._origin.source}: answered {method} with {answer}",
            rpc_code=error.get("code") if isinstance(error, dict) else None,
        )

    def _reply_to(self, number: int, deadline: float) -> Message:
        while time.monotonic() < deadline:
            received = self.transport.receive(deadline)
            for message in received if isinstance(received, list) else [received]:
                if not isinstance(message, dict):
                    continue
                if "method" in message:
                    self._answer(message, deadline)
                elif _is_reply(message, number):
                    return message
        raise TimeoutError

    def _answer(self, request: Message, deadline: float) -> None:
        if "id" not in request:
            return
        answer: Message = {"result": {}}
        if request["method"] != "ping":
            answer = {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}
        self.transport.send({"jsonrpc": "2.0", "id": request["id"]} | answer, deadline)

    def _silent(self, method: str, timeout: float) -> Silent:
        return Silent(
            f"{self._origin.source}: no answer to {method} within the timeout of {timeout:.3g} s"
            f"{self.transport.last_words()}"
        )


def _is_reply(message: Message, number: int) -> bool:
    if message.get("id") in (number, str(number)):
        return "result" in message or "error" in message
    # A server that could not read a request cannot give its id either. A log line has no `jsonrpc`.
    return "jsonrpc" in message and "error" in message and not isinstance(message.get("id"), int)
