"""Make calls that need a person, and be that person."""

import asyncio
import json
from typing import NamedTuple

import pytest

import capneg
from capneg_workers.store.layout import ARGUMENTS
from tests.support.documents import needing


def asking(holder, **more):
    return needing(holder, "read_file") | {"confirm": [{"tool": "read_file"}]} | more


class Calls(NamedTuple):
    guard: capneg.Guard
    grant: capneg.Grant

    @classmethod
    async def of(cls, holder, provider, **more):
        grant = await holder.negotiate(provider.name, asking(holder, **more))
        return cls(await provider.guard(), grant)

    async def make(self, arguments, **options):
        call = {"caller": self.grant.address, "tool": "read_file", "arguments": arguments}
        return await self.guard.authorize(self.grant.token, **call, **options)

    async def denial(self, arguments, **options):
        with pytest.raises(capneg.Denied) as denied:
            await self.make(arguments, **options)
        return denied.value


async def waiting(stack, holder):
    listed = await asyncio.to_thread(stack.command, "confirmations", "--json")
    return [row for row in json.loads(listed.stdout) if row["holder"] == holder.name]


async def is_erased(stack, request_id):
    async with stack.store() as store:
        return json.loads(await store.get(ARGUMENTS, request_id))["json"] == ""


async def answer(stack, request_id, *flags, code=0):
    return await asyncio.to_thread(stack.command, "confirm", request_id, *flags, code=code)
