"""Each change is in the audit with its author and its outcome, and tampering with them shows."""

import asyncio
import contextlib
import json
import time
from unittest import mock

import pytest
from msgspec.structs import replace

from capneg_ops.admin import nats_auth
from capneg_ops.admin.control import Control, _refusals_of
from capneg_ops.admin.operator_credentials import new_operator, record_of
from capneg_ops.admin.operators import adopt_operator
from capneg_ops.audit.change_checks import unrecorded_changes
from capneg_ops.audit.changes import as_change, recorded_changes, recording
from capneg_ops.audit.keys import (
    AuditKeys,
    KnownKey,
    extend_history,
    keys_of,
    known_keys,
    read_history,
    replace_seal,
    seal_of,
)
from capneg_schemas.documents import Policy
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.operators import ROOT, Operator
from capneg_schemas.records import BrokerKey, BrokerKeys, Epochs
from capneg_schemas.signing import PrivateKey
from capneg_workers import CHANGES, CONFIG, KEYS, Registry, StreamReader, Witness
from tests.support.commands import command
from tests.support.confirming import Calls, answer
from tests.support.documents import offering
from tests.support.stack import OPEN_POLICY, running_stack

ADA = Operator("ada", "responder", "dashboard")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    with running_stack(folder, OPEN_POLICY, "--workers", "1", "--no-archiver") as running:
        yield running


def changes(stack, *flags, code=0):
    return json.loads(stack.command("audit", "changes", "--json", *flags, code=code).stdout)


def faults(result):
    return {each["kind"] for each in json.loads(result.stdout)["problems"]}


async def record(store, root, action, author=ROOT, **arguments):
    async with recording(store, root, author, action, arguments):
        pass


def test_the_first_policy_is_the_first_change(stack):
    first = changes(stack)[0]
    assert (first["operator"], first["action"], first["outcome"]) == ("root", "policy.seed", "done")
    assert abs(first["time"] / 1000 - time.time()) < 600
    assert first["details"]["policy"] in stack.command("policy", "get").stdout


async def test_a_change_looks_done_only_if_it_was(stack):
    ends = [InvalidInput("no such agent"), Unavailable("down"), asyncio.CancelledError()]
    async with stack.store() as store:
        for end in ends:
            with contextlib.suppress(type(end)):
                async with recording(store, stack.operator, ADA, "trial.end", {"agent": "x"}):
                    assert changes(stack)[-1]["outcome"] == "unfinished"
                    raise end
        await record(store, stack.operator, "trial.other", agent="xy", reason="a\x1b[2Jb")
    found = changes(stack, "--operator", "ada")
    assert [each["outcome"] for each in found] == ["refused", "failed", "unfinished"]
    assert (found[0]["error"], found[0]["through"]) == ("no such agent", "dashboard")
    assert changes(stack, "--agent", "x") == changes(stack, "--action", "trial.end") == found
    assert len(changes(stack, "--action", "trial", "--outcome", "done", "--since", "1h")) == 1
    assert changes(stack, "--until", "1h") == []
    table = stack.command("audit", "changes").stdout
    assert "refused     agent=x through dashboard (no such agent)" in table
    assert "\x1b" not in table


async def test_nothing_is_changed_unless_its_entry_is_on_disk(stack):
    async with stack.store() as store:
        store.sync = mock.AsyncMock(side_effect=Unavailable("the disk failed"))
        with pytest.raises(Unavailable):
            async with recording(store, stack.operator, ROOT, "trial.disk", {}):
                pytest.fail("the change was made")
    assert changes(stack)[-1]["outcome"] == "unfinished"


async def test_no_secret_is_kept_and_no_argument_is_too_large(stack):
    root, seed = stack.operator, nats_auth.new_seed("user")
    arguments = {
        "access": root.store,
        "issuer": root,
        "dashboard_token": "hunter2",
        "jwks": ["https://u:hunter2@example.com/", {"kty": "oct", "k": "hunter2"}],
        "reason": f"{seed} leaked \udcff",
        "link": "https://example.com/?id=7&access_token=hunter2#top",
        "labels": {"token": "kept"},
        "huge": "x" * (5 << 20),
    }
    async with stack.store() as store:
        await record(store, root, "trial.secrets", **arguments)
    kept = stack.command("audit", "export").stdout
    for secret in (root.account_key, root.store.seed, root.store.jwt, seed, "hunter2"):
        assert secret not in kept
    details = changes(stack)[-1]["details"]
    assert (details["labels"], details["huge"]["size"]) == ({"token": "kept"}, (5 << 20) + 2)
    assert details["link"] == "https://example.com/?id=7&access_token=(withheld)#top"


async def test_only_a_change_that_is_not_refused_keeps_a_large_argument(stack):
    async with stack.store() as store:
        before = (await store.jetstream.stream_info(CHANGES)).state.bytes
        with pytest.raises(InvalidInput):
            await Control(store, stack.operator, ADA).revoke("x" * 250_000, "y" * 250_000)
        assert (await store.jetstream.stream_info(CHANGES)).state.bytes - before < 2000
        await record(store, stack.operator, "trial.large", text="x" * 5000)
    assert changes(stack)[-1]["details"] == {"text": "x" * 5000}


async def test_many_refusals_are_answered_late_and_hold_up_no_change(stack):
    (agent,) = await stack.enrol("held")
    _refusals_of("eve").others.spend(1000)
    async with stack.store() as store:
        eve = Control(store, stack.operator, Operator("eve", "responder"))
        refused = asyncio.create_task(eve.lift("nobody", None))
        await eve.hold(agent, None, "see https://example.com/?token=hunter2")
        assert not refused.done()
        refused.cancel()
        (hold,) = (await eve.registry.holds(fresh=True)).holds
    assert hold.reason == "see https://example.com/?token=(withheld)"


async def test_an_operator_that_the_controller_stores_has_an_entry(stack):
    first, second = (record_of(new_operator(stack.operator, "ui", ""), "viewer") for _ in range(2))
    async with stack.store() as store:
        for each in (first, first, second):
            await adopt_operator(Control(store, stack.operator), each)
    assert [(c["action"], c["through"]) for c in changes(stack, "--agent", "ui")] == [
        ("operator.add", "controller"),
        ("operator.rotate", "controller"),
    ]


async def test_changes_made_at_once_form_one_chain(stack):
    async def operator(name):
        async with stack.store() as store:
            made = (
                record(store, stack.operator, "race", Operator(name, "admin")) for _ in range(5)
            )
            await asyncio.gather(*made)

    await asyncio.gather(*map(operator, "abcd"))
    assert [each["outcome"] for each in changes(stack, "--action", "race")] == ["done"] * 20
    verified = json.loads(stack.command("audit", "verify", "--json").stdout)
    assert verified["changes"] == len(changes(stack))


async def test_an_export_has_the_changes_and_confirmations_and_verifies_offline(stack, tmp_path):
    planner, coder = await stack.enrol("planner", "coder")
    async with stack.connect(planner) as one, stack.connect(coder) as other:
        await other.advertise(offering(other, "read_file"))
        denied = await (await Calls.of(one, other)).denial({"path": "/a"})
        await answer(stack, denied.id)
    (keys := tmp_path / "keys.json").write_text(stack.command("audit", "keys").stdout)
    lines = stack.command("audit", "export").stdout.splitlines()

    def verify(lines, code):
        flags = "--keys", keys, "--json"
        return command("audit", "verify", "-", *flags, input="\n".join(lines), code=code)

    assert json.loads(verify(lines, 0).stdout)["changes"] == len(changes(stack))
    steps = [each["entry"] for each in map(json.loads, lines) if each["type"] == "confirmation"]
    assert steps[-1]["message"]["state"] == "confirmed"
    unconfirmed = [line for line in lines if '"state":"confirmed"' not in line]
    assert faults(verify(unconfirmed, 1)) == {"missing", "seal"}
    blamed = [line.replace('"operator":"root"', '"operator":"ada"') for line in lines]
    assert faults(verify(blamed, 1)) == {"edited", "seal"}
    listed = command("audit", "list", "--from", "-", "--json", input="\n".join(lines))
    assert len(json.loads(listed.stdout)) == 1


async def test_a_policy_or_a_key_that_no_change_put_there_is_noticed(stack):
    root = stack.operator
    async with stack.store() as store:
        registry, keys = Registry(store), await known_keys(store, root)
        recorded = (await registry.policy()).value
        await registry.set_policy(Policy())
        await record(store, root, "trial.later")
        assert faults(stack.command("audit", "verify", "--json", code=1)) == {"unrecorded"}
        with contextlib.suppress(asyncio.CancelledError):
            async with recording(store, root, ROOT, "policy.set", {"policy": Policy()}):
                raise asyncio.CancelledError
        assert await unrecorded_changes(store, keys) == []
        async with recording(store, root, ROOT, "policy.set", {"policy": recorded}):
            await registry.set_policy(recorded)

        own = BrokerKey(root.broker.keys[0], 0)
        planted = BrokerKey(PrivateKey.generate().public.text, 2**40)
        await store.put(CONFIG, KEYS, BrokerKeys((own, planted)))
        assert planted.key in "".join(await unrecorded_changes(store, keys))
        async with recording(store, root, ROOT, "trial.keys", {}):
            await store.put(CONFIG, KEYS, BrokerKeys((own,)))
        await store.put(CONFIG, KEYS, BrokerKeys((replace(own, signs_from=1),)))
        assert "list of keys" in "".join(await unrecorded_changes(store, keys))
        await record(store, root, "key.rotate")
        assert await unrecorded_changes(store, keys) == []
        for seconds, count in ((-60, 1), (60, 0)):
            retired = AuditKeys((KnownKey(own.key, int(time.time()) + seconds),))
            assert len(await unrecorded_changes(store, keys | retired)) == count


def edited(entries):
    return [e._replace(data=e.data.replace(b'"ada"', b'"bob"')) for e in entries]


def forged(entries):
    frame = PrivateKey.generate().frame("change", replace(as_change(entries[-2]), action="forged"))
    return [*entries, entries[-1]._replace(data=frame)]


TAMPERING = {
    "altered": (edited, {"edited"}),
    "forged": (forged, {"edited"}),
    "junk": (lambda e: [*e, e[-1]._replace(data=b"\xff")], {"damaged"}),
    "copied": (lambda e: [*e, e[-2]], {"copied"}),
    "removed": (lambda e: e[:-4] + e[-2:], {"missing"}),
    "beheaded": (lambda e: e[:1] + e[3:], {"missing"}),
    "without its policy": (lambda e: e[1:], {"missing"}),
    "reordered": (lambda e: e[:-4] + e[-2:] + e[-4:-2], {"reordered"}),
}


@contextlib.asynccontextmanager
async def rewritten(stack, rewrite):
    """The stream, made anew by someone who also hides the epoch that its witnesses then begin."""
    hidden = mock.Mock(return_value=mock.Mock(epochs=mock.AsyncMock(return_value=Epochs())))
    async with stack.store() as store:
        for _ in range(2):
            await record(store, stack.operator, "trial.last", ADA)
        entries = [entry async for entry in StreamReader(store, CHANGES).read(">")]
        config = (await store.jetstream.stream_info(CHANGES)).config

        async def remake(entries):
            await store.jetstream.delete_stream(CHANGES)
            await store.jetstream.add_stream(config)
            for entry in entries:
                await store.jetstream.publish(entry.subject, entry.data)

        (stack.folder / "before.jsonl").write_text(stack.command("audit", "export").stdout)
        await remake(rewrite(entries))
        try:
            with mock.patch("capneg_ops.audit.export.Registry", hidden):
                yield
        finally:
            await remake(entries)


@pytest.mark.parametrize("what", TAMPERING)
async def test_tampering_with_the_changes_is_found(stack, what):
    rewrite, expected = TAMPERING[what]
    async with rewritten(stack, rewrite):
        assert faults(stack.command("audit", "verify", "--json", code=1)) == expected
        if what in ("altered", "forged", "junk", "copied"):
            listed = changes(stack, code=1)
            assert not [c for c in listed if c["operator"] == "bob" or c["action"] == "forged"]


async def test_an_earlier_export_or_a_witness_shows_that_the_newest_changes_are_gone(stack):
    against = "--against", stack.folder / "before.jsonl"
    async with stack.store() as store:
        witness = Witness(store)
        before = (await witness.look()).epoch
        async with rewritten(stack, lambda entries: entries[:3]):
            found = stack.command("audit", "verify", "--json", *against, code=1)
            assert (await witness.look()).epoch > before
    assert "of the earlier export is gone" in found.stdout


async def test_a_replaced_seal_verifies_only_what_it_signed_before(stack):
    old = stack.operator
    new = replace(old, account_key=nats_auth.new_seed("account"))
    async with stack.store() as store:

        async def actions():
            return [
                c.entry.action async for c in recorded_changes(store, await known_keys(store, new))
            ]

        before = [each["action"] for each in changes(stack)]
        assert await actions() == []
        for _ in range(2):
            await replace_seal(store, keys_of(old), new)
        await record(store, new, "trial.new")
        assert await actions() == [*before, "trial.new"]
        keys = await known_keys(store, new)
        assert seal_of(old).public.text not in keys.seals_at(time.time() + 600)
        # The thief's own history of keys counts for nothing.
        await extend_history(store, old, [KnownKey(stolen := PrivateKey.generate().public.text)])
        keys = keys.with_history(await read_history(store))
        assert stolen not in {each.key for each in keys.broker}
