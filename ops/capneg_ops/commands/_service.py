# SHIM
# ruff: noqa
from capneg_ops.process import on_stop_signal as on_stop_signal
from capneg_ops.process import start_logging as start_logging
from capneg_ops.process import until_stopped as until_stopped

__all__ = ["on_stop_signal", "start_logging", "until_stopped"]
