"""`connect_sync` does all that `connect` does, from any thread."""

import asyncio
import contextvars
import inspect
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import capneg
from capneg._blocking import run_async, run_blocking, unwrap
from tests.support.guards import verdict
from tests.support.manual import example
from tests.support.processes import ROOT, cli
from tests.support.waiting import PATIENCE, eventually, wait_for

OFFER = {"version": "1", "tools": ["read_file", "bash"]}
REQUEST = {"require": {"tools": ["read_file"]}}


@pytest.fixture
def pair(stack):
    names = [asyncio.run(stack.enrol(prefix))[0] for prefix in ("planner", "coder")]
    with (
        capneg.connect_sync(stack.creds(names[0]), timeout=30) as planner,
        capneg.connect_sync(stack.creds(names[1]), timeout=30) as coder,
    ):
        coder.advertise(OFFER)
        yield planner, coder


def test_a_grant_is_negotiated_checked_and_revoked(pair):
    planner, coder = pair
    guard, events = coder.guard(), planner.events()
    grant = planner.negotiate(coder.name, REQUEST)
    assert [verdict(guard, grant, tool=t) for t in ("read_file", "bash")] == [
        "allowed",
        "not_granted",
    ]
    assert guard.authorize(grant.token, caller=planner.name, tool="read_file").grant_id == grant.id
    assert next(events).grant_id == grant.id
    planner.revoke(grant)
    assert next(events).type == "revoked"
    wait_for(lambda: verdict(guard, grant) == "revoked")
    with planner.lease(coder.name, REQUEST) as lease:
        assert verdict(guard, lease.grant) == "allowed"
    assert lease.ended


def test_a_proposal_is_bound_or_rejected(pair):
    planner, coder = pair
    planner.query(coder.name, REQUEST).reject("too little")
    grant = planner.query(coder.name, REQUEST).bind()
    assert (grant.budgets(), planner.budgets(grant)) == ([], [])
    assert coder.name in [match.provider for match in planner.find(REQUEST, limit=100)]
    with pytest.raises(capneg.Rejected):
        planner.negotiate(coder.name, {"require": {"tools": "deploy"}})
    with pytest.raises(capneg.InvalidInput, match="these credentials are those of"):
        planner.negotiate(coder.name, REQUEST | {"agent": coder.name})
    assert grant.token not in repr(grant)
    planner.close()
    with pytest.raises(capneg.InvalidInput, match="not connected"):
        planner.negotiate(coder.name, REQUEST)


def test_functions_are_served_called_and_streamed(stack, pair):
    planner, coder = pair
    stopped = threading.Event()

    def spend():
        return capneg.caller().authorize_sync(tool="spend").holder

    def count():
        try:
            yield from itertools.count()
        finally:
            stopped.set()

    coder.serve([spend, count], approve=lambda _: bool(coder.jwks()))
    request = {"want": {"tools": "*"}, "budgets": [{"tool": "spend", "calls": 3}]}
    with planner.lease(coder.name, request) as lease:
        grant = planner.accept(lease.grant.token)
        assert {tool.name for tool in lease.tools()} == {"spend", "count"}
        assert grant.call("spend") == planner.name
        with pytest.raises(capneg.Denied) as denial:
            lease.call("spend")
        assert denial.value.code == "over_budget"
        for source in (grant, lease):
            stopped.clear()
            items = source.stream("count")
            assert list(itertools.islice(items, 100)) == list(range(100))
            items.close()
            assert stopped.wait(PATIENCE)


@pytest.mark.environment
def test_the_manuals_program_runs_and_its_types_are_known(stack, pair, tmp_path):
    planner, coder = pair
    orders = []
    coder.serve({"refund": lambda order, amount: orders.append((order, amount))})
    program = example("docs/python.md", "connect_sync").replace('"shop"', repr(coder.name))
    program = "import capneg\n" + program.replace(
        '"planner.creds"', repr(str(stack.creds(planner.name)))
    )
    exec(program, {})
    assert orders == [("A-1", 20)]
    program += "reveal_type(lease.tools())\nplanner.guard().check('token', tol='refund')\n"
    (tmp_path / "program.py").write_text(program)
    report = cli("-m", "mypy", tmp_path / "program.py", code=1, program=sys.executable, cwd=ROOT)
    assert "Tool]" in report.stdout
    assert 'Unexpected keyword argument "tol"' in report.stdout
    assert "Found 1 error" in report.stdout


def test_callbacks_may_block_together_and_use_the_agent(pair):
    planner, coder = pair
    together = threading.Barrier(8, timeout=PATIENCE)

    def approve(inquiry):
        together.wait()
        return bool(coder.jwks()["keys"]) and inquiry.requester == planner.name

    coder.advertise(OFFER, on_query=lambda _: {"tools": ["read_file"]}, approve=approve)
    with ThreadPoolExecutor(8) as pool:
        asked = [
            pool.submit(planner.negotiate, coder.name, {"want": {"tools": "*"}}) for _ in range(8)
        ]
    assert {each.result().decision.agreed.tools for each in asked} == {("read_file",)}


def test_an_interrupt_cancels_the_work_which_has_the_callers_context(pair):
    planner, _ = pair
    colour, cancelled = contextvars.ContextVar("colour"), []

    async def work(_agent):
        main = threading.main_thread().ident
        await eventually(lambda: sys._current_frames()[main].f_code.co_name == "wait")
        signal.pthread_kill(main, signal.SIGUSR1)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(colour.get())

    colour.set("red")
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_blocking(planner, work)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert wait_for(lambda: cancelled) == ["red"]


async def test_either_kind_serves_either_kind_of_code(stack, planner, coder):
    grant, guard = await planner.negotiate(coder.name, REQUEST), await coder.guard()
    call = {"caller": planner.name, "tool": "read_file"}
    assert await asyncio.to_thread(run_blocking, grant, lambda it: it.budgets()) == []
    assert run_blocking(guard, lambda it: it.authorize(grant.token, **call)).grant_id == grant.id
    with pytest.raises(capneg.InvalidInput, match="would wait for itself"):
        run_blocking(grant, lambda it: it.budgets())
    with capneg.connect_sync(stack.creds(planner.name)) as blocking:
        assert await run_async(blocking, lambda it: it.budgets(grant)) == []
        assert isinstance(unwrap(blocking), capneg.Agent)


@pytest.mark.parametrize("name", ["Agent", "Grant", "Lease", "Proposal", "Guard"])
def test_all_that_is_public_has_a_blocking_twin(pair, name):
    planner, coder = pair
    twin = {
        "Agent": lambda: planner,
        "Grant": lambda: planner.negotiate(coder.name, REQUEST),
        "Lease": lambda: planner.lease(coder.name, REQUEST),
        "Proposal": lambda: planner.query(coder.name, REQUEST),
        "Guard": coder.guard,
    }[name]()
    public = {each for each in dir(unwrap(twin)) if not each.startswith("_")}
    assert public == {each for each in dir(twin) if not each.startswith("_")}
    for key, method in inspect.getmembers(getattr(capneg, name), inspect.isfunction):
        if key in public:
            other = getattr(type(twin), key)
            assert not inspect.iscoroutinefunction(other)
            assert parameters(other) == parameters(method), key


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found]
