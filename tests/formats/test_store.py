"""Today's broker opens what each release stored, and finds all of it."""

import json
import shutil
from types import SimpleNamespace

import msgspec
import pytest

import capneg
from capneg._readers import read_credentials
from capneg_ops.stack.network import free_ports, is_free
from capneg_ops.stack.servers import find_programs
from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.wire import Cursor
from capneg_workers import stored_epochs
from tests.formats.release import as_then
from tests.support.documents import decision_of, needing
from tests.support.guards import denial, verdict
from tests.support.nats_users import is_refused
from tests.support.processes import CAPNEG, background
from tests.support.stack import Stack
from tests.support.waiting import take, until, wait_for


def listening(process, port, log):
    wait_for(lambda: process.poll() is not None or not is_free("127.0.0.1", port))
    assert process.poll() is None, log.read_text()


def output(stack, *words):
    return json.loads(stack.command(*words, "--json").stdout)


@pytest.fixture(scope="module")
def upgraded(release, tmp_path_factory):
    """`capneg up` on the release's folder. It is used through the release's own credentials."""
    parent = tmp_path_factory.mktemp("upgraded")
    folder, log = release.stack_on(parent / "stack", *free_ports(4)), parent / "up.log"
    # `up` writes some of them anew.
    kept = shutil.copytree(folder, parent / "kept", ignore=shutil.ignore_patterns("data"))
    with background([CAPNEG, "up", "--dir", folder, "--workers", "1"], log) as process:
        wait_for(lambda: process.poll() is not None or (folder / "stack.json").exists())
        assert process.poll() is None, log.read_text()
        shutil.copy(folder / "stack.json", kept)
        stack = Stack(kept, process, log)
        stack.found = {words: output(stack, *words.split()) for words in ("agents", "audit list")}
        yield stack
    assert "Traceback" not in (folder / "logs" / "worker-1.log").read_text()


async def test_the_upgrade_voids_nothing(upgraded):
    async with upgraded.store() as store:
        assert (await stored_epochs(store)).current == 0


async def test_the_releases_worker_is_ended_with_its_wider_rights(upgraded):
    old = read_credentials(upgraded.folder / "worker.creds", WorkerCredentials)
    await until(lambda: is_refused(old.store))
    await until(lambda: is_refused(old.bus))


def test_the_listings_are_as_they_were(release, upgraded):
    found = upgraded.found | {"audit calls": output(upgraded, "audit", "calls")}
    found["approvals"] = output(upgraded, "approvals")
    then = {words: release.expected["listings"][words] for words in found}
    assert all(then.values())
    assert as_then(found, then) == then


async def test_old_credentials_negotiate_under_the_old_policy(release, upgraded):
    own_key = upgraded.creds("keeper").with_suffix(".pem")
    async with (
        upgraded.connect("coder") as coder,
        upgraded.connect("planner", timeout=30) as planner,
        upgraded.connect("keeper", key=own_key, timeout=30) as keeper,
    ):
        await coder.advertise({"agent": "coder"} | release.expected["offers"]["coder"], timeout=30)
        wish = {"want": {"tools": ["*"], "scope": {"read": ["/**"]}}}
        for agent in (planner, keeper):
            decision = (await agent.negotiate("coder", {"agent": agent.name} | wish)).decision
            assert decision.agreed.tools == ("read_file",)
            assert decision.allows(read="/project/a.py")
            assert not decision.allows(read="/project/secrets/key")

    # With these records after the old ones.
    flags = "--against", release.folder / "audit.jsonl"
    report, count = output(upgraded, "audit", "verify", *flags), len(upgraded.found["audit list"])
    assert report["intact"]
    assert report["records"] >= count + 2
    assert output(upgraded, "replay")["same"] == report["records"]


async def test_holds_removals_and_approvals_stand(release, upgraded):
    async def outcome(name, provider, tool):
        async with upgraded.connect(name, timeout=30) as agent:
            return (await decision_of(agent.negotiate(provider, needing(agent, tool)))).outcome

    async with upgraded.connect("coder") as coder, upgraded.connect("vetted") as vetted:
        for agent in (coder, vetted):
            offer = release.expected["offers"][agent.name]
            await agent.advertise({"agent": agent.name} | offer, timeout=30)
        cases = {
            ("tester", "coder", "read_file"): "agreed",
            ("blocked", "coder", "read_file"): "rejected",
            ("blocked", "vetted", "kept"): "agreed",
            ("suspended", "vetted", "kept"): "rejected",
            ("tester", "vetted", "approved"): "agreed",
            ("tester", "vetted", "waiting"): "rejected",
        }
        assert {case: await outcome(*case) for case in cases} == cases
        with pytest.raises(capneg.InvalidInput) as refusal:
            await outcome("removed", "coder", "read_file")
        assert refusal.value.code == "unauthenticated"


@pytest.fixture(params=["folder", "backup"])
def in_its_day(request, release, upgraded, tmp_path):
    """The release's NATS configuration and worker's credentials, while its grants were live."""
    nats, http, *unused = free_ports(4)
    folder, log = release.stack_on(tmp_path / "stack", nats, *unused, http), tmp_path / "log"
    if request.param == "backup":
        shutil.rmtree(folder / "data")
    config = folder / "nats.conf"
    config.write_text(config.read_text().replace('"data"', json.dumps(str(folder / "data"))))
    stack, redis = Stack(folder, None, log), upgraded.info["redis_url"].removesuffix("/0") + "/1"
    stack.is_restored = request.param == "backup"
    worker = [CAPNEG, "worker", "--dir", folder, "--redis-url", redis, f"--http=127.0.0.1:{http}"]
    with background([find_programs()[0], "--config", config], log) as server:
        wait_for(lambda: server.poll() is not None or "Server is ready" in log.read_text())
        if request.param == "backup":
            stack.command("store", "restore", release.folder / "store.zip")
        counts = {each["stream"]: each["messages"] for each in output(stack, "store", "status")}
        # The epoch, the budgets' gap, the list of keys and their history.
        counts["KV_capneg-config"] -= 4 * stack.is_restored
        assert as_then(counts, release.expected["messages"]) == release.expected["messages"]
        with release.in_its_day() as env, background(worker, log, env) as process:
            listening(process, http, log)
            yield stack
    assert "Traceback" not in log.read_text()


async def test_old_grants_revocations_and_cursors_hold(release, in_its_day):
    stack, expected = in_its_day, release.expected
    grants = {name: SimpleNamespace(**each) for name, each in expected["grants"].items()}
    if stack.is_restored:
        async with stack.connect("coder", timeout=30) as coder:
            guard = await coder.guard()
            assert (
                verdict(guard, grants["agreed"]) == verdict(guard, grants["revoked"]) == "revoked"
            )
        return
    listed = expected["listings"]["grants --all"]
    assert as_then(output(stack, "grants", "--all"), listed) == listed

    async with stack.connect("coder", timeout=30) as coder, stack.connect("planner") as planner:
        guard = await coder.guard()
        verdicts = {name: verdict(guard, grant) for name, grant in grants.items()}
        assert verdicts == {name: grant.verdict for name, grant in grants.items()}
        assert (verdicts["agreed"], verdicts["revoked"]) == ("allowed", "revoked")

        # The grant is bound to the key that the planner had before its rotation.
        token, call = grants["agreed"].token, {"method": "POST", "url": "https://coder.example/"}
        proof = planner.proof(token, **call)
        assert guard.check(token, proof=proof, **call, read="/project/a.py").holder == "planner"

        first, *later = expected["events"]
        heard = await take(planner.events(after=first["cursor"]), len(later))
        heard = [
            msgspec.to_builtins(event)
            | {"cursor": str(Cursor.parse(event.cursor)._replace(confirmation=None))}
            for event in heard
        ]
        assert as_then(heard, later) == later

        await planner.revoke(grants["agreed"].id, timeout=30)
        await denial(guard, grants["delegated"])
