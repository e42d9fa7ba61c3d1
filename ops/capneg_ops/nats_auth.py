# SHIM
# ruff: noqa
from capneg_ops.admin.nats_auth import agent_permissions as agent_permissions
from capneg_ops.admin.nats_auth import new_seed as new_seed
from capneg_ops.admin.nats_auth import new_user as new_user

__all__ = ["agent_permissions", "new_seed", "new_user"]
