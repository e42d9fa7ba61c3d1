# SHIM
# ruff: noqa
from capneg_schemas.documents import MAX_DOCUMENT_SIZE as MAX_DOCUMENT_SIZE
from capneg_schemas.documents.conversion import Check as Check
from capneg_schemas.documents import Prepare as Prepare
from capneg_schemas.documents.conversion import Weigh as Weigh
from capneg_schemas.documents import convert as convert

__all__ = ["MAX_DOCUMENT_SIZE", "Check", "Prepare", "Weigh", "convert"]
