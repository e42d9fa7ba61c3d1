"""Where NATS has an operator of its own, a person revokes the ended users, and says so."""

import time

from msgspec.structs import replace

from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control
from capneg_ops.admin.users import ended_users, note_end
from capneg_schemas.errors import InvalidInput


async def waiting_users(control: Control) -> list[str]:
    """Those whose end has come, and that NATS may still admit."""
    now = time.time()
    return [
        user
        for user, ended in (await ended_users(control.store)).items()
        if ended.at <= now < (ended.expires_at or now + 1) and not ended.is_refused
    ]


@change("user.end", "admin")
async def confirm_ended(control: Control, users: list[str]) -> None:
    ended, now = await ended_users(control.store), time.time()
    if strays := [user for user in users if user not in ended or ended[user].at > now]:
        problem = f"{strays[0]!r} does not wait to be ended; `capneg cutoff list` shows who does"
        raise InvalidInput(problem, code="not_found")
    for user in users:
        await note_end(control.store, user, replace(ended[user], is_refused=True))
