import json

import pytest

import capneg
from tests.readers.builders import URL, a2a_request, card, interface, versions

SCHEMES = {
    "jwt": {"type": "http", "scheme": "Bearer"},
    "key": {"apiKeySecurityScheme": {"name": "X-Key"}},
    "tls": {"type": "mutualTLS"},
}


def test_a_tidy_card_needs_no_warning(read, warned):
    flags = {"streaming": True, "push_notifications": "true", "stateTransitionHistory": False}
    skills = [{"id": "read", "outputModes": ["image/png"]}]
    tidy = card(capabilities=flags, skills=skills, defaultInputModes="text/plain", version="2")
    assert read(tidy) == {
        "agent": "cafe",
        "version": "2",
        "protocols": [{"name": "a2a", "versions": ["0.3.0"]}],
        "options": {"transport": ["JSONRPC"]},
        "features": ["pushNotifications", "streaming", "input:text/plain", "output:image/png"],
        "skills": ["read"],
        "endpoints": [
            {"url": URL, "protocol": "a2a", "version": "0.3.0", "options": {"transport": "JSONRPC"}}
        ],
    }
    assert not warned()


def test_a_card_with_only_interfaces_has_an_endpoint(read):
    offer = read({"supportedInterfaces": [interface("1.0", "JSONRPC")]})
    agreed = capneg.decide(a2a_request("1.0"), offer).agreed
    assert (agreed.endpoints, agreed.protocol.version) == ((URL,), "1.0")
    assert agreed.options == {"transport": "JSONRPC"}


@pytest.mark.parametrize(
    ("version", "transport", "endpoints"),
    [
        ("0.3", "JSONRPC", (URL,)),
        ("1.0.1", "GRPC", ("agent.test:443",)),
        ("1.0", "GRPC", ("agent.test:443",)),
        ("0.3", "GRPC", None),
        ("1.0", "JSONRPC", None),
    ],
)
def test_a_version_keeps_its_transport_and_endpoint(read, version, transport, endpoints):
    offer = read(card(supportedInterfaces=[interface("1.0.1", "grpc", "agent.test:443")]))
    agreed = capneg.decide(a2a_request(version, transport), offer).agreed
    assert (agreed and agreed.endpoints) == endpoints


def test_a_leftover_url_adds_no_version_and_no_transport(read, warned):
    listed = [interface("1.0", "REST")]
    offer = read(card(protocolVersion=None, preferredTransport=None, supportedInterfaces=listed))
    assert (versions(offer), offer["options"]) == (["1.0"], {"transport": ["HTTP+JSON"]})
    assert not warned()


@pytest.mark.parametrize(
    ("changes", "expected", "warning"),
    [
        ({"protocolVersion": None}, ["0.3"], "assuming 0.3"),
        ({"protocolVersion": "2025-06-18"}, ["0.3"], "no version of A2A"),
        ({"protocolVersion": "latest"}, ["0.3"], "no version of A2A"),
        ({"protocolVersion": "A2A/0.2.5"}, ["0.2.5"], ""),
        ({"protocolVersions": ["1.0", "0.3"]}, ["0.3.0", "1.0"], ""),
        (
            {"url": None, "supportedInterfaces": interface("1.0", "GRPC")},
            ["1.0", "0.3.0"],
            "no URL",
        ),
        ({"preferredTransport": None}, ["0.3.0"], "assuming JSONRPC"),
        (
            {
                "protocolVersion": None,
                "preferredTransport": None,
                "authentication": {"schemes": []},
            },
            ["0.1"],
            "assuming 0.1",
        ),
    ],
)
def test_versions(read, warned, changes, expected, warning):
    assert versions(read(card(**changes))) == expected
    assert warning in warned()


def test_an_unquoted_version_keeps_its_spelling(read):
    assert versions(read(json.dumps(card()).replace('"0.3.0"', "1.10"))) == ["1.10"]
    yaml = f"name: a\nurl: {URL}\nprotocolVersion: 1.10\ncapabilities: {{streaming: true}}"
    offer = read(yaml, "card.yaml")
    assert (versions(offer), offer["features"]) == (["1.10"], ["streaming"])


@pytest.mark.parametrize(
    "url",
    ["", "FILL_ME_IN", "/a2a", "https://${HOST}/", "https://<host>", "https://u:pw@a.test", 7],
)
def test_a_url_that_leads_nowhere_gives_no_endpoint(read, warned, url):
    assert "endpoints" not in read(card(url=url))
    assert "no endpoint" in warned()
    assert "pw" not in warned().partition(": ")[2]


def test_an_unknown_binding_is_kept_but_none_is_not(read, warned):
    others = [{"url": URL, "transport": name} for name in ("websocket", "none", "*", "Json-RPC")]
    transports = read(card(additionalInterfaces=others))["options"]["transport"]
    assert transports == ["JSONRPC", "websocket"]
    assert "'websocket' is no standard" in warned()


@pytest.mark.parametrize(
    ("changes", "auth"),
    [
        ({"security": [{"jwt": []}, {"tls": [], "key": []}]}, ["bearer", "apikey+mtls"]),
        ({"securityRequirements": [{"schemes": {"jwt": {"list": []}}}, {}]}, ["bearer", "none"]),
        ({"security": {"key": []}}, ["apikey"]),
        ({"security": ["jwt"], "securityRequirements": []}, ["bearer"]),
        ({"security": [{"oauth2": ["read"]}]}, ["oauth2"]),
        ({"security": []}, ["bearer", "apikey", "mtls", "none"]),
        ({}, ["bearer", "apikey", "mtls"]),
        ({"securitySchemes": {}, "security": []}, None),
        ({"authentication": {"schemes": ["Bearer", {"type": "apiKey"}]}}, ["bearer", "apikey"]),
        ({"authentication": {"schemes": "OAuth2", "required": False}}, ["oauth2", "none"]),
        ({"authentication": {"type": "api_key"}}, ["apikey"]),
        ({"authentication": [{"scheme": "x402"}]}, ["x402"]),
        ({"authentication": "none"}, None),
        ({"authentication": {"schemes": ["public"], "credentials": None}}, None),
    ],
)
def test_auth(read, changes, auth):
    assert read(card(**{"securitySchemes": SCHEMES} | changes))["options"].get("auth") == auth


@pytest.mark.parametrize(
    "changes",
    [
        {"security": [{"undefined": []}]},
        {"security": [{"jwt": [], "odd": []}], "securitySchemes": SCHEMES | {"odd": {}}},
        {"security": [None]},
        {"security": True},
        {"securityRequirements": [{"schemes": 5}]},
        {"authentication": {"required": True}},
        {"authentication": {"schemes": [{}]}},
        {"capabilities": {"extensions": [{"required": True}]}},
        {"capabilities": {"extensions": [{"uri": "urn:*", "required": True}]}},
        {"capabilities": {"extensions": [{"uri": "u" * 1020, "required": True}]}},
        {"preferred_transport": "GRPC"},
    ],
)
def test_a_demand_that_cannot_be_read_is_never_skipped(read, changes):
    with pytest.raises(capneg.InvalidInput, match=r"security|authentication|extensions|twice"):
        read(card(**changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"capabilities": {"extensions": [{"uri": "urn:pay", "required": True}, "urn:pay"]}},
        {"capabilities": {"extensions": {"uri": "urn:pay", "required": "yes"}}},
        {"capabilities": {"extensions": {"urn:pay": {"required": "true"}}}},
        {"extensions": [{"uri": "urn:pay", "required": True}]},
    ],
)
def test_a_required_extension_must_be_agreed(read, changes):
    offer = read(card(**changes))
    assert capneg.decide(a2a_request("0.3"), offer).outcome == "rejected"
    asking = a2a_request("0.3", want={"features": ["extension:urn:pay"]})
    assert capneg.decide(asking, offer).outcome == "agreed"


def test_a_skill_without_an_id_goes_by_its_name(read, warned):
    assert read(card(skills=["a", {"name": "B c"}, {"id": "a"}, {}]))["skills"] == ["a", "B c"]
    assert "3 of 4 skills have no id" in warned()
    assert read(card(skills={"a": {"name": "A"}}))["skills"] == ["a"]


def test_a_name_that_cannot_be_held_is_left_out_and_shown_safely(read, warned):
    names = ["*", "a\u200bb", "\x1b[2J", "x" * 2000, " read", "read"]
    offer = read(card(skills=[{"id": name} for name in names], defaultInputModes=["*/*"]))
    assert (offer["skills"], offer.get("features")) == (["read"], None)
    assert warned().count("is left out") == 6
    assert warned().replace("\n", "").isprintable()


def test_a_wrapped_card_is_found(read):
    assert read({"agentCard": card()}) == read({"jsonrpc": "2.0", "result": card()}) == read(card())
