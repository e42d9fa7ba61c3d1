"""Replace an agent's key, with no harm to the grants that the old one signed."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from capneg._files import write_json
from capneg._readers import read_credentials
from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control
from capneg_ops.admin.enrolment import (
    Issued,
    PublicHalf,
    after_failure,
    draft_credentials,
    enrolled,
    issue,
    save_draft,
)
from capneg_ops.admin.removal import edit_enrolment
from capneg_ops.admin.users import end_users
from capneg_schemas.credentials import (
    AgentCredentials,
)
from capneg_schemas.documents import MAX_DURATION
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.records import Enrolment
from capneg_workers import MAX_STALE_SECONDS, Probes

_EARLIER_KEYS_KEPT: Final = 4


async def rotate_agent(
    control: Control, name: str, path: Path, grace: int, public_key: str | None
) -> bool:
    """Its earlier keys and NATS users go on working for `grace` seconds at most.

    Returns whether NATS refuses those users already.
    """
    await enrolled(control, name)
    draft = draft_credentials(name, public_key)
    await asyncio.to_thread(path.parent.mkdir, mode=0o700, parents=True, exist_ok=True)
    pending = save_draft(draft, path.parent)
    try:
        issued, is_told = await replace_agent_key(control, PublicHalf.of(draft), grace)
    except Error as error:
        raise after_failure(error, [pending]) from None
    credentials = issued.completing(draft)
    write_json(path, replace(credentials, earlier_keys=_keys_in(path, credentials)))
    pending.unlink()
    return is_told


@change("agent.rotate", "admin")
async def replace_agent_key(control: Control, agent: PublicHalf, grace: int) -> tuple[Issued, bool]:
    agent.check()
    if not 0 <= grace <= MAX_DURATION:
        raise InvalidInput(f"must be from 0 to {MAX_DURATION} seconds", field="grace")
    name, store, now = agent.name, control.store, int(time.time())
    # A user is forgotten only when its end is surely stored: a rotation may have been cut short.
    users = (await enrolled(control, name)).earlier_users
    if over := [user for user, end in users.items() if end <= now]:
        await end_users(store, dict.fromkeys(over))

    def within_grace(ends: dict[str, int], latest: str | None) -> dict[str, int]:
        ends = ends | ({latest: now + grace} if latest else {})
        return {each: min(end, now + grace) for each, end in ends.items()}

    def rotated(held: Enrolment) -> Enrolment:
        if held.removed_at is not None:
            raise InvalidInput(f"{name} was removed", code="not_found")
        if held.nats_user == agent.nats_user:
            return held
        keys = within_grace(held.earlier_keys, held.public_key)
        users = within_grace(held.earlier_users, held.nats_user)
        return replace(
            held,
            public_key=agent.public_key,
            nats_user=agent.nats_user,
            earlier_keys={key: end for key, end in keys.items() if end > now},
            earlier_users={user: end for user, end in users.items() if user not in over},
        )

    earlier = (await edit_enrolment(control, name, rotated)).earlier_users
    await Probes(store, control.registry).note_rotation(name)
    endings = (end_users(store, {user: None}, at=end) for user, end in earlier.items())
    _, *are_told = await asyncio.gather(asyncio.sleep(MAX_STALE_SECONDS), *endings)
    return await issue(control, {name: agent.nats_user}), all(are_told)


async def reissue_agent(control: Control, name: str, path: Path) -> None:
    """Give its credentials today's NATS permissions, or complete those of a command that failed."""
    enrolment, old = await enrolled(control, name), read_credentials(path, AgentCredentials)
    # By the NATS user's secret, as anyone could write a file with the agent's name and public key.
    if old.name != name or PublicHalf.of(old).nats_user != enrolment.nats_user:
        raise InvalidInput(f"is not {name}'s current credentials", source=str(path))
    issued = await reissue_user(control, name)
    if old.bus.url:
        issued = replace(issued, url=old.bus.url, ca=old.bus.ca, broker=old.broker)
    write_json(path, issued.completing(old))


@change("agent.reissue", "admin")
async def reissue_user(control: Control, agent: str) -> Issued:
    """Nothing in the store changes, and the JWT is of no use without the user's seed."""
    if not (user := (await enrolled(control, agent)).nats_user):
        raise InvalidInput(f"{agent} has no credentials: its instances join", code="not_found")
    return await issue(control, {agent: user})


def _keys_in(path: Path, successor: AgentCredentials) -> tuple[str, ...]:
    """The private keys of the credentials being replaced. Live grants are bound to them."""
    with contextlib.suppress(InvalidInput):
        old = read_credentials(path, AgentCredentials)
        if (old.name, old.broker.issuer) == (successor.name, successor.broker.issuer):
            return tuple(filter(None, (old.private_key, *old.earlier_keys)))[:_EARLIER_KEYS_KEPT]
    return ()
