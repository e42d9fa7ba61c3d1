"""Real programs that fork, or exit without closing: no grant outlives its revocation, nothing
hangs, and each check is recorded once."""

import asyncio
import sys
import textwrap
import time
from collections import Counter

import pytest

import capneg
from tests.support.documents import needing
from tests.support.processes import cli

PRELUDE = """
import asyncio, atexit, gc, multiprocessing, os, signal, socket, sys, threading, time
import capneg
from capneg._client import call_log, shutdown, verifier_of

creds, url, token, holder, grant_id = sys.argv[1:]
# Only closing and exiting send records, so that no timer passes a test by luck.
call_log._INTERVAL_SECONDS = 3600

async def start():
    agent = await capneg.connect(creds, url=url)
    return agent, await agent.guard(max_silence=3600)

def check(guard, tool="read_file"):
    try:
        guard.check(token, caller=holder, tool=tool)
    except capneg.Denied as denial:
        return denial.code
    return "allowed"

def in_thread():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()

def in_turns():
    # asyncio complains of each task of a loop that is abandoned.
    sys.unraisablehook = lambda _: None
    return asyncio.new_event_loop().run_until_complete

def silence_the_bus():
    # Like a frozen server, it lets a connection be made and says nothing.
    silent, resolve = socket.create_server(("127.0.0.1", 0)), socket.getaddrinfo
    socket.getaddrinfo = lambda *_, **hints: resolve(*silent.getsockname(), **hints)

def is_child():
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        signal.alarm(30)
    return not pid
"""


async def execute(stack, grant, program, code=0):
    # By name, as looking one up is harder during an exit.
    url = stack.operator.store.url.replace("127.0.0.1", "localhost")
    arguments = stack.creds(grant.provider), url, grant.token, grant.holder, grant.id
    source = PRELUDE + textwrap.dedent(program)
    return await asyncio.to_thread(cli, "-c", source, *arguments, code=code, program=sys.executable)


async def recorded(stack, grant):
    return [(*call.items, call.denied) for call in await stack.calls(grant.provider)]


@pytest.fixture
async def grant(planner, coder):
    return await planner.negotiate(coder.name, needing(planner))


ENDINGS = {
    "loop_ended": "agent, guard = asyncio.run(start()); check(guard)",
    "loop_stopped": "agent, guard = in_turns()(start()); check(guard)",
    "loop_running": "agent, guard = in_thread()(start()); check(guard)",
    "collected": "check(asyncio.run(start())[1]); gc.collect()",
    "exit_in_a_task": """
        async def main():
            check((await start())[1])
            sys.exit()
        asyncio.run(main())
    """,
    "agent_closed": """
        async def main():
            async with capneg.connect(creds) as agent:
                check(await agent.guard())
        asyncio.run(main())
    """,
    "no_more_threads": """
        check(asyncio.run(start())[1])
        def refuse(_):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        threading.Thread.start = refuse
    """,
    "multiprocessing": """
        work = lambda: check(asyncio.run(start())[1])
        multiprocessing.get_context("fork").Process(target=work).start()
    """,
    "multiprocessing_thread": """
        def work():
            guard = asyncio.run(start())[1]
            late = lambda: (threading.main_thread().join(), check(guard))
            threading.Thread(target=late).start()
        multiprocessing.get_context("fork").Process(target=work).start()
    """,
    "multiprocessing_joins_all": """
        def work():
            check(asyncio.run(start())[1])
            for thread in threading.enumerate():
                if not thread.daemon and thread is not threading.current_thread():
                    thread.join()
        multiprocessing.get_context("fork").Process(target=work).start()
    """,
    "atexit": """
        guards = []
        atexit.register(lambda: check(guards[0]))
        guards.append(asyncio.run(start())[1])
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.environment
async def test_a_program_that_never_closes_its_guard_has_its_calls_recorded(stack, grant, ending):
    await execute(stack, grant, ENDINGS[ending])
    assert await recorded(stack, grant) == [("tool:read_file", None)]


@pytest.mark.environment
async def test_an_exit_sends_a_whole_backlog_and_checks_made_after_closing(stack, grant):
    program = """
        run = in_thread()
        (agent, closed), (_, busy) = run(start()), run(start())
        run(agent.close())
        check(closed, "late")
        for _ in range(5000):
            check(busy)
    """
    assert not (await execute(stack, grant, program)).stderr
    expected = [("tool:late", "closed"), *[("tool:read_file", None)] * 5000]
    assert sorted(await recorded(stack, grant)) == expected


@pytest.mark.environment
async def test_what_closing_could_not_send_goes_at_the_exit(stack, grant):
    program = """
        run = in_thread()
        agent, guard = run(start())
        check(guard)
        run(agent._channel._bus.shut())
        run(agent.close())
        assert guard.lost_calls == 1
    """
    await execute(stack, grant, program)
    assert await recorded(stack, grant) == [("tool:read_file", None)]


@pytest.mark.environment
async def test_a_guard_leaves_sigterm_to_the_program(stack, grant):
    program = """
        check(asyncio.run(start())[1])
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.raise_signal(signal.SIGTERM)
    """
    await execute(stack, grant, program)
    assert await recorded(stack, grant) == [("tool:read_file", None)]


@pytest.mark.parametrize(
    "outage",
    ["silence_the_bus()", "socket.getaddrinfo = lambda *_, **__: time.sleep(600)"],
    ids=["frozen_bus", "silent_resolver"],
)
@pytest.mark.environment
async def test_an_exit_waits_only_so_long_and_says_what_is_lost(stack, grant, outage):
    program = f"""
        check(asyncio.run(start())[1])
        shutdown.SEND_SECONDS /= 10
        {outage}
        print(time.time(), flush=True)
    """
    result = await execute(stack, grant, program)
    assert time.time() - float(result.stdout) < 5
    assert f"{grant.provider} could not send 1 of its call records" in result.stderr


@pytest.mark.parametrize("loop", ["in_thread", "in_turns"])
async def test_a_forked_child_denies_at_once_and_leaves_its_parent_whole(stack, grant, loop):
    program = f"""
        run = {loop}()
        agent, guard = run(start())
        assert check(guard) == "allowed"
        # As if other threads were checking at the moment of the fork.
        verifier = verifier_of(guard)
        locks = [part._lock for part in (verifier._tokens, verifier._proofs, verifier.calls)]
        for lock in locks:
            lock.acquire()
        if is_child():
            try:
                guard.check("never seen", proof="", method="GET", url="/", tool="unseen")
            except capneg.Denied as denial:
                print(denial)
            assert check(guard) == "forked"
            asyncio.run(guard.close())
            asyncio.run(agent.close())
            agent, guard = asyncio.run(start())
            gc.collect()
            assert check(guard, "own") == "not_granted"
            sys.exit()
        for lock in locks:
            lock.release()
        # The connection is the same one, not one that has recovered.
        run(agent.revoke(grant_id))
        assert agent._channel._bus.stats["reconnects"] == 0
        while grant_id not in verifier.revocations.revoked:
            run(asyncio.sleep(0.01))
        assert check(guard) == "revoked"
    """
    assert "before this process was forked" in (await execute(stack, grant, program)).stdout
    assert Counter(await recorded(stack, grant)) == Counter(
        [
            *[("tool:read_file", denied) for denied in (None, "forked", "revoked")],
            ("tool:unseen", "forked"),
            ("tool:own", "not_granted"),
        ]
    )


@pytest.mark.environment
async def test_all_that_needs_the_parents_connection_names_the_fork(stack, grant, planner):
    program = f"""
        run = in_thread()
        coder, guard = run(start())
        agent = run(capneg.connect({str(stack.creds(planner.name))!r}).__aenter__())
        request = {{"agent": holder, "require": {{"tools": "read_file"}}}}
        offer = {{"agent": holder, "version": "1"}}
        run(agent.advertise(offer))
        lease = run(agent.lease(coder.name, request | {{"ttl": 2}}).__aenter__())
        proposal = run(agent.query(coder.name, request))

        async def outlast_the_grant():
            while await lease.current():
                await asyncio.sleep(0.05)

        async def child():
            for work in [
                agent, agent.advertise(offer), agent.negotiate(coder.name, request),
                agent.find(request), agent.revoke(grant_id), agent.jwks(), agent.guard(),
                anext(agent.events()), agent.lease(coder.name, request).__aenter__(),
                proposal.bind(), lease.wait(), outlast_the_grant(), guard.load(token),
            ]:
                try:
                    print(await work)
                except capneg.Error as error:
                    print(error.code)
            assert agent.proof(token, "GET", "/")
            await lease.__aexit__()
            await agent.close()

        if is_child():
            asyncio.run(child())
            sys.exit()
        run(lease.current())
    """
    assert (await execute(stack, grant, program)).stdout.split() == ["forked"] * 13


@pytest.mark.environment
async def test_children_that_connect_one_agent_are_separate_replicas(stack, grant, planner):
    program = """
        agent = capneg.connect(creds)

        async def advertise(*tools):
            await (await agent).advertise({"agent": agent.name, "version": "1", "tools": tools})

        if is_child():
            asyncio.run(advertise("read_file"))
            sys.exit()
        asyncio.run(advertise("read_file", "bash"))
    """
    await execute(stack, grant, program)
    with pytest.raises(capneg.Rejected):
        await planner.negotiate(grant.provider, needing(planner, "bash"))
