"""`capneg policy test`: what another policy would have made of the recorded negotiations."""

import asyncio
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import aclosing

from capneg._messages import printable
from capneg._readers import load_as
from capneg_ops.audit.scratch import scratch
from capneg_ops.audit.selection import selected
from capneg_ops.audit.trial import TABLES, Group, Trial
from capneg_ops.commands._audit import Spool, counted, exit_after, selection_of, store_of
from capneg_ops.output import Exit
from capneg_ops.progress import progress
from capneg_schemas.canonical import encode, plain, read_document
from capneg_schemas.convert import convert
from capneg_schemas.fields import Moment
from capneg_schemas.policy import Policy
from capneg_workers.ledger import Sieve
from capneg_workers.registry import Registry


def run(arguments: Namespace) -> Exit:
    return asyncio.run(_run(arguments))


async def _run(arguments: Namespace) -> Exit:
    # Read back, as a worker would get it from the store.
    policy = read_document(encode(load_as(arguments.file, Policy)), Policy, "policy")
    selection, sieve = selection_of(arguments), Sieve()
    at = int(time.time() if arguments.at is None else convert(arguments.at, Moment, "--at"))
    with scratch(TABLES) as tables:
        with progress("testing") as advance:
            async with (
                store_of(arguments) as store,
                aclosing(selected(store, selection, sieve, advance)) as records,
            ):
                registry = Registry(store)
                in_force = (
                    await registry.policy(fresh=True) if await registry.has_policy() else None
                )
                trial = Trial(store, tables, policy, in_force, at)
                async for _, record in records:
                    await trial.take(record)
        counts, total = trial.counts, sum(trial.counts.values())
        if arguments.json:
            with Spool() as spool:
                for group in trial.groups():
                    spool.add_item(plain(group.change) | {"count": group.size, "ids": group.ids})
                spool.print_within({"policy": policy.digest, "records": total, **counts}, "groups")
        else:
            for group in trial.groups():
                print(*map(printable, _describe(group)), "", sep="\n")
            effects = ", ".join(f"{n:,} {name}" for name, n in counts.items() if n)
            print(counted(total, "record") + (f": {effects}" if effects else ""))
    if counts["untested"] or not total:
        lack = f"{counted(counts['untested'], 'record')} could not be" if total else "nothing was"
        print(f"capneg: warning: {lack} tested", file=sys.stderr)
    strictly = exit_after(sieve, is_well=counts["unchanged"] == total)
    is_excused = arguments.allow_untested and counts["unchanged"] + counts["untested"] == total
    return Exit.SUCCESS if is_excused else strictly


def _describe(group: Group) -> Iterator[str]:
    change = group.change
    how_many = counted(group.size, "negotiation")
    yield f"{change.effect:<9}{change.requester} -> {change.provider}: {how_many}"
    parts = {"loses": change.lost, "gains": change.gained, "changes": change.other}
    parts |= {"because": change.reasons, "assumes": change.assumed}
    for label, items in parts.items():
        yield from (f"  {label:<9}{item}" for item in items)
    yield f"  {'such as':<9}{group.ids[0]}"
