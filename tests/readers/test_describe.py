import copy
import json
import subprocess
import sys

import pytest

import capneg
from capneg.manifest import create_manifest, tokenize_manifest
from capneg_ops.cli import main
from tests.readers.builders import card, interface, tool

RICH_CARD = card(
    version="1.10",
    supportedInterfaces=[interface("1.0", "GRPC")],
    capabilities={"streaming": True, "extensions": [{"uri": "urn:a", "required": True}]},
    securitySchemes={"a": {"type": "http", "scheme": "basic"}},
    security=[{"a": []}],
    authentication={"schemes": ["Basic"]},
    defaultInputModes=["text"],
    skills=[{"id": "null"}, {"id": "no: é, #1"}],
)
RICH_CAPTURE = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {"listChanged": True}},
    },
    "server/discover": {"supportedVersions": ["2026-07-28"], "serverInfo": {"name": "a"}},
    "tools/list": [{"result": {"tools": [tool("<<"), tool("~")], "_meta": {}}}],
}


@pytest.mark.parametrize(
    "content", [RICH_CARD, RICH_CAPTURE, {"agent": "a", "limits": {"n": 1e-7}}]
)
def test_the_yaml_reads_back_as_the_same_descriptor(save, read, describe, capsys, content):
    assert main(["describe", str(save(content))]) == 0
    assert read(capsys.readouterr().out, "again") == describe(save(content)) == read(content)


@pytest.mark.parametrize("content", [card(), {"agent": "a"}, [tool("a")]])
def test_the_name_can_be_given(save, describe, content):
    assert describe(save(content), "--agent", "mine")["agent"] == "mine"
    assert "not an agent's name" in describe(save(content), "--agent", "Not Mine", code=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "is not an A2A agent card"),
        ([], "is an empty list"),
        ([card()], "a card is one JSON object"),
        ({"name": "a", "version": "1", "url": "https://a.test"}, "it has no 'skills'"),
        ({"mcpServers": {}}, "client's configuration"),
        ({"negotiation_id": "neg-1", "state": "bound"}, "is a negotiation file"),
        ({"agent": "a", "want": {}}, "is a request"),
        ({"rules": []}, "is a policy"),
        ({"agnet": "a", "tools": ["b"]}, "did you mean 'agent'"),
        ({"name": "a", "tools": ["b"], "skills": ["c"]}, "unknown key 'name'"),
        ({"agent": "a", "capabilities": {}, "url": "x"}, "unknown key 'capabilities'"),
    ],
)
def test_what_is_no_provider_is_called_what_it_is(save, describe, content, message):
    assert message in describe(save(content), code=2)


def test_a_manifest_and_its_token_are_checked_with_the_secret(save, describe, monkeypatch):
    manifest = create_manifest(agent_id="coder", tools=["bash"], secret_key="s3")
    native = save({"agent": "a"}, "native.json")
    for path in (save(manifest.to_dict()), save(tokenize_manifest(manifest, "s3") + "\n", "token")):
        assert describe(path, "--secret-key-file", save("s3\n", "key"))["tools"] == ["bash"]
        assert "signature" in describe(path, "--secret-key", "other", code=2)
    assert "verifies only a manifest" in describe(native, "--secret-key", "s3", code=2)
    assert "is empty" in describe(path, "--secret-key", "", code=2)
    monkeypatch.setenv("CAPNEG_SECRET_KEY", "other")
    assert "signature" in describe(path, code=2)
    assert describe(native) == {"agent": "a"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "b"], "one FILE or URL"),
        (["a", "--header", "A: b"], "only with a URL"),
        (["a", "--timeout", "nan"], "--timeout"),
        (["http://127.0.0.1:1", "--header", "secret"], "NAME: VALUE"),
        (["http://"], "no valid host"),
        (["--mcp", "--", "/no/such/server"], "cannot be started"),
    ],
)
def test_usage(describe, arguments, message):
    assert message in describe(*arguments, code=2)


def test_a_card_is_read_without_the_network_stack_and_warns_on_stderr(save):
    program = "import capneg, sys; capneg.load(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", program, save(card(protocolVersion=None))]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"httpx", "jwt", "asyncio", "capneg.manifest"} & set(result.stdout.split())
    assert "assuming 0.3" in result.stderr


def places(value, path=()):
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    for key, member in pairs:
        yield (*path, key)
        if isinstance(member, dict | list):
            yield from places(member, (*path, key))


@pytest.mark.parametrize("whole", [RICH_CARD, RICH_CAPTURE], ids=["card", "capture"])
def test_a_wrong_type_anywhere_is_read_or_refused_in_safe_words(read, warned, whole):
    for *parents, last in places(whole):
        for wrong in (None, True, 1.5, "\x1b\ud800", [[]], {"\x1b": {}}):
            changed = holder = copy.deepcopy(whole)
            for key in parents:
                holder = holder[key]
            holder[last] = wrong
            try:
                said = json.dumps(read(changed), ensure_ascii=False)
            except capneg.InvalidInput as error:
                said = str(error)
            assert said.isprintable()
    assert warned().replace("\n", "").isprintable()
