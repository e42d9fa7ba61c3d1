"""A forked child goes on with what it inherited from `connect_sync`, and leaves its parent be."""

import asyncio
import json
import re
import socket
import sys
import textwrap
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import capneg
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
            assert verdict(guard, planner.negotiate(coder.name, request)) == "allowed"
            assert unwrap(coder)._advertiser._pins == pinning("1")["tool_digests"]
            sys.exit()
    """
    assert set(execute(stack, names, program)) == {"unconfirmed", None}


def manual(heading):
    section = (ROOT / "docs" / "guard.md").read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def test_the_manuals_function_is_guarded(stack, names, monkeypatch):
    monkeypatch.setenv("CAPNEG_CREDS", str(stack.creds(names[1])))
    shown = {}
    exec(manual("Your own function"), shown)
    with shown["shop"], capneg.connect_sync(stack.creds(names[0])) as planner:
        grant = planner.negotiate(names[1], SMALL_REFUNDS)
        assert shown["refund"](grant.token, planner.name, "A-1", 20) == "refunded 20 for A-1"
        with pytest.raises(capneg.Denied):
            shown["refund"](grant.token, planner.name, "A-1", 200)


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
    (tmp_path / "shop.py").write_text(manual("Your own Flask service") + NAME_THE_WORKER)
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
