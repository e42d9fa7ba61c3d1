"""The provider's functions, which write down each step that they take.

Run as a program, it is a replica that can be killed.
"""

import asyncio
import json
import secrets
import sys
import time
from pathlib import Path

import jwt

import capneg

TERMS = {"scope": {"read": ["/project/**"]}}


def functions(replica, journal):
    """Each value that they give is also a line of the journal, which outlives their process."""

    def step(tool, serial, index=0, run=None):
        caller = capneg.caller()
        claims = jwt.decode(caller.token, options={"verify_signature": False})
        value = {
            "serial": serial,
            "run": run or secrets.token_hex(8),
            "index": index,
            "replica": replica,
            "tool": tool,
            "caller": caller.name,
            "grant_id": claims["jti"],
            "expires_at": claims["exp"],
            "time": time.monotonic(),
        }
        with journal.open("a") as file:
            file.write(json.dumps(value) + "\n")
        return value

    async def read_file(serial: int, seconds: float):
        value = step("read_file", serial)
        await asyncio.sleep(seconds)
        return value

    def write_file(serial: int, amount: int):
        return step("write_file", serial)

    async def search(serial: int, seconds: float, items: int):
        run = secrets.token_hex(8)
        for index in range(items):
            yield step("search", serial, index, run)
            await asyncio.sleep(seconds / items)

    async def bash(serial: int):
        return step("bash", serial)

    async def deploy(serial: int):
        return step("deploy", serial)

    return [read_file, write_file, search, bash, deploy]


async def _serve(credentials, url, name, journal, max_silence):
    async with capneg.connect(credentials, url=url, timeout=30) as agent:
        served = functions(name, Path(journal))
        await agent.serve(served, descriptor=TERMS, max_silence=float(max_silence))
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
