# SHIM
# ruff: noqa
from capneg_workers import ANY as ANY
from capneg_workers import Ledger as Ledger
from capneg_workers import RecordDecoder as Sieve
from capneg_workers import as_record as as_record
from capneg_workers import as_revocation as as_revocation
from capneg_workers import asker_of as asker_of
from capneg_workers import decisions_of as decisions_of
from capneg_workers import revocations_of as revocations_of
from capneg_workers import subject_of as subject_of

__all__ = [
    "ANY",
    "Ledger",
    "Sieve",
    "as_record",
    "as_revocation",
    "asker_of",
    "decisions_of",
    "revocations_of",
    "subject_of",
]
