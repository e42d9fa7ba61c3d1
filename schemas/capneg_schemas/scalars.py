# SHIM
# ruff: noqa
from capneg_schemas.documents import MAX_TEXT_LENGTH as MAX_TEXT_LENGTH
from capneg_schemas.documents import MAX_NUMBER as MAX_NUMBER
from capneg_schemas.documents import to_text as to_text
from capneg_schemas.documents.conversion import to_number as to_number
from capneg_schemas.documents.conversion import to_whole_number as to_whole_number
from capneg_schemas.documents.conversion import to_truth as to_truth
from capneg_schemas.documents.conversion import describe as describe

__all__ = [
    "MAX_TEXT_LENGTH",
    "MAX_NUMBER",
    "to_text",
    "to_number",
    "to_whole_number",
    "to_truth",
    "describe",
]
