"""The supervisor's part in durability: it answers `Store.sync`, and is a witness of the store."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Final

import nats.errors
from nats.aio.msg import Msg

from capneg._nats import Bus
from capneg._tasks import end, pause
from capneg_ops.admin.folder import Folder
from capneg_ops.stack.disk import StreamFiles
from capneg_ops.stack.witness_file import WitnessFile
from capneg_schemas.credentials import BusAccess
from capneg_schemas.errors import Error, Unavailable
from capneg_workers import (
    BUDGETS,
    INBOX,
    LEASES,
    LOOK_SECONDS,
    ROSTERS,
    SYNC_SUBJECT,
    Store,
    Witness,
    stream_of,
)

_START_ATTEMPTS: Final = 10
_BUSY: Final = frozenset(map(stream_of, (BUDGETS, LEASES, ROSTERS)))
"""Agents can have these synced without pause."""

_log = logging.getLogger("capneg.up")


class _LocalStore(Store):
    """It has the files at hand, and must not wait for its own answer."""

    def __init__(self, bus: Bus, files: StreamFiles) -> None:
        super().__init__(bus)
        self._files = files

    async def sync(self, *streams: str, seconds: float = 0) -> None:
        await asyncio.to_thread(self._files.flush, streams)


class Syncer:
    """`disk_trouble` says what is wrong with the disk, or is empty."""

    def __init__(self, folder: Folder, issuer: str, disk_trouble: Callable[[], str]) -> None:
        self._disk_trouble = disk_trouble
        self._files, self._memory = StreamFiles(folder.data), WitnessFile(folder, issuer)
        self._wake = asyncio.Event()
        self._bus = Bus(on_return=self._wake.set)
        self._requests = Bus()
        """Apart from the store's connection, which a failing NATS may stop reading."""
        self._store = _LocalStore(self._bus, self._files)
        self._witness = Witness(self._store, self._memory)
        self._waiting: list[Msg] = []
        self._busy: asyncio.Queue[Msg] = asyncio.Queue()
        self._is_checked = False

    @contextlib.asynccontextmanager
    async def serving(
        self, access: BusAccess, repair: Callable[[Store], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """On entry, the store has been checked. `repair` comes first, as the check reads epochs."""
        tasks = []
        try:
            await self._bus.open(access, name="capneg-witness", inbox=INBOX)
            await self._requests.open(access, name="capneg-syncer", inbox=INBOX)
            await self._store.prepare()
            await repair(self._store)
            await self._check_at_start()
            await self._requests.subscribe(SYNC_SUBJECT, cb=self._take)
            await self._requests.flush()
            tasks = [asyncio.create_task(each) for each in (self._serve(), self._serve_busy())]
            yield
        finally:
            await end(*tasks)
            if self._is_checked:
                # The marks must also cover what was stored in the last second.
                with contextlib.suppress(Error, OSError):
                    await asyncio.wait_for(self._witness.look(), LOOK_SECONDS)
            await asyncio.gather(self._bus.shut(), self._requests.shut())

    async def note_clean_end(self) -> None:
        """Call it once NATS has stopped."""
        if self._is_checked:
            try:
                await asyncio.to_thread(self._files.flush)
                await asyncio.to_thread(self._memory.renew_stamp, is_running=False)
            except OSError as error:
                _log.error("%s", self._describe(error))

    async def jetstream_answers(self) -> bool:
        """It lists every stream, so that one which is deadlocked shows."""
        with contextlib.suppress(OSError, nats.errors.Error):
            await self._store.jetstream.streams_info()
            return True
        return False

    async def _check_at_start(self) -> None:
        loss = self._memory.loss
        for attempts_left in reversed(range(_START_ATTEMPTS)):
            try:
                await self._witness.look(loss=loss)
                break
            except Unavailable:
                loss = None  # The witness keeps it until it has its epoch.
                if not attempts_left:
                    raise
        await asyncio.to_thread(self._files.flush)
        await asyncio.to_thread(self._memory.renew_stamp, is_running=True)
        await asyncio.to_thread(self._memory.leave_note)
        self._is_checked = True

    async def _take(self, request: Msg) -> None:
        # NATS lets a sender name any subject for the reply, and this user may write to the store.
        if not request.reply.startswith(f"{INBOX}."):
            return
        if request.data and _BUSY.issuperset(_streams_in(request)):
            self._busy.put_nowait(request)
        elif request.data:
            self._waiting.append(request)
            self._wake.set()
        else:
            await self._answer(request, self._disk_trouble())

    async def _serve(self) -> None:
        """Requests that arrive during one flush share the next."""
        clock, due = asyncio.get_running_loop().time, 0.0
        known: set[str] = set()
        while True:
            await pause(due - clock(), self._wake)
            requests, self._waiting = self._waiting, []
            streams = {name for each in requests for name in _streams_in(each)}
            if is_due := not requests or clock() >= due:
                due = clock() + LOOK_SECONDS
            problem = ""
            try:
                if streams:
                    await self._store.sync(*streams)
                marks = await self._witness.look(() if is_due else streams)
                if new := marks.streams.keys() - known:
                    known |= new
                    # A stream's settings must outlast a power cut, even if its messages need not.
                    await asyncio.to_thread(self._files.flush)
            except (Error, OSError) as error:
                problem = self._describe(error)
            for request in requests:
                await self._answer(request, problem)

    async def _serve_busy(self) -> None:
        """These hold up neither other syncs nor the witness, which marks them at its next look."""
        while True:
            requests, problem = [await self._busy.get()], ""
            requests += (self._busy.get_nowait() for _ in range(self._busy.qsize()))
            try:
                await self._store.sync(*{name for each in requests for name in _streams_in(each)})
            except OSError as error:
                problem = self._describe(error)
            for request in requests:
                await self._answer(request, problem)

    def _describe(self, error: Exception) -> str:
        return f"cannot sync the store: {self._disk_trouble() or error}"

    async def _answer(self, request: Msg, problem: str) -> None:
        with contextlib.suppress(OSError, nats.errors.Error):
            await self._requests.publish(request.reply, problem.encode())


def _streams_in(request: Msg) -> list[str]:
    return request.data.decode(errors="replace").split()
