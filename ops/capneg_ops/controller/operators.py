"""Serve named operators, each within its role.

NATS lets each publish only under a prefix of its own, so a message's subject says who sent it.
"""

import asyncio
import contextlib
import io
import logging
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Final

import nats.errors
from cachetools import LRUCache
from nats.aio.msg import Msg

from capneg._nats import Bus
from capneg._tasks import end
from capneg_ops.admin.control import Control
from capneg_ops.admin.operators import MOST_OPERATORS
from capneg_ops.admin.orders import EXPORT, ORDER, WHO_AM_I, Exported, find_operator
from capneg_ops.audit.export import write_export
from capneg_ops.audit.selection import Selection
from capneg_ops.controller.answers import RECEIVED, Answer
from capneg_ops.controller.orders import carry_out, load_changes
from capneg_ops.controller.relay import Relay, Sender, is_in_inbox, read_request
from capneg_schemas.documents import AGENT_NAME
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.operators import Operator, from_operator, to_operator
from capneg_workers import (
    DRAIN_SECONDS,
    NO_RESPONDERS,
    AsyncTTLCache,
    History,
    RecordDecoder,
    Store,
)

_QUEUE: Final = "capneg-controllers"
_FROM: Final = re.compile(from_operator(f"({AGENT_NAME})", "(U[A-Z2-7]{55})") + r"\.([!-~]{1,512})")
_MOST_UNDER_WAY: Final = {ORDER: 16, EXPORT: 2, "read": 1024}
_READS_AT_ONCE: Final = 32
_EXPORT_PART: Final = 256 << 10

_log = logging.getLogger("capneg.controller")


@contextlib.asynccontextmanager
async def serving_operators(control: Control, bus: Bus) -> AsyncIterator[None]:
    load_changes()
    service = _Service(control, bus)
    subscription = await bus.subscribe(f"{from_operator('*', '*')}.>", _QUEUE, service.accept)
    await bus.flush()
    try:
        yield
    finally:
        with contextlib.suppress(OSError, nats.errors.Error):
            await subscription.unsubscribe()
        await service.finish()


class _Share:
    """What one NATS user has under way. Each has bounds of its own, so none can starve another."""

    def __init__(self, store: Store) -> None:
        self.relay = Relay(store)
        self.turns = asyncio.Semaphore(_READS_AT_ONCE)
        self.tasks: dict[str, set[asyncio.Task[None]]] = {kind: set() for kind in _MOST_UNDER_WAY}


class _Service:
    def __init__(self, root: Control, bus: Bus) -> None:
        self._root = root
        self._bus = bus
        self._records = AsyncTTLCache(partial(find_operator, root.store))
        self._shares: LRUCache[str, _Share] = LRUCache(2 * MOST_OPERATORS)
        self._tasks: set[asyncio.Task[None]] = set()

    async def accept(self, message: Msg) -> None:
        if not (found := _FROM.fullmatch(message.subject)):
            return
        name, user, subject = found.groups()
        # NATS lets a sender name any reply subject.
        if message.reply and not is_in_inbox(to_operator(name, user), message.reply):
            return
        if subject.startswith(RECEIVED):
            return
        answer = Answer(self._bus, message.reply, from_operator(name, user))
        if (share := self._shares.get(user)) is None:
            share = self._shares[user] = _Share(self._root.store)
        kind = subject if subject in share.tasks else "read"
        own, most = share.tasks[kind], _MOST_UNDER_WAY[kind]
        if len(own) >= most:
            problem = f"{name} has {most} {kind}s under way, which is the most"
            await answer.fail(Unavailable(problem, code="rate_limited"))
            return
        task = asyncio.create_task(self._serve(message, answer, share, name, user, subject))
        for tasks in (own, self._tasks):
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def finish(self) -> None:
        if orders := [task for share in self._shares.values() for task in share.tasks[ORDER]]:
            await asyncio.wait(orders, timeout=DRAIN_SECONDS)
        await end(*self._tasks)

    async def _serve(
        self, message: Msg, answer: Answer, share: _Share, name: str, user: str, subject: str
    ) -> None:
        try:
            sender = await self._sender(name, user)
            if subject == ORDER:
                await self._obey(message.data, answer)
            elif subject == EXPORT:
                await self._export(message.data, answer, name, user)
            elif subject == WHO_AM_I:
                await answer.reply(encode(sender.operator))
            else:
                async with share.turns:
                    reply = await share.relay.pass_on(sender, subject, message.data, message.reply)
                if reply:
                    await answer.reply(reply.data, reply.headers)
        except nats.errors.NoRespondersError:
            await answer.reply(b"", {NO_RESPONDERS: "1"})
        except (OSError, nats.errors.Error) as error:
            problem = f"the controller cannot reach JetStream: {str(error) or 'no answer'}"
            await answer.fail(Unavailable(problem, code="store_unavailable"))
        except Error as error:
            await answer.fail(error)
        except Exception:  # noqa: BLE001 - the operator must hear of it
            _log.exception("a request of the operator %s failed", name)
            await answer.fail(Unavailable("the controller failed; its log says how"))

    async def _sender(self, name: str, user: str) -> Sender:
        record = await self._records.get(name)
        if record and record.nats_user == user:
            return Sender(Operator(name, record.role), user, to_operator(name, user))
        problem = f"the operator {name} was removed, or these credentials were replaced"
        raise InvalidInput(problem, code="unauthenticated")

    async def _obey(self, order: bytes, answer: Answer) -> None:
        async with answer.working():
            try:
                result = await carry_out(self._root, order)
            except Unavailable as error:
                raise await self._root.store.explain(error) from error
            await answer.finish(result)

    async def _export(self, request: bytes, answer: Answer, name: str, user: str) -> None:
        selection, decoder, file = read_request(request, Selection), RecordDecoder(), io.StringIO()

        async def pace(least: int = _EXPORT_PART) -> None:
            if file.tell() >= least:
                await self._sender(name, user)  # It may have been removed meanwhile.
                await answer.send(file.getvalue().encode())
                file.seek(0)
                file.truncate()

        history, root = History(self._root.store, decoder), self._root.credentials
        async with answer.working():
            count = await write_export(history, root, selection, file, lambda *_: None, pace)
            await pace(1)
            # This must fit in one part, or its start would pass for more of the export.
            skipped = sorted(decoder.skipped)[:1000], sorted(decoder.skipped_files)[:100]
            await answer.finish(encode(Exported(count, *skipped)))
