"""A call gets one verdict, whether it is served, declared to the sidecar or a framework's tool."""

import asyncio
import enum
import functools
import inspect
import math
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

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


class Folder(enum.Enum):
    INBOX = "INBOX"


def work(
    source: Read | None = None,
    task: str = "",
    order: str = "",
    options: dict[str, Any] | None = None,
    edits: list[Edit] | None = None,
    file: str | None = None,
    command: str | None = None,
    content: str = "",
    script: Literal["build", "test"] = "test",
    folder: Folder = Folder.INBOX,
    cc: str = "",
    hook: str = "",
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
        ({"content": outside}, "not_granted"),
        ({"content": f"See {outside} for more."}, "ran"),
        ({"script": "build", "folder": "INBOX"}, "ran"),
    ]  # fmt: skip
    rule = {"file": {"path": "read"}}
    yield "work", rule, [({"file": a}, "unmapped"), ({"file": outside}, "not_granted")]
    yield "work", {"command": {"one_of": ["make"]}}, [({"command": "make"}, "unmapped")]
    cc = {"cc": {"email": ["*@a.example"], "optional": True}}
    yield "work", cc | {"hook": {"url": ["https://a.example/**"], "optional": True}}, [
        ({}, "ran"),
        ({"cc": ""}, "ran"),
        ({"cc": "b@a.example"}, "ran"),
        ({"cc": "b@b.example"}, "not_granted"),
    ]  # fmt: skip
    yield "work", {"cc": cc["cc"] | {"like": ["b*"]}}, [({}, "not_granted")]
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


class Plan(pydantic.BaseModel):
    step: "Step"


class Step(pydantic.BaseModel):
    out: "Out"


class Out(pydantic.BaseModel):
    to: Write


T = TypeVar("T")


@dataclass
class Box(Generic[T]):
    held: T
    label: str = "a box"


@dataclass
class ReadBox(Box[Read]):
    pass


class Reading(pydantic.BaseModel):
    op: Literal["read"]
    path: Read


class Writing(pydantic.BaseModel):
    op: Literal["write"]
    path: Write


class Noting(pydantic.BaseModel):
    op: Literal["note"]
    path: Annotated[str, capneg.TEXT]


class Unsaid(pydantic.BaseModel):
    op: Literal["unsaid"]
    path: Path


class Batch(pydantic.BaseModel):
    ops: list[Reading | Writing | Noting | Unsaid]


class NotingKeys(TypedDict):
    path: Annotated[str, capneg.TEXT]


class UnsaidKeys(TypedDict):
    path: str


class Keyed(pydantic.BaseModel):
    one: NotingKeys | None = None
    either: NotingKeys | UnsaidKeys | None = None


def typed(
    plan: Plan | None = None,
    box: ReadBox | None = None,
    batch: Batch | None = None,
    keyed: Keyed | None = None,
) -> str:
    """Its marks are in classes, which a declared tool does not have."""
    return "ran"


def typed_cases(inside):
    """Under a grant that only reads. Nothing is at `/nowhere`, so only a mark can deny it."""
    a = f"{inside}/a"
    return [
        ({"plan": {"step": {"out": {"to": a}}}}, "not_granted"),
        ({"box": {"held": a}}, "ran"),
        ({"box": {"held": "/nowhere/a"}}, "not_granted"),
        ({"batch": {"ops": [{"op": "read", "path": a}, {"op": "note", "path": "/"}]}}, "ran"),
        ({"batch": {"ops": [{"op": "read", "path": "/nowhere/a"}]}}, "not_granted"),
        ({"batch": {"ops": [{"op": "write", "path": a}]}}, "not_granted"),
        ({"batch": {"ops": [{"op": "unsaid", "path": a}]}}, "unmapped"),
        ({"keyed": {"one": {"path": a}}}, "ran"),
        ({"keyed": {"either": {"path": a}}}, "unmapped"),
    ]


def no_file_cases(outside):
    """For `work`, once its provider has said that only its marked arguments name files."""
    return [
        ({"command": "make", "file": "a", "order": outside}, "ran"),
        ({"source": outside}, "not_granted"),
    ]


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

        async def serve(tools, scope, arguments=None, **options):
            descriptor = {"scope": scope, "arguments": arguments or {}}
            await program.post("serve", tools=tools, descriptor=descriptor, **options)
            answering.append(asyncio.create_task(answer()))
            return program.name

        answering = []
        yield serve
        for each in answering:
            each.cancel()
        await asyncio.gather(*answering, return_exceptions=True)


def statement(tool, rules):
    return {"arguments": {tool: rules}} if rules else {}


@pytest.fixture(params=["serve", "sidecar"])
def offer(request, join, declare, places):
    """Serves `work` and `search`, and gives the provider's name."""

    async def serve(arguments=None, **options):
        if request.param == "serve":
            descriptor = {"arguments": arguments or {}}
            await (coder := await join("coder")).serve(
                [work, search], descriptor=descriptor, **options
            )
            return coder.name
        tools = [
            {"name": each.__name__, "input_schema": pydantic.TypeAdapter(each).json_schema()}
            for each in (work, search)
        ]
        tools[0]["paths"] = {"source": "read", "edits.file": "write"}
        return await declare(tools, scope_of(places[0]), arguments, **options)

    return serve


async def assert_outcomes(grant, tool, calls):
    for given, expected in calls:
        assert await outcome(grant.call(tool, given)) == expected, given


async def test_the_table_over_the_bus(offer, join, places):
    name, planner, scope = await offer(), await join("planner"), scope_of(places[0])
    for tool, rules, calls in cases(*places):
        grant = await planner.negotiate(name, needing(tool, scope=scope, **statement(tool, rules)))
        await assert_outcomes(grant, tool, calls)
    # The last statement has an optional rule that the default fails.
    assert "where" in (await grant.tools())[0].input_schema["required"]
    denial = await failure(grant.call("search", {"query": {"q": "x"}}))
    assert "or left out" not in str(denial)


async def test_the_provider_accounts_for_an_argument(offer, join, places):
    planner, request = await join("planner"), needing("work", scope=scope_of(places[0]))
    own = {
        "command": {"one_of": ["pytest -q"], "optional": True},
        "file": {"path": "read", "optional": True},
        "*": "any",
    }
    grant = await planner.negotiate(await offer({"work": own}), request)
    calls = [
        ({"command": "pytest -q", "file": f"{places[0]}/a"}, "ran"),
        ({"file": places[1]}, "not_granted"),
    ]
    await assert_outcomes(grant, "work", calls)
    grant = await planner.negotiate(await offer(no_files=True), request)
    await assert_outcomes(grant, "work", no_file_cases(places[1]))


async def test_serving_logs_once_what_will_be_unmapped(join, caplog):
    def redeem(
        code: str, batch: Batch, files: dict[str, str], paths: dict[str, Read], note: str
    ): ...

    coder = await join("coder")
    await coder.serve([redeem, work], no_files=True)
    assert "unmapped" not in caplog.text
    for _ in range(2):
        await coder.serve([redeem, work])
    (logged,) = [each for each in caplog.messages if "unmapped" in each]
    listed = "redeem(code), redeem(files), redeem(batch.ops.path), work(file), work(command)."
    assert f": {listed}" in logged
    assert all(word in logged for word in ("capneg.TEXT", "no_files"))


@pytest.mark.environment
async def test_no_statement_turns_a_denied_call_into_an_allowed_one(join, places):
    coder, planner, chance = await join("coder"), await join("planner"), random.Random(1)
    await coder.serve([work])
    a, names = f"{places[0]}/a", ["source", "order", "file", "command", "cc"]
    values = [a, places[1], "", "make", "b@a.example", "https://a.example/x"]
    rules = [
        {"path": "read"},
        {"path": "write"},
        {"one_of": values},
        {"like": ["*"]},
        {"max_length": 500},
        {"email": ["*@a.example"]},
        {"url": ["https://a.example/**"]},
        {"command": ["make"]},
    ]

    def any_statement():
        optional = (each | {"optional": True} for each in rules * 3)
        choices = ["any", "absent", *rules, *optional]
        stated = {name: chance.choice(choices) for name in chance.sample(names, 2)}
        return stated | ({"*": "any"} if chance.random() < 0.7 else {})

    calls = [{}, *({name: value} for name in names for value in values)]
    seen = set()
    for _ in range(20):
        statements, allowed = {}, set(range(len(calls)))
        for key in (None, "work", "w*"):
            statements |= {key: any_statement()} if key else {}
            request = needing("work", scope=scope_of(places[0]), arguments=statements)
            try:
                grant = await planner.negotiate(coder.name, request)
            except capneg.Rejected:
                break
            verdicts = await asyncio.gather(*(outcome(grant.call("work", c)) for c in calls))
            earlier, allowed = allowed, {n for n, each in enumerate(verdicts) if each == "ran"}
            assert allowed <= earlier, (statements, [calls[n] for n in allowed - earlier])
            seen |= {(key, each) for each in verdicts}
    assert {("w*", "ran"), ("w*", "unmapped"), ("w*", "not_granted")} <= seen


async def test_a_value_has_the_marks_of_its_own_class(join, places):
    coder, planner = await join("coder"), await join("planner")
    await coder.serve([typed])
    request = needing("typed", scope={"read": [f"{places[0]}/**"]})
    await assert_outcomes(
        await planner.negotiate(coder.name, request), "typed", typed_cases(places[0])
    )


async def test_what_cannot_be_read_or_shown_is_not_served(join):
    class Inner(pydantic.BaseModel):
        to: "Missing"  # noqa: F821

    class Login(pydantic.BaseModel):
        keys: list[pydantic.SecretStr]

    class Counted(msgspec.Struct):
        n: Annotated[int, pydantic.Field(le=10)]

    def inner(it: list[Inner]): ...
    def login(it: Login = Login(keys=["SECRET"])): ...  # noqa: B008
    def counted(it: Counted): ...

    coder = await join("coder")
    for function, cause in (inner, "Missing"), (login, "secret"), (counted, "Counted"):
        with pytest.raises(capneg.InvalidInput, match=cause):
            await coder.serve([function])


async def test_the_signature_is_the_one_that_python_gives(join):
    class Shop:
        @pydantic.validate_call
        def price(self, n: int = pydantic.Field(3, le=10)):
            return n

    def rows(tenant: str, n: Annotated[int, pydantic.Field(default=3, le=10)]):
        return n

    @functools.wraps(rows)
    def hiding(**arguments):
        return rows(**{"tenant": "own"} | arguments)

    hiding.__signature__ = inspect.signature(functools.partial(rows, "own"))
    named = functools.update_wrapper(functools.partial(rows, "own"), rows)
    coder, planner = await join("coder"), await join("planner")
    await coder.serve({"price": Shop().price, "hiding": hiding, "named": named})
    grant = await planner.negotiate(coder.name, needing("price", "hiding", "named"))
    calls = [({}, 3), ({"n": 11}, "invalid_input"), ({"tenant": "other"}, "invalid_input")]
    for name in ("price", "hiding", "named"):
        await assert_outcomes(grant, name, calls)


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
