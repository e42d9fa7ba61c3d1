"""A call gets one verdict, whether it is served, declared to the sidecar or a framework's tool."""

import asyncio
import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import pydantic
import pytest
from typing_extensions import TypeAliasType, TypedDict

import capneg
from capneg._gateway.sidecar import declared
from tests.calls.support import failure, needing, outcome
from tests.sidecar.support import sidecar_of

Read = Annotated[str, capneg.READ]
Write = Annotated[str, capneg.WRITE]
TEXT = {"type": "string"}


@dataclass
class Query:
    q: str
    exclude: list[str] = field(default_factory=lambda: ["hr"])


@dataclass
class Edit:
    file: Write = "/etc/hosts"


def work(
    source: Read | None = None,
    task: str = "",
    order: str = "",
    options: dict[str, Any] | None = None,
    edits: list[Edit] | None = None,
    file: str | None = None,
    command: str | None = None,
) -> str:
    """Work."""
    return "ran"


def search(query: Query, where: str = "", currency: str = "USD") -> str:
    """Search."""
    return "ran"


def cases(inside, outside):
    """Each a tool, its statement, and the outcomes of calls."""
    a, fields = f"{inside}/a", {"query": {"fields": {"q": "any"}}}
    where = {"where": {"like": ["tenant=7*"], "optional": True}}
    yield "work", None, [
        ({"source": a, "task": "Fix the bug in app/main.py, then say so.", "order": "A-1"}, "ran"),
        ({"options": {"to": "a@b.example", "url": "https://b.example/x", "n": [1]}}, "ran"),
        ({"edits": [{"file": a}]}, "ran"),
        ({"source": outside}, "not_granted"),
        ({"edits": [{"file": a}, {"file": outside}]}, "not_granted"),
        ({"edits": [{}]}, "not_granted"),
        ({"order": outside}, "not_granted"),
        ({"order": "../secret"}, "not_granted"),
        ({"source": a, "options": {"x": [{"y": outside}]}}, "not_granted"),
        ({"options": {outside: "content"}}, "not_granted"),
        ({"source": a, "options": {"x": {"output_path": "new"}}}, "unmapped"),
        ({"file": a}, "unmapped"),
        ({"command": "make"}, "unmapped"),
    ]  # fmt: skip
    rule = {"file": {"path": "read"}}
    yield "work", rule, [({"file": a}, "ran"), ({"file": outside}, "not_granted")]
    yield "search", fields, [
        ({"query": {"q": "x"}}, "ran"),
        ({"query": {"q": "x"}, "currency": "USD"}, "ran"),
        ({"query": {"q": "x"}, "currency": "EUR"}, "not_granted"),
        ({"query": {"q": "x", "exclude": []}}, "not_granted"),
    ]  # fmt: skip
    yield "search", fields | where, [
        ({"query": {"q": "x"}, "where": "tenant=7"}, "ran"),
        ({"query": {"q": "x"}}, "not_granted"),
    ]  # fmt: skip


@pytest.fixture
def places(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "secret").write_text("secret")
    return str(tmp_path / "open"), str(tmp_path / "secret")


def scope_of(inside):
    return {"read": [f"{inside}/**"], "write": [f"{inside}/**"]}


@pytest.fixture
async def declare(join):
    """Serves declared tools through a sidecar, whose program answers "ran". Gives its name."""
    async with sidecar_of(await join("coder")) as program:

        async def answer():
            while True:
                if call := (await program.post("take", wait=1))["call"]:
                    await program.post("reply", call=call["id"], result="ran")

        async def serve(tools, scope):
            await program.post("serve", tools=tools, descriptor={"scope": scope})
            answering.append(asyncio.create_task(answer()))
            return program.name

        answering = []
        yield serve
        for each in answering:
            each.cancel()
        await asyncio.gather(*answering, return_exceptions=True)


def statement(tool, rules):
    return {"arguments": {tool: rules}} if rules else {}


@pytest.mark.parametrize("way", ["serve", "sidecar"])
async def test_the_table_over_the_bus(way, join, declare, places):
    planner, scope = await join("planner"), scope_of(places[0])
    if way == "serve":
        await (coder := await join("coder")).serve([work, search])
        name = coder.name
    else:
        tools = [
            {"name": each.__name__, "input_schema": pydantic.TypeAdapter(each).json_schema()}
            for each in (work, search)
        ]
        tools[0]["paths"] = {"source": "read", "edits.file": "write"}
        name = await declare(tools, scope)
    for tool, rules, calls in cases(*places):
        grant = await planner.negotiate(name, needing(tool, scope=scope, **statement(tool, rules)))
        for given, expected in calls:
            assert await outcome(grant.call(tool, given)) == expected, given


class Source(msgspec.Struct):
    where: str


class Job(TypedDict):
    where: Read


class Pair(NamedTuple):
    count_: int
    where: Read


@dataclass
class Tree:
    where: Read | None = None
    children: list["Tree"] = field(default_factory=list)


Alias = TypeAliasType("Alias", Read)


class Model(pydantic.BaseModel):
    job: Job | None = None
    alias: Alias | None = pydantic.Field(None, validation_alias=pydantic.AliasChoices("a", "b"))
    other: pydantic.FilePath | None = None


async def test_no_mark_is_lost_in_any_type(join, places):
    def take(
        files: dict[Annotated[Path, capneg.WRITE], str] | None = None,
        paths: dict[str, Read] | None = None,
        struct: Annotated[Source, capneg.READ] | None = None,
        pairs: list[Pair] = (),
        tree: Tree | None = None,
        model: Model | None = None,
        short: Annotated[Read, pydantic.Field(min_length=1)] = None,
        unmarked: dict[Path, int] | None = None,
    ):
        return "ran"

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([take])
    grant = await planner.negotiate(coder.name, needing("take", scope=scope_of(places[0])))
    # Nothing is at the second path, so only a mark can deny it.
    for path, expected in (f"{places[0]}/a", "ran"), ("/nowhere/a", "not_granted"):
        for given in [
            {"files": {path: "content"}},
            {"paths": {"first": path}},
            {"struct": {"where": path}},
            {"pairs": [[1, path], [2, path]]},
            {"tree": {"children": [{"children": [{"where": path}]}]}},
            {"model": {"job": {"where": path}}},
            {"model": {"b": path}},
            {"short": path},
        ]:
            assert await outcome(grant.call("take", given)) == expected, given
    for given in {"unmarked": {"a": 1}}, {"model": {"other": places[1]}}:
        assert await outcome(grant.call("take", given)) == "unmapped"


async def test_bound_keywords_and_constraints_hold(join):
    def logged(run):
        @functools.wraps(run)
        def wrapper(**arguments):
            return run(**arguments)

        return wrapper

    def fetch(count: Annotated[int, pydantic.Field(le=10)], key: str, most: float | None = 1):
        return [count, key]

    def mixed(count: Annotated[int, pydantic.Field(le=10), msgspec.Meta(ge=0)]): ...

    coder, planner = await join("coder"), await join("planner")
    assert "would ignore" in str(await failure(coder.serve([mixed])))
    bound = functools.partial(fetch, key="SECRET")
    await coder.serve(
        {"outer": logged(bound), "named": functools.update_wrapper(functools.partial(bound), fetch)}
    )
    grant = await planner.negotiate(coder.name, needing("outer", "named"))
    for tool in await grant.tools():
        assert list(tool.input_schema["properties"]) == ["count", "most"]
        assert await grant.call(tool.name, {"count": 10, "most": None}) == [10, "SECRET"]
        for given in {"count": 11}, {"count": 1, "key": "mine"}, {"count": 1, "most": math.inf}:
            assert await outcome(grant.call(tool.name, given)) == "invalid_input"


async def test_every_part_of_a_declared_schema_counts(join, declare, places, monkeypatch):
    def listing(**properties):
        return {"properties": properties}

    monkeypatch.setattr(declared, "MAX_SECONDS", 0.2)
    inside, secret = places
    default, marked = {"type": ["string", "null"], "default": secret}, {"path": "read"}
    when = {"if": listing(k={"const": 1}), "then": listing(path=default)}
    slow, stuck = "^(a|aa)+$", "a" * 60 + "!"
    either = {"anyOf": [{"required": ["q"]}, {"required": ["id"]}]}
    table = [
        (when, {}, {"k": 1, "path": "new"}, "unmapped"),
        (when, marked, {"k": 1}, "not_granted"),
        (when, marked, {"k": 2}, "ran"),
        ({"patternProperties": {"^path$": TEXT}}, marked, {"path": "/nowhere"}, "not_granted"),
        ({}, {}, {"path": "new"}, "unmapped"),
        (listing(q=TEXT, id=TEXT) | either, {}, {"q": "x", "other": "x"}, "invalid_input"),
        ({"allOf": [listing(path=default)]}, marked, {}, "not_granted"),
        (listing(path=default), marked, {"path": None}, "not_granted"),
        (
            listing(path={"$ref": "#/$defs/P"}) | {"$defs": {"P": default}},
            marked,
            {},
            "not_granted",
        ),
        (listing(o=listing(amount={})), {}, {"o": {"amount": 1, "Amount": 9}}, "invalid_input"),
        (listing(to={"pattern": r"^\p{L}+$"}), {}, {"to": "é"}, "ran"),
        (listing(to={"pattern": slow}), {}, {"to": stuck}, "invalid_input"),
        (
            {"additionalProperties": False, "patternProperties": {slow: {}}},
            {},
            {stuck: 1},
            "invalid_input",
        ),
    ]
    tools = [
        {"name": f"t{n}", "input_schema": {"type": "object"} | schema, "paths": paths}
        for n, (schema, paths, _, _) in enumerate(table)
    ]
    name, planner = await declare(tools, scope_of(inside)), await join("planner")
    request = needing(*(each["name"] for each in tools), scope=scope_of(inside))
    grant = await planner.negotiate(name, request)
    for n, (schema, _, given, expected) in enumerate(table):
        assert await outcome(grant.call(f"t{n}", given)) == expected, schema
