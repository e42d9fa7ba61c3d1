"""Have NATS end the users that were cut off."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Final

import nats.errors
from nats.aio.msg import Msg

from capneg._tasks import depending_on, pause
from capneg_ops.admin.account import Account, forbid_rollups, system_connection
from capneg_ops.admin.control import Control
from capneg_ops.admin.users import WAKE_SUBJECT, note_missed_ends
from capneg_schemas.credentials import ControllerCredentials
from capneg_schemas.errors import Error
from capneg_workers import INBOX

_LOOK_SECONDS: Final = 1.0
_FAILURES_TO_TELL: Final = 3
"""In a row. Fewer are usual while NATS restarts."""

_log = logging.getLogger("capneg.controller")


@contextlib.asynccontextmanager
async def cutting_off(control: Control, credentials: ControllerCredentials) -> AsyncIterator[None]:
    await forbid_rollups(control.store)
    await note_missed_ends(control.store)
    if (authority := credentials.authority) is None:
        yield
        return
    store, wake = control.store, asyncio.Event()

    async def woken(request: Msg) -> None:
        wake.set()
        # NATS lets a sender name any subject for the reply, and this user may write to the store.
        if request.reply.startswith(f"{INBOX}."):
            with contextlib.suppress(OSError, nats.errors.Error):
                await store.bus.publish(request.reply)

    async with system_connection(authority) as system:
        await store.bus.subscribe(WAKE_SUBJECT, cb=woken)
        await store.bus.flush()
        async with depending_on(_keep_up(Account(store, system, authority), wake)):
            yield


async def _keep_up(account: Account, wake: asyncio.Event) -> None:
    failures, told = 0, None
    while True:
        try:
            await account.reconcile()
            failures, problem = 0, account.warning
        except Error as error:
            failures += 1
            problem = (
                f"cannot have NATS end users: {error}" if failures >= _FAILURES_TO_TELL else told
            )
        if problem and problem != told:
            _log.warning("%s", problem)
        told = problem
        await pause(_LOOK_SECONDS, wake)
