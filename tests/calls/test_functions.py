"""What `serve` makes of signatures, and that what is checked is what a function receives."""

import functools
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pytest

import capneg
from tests.calls.support import failure, needing, outcome
from tests.support.confirming import waiting

Read = Annotated[str, capneg.READ]


@dataclass
class Copy:
    source: Annotated[Path, capneg.READ]
    targets: list[Annotated[str, capneg.WRITE]] = field(default_factory=list)


class Filter(msgspec.Struct, omit_defaults=True):
    repo: str = "secrets"
    everyone: list[str] = msgspec.field(default_factory=lambda: ["root"])


async def test_what_cannot_be_served_is_refused_at_once(join):
    def spread(*words): ...
    def loose(**words): ...
    def opaque(lock: functools.partial): ...
    def unknown(value: "Missing"): ...  # noqa: F821
    def pay(amount: float): ...

    coder = await join("coder")
    for functions, descriptor, words in [
        (pay, None, "expected a list"),
        ([], None, "from 1 to"),
        ([lambda: 1], None, "has no name"),
        ([pay, pay], None, "two are named"),
        ([spread], None, "'words' is variadic positional"),
        ([loose], None, "'words' is variadic keyword"),
        ([opaque], None, "opaque: cannot be served"),
        ([unknown], None, "'Missing' is not defined"),
        ([pay], {"arguments": {"pay": {"amuont": {"max": 1}}}}, "the nearest is 'amount'"),
        ([pay], {"budgets": [{"tool": "pay", "sum": "sum", "max": 1, "per": "1d"}]}, "'sum'"),
        ([pay], {"confirm": [{"tool": "pay", "unless": {"x": {"max": 1}}}]}, "no argument 'x'"),
        ([pay], {"limits": {"max_calls": 3}}, "state `budgets`"),
        ([pay], {"tool_digests": {"pay": "invented"}}, "is not the digest"),
    ]:
        error = await failure(coder.serve(functions, descriptor=descriptor), capneg.InvalidInput)
        assert words in str(error)


async def test_defaults_and_conversions_are_checked_as_they_are_received(join):
    def pay(amount: Decimal = Decimal(500), note: str = "none"):
        return str(amount)

    def search(where: Filter, key: str):
        return where.repo

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([pay, functools.partial(search, key="the provider's")])
    repo = {"repo": {"one_of": ["api"], "optional": True}}
    arguments = {
        "pay": {"amount": {"max": 100, "optional": True}},
        "search": {"where": {"fields": repo}},
    }
    budgets = [{"tool": "pay", "sum": "amount", "max": 150}]
    grant = await planner.negotiate(
        coder.name, needing("pay", "search", arguments=arguments, budgets=budgets)
    )
    for tool, given, expected in [
        ("pay", {}, "not_granted"),
        ("pay", {"amount": "101"}, "not_granted"),
        ("pay", {"amount": "NaN"}, "not_granted"),
        ("pay", {"amount": 1, "note": "x"}, "not_granted"),
        ("pay", {"amount": True}, "invalid_input"),
        ("pay", {"amount": 1, "other": 1}, "invalid_input"),
        ("pay", {"amount": Decimal("99.5")}, "99.5"),
        ("pay", {"amount": 60}, "over_budget"),
        ("search", {"where": {}}, "not_granted"),
        ("search", {"where": {"repo": "secrets"}}, "not_granted"),
        ("search", {"where": {"repo": "api", "everyone": []}}, "not_granted"),
        ("search", {"where": {"repo": "api"}, "key": "mine"}, "invalid_input"),
        ("search", {"where": {"repo": "api"}}, "api"),
        ("pay:all", {}, "not_granted"),
    ]:
        assert await outcome(grant.call(tool, given)) == expected, (tool, given)


async def test_terms_that_cannot_be_enforced_deny(join):
    def pay(amount: float, note: str = ""):
        return "paid"

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([pay])
    for terms, given, expected in [
        ({"arguments": {"pay": {"total": {"max": 1}, "*": "any"}}}, {}, "unenforceable"),
        ({"arguments": {"pay": {"amuont": "absent", "*": "any"}}}, {}, "unenforceable"),
        ({"budgets": [{"tool": "pay", "sum": "total", "max": 1}]}, {}, "unenforceable"),
        ({"confirm": [{"tool": "pay", "unless": {"amuont": "absent"}}]}, {}, "needs_confirmation"),
        ({"limits": {"max_calls": 3}}, {}, "unenforceable"),
        ({"limits": {"max_payload_bytes": 50}}, {"note": "x" * 50}, "over_limit"),
        ({"limits": {"max_payload_bytes": 50}}, {}, "paid"),
    ]:
        grant = await planner.negotiate(coder.name, needing("pay", **terms))
        assert await outcome(grant.call("pay", {"amount": 5} | given)) == expected, terms


async def test_marked_paths_are_held_to_the_scope_on_the_disk(stack, join, tmp_path):
    inside, outside = tmp_path / "in", tmp_path / "out"
    (inside / "folder").mkdir(parents=True)
    outside.write_text("secret")
    (inside / "link").symlink_to(outside)
    (inside / "folder" / ".env").write_text("secret")
    a = str(inside / "a")

    def look(
        one: Read | None = None,
        many: Annotated[list[str], capneg.READ] = (),
        by_name: dict[str, Read] | None = None,
        both: Annotated[str | None, capneg.READ, capneg.WRITE] = None,
        untyped: Annotated[Any, capneg.READ] = None,
        copy: Copy | None = None,
        path: str = "",
        url_path: Annotated[str, capneg.TEXT] = "/",
    ):
        return "ran"

    def dump(to: Annotated[Path, capneg.WRITE] = outside):
        return "ran"

    coder, planner = await join("coder"), await join("planner")
    scope = {"read": [f"{inside}/**"], "write": [f"{inside}/new/**"]}
    await coder.serve([look, dump], descriptor={"scope": scope | {"forbid": ["/**/.env"]}})
    grant = await planner.negotiate(coder.name, needing("look", "dump", scope=scope))
    for given, expected in [
        ({"one": a, "many": [a], "by_name": {"x": a}, "url_path": "/etc"}, "ran"),
        ({"copy": {"source": a, "targets": [f"{inside}/new/b"]}}, "ran"),
        ({"one": f"{inside}/link"}, "not_granted"),
        ({"one": f"{inside}/../out"}, "not_granted"),
        ({"one": f"{inside}/folder"}, "not_granted"),
        ({"one": "a"}, "bad_path"),
        ({"many": [a, outside]}, "not_granted"),
        ({"by_name": {"x": outside}}, "not_granted"),
        ({"both": a}, "not_granted"),
        ({"both": f"{inside}/new/b"}, "ran"),
        ({"untyped": 3}, "bad_path"),
        ({"copy": {"source": outside}}, "not_granted"),
        ({"copy": {"source": a, "targets": [a]}}, "not_granted"),
        ({"path": a}, "unmapped"),
    ]:
        assert await outcome(grant.call("look", given)) == expected, given
    assert await outcome(grant.call("dump")) == "not_granted"

    await coder.serve([look])
    grant = await planner.negotiate(coder.name, needing("look", scope={"read": ["/**"]}))
    assert await grant.call("look", {"one": outside}) == "ran"
    assert await outcome(grant.call("look", {"one": stack.creds(coder.name)})) == "not_granted"


@pytest.mark.environment
async def test_pydantic_models_are_arguments_and_results(join):
    import pydantic

    class Line(pydantic.BaseModel):
        count: int = pydantic.Field(99, exclude=True)

    class Order(pydantic.BaseModel):
        line: Line

    def place(order: Order) -> Order:
        return order

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([place])
    line = {"fields": {"count": {"max": 5, "optional": True}}}
    arguments = {"place": {"order": {"fields": {"line": line}}}}
    grant = await planner.negotiate(coder.name, needing("place", arguments=arguments))
    for given, expected in [
        ({"count": "2"}, {"line": {}}),
        ({"count": "6"}, "not_granted"),
        ({}, "not_granted"),
        ({"count": "many"}, "invalid_input"),
    ]:
        assert await outcome(grant.call("place", {"order": {"line": given}})) == expected


async def test_a_union_of_models_keeps_each_ones_marks(planner, coder, tmp_path):
    import pydantic

    class Note(pydantic.BaseModel):
        words: int

    class File(pydantic.BaseModel):
        source: Read

    def show(item: Note | File) -> str:
        return type(item).__name__

    await coder.serve([show])
    grant = await planner.negotiate(coder.name, needing("show"))
    assert await grant.call("show", {"item": {"words": 1}}) == "Note"
    assert await outcome(grant.call("show", {"item": {"source": str(tmp_path)}})) == "not_granted"


async def test_a_person_confirms_the_defaults_that_will_run(stack, planner, coder):
    def drop(table: str, database: str = "prod") -> None: ...

    await coder.serve([drop])
    grant = await planner.negotiate(coder.name, needing("drop") | {"confirm": [{"tool": "drop"}]})
    with pytest.raises(capneg.Denied) as denial:
        await grant.call("drop", {"table": "t"})
    (request,) = await waiting(stack, planner)
    assert request["id"] == denial.value.id
    assert request["arguments"] == {"table": "t", "database": "prod"}
