"""NATS users, seen from a raw client."""

import contextlib

from capneg._nats import Bus
from capneg_ops.admin import nats_auth
from capneg_schemas.errors import InvalidInput


def new_user(operator):
    """Its public key, and its access."""
    permissions, url = nats_auth.agent_permissions("somebody"), operator.store.url
    access = nats_auth.new_user(
        operator.account_key, "somebody", permissions, url, operator.store.ca, operator.account
    )
    return nats_auth.public_key(access.seed), access


@contextlib.asynccontextmanager
async def connected(access, inbox="unused"):
    bus = Bus()
    await bus.open(access, name="test", inbox=inbox)
    try:
        yield bus
    finally:
        await bus.shut()


async def is_refused(access):
    try:
        async with connected(access):
            return False
    except InvalidInput as error:
        return error.code == "unauthenticated"
