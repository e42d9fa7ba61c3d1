"""A worker that starts knows nothing of the store's past, so it asks a witness that does.

That is the archiver, or a worker that is past this question itself. Each answers only once it has
found the store in order, or has begun an epoch.
"""

import asyncio
import contextlib
import logging
import time
from typing import Final

import nats.errors
from nats.aio.msg import Msg

from capneg_schemas.errors import Error
from capneg_workers.constants import INBOX
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import ARCHIVER, STATUS

_SUBJECT: Final = f"{INBOX}.vouch.v1"
"""Under the inbox, where workers and the archiver may publish and subscribe, and no agent."""
_WAIT_SECONDS: Final = 15
"""No longer, since nothing can be revoked meanwhile."""
_ANSWER_SECONDS: Final = 2
_RETRY_SECONDS: Final = 0.1

_log = logging.getLogger("capneg.store")


async def vouch_for_others(store: Store) -> None:
    """From now on, for as long as the store is open."""

    async def answer(request: Msg) -> None:
        # NATS lets a sender name any subject for the reply, and this user may write to the store.
        if request.reply.startswith(f"{INBOX}."):
            with contextlib.suppress(Error, OSError, nats.errors.Error):
                await store.vouch()
                await store.bus.publish(request.reply)

    with store.reaching(expects_answer=False):
        await store.bus.subscribe(_SUBJECT, cb=answer)


async def wait_for_a_witness(store: Store, stop: asyncio.Event) -> None:
    """Not under `capneg up`, which has looked already, nor if there never was an archiver."""
    if store.is_synced_by_up or await store.get(STATUS, ARCHIVER) is None:
        return
    deadline = time.monotonic() + _WAIT_SECONDS
    while not stop.is_set():
        with contextlib.suppress(OSError, nats.errors.Error):
            await store.bus.request(_SUBJECT, b"", _ANSWER_SECONDS)
            return
        if time.monotonic() > deadline:
            _log.warning(
                "no archiver has checked the store in %d s, so this worker serves without that; "
                "if earlier data was put back, revoked grants work until `capneg archiver` runs",
                _WAIT_SECONDS,
            )
            return
        await asyncio.sleep(_RETRY_SECONDS)
