"""Serve functions to the holders of grants.

`listener` hears callers, `execution` runs one call, `checks` holds it to its grant, and
`functions` reads signatures.
"""

from capneg._client.replica.functions import Functions, account_for_text, describe, read_functions
from capneg._client.replica.listener import Replica, Settings

__all__ = ["Functions", "Replica", "Settings", "account_for_text", "describe", "read_functions"]
