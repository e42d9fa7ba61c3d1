"""Functions to serve, and short ways to call them."""

import asyncio

import pytest

import capneg


def needing(*tools, scope=None, **keys):
    return {"require": {"tools": list(tools), **({"scope": scope} if scope else {})}, **keys}


async def failure(call, kind=capneg.Error):
    with pytest.raises(kind) as caught:
        await call
    return caught.value


async def outcome(call):
    """Its result, or the code of its error."""
    try:
        return await call
    except capneg.Error as error:
        return error.code


class Work:
    """Its calls run until they are let go."""

    def __init__(self):
        self.started, self.ended = asyncio.Queue(), asyncio.Queue()
        self.go = asyncio.Event()
        self.yielded = 0
        self.functions = [self.echo, self.wait, self.ticks]

    async def echo(self, text: str = "") -> str:
        return text

    async def wait(self):
        self.started.put_nowait(capneg.caller().name)
        try:
            await self.go.wait()
        finally:
            self.ended.put_nowait(self.go.is_set())
        return capneg.caller().check(tool="wait").grant_id

    async def ticks(self):
        try:
            while True:
                self.yielded += 1
                yield self.yielded
        finally:
            self.ended.put_nowait(False)

    async def running(self, grant, **options):
        call = asyncio.create_task(grant.call("wait", **options))
        await asyncio.wait_for(self.started.get(), 30)
        return call

    async def was_cancelled(self):
        return not await asyncio.wait_for(self.ended.get(), 30)


ALL = needing("echo", "wait", "ticks")
