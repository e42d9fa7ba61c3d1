"""A caller of `serve` that holds its own grant, and speaks plain HTTP."""

from capneg._upstream import VERSION_HEADER, mirrored_headers, stated_version

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}}


class Caller:
    """Plain HTTP under one grant."""

    def __init__(self, http, grant):
        self.http, self.grant = http, grant
        (self.url,) = grant.decision.agreed.endpoints
        self.headers = {}

    def post(self, body, **headers):
        sent = self.grant.headers("POST", self.url) | mirrored(body) | self.headers | headers
        sent = {name: value for name, value in sent.items() if value is not None}
        return self.http.post(self.url, json=body, headers=sent)

    async def ask(self, method, **params):
        response = await self.post(request(method, **params))
        if session := response.headers.get("mcp-session-id"):
            self.headers["mcp-session-id"] = session
        return response.json()

    def call(self, name):
        return self.ask("tools/call", name=name)


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def asking(agent, revision="2025-11-25", tools=("*",)):
    protocols = [{"name": "mcp", "versions": [revision]}]
    return {"agent": agent.name, "protocols": protocols, "want": {"tools": tools}}


def mirrored(body):
    """The headers that a stateless request needs."""
    version = isinstance(body, dict) and stated_version(body)
    return mirrored_headers(body) | {VERSION_HEADER: version} if version else {}
