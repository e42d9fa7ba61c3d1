"""A backup is a ZIP file: NATS's own snapshot of each stream, and a manifest."""

import asyncio
import contextlib
import re
import time
import zipfile
from collections.abc import Iterator
from typing import IO, Final

from msgspec import Struct

from capneg._nats import Bus
from capneg_ops.admin.endings import Endings
from capneg_ops.admin.replicas import check_replicas
from capneg_ops.jetstream import (
    API_TIMEOUT_SECONDS,
    Json,
    api_request,
    on_stream,
    stream_names,
)
from capneg_schemas.credentials import BusAccess
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_workers import (
    AGENTS,
    CALLS,
    CHANGES,
    CONFIG,
    CONFIRMATIONS,
    DECISIONS,
    DOCUMENTS,
    GRANTS,
    INBOX,
    MAX_STALE_SECONDS,
    REVOCATIONS,
    SEGMENTS,
    Loss,
    Store,
    begin_epoch,
    is_ours,
    stored_epochs,
    stream_of,
)

_MANIFEST: Final = "manifest.json"
_CHUNK: Final = 128 << 10
_LARGEST_MANIFEST: Final = 4 << 20
_FIRST: Final = (DECISIONS, CALLS, CONFIRMATIONS, GRANTS, stream_of(DOCUMENTS), SEGMENTS)


class Snapshot(Struct, frozen=True):
    """`config` and `state` are NATS's, which wants them back with the data."""

    stream: str
    messages: int
    config: Json
    state: Json


class BackupManifest(Stored, frozen=True):
    issuer: str
    time: int
    snapshots: list[Snapshot]


async def back_up(store: Store, issuer: str, file: IO[bytes]) -> BackupManifest:
    # The log of changes comes last, so that it has the entry of all that the others hold.
    names = sorted(await stream_names(store), key=lambda name: (name == CHANGES, _turn(name)))
    started, snapshots = int(time.time()), []
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            with archive.open(_member(name), "w", force_zip64=True) as member:
                snapshots.append(await _snapshot(store, name, member))
        # Last, so that a backup which was cut short cannot be restored.
        manifest = BackupManifest(issuer, started, snapshots)
        archive.writestr(_MANIFEST, encode(manifest))
    return manifest


def _turn(stream: str) -> int:
    """The streams are copied one by one, each before those that its messages name or move to.

    With revocations last, each change that was followed up has those that it caused.
    """
    whole = re.sub(r"-\d+$", "", stream)
    return _FIRST.index(whole) if whole in _FIRST else len(_FIRST) + (stream == REVOCATIONS)


async def _snapshot(store: Store, stream: str, file: IO[bytes]) -> Snapshot:
    with store.reaching():
        inbox = await store.bus.subscribe(store.bus.new_inbox())
    request = {"deliver_subject": inbox.subject, "chunk_size": _CHUNK}
    answer = await on_stream(store, "SNAPSHOT", stream, request)
    taken, reconnects = 0, store.bus.stats["reconnects"]
    while True:
        with store.reaching():
            chunk = await inbox.next_msg(API_TIMEOUT_SECONDS)
            taken += 1
            if chunk.reply:
                await store.bus.publish(chunk.reply)
        if not chunk.data:
            break
        file.write(chunk.data)
    # NATS sends no chunk twice, and nats-py drops those that arrive too far ahead of the file.
    is_whole = (inbox.delivered, store.bus.stats["reconnects"]) == (taken, reconnects)
    if not is_whole or (chunk.headers or {}).get("Status", "204") != "204":
        problem = f"a part of {stream} was lost, to a slow output or a broken connection"
        raise Unavailable(problem, code="store_unavailable")
    return Snapshot(stream, answer["state"]["messages"], answer["config"], answer["state"])


class _PartialStore(Store):
    """`capneg up` confirms no sync while streams are missing."""

    async def sync(self, *streams: str, seconds: float = 0) -> None:
        """A restore syncs once, at its end."""


class Backup:
    """An open backup file. Raises InvalidInput unless every member passes its checksum."""

    def __init__(self, file: IO[bytes], source: str) -> None:
        with _reading(source):
            self._archive = archive = zipfile.ZipFile(file)
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged!r} fails its checksum")
            with archive.open(_MANIFEST) as member:
                self.manifest = decode_stored(
                    member.read(_LARGEST_MANIFEST), BackupManifest, source
                )
            for each in self.manifest.snapshots:
                archive.getinfo(_member(each.stream))
                if not is_ours(each.stream):
                    raise zipfile.BadZipFile(f"{each.stream!r} is not a stream of capneg")
            self._snapshots = {each.stream: each for each in self.manifest.snapshots}
            if missing := {stream_of(CONFIG), REVOCATIONS} - self._snapshots.keys():
                raise zipfile.BadZipFile(f"it lacks {min(missing)}")

    async def restore(
        self, access: BusAccess, endings: Endings, *, replace: bool, replicas: int | None
    ) -> list[str]:
        """Returns the commands that give new keys to those whose keys in the backup have ended."""
        # Not `open_store`, which would make the very streams that are to be restored.
        bus = Bus()
        await bus.open(access, name="capneg-operator", inbox=INBOX)
        try:
            return await self._restore(Store(bus), endings, replace, replicas)
        finally:
            await bus.shut()

    async def _restore(
        self, store: Store, endings: Endings, replace: bool, replicas: int | None
    ) -> list[str]:
        counts = (each.config.get("num_replicas", 1) for each in self.manifest.snapshots)
        await check_replicas(store, replicas or max(counts, default=1), "; give --replicas 1")
        present = await stream_names(store)
        for name in present:
            if (await on_stream(store, "INFO", name))["state"]["messages"] and not replace:
                problem = f"{name} is not empty; --replace deletes all that the store holds"
                raise InvalidInput(problem, code="store_in_use")
        await endings.read(store, present)
        known = 0
        with contextlib.suppress(Error):
            known = (await stored_epochs(store)).current
        # Wherever this is cut short, the store has its revocations, or a new epoch, or no agents.
        for name in sorted(present, key=lambda name: (name != stream_of(AGENTS), -_turn(name))):
            await on_stream(store, "DELETE", name)
        config = stream_of(CONFIG)
        await self._upload(store, self._snapshots[config], replicas)
        await (partial := _PartialStore(store.bus)).open_bucket(CONFIG)
        loss = Loss("it was restored from a backup", self.manifest.time * 1000)
        await begin_epoch(partial, loss, known, queues=[config])
        caches_expire = time.monotonic() + MAX_STALE_SECONDS
        for name in sorted(self._snapshots.keys() - {config}, key=_turn):
            if name == REVOCATIONS:
                # No worker confirms without them, and by then none has an earlier epoch cached.
                await asyncio.sleep(caches_expire - time.monotonic())
            await self._upload(store, self._snapshots[name], replicas)
            await store.remake_queue(name, after=self._snapshots[name].state["last_seq"])
        await partial.prepare(needs_queues=False)
        steps = await endings.apply(partial)
        await store.sync(*await stream_names(store))
        return steps

    async def _upload(self, store: Store, snapshot: Snapshot, replicas: int | None) -> None:
        config = snapshot.config | ({"num_replicas": replicas} if replicas else {})
        # Only a stream that is made anew can allow what the archiver needs, if format 1 denied it.
        config |= {"deny_delete": False} if snapshot.stream == REVOCATIONS else {}
        request = {"config": config, "state": snapshot.state}
        what = f"restore {snapshot.stream}"
        try:
            answer = await on_stream(store, "RESTORE", snapshot.stream, request)
            with self._archive.open(_member(snapshot.stream)) as member:
                while chunk := member.read(_CHUNK):
                    await api_request(store, answer["deliver_subject"], chunk, what)
            await api_request(store, answer["deliver_subject"], b"", what)
        except InvalidInput:
            if snapshot.stream not in await stream_names(store):
                raise
            problem = (
                f"a running process made {snapshot.stream} anew: stop the workers, the archiver, "
                "the controller and the dashboard, and restore again with --replace"
            )
            raise InvalidInput(problem, code="store_in_use") from None


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
        problem = f"is damaged, or not a backup of capneg: {error}"
        raise InvalidInput(problem, source=source) from None


def _member(stream: str) -> str:
    return f"{stream}.tar.s2"
