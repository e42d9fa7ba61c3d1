"""A stack with small streams, and an archiver that the test starts itself."""

import asyncio
import contextlib
import json
import sys

from capneg_ops.jetstream import update_stream
from capneg_workers import CALLS, History
from tests.support.documents import decision_of, needing
from tests.support.processes import CAPNEG, background
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import until, wait_for

POLICY = {"rules": [{"name": "all", "allow": EVERYTHING, "max_delegation_depth": 2}]}

_DYING = """
import importlib, os, signal, sys
from capneg_ops.cli import main

module, path, count, suffix = sys.argv[1:5]
*owners, name = path.split(".")
owner = importlib.import_module(module)
for each in owners:
    owner = getattr(owner, each)
step, left = getattr(owner, name), int(count)

async def dying(*arguments, **options):
    global left
    result = await step(*arguments, **options)
    if (not suffix or arguments[1].endswith(suffix)) and (left := left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return result

setattr(owner, name, dying)
main(sys.argv[5:])
"""


def bare_stack(parent, *flags):
    return running_stack(parent, POLICY, "--no-archiver", *flags)


@contextlib.contextmanager
def archiver(stack, *flags, dies_after=None, env=None):
    """`dies_after` is a module, a coroutine function in it, after which call of that to die,
    and optionally how the name that the call is given must end."""
    log = stack.folder / "archiver.log"
    log.write_text("")
    program = [sys.executable, "-c", _DYING, *(*dies_after, "")[:4]] if dies_after else [CAPNEG]
    with background([*program, "archiver", "--dir", stack.folder, *flags], log, env) as process:
        wait_for(lambda: process.poll() is not None or "ready" in log.read_text())
        yield process
    assert "Traceback" not in log.read_text(), log.read_text()


async def shrink(stack, size):
    async with stack.store() as store:
        for log in await History(store).logs():
            await update_stream(store, log.name, max_bytes=size)
        await update_stream(store, CALLS, max_bytes=size)


async def negotiate_many(planner, coder, count, *, distinct=10):
    """Returns the ids. Every fifth is refused."""
    turns = asyncio.Semaphore(16)

    async def one(number):
        request = needing(planner, "read_file" if number % 5 else "fly")
        request["want"] = {"tools": [f"other_{number % distinct}"]}
        async with turns:
            await decision_of(planner.negotiate(coder.name, request))

    await asyncio.gather(*map(one, range(count)))


async def archived_through(stack, position):
    async with stack.store() as store:
        (log, *_) = await History(store).logs()

        async def has_left():
            return (await log.in_stream()).start > position

        await until(has_left)


def output(stack, *words, code=0, **options):
    return json.loads(stack.command(*words, "--json", code=code, **options).stdout)


def check_history(stack, count):
    verified, replayed = output(stack, "audit", "verify"), output(stack, "replay")
    assert (verified["records"], verified["notes"], replayed["same"]) == (count, [], count)
