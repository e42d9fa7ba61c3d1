"""The NATS users that have been cut off. The controller tells NATS of them."""

from collections.abc import Mapping

from capneg_workers import Store


async def end_users(store: Store, users: Mapping[str, int | None], *, at: int = 0) -> bool:
    """End them at that Unix second, or now. Each is a public key, and when its JWT expires.

    Returns whether NATS has been told.
    """
    return False
