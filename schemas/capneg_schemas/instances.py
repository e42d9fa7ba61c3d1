"""An instance is one process of an agent, with a key of its own and credentials that expire."""

from typing import Final

from capneg_schemas.encoding import Stored

LONGEST_CREDENTIALS: Final = 3600
"""In seconds."""


class Instance(Stored, frozen=True, kw_only=True):
    """`trust` names the entry that admitted it, and `subject` is its token's.

    With `only_provider`, a gateway holds it for a client: it can do nothing but hold grants of
    that provider's. `expires_at` is in Unix seconds.
    """

    agent: str
    id: str
    public_key: str
    nats_user: str
    trust: str
    subject: str
    expires_at: int
    only_provider: str | None = None
