# SHIM
# ruff: noqa
from capneg._readers import HANDSHAKE_REVISIONS as HANDSHAKE_REVISIONS
from capneg._readers import STATELESS_REVISION as STATELESS_REVISION
from capneg._readers import OLDEST_REVISION as OLDEST_REVISION
from capneg._readers import META as META
from capneg._readers import ServerDescription as Server
from capneg._readers import features_of as features_of
from capneg._readers import describe_error as describe_error

__all__ = [
    "HANDSHAKE_REVISIONS",
    "STATELESS_REVISION",
    "OLDEST_REVISION",
    "META",
    "Server",
    "features_of",
    "describe_error",
]
