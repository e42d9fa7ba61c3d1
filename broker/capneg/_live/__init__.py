# SHIM
# ruff: noqa
from capneg._upstream import describe_command as describe_command
from capneg._upstream import describe_url as describe_url

__all__ = ["describe_command", "describe_url"]
