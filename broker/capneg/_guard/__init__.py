# SHIM
# ruff: noqa
# Lazy, since the hook imports `capneg._guard.tokens` and must not load the network stack.
import typing

import capneg._lazy

if typing.TYPE_CHECKING:
    from capneg._client import Guard as Guard
else:
    __getattr__, __dir__ = capneg._lazy.exports(__name__, {"capneg._client": ["Guard"]})

__all__ = ["Guard"]
