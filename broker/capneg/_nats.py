"""The NATS connection: nats-py's client, made safe against the traps that tests/traps shows.

Two fixes use its private interface: the parser (`_ps`, `_process_msg`), and dropping what a lost
connection had not sent (`_pending`, `_flush_pending`, `_attempt_reconnect`, `_transport`). So does
reading the server's name (`_server_info`), finding the socket after a fork (`_transport`), and
moving to a renewed JWT (`Bus._move`). `Bus._note_tls` sets a private flag of asyncio's.
Run tests/traps and tests/hostile before allowing a new minor version of it.
"""

import asyncio
import base64
import json
import logging
import os
import random
import re
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Any, Final
from weakref import WeakSet

import nats.errors
import nkeys
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.transport import TcpTransport, Transport
from nats.protocol import command
from nats.protocol.parser import AUTHORIZATION_VIOLATION, Parser

from capneg._tasks import end
from capneg_schemas.credentials import BusAccess
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.signing import from_base64

_CONNECT_SECONDS: Final = 5
_CLOSE_SECONDS: Final = 2
_PROBE_SECONDS: Final = 1
_RENEWAL_LOOK_SECONDS: Final = 0.5
_OVERLAP_SECONDS: Final = 0.1
"""For a new subscription to reach every server of a cluster, and every message being routed."""
_MOVE_SECONDS: Final = 10
_HEADER_ROOM: Final = 1024
# Incoming headers are costly to read, and no queue counts their size.
_MAX_HEADER_BYTES: Final = 8 << 10
_MAX_HEADER_LINES: Final = 16
_OF_A_CALL: Final = b"capneg.v1.call."

_log = logging.getLogger("capneg.bus")


class Bus(Client):
    """Fails fast on the first connection, and reconnects for ever afterwards.

    While it is disconnected, `publish` and `request` raise: a buffered message would arrive too
    late. `on_unreadable` is called for each incoming message that is dropped or loses its headers,
    and `on_return` after each reconnection.
    """

    def __init__(
        self,
        on_unreadable: Callable[[], None] = lambda: None,
        on_return: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self._ps = _StrictParser(self, self._deliver, on_unreadable)
        self._on_unreadable = on_unreadable
        self._on_return = on_return
        self._last_logged: Exception | None = None
        self._reconnecting: asyncio.Task[Any] | None = None
        self._moving: asyncio.Task[None] | None = None
        self._presented = ""
        """The JWT that it last connected with."""
        self.closed = asyncio.Event()
        _buses.add(self)

    async def open(
        self,
        access: BusAccess,
        *,
        name: str,
        inbox: str,
        latest: Callable[[], BusAccess] | None = None,
    ) -> None:
        """For a JWT that expires, `latest` gives the same user's newest. It then moves to that."""
        check_url(access.url)
        sign, tls = _signer(access), _tls(access)
        self._presented = access.jwt

        def present() -> bytes:
            self._note_tls()
            self._presented = (latest() if latest else access).jwt
            return self._presented.encode()

        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self.connect(
                    access.url.split(","),
                    name=name,
                    inbox_prefix=inbox,
                    user_jwt_cb=present,
                    signature_cb=sign,
                    tls=tls,
                    error_cb=self._log_error,
                    disconnected_cb=self._note_disconnected,
                    reconnected_cb=self._note_reconnected,
                    closed_cb=self._note_closed,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=5,
                    # No buffering during a reconnection, and no publisher waits for the socket.
                    pending_size=0,
                )
        except (OSError, ValueError, nats.errors.Error) as error:
            # Read before closing, which can raise errors of its own.
            cause = self._last_logged or error
            await self.shut()
            raise _connection_error(access.url, cause) from None
        # Set only now: unlimited attempts would make the first connection wait for ever.
        self.options.update(
            allow_reconnect=True,
            max_reconnect_attempts=-1,
            reconnect_time_wait=random.uniform(0.2, 0.6),
        )
        if latest:
            self._moving = asyncio.create_task(self._follow_renewals(latest, name, inbox))

    @property
    def server_name(self) -> str:
        """Of the server last connected to. nats-py keeps it private."""
        return str(self._server_info.get("server_name", ""))

    @property
    def is_refused(self) -> bool:
        """Whether it is away because NATS no longer takes its credentials."""
        return not self.is_connected and AUTHORIZATION_VIOLATION in str(self._last_logged).lower()

    async def shut(self) -> None:
        """Close in bounded time and raise nothing, whatever state the connection is in."""
        await end(self._moving)
        reconnecting = self._reconnecting
        # In a task of its own: closing during a reconnection can end in a CancelledError that is
        # nats-py's, and must not pass for the caller's.
        closing = asyncio.wait_for(self.close(), _CLOSE_SECONDS)
        await asyncio.gather(closing, return_exceptions=True)
        # nats-py cancels this task once, and an attempt that fails at that moment swallows that.
        await end(reconnecting)
        self._abort_socket()

    async def probe(self) -> None:
        """Reconnect unless the server answers at once. Pings take far longer to give up on it."""
        if self.is_connected:
            try:
                await super().flush(_PROBE_SECONDS)
            except (OSError, nats.errors.Error):
                await self.force_reconnect()

    async def publish(
        self,
        subject: str,
        payload: bytes = b"",
        reply: str = "",
        headers: dict[str, str] | None = None,
    ) -> None:
        # nats-py checks the payload alone, but the server counts the headers too.
        if headers and len(payload) + _header_size(headers) > self.max_payload:
            raise nats.errors.MaxPayloadError
        await super().publish(subject, payload, reply, headers or None)

    async def request(
        self,
        subject: str,
        payload: bytes = b"",
        timeout: float = 0.5,
        old_style: bool = False,
        headers: dict[str, Any] | None = None,
    ) -> Msg:
        # nats-py would raise too, but keep the request's future for ever.
        if not self.is_connected:
            raise nats.errors.ConnectionReconnectingError
        task = asyncio.current_task()
        cancellations = task.cancelling() if task else 0
        try:
            return await super().request(subject, payload, timeout, old_style, headers)
        finally:
            # Python 3.11's `wait_for` drops a cancellation that arrives together with the reply.
            if task and task.cancelling() > cancellations:
                raise asyncio.CancelledError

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

    async def _follow_renewals(
        self, latest: Callable[[], BusAccess], name: str, inbox: str
    ) -> None:
        """It polls, as another thread renews. While it is disconnected, reconnecting does it."""
        while not self.is_closed:
            await asyncio.sleep(_RENEWAL_LOOK_SECONDS)
            newest, used = (claims_of(jwt)["exp"] for jwt in (latest().jwt, self._presented))
            if self.is_connected and newest != used:
                spare = Bus()
                try:
                    await spare.open(latest(), name=name, inbox=inbox)
                    spare.options["allow_reconnect"] = False
                    await self._move(spare)
                except (Error, OSError, nats.errors.Error) as error:
                    await self._log_error(error)
                finally:
                    await spare.shut()

    async def _move(self, spare: "Bus") -> None:
        """Trade sockets with the other, and lose no message.

        NATS closes a connection when its JWT expires, and a reconnection loses what is sent
        meanwhile. So the new socket subscribes before the old one unsubscribes. Until then, what
        the new one hears and what this client writes are held back, which keeps both in order. A
        message of that moment may be delivered twice.
        """
        old: Transport | None = self._transport
        new = spare._transport
        if not (self.is_connected and old and new):
            return
        heard: list[tuple[int, bytes, bytes, bytes, bytes]] = []

        async def hear(sid: int, subject: bytes, reply: bytes, body: bytes, head: bytes) -> None:
            heard.append((sid, subject, reply, body, head))

        ours, theirs = self._ps, spare._ps
        assert isinstance(theirs, _StrictParser)
        theirs.deliver = hear
        subscriptions = dict(self._subs)
        new.writelines([command.sub_cmd(s.subject, s.queue, n) for n, s in subscriptions.items()])
        old.writelines(self._pending)
        self._pending, self._pending_data_size = [], 0
        self._transport = held = _HeldWrites(old)
        # Pongs are matched by their order, and this ping will overtake those that are held.
        self._pongs.append(drained := asyncio.get_running_loop().create_future())
        try:
            await spare.flush(_MOVE_SECONDS)
            await asyncio.sleep(_OVERLAP_SECONDS)
            if self._transport is held:
                old.writelines([*(command.unsub_cmd(n, 0) for n in subscriptions), b"PING\r\n"])
                await asyncio.wait([drained], timeout=_MOVE_SECONDS)
            if not (drained.done() and spare.is_connected):
                raise nats.errors.StaleConnectionError
            # Neither is cut off within a message: a reader waits only for its socket.
            if self._transport is held:
                await end(self._reading_task, spare._reading_task)
        except asyncio.CancelledError:
            self._release_writes()
            raise
        except (OSError, nats.errors.Error):
            if self._transport is held:
                await self.force_reconnect()
            raise
        if self._transport is not held or not self.is_connected:
            return
        self._transport, spare._transport = new, old
        ours.buf, theirs.buf = theirs.buf, ours.buf
        self._presented, self._server_info = spare._presented, spare._server_info
        new.writelines(held.writes)
        for message in heard:
            await self._deliver(*message)
        self._reading_task = asyncio.create_task(self._read_loop())

    def _release_writes(self) -> None:
        if isinstance(held := self._transport, _HeldWrites):
            self._transport = held.socket
            held.socket.writelines(held.writes)

    async def _flush_pending(self, force_flush: bool = False) -> object:
        try:
            return await super()._flush_pending(force_flush)
        except RuntimeError as error:
            # uvloop raises this on a socket that was reset, before nats-py has read that it was.
            raise nats.errors.ConnectionReconnectingError from error

    async def _deliver(
        self, sid: int, subject: bytes, reply: bytes, payload: bytes, headers: bytes
    ) -> None:
        # In nats-py, one malformed subject or header ends the reader and leaves it "connected".
        try:
            await self._process_msg(sid, subject, reply, payload, headers)
        except (ValueError, LookupError):
            self._on_unreadable()

    async def _attempt_reconnect(self) -> None:
        # nats-py first waits until the old socket has sent all that it holds, which may be never.
        self._abort_socket()
        if isinstance(self._transport, _HeldWrites):
            self._transport = self._transport.socket
        await super()._attempt_reconnect()

    def _note_tls(self) -> None:
        """nats-py starts TLS without telling its stream, and asyncio then warns at each close."""
        if (stream := self._stream()) and stream.get_extra_info("sslcontext"):
            vars(stream.get_protocol())["_over_ssl"] = True

    def _abort_socket(self) -> None:
        if stream := self._stream():
            stream.abort()

    def _stream(self) -> asyncio.WriteTransport | None:
        writer = self._transport._io_writer if isinstance(self._transport, TcpTransport) else None
        return writer.transport if writer else None

    async def _log_error(self, error: Exception) -> None:
        if repr(error) != repr(self._last_logged):
            _log.info("NATS: %s", str(error) or type(error).__name__)
        self._last_logged = error

    async def _note_disconnected(self) -> None:
        # nats-py calls this from the task that goes on to reconnect.
        if self.is_reconnecting:
            self._reconnecting = asyncio.current_task()
            # What waited behind a stalled socket would be sent after its caller was told it failed.
            self._pending.clear()
            self._pending_data_size = 0

    async def _note_reconnected(self) -> None:
        self._on_return()

    async def _note_closed(self) -> None:
        self.closed.set()


async def first_closed(buses: Sequence[Bus]) -> Unavailable:
    """Wait until NATS has closed one of them for good. Returns why."""
    ends = [asyncio.create_task(bus.closed.wait()) for bus in buses]
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await end(*ends)
    cause = next(bus.last_error for bus in buses if bus.closed.is_set())
    return Unavailable(f"NATS closed the connection: {cause}", code="bus_unavailable")


class _HeldWrites(TcpTransport):
    """Reads as `socket` does, and keeps what is written."""

    def __init__(self, socket: Transport) -> None:
        vars(self).update(vars(socket))
        self.socket = socket
        self.writes: list[bytes] = []

    def write(self, payload: bytes) -> None:
        self.writes.append(payload)

    def writelines(self, payload: list[bytes]) -> None:
        self.writes += payload

    async def drain(self) -> None:
        pass


_buses: Final[WeakSet[Bus]] = WeakSet()


def _release_inherited_sockets() -> None:
    """While a child holds one open, NATS does not see that the parent has died.

    Each descriptor stays taken, since the object that owns it may yet close it.
    """
    for bus in _buses:
        stream = bus._stream()
        if stream and not stream.is_closing() and (sock := stream.get_extra_info("socket")):
            with open(os.devnull, "rb") as null:  # noqa: PTH123
                os.dup2(null.fileno(), sock.fileno(), inheritable=False)
    _buses.clear()


os.register_at_fork(after_in_child=_release_inherited_sockets)


class _StrictParser(Parser):
    """Cuts the stream into messages by the server's own rules.

    nats-py's parser splits a line at characters that the server allows in a subject, and reads on
    past the line's end into the headers. A sender chooses both, so it could have its payload taken
    for the server's commands.
    """

    def __init__(
        self,
        client: Client,
        deliver: Callable[[int, bytes, bytes, bytes, bytes], Awaitable[None]],
        on_unreadable: Callable[[], None],
    ) -> None:
        super().__init__(client)
        self._commands = Parser(client)
        self.deliver = deliver
        self._on_unreadable = on_unreadable

    async def parse(self, data: bytes = b"") -> None:
        self.buf += data
        while (line_end := self.buf.find(b"\r\n")) >= 0:
            line, start = bytes(self.buf[:line_end]), line_end + 2
            if not line.startswith((b"MSG ", b"HMSG ")):
                del self.buf[:start]
                self._commands.reset()
                await self._commands.parse(line + b"\r\n")
                continue
            subject, sid, reply, header_size, size = _parse_control_line(line)
            if subject.startswith(_OF_A_CALL):
                # It has no headers. As payload, any that are sent count against their sender.
                header_size = 0
            body, stop = start + header_size, start + size
            if len(self.buf) < stop + 2:
                return
            if header_size > _MAX_HEADER_BYTES:
                self._on_unreadable()
                start = body
            headers, payload = bytes(self.buf[start:body]), bytes(self.buf[body:stop])
            del self.buf[: stop + 2]
            await self.deliver(sid, subject, reply, payload, _first_lines(headers))


def _parse_control_line(line: bytes) -> tuple[bytes, int, bytes, int, int]:
    """Read `[H]MSG subject sid [reply] [header size] size`."""
    try:
        command, subject, sid, *rest, size = filter(None, line.split(b" "))
        header_size = int(rest.pop()) if command == b"HMSG" else 0
        (reply,) = rest or [b""]
        return subject, int(sid), reply, header_size, int(size)
    except (ValueError, IndexError):
        raise nats.errors.ProtocolError from None


def _first_lines(headers: bytes) -> bytes:
    """Cut a header block to its version line and `_MAX_HEADER_LINES` more."""
    lines = headers.split(b"\r\n", _MAX_HEADER_LINES + 2)
    if len(lines) <= _MAX_HEADER_LINES + 2:
        return headers
    return b"\r\n".join([*lines[: _MAX_HEADER_LINES + 1], b"", b""])


def _header_size(headers: dict[str, str]) -> int:
    lines = ["NATS/1.0", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return len("\r\n".join(lines).encode())


@lru_cache(maxsize=1024)
def claims_of(jwt: str) -> Any:
    """Of a NATS user's JWT, unverified."""
    return json.loads(from_base64(jwt.split(".")[1]))


@lru_cache(maxsize=1024)
def may_call(jwt: str) -> bool:
    """NATS answers a subject that is not permitted with silence, so look at the user's own list."""
    permitted = claims_of(jwt)["nats"].get("pub", {}).get("allow")
    return not permitted or any(each.startswith("capneg.*.call.") for each in permitted)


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


def _signer(access: BusAccess) -> Callable[[str], bytes]:
    try:
        user = nkeys.from_seed(bytearray(access.seed.encode()))
    except (nkeys.NkeysError, ValueError, LookupError):
        raise InvalidInput("is damaged", source="the credentials", field="seed") from None
    return lambda nonce: base64.b64encode(user.sign(nonce.encode()))


def _connection_error(url: str, error: Exception) -> Exception:
    url = without_password(url)
    cause = str(error) or "it did not answer in time"
    # The protocol has no error codes: its fixed phrase is the code, and nats-py passes it on bare.
    if AUTHORIZATION_VIOLATION in cause.lower():
        return InvalidInput(f"NATS at {url} refused these credentials", code="unauthenticated")
    if isinstance(error, ssl.SSLError):
        return InvalidInput(f"TLS with NATS at {url} failed: {cause}", code="tls")
    return Unavailable(f"cannot reach NATS at {url}: {cause}", code="bus_unavailable")
