"""An instance is one process of an agent, with a key of its own and credentials that expire.

Its address is `AGENT~ID`, which is one token of a NATS subject. The address of whoever has the
agent's enrolled key is the agent's name.
"""

import hashlib
import re
from typing import Final

from capneg_schemas.documents import agent_name
from capneg_schemas.encoding import Stored
from capneg_schemas.errors import InvalidInput

LONGEST_CREDENTIALS: Final = 3600
"""In seconds."""
MAX_INSTANCES: Final = 7000
"""Of one agent, with credentials that have not expired. NATS can revoke about 10,000 users."""
INSTANCE_ID: Final = "[0-9a-f]{20}"


class Instance(Stored, frozen=True, kw_only=True):
    """`trust` names the entry that admitted it, and `subject` and `issuer` are its token's.

    With `only_provider`, a gateway holds it for a client: it can do nothing but hold grants of
    that provider's. The times are Unix seconds, and `ended_at` is when it was cut off.
    """

    agent: str
    id: str
    public_key: str
    nats_user: str
    trust: str
    subject: str
    expires_at: int
    only_provider: str | None = None
    joined_at: int = 0
    ended_at: int | None = None
    issuer: str = ""
    token_expires_at: int = 0
    """The latest `exp` of the tokens that a gateway has shown for it."""

    @property
    def address(self) -> str:
        return address_of(self.agent, self.id)

    def is_live(self, now: float) -> bool:
        return self.ended_at is None and now < self.expires_at


def instance_id(public_key: str) -> str:
    return hashlib.sha256(public_key.encode()).hexdigest()[:20]


def address_of(agent: str, instance: str | None) -> str:
    return f"{agent}~{instance}" if instance else agent


def split_address(address: str) -> tuple[str, str | None]:
    """The agent, and the instance if it names one."""
    agent, tilde, instance = address.partition("~")
    return agent, instance if tilde else None


def checked_address(value: object, field: str) -> tuple[str, str | None]:
    """`split_address`, for input."""
    agent, instance = split_address(value) if isinstance(value, str) else (value, None)
    if instance is not None and not re.fullmatch(INSTANCE_ID, instance):
        raise InvalidInput("must have an instance's 20 hexadecimal digits after `~`", field=field)
    return agent_name(agent, field), instance
