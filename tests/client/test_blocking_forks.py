"""A forked child goes on with what it inherited from `connect_sync`, and leaves its parent be."""

import asyncio
import json
import socket
import sys
import textwrap
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import capneg
from tests.support.manual import example
from tests.support.processes import ROOT, background, cli
from tests.support.waiting import PATIENCE, wait_for

pytestmark = pytest.mark.environment

PRELUDE = """
import gc, multiprocessing, os, signal, socket, sys, warnings
import capneg
from capneg._blocking import unwrap
from tests.support.guards import verdict
from tests.support.waiting import wait_for

warnings.simplefilter("ignore", DeprecationWarning)
planner, coder = map(capneg.connect_sync, sys.argv[1:])
offer, request = {"version": "1", "tools": ["read_file"]}, {"require": {"tools": "read_file"}}
coder.advertise(offer)
guard, grant = coder.guard(), planner.negotiate(coder.name, request)

def is_child():
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        signal.alarm(60)
    return not pid

def code(work):
    try:
        work()
    except capneg.Error as error:
        return error.code
"""


@pytest.fixture
def names(stack):
    return asyncio.run(stack.enrol("planner", "coder"))


def execute(stack, names, program):
    source = PRELUDE + textwrap.dedent(program)
    result = cli("-c", source, *map(stack.creds, names), program=sys.executable, cwd=ROOT)
    assert not result.stderr
    return [call.denied for call in asyncio.run(stack.calls(names[1]))]


def test_children_use_and_close_all_that_they_inherit(stack, names):
    program = """
        with planner, coder, planner.lease(coder.name, request) as lease:
            events = planner.events()
            if is_child():
                assert verdict(guard, grant) == verdict(guard, lease.grant) == "allowed"
                assert grant.budgets() == lease.budgets() == []
                assert code(lambda: next(events)) == "forked"
                if is_child():
                    assert verdict(guard, planner.negotiate(coder.name, request)) == "allowed"
                gc.collect()
                sys.exit()
            if is_child():
                coder.close()
                assert verdict(guard, grant) == "closed"
                sys.exit()
            assert verdict(guard, lease.grant) == "allowed"
            assert verdict(guard, planner.negotiate(coder.name, request)) == "allowed"
            assert next(events).type
            assert [unwrap(a)._channel._bus.stats["reconnects"] for a in (planner, coder)] == [0, 0]
    """
    assert sorted(execute(stack, names, program), key=bool) == [*[None] * 5, "closed"]


def test_a_child_calls_what_its_idle_parent_serves(stack, names):
    program = """
        coder.serve({"pid": lambda: os.getpid()})
        request, parent = {"require": {"tools": "pid"}}, os.getpid()
        grant = planner.negotiate(coder.name, request)
        with planner, coder, planner.lease(coder.name, request) as lease:
            assert grant.call("pid") == parent
            if is_child():
                assert grant.call("pid") == lease.call("pid") == parent
                sys.exit()
            assert grant.call("pid") == lease.call("pid") == parent
    """
    assert execute(stack, names, program) == [None] * 5


def test_a_child_knows_of_what_was_revoked_since_the_fork(stack, names):
    program = """
        early, late = (planner.lease(coder.name, request).__enter__() for _ in range(2))
        context = multiprocessing.get_context("fork")
        step = context.Barrier(2, timeout=30)

        def work():
            assert late.grant
            step.wait()
            step.wait()
            assert verdict(guard, grant) == "revoked"
            assert code(early.current) == late.wait().code == "revoked"

        child = context.Process(target=work)
        child.start()
        step.wait()
        for each in (grant, early.grant, late.grant):
            planner.revoke(each)
        step.wait()
        child.join()
        assert child.exitcode == 0
    """
    assert execute(stack, names, program) == ["revoked"]


def test_a_child_denies_until_it_reaches_the_broker_and_keeps_the_definitions(stack, names):
    program = """
        pinning = lambda digit: offer | {"tool_digests": {"read_file": "sha256:" + digit * 64}}
        coder.advertise(pinning("1"))
        if is_child():
            connect = socket.socket.connect
            def refuse(*_):
                raise ConnectionRefusedError
            socket.socket.connect = refuse
            assert verdict(guard, grant) == "unconfirmed"
            socket.socket.connect = connect
            pinned = planner.negotiate(coder.name, request)
            wait_for(lambda: verdict(guard, pinned) == "allowed")
            assert unwrap(coder)._advertiser._pins == pinning("1")["tool_digests"]
            sys.exit()
    """
    assert set(execute(stack, names, program)) == {"unconfirmed", None}


FAMILY = """
context = multiprocessing.get_context("fork")
lease = planner.lease(coder.name, request | {"ttl": 3}).__enter__()

def start(work):
    child = context.Process(target=work)
    child.start()
    return child

def finish(*children):
    for child in children:
        child.join(30)
        child.kill()
        assert child.exitcode == 0

def renewed():
    first = lease.current()
    wait_for(lambda: lease.current() != first)
    return lease.current()
"""


def test_a_child_does_not_revive_a_lease_that_was_revoked_after_a_renewal(stack, names):
    program = """
        revoked = context.Event()

        def work():
            revoked.wait(30)
            assert lease.ended and code(lease.current) == "revoked"

        inherited, child = lease.grant, start(work)
        renewed()
        last = renewed()
        wait_for(lambda: verdict(guard, inherited) == "expired")
        planner.revoke(last)
        revoked.set()
        finish(child)
    """
    execute(stack, names, FAMILY + textwrap.dedent(program))


@pytest.mark.parametrize("whose", ["parent", "gone"])
def test_an_order_for_any_process_s_grant_ends_the_lease_in_all(stack, names, whose):
    program = f"""
        lease = planner.lease(coder.name, request).__enter__()
        other = planner.lease(coder.name, request).__enter__()
        tokens, ready = context.SimpleQueue(), context.Barrier(2, timeout=30)

        def work():
            assert lease.current() and other.current()
            ready.wait()
            assert lease.wait().code == "revoked" and other.current()

        sibling = start(work)
        ready.wait()
        finish(start(lambda: tokens.put(lease.current().token)))
        grants = dict(parent=lease.grant, gone=planner.accept(tokens.get()))
        def knows():
            return grants["gone"].id in unwrap(lease)._lineage.standing_at(0)
        wait_for(lambda: {whose!r} == "gone" or knows())
        coder.revoke(grants[{whose!r}])
        wait_for(lambda: lease.ended)
        finish(sibling)
        wait_for(lambda: all(verdict(guard, each) == "revoked" for each in grants.values()))
        assert verdict(guard, other.current()) == "allowed"
    """
    execute(stack, names, FAMILY + textwrap.dedent(program))


def test_no_child_refills_a_budget(stack, names):
    program = """
        lease = planner.lease(coder.name, request | {"ttl": 3, "budgets": [{"calls": 2}]})
        go = context.Event()

        def spend():
            token = lease.current().token
            return code(lambda: guard.authorize(token, caller=planner.name, tool="read_file"))

        def late():
            go.wait(30)
            assert [spend(), spend()] == [None, "over_budget"]

        with lease:
            child = start(late)
            renewed()
            finish(start(spend))
            go.set()
            finish(child)
            renewed()
            assert spend() == "over_budget"
    """
    execute(stack, names, FAMILY + textwrap.dedent(program))


@pytest.mark.parametrize(
    "work",
    [
        "verdict(guard, grant)",
        'guard.authorize(grant.token, caller=planner.name, tool="read_file").holder',
        "ThreadPoolExecutor().submit(verdict, guard, grant).result()",
    ],
    ids=["check", "authorize", "thread"],
)
def test_a_pool_s_workers_lose_no_record_and_keep_their_signals(stack, names, work):
    program = f"""
        from concurrent.futures import ThreadPoolExecutor

        def work(_):
            {work}
            return signal.getsignal(signal.SIGTERM)

        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert set(pool.map(work, range(40))) == {{signal.SIG_DFL}}
    """
    assert execute(stack, names, program) == [None] * 40


@pytest.mark.parametrize("ending", ["sys.exit()", "os._exit(0)"])
def test_a_pool_s_workers_lose_no_record_to_an_inherited_handler(stack, names, ending):
    program = f"""
        def work(_):
            return verdict(guard, grant)

        signal.signal(signal.SIGTERM, lambda *_: {ending})
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert set(pool.map(work, range(20))) == {{"allowed"}}
    """
    assert execute(stack, names, program) == [None] * 20


def test_a_pool_s_worker_waits_only_once_for_a_silent_broker(stack, names):
    program = """
        from capneg._client import call_log
        sends, block_on = [], call_log.block_on

        def work(_):
            assert verdict(guard, grant) == "allowed"
            call_log.CallLog._send_all = lambda *_, **__: call_log.asyncio.sleep(3600)
            call_log.block_on = lambda *given: (sends.append(1), block_on(*given))
            return {verdict(guard, grant) for _ in range(10)}, len(sends)

        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(work, [0]) == [({"allowed"}, 1)]
    """
    execute(stack, names, program)


def test_a_child_s_checks_do_not_wait_out_an_outage(stack, names):
    program = """
        import asyncio, threading
        if is_child():
            back, start = threading.Event(), capneg._client.GrantVerifier.start
            async def held_up(*given):
                while not back.is_set():
                    await asyncio.sleep(0.01)
                await start(*given)
            capneg._client.GrantVerifier.start = held_up
            # Were each to wait, the alarm would end the child.
            assert {verdict(guard, grant) for _ in range(100)} == {"unconfirmed"}
            back.set()
            wait_for(lambda: guard._is_here)
            assert verdict(guard, grant) == "allowed"
            sys.exit()
    """
    assert sorted(execute(stack, names, program), key=bool) == [None, *["unconfirmed"] * 100]


def test_an_idle_child_does_not_keep_its_dead_parent_on_the_bus(stack, names):
    program = """
        pids, context = multiprocessing.SimpleQueue(), multiprocessing.get_context("fork")

        def serve():
            coder.serve({"pid": lambda: os.getpid()})
            if not (idle := os.fork()):
                signal.alarm(60)
                signal.pause()
            pids.put(idle)
            signal.pause()

        coder.withdraw()
        parent = context.Process(target=serve)
        parent.start()
        idle = pids.get()
        try:
            grant = planner.negotiate(coder.name, {"require": {"tools": "pid"}})
            assert grant.call("pid") == parent.pid
            parent.kill()
            parent.join()
            assert code(lambda: grant.call("pid", timeout=5)) != "timeout"
        finally:
            parent.kill()
            os.kill(idle, signal.SIGKILL)
    """
    execute(stack, names, program)


FINALISERS = {
    "generator": """
        def results():
            with planner, planner.lease(coder.name, request):
                yield
        suspended = results()
        next(suspended)
    """,
    "closing": """
        class Client:
            def __del__(self, closes=(guard.close, coder.close)):
                for close in closes:
                    close()
        client = Client()
    """,
    "calling": """
        class Client:
            def __del__(self, code=code, jwks=planner.jwks):
                assert code(jwks) == "not_connected"
        client = Client()
    """,
    "in_a_child": """
        class Client:
            def __del__(self, code=code, jwks=planner.jwks, close=planner.close):
                assert code(jwks) == "not_connected"
                close()
        if is_child():
            client = Client()
    """,
    "collected_in_a_background_thread": """
        from capneg._client.upkeep import upkeep_loop
        upkeep_loop().call_soon_threadsafe(coder.close)
        wait_for(lambda: not unwrap(coder)._channel.is_open)
    """,
}


@pytest.mark.parametrize("finaliser", FINALISERS)
def test_a_finaliser_hangs_nothing(stack, names, finaliser):
    execute(stack, names, "signal.alarm(30)" + textwrap.dedent(FINALISERS[finaliser]))


def test_a_blocking_guard_authorises_a_named_caller(stack, names, monkeypatch):
    monkeypatch.setenv("CAPNEG_CREDS", str(stack.creds(names[1])))
    with capneg.connect_sync() as shop, capneg.connect_sync(stack.creds(names[0])) as planner:
        shop.advertise({"tools": ["refund"]})
        guard, grant = shop.guard(), planner.negotiate(names[1], SMALL_REFUNDS)
        call = {"caller": planner.name, "tool": "refund"}
        cleared = guard.authorize(grant.token, **call, arguments={"order": "A-1", "amount": 20})
        assert cleared.grant_id == grant.id
        with pytest.raises(capneg.Denied):
            guard.authorize(grant.token, **call, arguments={"order": "A-1", "amount": 200})


SMALL_REFUNDS = {
    "require": {"tools": ["refund"]},
    "arguments": {"refund": {"order": "any", "amount": {"max": 100}}},
}
NAME_THE_WORKER = """
import os

@app.after_request
def name_the_worker(response):
    response.headers["Worker"] = os.getpid()
    return response
"""


def test_the_manuals_flask_service_honours_a_revocation_in_every_worker(stack, names, tmp_path):
    (tmp_path / "shop.py").write_text(example("docs/agents.md", "flask") + NAME_THE_WORKER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    url, log, workers = f"http://{address}/refund", tmp_path / "gunicorn.log", 3
    gunicorn = [sys.executable, "-m", "gunicorn", "--preload", "--workers", workers]
    gunicorn += ["--bind", address, "--chdir", tmp_path, "shop:app"]

    def post(headers, amount=20):
        body = json.dumps({"order": "A-1", "amount": amount}).encode()
        request = Request(url, body, headers | {"Content-Type": "application/json"})
        try:
            response = build_opener(ProxyHandler({})).open(request, timeout=PATIENCE)
        except HTTPError as error:
            response = error
        with response:
            return response.headers["Worker"], json.load(response).get("code", response.status)

    def wait_for_every_worker(expected):
        seen, deadline = set(), time.monotonic() + PATIENCE
        while len(seen) < workers:
            assert time.monotonic() < deadline
            worker, answer = post(grant.headers("POST", url))
            assert answer == expected or (worker not in seen and answer == 200)
            seen |= {worker} if answer == expected else set()

    env = {"CAPNEG_CREDS": str(stack.creds(names[1])), "HOME": str(tmp_path)}
    with background(gunicorn, log, env), capneg.connect_sync(stack.creds(names[0])) as planner:
        wait_for(lambda: log.read_text().count("Booting worker") == workers)
        grant = planner.negotiate(names[1], SMALL_REFUNDS)
        wait_for_every_worker(200)
        assert post(grant.headers("POST", url), amount=200)[1] == "not_granted"
        assert post({})[1] == "bad_token"
        started = time.monotonic()
        planner.revoke(grant)
        wait_for_every_worker("revoked")
        print(f"every worker denied within {time.monotonic() - started:.3f} s")
    assert "Traceback" not in log.read_text()
    assert [call.denied for call in asyncio.run(stack.calls(names[1]))].count("revoked") >= workers
