"""Serve named operators, each within its role.

NATS lets each publish only under a prefix of its own, so a message's subject says who sent it.
"""

import asyncio
import contextlib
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
from capneg_ops.admin.orders import HEARTBEAT_SECONDS, ORDER, PARTS_LEFT, WHO_AM_I, find_operator
from capneg_ops.audit.export import BEGIN_EXPORT, certified_header
from capneg_ops.controller.orders import carry_out, load_changes
from capneg_ops.controller.relay import Relay, Sender, is_in_inbox
from capneg_schemas.documents import AGENT_NAME
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.operators import Operator, from_operator, to_operator
from capneg_workers import DRAIN_SECONDS, FAILURE, NO_RESPONDERS, AsyncTTLCache, Failure, Store

_QUEUE: Final = "capneg-controllers"
_FROM: Final = re.compile(from_operator(f"({AGENT_NAME})", "(U[A-Z2-7]{55})") + r"\.([!-~]{1,512})")
_MOST_WAITING: Final = 1024
_READS_AT_ONCE: Final = 32
_MOST_ORDERS: Final = 16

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
        self.reads: set[asyncio.Task[None]] = set()
        self.orders: set[asyncio.Task[None]] = set()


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
        if (share := self._shares.get(user)) is None:
            share = self._shares[user] = _Share(self._root.store)
        own, most = (
            (share.orders, _MOST_ORDERS) if subject == ORDER else (share.reads, _MOST_WAITING)
        )
        if len(own) >= most:
            busy = Unavailable(f"{name} has {most} requests under way", code="rate_limited")
            await self._fail(message, busy)
            return
        task = asyncio.create_task(self._serve(message, share, name, user, subject))
        for tasks in (own, self._tasks):
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def finish(self) -> None:
        if orders := [task for share in self._shares.values() for task in share.orders]:
            await asyncio.wait(orders, timeout=DRAIN_SECONDS)
        await end(*self._tasks)

    async def _serve(self, message: Msg, share: _Share, name: str, user: str, subject: str) -> None:
        try:
            sender = await self._sender(name, user)
            if subject == ORDER:
                await self._obey(message)
            elif subject == WHO_AM_I:
                await self._answer(message, encode(sender.operator))
            elif subject == BEGIN_EXPORT:
                store, root = self._root.store, self._root.credentials
                async with share.turns:
                    header = await certified_header(store, root, name, message.data)
                await self._answer(message, header)
            else:
                async with share.turns:
                    reply = await share.relay.pass_on(sender, subject, message.data, message.reply)
                if reply:
                    await self._answer(message, reply.data, reply.headers)
        except nats.errors.NoRespondersError:
            await self._answer(message, b"", {NO_RESPONDERS: "1"})
        except (OSError, nats.errors.Error) as error:
            problem = f"the controller cannot reach JetStream: {str(error) or 'no answer'}"
            await self._fail(message, Unavailable(problem, code="store_unavailable"))
        except Error as error:
            await self._fail(message, error)
        except Exception:  # noqa: BLE001 - the operator must hear of it
            _log.exception("a request of the operator %s failed", name)
            await self._fail(message, Unavailable("the controller failed; its log says how"))

    async def _sender(self, name: str, user: str) -> Sender:
        record = await self._records.get(name)
        if record and record.nats_user == user:
            return Sender(Operator(name, record.role), user, to_operator(name, user))
        problem = f"the operator {name} was removed, or these credentials were replaced"
        raise InvalidInput(problem, code="unauthenticated")

    async def _obey(self, message: Msg) -> None:
        beating = asyncio.create_task(self._beat(message))
        try:
            result = await carry_out(self._root, message.data)
        except Unavailable as error:
            raise await self._root.store.explain(error) from error
        finally:
            await end(beating)
        size = self._bus.max_payload // 2
        for start in range(0, len(result), size):
            left = (len(result) - start - 1) // size
            await self._answer(message, result[start : start + size], {PARTS_LEFT: str(left)})

    async def _beat(self, message: Msg) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._answer(message, b"")

    async def _fail(self, message: Msg, error: Error) -> None:
        await self._answer(message, encode(Failure.of(error)), {FAILURE: "1"})

    async def _answer(self, to: Msg, data: bytes, headers: dict[str, str] | None = None) -> None:
        if to.reply:
            with contextlib.suppress(OSError, nats.errors.Error):
                await self._bus.publish(to.reply, data, headers=headers)
