# SHIM
# ruff: noqa
from capneg_schemas.encoding import UNREADABLE as UNREADABLE
from capneg_schemas.encoding import Canonical as Canonical
from capneg_schemas.encoding import encode as encode
from capneg_schemas.encoding import plain as plain
from capneg_schemas.encoding import digest as digest
from capneg_schemas.encoding import canonical as canonical
from capneg._readers import read_document as read_document
from capneg._readers.json_text import parse_json as parse_json

__all__ = [
    "UNREADABLE",
    "Canonical",
    "encode",
    "plain",
    "digest",
    "canonical",
    "read_document",
    "parse_json",
]
