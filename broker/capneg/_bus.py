"""A NATS connection that fails fast at first, and never gives up afterwards."""

import asyncio
import logging
import random
import re
import ssl
from collections.abc import Callable
from typing import Final

import nats.errors
import nkeys
from nats.aio.client import RawCredentials

from capneg._express import Express
from capneg._tasks import end
from capneg_schemas.credentials import BusAccess
from capneg_schemas.errors import InvalidInput, Unavailable

_CONNECT_SECONDS: Final = 5
_CLOSE_SECONDS: Final = 2
_HEADER_ROOM: Final = 1024

_log = logging.getLogger("capneg.bus")


class Bus(Express):
    def __init__(
        self,
        on_unreadable: Callable[[], None] = lambda: None,
        on_return: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(on_unreadable)
        self._on_return = on_return
        self._last_trouble: Exception | None = None
        self.closed = asyncio.Event()

    async def open(self, access: BusAccess, *, name: str, inbox: str) -> None:
        check_url(access.url)
        credentials, tls = _nats_credentials(access), _tls(access)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self.connect(
                    access.url.split(","),
                    name=name,
                    inbox_prefix=inbox,
                    user_credentials=credentials,
                    tls=tls,
                    error_cb=self._note_trouble,
                    closed_cb=self._note_closed,
                    reconnected_cb=self._note_return,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=5,
                )
        except (OSError, ValueError, nats.errors.Error) as error:
            # Taken first: closing a connection that the server dropped has troubles of its own.
            cause = self._last_trouble or error
            await self.shut()
            raise _why_not(access.url, cause) from None
        # Set only now: unlimited attempts would make the first connection wait for ever.
        self.options.update(
            allow_reconnect=True,
            max_reconnect_attempts=-1,
            reconnect_time_wait=random.uniform(0.2, 0.6),
        )

    async def shut(self) -> None:
        """Close, whatever state the connection is in."""
        # In a task of its own: closing during a reconnection can end in a CancelledError that is
        # nats-py's, and must not pass for the caller's.
        closing = asyncio.wait_for(self.close(), _CLOSE_SECONDS)
        await asyncio.gather(closing, return_exceptions=True)
        # nats-py cancels it once, and an attempt that fails at that moment swallows that.
        await end(self._reconnection_task)

    async def flush(self, timeout: int = 2) -> None:
        # nats-py writes its PING ahead of the commands that are still buffered, so only a second
        # round trip proves that the server has seen them. Draining depends on that.
        await super().flush(timeout)
        await super().flush(timeout)

    def check_size(self, payload: bytes, what: str) -> None:
        """The server closes a connection for good once payload and headers pass its limit."""
        if len(payload) > self.max_payload - _HEADER_ROOM:
            problem = f"{what} takes {len(payload):,} bytes, but NATS carries {self.max_payload:,}"
            raise InvalidInput(problem, code="too_large")

    async def _note_trouble(self, error: Exception) -> None:
        if repr(error) != repr(self._last_trouble):
            _log.info("NATS: %s", str(error) or type(error).__name__)
        self._last_trouble = error

    async def _note_return(self) -> None:
        self._on_return()

    async def _note_closed(self) -> None:
        self.closed.set()


def without_password(url: str) -> str:
    return re.sub(r"//[^,]*@", "//", url).partition("?")[0]


def check_url(urls: str) -> None:
    for url in urls.split(","):
        found = re.fullmatch(r"(nats|tls)://(\S*@)?([\w.-]+|\[[\da-fA-F:]+])(:(\d{1,5}))?/?", url)
        if not found or int(found[5] or 0) > 65535:
            example = "nats://host:4222 or tls://host:4222"
            raise InvalidInput(f"{without_password(url)!r} is not a NATS URL such as {example}")


def _tls(access: BusAccess) -> ssl.SSLContext | None:
    try:
        return ssl.create_default_context(cadata=access.ca) if access.ca else None
    except (ssl.SSLError, TypeError, ValueError):
        raise InvalidInput("is damaged", source="the credentials", field="ca") from None


def _nats_credentials(access: BusAccess) -> RawCredentials:
    try:
        nkeys.from_seed(bytearray(access.seed.encode()))
    except (nkeys.NkeysError, ValueError, LookupError):
        raise InvalidInput("is damaged", source="the credentials", field="seed") from None
    parts = {"NATS USER JWT": access.jwt, "USER NKEY SEED": access.seed}
    return RawCredentials("".join(f"BEGIN {name}\n{value}\n" for name, value in parts.items()))


def _why_not(url: str, error: Exception) -> Exception:
    url = without_password(url)
    cause = str(error) or "it did not answer in time"
    if "authorization" in cause.lower():
        return InvalidInput(f"NATS at {url} refused these credentials", code="unauthenticated")
    if isinstance(error, ssl.SSLError):
        return InvalidInput(f"TLS with NATS at {url} failed: {cause}", code="tls")
    return Unavailable(f"cannot reach NATS at {url}: {cause}", code="bus_unavailable")
