"""nats-py as it comes, for the baselines and the load generator."""

import base64

import nats
import nkeys
from nats.aio.client import Client

from capneg_schemas.credentials import BusAccess


async def connect(access: BusAccess) -> Client:
    key = nkeys.from_seed(bytearray(access.seed.encode()))
    return await nats.connect(
        access.url,
        user_jwt_cb=access.jwt.encode,
        signature_cb=lambda nonce: base64.b64encode(key.sign(nonce.encode())),
    )
