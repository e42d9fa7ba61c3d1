"""A proxy that reads the NATS protocol, so that it can lose, delay or repeat whole messages."""

import asyncio
import contextlib

from tests.support.proxy import Proxy

_WITH_PAYLOAD = (b"PUB ", b"HPUB ", b"MSG ", b"HMSG ")


class NatsProxy(Proxy):
    def __init__(self, target):
        super().__init__(target)
        self.meddled = 0
        self._fate = None

    @contextlib.contextmanager
    def meddling(self, rng, share, delays):
        """For that share of the messages, `delays()` says when each copy of it arrives, if any."""
        self.meddled = 0
        self._fate = lambda: delays() if rng.random() < share else None
        try:
            yield
        finally:
            self._fate = None

    async def _relay(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while line := await reader.readline():
                delays = None
                if line.startswith(_WITH_PAYLOAD):
                    line += await reader.readexactly(int(line.split()[-1]) + 2)
                    delays = self._fate and self._fate()
                if delays is None:
                    self._pass_on(line, writer)
                    continue
                self.meddled += 1
                for delay in delays:
                    asyncio.get_running_loop().call_later(delay, self._pass_on, line, writer)
        writer.close()

    def _pass_on(self, data, writer):
        if not (self._is_cut or writer.is_closing()):
            writer.write(data)
