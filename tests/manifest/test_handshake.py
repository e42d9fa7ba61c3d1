"""A binding never holds more than its manifest, and its status notices every change."""

import random

import agent_capability_negotiation as theirs
import pytest

import capneg.manifest as ours
from tests.manifest.support import KEY, NOW, advertised, bound, made, resigned


def status(data, **options):
    data = data if isinstance(data, dict) else data.to_dict()
    return ours.Negotiation.from_dict(data).status(**{"secret_key": KEY} | options)


@pytest.mark.parametrize(
    ("manifest", "options", "code"),
    [
        ({}, {"agreed_scope_read": ["/**"]}, "scope_exceeds_manifest"),
        ({}, {"agreed_scope_write": ["/p/**"]}, "scope_exceeds_manifest"),
        ({}, {"agreed_scope_read": ["/p/secrets/key"]}, "scope_exceeds_manifest"),
        ({}, {"agreed_scope_read": ["/p/../etc/**"]}, "scope_exceeds_manifest"),
        ({}, {"agreed_scope_read": ["src/**"]}, "scope_exceeds_manifest"),
        ({"scope": {"read": ["/p/*"]}}, {"agreed_scope_read": ["/p/**"]}, "scope_exceeds_manifest"),
        ({"scope": {"read": ["/p"]}}, {"agreed_scope_read": ["/p/"]}, "scope_exceeds_manifest"),
        ({}, {"agreed_forbid": ["!/p/secrets/**"]}, "unreadable_scope"),
        ({}, {"agreed_scope_read": "/p/**"}, "invalid_negotiation"),
        ({}, {"binding_ttl_seconds": 0}, "invalid_negotiation"),
        ({"issued_at": NOW - 3600}, {}, "manifest_expired"),
        ({"issued_at": NOW + 61}, {}, "manifest_not_yet_valid"),
        ({"secret_key": "another"}, {}, "manifest_bad_signature"),
        ({"secret_key": ""}, {}, "manifest_bad_signature"),
        ({"agent": "Coder"}, {}, "agent_mismatch"),
    ],
)
def test_a_refused_bind_changes_nothing(manifest, options, code):
    negotiation = advertised(manifest=made(**manifest))
    before = negotiation.to_dict()
    with pytest.raises(ours.NegotiationError) as caught:
        ours.bind(negotiation, secret_key=KEY, **options)
    assert (caught.value.code, negotiation.to_dict()) == (code, before)


@pytest.mark.parametrize(("key", "code"), [(KEY, "manifest_bad_signature"), ("", "inconsistent")])
def test_a_manifest_that_changed_after_it_was_advertised_is_not_bound(key, code):
    manifest = made()
    negotiation = advertised(manifest=manifest)
    manifest.scope["write"].append("/etc/**")
    with pytest.raises(ours.BindingRefused) as caught:
        ours.bind(negotiation, agreed_scope_write=["/etc/**"], secret_key=key)
    assert caught.value.code == code


def test_a_binding_inherits_what_the_manifest_takes_away():
    assert bound(agreed_forbid=["/p/x"]).agreed_scope["forbid"] == ["/p/x", "/p/secrets/**"]
    manifest = made(scope={"read": ["/p/**"], "write": ["/p/**", "!/p/lock"]})
    alone = bound(manifest=manifest, agreed_scope_read=[], agreed_scope_write=["/p/**"])
    assert alone.agreed_scope == {"read": [], "write": ["/p/**"], "forbid": ["/p/lock"]}
    both = bound(manifest=manifest, agreed_scope_write=["/p/**"])
    assert both.agreed_scope == {"read": ["/p/**"], "write": ["/p/**", "!/p/lock"], "forbid": []}


def test_random_bindings_stay_inside_their_manifests():
    chance = random.Random(3)
    patterns = [
        "/**",
        "/a/**",
        "/a/*",
        "/a/",
        "/a/b",
        "/*/b/**",
        "/{a,b}/a",
        "b",
        "/a/[!a]",
        "**/a",
    ]
    paths = ["/a", "/b", "/a/a", "/a/b", "/a/B", "/b/a", "/b/b", "/a/b/a", "/a/a/b"]

    def entries():
        return chance.sample(patterns, 2) + ["!" + chance.choice(patterns[3:])] * chance.randint(
            0, 1
        )

    made_bindings = 0
    for _ in range(150):
        forbid = chance.sample(patterns[3:], chance.randint(0, 1))
        manifest = made(scope={"read": entries(), "write": ["/**", *entries()], "forbid": forbid})
        try:
            negotiation = bound(
                manifest=manifest, agreed_scope_read=entries()[1:], agreed_scope_write=entries()[1:]
            )
        except ours.BindingRefused:
            continue
        made_bindings += 1
        assert status(negotiation)["verdict"] == "valid"
        granted = made(scope=negotiation.agreed_scope)
        for path in paths:
            assert granted.scope_covers_read(path) <= manifest.scope_covers_read(path)
            assert granted.scope_covers_write(path) <= manifest.scope_covers_write(path)
    assert made_bindings > 15


def test_a_binding_never_outlives_its_manifest():
    negotiation = bound(manifest=made(issued_at=NOW - 3000), binding_ttl_seconds=9999)
    assert negotiation.binding_expires_at == NOW + 600
    assert status(negotiation, now=NOW + 599)["verdict"] == "valid"
    assert status(negotiation, now=NOW + 600)["verdict"] == "binding_expired"
    assert status(negotiation, now=NOW - 61)["verdict"] == "binding_not_yet_valid"
    undated = resigned(made(), issued_at=0, expires_at=0)
    assert bound(manifest=undated, binding_ttl_seconds=9999).binding_expires_at == NOW + 3600
    longer = bound(theirs, agreed_scope_read=["/p/a"], binding_ttl_seconds=9999)
    assert status(longer, accept_weak_binding=True)["valid_until"] == NOW + 3600
    assert status(longer, now=NOW + 3600)["verdict"] == "manifest_expired"


def edits(data):
    """Each changes the top of the file and its message alike, as a careful forger would."""
    query, advertise, bind = (message["payload"] for message in data["messages"])
    scope = data["agreed_scope"] | {"write": ["/p/src/**"]}
    manifest = made(tools=["sudo"]).to_dict()
    return {
        "scope": (bind, "agreed_scope", "agreed_scope", scope),
        "expiry": (bind, "expires_at", "binding_expires_at", NOW + 99),
        "parent": (query, "parent_id", "parent_id", "intruder"),
        "subagent": (query, "subagent_id", "subagent_id", "intruder"),
        "manifest": (advertise, "manifest", "manifest", manifest),
        "tag": (bind, "binding_id", "binding_id", data["binding_id"][:17]),
    }


@pytest.mark.parametrize("what", ["scope", "expiry", "parent", "subagent", "manifest", "tag"])
def test_an_edited_binding_is_noticed(what):
    data = bound().to_dict()
    payload, inner, outer, value = edits(data)[what]
    data[outer] = value
    assert status(data, secret_key=None)["verdict"] == "inconsistent"
    payload[inner] = value
    assert status(data)["verdict"] == "bad_binding_mac"
    del data["messages"][2]["payload"]["binding_mac"]
    found = status(data, accept_weak_binding=True)
    assert (found["verdict"], found["authenticated"]) == ("bad_binding_mac", "nothing")


def test_the_status_says_how_much_was_authenticated():
    older = {"agreed_scope_read": ["/p/a"]}
    cases = [
        (bound(), None, "no_key"),
        (bound(secret_key=""), KEY, "manifest_only"),
        (bound(theirs, **older), KEY, "tag_only"),
        (bound(), KEY, "whole_binding"),
    ]
    for negotiation, key, extent in cases:
        found = status(negotiation, secret_key=key, accept_weak_binding=True)
        assert (found["verdict"], found["authenticated"]) == ("valid", extent)
        strict = status(negotiation, secret_key=key, require_mac=True)["verdict"]
        assert strict == ("valid" if extent == "whole_binding" else "binding_not_authenticated")
    assert status(bound(), secret_key="another")["verdict"] == "bad_binding_tag"
    assert status(bound().to_dict() | {"negotiation_id": "neg-1"})["verdict"] == "bad_binding_tag"
    with pytest.raises(ours.ManifestError, match="missing secret_key"):
        status(bound(), secret_key="")


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"agreed_scope_read": ["/p/**"]}, "scope_exceeds_manifest"),
        ({"agreed_scope_read": ["/p/**"], "agreed_forbid": ["/p/secrets"]}, "valid"),
        ({"agreed_scope_read": ["/p/**"], "agreed_forbid": ["secrets"]}, "scope_exceeds_manifest"),
        ({"agreed_scope_read": ["/p/../etc"]}, "scope_exceeds_manifest"),
        ({"agreed_scope_read": ["~"]}, "unreadable_scope"),
        ({"agreed_scope_read": [], "subagent": "other"}, "agent_mismatch"),
    ],
)
def test_a_binding_from_the_package_is_judged_by_itself(options, verdict):
    assert status(bound(theirs, **options), accept_weak_binding=True)["verdict"] == verdict


@pytest.mark.parametrize("check", [ours.status_of, ours.Negotiation.status])
@pytest.mark.parametrize(("api", "key"), [(theirs, KEY), (theirs, ""), (ours, "")])
def test_a_binding_that_the_key_does_not_wholly_cover_is_not_valid(check, api, key):
    data = bound(api, agreed_scope_read=["/p/a"], secret_key=key).to_dict()
    payload, inner, outer, widened = edits(data)["scope"]
    payload[inner] = data[outer] = widened
    negotiation = ours.Negotiation.from_dict(data)
    found = check(negotiation, secret_key=KEY)
    assert (found["verdict"], found["valid_until"]) == ("binding_not_authenticated", 0)
    assert check(negotiation, secret_key=KEY, accept_weak_binding=True)["verdict"] == "valid"


def test_a_negotiation_that_is_not_yet_bound_needs_no_mac():
    assert status(advertised())["verdict"] == "valid"
    assert status(advertised(), require_mac=True)["verdict"] == "binding_not_authenticated"


def test_the_state_must_follow_from_the_messages():
    rejected = ours.reject(advertised(), "busy", "subagent")
    assert status(rejected, now=NOW + 9999)["verdict"] == "valid"
    revived = rejected.to_dict() | {"state": "advertised"}
    assert status(revived)["verdict"] == "inconsistent"
    with pytest.raises(ours.BindingRefused):
        ours.bind(ours.Negotiation.from_dict(revived))
    assert status(advertised().to_dict() | {"state": "bound"})["verdict"] == "inconsistent"
    for final in (rejected, bound()):
        for step in (ours.bind, lambda n: ours.reject(n, "x"), lambda n: ours.advertise(n, made())):
            with pytest.raises(ours.InvalidStateTransition):
                step(final)


def test_unknown_messages_and_payload_members_are_kept():
    data = advertised().to_dict()
    data["messages"].append({"kind": "NOTE", "payload": {"a": [1.5]}, "ts": NOW, "seq": 2})
    negotiation = ours.bind(ours.Negotiation.from_dict(data), secret_key=KEY)
    assert negotiation.to_dict()["messages"][:3] == data["messages"]
    assert status(negotiation)["verdict"] == "valid"


def test_any_damage_to_a_file_gives_a_verdict_or_a_clear_error():
    data = bound().to_dict()
    bind = data["messages"][2]
    places = [data, data["agreed_scope"], bind, bind["payload"], data["messages"][1]["payload"]]
    for place in places:
        for name, original in list(place.items()):
            for junk in (None, -1, "é\ud800", [[]], {"a": 1}):
                place[name] = junk
                try:
                    verdict = status(data)["verdict"]
                except (ours.NegotiationError, ours.ManifestError):
                    continue
                harmless = name in ("seq", "created_at", "updated_at") or not (junk or original)
                assert verdict != "valid" or harmless, (name, junk)
            place[name] = original


@pytest.mark.parametrize("write", [["!/nothing"], ["/out/**", "!/out/keep"]])
def test_a_binding_has_no_negation_that_it_can_do_without(write):
    manifest = ours.create_manifest("sub", ["x"], scope={"write": ["/out/**"]})
    bound = ours.bind(
        ours.advertise(ours.issue_query("p", "sub"), manifest), agreed_scope_write=write
    )
    assert bound.agreed_scope["write"] == write[:-1]
    assert bound.agreed_scope["forbid"] == ["/out/keep"] * (len(write) - 1)
