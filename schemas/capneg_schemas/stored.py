# SHIM
# ruff: noqa
from capneg_schemas.encoding import FORMAT as FORMAT
from capneg_schemas.encoding import Stored as Stored
from capneg_schemas.encoding import decode_stored as decode_stored

__all__ = ["FORMAT", "Stored", "decode_stored"]
