"""Serve functions to the holders of grants.

`listener` hears callers, `execution` runs one call, `checks` holds it to its grant, and
`functions` reads signatures.
"""

from capneg._client.replica.functions import describe, read_functions
from capneg._client.replica.listener import Replica

__all__ = ["Replica", "describe", "read_functions"]
