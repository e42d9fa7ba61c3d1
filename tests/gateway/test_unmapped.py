"""While paths are restricted, no free text reaches a server unless a map accounts for it."""

import contextlib
import json

import pytest

from capneg_schemas.errors import InvalidInput
from tests.gateway.fronts import ALL_TOOLS, connected, denial, served, wrapped, written
from tests.gateway.scripted_mcp import taking
from tests.support.processes import cli

SECRET = "/p/secrets/key"
SCOPED = {"want": {"tools": ["*"], "scope": {"read": ["/p/**"]}}, "forbid": ["/p/secrets"]}
READ_LINES = taking("read_lines", path="string", count="integer")
MAP = {"tools": {"read_lines": {"path": {"read": "path"}}}}
EVERYTHING = {"read": ["/**"], "write": ["/**"]}


def policy(*more, **allow):
    first = {"name": "all", "match": {}, "allow": {"tools": ["*"], **allow}}
    return {"rules": [first, *more]}


@pytest.fixture(params=["wrap", "serve"])
def gateway(request, script, stack):
    """A greeted client, behind either gateway."""

    @contextlib.asynccontextmanager
    async def opened(asked, *flags):
        async with contextlib.AsyncExitStack() as kept:
            if request.param == "wrap":
                front = wrapped(script, asked, None, *flags)
            else:
                provider = served(stack, *flags, "--", *script.command)
                name, _ = await kept.enter_async_context(provider)
                (holder,) = await stack.enrol("planner")
                front = connected(stack, holder, name, script.folder, asked)
            client = await kept.enter_async_context(front)
            await client.greet()
            yield client

    return opened


@pytest.mark.parametrize(
    ("asked", "rules", "overlay", "code"),
    [
        (ALL_TOOLS, None, None, None),
        (ALL_TOOLS, policy(), None, None),
        (ALL_TOOLS, policy(scope=EVERYTHING), None, None),
        ({"want": {"tools": ["*"], "scope": EVERYTHING}}, None, None, None),
        (SCOPED, None, None, "unmapped"),
        (ALL_TOOLS | {"forbid": ["/p/secrets"]}, None, None, "unmapped"),
        ({"want": {"tools": ["*"], "scope": {"read": ["/**"]}}}, None, None, "unmapped"),
        ({"want": {"tools": ["*"], "scope": {"read": ["/q/**"]}}}, policy(), None, "unmapped"),
        (ALL_TOOLS, policy(scope={"read": ["/q/**"]}), None, "unmapped"),
        (
            ALL_TOOLS,
            policy({"name": "no", "match": {}, "deny": {"scope": ["/p/secrets"]}}),
            None,
            "unmapped",
        ),
        (ALL_TOOLS, None, {"scope": {"forbid": ["/p/secrets"]}}, "unmapped"),
        (ALL_TOOLS, None, {"scope": {"read": ["/q/**"]}}, "unmapped"),
    ],
)
async def test_whoever_states_a_scope_or_a_forbid_closes_unmapped_tools(
    script, asked, rules, overlay, code
):
    script.set(pages=[[READ_LINES]])
    flags = ["--overlay", written(script.folder, overlay)] if overlay else []
    async with wrapped(script, asked, rules, *flags) as client:
        await client.greet()
        assert denial(await client.call("read_lines", path=SECRET)) == code
    assert script.called() == ([] if code else ["read_lines"])


async def test_only_free_text_is_kept_from_an_unmapped_tool(script, gateway):
    unit = {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}
    options = {"type": "object", "properties": {"deep": {"type": "boolean"}, "unit": unit}}
    clock = taking("clock", unit=unit, zone="string", count="integer", options=options)
    clock["inputSchema"]["properties"]["file"] = {"enum": ["key"]}
    clock["inputSchema"]["required"] = ["file"]
    clock["inputSchema"]["$defs"] = {"Unit": {"enum": ["s", "ms", SECRET, "secrets/key"]}}
    script.set(pages=[[clock, taking("ls", folder={"type": "string", "default": "secrets"})]])
    harmless = [{}, {"count": 3}, {"unit": "ms"}, {"zone": None}, {"options": {"unit": "s"}}]
    texts = [
        *({"zone": SECRET}, {"zone": "ms"}, {"count": SECRET}, {"unit": "h"}, {"unit": SECRET}),
        *({"extra": [[SECRET]]}, {"options": {"deep": SECRET}}, {"options": {"key": True}}),
        *({SECRET: True}, {"zone": ""}, {"unit": "secrets/key"}, {"file": "key"}),
    ]
    async with gateway(ALL_TOOLS | {"forbid": ["/p/secrets"]}) as client:
        for arguments in harmless:
            assert denial(await client.call("clock", **arguments)) is None, arguments
        for arguments in texts:
            assert denial(await client.call("clock", **arguments)) == "unmapped", arguments
        refusal = json.dumps(await client.call("ls"))
    assert all(word in refusal for word in ("'folder'", "capneg mcp map", "--paths", "--no-files"))
    assert script.called() == ["clock"] * len(harmless)


async def test_one_flag_says_that_a_server_touches_no_files(script, gateway):
    script.set(pages=[[taking("forecast", city="string")]])
    async with gateway(ALL_TOOLS | {"forbid": ["/p/secrets"]}, "--no-files") as client:
        assert denial(await client.call("forecast", city="Oslo")) is None


async def test_a_map_that_names_a_missing_argument_costs_that_tool(script, gateway, caplog):
    script.set(pages=[[taking("read_lines", file="string"), taking("ping")]])
    async with gateway(SCOPED, "--paths", written(script.folder, MAP)) as client:
        assert await client.tools() == ["ping"]
    assert "no argument 'path' here; it has: file" in caplog.text


async def test_an_argument_that_the_map_does_not_name_counts_as_unmapped(script, caplog):
    script.set(pages=[[taking("read_lines", path="string", also="string", count="integer")]])
    async with wrapped(script, SCOPED, None, "--paths", written(script.folder, MAP)) as client:
        await client.greet()
        assert denial(await client.call("read_lines", path="/p/a", count=2)) is None
        assert denial(await client.call("read_lines", path=SECRET)) == "not_granted"
        assert denial(await client.call("read_lines", path="/p/a", also=SECRET)) == "unmapped"
    assert "denies them: read_lines" in caplog.text


async def test_a_built_in_map_covers_no_argument_that_a_server_has_gained(script):
    names = ("list_allowed_directories", "move_file", "read_multiple_files")
    script.set(pages=[[*map(taking, names), taking("read_file", path="string", base="string")]])
    async with wrapped(script, SCOPED) as client:
        await client.greet()
        assert denial(await client.call("read_file", path="/p/a")) is None
        assert denial(await client.call("read_file", path="/p/a", base="/etc")) == "unmapped"


async def test_paths_inside_objects_and_defaults_are_checked(script):
    part = {"type": "object", "properties": {"path": {"type": "string"}, "label": {}}}
    folder = {"type": "string", "default": "/p/secrets"}
    script.set(pages=[[taking("join", parts={"items": part}), taking("ls", folder=folder)]])
    tools = {
        "join": {"parts": {"fields": {"path": {"read": "path"}, "label": "text"}}},
        "ls": {"folder": {"read": "path", "optional": True}},
    }
    flags = "--paths", written(script.folder, {"tools": tools})
    fine = {"path": "/p/a", "label": "first"}
    async with wrapped(script, SCOPED, None, *flags) as client:
        await client.greet()
        for parts, code in [
            ([fine, fine], None),
            ([fine, {"path": SECRET}], "not_granted"),
            ({"path": SECRET}, "not_granted"),
            ([fine | {"Path": SECRET}], "unmapped"),
            (json.dumps([{"path": SECRET}]), "bad_path"),
        ]:
            assert denial(await client.call("join", parts=parts)) == code, parts
        assert denial(await client.call("ls")) == "not_granted"
    assert script.called() == ["join"]


async def test_prompts_completions_and_resources_carry_no_free_text_either(script):
    features = ["prompts", "resources", "completions"]
    script.set(
        capabilities={name: {} for name in ("tools", *features)},
        results={
            "resources/list": {
                "resources": [{"uri": "config://app"}, {"uri": "docs://secrets/key"}]
            }
        },
    )
    asked = SCOPED | {"want": SCOPED["want"] | {"features": features}}
    paths = {"prompts": {"review": {"file": {"read": "path"}, "tone": "text"}}}
    flags = "--paths", written(script.folder, paths | {"resources": ["weather:"]})
    review = {"type": "ref/prompt", "name": "review"}
    notes = {"type": "ref/resource", "uri": "notes://{name}"}
    async with wrapped(script, asked, None, *flags) as client:
        await client.greet()
        for method, params, code in [
            ("prompts/get", {"name": "hello"}, None),
            ("prompts/get", {"name": "hello", "arguments": {"who": SECRET}}, "unmapped"),
            ("prompts/get", {"name": "review", "arguments": {"file": "/p/a", "tone": "x"}}, None),
            ("prompts/get", {"name": "review", "arguments": {"file": SECRET}}, "not_granted"),
            ("resources/read", {"uri": "config://app"}, None),
            ("resources/read", {"uri": "docs://secrets/key"}, "unmapped"),
            ("resources/read", {"uri": "weather://oslo"}, None),
            ("resources/read", {"uri": "notes://../secrets/key"}, "unmapped"),
        ]:
            assert denial(await client.ask(method, **params)) == code, params
        for ref, name, code in [
            (review, "tone", None),
            (review, "file", "unmapped"),
            (notes, "name", "unmapped"),
        ]:
            argument = {"name": name, "value": "/p/secrets/"}
            reply = await client.ask("completion/complete", ref=ref, argument=argument)
            assert denial(reply) == code, name


async def test_a_drafted_map_opens_what_it_can_place_and_nothing_else(script, tmp_path):
    edit = {"type": "object", "properties": {"file": {"type": "string"}, "text": {}}}
    tools = [
        READ_LINES,
        taking("save_note", filePath="string", content="string"),
        taking("patch", edits={"type": "array", "items": edit}),
        taking("run", command="string"),
        taking("show", which={"enum": ["readme", ".env"]}),
        taking("search", paths="array"),
        taking("odd", **{"a: b\n    command": "string", "no": {"enum": ["x"]}}),
    ]
    script.set(pages=[tools])
    (tmp_path / "map.yaml").write_text(cli("mcp", "map", "--", *script.command).stdout)
    scope = {"read": ["/p/**"], "write": ["/p/src/**"]}
    asked = SCOPED | {"want": {"tools": ["*"], "scope": scope}}
    async with wrapped(script, asked, None, "--paths", tmp_path / "map.yaml") as client:
        await client.greet()
        for name, arguments, code in [
            ("read_lines", {"path": "/p/a", "count": 1}, None),
            ("read_lines", {"path": SECRET}, "not_granted"),
            ("save_note", {"filePath": "/p/src/a", "content": "hello"}, None),
            ("save_note", {"filePath": "/p/a", "content": "hello"}, "not_granted"),
            ("patch", {"edits": [{"file": "/p/src/a", "text": "x"}]}, None),
            ("patch", {"edits": [{"file": SECRET, "text": "x"}]}, "not_granted"),
            ("run", {"command": f"cat {SECRET}"}, "unmapped"),
            ("show", {"which": ".env"}, "unmapped"),
            ("search", {"paths": []}, "bad_path"),
            ("odd", {"command": f"cat {SECRET}"}, "unmapped"),
        ]:
            assert denial(await client.call(name, **arguments)) == code, (name, arguments)


@pytest.mark.parametrize(
    ("match", "flag", "value"),
    [
        ({"provider": "files"}, "--agent", "files"),
        ({"provider_labels": {"trust": "low"}}, "--provider-label", "trust=low"),
        ({"requester_labels": {"trust": "low"}}, "--requester-label", "trust=low"),
    ],
)
async def test_a_rule_on_a_party_needs_the_user_to_say_who_it_is(script, match, flag, value):
    rules = policy({"name": "strict", "match": match, "deny": {"tools": ["send"]}})
    with pytest.raises(InvalidInput, match=f"'strict' matches on the .*{flag}"):
        async with wrapped(script, ALL_TOOLS, rules):
            pass
    assert script.received() == []
    async with wrapped(script, ALL_TOOLS, rules, flag, value) as client:
        await client.greet()
        assert "send" not in await client.tools()


async def test_a_path_that_is_left_out_is_no_way_round(script):
    options = {"properties": {"path": {"type": "string"}}, "default": {"path": "/p/secrets"}}
    tools = [taking(name, options=options) for name in ("mapped", "nested")]
    script.set(pages=[[*tools, taking("ls", path="string"), taking("grep", paths="array")]])
    paths = {"tools": {"mapped": {"options": {"fields": {"path": {"read": "tree"}}}}}}
    async with wrapped(script, SCOPED, None, "--paths", written(script.folder, paths)) as client:
        await client.greet()
        assert denial(await client.call("mapped")) == "not_granted"
        for name, arguments in (("nested", {}), ("ls", {}), ("grep", {"paths": []})):
            assert denial(await client.call(name, **arguments)) == "unmapped", name
