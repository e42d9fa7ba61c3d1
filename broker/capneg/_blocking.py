"""`connect_sync`: an agent whose methods block, for any thread and across a fork.

Each `Sync…` object stands for an asynchronous one, which lives on the process's `blocking_loop`.
A forked child leaves the parent's alone, and makes its own on first use.

Code that takes either kind of agent, grant, lease or guard, such as a framework's adapter, needs
three functions. Each `work` is given the asynchronous object, and runs where that belongs:

    await run_async(grant, lambda it: it.call(tool, arguments))     # on any event loop
    run_blocking(guard, lambda it: it.authorize(token, **call))     # in any thread
    unwrap(guard)       # the asynchronous object, for what is not awaited, or for a `Caller`

`run_blocking` raises `InvalidInput` on the loop of an asynchronous agent, grant or lease, which it
would stall. With a guard it works there too. A served function has `Caller.authorize_sync`.
"""

import asyncio
import functools
import inspect
import os
import random
import sys
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
)
from typing import Any, Concatenate, Final, Generic, ParamSpec, Self, TypeVar

from capneg._client import (
    DEFAULT_MAX_SILENCE,
    DEFAULT_TIMEOUT,
    Agent,
    Grant,
    Guard,
    Inquiry,
    Lease,
    Proposal,
    connect,
    loop_of,
    own_agent,
    own_grant,
    own_lease,
    share_with_children,
    verifier_of,
)
from capneg._threads import await_on, block_on, blocking_loop, in_thread, is_background_thread
from capneg_schemas.budgets import Balance
from capneg_schemas.decision import Decision
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.wire import MAX_TIMEOUT_SECONDS

_MOST_CALLBACKS: Final = 64
_FIRST_CHECK_SECONDS: Final = 3
"""How long a child's checks wait for its guard. It is enough to get past one frozen worker."""
_RETRY_SECONDS: Final = (0.2, 0.6)

A = TypeVar("A", bound=Agent | Grant | Lease | Guard | Proposal)
T = TypeVar("T")
P = ParamSpec("P")


def connect_sync(
    credentials: str | os.PathLike[str] | None = None,
    *,
    key: str | os.PathLike[str] | None = None,
    url: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    join: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    join_ca: str | os.PathLike[str] | None = None,
) -> "SyncAgent":
    """Like `connect`, but it blocks and so do the agent's methods. Use `with`, or `close()`."""
    agent = connect(
        credentials,
        key=key,
        url=url,
        timeout=timeout,
        join=join,
        token_file=token_file,
        join_ca=join_ca,
    )
    return SyncAgent(_block(agent.__aenter__()))


class Blocking(Generic[A]):
    """Holds an asynchronous object for each process that has used it."""

    def __init__(self, first: A) -> None:
        self._latest = first
        self._by_process = {os.getpid(): first}
        self._making: dict[int, asyncio.Task[None]] = {}
        self._is_closed = False

    async def _remake(self, inherited: A) -> A:
        """What takes its place in a forked child."""
        return inherited

    @property
    def _is_here(self) -> bool:
        return os.getpid() in self._by_process

    async def _here(self) -> A:
        """Those who ask at the same time share one attempt, and its failure."""
        if self._is_here:
            return self._latest
        if self._is_closed:
            raise InvalidInput("it has been closed", code="not_connected")
        pid = os.getpid()

        async def make() -> None:
            try:
                self._latest = self._by_process[pid] = await self._remake(self._latest)
            finally:
                del self._making[pid]

        if pid not in self._making:
            self._making[pid] = asyncio.create_task(make())
        await asyncio.shield(self._making[pid])
        return self._latest

    def _close(self, close: Callable[[A], Awaitable[None]]) -> None:
        """What a parent made is the parent's to close."""

        async def run() -> None:
            self._is_closed = True
            if making := self._making.get(os.getpid()):
                await asyncio.wait([making])
            if self._is_here:
                await close(self._latest)

        # A finaliser may call this: at the exit, or in whichever thread the collector runs.
        if sys.is_finalizing():
            self._is_closed = True
        elif is_background_thread():
            asyncio.run_coroutine_threadsafe(run(), blocking_loop())
        else:
            _block(run())


def unwrap(either: A | Blocking[A]) -> A:
    if not isinstance(either, Blocking):
        return either
    return either._latest if either._is_here else _block(either._here())


def run_blocking(either: A | Blocking[A], work: Callable[[A], Awaitable[T]]) -> T:
    return block_on(_home(either) or blocking_loop(), _run(either, work))


async def run_async(either: A | Blocking[A], work: Callable[[A], Awaitable[T]]) -> T:
    return await await_on(_home(either) or asyncio.get_running_loop(), _run(either, work))


def _home(either: A | Blocking[A]) -> asyncio.AbstractEventLoop | None:
    return blocking_loop() if isinstance(either, Blocking) else loop_of(either)


async def _run(either: A | Blocking[A], work: Callable[[A], Awaitable[T]]) -> T:
    return await work(await either._here() if isinstance(either, Blocking) else either)


def _block(work: Coroutine[Any, Any, T]) -> T:
    return block_on(blocking_loop(), work)


def _blocking(
    method: Callable[Concatenate[A, P], Awaitable[T]],
) -> Callable[Concatenate[Blocking[A], P], T]:
    @functools.wraps(method)
    def twin(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(self, lambda it: method(it, *args, **kwargs))

    return twin


def _direct(method: Callable[Concatenate[A, P], T]) -> Callable[Concatenate[Blocking[A], P], T]:
    """For a method that needs no connection, and so works on an inherited object too."""

    @functools.wraps(method)
    def twin(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._latest, *args, **kwargs)

    return twin


def _iterating(
    method: Callable[Concatenate[A, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Blocking[A], P], Generator[T, None, None]]:
    @functools.wraps(method)
    def twin(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        async def begin(it: A) -> AsyncGenerator[T, None]:
            return method(it, *args, **kwargs)

        return _iterate(run_blocking(self, begin))

    return twin


def _iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    pid, lock = os.getpid(), asyncio.Lock()

    async def step(work: Callable[[], Awaitable[Any]]) -> Any:
        # After Ctrl-C, closing has to wait until the cancelled step has ended.
        async with lock:
            return await work()

    try:
        while pid == os.getpid():
            try:
                item = _block(step(items.__anext__))
            except StopAsyncIteration:
                return
            yield item
        raise InvalidInput("it was begun before this process was forked", code="forked")
    finally:
        # It does not wait: the collector may close it in any thread, or during the exit.
        if pid == os.getpid():
            asyncio.run_coroutine_threadsafe(step(items.aclose), blocking_loop())


class SyncAgent(Blocking[Agent]):
    """Made by `connect_sync`. It has the methods of `Agent`."""

    @property
    def name(self) -> str:
        return self._latest.name

    @property
    def address(self) -> str:
        """A forked child of an instance has its own, and joins to learn it."""
        return unwrap(self).address

    @property
    def issuer(self) -> str:
        return self._latest.issuer

    jwks = _blocking(Agent.jwks)
    find = _blocking(Agent.find)
    events = _iterating(Agent.events)
    withdraw = _blocking(Agent.withdraw)
    proof = _direct(Agent.proof)

    def advertise(
        self,
        descriptor: Mapping[str, Any],
        *,
        on_query: Callable[[Inquiry], Any] | None = None,
        approve: Callable[[Inquiry], Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Like `Agent.advertise`. A callback runs in a thread, and may block and use this agent."""
        callbacks = {"on_query": _threaded(on_query), "approve": _threaded(approve)}
        run_blocking(self, lambda it: it.advertise(descriptor, timeout=timeout, **callbacks))

    def serve(
        self,
        functions: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
        *,
        descriptor: Mapping[str, Any] | None = None,
        no_files: bool = False,
        concurrency: int = 64,
        drain: float = 10,
        max_silence: float = DEFAULT_MAX_SILENCE,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        """It returns once they are served. Their calls run in the background."""
        options |= {
            key: _threaded(options[key]) for key in options.keys() & {"on_query", "approve"}
        }
        options["no_files"] = no_files
        options |= {"concurrency": concurrency, "drain": drain, "max_silence": max_silence}
        run_blocking(
            self, lambda it: it.serve(functions, descriptor=descriptor, timeout=timeout, **options)
        )

    def accept(
        self, token: "SyncGrant | Grant | str", *, timeout: float | None = None
    ) -> "SyncGrant":
        return self._grant(lambda it: it.accept(_plain(token), timeout=timeout))

    def negotiate(
        self, provider: str, request: Mapping[str, Any], *, timeout: float | None = None
    ) -> "SyncGrant":
        return self._grant(lambda it: it.negotiate(provider, request, timeout=timeout))

    def query(
        self,
        provider: str,
        request: Mapping[str, Any],
        *,
        within: float = MAX_TIMEOUT_SECONDS,
        timeout: float | None = None,
    ) -> "SyncProposal":
        found = run_blocking(
            self, lambda it: it.query(provider, request, within=within, timeout=timeout)
        )
        return SyncProposal(found, self)

    def lease(self, provider: str, request: Mapping[str, Any]) -> "SyncLease":
        return SyncLease(unwrap(self).lease(provider, request), self)

    def delegate(
        self,
        grant: "SyncGrant | Grant | str",
        agent: str,
        request: Mapping[str, Any],
        *,
        timeout: float | None = None,
    ) -> "SyncGrant":
        return self._grant(lambda it: it.delegate(_plain(grant), agent, request, timeout=timeout))

    def exchange(
        self,
        grant: "SyncGrant | Grant | str",
        provider: str,
        request: Mapping[str, Any],
        *,
        skill: str | None = None,
        timeout: float | None = None,
    ) -> "SyncGrant":
        return self._grant(
            lambda it: it.exchange(_plain(grant), provider, request, skill=skill, timeout=timeout)
        )

    def revoke(
        self,
        grant: "SyncGrant | Grant | str",
        reason: str | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        run_blocking(self, lambda it: it.revoke(_plain(grant), reason, timeout=timeout))

    def budgets(
        self, grant: "SyncGrant | Grant | str", *, timeout: float | None = None
    ) -> list[Balance]:
        return run_blocking(self, lambda it: it.budgets(_plain(grant), timeout=timeout))

    def guard(self, *, max_silence: float = DEFAULT_MAX_SILENCE) -> "SyncGuard":
        guard = run_blocking(self, lambda it: it.guard(max_silence=max_silence))
        return SyncGuard(guard, self, max_silence)

    def close(self) -> None:
        self._close(Agent.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<capneg.SyncAgent {self.name}>"

    def _grant(self, work: Callable[[Agent], Awaitable[Grant]]) -> "SyncGrant":
        return SyncGrant(run_blocking(self, work), self)

    async def _remake(self, inherited: Agent) -> Agent:
        return await own_agent(inherited)


class SyncGrant(Blocking[Grant]):
    """It has the fields and methods of `Grant`."""

    def __init__(self, grant: Grant, agent: SyncAgent | None) -> None:
        super().__init__(grant)
        self._agent = agent
        self.id, self.provider, self.holder = grant.id, grant.provider, grant.holder
        self.address, self.token, self.decision = grant.address, grant.token, grant.decision
        self.expires_at, self.cached = grant.expires_at, grant.cached

    call = _blocking(Grant.call)
    stream = _iterating(Grant.stream)
    tools = _blocking(Grant.tools)
    budgets = _blocking(Grant.budgets)
    proof = _direct(Grant.proof)
    headers = _direct(Grant.headers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SyncGrant) and self._latest == other._latest

    def __hash__(self) -> int:
        return hash(self._latest)

    def __repr__(self) -> str:
        return f"Sync{self._latest!r}"

    def __reduce__(self) -> tuple[type["SyncGrant"], tuple[Grant, None]]:
        """As with a `Grant`, a copy has no connection."""
        return SyncGrant, (self._latest, None)

    async def _remake(self, inherited: Grant) -> Grant:
        return own_grant(inherited, await self._agent._here()) if self._agent else inherited


class SyncProposal(Blocking[Proposal]):
    """It has the fields and methods of `Proposal`, and belongs to the process that asked."""

    def __init__(self, proposal: Proposal, agent: SyncAgent) -> None:
        super().__init__(proposal)
        self._agent = agent
        self.id, self.provider = proposal.id, proposal.provider
        self.decision: Decision = proposal.decision

    reject = _blocking(Proposal.reject)

    def bind(self, *, timeout: float | None = None) -> SyncGrant:
        return SyncGrant(run_blocking(self, lambda it: it.bind(timeout=timeout)), self._agent)


class SyncLease(Blocking[Lease]):
    """It has the methods of `Lease`, and is used with `with`."""

    def __init__(self, lease: Lease, agent: SyncAgent) -> None:
        super().__init__(lease)
        self._agent = agent

    call = _blocking(Lease.call)
    stream = _iterating(Lease.stream)
    tools = _blocking(Lease.tools)
    budgets = _blocking(Lease.budgets)
    wait = _blocking(Lease.wait)

    @property
    def grant(self) -> SyncGrant:
        async def read(lease: Lease) -> Grant:
            return lease.grant

        return SyncGrant(run_blocking(self, read), self._agent)

    @property
    def ended(self) -> bool:
        try:
            return self._is_closed or self._latest.ended or unwrap(self).ended
        except Error:  # A child has yet to get its own.
            return self._agent._is_closed

    def current(self) -> SyncGrant:
        return SyncGrant(run_blocking(self, Lease.current), self._agent)

    def __enter__(self) -> Self:
        async def enter(lease: Lease) -> None:
            share_with_children(await lease.__aenter__())

        run_blocking(self, enter)
        return self

    def __exit__(self, *_: object) -> None:
        self._close(Lease.__aexit__)

    async def _remake(self, inherited: Lease) -> Lease:
        return await own_lease(inherited, await self._agent._here())


class SyncGuard(Blocking[Guard]):
    """It has the methods of `Guard`."""

    def __init__(self, guard: Guard, agent: SyncAgent, max_silence: float) -> None:
        super().__init__(guard)
        self._agent = agent
        self._max_silence = max_silence
        self._trying: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}
        """By process. The event is set once checks are to wait no longer."""

    @staticmethod
    def _checking(
        method: Callable[Concatenate[Guard, P], T],
    ) -> Callable[Concatenate["SyncGuard", P], T]:
        @functools.wraps(method)
        def twin(self: "SyncGuard", /, *args: P.args, **kwargs: P.kwargs) -> T:
            return method(unwrap(self), *args, **kwargs)

        return twin

    check = _checking(Guard.check)
    authorize = _blocking(Guard.authorize)
    load = _blocking(Guard.load)

    @property
    def closed(self) -> bool:
        return self._is_closed or self._agent._is_closed

    @property
    def lost_calls(self) -> int:
        return self._latest.lost_calls if self._is_here else 0

    def close(self) -> None:
        self._close(Guard.close)

    async def _remake(self, inherited: Guard) -> Guard:
        return await (await self._agent._here()).guard(max_silence=self._max_silence)

    async def _here(self) -> Guard:
        """Until a child has its own, the inherited guard denies and records each check.

        Only its first checks wait, or else any caller could tie up a server's worker in an outage.
        """
        if not (self._is_here or self.closed):
            if (pid := os.getpid()) not in self._trying:
                self._deny_for("the broker has not answered yet")
                waited = asyncio.Event()
                asyncio.get_running_loop().call_later(_FIRST_CHECK_SECONDS, waited.set)
                self._trying[pid] = asyncio.create_task(self._keep_trying(waited)), waited
            await self._trying[pid][1].wait()
        if self.closed and not self._is_here:
            verifier_of(self._latest).after_fork = "the guard is closed", "closed"
        return self._latest

    async def _keep_trying(self, waited: asyncio.Event) -> None:
        while not (self._is_here or self.closed):
            try:
                await super()._here()
            except Error as error:
                self._deny_for(error)
                waited.set()
                await asyncio.sleep(random.uniform(*_RETRY_SECONDS))
        waited.set()

    def _deny_for(self, cause: object) -> None:
        problem = f"the guard could not confirm the revocations in this process: {cause}"
        verifier_of(self._latest).after_fork = problem, "unconfirmed"


def _plain(grant: SyncGrant | Grant | str) -> Grant | str:
    return grant._latest if isinstance(grant, SyncGrant) else grant


def _threaded(callback: Callable[[Inquiry], Any] | None) -> Any:
    if not callable(callback):
        return callback
    places = asyncio.Semaphore(_MOST_CALLBACKS)

    async def run(inquiry: Inquiry) -> Any:
        async with places:
            result = await in_thread(lambda: callback(inquiry))
        return await result if inspect.isawaitable(result) else result

    return run
