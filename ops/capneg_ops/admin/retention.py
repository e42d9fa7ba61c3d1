"""Change how much of the audit is kept."""

from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control
from capneg_ops.audit.retention import set_retention


@change("audit.retention", "admin")
async def change_retention(
    control: Control, keep: int | None, size: int | None, *, force: bool
) -> None:
    await set_retention(control.store, control.credentials, keep, size, force=force)
