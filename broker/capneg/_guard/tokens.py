# SHIM
# ruff: noqa
from capneg._client import Jws as Jws
from capneg._client import unverified_claims as unverified_claims
from capneg._client import verified_claims as verified_claims

__all__ = ["Jws", "unverified_claims", "verified_claims"]
