# SHIM
# ruff: noqa
from capneg_ops.jetstream import on_stream as on_stream
from capneg_ops.jetstream import stream_names as stream_names

__all__ = ["on_stream", "stream_names"]
