"""The load's calls over the bus: unary and streamed, under its grants and under a lease."""

import asyncio
import contextlib
import itertools
import json
import random
import time

import capneg
from tests.faults import replica, workload
from tests.faults.call_checker import unproven
from tests.faults.history import Step, ToolCall
from tests.support.waiting import PATIENCE, eventually, until

MOST_ITEMS = 40
"""More than a stream may run ahead of its reader."""
_TOOLS = ("read_file", "search", "write_file", "bash", "deploy")
_WEIGHTS = (8, 8, 3, 1, 1)


class Calling:
    def __init__(self, load, seed, pace, tasks, journal):
        self.journal = journal
        self.resumed_after = None
        self._load, self._pace, self._tasks = load, pace, tasks
        self._choices = random.Random(f"calls {seed}")
        self._serial = itertools.count()
        self._under_way = set()
        journal.touch()

    async def serve(self, agent, name, max_silence):
        served = replica.functions(name, self.journal)
        await agent.serve(served, descriptor=replica.TERMS, max_silence=max_silence)
        self._load.history.replicas[name] = max_silence

    async def prime(self):
        """Every fault meets open sessions, and a budget that is partly spent."""
        load = self._load
        load.history.lease_holder = load.planner.name
        with load.clocks["requester"].applied():
            lease = load.planner.lease(load.provider.name, workload.brief(load.planner.name))
            self._lease = await load.closing.enter_async_context(lease)
        self._budgeted = await load.grant(workload.budgeted)
        await self._call("write_file", self._budgeted)

    def start_one(self):
        if len(self._under_way) >= self._pace.most_at_once:
            return
        rng, granted = self._choices, self._load.history.granted
        (tool,), draw = rng.choices(_TOOLS, _WEIGHTS), rng.random()
        how = {
            "seconds": rng.random() ** 3 * min(self._pace.fault_seconds, self._pace.timeout) / 2,
            "items": rng.randint(1, MOST_ITEMS),
            "amount": workload.MOST_AMOUNT + (rng.random() < 0.2),
            "has_timeout": rng.random() < 0.75,
        }
        if draw < 0.2:
            self._start(self._spend(how))
        elif draw < 0.45:
            self._start(self._call(tool, None, **how))
        else:
            # The recent ones are those that are being revoked, and the others may long have been.
            under = rng.choice(granted if draw < 0.6 else granted[-30:])
            self._start(self._call(tool, under, **how))

    async def start_stream(self):
        """Returns once it has an item. It cannot end before its reader has taken many more."""
        under = await self._load.grant(workload.budgeted)
        call = self._begin("search", under, seconds=1, items=MOST_ITEMS)
        self._start(self._make(call))
        await eventually(lambda: call.values or call.ended)
        return call

    async def resume(self):
        """Time from now until each kind of call has worked. The checker names any that did not."""
        history = self._load.history
        history.mended = time.monotonic()

        async def all_work():
            under = await self._load.grant(workload.budgeted)
            # Two of a kind at once go to two replicas.
            kinds = [("write_file", under), ("read_file", None)]
            kinds += 2 * [("read_file", under)] + 2 * [("search", under)]
            calls = [self._start(self._call(*kind, is_probe=True)) for kind in kinds]
            await asyncio.wait(calls, timeout=1)
            return not unproven(history)

        with contextlib.suppress(TimeoutError):
            await until(all_work, 2 * PATIENCE)
        self.resumed_after = time.monotonic() - history.mended

    def read_journal(self):
        lines = self.journal.read_text().splitlines()
        self._load.history.steps = [Step(**json.loads(line)) for line in lines]

    async def _spend(self, how):
        """A grant that is spent or void is replaced, so that there is always more to spend."""
        error = (await self._call("write_file", under := self._budgeted, **how)).error
        if error and error.code in ("over_budget", "revoked") and under is self._budgeted:
            call = await self._load.negotiate_as_probe(workload.budgeted)
            self._budgeted = call if call.grant else self._budgeted

    def _start(self, work):
        self._under_way.add(task := self._tasks.create_task(work))
        task.add_done_callback(self._under_way.remove)
        return task

    async def _call(self, tool, under, **how):
        return await self._make(self._begin(tool, under, **how))

    def _begin(
        self, tool, under, *, seconds=0, items=2, amount=1, has_timeout=True, is_probe=False
    ):
        arguments = {"serial": next(self._serial)} | {
            "read_file": {"seconds": seconds},
            "write_file": {"amount": amount},
            "search": {"seconds": seconds, "items": items},
        }.get(tool, {})
        timeout = self._pace.timeout if has_timeout else None
        call = ToolCall(tool, arguments, under, timeout, time.monotonic(), is_probe)
        self._load.history.tool_calls.append(call)
        return call

    async def _holder(self, under):
        if under and under.subject:
            return await self._load.requesters[under.grant.holder].accept(under.grant.token)
        return under.grant if under else self._lease

    async def _make(self, call):
        tool, arguments, timeout = call.tool, call.arguments, call.timeout
        try:
            with self._load.clocks["requester"].applied():
                # A call that never ends is the checker's to report, and must not hang the run.
                async with asyncio.timeout(call.longest + PATIENCE):
                    holder = await self._holder(call.under)
                    if tool == "search":
                        async for item in holder.stream(tool, arguments, timeout=timeout):
                            call.values.append(Step(**item))
                    else:
                        value = await holder.call(tool, arguments, timeout=timeout)
                        call.values.append(Step(**value))
        except capneg.Error as error:
            call.error = error
        except TimeoutError:
            return call
        call.ended = time.monotonic()
        return call
