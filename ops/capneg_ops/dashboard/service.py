"""Run the dashboard: listen to the workers, and serve the page."""

import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING
from urllib.parse import quote

from nats.aio.msg import Msg

from capneg_ops.control import Control
from capneg_ops.dashboard.traffic import Traffic
from capneg_schemas.errors import InvalidInput
from capneg_schemas.stored import decode_stored
from capneg_workers import figures
from capneg_workers.store import Store

if TYPE_CHECKING:
    from capneg._gateway.web import Listener

_log = logging.getLogger("capneg.dashboard")


def with_token(url: str, token: str) -> str:
    return f"{url}/?token={quote(token, safe='')}"


async def follow_workers(store: Store) -> Traffic:
    """It grows for as long as the store is open."""
    traffic = Traffic(time.time())
    warn_once = functools.lru_cache(8)(_log.warning)

    async def hear(message: Msg) -> None:
        try:
            heard = decode_stored(message.data, figures.Figures, "a worker's figures")
        except InvalidInput as error:
            warn_once("%s", str(error))
        else:
            traffic.hear(heard, time.time())

    with store.reaching():
        await store.bus.subscribe(figures.SUBJECT, cb=hear, pending_msgs_limit=4096)
        await store.bus.flush()
    return traffic


@contextlib.asynccontextmanager
async def serving_dashboard(
    store: Store, traffic: Traffic, listener: "Listener", token: str
) -> AsyncIterator[None]:
    # Only now, so that a stack can start its children before it loads a web server.
    from capneg_ops.dashboard.access import Access
    from capneg_ops.dashboard.site import Site

    site = Site(Control(store), traffic, Access(token, listener.url))
    async with listener.serving(site.handle):
        yield
