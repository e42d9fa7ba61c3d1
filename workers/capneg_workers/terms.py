# SHIM
# ruff: noqa
from capneg_workers import DRAIN_SECONDS as DRAIN_SECONDS
from capneg_workers import JWKS_PATH as JWKS_PATH
from capneg_workers import METRICS_PATH as METRICS_PATH
from capneg_workers import ensure_policy as ensure_policy

__all__ = ["DRAIN_SECONDS", "JWKS_PATH", "METRICS_PATH", "ensure_policy"]
