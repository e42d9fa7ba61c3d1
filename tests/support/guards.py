"""Ask a guard about a grant, as its holder."""

import capneg
from tests.support.waiting import eventually


def verdict(guard, grant, **call):
    """The code of the denial, or "allowed"."""
    try:
        guard.check(grant.token, **({"caller": grant.holder} | (call or {"tool": "read_file"})))
    except capneg.Denied as refusal:
        return refusal.code
    return "allowed"


async def denial(guard, grant, code="revoked", **call):
    await eventually(lambda: verdict(guard, grant, **call) == code)
