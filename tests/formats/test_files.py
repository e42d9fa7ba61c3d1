"""Today's commands read the files that each release left with its users."""

import json
import shutil

import pytest

from tests.formats.fronts import SECRET_KEY, hook_reading, shown_by_wrap
from tests.formats.release import as_then
from tests.support.commands import command


def test_an_export_verifies_with_saved_keys_until_it_is_edited(release, tmp_path):
    export, keys = release.folder / "audit.jsonl", ("--keys", release.folder / "audit-keys.json")
    report = json.loads(command("audit", "verify", export, *keys, "--json").stdout)
    assert report["intact"]
    assert report["records"] == len(release.expected["listings"]["audit list"])

    edited = tmp_path / "edited.jsonl"
    edited.write_text(export.read_text().replace('"outcome":"partial"', '"outcome":"agreed"'))
    assert "edited" in command("audit", "verify", edited, *keys, "--json", code=1).stdout


def test_setup_keeps_every_key_and_password(release, tmp_path):
    def contents():
        return {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}

    release.unpack("setup", tmp_path)
    before, places = contents(), ("--dir", tmp_path / "keys", "--secrets", tmp_path / "secrets")
    servers = *release.expected["servers"], "--private-network"
    assert "kept the keys" in command("setup", *places, *servers).stdout
    after = contents()
    for path, text in before.items():
        if path.suffix == ".json":
            assert as_then(json.loads(after[path]), json.loads(text)) == json.loads(text)
        elif not path.suffix:
            assert after[path] == text


def test_wrap_withholds_what_waits_for_approval_and_nothing_else(release, tmp_path):
    approvals = shutil.copy(release.folder / "wrap-approvals.json", tmp_path)
    kept, new = tools = release.expected["wrapped_tools"]
    (waiting,) = json.loads(command("mcp", "approve", approvals, "--json").stdout)
    assert waiting["definition"] == new
    assert shown_by_wrap(tmp_path, approvals, tools) == [kept["name"]]


@pytest.mark.parametrize("kept", ["binding", "grant"])
def test_the_hook_allows_what_it_did_and_no_more(release, tmp_path, kept):
    flags = ["--binding", release.folder / "binding.json"]
    if kept == "grant":
        jwks = release.unpack("stack", tmp_path) / "jwks.json"
        flags = ["--grant", release.expected["grants"]["agreed"]["token"], "--jwks", jwks]
    with release.in_its_day() as env:
        assert hook_reading("/project/a.py", *flags, code=0, env=env) == ""
        assert "(not_granted)" in hook_reading("/project/secrets/key", *flags, code=2, env=env)


def test_a_manifest_verifies_with_its_key_alone(release):
    verify = "manifest", "verify", "--manifest", release.folder / "manifest.json", "--secret-key"
    with release.in_its_day():
        command(*verify, SECRET_KEY)
        command(*verify, "another", code=1)
