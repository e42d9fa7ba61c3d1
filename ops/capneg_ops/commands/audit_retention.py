"""`capneg audit retention`: how much of the audit is kept."""

import asyncio
import sys
from argparse import Namespace

from capneg_ops.audit.retention import kept_for, set_retention, spell_keep
from capneg_ops.commands import _inputs
from capneg_ops.commands._audit import counted, store_of
from capneg_ops.output import Exit, print_json
from capneg_schemas.credentials import OperatorCredentials
from capneg_workers.room import Room


def run(arguments: Namespace) -> Exit:
    room = asyncio.run(_set_and_read(arguments))
    keep = kept_for(room)
    if arguments.json:
        limits = {"keep_seconds": keep or None, "size_bytes": room.size or None}
        print_json(limits | {"records": room.records, "bytes": room.used, "full": room.is_full})
    else:
        cap = f"{room.size / 2**20:,.0f} MiB" if room.size else "unlimited"
        print(f"keep  {spell_keep(keep)}\nsize  {cap}")
        print(f"used  {room.used / 2**20:,.1f} MiB, by {counted(room.records, 'record')}")
    if room.is_full:
        advice = "raise --size or lower --keep"
        print(f"capneg: the audit is full, so nothing is granted; {advice}", file=sys.stderr)
    return Exit.UNAVAILABLE if room.is_full else Exit.SUCCESS


async def _set_and_read(arguments: Namespace) -> Room:
    async with store_of(arguments) as store:
        if arguments.keep is not None or arguments.size is not None:
            operator = _inputs.credentials(arguments, OperatorCredentials)
            await set_retention(
                store, operator, arguments.keep, arguments.size, force=arguments.force
            )
        return await Room.of(store)
