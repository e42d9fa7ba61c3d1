"""A document that names a profile decides as it would with the profile written out."""

import pytest

import capneg

SPOKEN = {
    "protocols": [{"name": "mcp", "versions": ["1", "2"]}, {"name": "a2a", "versions": ["1"]}],
    "options": {"encoding": ["json", "cbor"]},
    "limits": {"page": 10},
    "constraints": [{"if": "feature:streaming", "needs": ["option:encoding=cbor"]}],
}
CAPABILITIES = {"tools": ["read", "write", "bash"], "skills": ["python"], "features": ["streaming"]}
SCOPE = {"read": ["/p/**"], "write": ["/p/src/**", "/tmp/**"]}
PROFILE = SPOKEN | CAPABILITIES | {"scope": SCOPE | {"forbid": ["/p/.git"]}}
EVERYTHING = {"tools": "*", "skills": "*", "features": "*", "scope": {"read": "/", "write": "/"}}
POLICY = {
    "profiles": {"coder@2": PROFILE, "coder@1": {"tools": "read"}},
    "rules": [{"name": "open", "allow": EVERYTHING}],
}
NAMED = {"profile": "coder@2"}
WIDE = SPOKEN | EVERYTHING | CAPABILITIES | {"constraints": [], "limits": {}}


def decide(request, offer, policy=POLICY):
    return capneg.decide({"agent": "planner"} | request, {"agent": "coder"} | offer, policy)


def test_a_descriptor_offers_its_profile_and_a_request_requires_it():
    written = SPOKEN | {"require": CAPABILITIES | {"scope": SCOPE}, "forbid": "/p/.git"}
    expected = decide(written, PROFILE)
    assert expected.outcome == "agreed"
    assert decide(NAMED, WIDE) == decide(written, WIDE)
    assert decide(NAMED, NAMED) == expected
    assert decide(NAMED, SPOKEN | {"profile": "coder@1"}).outcome == "rejected"


@pytest.mark.parametrize("side", ["request", "descriptor"])
def test_removals_come_out_and_additions_go_first(side):
    remove = {"tools": "bash", "skills": "python", "features": "streaming", "protocols": "mcp"}
    remove |= {"options": {"encoding": "json"}, "scope": {"write": "/tmp/**"}}
    own = NAMED | {"remove": remove, "options": {"encoding": "xml"}, "limits": {"page": 50}}
    other = WIDE | {
        "options": {"encoding": ["json", "cbor", "xml"]},
        "tools": ["read", "write", "x"],
    }
    if side == "request":
        decision = decide(own | {"require": {"tools": "x"}}, other)
    else:
        request = {key: other[key] for key in SPOKEN} | {"strategy": "provider"}
        decision = decide(
            request | {"want": EVERYTHING | {"features": "streaming"}}, own | {"tools": "x"}
        )
    agreed = decision.agreed
    assert (agreed.tools, agreed.skills, agreed.features) == (("read", "write", "x"), (), ())
    assert (agreed.protocol.name, agreed.options) == ("a2a", {"encoding": "xml"})
    assert agreed.limits == {"page": 50}
    assert decision.allows(write="/p/src/a")
    assert not decision.allows(write="/tmp/a")
    assert not decision.allows(read="/p/.git/config")


def test_a_profile_is_no_allow():
    policy = POLICY | {"rules": [{"name": "narrow", "allow": {"tools": "read"}}]}
    assert decide(SPOKEN | {"want": {"tools": "*"}}, NAMED, policy).agreed.tools == ("read",)


def test_a_fallback_replaces_what_the_profile_requires_but_not_what_it_forbids():
    request = NAMED | {"fallback": [{"require": {"scope": {"read": "/p/**"}}}]}
    decision = decide(request, WIDE | {"tools": []})
    assert (decision.tier, decision.allows(read="/p/.git/config")) == (1, False)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"profile": "coder@3"}, "profile: .* not define coder@3; it has coder@1, coder@2"),
        ({"profile": "coder"}, "profile: 'coder' is not a profile's name and version"),
        ({"remove": {"tools": "bash"}}, "no profile is named"),
        (NAMED | {"remove": {"tools": "bash:rm"}}, "remove.tools: coder@2 does not list 'bash:rm'"),
        (NAMED | {"remove": {"options": {"auth": "none"}}}, "remove.options.auth"),
        (NAMED | {"remove": {"scope": {"read": "/p/a"}}}, "use forbid"),
        (NAMED | {"remove": {"scope": {"forbid": "/p/.git"}}}, "unknown key 'forbid'"),
    ],
)
def test_a_slip_is_an_error_on_either_side(document, message):
    for source, sides in {"request": (document, {}), "descriptor": ({}, document)}.items():
        with pytest.raises(capneg.InvalidInput, match=f"^{source}: .*{message}"):
            decide(*sides)


@pytest.mark.parametrize(
    ("remove", "message"),
    [
        ({"tools": "bash:rm"}, "still has a tool that covers 'bash:rm'"),
        ({"scope": {"read": "/p/secrets/**"}}, "still has '/p/secrets' by another pattern"),
    ],
)
def test_a_removal_that_another_entry_covers_is_an_error(remove, message):
    profile = {"tools": ["bash", "bash:rm"], "scope": {"read": ["/p/**", "/p/secrets/**"]}}
    policy = POLICY | {"profiles": {"coder@2": profile}}
    with pytest.raises(capneg.InvalidInput, match=message):
        decide({}, NAMED | {"remove": remove}, policy)
    wider_ones = {"remove": {"tools": "bash", "scope": {"read": "/p/**"}}}
    assert decide({}, NAMED | wider_ones, policy).outcome == "agreed"


def test_a_profile_needs_a_policy():
    with pytest.raises(capneg.InvalidInput, match="none is given") as caught:
        decide(NAMED, {}, None)
    assert caught.value.code == "unknown_profile"
