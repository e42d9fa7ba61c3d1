"""Files that are easily read as offering more than they do."""

import pytest

import capneg
from tests.readers.builders import card, interface, tool, versions

HELLO = {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": {"name": "fs"}}
BEARER = {"b": {"type": "http", "scheme": "bearer"}}


def reply(result):
    return {"jsonrpc": "2.0", "id": 1, "result": result}


def test_the_catalogues_of_two_servers_are_not_merged(read):
    with pytest.raises(capneg.InvalidInput, match="two servers, 'fs' and 'shell'"):
        read([{"name": "fs", "tools": [tool("a")]}, {"name": "shell", "tools": [tool("b")]}])


def test_of_two_lists_in_a_log_the_last_counts(read):
    pages = [{"tools": [tool("gone")]}, {"tools": [tool("a")], "nextCursor": ""}]
    assert read(list(map(reply, [*pages, {"tools": [tool("b")]}])))["tools"] == ["a", "b"]


def test_the_clients_half_of_a_handshake_adds_nothing(read):
    client = {"protocolVersion": "2025-11-25", "capabilities": {"roots": {}}, "clientInfo": {}}
    descriptor = read([client, HELLO])
    assert (versions(descriptor), descriptor.get("features")) == (["2024-11-05"], None)


def test_tools_beside_a_handshake_are_read(read):
    assert read({"initialize": HELLO, "tools": [tool("a")]})["tools"] == ["a"]


def test_a_server_with_a_dated_version_is_no_card(read):
    server = {"name": "fs", "url": "https://a.test", "capabilities": {"tools": {}}}
    descriptor = read(server | {"protocolVersion": "2025-06-18"})
    assert (descriptor["agent"], descriptor["protocols"][0]["name"]) == ("fs", "mcp")


def test_capabilities_are_counted_before_they_are_tied_to_revisions(read):
    replies = [
        {
            "protocolVersion": f"2025-01-0{day}",
            "capabilities": {f"c{day}x{n}": {} for n in range(300)},
        }
        for day in (1, 2)
    ]
    with pytest.raises(capneg.InvalidInput, match="capabilities: has more than 512"):
        read(replies)


@pytest.mark.parametrize(
    ("changes", "auth"),
    [
        ({"authSchemes": [{"scheme": "apiKey"}]}, ["apikey"]),
        (
            {"securitySchemes": BEARER, "securityRequirements": [{}], "security": [{"b": []}]},
            ["bearer"],
        ),
    ],
)
def test_a_card_that_needs_authentication_is_not_anonymous(read, changes, auth):
    assert read(card(**changes))["options"]["auth"] == auth


@pytest.mark.parametrize("loose", ["0.2.x", ">=0.2", "^0.2.5", "0.2 (draft)"])
def test_a_loose_version_is_not_replaced_by_a_higher_one(read, loose):
    assert versions(read(card(protocolVersion=loose))) == ["0.2"]
    listed = card(protocolVersion="1.0", supportedInterfaces=[interface(loose, "GRPC")])
    assert {"conflict": ["protocol:a2a==1.0", "option:transport=GRPC"]} in read(listed)[
        "constraints"
    ]


def test_misplaced_keys_of_a_card_still_bind(read):
    extensions = {"extensions": {"urn:pay": "required"}}
    descriptor = read(card(preferredTransport=None, transport="grpc", capabilities=extensions))
    assert descriptor["options"]["transport"] == ["GRPC"]
    assert descriptor["constraints"] == [{"needs": ["feature:extension:urn:pay"]}]
