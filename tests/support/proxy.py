"""A TCP proxy on loopback, which stands for the network between one client and its server."""

import asyncio
import contextlib
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, target):
        self._target = urlsplit(target)
        self._links = {}
        self._is_cut = False
        self.url = None

    def cut(self):
        """Swallow all traffic, and tell neither side."""
        self._is_cut = True

    def mend(self):
        """The connections that lost bytes are reset, and new ones work."""
        self._is_cut = False
        for writers in self._links.values():
            for writer in writers:
                writer.transport.abort()

    async def _relay(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if not self._is_cut:
                    writer.write(data)
                    await writer.drain()
        writer.close()

    async def _serve(self, from_client, to_client):
        task = asyncio.current_task()
        writers = self._links[task] = [to_client]
        try:
            with contextlib.suppress(OSError):
                address = self._target.hostname, self._target.port
                from_server, to_server = await asyncio.open_connection(*address)
                writers.append(to_server)
                await asyncio.gather(
                    self._relay(from_client, to_server), self._relay(from_server, to_client)
                )
        finally:
            to_client.close()
            del self._links[task]


@contextlib.asynccontextmanager
async def proxy_to(url, kind=Proxy):
    proxy = kind(url)
    async with await asyncio.start_server(proxy._serve, "127.0.0.1", 0) as server:
        proxy.url = f"{urlsplit(url).scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield proxy
        finally:
            proxy.mend()
            await asyncio.gather(*proxy._links)
