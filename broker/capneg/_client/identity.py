"""The credentials that all of an agent's connections share."""

from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.signing import PublicKey


class Identity:
    """Any thread may read it. An instance's is renewed on the upkeep thread."""

    def __init__(self, credentials: AgentCredentials) -> None:
        self.renew(credentials)

    def renew(self, credentials: AgentCredentials) -> None:
        self.credentials = credentials
        self.broker_keys = [PublicKey(text) for text in credentials.broker.keys]
        self.is_doubted = False
        """Whether a reply has since come by another key, which may be the broker's newest."""
