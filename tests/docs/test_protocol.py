"""The examples of docs/protocol.md."""

import json
import re

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from capneg_schemas.signing import PrivateKey, PublicKey
from capneg_schemas.wire import SIGNED_KINDS
from tests.support.documents import needing
from tests.support.manual import blocks_of
from tests.support.processes import ROOT
from tests.support.wire import decode, mac_keys, with_mac

PAGE = ROOT / "docs" / "protocol.md"


def shown(language):
    return next(block.text for block in blocks_of(PAGE) if block.language == language)


def test_the_worked_mac_is_what_both_independent_code_and_ours_give():
    values = json.loads(shown("json"))
    seed, broker = values["agent_seed"], values["broker_key"]
    frame = f"{values['mac']}\n{values['body']}".encode()
    keys = mac_keys(Ed25519PrivateKey.from_private_bytes(decode(seed)), broker)
    assert keys == (decode(values["message_key"]), decode(values["reply_key"]))
    assert with_mac(keys[0], values["body"].encode()) == frame
    assert PrivateKey(seed).mac_keys("agent", PublicKey(broker)).message.has_made(frame)


def test_the_page_lists_the_kinds_that_are_always_signed():
    listed = re.search(r"are always signed:(.*?)\.", PAGE.read_text(), re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", listed)) == SIGNED_KINDS


async def test_the_verifier_accepts_only_the_holder(planner, coder):
    names = {}
    exec(shown("python"), names)
    grant = await planner.negotiate(coder.name, needing(planner))
    arguments, broker = (grant.token, await coder.jwks()), {"issuer": coder.issuer}
    agreed = names["verify"](*arguments, **broker, provider=coder.name, caller=planner.name)
    assert agreed["tools"] == ["read_file"]
    with pytest.raises(jwt.InvalidTokenError):
        names["verify"](*arguments, **broker, provider=coder.name, caller="another")
