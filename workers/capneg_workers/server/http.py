"""The worker's HTTP port: its metrics, its health checks, and the broker's public keys."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from socketserver import TCPServer, ThreadingMixIn
from typing import Any, Final
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

import nats.errors
from prometheus_client import CollectorRegistry, make_wsgi_app
from redis.exceptions import RedisClusterException, RedisError

from capneg._nats import Bus
from capneg_schemas import wire
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Error, InvalidInput
from capneg_workers.constants import HEALTH_PATH, JWKS_PATH, METRICS_PATH, READY_PATH
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import DECISIONS

Checks = dict[str, str]
"""For each thing checked, `OK` or what is wrong. It names no address."""

OK: Final = "ok"
_CHECK_SECONDS: Final = 2
# No agent can have this name, and no worker's subscription matches these subjects.
PROBE_INBOX: Final = wire.from_agent("_worker", "probe")
_NOBODY: Final = wire.inbox("_worker")

_Probe = Callable[[], Coroutine[Any, Any, Checks]]


@dataclass
class Health:
    """Whether the worker is alive, and whether it could grant now. Every check is a round trip."""

    buses: Sequence[Bus]
    store: Store
    ping_redis: Callable[[], Awaitable[object]]
    is_draining: Callable[[], bool]
    has_wrong_clock: Callable[[], bool] = lambda: False

    async def liveness(self) -> Checks:
        return {"nats": await _result(self._ping_nats())}

    async def readiness(self) -> Checks:
        trips = {
            "nats": self._ping_nats(),
            "jetstream": self._ask_audit(),
            "redis": self.ping_redis(),
        }
        results = await asyncio.gather(*map(_result, trips.values()))
        serving = {"worker": "draining" if self.is_draining() else OK}
        serving |= {"clock": "wrong"} if self.has_wrong_clock() else {}
        return dict(zip(trips, results, strict=True)) | serving

    async def _ping_nats(self) -> None:
        """Ask nobody, and expect the server's "no responders", which arrives as agents' messages
        do. A flush would succeed even with the connection's reader dead."""
        for bus in self.buses:
            with contextlib.suppress(nats.errors.NoRespondersError):
                await bus.request(_NOBODY, b"", _CHECK_SECONDS)

    async def _ask_audit(self) -> None:
        with self.store.reaching():
            await self.store.jetstream.stream_info(DECISIONS)


async def _result(trip: Awaitable[object]) -> str:
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            await trip
    except TimeoutError:
        return "no answer"
    except (OSError, Error, RedisError, RedisClusterException, nats.errors.Error):
        return "failed"
    return OK


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        pass


class WebServer(ThreadingMixIn, WSGIServer):
    """It binds its port at once, but listens only after `start`, so an open port means ready."""

    daemon_threads = True

    def __init__(
        self, host: str, port: int, metrics: CollectorRegistry, jwks: Callable[[], bytes]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler, bind_and_activate=False)
        try:
            # HTTPServer's own method looks the host up in DNS, which can take seconds.
            TCPServer.server_bind(self)
        except OSError as error:
            self.server_close()
            problem = f"cannot listen on {host}:{port}: {error.strerror}"
            raise InvalidInput(problem, field="--http") from None
        self.server_name, self.server_port = host, self.server_address[1]
        self.setup_environ()
        self.set_app(self._route)
        self._metrics = make_wsgi_app(metrics)
        self._scraping = threading.Lock()
        self._jwks = jwks
        self._loop = asyncio.get_running_loop()
        self._probes: dict[str, _Probe] = {}
        self._thread = threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True)

    def start(self, health: Health) -> None:
        self._probes = {HEALTH_PATH: health.liveness, READY_PATH: health.readiness}
        self.server_activate()
        self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()

    def _route(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == METRICS_PATH:
            # The exporter has one queue, in which two scrapes would mix their samples.
            with self._scraping:
                return list(self._metrics(environ, respond))
        if environ["PATH_INFO"] == JWKS_PATH:
            respond("200 OK", [("Content-Type", "application/jwk-set+json")])
            return [self._jwks()]
        if probe := self._probes.get(environ["PATH_INFO"]):
            checks = self._run(probe)
            is_well = all(result == OK for result in checks.values())
            headers = [("Content-Type", "application/json"), ("Cache-Control", "no-store")]
            respond("200 OK" if is_well else "503 Service Unavailable", headers)
            return [encode({"format": 1, "ok": is_well, "checks": checks}) + b"\n"]
        respond("404 Not Found", [("Content-Type", "text/plain")])
        return [f"try {METRICS_PATH}, {HEALTH_PATH}, {READY_PATH} or {JWKS_PATH}\n".encode()]

    def _run(self, probe: _Probe) -> Checks:
        """On the worker's own event loop, so that one which is stuck fails the probe."""
        running = asyncio.run_coroutine_threadsafe(probe(), self._loop)
        try:
            return running.result(_CHECK_SECONDS + 1)
        except (TimeoutError, CancelledError):
            running.cancel()
            return {"worker": "no answer"}
