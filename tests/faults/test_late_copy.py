"""A copy of a call's frame bounces after the replica has ended the session."""

import asyncio

import pytest

import capneg
from capneg_schemas.frames import Ping
from tests.support.waiting import eventually


async def test_it_does_not_make_the_call_run_again(planner, coder, monkeypatch):
    runs, frames = [], []

    async def work(hangs: bool):
        runs.append(hangs)
        if hangs and runs.count(True) == 1:
            await asyncio.Event().wait()

    await coder.serve([work])
    grant = await planner.negotiate(coder.name, {"require": {"tools": ["work"]}})
    await grant.call("work", {"hangs": False})
    board = planner._channel.dialer.board
    publish = board.publish

    async def keep(subject, data, reply=""):
        frames.append((subject, data, reply))
        return await publish(subject, data, reply)

    monkeypatch.setattr(board, "publish", keep)
    call = asyncio.create_task(grant.call("work", {"hangs": True}))
    await eventually(lambda: True in runs)
    (session,) = [each for each in board.sessions.values() if each.calls]
    (copy,) = [each for each in frames if each[2] == f"{session._reply}{min(session.calls)}"]
    session.sent += 1  # A gap, which ends the session.
    await session.send(Ping())
    await eventually(lambda: session.is_retired)
    await coder._channel.bus_for_calls().flush()
    await publish(*copy)
    with pytest.raises(capneg.Unavailable) as failure:
        await call
    assert (failure.value.code, runs) == ("replica_lost", [False, True])
