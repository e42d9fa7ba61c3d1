# SHIM
# ruff: noqa
from capneg._readers import MAX_TOOLS as MAX_TOOLS
from capneg._readers import tool_digest as tool_digest
from capneg._readers import tool_digests as tool_digests

__all__ = ["MAX_TOOLS", "tool_digest", "tool_digests"]
