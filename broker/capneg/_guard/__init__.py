"""Check each call against its grant, at once and with no network."""

from capneg._guard.guard import DEFAULT_MAX_SILENCE, Guard
from capneg._guard.tokens import Clearance

__all__ = ["DEFAULT_MAX_SILENCE", "Clearance", "Guard"]
