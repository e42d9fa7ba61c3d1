"""Remove an agent, and clear its name for another.

Each step can be repeated, so a command that was cut short is finished by running it again. What is
filed under the name, and what an agent that takes the name finds of it:

    grants                          revoked, for good
    NATS users, instances, trust    ended
    confirmations                   refused, unless they were used
    suspension, its own blocks      lifted; another agent that is blocked from the name stays so
    roster, probe, misses           empty
    approvals                       none, so each of its tools waits where policy asks for that
    A2A tasks and contexts          nobody's; a gateway tells the two apart by `reused_at`
    events, notices                 hidden, by `Enrolment.reused_at`
    budgets, quotas, rate limits    as spent, or else a removal would refill them
    all else in Redis               bound to its key or its labels, or only a hint
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Container
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg._client import check_reason
from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control, Effect
from capneg_ops.admin.instances import end_instances
from capneg_ops.admin.users import end_users
from capneg_schemas.documents import agent_name
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import Enrolment, Holds
from capneg_workers import (
    ACCESS,
    AGENTS,
    ANY,
    MAX_STALE_SECONDS,
    StreamReader,
    clear_names,
    stream_of,
)

USERS_NOT_ENDED: Final = "users_not_ended"

_WRITING_SECONDS: Final = 2
"""An enrolment is stored this soon after the second that it states."""


class Removal(NamedTuple):
    effect: Effect
    nats_is_told: bool
    has_all_users: bool
    """As in `Enrolment`."""


class _TrustEntry(Stored, frozen=True):
    agent: str


@change("agent.remove", "admin")
async def remove_agent(control: Control, agent: str, reason: str) -> Removal:
    """The hold lasts until the name is used again, so it also revokes a grant being issued. It
    comes first, so that the agent's guards hear of the revocations while they are connected."""
    effect = await control.hold(agent_name(agent, "agent"), None, check_reason(reason))
    held = await edit_enrolment(
        control, agent, lambda held: replace(held, removed_at=held.removed_at or int(time.time()))
    )
    is_told, _ = await asyncio.gather(_cut_off(control, [held]), asyncio.sleep(MAX_STALE_SECONDS))
    return Removal(effect, is_told, held.has_all_users)


def check_reusable(removed: Enrolment, public_key: str | None, *, force: bool) -> None:
    name = removed.name
    if public_key and public_key in (removed.public_key, *removed.earlier_keys):
        raise InvalidInput(f"{name} was removed with this key; give it a new one", code="key_ended")
    if not (removed.has_all_users or force):
        problem = (
            f"{name} was removed, but an older capneg may have rotated its key without recording "
            "the NATS user, which could still listen in on that name; if it was never rotated, or "
            f"those credentials are destroyed, use `capneg enroll {name} --force`"
        )
        raise InvalidInput(problem, code="already_enrolled")


async def free_names(control: Control, removed: list[Enrolment]) -> int:
    """Returns a Unix millisecond, by NATS's clock, after all that these agents did."""
    names = {each.name for each in removed}
    if not await _cut_off(control, removed):
        problem = (
            f"NATS has not yet ended the users of the removed {', '.join(sorted(names))}, which "
            "could listen in on the name; check that a `capneg controller` runs, and try again"
        )
        raise Unavailable(problem, code=USERS_NOT_ENDED)
    # The workers may not have followed the holds up, and those are about to go.
    for pair in (pair for name in names for pair in ((name, ANY), (ANY, name))):
        records = [record async for _, record in control.ledger.live_grants(*pair)]
        await control.ledger.revoke(records, "operator", "the agent was removed")
    freed_at = await clear_names(control.store, names)
    await control.registry.edit_holds(
        lambda held: Holds(tuple(hold for hold in held.holds if hold.agent not in names))
    )
    await asyncio.sleep(MAX_STALE_SECONDS)
    return freed_at


async def edit_enrolment(
    control: Control, name: str, edit: Callable[[Enrolment], Enrolment]
) -> Enrolment:
    """Only the time of its entry shows that an older capneg never rotated an agent, and a write
    destroys that. So it is noted first."""
    entry = await StreamReader(control.store, stream_of(AGENTS)).latest(f"$KV.{AGENTS}.{name}")
    if entry is None:
        raise InvalidInput(f"{name} is not enrolled", code="not_found")
    first = decode_stored(entry.data, Enrolment, name)
    is_untouched = abs(entry.time - first.enrolled_at) < _WRITING_SECONDS and not (
        first.earlier_keys or first.earlier_users or first.removed_at
    )

    def edited(held: Enrolment | None) -> Enrolment | None:
        if held == first and is_untouched:
            held = replace(first, has_all_users=True)
        return held and edit(held)

    return (await control.store.edit(AGENTS, name, Enrolment, edited))[0] or first


async def _cut_off(control: Control, removed: list[Enrolment]) -> bool:
    """Returns whether NATS has been told."""
    names = {each.name for each in removed}
    await _end_trust(control, names)
    users = (user for each in removed for user in (each.nats_user, *each.earlier_users) if user)
    endings = (end_instances(control, name) for name in names)
    told = await asyncio.gather(end_users(control.store, dict.fromkeys(users)), *endings)
    # Last, as it reads what a worker can damage.
    await control.confirmations.refuse_all_of(names, by=control.operator.name)
    return all(told)


async def _end_trust(control: Control, names: Container[str]) -> None:
    store, prefix = control.store, f"$KV.{ACCESS}."
    entries = StreamReader(store, stream_of(ACCESS)).read(f"{prefix}trust.*")
    for entry in [each async for each in entries if each.data]:
        with contextlib.suppress(InvalidInput):  # One that cannot be read admits nobody.
            if decode_stored(entry.data, _TrustEntry, entry.subject).agent in names:
                with store.reaching():
                    bucket = await store.jetstream.key_value(ACCESS)
                    await bucket.delete(entry.subject.removeprefix(prefix), last=entry.sequence)
    await store.sync(stream_of(ACCESS))
