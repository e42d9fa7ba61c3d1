"""Run the story's servers and capneg's commands, each until its `async with` ends."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import uvicorn

CAPNEG = Path(sys.executable).with_name("capneg")


@contextlib.asynccontextmanager
async def command(*words: object, ready: str) -> AsyncIterator[str]:
    """Yields its first line that starts with `ready`."""
    output = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(CAPNEG, *map(str, words), **output)
    try:
        lines = []
        while not (line := (await process.stdout.readline()).decode()).startswith(ready):
            if not line:
                raise SystemExit("".join(lines))
            lines.append(line)
        yield line.strip()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()


async def run(*words: object) -> None:
    process = await asyncio.create_subprocess_exec(
        CAPNEG, *map(str, words), stdout=asyncio.subprocess.DEVNULL
    )
    if status := await process.wait():
        raise SystemExit(status)


@contextlib.asynccontextmanager
async def hosted(application: Any) -> AsyncIterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(application, log_level="critical"))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
