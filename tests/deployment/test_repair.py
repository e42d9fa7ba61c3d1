"""Entries that hold JetStream's own answer stop neither `up` nor a rotation, and are repaired."""

import json
from unittest import mock

import pytest

import capneg
from capneg_ops.admin.control import Control
from capneg_ops.admin.instance_ends import Bar
from capneg_ops.admin.operators import list_operators
from capneg_ops.admin.users import ended_users
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import Approved, Enrolment, Hold, Holds, Roster
from capneg_workers import (
    ACCESS,
    AGENTS,
    APPROVALS,
    BUDGETS,
    CONFIG,
    GAPS,
    OWNERS,
    ROSTERS,
    WORKERS_BUCKETS,
    Gaps,
    Registry,
)
from tests.deployment.servers import HOST, agree
from tests.support.documents import offering
from tests.support.stack import OPEN_POLICY, running_stack

pytestmark = pytest.mark.environment

SETTINGS = ("policy", "holds", "keys", "key-history", "epochs", "budget-gaps", "partitions", "x")


async def damage(store, bucket, *keys, data=b'{"seq": 2}'):
    """More often than the bucket keeps values."""
    for key in keys * 17:
        await store.jetstream.publish(f"$KV.{bucket}.{key}", data)


async def test_a_rotation_under_up_repairs_all_from_the_recorded_changes(tmp_path):
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1") as stack:
        names = planner, coder, held, gone = await stack.enrol("planner", "coder", "held", "gone")
        stack.command("label", coder, "team=a")
        stack.command("rotate", "agent", coder, "--grace", "0")
        stack.command("revoke", "--agent", held)
        stack.command("revoke", "--agent", planner)
        stack.command("lift", planner)
        stack.command("remove", gone)
        stack.command("operator", "add", "ci", "--role", "admin")

        async def state():
            async with stack.store() as store:
                registry = Registry(store)
                members = [await registry.member(name) for name in names]
                holds = {(each.agent, each.provider) for each in (await registry.holds()).holds}
                facts = [each and (each.key_text, each.labels) for each in members]
                return (await registry.policy()).digest, facts, holds

        before = await state()
        async with stack.store() as store:
            await damage(store, ACCESS, "operator.ci", "trust.ci")
            await damage(store, AGENTS, planner, held, gone, "no.name")
            await damage(store, AGENTS, coder, data=b"")
            await damage(store, CONFIG, *SETTINGS)
        done = json.loads(stack.command("rotate", "worker", "--json").stdout)
        assert (done["suspect"], done["stale_agents"]) == ([], [])
        assert await state() == before
        async with stack.store() as store:
            assert await list_operators(store) == []
        async with stack.connect(planner, timeout=30) as one, stack.connect(coder) as other:
            await other.advertise(offering(other, "read_file", "search", "bash"))
            await agree(one, other)
        stack.command("operator", "add", "ci", "--role", "admin", "--out", tmp_path / "new")
        found = json.loads(stack.command("audit", "verify", "--json", code=1).stdout)
        assert {each["kind"] for each in found["problems"]} == {"gap"}


@pytest.mark.parametrize("data", [b"", b'{"seq": 2}'])
async def test_up_starts_and_grants_nothing_while_no_policy_is_known(tmp_path, data):
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1") as stack:
        (name,) = await stack.enrol("solo")
        async with stack.store() as store:
            # As in a store that is older than the log of changes.
            await store.jetstream.delete_stream("capneg-changes")
            await damage(store, CONFIG, "policy", data=data)
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1") as stack:
        assert "nothing is granted until" in stack.log.read_text()
        async with stack.connect(name, timeout=2) as agent:
            with pytest.raises(capneg.Error):
                await agent.advertise(offering(agent, "read_file"))
        stack.set_policy(OPEN_POLICY)
        async with stack.connect(name, timeout=30) as agent:
            await agent.advertise(offering(agent, "read_file", "search", "bash"))
            await agree(agent, agent)


async def test_what_is_older_than_the_recorded_changes_fails_closed(site):
    (port,) = site.ports(1)
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:1")
    site.nats(port)
    async with site.stack.store() as store:
        for name in ("held", "lost"):
            await store.put(AGENTS, name, Enrolment(name, "", {}, "", 1))
        await store.put(CONFIG, "holds", Holds((Hold("held", None, "", 1),)))
        await site.stack.enrol("new")
        await damage(store, CONFIG, "holds")
        await damage(store, AGENTS, "lost")
        assert len(site.json("rotate", "archiver")["suspect"]) == 2
        assert [each.agent for each in (await Registry(store).holds()).holds] == ["held"]
        assert await Registry(store).member("lost") is None


def bare_store(site):
    (port,) = site.ports(1)
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:1")
    return site.nats(port)


async def test_every_bucket_is_repaired_to_what_allows_least(site):
    bare_store(site)
    stack = site.stack
    (gone,) = await stack.enrol("gone")
    async with stack.store() as store:
        await damage(store, ROSTERS, gone, "x")
        stack.command("remove", gone)
        assert (await Registry(store).enrolment(gone)).nats_user in await ended_users(store)
        assert [each["state"] for each in site.json("agents")] == ["removed"]
        await damage(store, ACCESS, "bar.x")
        for bucket in WORKERS_BUCKETS:
            await damage(store, bucket, "x")
        await damage(store, BUDGETS, "a.b.c")
        assert len(site.json("rotate", "archiver")["suspect"]) == len(WORKERS_BUCKETS) + 2
        bar, _ = await store.load(ACCESS, "bar.x", Bar)
        assert bar.token_expires_at > bar.time > 0
        assert (await store.load(APPROVALS, "x", Approved))[0] == Approved({})
        assert (await store.load(ROSTERS, "x", Roster))[0] == Roster()
        assert (await store.load(CONFIG, GAPS, Gaps))[0].lost
        assert await store.get(OWNERS, "x")
        stack.command("budgets")


async def test_a_hold_that_fails_after_its_write_outlasts_a_repair(site):
    bare_store(site)
    (name,) = await site.stack.enrol("held")
    async with site.stack.store() as store:
        control = Control(store, site.stack.operator)
        with mock.patch.object(control, "effect", side_effect=InvalidInput("damaged")):
            for agent in ("nobody", name):
                with pytest.raises(InvalidInput):
                    await control.hold(agent, None, "stolen")
        outcomes = [each["outcome"] for each in site.json("audit", "changes")]
        assert outcomes[-2:] == ["refused", "failed"]
        await damage(store, CONFIG, "holds")
        site.json("rotate", "archiver")
        assert [each.reason for each in (await Registry(store).holds()).holds] == ["stolen"]
