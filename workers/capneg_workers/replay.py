# SHIM
# ruff: noqa
from capneg_workers import NoDecision as NoDecision
from capneg_workers import NotReplayable as NotReplayable
from capneg_workers import Replayed as Replayed
from capneg_workers import Replayer as Replayer
from capneg_workers import circumstances_of as circumstances_of

__all__ = ["NoDecision", "NotReplayable", "Replayed", "Replayer", "circumstances_of"]
