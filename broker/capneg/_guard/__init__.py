"""Check each call against its grant, at once and with no network."""

from typing import TYPE_CHECKING

from capneg._lazy import exports

if TYPE_CHECKING:
    from capneg._guard.guard import DEFAULT_MAX_SILENCE, Guard
    from capneg._guard.tokens import Clearance
else:
    # Reading a token must not load the network stack.
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._guard.guard": ["DEFAULT_MAX_SILENCE", "Guard"],
            "capneg._guard.tokens": ["Clearance"],
        },
    )

__all__ = ["DEFAULT_MAX_SILENCE", "Clearance", "Guard"]
