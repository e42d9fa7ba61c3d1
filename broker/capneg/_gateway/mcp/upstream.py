# SHIM
# ruff: noqa
from capneg._upstream import CommandUpstream as Command
from capneg._upstream import McpUpstream as Upstream

__all__ = ["Command", "Upstream"]
