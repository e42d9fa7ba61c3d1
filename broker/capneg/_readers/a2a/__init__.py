"""A2A Agent Cards, from 0.1 to 1.0, as descriptors."""

from typing import TYPE_CHECKING, Any

from capneg._readers.a2a.card import read_card
from capneg._readers.foreign import Origin

if TYPE_CHECKING:
    from capneg._readers.providers import Keys


def describe_card(card: dict[str, Any], origin: Origin, keys: "Keys | None") -> dict[str, Any]:
    """A descriptor's fields. With keys, they hold only what one of those keys signed."""
    if keys is not None:
        # Only verifying needs the cryptographic libraries, which are slow to import.
        from capneg._readers.a2a.verified import read_verified

        return read_verified(card, origin, keys)
    if card.get("signatures") or card.get("signature"):
        origin.warn("is signed, but the signature was not verified; give the key with --keys")
    return read_card(card, origin)
