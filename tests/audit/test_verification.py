"""What is done to the stream or to an export is found; and the audit keeps what it must."""

import asyncio
import contextlib
import json
import re
import shutil
import time
from unittest import mock

import pytest

import capneg
from capneg_ops.admin import replicas
from capneg_ops.audit.keys import AuditKeys, KnownKey, seal_of
from capneg_ops.output import clock_time
from capneg_schemas.encoding import encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import BrokerKey, BrokerKeys, Epochs
from capneg_schemas.signing import PrivateKey
from capneg_workers import (
    CONFIG,
    DECISIONS,
    REVOCATIONS,
    History,
    StreamReader,
    decisions_of,
    signed_part,
)
from tests.support.commands import command
from tests.support.documents import needing, offering
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import take, until


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Its first 40 records are by a key that has been retired since."""

    async def fill(stack):
        planner, coder = await stack.enrol("planner", "coder")
        for is_first in (True, False):
            async with stack.connect(planner, timeout=30) as one, stack.connect(coder) as other:
                await other.advertise(offering(other, "read_file"))
                await asyncio.gather(*(one.negotiate(coder, needing(one)) for _ in range(20)))
                for _ in range(20):
                    await one.negotiate(coder, needing(one))
            if is_first:
                shutil.copy(stack.folder / "jwks.json", stack.folder / "first.jwks")
                keys = stack.command("audit", "keys").stdout
                (stack.folder / "saved.json").write_text(keys)
                stack.command("rotate", "broker", "--after", "0")
                stack.command("rotate", "broker", "--retire", "--force")
        stack.command("audit", "export", "--out", stack.folder / "whole.jsonl")

    with running_stack(tmp_path_factory.mktemp("audit"), OPEN_POLICY, "--no-archiver") as running:
        asyncio.run(fill(running))
        # Whoever can rewrite the stream can also hide the epoch that its witnesses then begin.
        hidden = mock.Mock(return_value=mock.Mock(epochs=mock.AsyncMock(return_value=Epochs())))
        with mock.patch("capneg_ops.audit.export.Registry", hidden):
            yield running


@pytest.fixture
def lines(stack):
    """The header, then record N at index N, then the seal. Others go with the line before."""
    return re.split(
        r'\n(?!{"type":"(?:document|change)")', (stack.folder / "whole.jsonl").read_text().strip()
    )


def records_in(export):
    return [line for line in export if line.startswith('{"type":"record"')]


def offline(stack, lines, *keys, code=1):
    flags = [f"--keys={stack.folder / name}" for name in keys or ["saved.json"]]
    text = "\n".join(lines)
    return json.loads(
        command("audit", "verify", "-", *flags, "--json", input=text, code=code).stdout
    )


def online(stack, *flags, code=1):
    return json.loads(stack.command("audit", "verify", *flags, "--json", code=code).stdout)


def problems(findings):
    return {(each["kind"], each["sequence"]) for each in findings["problems"]}


def at(line, sequence):
    return line.replace(f'"sequence":{json.loads(line)["sequence"]},', f'"sequence":{sequence},', 1)


def test_the_work_of_many_writers_and_two_keys_is_intact(stack, lines):
    listing = "audit", "list", "--from", "-", "--json"
    records = json.loads(command(*listing, input="\n".join(lines)).stdout)
    assert len({r["writer"] for r in records}) == len({r["kid"] for r in records}) == 2
    for findings in (online(stack, code=0), offline(stack, lines, code=0)):
        assert (findings["intact"], findings["records"], findings["notes"]) == (True, 80, [])
        assert 2 <= findings["unnamed"] < 20


def test_a_jwks_verifies_only_what_its_keys_signed(stack, lines):
    assert problems(offline(stack, lines, "jwks.json")) == {("untrusted", n) for n in range(1, 41)}
    (note,) = offline(stack, lines, "jwks.json", "first.jwks", code=0)["notes"]
    assert "cannot tell who sealed it" in note


def test_a_key_is_not_trusted_past_its_retirement(stack, lines):
    (key,) = json.loads((stack.folder / "first.jwks").read_text())["keys"]
    (stack.folder / "long-ago.json").write_bytes(encode(AuditKeys((KnownKey(key["x"], 10**9),))))
    found = offline(stack, lines, "saved.json", "long-ago.json")
    assert problems(found) == {("untrusted", n) for n in range(1, 41)}


SEAL = ("seal", None)
TAMPERING = {
    "edited": (
        lambda ls: [*ls[:9], ls[9].replace("planner", "plunner"), *ls[10:]],
        {("edited", 9)},
    ),
    "document edited": (
        lambda ls: [ls[0].replace("read_file", "root_file"), *ls[1:]],
        {("edited", n) for n in range(1, 81)},
    ),
    "removed": (lambda ls: ls[:9] + ls[11:], {("missing", 9)}),
    "swapped": (lambda ls: [*ls[:9], ls[10], ls[9], *ls[11:]], {("reordered", 9)}),
    "swapped and renumbered": (
        lambda ls: [*ls[:9], at(ls[10], 9), at(ls[9], 10), *ls[11:]],
        {("reordered", 9), ("reordered", 10)},
    ),
    "last replaced by a copy": (lambda ls: [*ls[:80], at(ls[5], 80), ls[81]], {("copied", 80)}),
    "head cut": (lambda ls: ls[:1] + ls[4:], {("missing", 1)}),
    "head cut, and the header too": (
        lambda ls: [ls[0].replace('"first":1,', '"first":31,'), *ls[31:]],
        {("missing", 30)},
    ),
    "tail cut": (lambda ls: ls[:70], {("missing", 70)}),
    "cut within a line": (lambda ls: [*ls[:80], ls[80][:99]], {("missing", 80), ("damaged", None)}),
    "tail cut, and the header too": (
        lambda ls: [ls[0].replace('"last":80,', '"last":69,'), *ls[1:70], ls[-1]],
        set(),
    ),
}


@pytest.mark.parametrize("what", TAMPERING)
def test_tampering_with_an_export_is_found_and_placed(stack, lines, what):
    tamper, expected = TAMPERING[what]
    assert problems(offline(stack, tamper(lines))) == {*expected, SEAL}


def test_only_the_operator_can_seal(stack, lines):
    seal = json.loads(lines[-1])
    sealed = json.loads(seal["frame"].partition("\n")[2])
    forged = json.dumps(seal | {"frame": PrivateKey.generate().frame("export", sealed).decode()})
    assert problems(offline(stack, [*lines[:-1], forged])) == {SEAL}


def test_an_export_survives_windows_and_other_files_are_refused(stack, lines, tmp_path):
    path = tmp_path / "export.jsonl"
    path.write_bytes("\r\n".join([*lines, "", ""]).encode("utf-16"))
    assert "intact: 80 records" in stack.command("audit", "verify", path).stdout
    newer = [lines[0].replace('"format":2', '"format":3'), *lines[1:]]
    assert "upgrade capneg" in offline(stack, newer, code=2)["error"]["message"]
    assert "header" in offline(stack, lines[1:], code=2)["error"]["message"]
    assert "exists already" in stack.command("audit", "export", "--out", path, code=2).stderr


def test_exports_of_adjacent_times_fit_together(stack, lines):
    middle = json.loads(lines[41].splitlines()[0])["stored_at"]
    parts = [
        stack.command("audit", "export", flag, middle).stdout.splitlines()
        for flag in ("--until", "--since")
    ]
    reports = [offline(stack, part, code=0) for part in parts]
    assert [(each["records"], each["notes"]) for each in reports] == [(40, []), (40, [])]
    assert records_in(parts[0] + parts[1]) == records_in("\n".join(lines).splitlines())
    none = stack.command("audit", "export", "--outcome", "rejected").stdout.splitlines()
    assert "selection" in offline(stack, none, code=0)["notes"][0]


@contextlib.asynccontextmanager
async def rewritten(stack, rewrite, **config):
    """The stream, made anew from other entries, as someone with the server's files could."""
    async with stack.store() as store:
        jetstream = store.jetstream
        entries = [entry async for entry in StreamReader(store, DECISIONS).read(">")]
        original = (await jetstream.stream_info(DECISIONS)).config

        async def remake(config, entries):
            await jetstream.delete_stream(DECISIONS)
            await jetstream.add_stream(config)
            for entry in entries:
                await jetstream.publish(entry.subject, entry.data)

        await remake(original.evolve(**config), rewrite(entries))
        try:
            yield store
        finally:
            await remake(original, entries)


async def test_tampering_with_the_stream_is_found(stack):
    forger = PrivateKey.generate()

    def tamper(entries):
        def changed(n, **fields):
            return entries[n - 1]._replace(**fields)

        forged = signed_part(entries[54])
        edits = {
            45: changed(45, data=entries[44].data.replace(b"planner", b"plunner")),
            55: changed(55, data=forger.frame("record", forged)),
            57: changed(57, data=b"\xff junk"),
            58: changed(58, subject="capneg-store.v1.decision.refused.0.a.b"),
            # These came one at a time, so the records that name them are not among those above.
            62: entries[62],
            63: entries[61],
        }
        return [edits.get(entry.sequence, entry) for entry in entries]

    async with rewritten(stack, tamper, deny_delete=False) as store:
        await store.jetstream.delete_msg(DECISIONS, 50)
        keys, _ = await store.load(CONFIG, "keys", BrokerKeys)
        planted = BrokerKey(forger.public.text, 2**40)
        await store.put(CONFIG, "keys", BrokerKeys((*keys.keys, planted)))
        found = online(stack)
        await store.put(CONFIG, "keys", keys)
        exported = stack.command("audit", "export").stdout.splitlines()
    kinds = {45: "edited", 50: "missing", 55: "edited"}
    kinds |= {57: "damaged", 58: "edited"}
    assert planted.key in found["problems"].pop()["message"]
    found["problems"] = [each for each in found["problems"] if each["kind"] != "unrecorded"]
    assert problems(found) == problems(offline(stack, exported))
    # One of the two may be its writer's last, which no record names.
    swapped = {("reordered", 62), ("reordered", 63)}
    assert problems(found) & swapped
    assert problems(found) - swapped == {(kind, n) for n, kind in kinds.items()}


async def test_a_record_that_is_taken_out_shifts_the_rest(stack):
    async with rewritten(stack, lambda entries: entries[:49] + entries[50:]):
        assert {("missing", 50), ("reordered", 50)} <= problems(online(stack))


async def test_only_an_earlier_export_shows_that_the_stream_was_rolled_back(stack):
    """A trap of JetStream: a write is acknowledged before it is on the disk. capneg syncs
    revocations, and voids all grants after a loss. No test cuts the power."""
    async with rewritten(stack, lambda entries: entries[:60]):
        assert online(stack, code=0)["records"] == 60
        found = online(stack, "--against", stack.folder / "whole.jsonl")
    assert problems(found) == {("missing", 61)}


async def test_a_young_head_is_missing_unless_a_sealed_horizon_excuses_it(stack):
    def sealed(key, seconds):
        return {"frame": key.frame("export", {"format": 1, "time": seconds}).decode()}

    soon, seal = int(time.time()) + 60, seal_of(stack.operator)
    against = "--against", stack.folder / "whole.jsonl"
    async with rewritten(stack, list, deny_purge=False) as store:
        await store.jetstream.purge_stream(DECISIONS, seq=31)
        assert problems(online(stack)) == {("missing", 30)}
        bucket = await store.jetstream.key_value(CONFIG)

        async def verify(horizon, code):
            await bucket.put("audit-horizon", encode({"format": 1} | horizon))
            return online(stack, *against, code=code)

        assert problems(await verify(sealed(seal, soon), 1)) == {("missing", 30)}
        with hours_later(2):
            for planted in ({"time": soon}, sealed(PrivateKey.generate(), soon)):
                assert problems(await verify(planted, 1)) == {("missing", 30)}
            (note,) = (await verify(sealed(seal, soon), 0))["notes"]
        await bucket.delete("audit-horizon")
    assert note.startswith("30 earlier records")
    assert note.endswith(clock_time(soon))


def hours_later(hours):
    then = time.time() + hours * 3600
    return mock.patch("capneg_ops.audit.retention.time", mock.Mock(time=lambda: then))


async def test_records_that_aged_out_are_not_missed(stack, planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    async with stack.store() as store:
        jetstream, log = store.jetstream, StreamReader(store, DECISIONS)
        config = (await jetstream.stream_info(DECISIONS)).config
        await jetstream.update_stream(config.evolve(max_age=1, duplicate_window=1))

        async def is_empty():
            return not await log.extent()

        await until(is_empty)
        gone = await log.last_sequence()
        # No retention is that short, so until an hour has passed they were cut.
        cut = online(stack, "--against", stack.folder / "whole.jsonl")
        assert problems(cut) == {("missing", 80)}
        # Lengthened again, it must remember that those records went in their time.
        with hours_later(2):
            assert online(stack, code=0)["records"] == 0
            stack.command("audit", "retention", "--keep", "90d")
        await jetstream.update_stream(config)
    for _ in range(3):
        await planner.negotiate(coder.name, needing(planner))
    with hours_later(2):
        found = online(stack, code=0)
    assert (found["first"], found["records"]) == (gone + 1, 3)
    assert found["notes"][0].startswith(f"{gone} earlier records")


async def test_a_lone_server_keeps_one_replica(stack, tmp_path):
    def status():
        streams = json.loads(stack.command("store", "status", "--json").stdout)
        return {each["stream"]: each["replicas"] for each in streams}

    before, backup = status(), tmp_path / "backup.zip"
    assert "need a cluster" in stack.command("store", "replicas", 3, code=2).stderr
    stack.command("store", "backup", backup)
    restoring = "store", "restore", backup, "--replace", "--replicas", 3
    assert "--replicas 1" in stack.command(*restoring, code=2).stderr
    assert status() == before


async def test_replicas_go_back_when_one_stream_is_refused():
    counts = {"a": 1, "b": 2, "c": 1}

    async def on_stream(_store, action, name, config=None):
        if action == "UPDATE":
            if name == "c":
                raise InvalidInput("no room")
            counts[name] = config["num_replicas"]
        config = {"num_replicas": counts[name], "max_bytes": 0}
        return {"config": config, "state": {"messages": 0, "bytes": 0}, "cluster": {"name": "c"}}

    names = mock.AsyncMock(return_value=list(counts))
    with (
        mock.patch.multiple(replicas, on_stream=on_stream, stream_names=names),
        pytest.raises(InvalidInput, match="no room"),
    ):
        await replicas.set_replicas(mock.Mock(), 3)
    assert counts == {"a": 1, "b": 2, "c": 1}


async def limits(stack):
    async with stack.store() as store:
        streams = DECISIONS, REVOCATIONS, "KV_capneg-documents"
        configs = [(await store.jetstream.stream_info(name)).config for name in streams]
    return [each.max_age for each in configs], [each.max_bytes >> 20 for each in configs]


async def test_retention_never_lets_a_record_go_before_its_grant(stack, planner, coder):
    def retention(*flags, code=0):
        """Without its wait for the workers' caches, which only the last change needs."""
        with mock.patch("capneg_ops.audit.retention.asyncio", mock.Mock(sleep=mock.AsyncMock())):
            done = stack.command("audit", "retention", *flags, "--json", code=code)
        return json.loads(done.stdout)

    def capped(ttl):
        return {"rules": [*OPEN_POLICY["rules"], {"name": "cap", "max_ttl": ttl}]}

    assert retention("--keep", "400d", "--size", "8GiB")["keep_seconds"] == 400 * 86400
    (records, revocations, documents), sizes = await limits(stack)
    assert 400 * 86400 < records < revocations <= documents
    assert sizes == [8192, -1, -1]
    assert "storage" in retention("--size", "999999TiB", code=2)["error"]["message"]
    assert (await limits(stack))[1] == sizes

    assert "rule 'everything'" in retention("--keep", "2h", code=2)["error"]["message"]
    await coder.advertise(offering(coder, "read_file", ttl="1d"))
    grant = await planner.negotiate(coder.name, needing(planner) | {"ttl": "90m"})
    stack.set_policy(capped("1h"))
    assert grant.id in retention("--keep", "1h", code=2)["error"]["message"]
    with hours_later(3):
        assert retention("--keep", "2h", code=2)["error"]["code"] == "would_drop_records"
    assert retention("--keep", "2h")["keep_seconds"] == 7200
    (records, revocations, documents), _ = await limits(stack)
    assert 7200 < records < revocations < 90 * 86400 < documents
    longer = json.dumps(capped("3h"))
    assert "max_ttl" in stack.command("policy", "set", "-", input=longer, code=2).stderr

    async with stack.store() as store:
        config = (await store.jetstream.stream_info(DECISIONS)).config
        await store.jetstream.update_stream(config.evolve(max_age=1800))
        await refused(planner, coder, "keeps a record for 1800 s", ttl="1h")
    forever = stack.command("audit", "retention", "--keep", "forever", "--json")
    assert json.loads(forever.stdout)["keep_seconds"] is None
    assert (await limits(stack))[0] == [0, 0, 0]


async def refused(planner, coder, words, **more):
    async def is_refused():
        try:
            await planner.negotiate(coder.name, needing(planner) | more, timeout=0.3)
        except capneg.Unavailable as error:
            return words in str(error)
        return False

    await until(is_refused)


async def test_a_full_audit_refuses_loudly_and_drops_nothing(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    async with stack.store() as store:
        info = await store.jetstream.stream_info(DECISIONS)
        await store.jetstream.update_stream(info.config.evolve(max_bytes=info.state.bytes + 1))
        await refused(planner, coder, "the audit is full")
        assert "the audit is full" in stack.command("audit", "retention", code=3).stderr
        await planner.revoke(grant)
        assert (await StreamReader(store, DECISIONS).extent()).start == info.state.first_seq
        assert await History(store).find(grant.id)
    logs = "".join(path.read_text() for path in (stack.folder / "logs").glob("worker-*.log"))
    assert "the audit is full" in logs
    stack.command("audit", "retention", "--size", "1GiB")
    assert await planner.negotiate(coder.name, needing(planner))


async def test_a_message_that_is_no_record_stops_neither_readers_nor_revoking(
    stack, planner, coder
):
    events = planner.events()
    async with stack.store() as store:
        for span, junk in (1200, b"junk"), (1200, b'x\n{"format":1}'), (7200, b'x\n{"format":1}'):
            filed = decisions_of(planner.name, coder.name, "granted", span)
            await store.jetstream.publish(filed, junk)
    await coder.advertise(offering(coder, "read_file"))
    grant = await planner.negotiate(coder.name, needing(planner))
    assert (await take(events, 1))[0].grant_id == grant.id
    its = "--agent", planner.name
    policy, testing = json.dumps(OPEN_POLICY), ("policy", "test", "-", *its, "--outcome=rejected")
    for words, shown in {
        ("audit", "list", *its): grant.id,
        ("audit", "export", *its): grant.id,
        ("grants", *its): grant.id,
        ("replay", *its): "0 different",
        ("policy", "suggest"): "rules:",
        testing: "0 records",
    }.items():
        done = stack.command(*words, input=policy, code=1)
        assert shown in done.stdout
        assert "skipped 3 unreadable messages" in done.stderr
    stack.command(*testing, "--allow-untested", input=policy)
    revoking = json.loads(stack.command("revoke", *its, "--json").stdout)
    assert grant.id in revoking["revoked"]
    assert revoking["settled"]
