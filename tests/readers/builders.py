"""Small cards and tools."""

URL = "https://agent.test/a2a"


def card(**changes):
    """A card of 0.3 that needs no assumption. None removes a key."""
    whole = {
        "name": "Café",
        "protocolVersion": "0.3.0",
        "url": URL,
        "preferredTransport": "JSONRPC",
        "capabilities": {},
        "skills": [{"id": "read"}],
    }
    return {key: value for key, value in (whole | changes).items() if value is not None}


def interface(version, binding, url=URL):
    return {"url": url, "protocolBinding": binding, "protocolVersion": version}


def a2a_request(version, transport="JSONRPC", **more):
    protocols = [{"name": "a2a", "versions": [version]}]
    return {"agent": "a", "protocols": protocols, "options": {"transport": [transport]}} | more


def tool(name, **more):
    return {"name": name, "description": "Does it.", "inputSchema": {"type": "object"}} | more


def versions(descriptor):
    (protocol,) = descriptor["protocols"]
    return protocol["versions"]
