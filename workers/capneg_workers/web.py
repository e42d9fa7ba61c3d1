"""The worker's HTTP port: its metrics, its health, and the broker's public keys."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import CancelledError
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app

from capneg_schemas.canonical import encode
from capneg_schemas.errors import InvalidInput
from capneg_workers.health import OK, PATIENCE_SECONDS, Checks, Health
from capneg_workers.terms import HEALTH_PATH, JWKS_PATH, METRICS_PATH, READY_PATH

_Probe = Callable[[], Coroutine[Any, Any, Checks]]


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        pass


class WebServer(ThreadingMixIn, WSGIServer):
    """It takes its port at once, but answers only after `start`: an open port means ready."""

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
            return running.result(PATIENCE_SECONDS + 1)
        except (TimeoutError, CancelledError):
            running.cancel()
            return {"worker": "no answer"}
