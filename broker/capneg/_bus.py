# SHIM
# ruff: noqa
from capneg._nats import Bus as Bus
from capneg._nats import check_url as check_url

__all__ = ["Bus", "check_url"]
