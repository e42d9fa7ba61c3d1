"""The log of changes under real commands: by named operators, killed, full, and restored."""

import asyncio
import json
import os
import signal

import pytest

from capneg._readers import read_credentials
from capneg_ops.admin.control import controlling
from capneg_ops.audit.changes import ENTRY_SUBJECT, policy_subject
from capneg_ops.audit.export import Sealer, _ask_for_header, _other_line
from capneg_ops.audit.selection import Selection
from capneg_ops.jetstream import update_stream
from capneg_schemas.credentials import ArchiverCredentials, OperatorCredentials, WorkerCredentials
from capneg_schemas.encoding import digest, plain
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.signing import PrivateKey
from capneg_workers import CHANGES, DECISIONS, AuditCapacity, StreamEntry, StreamReader, open_store
from tests.support.commands import command
from tests.support.documents import needing, offering
from tests.support.processes import CAPNEG, background
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import wait_for

pytestmark = pytest.mark.environment


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("named"), OPEN_POLICY, "--workers", "1") as running:
        running.command("operator", "add", "ci", "--role", "viewer")
        running.command("operator", "add", "ada", "--role", "admin")
        yield running


def by(stack, name, *words, **options):
    return command(*words, "--creds", stack.folder / "operators" / f"{name}.creds", **options)


def changes(stack, *flags):
    return json.loads(stack.command("audit", "changes", "--json", *flags).stdout)


async def granted(stack):
    planner, coder = await stack.enrol("planner", "coder")
    async with stack.connect(planner) as one, stack.connect(coder) as other:
        await other.advertise(offering(other, "read_file"))
        return await one.negotiate(coder, needing(one, "read_file"))


def test_an_admins_changes_bear_its_name_and_a_viewer_makes_none(stack):
    before = json.loads(by(stack, "ci", "policy", "get", "--json").stdout)["digest"]
    policy = json.dumps({"rules": [*OPEN_POLICY["rules"], {"name": "brief", "max_ttl": "1h"}]})
    setting, keeping = (
        ("policy", "set", "-", "--if-digest", before),
        ("audit", "retention", "--keep", "400d"),
    )
    assert "role admin" in by(stack, "ci", *setting, input=policy, code=1).stderr
    assert "role admin" in by(stack, "ci", *keeping, code=1).stderr
    by(stack, "ada", *setting, input=policy)
    assert "nothing was changed" in by(stack, "ada", *setting, input=policy, code=2).stderr
    assert "400d" in by(stack, "ada", *keeping).stdout
    made = [(c["action"], c["outcome"]) for c in changes(stack, "--operator", "ada")]
    by(stack, "ci", "operator", "add", "mine", "--role", "admin", code=1)
    tried = [(c["action"], c["outcome"]) for c in changes(stack, "--operator", "ci")]
    assert tried == [
        (each, "refused") for each in ("policy.set", "audit.retention", "operator.add")
    ]
    assert made == [("policy.set", "done"), ("policy.set", "refused"), ("audit.retention", "done")]
    assert "added rule 'brief'" in by(stack, "ci", "policy", "diff", before, code=1).stdout
    assert (
        json.loads(by(stack, "ci", "policy", "history", "--json").stdout)[-1]["operator"] == "ada"
    )


async def test_a_viewer_reads_all_and_seals_only_in_its_own_name(stack, tmp_path):
    await granted(stack)
    assert json.loads(by(stack, "ci", "audit", "changes", "--json").stdout) == changes(stack)
    assert "intact: 1 record" in by(stack, "ci", "audit", "verify").stdout
    assert "1 same" in by(stack, "ci", "replay").stdout
    assert "400d" in by(stack, "ci", "audit", "retention").stdout
    by(stack, "ci", "policy", "test", "-", input=by(stack, "ci", "policy", "get").stdout)
    (keys := tmp_path / "keys.json").write_text(by(stack, "ci", "audit", "keys").stdout)
    assert keys.read_text() == stack.command("audit", "keys").stdout

    def verify(export, code=0):
        flags = "--keys", keys, "--json"
        return json.loads(command("audit", "verify", "-", *flags, input=export, code=code).stdout)

    own, roots = by(stack, "ci", "audit", "export").stdout, stack.command("audit", "export").stdout
    assert (verify(own)["sealed_by"], verify(roots)["sealed_by"]) == ("ci", "root")
    assert "not by root" in verify(own)["notes"][0]
    part = by(stack, "ci", "audit", "export", "--since", "1h").stdout
    assert "only the period that ci chose" in verify(part)["notes"][-1]

    viewer = read_credentials(stack.folder / "operators" / "ci.creds", OperatorCredentials)
    *lines, last = roots.splitlines()
    seal = json.loads(last)
    sealed = json.loads(seal["frame"].partition("\n")[2])
    seal["frame"] = PrivateKey(viewer.named.private_key).frame("export", sealed).decode()
    passed_off = verify("\n".join([*lines, json.dumps(seal)]), code=1)
    assert (passed_off["sealed_by"], passed_off["problems"][0]["kind"]) == (None, "seal")


def added(stack, name):
    stack.command("operator", "add", name, "--role", "viewer")
    return read_credentials(stack.folder / "operators" / f"{name}.creds", OperatorCredentials)


async def test_a_viewer_can_leave_nothing_out_of_an_export_nor_seal_one_again(stack, tmp_path):
    viewer, key = added(stack, "gone"), PrivateKey.generate()
    first, *lines, _ = by(stack, "gone", "audit", "export").stdout.splitlines()
    async with open_store(viewer.store, "test") as store:
        header = plain(await _ask_for_header(store, Selection(), key.public))
    stack.command("operator", "remove", "gone")

    def verify(header, lines, key, code):
        sealer, count = Sealer(), sum(line.startswith('{"type":"record"') for line in lines)
        text = b"".join(sealer.line(line.encode()) for line in (json.dumps(header), *lines))
        (tmp_path / "export").write_bytes(text + sealer.seal(count, key))
        found = stack.command("audit", "verify", tmp_path / "export", "--json", code=code)
        return {each["kind"] for each in json.loads(found.stdout)["problems"]}

    cut = [line for line in lines if not line.startswith('{"type":"change"')]
    assert verify(header, lines, key, 0) == set()
    assert verify(header, cut, key, 1) == {"missing"}
    first_change, last_change = header["others"]["change"]
    subject = policy_subject(digest(b"{}"))
    stand_ins = [
        _other_line("change", StreamEntry(sequence, 1.0, subject, b"{}")).decode()
        for sequence in range(first_change, last_change + 1)
    ]
    assert verify(header, stand_ins + cut, key, 1) == {"missing"}
    assert verify(header, lines[: last_change - 1] + stand_ins[-1:] + cut, key, 1) == {"missing"}
    assert verify(json.loads(first), lines, PrivateKey(viewer.named.private_key), 1) == {"seal"}
    assert verify(header | {"others": {}, "changes_digest": None}, cut, key, 1) == {"seal"}
    stack.command("audit", "verify", "--against", tmp_path / "export", code=2)


async def test_only_a_viewers_first_forbidden_orders_are_recorded(stack):
    async with controlling(added(stack, "busy")) as control:
        for _ in range(25):
            with pytest.raises(Denied, match="needs the role responder"):
                await control.hold("planner", None, "x" * 100_000)
    found = changes(stack, "--operator", "busy")
    assert [(c["outcome"], c["details"]["agent"]) for c in found] == [("refused", "planner")] * 20
    assert len(json.dumps(found)) < 20_000


def test_an_export_verifies_after_the_seal_is_replaced(tmp_path):
    export = tmp_path / "export"
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1") as stack:
        stack.command("audit", "export", "--out", export)
        stack.command("rotate", "operator")
        stack.command("audit", "verify", export)
    assert json.loads(stack.command("audit", "verify", export, "--json").stdout)["intact"]
    alone = "--creds", stack.folder / "operator.creds"
    found = json.loads(command("audit", "verify", export, *alone, "--json", code=1).stdout)
    assert [each["kind"] for each in found["problems"]] == ["seal", "untrusted"]
    assert all("--keys" in each["message"] for each in found["problems"])


@pytest.mark.parametrize("kind", [WorkerCredentials, ArchiverCredentials])
async def test_no_service_can_write_the_log(stack, kind):
    path = stack.folder / f"{kind.__struct_config__.tag}.creds"
    async with open_store(read_credentials(path, kind).store, "test") as store:
        last = await StreamReader(store, CHANGES).last_sequence()
        with pytest.raises(Unavailable):
            await store.append(ENTRY_SUBJECT, b"forged", "1")
        assert await StreamReader(store, CHANGES).last_sequence() == last


def test_a_command_that_is_killed_leaves_its_entry(stack, tmp_path):
    before = stack.command("policy", "get").stdout
    (path := tmp_path / "policy.json").write_text(json.dumps(OPEN_POLICY))
    setting = [CAPNEG, "policy", "set", path, "--dir", stack.folder]
    # It waits for a worker to follow the change up, and so cannot end first.
    (worker,) = stack.info["pids"]["workers"]
    os.kill(worker, signal.SIGSTOP)
    try:
        with background(setting, tmp_path / "log") as process:
            wait_for(lambda: stack.command("policy", "get").stdout != before)
            process.kill()
    finally:
        os.kill(worker, signal.SIGCONT)
    last = changes(stack)[-1]
    assert (last["action"], last["outcome"]) == ("policy.set", "unfinished")
    stack.command("audit", "verify")


def test_a_restore_brings_the_changes_back(stack, tmp_path):
    kept = changes(stack)
    stack.command("store", "backup", tmp_path / "backup.zip")
    stack.set_policy({"rules": []})
    stack.restore(tmp_path / "backup.zip")
    restored = changes(stack)
    assert restored[: len(kept)] == kept
    assert "policy.set" not in [each["action"] for each in restored[len(kept) :]]
    found = json.loads(stack.command("audit", "verify", "--json", code=1).stdout)
    assert {each["kind"] for each in found["problems"]} == {"gap"}


async def test_a_full_audit_stops_no_revocation(tmp_path):
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1", "--no-archiver") as stack:
        grant = await granted(stack)
        async with stack.store() as store:
            used = (await AuditCapacity.of(store, DECISIONS)).used
            await update_stream(store, DECISIONS, max_bytes=used)
        assert "is full" in stack.command("audit", "retention", code=3).stderr
        await asyncio.to_thread(stack.command, "revoke", grant.id)
        last = changes(stack, "--agent", grant.holder)[-1]
    assert (last["outcome"], last["details"]["grant_id"]) == ("done", grant.id)
