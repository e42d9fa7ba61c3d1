"""Path maps, overlays and flags: what they mean, and how a bad one is refused."""

import subprocess

import pytest

from capneg import InvalidInput
from capneg._gateway import Listener
from tests.gateway.fronts import ALL_TOOLS, denial, wrapped, written
from tests.gateway.scripted_mcp import taking, tool
from tests.support.processes import cli

PACK = {
    "folder": {"read": "path"},
    "names": {"read": "path", "list": True, "base": "folder", "refuse": "[*]"},
    "archive": {"write": "path", "optional": "True"},
}


async def test_a_map_of_ones_own(script, tmp_path):
    script.set(pages=[[taking("pack", folder="string", names="array", archive="string")]])
    paths = written(tmp_path, {"tools": {"pack": PACK}})
    request = {"want": {"tools": ["*"], "scope": {"read": ["/p/**"], "write": ["/p/out/*"]}}}
    async with wrapped(script, request, None, "--paths", paths) as client:
        await client.greet()
        for changes, code in [
            ({}, None),
            ({"archive": "/p/out/a.zip"}, None),
            ({"archive": "/p/a.zip"}, "not_granted"),
            ({"Archive": "/p/a.zip"}, "bad_params"),
            ({"archive": "a.zip"}, "bad_path"),
            ({"names": ["a", "../../etc"]}, "not_granted"),
            ({"names": ["/etc"]}, "not_granted"),
            ({"names": ["*"]}, "bad_path"),
            ({"names": ["a", 1]}, "bad_path"),
            ({"folder": None}, "bad_path"),
        ]:
            arguments = {"folder": "/p/src", "names": ["a"]} | changes
            assert denial(await client.call("pack", **arguments)) == code, changes
    assert script.called() == ["pack", "pack"]


@pytest.mark.parametrize(
    ("flag", "code"), [("--same-machine", None), ("--no-same-machine", "not_granted")]
)
async def test_a_built_in_map_is_chosen_by_the_tools_and_the_disk_by_a_flag(
    script, tmp_path, flag, code
):
    script.set(pages=[list(map(tool, ("git_status", "git_diff_staged", "git_diff_unstaged")))])
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    request = {"want": {"tools": ["*"], "scope": {"read": ["/**"]}}, "forbid": ["/**/.env"]}
    async with wrapped(script, request, None, flag) as client:
        await client.greet()
        assert denial(await client.call("git_status", repo_path=str(tmp_path))) == code


@pytest.mark.parametrize(
    ("flag", "document", "cause"),
    [
        ("--paths", {"tools": {"a": {"p": {}}}}, "tools.a.p: say what the tool does"),
        ("--paths", {"tools": {"a": {"p": {"reed": "path"}}}}, "'read'"),
        ("--paths", {"tools": {"a": {"p": {"read": "path", "base": "q"}}}}, "'q' is not another"),
        ("--paths", {"tools": {"a": {"p": {"read": "path", "refuse": "("}}}}, "regular expression"),
        ("--paths", {"tools": {"a": {"p": {"read": "path", "list": "yes"}}}}, "true or false"),
        ("--paths", {"tools": {"a": {"p": "path"}}}, "tools.a.p: say what it is: text, or"),
        ("--paths", {"resources": ["file:///"]}, "a scheme other than file:"),
        ("--paths", {"resources": [""]}, "resources"),
        ("--overlay", {"skills": ["a"]}, "skills: is not for an overlay"),
        ("--overlay", [], "expected a mapping"),
        ("--policy", {"rules": [{}]}, "name"),
    ],
)
async def test_a_bad_file_is_named_before_any_server_starts(script, flag, document, cause):
    with pytest.raises(InvalidInput, match=cause):
        async with wrapped(script, ALL_TOOLS, None, flag, written(script.folder, document)):
            pass
    assert script.received() == []


@pytest.mark.environment
def test_exit_codes(script, tmp_path):
    def wrap(request, *words, code):
        asked = "--request", written(tmp_path, request)
        return cli("mcp", "wrap", *asked, *words, code=code, input="")

    refused = wrap({"require": {"tools": ["absent"]}}, "--", *script.command, code=1)
    assert (refused.stdout, "tool:absent" in refused.stderr) == ("", True)
    assert "cannot be started" in wrap(ALL_TOOLS, "--", tmp_path / "absent", code=2).stderr
    assert "status 1" in wrap(ALL_TOOLS, "--", "false", code=3).stderr
    assert "either" in cli("mcp", "serve", code=2).stderr


@pytest.mark.parametrize(
    "url", ["http://me:secret@host/", "http://host/?key=secret", "http://host/#secret"]
)
def test_a_public_url_is_an_address_alone(url):
    with pytest.raises(InvalidInput, match="no password, query or fragment") as refusal:
        Listener(("127.0.0.1", 0), public_url=url)
    assert "secret" not in str(refusal.value)
