"""Call a gateway with plain HTTP, in ways that no SDK would."""

import contextlib
import itertools
import json

TEXT = ["input:text/plain", "output:text/plain"]
PUSH = ("pushNotifications", "output:image/png")
"""What a webhook needs of the usual agent, beyond plain text."""
HOOK = {"url": "https://hooks.invalid/never-called"}

_serial = itertools.count()


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def send(*parts, method="SendMessage", params=None, **members):
    """A part may be its text alone."""
    role = "user" if "/" in method else "ROLE_USER"
    listed = [{"text": part} if isinstance(part, str) else part for part in parts or ["hi"]]
    message = {"messageId": f"m{next(_serial)}", "role": role, "parts": listed} | members
    return rpc(method, message=message, **(params or {}))


def old_send(*parts, **members):
    return send(*parts, method="message/send", **members)


def configured(method="SendMessage", **configuration):
    return send(method=method, params={"configuration": configuration})


def code_of(reply):
    """The stable code of a refusal, where either version has it."""
    data = reply["error"]["data"]
    return (data[0]["metadata"] if isinstance(data, list) else data)["capneg"]


async def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    async for line in response.aiter_lines():
        if line.startswith("data:"):
            yield json.loads(line[5:])


class Caller:
    """Holds one grant, and speaks its version unless told otherwise."""

    def __init__(self, http, served, agent, grant):
        self.http, self.served, self.agent, self.grant = http, served, agent, grant

    def request(self, body, headers=None, query=""):
        own = {"a2a-version": self.grant.decision.agreed.protocol.version}
        stated = self.grant.headers("POST", self.served.url) | own | (headers or {})
        return {
            "method": "POST",
            "url": self.served.url + query,
            "headers": {name: value for name, value in stated.items() if value is not None},
            "content": body if isinstance(body, bytes) else json.dumps(body),
        }

    async def post(self, body, headers=None, query=""):
        return await self.http.request(**self.request(body, headers, query))

    async def result(self, *request):
        reply = (await self.post(*request)).json()
        assert "error" not in reply, reply
        return reply.get("result")

    async def refusal(self, *request):
        """The HTTP status and both codes, once it is sure that the agent received nothing."""
        before = len(self.served.upstream.received)
        response = await self.post(*request)
        assert len(self.served.upstream.received) == before, request
        return response.status_code, response.json()["error"]["code"], code_of(response.json())

    @contextlib.asynccontextmanager
    async def stream(self, body):
        async with (
            self.http.stream(**self.request(body)) as response,
            contextlib.aclosing(events_of(response)) as events,
        ):
            yield events
