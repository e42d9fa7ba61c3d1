"""What the broker keeps for the gateways, as a second client sees it on the wire."""

import asyncio
import secrets

import pytest

from capneg_schemas.encoding import encode
from capneg_schemas.wire import OWNERSHIP_SECONDS
from tests.conftest import POLICY
from tests.support.documents import needing, offering
from tests.support.stack import running_stack
from tests.support.wire import wire_agent

BUCKET = "capneg-owners"


async def with_grant(wire):
    await wire.send(wire.message("advertise", generation=1, descriptor=offering(wire, "read_file")))
    assert (await wire.send_until_decided(wire.negotiation(wire.name, needing(wire))))["token"]
    return wire


def claim(wire, holder, *keys, **more):
    ids = [{"key": key, "kind": "task", **more} for key in keys]
    return wire.send(wire.message("claim", holder=holder, ids=ids))


async def owner_of(wire, key):
    (owner,) = (await wire.send(wire.message("look_up", keys=[key])))["owners"]
    return owner


async def test_of_claims_at_once_at_most_one_holder_wins_and_only_at_its_provider(stack, wire):
    await with_grant(wire)
    contested, own = secrets.token_hex(16), secrets.token_hex(16)
    replies = await asyncio.gather(*(claim(wire, holder, contested) for holder in "abcd"))
    assert sum(reply["owners"][0]["holder"] is not None for reply in replies) == 1
    assert (await owner_of(wire, contested))["holder"] is None
    for _ in range(2):
        assert (await claim(wire, "e", own))["owners"][0]["holder"] == "e"
    assert (await wire.send(wire.message("count_tasks", holder="e")))["count"] == 1
    (name,) = await stack.enrol("planner")
    async with wire_agent(stack.creds(name)) as stranger:
        assert await owner_of(stranger, own) is None
        assert "tasks" in (await claim(stranger, "f", own))["message"]
    with stack.redis() as redis:
        assert not [key for key in redis.scan_iter() if own.encode() in key]


async def test_an_owner_that_is_claimed_again_is_kept_for_longer(stack, wire):
    await with_grant(wire)
    key = secrets.token_hex(16)
    async with stack.store() as store:
        bucket = await store.jetstream.key_value(BUCKET)
        assert (await bucket.status()).ttl == OWNERSHIP_SECONDS
        old = {"format": 1, "owner": {"holder": "a", "time": 1, "alias": "chat"}}
        await bucket.put(f"{wire.name}.{key}", encode(old))
    await claim(wire, "a", key)
    owner = await owner_of(wire, key)
    assert (owner["time"] > 1, owner["alias"]) == (True, "chat")


@pytest.mark.environment
async def test_a_holder_that_floods_is_refused_and_costs_no_other_anything(stack, wire):
    rule = {"name": "small", "match": {"provider": wire.name}, "storage_quota": "1MiB"}
    await asyncio.to_thread(stack.set_policy, {"rules": [*POLICY["rules"], rule]})
    await with_grant(wire)
    await claim(wire, "modest", kept := secrets.token_hex(16))
    for _ in range(500):
        keys = (secrets.token_hex(16) for _ in range(16))
        reply = await claim(wire, "greedy", *keys, kind="context", alias="x" * 512)
        if reply["type"] == "failed":
            break
    assert reply["code"] == "rate_limited"
    assert (await owner_of(wire, kept))["holder"] == "modest"
    # That a task runs is no charge on the quota for beginning tasks.
    running = {"type": "work", "holder": "greedy", "task": "t" * 20_000, "terms": kept, "time": 1}
    assert (await wire.send(wire.message("save_work", key=kept, entry=running)))["type"] == "done"
    assert (await claim(wire, "modest", secrets.token_hex(16)))["type"] == "owners"


@pytest.mark.environment
async def test_webhooks_are_listed_in_pages_and_so_is_their_deletion(wire):
    await with_grant(wire)
    hook = {"type": "work", "holder": "a", "task": "t", "terms": "0" * 32, "time": 1}
    hook["webhook"] = {"name": None, "url": "0" * 32}
    keys = [secrets.token_hex(16) for _ in range(300)]
    for key in keys:
        await wire.send(wire.message("save_work", key=key, entry=hook))

    def after(page):
        return wire.send(wire.message("list_work", after=page["after"], epoch=page["epoch"]))

    first = await after({"after": 0, "epoch": 0})
    second = await after(first)
    assert (first["more"], second["more"]) == (True, False)
    assert first["entries"] | second["entries"] == dict.fromkeys(keys, hook)
    await wire.send(wire.message("save_work", key=keys[0], entry=None))
    assert (await after(second))["entries"] == {keys[0]: None}
    assert (await after(second | {"epoch": 5}))["more"]


@pytest.mark.environment
async def test_a_restore_brings_back_the_owners_of_its_backup(tmp_path):
    """On a stack of its own, since a restore voids grants and suspends budgets."""
    backup = tmp_path / "backup.zip"
    with running_stack(tmp_path) as stack:
        (name,) = await stack.enrol("planner")
        async with wire_agent(stack.creds(name)) as wire:
            await with_grant(wire)
            await claim(wire, "a", kept := secrets.token_hex(16))
            await asyncio.to_thread(stack.command, "store", "backup", backup)
            await claim(wire, "a", lost := secrets.token_hex(16))
            await asyncio.to_thread(stack.restore, backup)
            reply = await wire.send_until_decided(wire.message("look_up", keys=[kept, lost]))
    assert [owner and owner["holder"] for owner in reply["owners"]] == ["a", None]
