"""A seeded mix of negotiations, delegations, revocations and checks, which writes its history.

Calls start at a fixed rate whether or not the earlier ones have ended, as real callers' do.
"""

import asyncio
import contextlib
import itertools
import random
import time
from functools import partial
from typing import NamedTuple

import capneg
from capneg_ops.admin import policy as policies
from capneg_ops.admin.control import controlling
from capneg_schemas.documents import Policy, convert
from capneg_workers.store.grants import Ledger
from tests.faults import workload
from tests.faults.audit import read_audit
from tests.faults.calling import Calling
from tests.faults.checker import unsettled
from tests.faults.clocks import Clock
from tests.faults.history import Call, Check, History
from tests.support.guards import verdict
from tests.support.waiting import PATIENCE, until

_MAX_SILENCE = {"patient": 15, "strict": 2}
_BURST = 6
_DEEPEST = 2
_PROBE_SECONDS = 0.2


class Pace(NamedTuple):
    per_second: int
    timeout: float
    fault_seconds: float
    most_at_once: int
    """No call starts while so many are under way."""

    @property
    def stream_records(self):
        """The archiver leaves so few in the stream that it has work during every fault."""
        return max(16, int(self.per_second * self.fault_seconds / 2))


class Load:
    def __init__(self, rig, seed, pace, tasks, closing):
        self.closing = closing
        self.is_holding = asyncio.Event()
        self.rng = random.Random(seed)
        self.clocks = {"requester": Clock(), "provider": Clock()}
        self.guards = {}
        self.resumed_after = None
        self._rig, self._pace, self._tasks = rig, pace, tasks
        self._choices = random.Random(f"load {seed}")
        self._serial = itertools.count()
        self.requesters = {}
        self._under_way = set()
        self._beats = 0
        self._resuming_since = None
        journal = rig.folder / f"steps-{time.monotonic_ns()}.jsonl"
        self.calling = Calling(self, seed, pace, tasks, journal)

    async def connect(self):
        """The two guards have a connection each, which is a replica too."""
        rig = self._rig
        provider, barred, *names = await rig.stack.enrol(
            "coder", "barred", "planner", "junior", "tester"
        )
        self.history = History(workload.descriptor(provider), workload.POLICY, dict(_MAX_SILENCE))

        with self.clocks["provider"].applied():
            for name, max_silence in _MAX_SILENCE.items():
                self.provider = await self._connected(provider, rig.url_for("provider"))
                self.guards[name] = await self.provider.guard(max_silence=max_silence)
                await self.calling.serve(self.provider, name, max_silence)
        with self.clocks["requester"].applied():
            for number, name in enumerate(names):
                url = rig.url_for("requesters", number)
                self.requesters[name] = await self._connected(name, url)
            self._barred = await self._connected(barred, rig.url_for("requesters"))
            self.planner = self.requesters[names[0]]
            lease = self.planner.lease(provider, workload.leased(self.planner.name))
            self._lease = await self.closing.enter_async_context(lease)

    def _connected(self, name, url):
        agent = self._rig.stack.connect(name, url=url, timeout=PATIENCE)
        return self.closing.enter_async_context(agent)

    async def add_guard(self, name, url):
        """A strict one, as soon as the broker answers there. It is asked about every grant."""

        async def start():
            with contextlib.suppress(capneg.Unavailable), self.clocks["provider"].applied():
                provider = await self._connected(self.provider.name, url)
                self.history.guards_began[name] = time.monotonic()
                return await provider.guard(max_silence=_MAX_SILENCE["strict"])

        self.guards[name] = await until(start, 2 * PATIENCE)
        self.history.max_silence[name] = _MAX_SILENCE["strict"]
        for call in self.history.granted:
            self.check(call)

    async def prime(self):
        """So that every fault meets a live grant, a revoked one, and the child of each."""
        for is_revoked in (False, True):
            parent = await self.negotiate()
            assert parent.grant, parent.error
            await self._delegate(parent)
            if is_revoked:
                await self._revoke(parent)
        await self.calling.prime()

    async def run(self):
        while True:
            self._beats += 1
            if len(self._under_way) < self._pace.most_at_once:
                self._start_one()
            self.calling.start_one()
            granted = self.history.granted
            # A grant that is being revoked is the one that a guard may get wrong.
            revoked = [call.subject for call in self.history.calls if call.request is None]
            for call in (self._choices.choice(granted), self._choices.choice(revoked), revoked[-1]):
                self.check(call, self._choices.choice(("read_file", *workload.TOOLS)))
            await asyncio.sleep(1 / self._pace.per_second)

    async def burst(self):
        """Returns while the workers have calls in hand, each at another step."""
        for _ in range(_BURST):
            self.calling.start_one()
        started = [self._start_one() for _ in range(_BURST)]
        await asyncio.wait(started, return_when=asyncio.FIRST_COMPLETED)

    async def hold(self):
        """Let the fault meet as many calls as start in its time."""
        self.is_holding.set()
        enough = self._beats + self._pace.per_second * self._pace.fault_seconds
        while self._beats < enough:
            await asyncio.sleep(1 / self._pace.per_second)

    async def failure(self, *codes):
        """Shows that the fault bites: waits for a caller to get an error with such a code."""

        timeouts = (0.2 * 2**n for n in itertools.count())

        async def fails():
            error = (await self.negotiate(timeout=min(next(timeouts), 5), is_probe=True)).error
            return error if error and error.code in codes else None

        return await until(fails)

    async def resume(self):
        """Time from now until a new grant is issued and revoked, and two guards follow both.

        Of two faults at once, the time of the one that ended last counts.
        """
        began = self._resuming_since = time.monotonic()
        call = await self.grant()
        await self._until_guards_say("allowed", call)
        await self.revoke(call)
        await self._until_guards_say("revoked", call)
        if began == self._resuming_since:
            self.resumed_after = time.monotonic() - began

    async def grant(self, make=workload.plain):
        return await self._first_success(partial(self.negotiate_as_probe, make))

    async def negotiate_as_probe(self, make):
        return await self.negotiate(make(self.planner.name, next(self._serial)), is_probe=True)

    async def revoke(self, call):
        revoke = partial(self._call, self.planner.revoke, call.grant, subject=call, is_probe=True)
        await self._first_success(revoke)

    async def revoke_by_policy(self):
        """Bar an agent that has no part in the load. `policy set` then counts as a revocation."""
        agent = self._barred

        async def set_policy(policy, **_):
            async with controlling(self._rig.stack.operator) as control:
                await policies.set_policy(control, convert(policy, Policy, "policy"))

        async def negotiate():
            request = workload.plain(agent.name, next(self._serial))
            how = {"request": request, "is_probe": True}
            call = await self._call(agent.negotiate, self.provider.name, request, **how)
            return call.grant and call

        async def bars():
            how = {"subject": call, "is_probe": True, "timeout": PATIENCE}
            return not (await self._call(set_policy, workload.barring(agent.name), **how)).error

        call = await until(negotiate, 2 * PATIENCE)
        await until(bars, 2 * PATIENCE)
        await self._rig.on_store(lambda _: set_policy(workload.POLICY))

    async def _first_success(self, probe):
        """Several at once, so that no pause between the retries of one is counted."""
        tasks = []

        async def succeeded():
            if sum(not task.done() for task in tasks) < _BURST:
                tasks.append(self._tasks.create_task(probe()))
            await asyncio.wait(tasks[-1:], timeout=_PROBE_SECONDS)
            calls = (task.result() for task in tasks if task.done())
            return next((call for call in calls if call.ended and not call.error), None)

        return await until(succeeded, 2 * PATIENCE)

    async def _until_guards_say(self, word, call):
        async def they_do():
            return {c.verdict for c in self.check(call) if c.guard in _MAX_SILENCE} == {word}

        try:
            await until(they_do)
        except TimeoutError:
            said = {check.guard: check.verdict for check in self.check(call)}
            raise AssertionError(f"the guards never all said {word}: {said}") from None

    def check(self, call, tool="read_file"):
        with self.clocks["provider"].applied():
            checks = [
                Check(time.monotonic(), name, call, tool, verdict(guard, call.grant, tool=tool))
                for name, guard in self.guards.items()
            ]
        self.history.checks += checks
        return checks

    async def settle(self, store):
        """Read the audit, and ask every guard and a new one about all."""
        history, ledger, provider = self.history, Ledger(store), self.provider.name
        self.calling.read_journal()
        await read_audit(store, self._rig, history)
        self.guards["new"] = await self.provider.guard(max_silence=PATIENCE)
        history.max_silence["new"] = 0

        async def has_caught_up():
            history.revoked_in_store = set(await ledger.revoked(provider=provider))
            history.last_checks = [each for call in history.granted for each in self.check(call)]
            try:
                history.lease = verdict(self.guards["new"], self._lease.grant)
            except capneg.Error as error:
                history.lease = f"missing ({error})"
            return history.lease == "allowed" and not unsettled(history, history.last_checks)

        # The checker names whatever is still wrong then.
        with contextlib.suppress(TimeoutError):
            await until(has_caught_up)

    async def negotiate(self, request=None, **how):
        request = request or workload.plain(self.planner.name, next(self._serial))
        agent, provider = self.requesters[request["agent"]], self.provider.name
        return await self._call(agent.negotiate, provider, request, request=request, **how)

    async def _delegate(self, parent):
        holder = parent.grant.holder
        name = self._choices.choice([each for each in self.requesters if each != holder])
        request = workload.passed_on(self._choices, name, next(self._serial))
        delegate = self.requesters[holder].delegate
        await self._call(delegate, parent.grant, name, request, request=request, subject=parent)

    async def _revoke(self, call):
        if self._choices.random() < 0.3:
            await self._call(self.provider.revoke, call.grant, subject=call, party="provider")
        else:
            await self._call(self.requesters[call.grant.holder].revoke, call.grant, subject=call)

    def _start_one(self):
        rng, recent = self._choices, [c for c in self.history.granted if not c.is_probe][-30:]
        draw, agent = rng.random(), rng.choice(list(self.requesters))
        if draw < 0.35:
            step = self.negotiate(workload.repeated(rng, agent))
        elif draw < 0.65:
            step = self.negotiate(workload.distinct(rng, agent, next(self._serial)))
        elif draw < 0.8:
            step = self._delegate(rng.choice([c for c in recent if len(c.lineage) <= _DEEPEST]))
        else:
            step = self._revoke(rng.choice(recent))
        self._under_way.add(task := self._tasks.create_task(step))
        task.add_done_callback(self._under_way.remove)
        return task

    async def _call(self, method, *arguments, party="requester", timeout=None, **facts):
        call = Call(timeout or self._pace.timeout, time.monotonic(), **facts)
        self.history.calls.append(call)
        try:
            with self.clocks[party].applied():
                # A call that never ends is the checker's to report, and must not hang the run.
                async with asyncio.timeout(call.timeout + PATIENCE):
                    call.grant = await method(*arguments, timeout=call.timeout)
        except capneg.Error as error:
            call.error = error
        except TimeoutError:
            return call
        call.ended = time.monotonic()
        return call
