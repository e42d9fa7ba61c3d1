"""What a workload posts to the join route, to trade a token for an instance's credentials."""

from typing import Final

from msgspec import Struct

MAX_JOIN_BYTES: Final = 64 << 10


class Join(Struct, frozen=True):
    """Each proof is an Ed25519 signature of `statement`, in base64url.

    Without them, any workload could name another's key or NATS user as its own, and so end it.
    """

    token: str
    public_key: str
    nats_user: str
    key_proof: str
    nats_proof: str

    def __repr__(self) -> str:
        return f"<Join {self.public_key}>"


def statement(token: str, public_key: str, nats_user: str) -> bytes:
    return f"capneg.v1.join\n{public_key}\n{nats_user}\n{token}".encode()
