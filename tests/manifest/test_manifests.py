"""Signatures, dates, tokens, differences and limits."""

import base64
import pickle

import pytest

import capneg.manifest as ours
from tests.manifest.support import KEY, NOW, made, resigned


def test_a_known_signature():
    manifest = ours.create_manifest("a", ["x"], issued_at=1735689600, secret_key=KEY)
    digest = "570f9b6b87de2f7fbdfc5a91e7b08030fb27c47246bf3c778008fdd146985ce6"
    assert manifest.signature == ours.SIG_PREFIX + digest


@pytest.mark.parametrize(
    ("changes", "now", "reason"),
    [
        ({}, NOW + 3599, "valid"),
        ({}, NOW + 3600, "manifest expired"),
        ({}, NOW - ours.CLOCK_SKEW_SECONDS, "valid"),
        ({}, NOW - ours.CLOCK_SKEW_SECONDS - 1, "manifest not yet valid"),
        ({"expires_at": NOW + 10}, NOW + 10, "manifest expired"),
        ({"expires_at": 0}, NOW + 3599, "valid"),
        ({"expires_at": 0}, NOW + 3600, "manifest expired"),
        ({"expires_at": NOW + 9999}, NOW + 3600, "manifest expired"),
        ({"issued_at": 0}, NOW + 3599, "valid"),
        ({"issued_at": 0, "expires_at": 0}, 10**11, "valid"),
    ],
)
def test_dates(changes, now, reason):
    manifest = resigned(made(), **changes)
    assert ours.verify_manifest(manifest, KEY, now=now) == (reason == "valid", reason)
    assert ours.verify_manifest(manifest, KEY, now=now, check_ttl=False) == (True, "valid")


@pytest.mark.parametrize(
    "change", [{"tools": ["sudo"]}, {"signature": "hmac-sha256:é"}, {"model": "\ud800"}], ids=ascii
)
def test_a_wrong_signature_is_never_let_through_or_replaced(change):
    manifest = ours.manifest_from_dict(made().to_dict() | change)
    verdict = ours.verify_manifest(manifest, KEY, require_signature=False)
    assert verdict == (False, "signature mismatch")
    with pytest.raises(ours.ManifestError):
        ours.tokenize_manifest(manifest, KEY)


def test_tokenize_refuses_another_key_and_leaves_the_manifest_alone():
    with pytest.raises(ours.SignatureError) as caught:
        ours.tokenize_manifest(made(), "another")
    assert pickle.loads(pickle.dumps(caught.value)).code == "bad_signature"
    unsigned = made(secret_key="")
    assert ours.untokenize_manifest(ours.tokenize_manifest(unsigned, KEY), KEY) == made()
    assert unsigned.signature == ""


def test_a_token_may_be_padded_wrapped_or_in_the_other_alphabet():
    manifest = made(skills=["???>>>~~~"])
    spelled = base64.encodebytes(ours.canonical_json(manifest.to_dict()).encode()).decode()
    assert {"+", "/", "\n"} <= set(spelled)
    assert ours.untokenize_manifest(spelled, KEY) == manifest


@pytest.mark.parametrize("token", ["", None, "a", "é", "e30!", "W10", "eyJhIjoxLCJhIjoyfQ", "_w"])
def test_what_is_no_token_is_refused(token):
    with pytest.raises(ours.ManifestError) as caught:
        ours.untokenize_manifest(token, KEY)
    assert caught.value.code == "invalid_token"


def test_names_and_paths_that_people_have_are_accepted():
    tools = ["web-search", "fs.read", "github/create_issue", "2fa", "python:3.11"]
    manifest = made(tools=tools, scope={"read": ["/My Files/résumé/**", "/n/@types/c++/**"]})
    assert manifest.scope_covers_read("/My Files/re\u0301sume\u0301/a")
    assert not any(map(ours.is_valid_tool_token, ["", "a b", "a:", "bash:*", "a:b:c", "x\n", 3]))
    bad = ["", None, "~/.ssh", "C:\\x", "/a\n", " /a", "/a/{b, c}", "/a b/../c", "/a\u200b"]
    assert not any(map(ours.is_valid_path_glob, bad))


def test_a_misspelt_forbid_is_not_dropped():
    with pytest.raises(ours.ManifestError, match="'forbidden' is not read, write or forbid"):
        made(scope={"read": ["/**"], "forbidden": ["/etc"]})


def test_the_diff_covers_every_member():
    manifest = made()
    assert ours.diff_manifests(manifest, made()).is_clean()
    for name, value in manifest.to_dict().items():
        if name in ("scope", "schema_version"):
            continue
        changed = value + {int: 1, str: "x", list: ["bash"]}[type(value)]
        diff = ours.diff_manifests(
            manifest, ours.manifest_from_dict(made().to_dict() | {name: changed})
        )
        assert diff.to_dict()["field_changes"] == {name: {"a": value, "b": changed}}
        assert not diff.is_clean()


def test_limits_are_named():
    assert len(made(tools=[f"tool_{n}" for n in range(10_000)]).tools) == 10_000
    deep = []
    deep.append(deep)
    cases = {
        "10,000 entries": {"tools": ["x"] * 10_001},
        "1,024 characters": {"tools": ["x" * 1025]},
        "65,536 characters": {"model": "x" * 65_537},
        "30 digits": {"ttl_seconds": 10**5000},
        "32 levels": {"version": deep},
        "1024 patterns": {"scope": {"read": ["/" + "{a,b}" * 40]}},
        "1024 KiB": {"scope": {"forbid": ["/" + "{a,b}" * 10] * 9999}},
    }
    for limit, data in cases.items():
        with pytest.raises(ours.ManifestError, match=limit):
            ours.manifest_from_dict({"tools": ["x"]} | data)


@pytest.mark.parametrize("name", ["forbids", "Forbid", "frobid", "forbidden", "deny", "exclude"])
def test_a_forbid_that_is_misspelt_or_misplaced_is_refused(name):
    data = {"tools": ["x"], "scope": {"read": ["/p/**"]}}
    stray = ["/p/secrets"]
    for changed in ({"scope": data["scope"] | {name: stray}}, {name: stray}, {"forbid": stray}):
        with pytest.raises(ours.ManifestError, match="would not be enforced"):
            ours.manifest_from_dict(data | changed)
    harmless = data | {name: [], f"x-{name}": stray, "format": "a"}
    assert ours.manifest_from_dict(harmless) == ours.manifest_from_dict(data)


SPARSE = {"tools": ["x"], "scope": {"read": ["/p/**"]}}


@pytest.mark.parametrize("name", ["fordid", "no_read", "read_deny", "prohibit", "anything"])
@pytest.mark.parametrize("value", [["/p/secrets"], "secrets", True])
def test_an_unknown_key_in_scope_is_refused(name, value):
    with pytest.raises(ours.ManifestError, match=f"scope: '{name}' would not be enforced"):
        ours.manifest_from_dict(SPARSE | {"scope": SPARSE["scope"] | {name: value}})


def test_an_empty_key_or_an_extension_in_scope_is_let_through():
    scope = SPARSE["scope"] | {"deny": [], "note": None, "x-deny": ["/p/secrets"]}
    assert ours.manifest_from_dict(SPARSE | {"scope": scope}) == ours.manifest_from_dict(SPARSE)


@pytest.mark.parametrize(
    "extra",
    [
        {"block_size": 4096},
        {"blockchain": "ethereum"},
        {"blockchain": {"rpc": "https://rpc.example/v1"}},
        {"exceptions": ["TimeoutError"]},
        {"excel_support": True},
        {"excel_support": ["application/vnd.ms-excel"]},
        {"denial_message": "Ask the operator and/or try again."},
        {"workdir": "/p"},
    ],
    ids=str,
)
def test_a_vendors_member_at_the_top_level_is_let_through(extra):
    assert ours.manifest_from_dict(SPARSE | extra) == ours.manifest_from_dict(SPARSE)


@pytest.mark.parametrize(
    "extra",
    [
        {"Deny": ["secrets"]},
        {"blocked_paths": ["/p/secrets"]},
        {"exclusions": "**/.env"},
        {"denylist": [".env"]},
        {"read_deny": ["secrets/*"]},
        {"fordid": {"read": ["/p/secrets"]}},
    ],
    ids=str,
)
def test_a_forbid_at_the_top_level_is_refused(extra):
    with pytest.raises(ours.ManifestError, match=r"list forbidden paths under scope\.forbid"):
        ours.manifest_from_dict(SPARSE | extra)


def test_a_new_manifest_shares_no_list_with_its_maker():
    lists = tools, skills, read = ["x"], ["s"], ["/a"]
    manifest = ours.create_manifest("a", tools, skills=skills, scope={"read": read}, secret_key=KEY)
    for each in lists:
        each.append("more")
    assert ours.verify_manifest(manifest, KEY) == (True, "valid")
