# SHIM
# ruff: noqa
from capneg_schemas.wire import Phase as Phase
from capneg_schemas.wire import Step as Step
from capneg_schemas.wire import TRANSITIONS as TRANSITIONS
from capneg_schemas.wire import AWAITED as AWAITED
from capneg_schemas.records import Side as Side

__all__ = ["Phase", "Step", "TRANSITIONS", "AWAITED", "Side"]
