"""The calls that wait for a person's answer, and the answers.

One log is the state, the audit and the source of events, so no answer lacks its record:

    requested -> refused
              -> confirmed -> reserved -> used
                 (reserved -> released, which counts as confirmed)
                 (any of these but used -> refused)

A process reads the log to its end, decides, and appends only if that is still the end. So a
confirmation is used once, and the bounds are exact, whatever other processes do meanwhile. Only
`used` lets a call go ahead, and it is on disk first. Records of earlier epochs are void.

The log has only a call's digest. The arguments may hold secrets, so they are in a bucket, and only
while the request waits.
"""

import asyncio
import contextlib
import math
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from typing import Final, NamedTuple

from msgspec.structs import replace
from nats.js import api
from nats.js.errors import APIError

from capneg._clock import now_millis
from capneg.engine import Party, Rules
from capneg_schemas.confirmations import call_digest, read_arguments, show_holders
from capneg_schemas.encoding import decode_stored, encode
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.records import (
    LONGEST_CONFIRMATION,
    Confirmation,
    ConfirmationState,
    DecisionRecord,
    StoredArguments,
)
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS, Authorize
from capneg_workers.store.accounts import Account, Charge, archived_size, free_of_charge
from capneg_workers.store.history import History
from capneg_workers.store.jetstream import STORE_TIMEOUT_SECONDS, Store
from capneg_workers.store.layout import AGE_MARGIN, ARGUMENTS, CONFIRMATION_SUBJECT, CONFIRMATIONS
from capneg_workers.store.registry import Registry
from capneg_workers.store.streams import EntryDecoder, StreamEntry

DEFAULT_LIFETIME: Final = 3600
MOST_OF_A_PAIR: Final = 16
MOST_OF_A_HOLDER: Final = 64
"""With the calls that others make for it. More than of a pair, as a provider can ask in its
holder's name."""

_KEPT_AT_EACH_STEP: Final = 8
"""Of a holder's room, what no one agent that acts for it can take."""
_UNUSED: Final = ("confirmed", "reserved", "released")
_RESERVED_SECONDS: Final = 5
"""After this, a reservation is taken to be a dead worker's."""
_RETRY_SECONDS: Final = MAX_TIMEOUT_SECONDS + 2 * CLOCK_SKEW_SECONDS
_WRONG_LAST_SEQUENCE: Final = (10071, 10164)
_MOST_NEWS: Final = 10_000


class Waiting(NamedTuple):
    request: Confirmation
    arguments: str
    context: str
    """Both are canonical JSON, which the request's digest covers."""


def confirmations_of(holder: str, provider: str) -> str:
    return f"{CONFIRMATION_SUBJECT}.{holder}.{provider}"


def as_confirmation(entry: StreamEntry) -> Confirmation:
    """With NATS's time, as an operator's clock may be wrong."""
    record = decode_stored(entry.data, Confirmation, f"the confirmation at {entry.sequence}")
    return replace(record, time=int(entry.time * 1000))


class Confirmations:
    def __init__(self, store: Store, registry: Registry, charge: Charge = free_of_charge) -> None:
        self._store = store
        self._registry = registry
        self._charge = charge
        self._log = History(store).confirmations
        self._decoder = EntryDecoder(as_confirmation, CONFIRMATIONS)
        self._turn = asyncio.Lock()
        self._epoch: int | None = None
        self._end = 0
        self._latest: dict[str, Confirmation] = {}
        """By the call's digest."""
        self._waiting: dict[str, Confirmation] = {}
        """By id."""
        self._uses: dict[tuple[str, str | None], Confirmation] = {}
        """By digest and key, for as long as a retry may come."""
        self.news: deque[Confirmation] = deque(maxlen=_MOST_NEWS)
        """The records that this process has read, for whoever announces them."""
        self.has_news = asyncio.Event()

    @contextlib.asynccontextmanager
    async def using(self, grant: DecisionRecord, call: Authorize) -> AsyncIterator[None]:
        """Use up the call's confirmation, or raise `Denied`. An error inside gives it back."""
        arguments, context = read_arguments(call.arguments or "{}"), read_arguments(call.context)
        holders = tuple(each.holder for each in grant.lineage)
        callers, now = (*holders[:-1], grant.address), now_millis()
        request = Confirmation(
            id=secrets.token_hex(16),
            state="requested",
            time=now,
            holder=grant.requester,
            provider=grant.provider,
            tool=call.tool,
            digest=call_digest(callers, grant.provider, call.tool, arguments, context),
            grant_id=grant.id,
            requested_at=now // 1000,
            expires_at=now // 1000 + await self._lifetime(grant),
            epoch=grant.digests.epoch,
            on_behalf_of=holders[:-1],
            instance=grant.instance,
            subject=grant.subject,
        )

        async def release() -> Confirmation | None:
            held = self._latest.get(request.digest)
            is_ours = held and (held.state, held.key) == ("reserved", call.key)
            return replace(held, state="released") if held and is_ours else None

        await self._take(Waiting(request, arguments, context), call.key, "reserved")
        try:
            yield
        except Error:
            with contextlib.suppress(Unavailable):
                await self._change(release)
            raise
        # Only now, as a copy of this message at another worker may have released it meanwhile.
        await self._take(Waiting(request, arguments, context), call.key, "used")
        await self._store.sync(CONFIRMATIONS)

    async def answer(self, request_id: str, *, confirms: bool, by: str) -> Confirmation:
        """Raises InvalidInput unless the request waits, or a refusal finds it as yet unused."""

        async def answered() -> Confirmation | None:
            request = self._waiting.get(request_id)
            if request is None and not confirms:
                unused = (each for each in self._latest.values() if each.state in _UNUSED)
                request = next((each for each in unused if each.id == request_id), None)
            if request is None or request.expires_at <= time.time():
                return None
            return replace(request, state="confirmed" if confirms else "refused", by=by)

        await self.refresh()
        if (answer := await self._change(answered)) is None:
            raise await self._why_not(request_id)
        await self._store.sync(CONFIRMATIONS)
        return answer

    async def refuse_all_of(self, agents: Container[str], *, by: str) -> None:
        """Each call of theirs, for them or to them, that waits or is confirmed and unused."""
        await self.refresh()
        for each in list(self._latest.values()):
            is_theirs = any(name in agents for name in (*each.holders, each.provider))
            if is_theirs and each.state in ("requested", *_UNUSED):
                with contextlib.suppress(InvalidInput):  # It has lapsed or been answered since.
                    await self.answer(each.id, confirms=False, by=by)

    async def refresh(self) -> list[Confirmation]:
        """Read the log to its end, and forget what is over. Returns the requests that lapsed."""
        async with self._turn:
            await self._catch_up()
            now = time.time()
            lapsed = [each for each in self._waiting.values() if each.expires_at <= now]
            for each in lapsed:
                del self._waiting[each.id]
            self._latest = {k: each for k, each in self._latest.items() if now < each.holds_until}
            recent = (now - _RETRY_SECONDS) * 1000
            self._uses = {k: each for k, each in self._uses.items() if each.time > recent}
            return lapsed

    @property
    def requests(self) -> list[Confirmation]:
        """Those that waited at the last `refresh`, oldest first."""
        return list(self._waiting.values())

    async def with_arguments(self, requests: list[Confirmation]) -> list[Waiting]:
        """Without those that were answered meanwhile. Nothing is shown but what is confirmed."""
        found = []
        for each in requests:
            stored, _ = await self._store.load(ARGUMENTS, each.id, StoredArguments)
            texts = (stored.json, stored.context) if stored else ("", "")
            if call_digest(each.callers, each.provider, each.tool, *texts) == each.digest:
                found.append(Waiting(each, *texts))
        return found

    async def erase_arguments(self, request: Confirmation) -> None:
        await self._store.edit(
            ARGUMENTS, request.id, StoredArguments, lambda held: held and StoredArguments("")
        )

    async def _lifetime(self, grant: DecisionRecord) -> int:
        members = {n: await self._registry.member(n) for n in (grant.requester, grant.provider)}
        parties = {name: Party(name, each.labels if each else {}) for name, each in members.items()}
        holder, provider = parties[grant.requester], parties[grant.provider]
        rules = Rules((await self._registry.policy()).value, holder, provider).matching
        return min(filter(None, (rule.confirm_within for rule in rules)), default=DEFAULT_LIFETIME)

    async def _take(self, call: Waiting, key: str, state: ConfirmationState) -> None:
        """Bring the call's confirmation to that state. Without one, ask for it and raise Denied."""
        request, is_stored = call.request, False

        async def step() -> Confirmation | None:
            nonlocal is_stored
            if request.epoch != self._epoch:
                raise Unavailable("the store has just begun a new epoch", code="changed")
            if (request.digest, key) in self._uses:
                return None
            held, now = self._latest.get(request.digest), time.time()
            if held is None or held.state == "used" or held.holds_until <= now:
                self._check_room(request)
                if not is_stored:
                    await self._store_arguments(call)
                    is_stored = True
                return request
            if held.state in ("requested", "refused"):
                raise _denial(held)
            if held.state == "reserved" and held.key == key and state == "reserved":
                return None
            is_fresh = now < held.time / 1000 + _RESERVED_SECONDS
            if held.state == "reserved" and held.key != key and is_fresh:
                problem = "an identical call is using the confirmation"
                raise Unavailable(problem, code="changed", retry_after=0.05)
            return replace(held, state=state, key=key, grant_id=request.grant_id)

        try:
            written = await self._change(step)
        except Denied:
            if is_stored:  # Another worker came first.
                await self.erase_arguments(request)
            raise
        if written is request:
            raise _denial(request)

    def _check_room(self, request: Confirmation) -> None:
        """A call counts for the root of its lineage, and for each step down from there."""
        now = time.time()
        own = [each for each in self.requests if now < each.expires_at]
        bounds: list[tuple[tuple[str, ...], list[Confirmation], int]] = []
        for step in range(len(request.holders)):
            whose = request.holders[: step + 1]
            own = [each for each in own if each.holders[: step + 1] == whose]
            here = [each for each in own if each.provider == request.provider]
            most = MOST_OF_A_HOLDER - step * _KEPT_AT_EACH_STEP
            bounds += (whose, own, most), (whose, here, most - MOST_OF_A_PAIR)
        alike = [each for each in here if each.holders == whose]
        for whose, others, most in ((request.holders, alike, MOST_OF_A_PAIR), *bounds):
            if len(others) >= max(most, MOST_OF_A_PAIR):
                problem = (
                    f"a person has to confirm this call, and {len(others)} calls of "
                    f"{show_holders(whose)} wait for that already: try again once one is answered"
                )
                wait = min(each.expires_at for each in others) - now
                raise Denied(problem, code="too_many_confirmations", retry_after=wait)

    async def _store_arguments(self, call: Waiting) -> None:
        """The provider pays, as it does for the record of a call."""
        request, stored = call.request, StoredArguments(call.arguments, call.context)
        part, record = f"confirmations {request.holders[0]}", encode(request)
        account = Account(request.provider, "calls", is_for_grant=True, part=part)
        await self._charge(account, len(record) + len(encode(stored)), archived_size(record))
        await self._store.put(ARGUMENTS, request.id, stored)

    async def _change(
        self, decide: Callable[[], Awaitable[Confirmation | None]]
    ) -> Confirmation | None:
        """Append what `decide` returns. It is called again if another writer came first."""
        try:
            async with asyncio.timeout(2 * STORE_TIMEOUT_SECONDS), self._turn:
                while True:
                    await self._catch_up()
                    if (record := await decide()) is None or await self._append(record):
                        return record
        except TimeoutError:
            problem = f"{CONFIRMATIONS} did not take the change in time"
            raise Unavailable(problem, code="store_unavailable") from None

    async def _append(self, record: Confirmation) -> bool:
        await self._log.check_is_past_archive(record.epoch)
        subject = confirmations_of(record.holder, record.provider)
        headers = {api.Header.EXPECTED_LAST_SEQUENCE.value: str(self._end)}
        with self._store.reaching():
            try:
                await self._store.jetstream.publish(subject, encode(record), headers=headers)
            except APIError as error:
                if error.err_code in _WRONG_LAST_SEQUENCE:
                    return False
                raise
        self.has_news.set()
        return True

    async def _catch_up(self) -> None:
        epoch, stream = (await self._registry.epochs()).current, self._log.stream
        end = await stream.last_sequence()
        if epoch != self._epoch or end < self._end:
            start = await stream.last_before(time.time() - LONGEST_CONFIRMATION - AGE_MARGIN)
            self._epoch, self._end = epoch, start
            self._forget()
        async with contextlib.aclosing(stream.within(range(self._end + 1, end + 1))) as entries:
            async for entry in entries:
                record = self._decoder.read(entry)
                if record is None or entry.sequence > self._end + 1:
                    self._forget()
                if record and record.epoch >= epoch:
                    self._note(record)
                self._end = entry.sequence
        if self._end < end:
            self._forget()
            self._end = end

    def _forget(self) -> None:
        """Also after a record that could not be read, which may have used any confirmation."""
        self._latest, self._waiting, self._uses = {}, {}, {}

    def _note(self, record: Confirmation) -> None:
        self._latest[record.digest] = record
        if record.state == "requested":
            self._waiting[record.id] = record
        else:
            self._waiting.pop(record.id, None)
        if record.state == "used":
            self._uses[record.digest, record.key] = record
        self.news.append(record)

    async def _why_not(self, request_id: str) -> InvalidInput:
        last, stream = None, self._log.stream
        async for entry in stream.within(await stream.extent()):
            record = self._decoder.read(entry)
            last = record if record and record.id == request_id else last
        if last is None:
            problem = f"no request of the last day has the id {request_id[:64]!r}"
            return InvalidInput(problem, code="not_found")
        if last.by is not None:
            verdict = "refused" if last.state == "refused" else "confirmed"
            use = ", and the call has gone ahead" if last.state == "used" else ""
            problem = f"{last.id} is {verdict} already, by {last.by}{use}"
            return InvalidInput(problem, code="answered")
        why = "has lapsed" if last.epoch == self._epoch else "is void: the store went back in time"
        return InvalidInput(f"{last.id} {why}; the agent has to call again", code="lapsed")


def _denial(held: Confirmation) -> Denied:
    if held.state == "requested":
        problem = (
            f"a person has to confirm this call: it waits as {held.id}, and passes once after an "
            f"operator has run `capneg confirm {held.id}`"
        )
        return Denied(problem, code="needs_confirmation", id=held.id)
    wait = held.holds_until - time.time()
    problem = f"a person refused this call, and is not asked again for {math.ceil(wait):,} s"
    return Denied(problem, code="confirmation_refused", id=held.id, retry_after=wait)
