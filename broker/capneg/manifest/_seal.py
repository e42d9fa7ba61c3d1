"""What a key adds to a binding.

The tag on its id is the format's own, and covers only two ids. Our MAC covers the whole binding.
It lies in the BIND payload, the one place where older programs keep what they do not know. The
id's stem is marked as well, so that a binding whose MAC was removed cannot pass for one of theirs.
"""

import hashlib
import os
from typing import Final

from capneg.manifest._record import BIND, NegotiationRecord
from capneg.manifest._signing import SIG_PREFIX, same_secret, sign_payload, utf8

MAC_MEMBER: Final = "binding_mac"

_MAC_VERSION: Final = "v1"
_PREFIX: Final = "bind-"
_STEM_LENGTH: Final = len(_PREFIX) + 12
_MARK_LENGTH: Final = 8


def random_id() -> str:
    return os.urandom(6).hex()


def new_binding_id(negotiation_id: str, secret_key: str) -> str:
    stem = _PREFIX + random_id()
    if not secret_key:
        return stem
    return _tagged(_marked(stem, negotiation_id, secret_key), negotiation_id, secret_key)


def has_tag(record: NegotiationRecord) -> bool:
    return len(record.binding_id) > _STEM_LENGTH


def tag_matches(record: NegotiationRecord, secret_key: str) -> bool:
    expected = _tagged(record.binding_id[:_STEM_LENGTH], record.negotiation_id, secret_key)
    return record.binding_id.isascii() and same_secret(record.binding_id, expected)


def was_made_with_mac(record: NegotiationRecord, secret_key: str) -> bool:
    stem = record.binding_id[:_STEM_LENGTH]
    return same_secret(stem, _marked(stem, record.negotiation_id, secret_key))


def binding_mac(record: NegotiationRecord, secret_key: str) -> str:
    data = record.to_dict()
    covered = ("negotiation_id", "parent_id", "subagent_id", "manifest", "agreed_scope")
    binding = {name: data[name] for name in (*covered, "binding_id", "binding_expires_at")}
    binding["bound_at"] = bound_at(record)
    # No manifest has this member, so neither signature can stand in for the other.
    signed = {f"capneg-binding-{_MAC_VERSION}": binding}
    return f"{_MAC_VERSION}:{sign_payload(signed, secret_key)}"


def bound_at(record: NegotiationRecord) -> int:
    return next(message.ts for message in record.messages if message.kind == BIND)


def _tagged(stem: str, negotiation_id: str, secret_key: str) -> str:
    text = utf8(f"{stem}:{secret_key}:{negotiation_id}", "an id or the key")
    return f"{stem}-{hashlib.sha256(text).hexdigest()[:8]}"


def _marked(stem: str, negotiation_id: str, secret_key: str) -> str:
    opening = stem[: _STEM_LENGTH - _MARK_LENGTH]
    mark = sign_payload({"capneg-binding-mark": [opening, negotiation_id]}, secret_key)
    return opening + mark.removeprefix(SIG_PREFIX)[:_MARK_LENGTH]
