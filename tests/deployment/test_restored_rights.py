"""A restore gives nobody back what was taken away since, and nor does a repair after it."""

import pytest
from msgspec.structs import replace

from capneg_ops.admin.instance_ends import Bar
from capneg_ops.admin.issuer_keys import KeySource
from capneg_ops.admin.operators import list_operators
from capneg_ops.admin.trust import Trust, list_trust
from capneg_schemas.records import Enrolment
from capneg_workers import ACCESS, AGENTS, CONFIG, Registry
from tests.deployment.test_repair import bare_store, damage

pytestmark = pytest.mark.environment


async def test_what_was_narrowed_stays_closed_over_a_restore_and_a_repair(site):
    bare_store(site)
    stack, path, run = site.stack, site.folder / "backup.zip", site.stack.command
    names = await stack.enrol("gone", "reused", "rotated", "relabelled", "held", "kept")
    gone, reused, rotated, relabelled, held, kept = names
    run("operator", "add", "demoted", "--role", "admin")
    source = KeySource(url="https://issuer.test/keys")
    broad = Trust(name="", issuer="i", audience="a", subject="a:*", agent=kept, keys=source)
    later = {"subject": {"subject": "a:b"}, "keys": {"keys": KeySource(url="https://b.test")}}
    async with stack.store() as store:
        for name in (*later, "same"):
            await store.put(ACCESS, f"trust.{name}", replace(broad, name=name))
        run("store", "backup", path)
        for name, fields in later.items():
            await store.put(ACCESS, f"trust.{name}", replace(broad, name=name, **fields))
        await store.put(AGENTS, reused, Enrolment(reused, "", {}, "", 2, reused_at=2000))
    run("remove", gone)
    run("rotate", "agent", rotated, "--grace", "0")
    run("label", relabelled, "tier=low")
    run("revoke", "--agent", held)
    run("operator", "role", "demoted", "viewer")
    said = run("store", "restore", path, "--replace").stderr
    for step in ("trust add subject", "trust add keys", f"enroll {reused}", f"lift {relabelled}"):
        assert f"`capneg {step}`" in said

    async def check():
        async with stack.store() as store:
            members = [await Registry(store).member(name) for name in names]
            assert [e and bool(e.key) for e in members] == [None, None, False, True, True, True]
            holds = {each.agent for each in (await Registry(store).holds()).holds}
            assert holds - {gone, reused} == {relabelled, held}
            assert [each.name for each in await list_trust(store)] == ["same"]
            assert await list_operators(store) == []

    await check()
    async with stack.store() as store:
        await damage(store, AGENTS, *names)
        await damage(store, CONFIG, "holds")
    run("rotate", "archiver")
    await check()


@pytest.mark.parametrize("is_in_the_backup", [False, True])
async def test_damaged_entries_stop_no_restore_and_lose_no_restriction(site, is_in_the_backup):
    bare_store(site)
    stack, path, run = site.stack, site.folder / "backup.zip", site.stack.command
    held, gone, kept = await stack.enrol("held", "gone", "kept")
    run("store", "backup", path)
    run("revoke", "--agent", held)
    run("remove", gone)
    run("remove", *await stack.enrol("late"))
    async with stack.store() as store:
        await damage(store, CONFIG, "holds")
        await damage(store, AGENTS, gone)
        await damage(store, ACCESS, "bar.x")
    if is_in_the_backup:
        run("store", "backup", path := site.folder / "damaged.zip")
    run("store", "restore", path, "--replace")
    if is_in_the_backup:
        run("rotate", "archiver")
    async with stack.store() as store:
        holds = {each.agent for each in (await Registry(store).holds()).holds}
        assert held in holds
        assert is_in_the_backup or holds <= {held, gone, kept}
        assert await Registry(store).member(gone) is None
        assert (await store.load(ACCESS, "bar.x", Bar))[0]
