"""A relay on loopback, where a test decides what becomes of all that the server says."""

import asyncio
import contextlib
from urllib.parse import urlsplit


async def copy(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()


@contextlib.asynccontextmanager
async def relay_to(url, answer, send=copy):
    """Yields its own URL. A connection lasts while `answer(from_server, to_client)` runs.

    `send(from_client, to_server)` carries the other direction.
    """
    target, links = urlsplit(url), set()

    async def serve(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(target.hostname, target.port)
        halves = [send(from_client, to_server), answer(from_server, to_client)]
        tasks = list(map(asyncio.create_task, halves))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task, writer in zip(tasks, (to_server, to_client), strict=True):
                task.cancel()
                writer.close()
            await asyncio.gather(*tasks, return_exceptions=True)

    def accept(*streams):
        links.add(asyncio.create_task(serve(*streams)))

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        login = "".join(target.netloc.rpartition("@")[:2])
        try:
            yield f"{target.scheme}://{login}127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for link in links:
                link.cancel()
            await asyncio.gather(*links, return_exceptions=True)
