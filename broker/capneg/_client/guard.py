"""Check each call against its grant, at once and with no network.

A check only reads what the upkeep thread keeps current, so any thread may make one. `Guard` is the
public face. `GrantVerifier` has the steps, for the gateways and the hook too.
"""

import asyncio
import contextlib
import copy
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, Final, TypeVar

import msgspec
from cachetools import FIFOCache

from capneg._client.authorization import Authorizer
from capneg._client.call_items import (
    Malformed,
    check_amounts,
    check_items,
    read_amounts,
    read_items,
    read_request,
)
from capneg._client.call_log import CallLog, CheckedCall, note_path
from capneg._client.call_shape import CallShape
from capneg._client.channel import Channel
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._client.revocations import RevocationTracker
from capneg._client.shutdown import will_be_killed
from capneg._client.upkeep import Job, stop, upkeep_loop, upkeep_of
from capneg._client.verification import TokenVerifier, VerifiedGrant, shared_proof_verifier
from capneg_schemas.budgets import exact_amount
from capneg_schemas.calls import Dues, check_call
from capneg_schemas.decision import Agreement, check_has_tool, in_baseline
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.wire import Load, Loaded

DEFAULT_MAX_SILENCE: Final = 15.0
"""Long enough to outlast the election of a new JetStream leader."""

_SILENCE_BOUNDS: Final = (0.5, 3600)
_MAX_LARGE_AGREEMENTS: Final = 256
_FORKED: Final = (
    "the guard was made before this process was forked, so it hears of no revocation: "
    "connect and make a guard after the fork, or use capneg.connect_sync"
)

T = TypeVar("T")
_Path = str | os.PathLike[str]


@dataclass(frozen=True, init=False)
class Clearance:
    """What `Guard.check` returns: the grant that permits the call."""

    grant_id: str
    holder: str
    expires_at: int
    agreed: Agreement = field(repr=False)
    """Each read gives a copy, since the guard enforces the original, and for other tokens too."""

    def __init__(self, grant_id: str, holder: str, expires_at: int, agreed: Agreement) -> None:
        # A frozen dataclass's own way of setting its fields takes three times as long.
        own = self.__dict__
        own["grant_id"], own["holder"], own["expires_at"] = grant_id, holder, expires_at
        own["_agreed"] = agreed


def _copy_of_agreement(clearance: Any) -> Agreement:
    agreed: Agreement = clearance._agreed
    return msgspec.structs.replace(
        agreed,
        options=dict(agreed.options),
        limits=dict(agreed.limits),
        tool_digests=dict(agreed.tool_digests),
        arguments=copy.deepcopy(agreed.arguments),
        confirm=copy.deepcopy(agreed.confirm),
    )


# Set after the class is made, so that `agreed` stays a dataclass field.
Clearance.agreed = property(_copy_of_agreement)  # type: ignore[assignment]


class Guard:
    """Made by `Agent.guard`."""

    def __init__(
        self, verifier: "GrantVerifier", check_definition: Callable[[Agreement, str], None]
    ) -> None:
        self._verifier = verifier
        self._check_definition = check_definition

    @property
    def closed(self) -> bool:
        return self._verifier.closed

    @property
    def lost_calls(self) -> int:
        """How many checks could not be sent to the audit, those that closing left unsent too."""
        calls = self._verifier.calls
        return calls.lost + (calls.waiting if self.closed else 0)

    def check(
        self,
        token: str,
        *,
        caller: str | None = None,
        proof: str | None = None,
        method: str | None = None,
        url: str | None = None,
        tool: str | None = None,
        skill: str | None = None,
        feature: str | None = None,
        read: _Path | None = None,
        write: _Path | None = None,
        limits: Mapping[str, float | Decimal] | None = None,
        arguments: Mapping[str, object] | None = None,
    ) -> Clearance:
        """Raise `Denied` unless the token's holder may do all that is given, now.

        `caller` is the address that the transport authenticated; `proof` is the request's DPoP
        proof, which needs its `method` and `url`. `limits` has what the call uses of each, and
        `arguments` are those of the `tool`. A call that needs a budget or a confirmation is denied:
        `authorize` takes it.
        """
        items = read_items(tool, skill, feature, read, write)
        check = _Check(self._verifier, caller, proof, method, url, items, limits, arguments)
        try:
            clearance, dues = check.run(token, self._check_definition)
            if dues:
                need = "spends a budget" if dues.budgets else "needs a person's confirmation"
                problem = f"this call {need}, so await guard.authorize(…) in place of check"
                raise Denied(problem, code="needs_authorize")
        except BaseException as error:
            check.record(_denial_code(error))
            raise
        check.record(None)
        return clearance

    async def authorize(
        self,
        token: str,
        *,
        caller: str | None = None,
        proof: str | None = None,
        method: str | None = None,
        url: str | None = None,
        tool: str | None = None,
        skill: str | None = None,
        feature: str | None = None,
        read: _Path | None = None,
        write: _Path | None = None,
        limits: Mapping[str, float | Decimal] | None = None,
        arguments: Mapping[str, object] | None = None,
        wait: float = 0,
    ) -> Clearance:
        """Like `check`, and then it spends the call's budgets and uses up its confirmation.

        It waits up to `wait` seconds for a person's answer. It asks the broker only for a call that
        needs a budget or a confirmation, or to `load` the agreement.
        """
        items = read_items(tool, skill, feature, read, write)
        if isinstance(wait, bool) or not (isinstance(wait, int | float) and wait >= 0):
            raise InvalidInput("must be a number of seconds from 0 up", field="wait")
        verifier = self._verifier
        check = _Check(verifier, caller, proof, method, url, items, limits, arguments)
        try:
            with contextlib.suppress(Error):  # The check meets the same error, and records it.
                await self.load(token)
            clearance, dues = check.run(token, self._check_definition)
            if dues and tool:
                grant = verifier.verify(token)
                verifier.confirm(grant)  # No baseline covers what only the broker can settle.
                call = grant.id, tool, arguments, dues, wait, partial(verifier.confirm, grant)
                await verifier.settle(*call, context=check.context, whose=grant.whose)
                verifier.confirm(verifier.verify(token))
        except BaseException as error:
            check.record(_denial_code(error))
            raise
        check.record(None)
        return clearance

    async def load(self, token: str) -> None:
        """Fetch an agreement that was too large for its token. For any other, it does nothing."""
        await self._verifier.load(self._verifier.verify(token))

    async def close(self) -> None:
        """Send the last calls to the audit. From now on every check is denied."""
        await self._verifier.close()


class _Check:
    """One check by a guard. Whoever makes one must `record` its verdict."""

    def __init__(
        self,
        verifier: "GrantVerifier",
        caller: str | None,
        proof: str | None,
        method: str | None,
        url: str | None,
        items: dict[str, str | Malformed],
        limits: object,
        arguments: object,
    ) -> None:
        self._verifier = verifier
        self._caller = caller
        self._proof = proof
        self._request = None if proof is None else read_request(method, url)
        self._items = items
        self._amounts = {} if limits is None else read_amounts(limits)
        self._arguments = arguments
        self._grant_id: str | None = None
        self._shape: CallShape | None = None
        self._paths: dict[tuple[str, str], None] = {}
        if arguments is not None:
            check_has_tool(items.get("tool"), arguments)
        if not (items or self._amounts):
            raise InvalidInput("nothing to check: give tool, skill, feature, read or write")

    @property
    def context(self) -> dict[str, object]:
        """All that is checked besides the tool and its arguments."""
        others: dict[str, object] = {k: each for k, each in self._items.items() if k != "tool"}
        return others | ({"limits": self._amounts} if self._amounts else {})

    def record(self, denial: str | None) -> None:
        # A tuple, as the garbage collector soon stops looking at one, and many may be waiting.
        used: tuple[tuple[str, object], ...] = (*self._items.items(), *self._paths)
        if self._amounts:
            used += tuple((f"limit:{key}", each) for key, each in self._amounts.items())
        if self._shape:
            used += (("arguments", self._shape),)
        self._verifier.record(self._grant_id, self._caller, used, denial)

    def run(
        self, token: str, check_definition: Callable[[Agreement, str], None]
    ) -> tuple[Clearance, Dues | None]:
        verifier, caller, items = self._verifier, self._caller, self._items
        grant = verifier.verify(token)
        self._grant_id = grant.id
        if is_holder := caller == grant.address:
            self._caller = grant.holder
        tool = given if isinstance(given := items.get("tool"), str) else None
        verifier.confirm(grant, None if "skill" in items or "feature" in items else tool)
        if not is_holder:
            if caller not in (None, grant.holder):
                raise Denied("the grant is another agent's", code="wrong_holder")
            if caller is None and not self._request:
                raise Denied("nothing shows who is calling: give caller or proof", code="no_holder")
            if not self._request:
                problem = "the grant is one instance's: give its address as caller, or a proof"
                raise Denied(problem, code="wrong_holder")
        if self._request:
            verifier.verify_proof(self._proof, grant, *self._request)
            self._caller = grant.holder
        agreed, dues = verifier.agreement(grant), None
        check_items(agreed, items)
        if tool is not None:
            check_definition(agreed, tool)
            allows = partial(note_path, self._paths, agreed.scope.allows)
            dues = check_call(agreed, tool, self._arguments, allows)
            if self._arguments is not None and isinstance(self._arguments, (dict, Mapping)):
                self._shape = CallShape(agreed, tool, self._arguments)
        if self._amounts:
            check_amounts(agreed, self._amounts)
        return Clearance(grant.id, grant.holder, grant.expires_at, agreed), dues


def _denial_code(error: BaseException) -> str:
    if isinstance(error, Denied):
        return error.code
    return "cancelled" if isinstance(error, asyncio.CancelledError) else "internal"


def verifier_of(guard: Guard) -> "GrantVerifier":
    """A function, so that `Guard` shows users nothing but its documented interface."""
    return guard._verifier


class GrantVerifier:
    """The steps of a check, for an enforcement point that judges a call's items itself.

    It must `verify` the token, `confirm` the grant for each call, hold the call to the
    `agreement`, `settle` what is due, and `record` its verdict.
    Each step but the last raises `Denied`.
    """

    def __init__(self, channel: Channel, max_silence: float, secrets: Sequence[_Path] = ()) -> None:
        least, most = _SILENCE_BOUNDS
        if not (isinstance(max_silence, int | float) and least <= max_silence <= most):
            raise InvalidInput(f"must be from {least} to {most} seconds", field="max_silence")
        self.revocations = RevocationTracker(channel, max_silence, self._announce_change)
        self._watchers: dict[object, Callable[[], None]] = {}
        self.calls = CallLog(channel)
        self.closed = False
        self.secrets = secrets
        """The files of the agent's credentials, which no grant opens."""
        self.after_fork = _FORKED, "forked"
        """The message and the code with which it denies everything in a forked child."""
        self._channel = channel
        self._upkeep = upkeep_of(channel)
        self._authorizers = {
            each: Authorizer(each, self.revocations.now) for each in (channel, self._upkeep.channel)
        }
        self._pid = os.getpid()
        self._max_silence = max_silence
        self._loop = asyncio.get_running_loop()
        self._tokens = TokenVerifier(channel.issuer, channel.name)
        self._proofs = shared_proof_verifier(channel.issuer, channel.name)
        self._large_agreements: FIFOCache[str, Agreement] = FIFOCache(_MAX_LARGE_AGREEMENTS)
        self._storing = threading.Lock()
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._sending: Job | None = None

    async def start(self, timeout: float) -> None:
        try:
            await self.revocations.start(timeout)
        except BaseException:
            await self.revocations.stop()
            raise
        self._sending = Job(self._channel, self.calls.keep_sending)

    async def close(self) -> None:
        self.closed = True
        if os.getpid() != self._pid:
            return
        await asyncio.gather(stop(self._sending), self.revocations.stop())
        if self._channel.is_open:
            with contextlib.suppress(Error):
                await self._over_connection(self.calls.flush)

    def on_change(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call it on the guard's own loop after each revocation or new epoch, until the function
        that this returns is called."""
        key = object()
        self._watchers[key] = callback

        def remove() -> None:
            self._watchers.pop(key, None)

        return remove

    def _announce_change(self) -> None:
        def tell(key: object) -> None:
            if callback := self._watchers.get(key):
                callback()

        with contextlib.suppress(RuntimeError):  # The loop has closed.
            for key in self._watchers.copy():
                self._loop.call_soon_threadsafe(tell, key)

    async def admit(
        self, token: str, proof: str, method: str, url: str, *, baseline: bool = False
    ) -> tuple[VerifiedGrant, Agreement]:
        """All the steps up to the agreement, for an HTTP request. Only a denial is recorded.

        With `baseline`, the caller must `confirm` the grant again once it knows the tool.
        """
        grant_id = None
        try:
            grant = self.verify(token)
            grant_id = grant.id
            self.confirm(grant, self.any_baseline_tool(grant) if baseline else None)
            self.verify_proof(proof, grant, method, url)
            await self.load(grant)
            return grant, self.agreement(grant)
        except Denied as denial:
            self.record(grant_id, None, [("http", method)], denial.code)
            raise

    def verify(self, token: str) -> VerifiedGrant:
        """Check that the broker signed the token for this provider."""
        # This comes before any lock is taken, as a thread that a fork left behind may hold it.
        # A fork hook would not do: a server that forks in C need not run those.
        if (pid := os.getpid()) != self._pid:
            if self.calls.pid != pid:
                self.calls = CallLog(self._channel)
            problem, code = self.after_fork
            raise Denied(problem, code=code)
        return self._tokens.verify(token, self.revocations.keys)

    def confirm(self, grant: VerifiedGrant, tool: str | None = None) -> None:
        """Check that the grant is live now: not expired, and known not to be revoked.

        For a call of a `tool` of its baseline, it is enough that it is not known to be revoked.
        """
        if self.closed:
            raise Denied("the guard is closed", code="closed")
        # Read first: a confirmation that comes meanwhile does not vouch for what was read before.
        silence = self.revocations.silence
        if self.revocations.now() >= grant.honoured_until:
            raise Denied("the grant has expired", code="expired")
        revoked = self.revocations.revoked
        if entry := revoked.get(grant.id):
            raise Denied(f"the grant is revoked: {entry.reason}", code="revoked")
        if grant.ancestors and any(ancestor in revoked for ancestor in grant.ancestors):
            raise Denied("a grant that it was delegated from is revoked", code="revoked")
        if grant.epoch < self.revocations.epoch:
            problem = "the grant is void: the broker's store went back in time after it was issued"
            raise Denied(problem, code="revoked")
        if silence > self._max_silence:
            cause, agreed = self.revocations.last_error, self._known_agreement(grant)
            is_outage = cause is None or isinstance(cause, Unavailable)  # Not a refusal.
            if is_outage and tool and agreed and in_baseline(agreed, tool, silence):
                return
            problem = f"the guard could not confirm the revocations for {silence:.1f} s"
            raise Denied(f"{problem}: {cause}" if cause else problem, code="unconfirmed")

    def any_baseline_tool(self, grant: VerifiedGrant) -> str | None:
        """To `confirm` with, for the steps that lead up to a call of one."""
        agreed = self._known_agreement(grant)
        return next(iter(agreed.baseline.tools), None) if agreed and agreed.baseline else None

    def _known_agreement(self, grant: VerifiedGrant) -> Agreement | None:
        if grant.shared:
            return grant.shared.agreed
        with contextlib.suppress(KeyError):
            return self._large_agreements[grant.agreed_digest]
        return None

    def verify_proof(self, proof: object, grant: VerifiedGrant, method: str, url: str) -> None:
        self._proofs.verify(proof, grant, method, url, self.revocations.now())

    def agreement(self, grant: VerifiedGrant) -> Agreement:
        """The agreement to enforce. Other grants share it, so never change it or hand it out."""
        if agreed := self._known_agreement(grant):
            return agreed
        upkeep_loop().call_soon_threadsafe(self._load_in_background, grant)
        problem = "the agreement is too large for its token: first await guard.load(token)"
        raise Denied(problem, code="not_loaded")

    async def load(self, grant: VerifiedGrant) -> None:
        """Fetch the agreement, if it was too large for the token and is not yet here."""
        if grant.shared is None and grant.agreed_digest not in self._large_agreements:
            agreed = await self._over_connection(lambda channel: fetch_agreement(channel, grant.id))
            # Stored under its own digest, so that it can only serve the grants that name it.
            with self._storing:
                self._large_agreements[digest(encode(agreed))] = agreed

    async def settle(
        self,
        grant_id: str,
        tool: str,
        arguments: object,
        dues: Dues,
        wait: float = 0,
        check: Callable[[], None] = lambda: None,
        *,
        context: Mapping[str, object] | None = None,
        whose: tuple[str, str] = ("", ""),
    ) -> None:
        """Have the broker take what `check_call` found due. Confirm the grant again afterwards.

        `check` is called often during a wait, and ends it by raising. `context` is all else that
        decides what the call does: a person is shown it, and confirms the call only with it.
        Calls take turns by `whose`, which is the `VerifiedGrant`'s.
        """
        for name, amount in dues.amounts.items():
            exact_amount(name, str(amount))
        try:
            await self._over_connection(
                lambda channel: self._authorizers[channel].settle(
                    grant_id, tool, arguments, dues, wait, check, context, whose
                )
            )
        except Denied as error:
            if error.code != "wrong_provider":
                raise
            # The token is this provider's, so the grant has expired, or its record was lost.
            check()
            raise Denied("the broker no longer has the grant", code="revoked") from None
        except (InvalidInput, Unavailable) as error:
            code = "closed" if self.closed else "unconfirmed"
            raise Denied(f"the broker did not take the call: {error}", code=code) from None

    def record(
        self,
        grant_id: str | None,
        caller: str | None,
        items: Iterable[tuple[str, object]],
        denial: str | None,
        observed: bool = False,
    ) -> None:
        """Queue a verdict for the audit. An `observed` denial was logged and not enforced."""
        if denial is None and self.revocations.silence > self._max_silence:
            items = [("baseline", "honoured"), *items]
        self.calls.add(
            CheckedCall(self.revocations.now(), grant_id, caller, items, denial, observed)
        )
        if will_be_killed() and not self.closed and os.getpid() == self._pid:
            self.calls.send_now(self._upkeep)

    async def _over_connection(self, work: Callable[[Channel], Coroutine[Any, Any, T]]) -> T:
        """Other loops use the second connection, as the agent's loop may be waiting for them."""
        if asyncio.get_running_loop() is self._loop:
            return await work(self._channel)
        if self._loop.is_closed() or not self._channel.is_open:
            raise Denied("the agent or its event loop has been closed", code="closed")
        return await self._upkeep.run(work)

    def _load_in_background(self, grant: VerifiedGrant) -> None:
        async def load() -> None:
            with contextlib.suppress(Error):
                await self.load(grant)

        key = grant.agreed_digest
        if key not in self._loading and not self.closed:
            self._loading[key] = asyncio.create_task(load())
            self._loading[key].add_done_callback(lambda _: self._loading.pop(key))


async def fetch_agreement(channel: Channel, grant_id: str) -> Agreement:
    loaded = await with_retries(
        lambda seconds: channel.ask(Load, Loaded, seconds, grant_id=grant_id), DEFAULT_TIMEOUT
    )
    return loaded.agreed
