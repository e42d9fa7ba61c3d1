"""An agent's side of the wire."""

from capneg._client.agent import Agent, connect
from capneg._client.grant import Grant

__all__ = ["Agent", "Grant", "connect"]
