import hashlib
import json

import pytest

import capneg
from capneg._readers import tool_digest
from tests.readers.builders import tool, versions

HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "Git Server", "version": "1"},
}
PAGES = [{"tools": [tool("a")], "nextCursor": ""}, {"tools": [tool("b")], "nextCursor": None}]
REPLIES = [{"jsonrpc": "2.0", "id": n, "result": r} for n, r in enumerate([HELLO, *PAGES])]
ASKED = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {"protocolVersion": "2099"}}
FAILURE = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32601, "message": "No \x1b such method"}}


@pytest.mark.parametrize(
    "content",
    [
        {"initialize": HELLO, "tools/list": PAGES},
        {"initialize": REPLIES[0], "tools/list": REPLIES[1:]},
        HELLO | {"tools": [tool("a"), tool("b")]},
        REPLIES,
        [HELLO, *PAGES],
        "\n".join(map(json.dumps, [ASKED, *REPLIES])),
        "HTTP/1.1 200 OK\r\n\r\n"
        + "".join(f"event: message\r\ndata: {json.dumps(reply)}\r\n\r\n" for reply in REPLIES),
    ],
    ids=["capture", "envelopes", "merged", "array", "results", "lines", "events"],
)
def test_every_way_to_save_replies_gives_one_descriptor(read, warned, content):
    assert read(content, "saved") == {
        "agent": "git-server",
        "version": "1",
        "protocols": [{"name": "mcp", "versions": ["2025-06-18"]}],
        "features": ["tools"],
        "tools": ["a", "b"],
        "tool_digests": {name: tool_digest(tool(name)) for name in "ab"},
    }
    assert not warned()


@pytest.mark.parametrize("content", [PAGES[1], REPLIES[2], [tool("b")], tool("b"), [{"name": "b"}]])
def test_bare_tools_never_pass_a_floor(read, warned, content):
    offer = read(content, "My Tools.json")
    assert (offer["agent"], offer["tools"], versions(offer)) == ("my-tools", ["b"], ["2024-11-05"])
    assert "assuming the oldest" in warned()
    assert "assuming 'my-tools'" in warned()


def test_a_capability_holds_only_for_the_revisions_that_declare_it(read):
    capabilities = {
        "resources": {"subscribe": True},
        "extensions": {"io.x/ui": {}},
        "logging": None,
    }
    found = {"supportedVersions": ["2026-07-28"], "capabilities": capabilities}
    offer = read({"server/discover": found, "initialize": HELLO})
    assert offer["features"] == ["extension:io.x/ui", "resources", "resources.subscribe", "tools"]
    wish = {"agent": "a", "want": {"features": ["resources", "tools"]}}
    for revision, granted in (("2026-07-28", ("resources",)), ("2025-06-18", ("tools",))):
        request = wish | {"protocols": [{"name": "mcp", "versions": [revision]}]}
        assert capneg.decide(request, offer).agreed.features == granted


def test_a_missing_page_is_reported(read, warned):
    assert read(PAGES[0])["tools"] == ["a"]
    assert "is incomplete" in warned()


def test_a_failure_beside_results_is_a_warning(read, warned):
    assert read([FAILURE, *REPLIES])["tools"] == ["a", "b"]
    assert r"-32601: 'No \x1b such method'" in warned()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FAILURE, "only the error -32601"),
        (ASKED, "no result of initialize"),
        ([HELLO, HELLO | {"serverInfo": {"name": "other"}}], "two servers"),
        ({"tools/list": {"tools": "a"}}, "not a list"),
        ({"tools": [{"name": "a"}] * 10_001}, "more than 10,000"),
    ],
)
def test_what_describes_no_one_server_is_an_error(read, content, message):
    with pytest.raises(capneg.InvalidInput, match=message):
        read(content)


def test_only_a_tool_that_no_grant_can_name_is_left_out(read, warned):
    names = ["db", "db:drop", "read_*", "two words", "two words", "a"]
    offer = read({"tools": [*map(tool, names), tool("a", title="A"), 5]})
    assert offer["tools"] == list(offer["tool_digests"]) == ["db", "db:drop", "two words"]
    assert "'a' is left out: it has two different definitions" in warned()


def test_a_digest_is_of_the_canonical_form(read):
    expected = hashlib.sha256('{"inputSchema":{"a":1,"b":0.5},"name":"é"}'.encode()).hexdigest()
    for name, text in {
        "a.json": '{"tools": [{"name": "\\u00e9", "inputSchema": {"b": 0.50, "a": 1.0}}]}',
        "a.yaml": "tools: [{inputSchema: {a: 1, b: 5e-1}, name: é}]",
    }.items():
        assert read(text, name)["tool_digests"] == {"é": f"sha256:{expected}"}


def test_a_digest_shows_every_change_and_no_reordering():
    values = [2**63, 2**63 - 1, str(2**63), "\ud83d", "\ud83e", r"\ud83d", True, 1]
    definitions = [tool("a", default=value) for value in values]
    digests = list(map(tool_digest, definitions))
    assert len(set(digests)) == len(values)
    assert [tool_digest(dict(reversed(d.items()))) for d in definitions] == digests


@pytest.mark.parametrize("count", [1000, 5000])
def test_a_large_server_is_within_the_limits(read, count):
    names = [f"list_repository_advisories_{n:04}" for n in range(count)]
    tools = [tool(name, description="Does it. " * 200) for name in names]
    assert read({"tools": tools})["tools"] == names
