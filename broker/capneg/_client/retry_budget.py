# SHIM
# ruff: noqa
from capneg._client.retry import RetryBudget as RetryBudget

__all__ = ["RetryBudget"]
