"""The archiver's life: decide what to move and when, serve the archive, and report on the disk."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Final

import msgspec
import nats.errors
from nats.aio.msg import Msg
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from capneg._tasks import end
from capneg._token_bucket import TokenBucket
from capneg_ops.archive import cleanup, upgrade
from capneg_ops.archive.memory import ArchiveMemory
from capneg_ops.archive.mover import Mover
from capneg_ops.archive.storage import Storage
from capneg_ops.output import counted
from capneg_schemas.credentials import ArchiverCredentials
from capneg_schemas.encoding import UNREADABLE, Stored
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.records import ArchiverStatus
from capneg_workers import (
    ARCHIVE_SUBJECT,
    ARCHIVER,
    DOCUMENTS,
    FAILED,
    INBOX,
    MISSING,
    MOST_BYTES,
    REVOCATIONS,
    REWRITE_SECONDS,
    STATUS,
    AuditCapacity,
    ByteRange,
    JobClaim,
    Log,
    Store,
    StreamMissing,
    open_store,
    put_timed,
    stream_of,
    witnessing,
)

_AGE_SECONDS: Final = 86400
"""Once its oldest entry is twice this old, all that are this old are moved."""
_MOST_DOCUMENT_BYTES: Final = 256 << 20
"""Past this, decisions are moved sooner, as they keep their documents in JetStream."""
_URGENT_FILL: Final = 0.5

_ROUND_SECONDS: Final = 0.5
_REFUSED_SECONDS: Final = 10
_RETRY_SECONDS: Final = 2
_STATUS_SECONDS: Final = 5
_READS_AT_ONCE: Final = 16

_log = logging.getLogger("capneg.archiver")


class _Turn(Stored, frozen=True):
    time: int


class Archiver:
    """`disks` are folders on the disks to watch, beside the archive's own."""

    def __init__(
        self,
        store: Store,
        storage: Storage,
        credentials: ArchiverCredentials,
        disks: Sequence[Path] = (),
    ) -> None:
        self._store = store
        self._storage = storage
        self._disks = [*disks, *filter(None, [storage.folder])]
        self._memory = ArchiveMemory(storage, credentials.issuer)
        self.mover = Mover(store, storage, credentials)
        self._claims: dict[str, JobClaim] = {}
        self._error: str | None = None
        self._has_started = False
        self._missing: list[str] = []
        self._warnings = TokenBucket(1 / 60, 1)
        self._nats_offset: float | None = None
        self._next_cleanup = 0.0
        self._refused_since = math.inf
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._answering: set[asyncio.Task[None]] = set()

    @property
    def problem(self) -> str | None:
        """Why it is not archiving."""
        if not self._store.bus.is_connected:
            return "NATS is not connected"
        return self._error if self._has_started else "it is starting"

    async def run(self) -> None:
        async with witnessing(self._store, self._memory):
            await self._store.bus.subscribe(ARCHIVE_SUBJECT, "archivers", self._accept)
            self._has_started = True
            _log.info("ready; the archive is at %s", self._storage.location)
            chores = list(map(asyncio.create_task, (self._keep_reporting(), self._keep_marks())))
            try:
                while not self._store.bus.closed.is_set():
                    await self._try_round()
                    self._check_is_admitted()
                    # nats-py can swallow the one cancellation that a stop signal makes.
                    if (task := asyncio.current_task()) and task.cancelling():
                        raise asyncio.CancelledError
                    await asyncio.sleep(_RETRY_SECONDS if self._error else _ROUND_SECONDS)
            finally:
                await end(*chores, *self._answering)
                with contextlib.suppress(Error):
                    await self._memory.flush(at_once=True)
        problem = f"NATS closed the connection: {self._store.bus.last_error}"
        raise Unavailable(problem, code="bus_unavailable")

    async def round(self) -> None:
        """Do all that is due."""
        store, mover = self._store, self.mover
        await store.vouch()
        is_cleanup_due = time.monotonic() >= self._next_cleanup
        if is_cleanup_due or self._error:
            await upgrade.resume(store, mover.seal)
            await upgrade.lift_limits(store)
        if self._nats_offset is None:
            await self._report()
        logs = await mover.logs()
        # First, as it may be what makes room on the disk.
        for log in logs:
            await cleanup.expire_segments(store, mover, self._storage, log, self._now())
        await self._move_share([each for each in logs if each.name != REVOCATIONS])
        if is_cleanup_due:
            self._missing = await cleanup.check_files(store, mover, self._storage, self._now())
            await self._clear_share()
            # It reads every carried grant, so the other archivers must go on moving meanwhile.
            await self._claim("documents").run(partial(cleanup.free_documents, store, mover))
            await cleanup.free_revocations(store, mover, self._now())
            await self._report()
            self._next_cleanup = time.monotonic() + cleanup.EVERY_SECONDS

    async def _move_share(self, logs: list[Log]) -> None:
        """Archivers share the logs: each passes over those that another is moving."""
        left, has_moved = [], False
        for log in logs:
            await self.mover.free(log, self._now())
            if await self._due_through(log):
                if await self._claim(log.name).run(partial(self._move, log)):
                    has_moved = True
                else:
                    left.append(log)
        # The other may have died or be stuck, and a log that fills stops all granting.
        for log in () if has_moved else left:
            if (await AuditCapacity.of(self._store, log.name)).fill() > _URGENT_FILL:
                await self._move(log)

    async def _clear_share(self) -> None:
        """Each partition's carried grants are cleared by the first archiver that finds them due."""
        for log in await self.mover.history.logs():
            if await self._take_turn(f"cleared.{log.name}"):
                await cleanup.free_carried(
                    self._store, self.mover.ledger, log.partition, self._now()
                )

    async def _take_turn(self, key: str) -> bool:
        """False if an archiver has taken it lately. A turn only saves work, so a doubt gives it."""
        now = int(self._now())
        with contextlib.suppress(Error):
            last, revision = await self._store.load(STATUS, key, _Turn)
            is_due = last is None or abs(now - last.time) >= cleanup.EVERY_SECONDS
            return is_due and await self._store.swap(STATUS, key, _Turn(now), revision)
        return True

    def _claim(self, job: str) -> JobClaim:
        return self._claims.setdefault(job, JobClaim(self._store, f"archive.{job}"))

    async def _move(self, log: Log) -> None:
        through = await self._due_through(log)
        while through and await self.mover.archive(log, through, self._now()):
            await self.mover.free(log, self._now())

    async def _try_round(self) -> None:
        before = self._error
        try:
            await self.round()
            self._error = None
        except (Error, OSError) as error:
            self._error = str(error)
        if self._error and (self._warnings.take() or not before):
            _log.warning("cannot archive, and will try again: %s", self._error)
        elif before and not self._error:
            _log.warning("archiving works again")

    def _check_is_admitted(self) -> None:
        """Only a new start reads the credentials that a rotation has replaced."""
        now, bus = time.monotonic(), self._store.bus
        if bus.is_connected:
            self._refused_since = math.inf
        elif bus.is_refused:
            self._refused_since = min(self._refused_since, now)
        if bus.is_refused and now >= self._refused_since + _REFUSED_SECONDS:
            raise Unavailable("NATS refuses these credentials now", code="bus_unavailable")

    def _now(self) -> float:
        """The earlier of two clocks, so that neither can end a grant or a segment early."""
        return time.time() + min(0, self._nats_offset or 0)

    async def _due_through(self, log: Log) -> int:
        """The last position that is due to be moved, or 0."""
        room, held = await AuditCapacity.of(self._store, log.name), await log.in_stream()
        if not held:
            return 0
        most = min(cleanup.MOST_IN_A_STREAM, room.size // 4 or cleanup.MOST_IN_A_STREAM)
        excess = max(room.used / most, 4 * room.fill())
        if excess > 1:
            return held[-1] - int(len(held) / excess / 2)
        documents = await AuditCapacity.of(self._store, stream_of(DOCUMENTS))
        age = REWRITE_SECONDS if documents.used > _MOST_DOCUMENT_BYTES else _AGE_SECONDS
        oldest = await log.stream.first(1, ">", 0)
        if oldest and oldest[0].time < self._now() - 2 * age:
            return log.origin + await log.stream.last_before(self._now() - age)
        return 0

    async def _keep_marks(self) -> None:
        """Apart from the rounds, which may fail or take long."""
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            with contextlib.suppress(Error):
                await self._memory.flush()

    async def _keep_reporting(self) -> None:
        while True:
            with contextlib.suppress(Error):
                await self._report()
            await asyncio.sleep(_STATUS_SECONDS)

    async def _report(self) -> None:
        disks = []
        for path in self._disks:
            with contextlib.suppress(OSError):
                usage = shutil.disk_usage(path)
                disks.append((usage.free, usage.total, str(path)))
        free, total, disk = min(disks, default=(0, 0, ""))
        location = self._storage.location
        error = self._error
        if self._missing and not error:
            count = counted(len(self._missing), "file")
            error = f"{location} lacks {count} of the archive, such as {self._missing[0]}"
        status = ArchiverStatus(int(time.time()), location, disk, free, total, error)
        stamp = await put_timed(self._store, STATUS, ARCHIVER, status)
        self._nats_offset = stamp - time.time() if stamp else 0

    async def _accept(self, message: Msg) -> None:
        # NATS lets a sender name any reply subject, and the archiver may purge streams.
        if message.reply.startswith(f"{INBOX}."):
            await self._reads.acquire()
            task = asyncio.create_task(self._answer(message))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
            task.add_done_callback(lambda _: self._reads.release())

    async def _answer(self, message: Msg) -> None:
        data, headers = b"", None
        try:
            wanted = msgspec.json.decode(message.data, type=ByteRange)
            data = await self._storage.get(wanted.name, wanted.offset, min(wanted.size, MOST_BYTES))
        except FileNotFoundError:
            headers = {MISSING: ascii(self._storage.location)[1:-1]}
        except (Unavailable, *UNREADABLE) as error:
            headers = {FAILED: ascii(str(error))[1:-1]}
        with contextlib.suppress(OSError, nats.errors.Error):
            await self._store.bus.publish(message.reply, data, headers=headers)


async def run_archiver(
    credentials: ArchiverCredentials,
    location: str,
    disks: list[Path],
    health_port: int | None = None,
) -> None:
    storage = Storage(location)
    async with contextlib.AsyncExitStack() as stack:
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(StreamMissing),
            wait=wait_fixed(1),
            before_sleep=lambda _: _log.warning("waiting for the controller to make the streams"),
        ):
            with attempt:
                opening = open_store(credentials.store, "capneg-archiver")
                store = await stack.enter_async_context(opening)
        archiver = Archiver(store, storage, credentials, disks)
        async with _probed(archiver, health_port) if health_port else contextlib.nullcontext():
            await archiver.run()


def _probed(archiver: Archiver, port: int) -> contextlib.AbstractAsyncContextManager[None]:
    from starlette.responses import PlainTextResponse, Response
    from starlette.routing import Route

    from capneg._gateway import Listener

    async def ready(_: object) -> Response:
        problem = archiver.problem
        return PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)

    routes = [Route("/healthz", PlainTextResponse("ok\n")), Route("/readyz", ready)]
    elsewhere = PlainTextResponse("try /healthz or /readyz\n", 404)
    return Listener(("127.0.0.1", port)).routing(routes, elsewhere)
