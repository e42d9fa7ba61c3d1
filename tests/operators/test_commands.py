"""Each of the operator's commands works for a named operator, or names the role that it needs."""

import asyncio
import json
import re
import typing
from functools import partial

import msgspec
import pytest

from capneg_ops.admin.changes import CHANGES
from capneg_ops.admin.control import Control, controlling
from capneg_ops.admin.operator_credentials import signer_of
from capneg_ops.audit.keys import seal_of
from capneg_ops.controller.orders import load_changes
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.operators import Operator
from tests.support.commands import command
from tests.support.confirming import Calls
from tests.support.documents import needing, offering
from tests.support.nats_users import is_refused
from tests.support.operators import credentials_of, path_of, run_as
from tests.support.processes import ROOT
from tests.support.waiting import until

slow = pytest.mark.environment


def add(stack, name, role):
    return json.loads(stack.command("operator", "add", name, "--role", role, "--json").stdout)


@slow
async def test_a_viewer_reads_what_root_reads(stack, planner, coder):
    grants = [await planner.negotiate(coder.name, needing(planner)) for _ in range(40)]
    await (await Calls.of(planner, coder)).denial({"n": 1})
    for words in (
        *(["agents"], ["grants"], ["budgets"], ["confirmations"], ["approvals"], ["replay"]),
        *(["audit", each] for each in ("list", "confirmations", "verify", "keys")),
        ["audit", "show", grants[0].id],
        ["policy", "test", stack.folder.parent / "policy.json"],
        ["operator", "list"],
    ):
        assert run_as(stack, "viewer", *words) == json.loads(stack.command(*words, "--json").stdout)
    assert "capneg-decisions" in str(run_as(stack, "viewer", "store", "status"))
    assert run_as(stack, "viewer", "audit", "retention")["records"] > len(grants)


@pytest.mark.parametrize(
    ("name", "words", "needed"),
    [
        ("viewer", f"revoke {'a' * 32}", "responder"),
        ("viewer", "revoke --agent someone", "responder"),
        ("viewer", "lift someone", "responder"),
        ("viewer", "confirm abc", "responder"),
        ("responder", "budgets --resume", "admin"),
        ("responder", "store replicas 1", "admin"),
        ("responder", "store partitions 2", "admin"),
        ("responder", "store backup backup", "admin"),
        ("responder", "operator add other --role admin", "admin"),
        ("responder", "operator role responder admin", "admin"),
        ("responder", "operator rotate admin", "admin"),
        ("responder", "operator remove admin", "admin"),
        ("admin", "store restore backup --replace", "root"),
    ],
)
def test_a_refusal_names_the_role(stack, name, words, needed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = run_as(stack, name, *words.split(), code=1)["error"]
    assert error["code"] == "forbidden"
    assert re.search(f"needs .*{needed}", error["message"])
    assert not list(tmp_path.iterdir())


@slow
async def test_a_responder_revokes_suspends_approves_and_confirms(stack, planner, coder, join):
    respond = partial(asyncio.to_thread, run_as, stack, "responder")
    asked = await (calls := await Calls.of(planner, coder)).denial({"n": 1})
    assert (await respond("confirm", asked.id))["by"] == "responder"
    await calls.make({"n": 1})
    assert (await respond("revoke", calls.grant.id))["revoked"] == [calls.grant.id]

    grant = await planner.negotiate(coder.name, needing(planner))
    assert (await respond("revoke", "--agent", planner.name))["revoked"] == [grant.id]
    await respond("lift", planner.name)
    await planner.negotiate(coder.name, needing(planner))

    vetted = await join("vetted")
    await vetted.advertise(offering(vetted, "read_file"))
    await vetted.advertise(offering(vetted, "read_file", "new"))
    assert "new" in (await respond("approve", vetted.name, "--all"))["approved"]
    await planner.negotiate(vetted.name, needing(planner, "new"))


def test_an_error_comes_back_as_root_would_get_it(stack):
    own = json.loads(stack.command("lift", "nobody", "--json", code=2).stdout)
    assert run_as(stack, "responder", "lift", "nobody", code=2) == own


@slow
def test_an_admin_backs_up_and_manages_the_store(stack, tmp_path):
    assert run_as(stack, "admin", "store", "backup", tmp_path / "backup")["messages"]
    assert {each["replicas"] for each in run_as(stack, "admin", "store", "replicas", 1)} == {1}
    assert run_as(stack, "admin", "budgets", "--resume") == {"resumed": False}


def test_the_file_holds_no_key_of_roots(stack):
    path, root = path_of(stack, "admin"), stack.operator
    assert path.stat().st_mode & 0o777 == 0o600
    for secret in (root.account_key, root.store.seed, seal_of(root).seed):
        assert secret not in path.read_text()
    with pytest.raises(Denied):
        seal_of(credentials_of(stack, "admin"))


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("add root --role admin", "root is the holder"),
        ("remove root", "root is the holder"),
        ("add viewer --role admin", "an operator already"),
        ("add ../up --role viewer", "NAME"),
        ("add someone --role owner", "invalid choice"),
        ("rotate nobody", "no operator is named nobody"),
        ("token", "root's credentials"),
    ],
)
def test_bad_input_is_refused(stack, words, problem):
    assert problem in stack.command("operator", *words.split(), code=2).stderr
    assert {"name": "viewer", "role": "viewer"}.items() <= run_as(
        stack, "viewer", "operator", "list"
    )[-1].items()


@slow
@pytest.mark.parametrize("ending", ["rotate", "remove"])
async def test_old_credentials_and_tokens_end_at_once(stack, ending):
    token, old = add(stack, ending, "admin")["token"], credentials_of(stack, ending)
    async with controlling(old) as stolen, controlling(stack.operator) as root:
        assert await root.visitor(token)
        stack.command("operator", ending, ending)
        assert await root.visitor(token) is None
        await asyncio.wait_for(stolen.store.bus.closed.wait(), 30)
    assert await is_refused(old.store)
    if ending == "remove":
        add(stack, ending, "viewer")
    assert run_as(stack, ending, "grants", "--agent", "nobody") == []


@slow
async def test_an_admin_replaces_its_own_credentials(stack):
    add(stack, "own", "admin")
    old = credentials_of(stack, "own")
    run_as(stack, "own", "operator", "rotate", "own", "--out", stack.folder / "operators")
    assert run_as(stack, "own", "operator", "list")
    # NATS still lets the old user in, for a moment.
    with pytest.raises(InvalidInput) as refused:
        async with controlling(old):
            pass
    assert refused.value.code == "unauthenticated"
    await until(partial(is_refused, old.store))


@slow
async def test_a_new_role_holds_for_a_connection_that_is_open(stack):
    add(stack, "demoted", "responder")
    async with controlling(credentials_of(stack, "demoted")) as control:
        stack.command("operator", "role", "demoted", "viewer")
        with pytest.raises(Denied, match="needs the role responder"):
            await control.lift("nobody", None)


@pytest.mark.parametrize("host", ["viewer", "root"])
async def test_a_visitor_has_its_own_role_whoever_runs_the_dashboard(stack, planner, coder, host):
    tokens = {n: signer_of(credentials_of(stack, n)).token for n in ("viewer", "admin")}
    asked = await (await Calls.of(planner, coder)).denial({"n": 1})
    credentials = stack.operator if host == "root" else credentials_of(stack, host)
    async with controlling(credentials) as control:
        viewer, admin = [await control.visitor(token) for token in tokens.values()]
        assert admin.operator == Operator("admin", "admin", "dashboard")
        with pytest.raises(Denied, match="needs the role responder"):
            await viewer.answer(asked.id, confirms=True)
        with pytest.raises(Denied, match="not a dashboard token"):
            await admin.resume_budgets()
        assert (await admin.answer(asked.id, confirms=True)).by == "admin through dashboard"
        borrowed = tokens["viewer"].replace("viewer", "admin", 1)
        for wrong in ("", "admin", "admin.", borrowed, "admin." + "_" * 43, "é.\ud800"):
            assert await control.visitor(wrong) is None


def test_the_controller_knows_every_change_and_can_read_its_types():
    load_changes()
    sources = (path.read_text() for path in (ROOT / "ops" / "capneg_ops").rglob("*.py"))
    marked = [name for text in sources for name in re.findall(r'@change\("(.*?)"', text)]
    assert sorted(marked) == sorted(CHANGES)
    for change in CHANGES.values():
        for hint in set(typing.get_type_hints(change.function).values()) - {Control}:
            assert "CustomType" not in repr(msgspec.inspect.type_info(hint)), change.action


@slow
def test_an_operator_is_added_promoted_rotated_and_removed(stack, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stack").symlink_to(stack.folder)
    lines = (
        "operator add ci --role viewer --dir stack",
        "grants --creds stack/operators/ci.creds",
        "operator role ci responder --dir stack",
        "operator rotate ci --dir stack",
        "operator list --dir stack",
        "operator remove ci --dir stack",
    )
    shown = [command(*line.split()).stdout for line in lines]
    assert re.search(r"ci +responder", shown[-2])
