# SHIM
# ruff: noqa
from capneg_workers import check_redis_url as check_redis_url
from capneg_workers.store.redis import open_redis as open_redis

__all__ = ["check_redis_url", "open_redis"]
