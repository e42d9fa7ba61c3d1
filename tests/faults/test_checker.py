"""The checker can fail: it finds each violation that is planted in a sound history."""

import copy
import dataclasses

import pytest
from msgspec.structs import replace

import capneg
from capneg_schemas.records import Epoch
from tests.faults import workload
from tests.faults.checker import LATE_SECONDS, unexcused, violations
from tests.faults.history import Call, Check, Finding, History, Loss

PLANTED = {}
GAP = Finding("gap", "the store went back in time")


def planting(finding):
    def note(plant):
        PLANTED[plant.__name__] = plant, finding

    return note


@dataclasses.dataclass
class Run:
    """One of each call. The times are made up, and the grants and records are real."""

    history: History
    kept: Call
    revoked: Call
    child: Call
    rejected: Call
    revocation: Call

    def record_of(self, call):
        return next(r for r in self.history.records if r.id == (call.grant or call.error).id)

    def check(self, time, call, verdict, tool="read_file"):
        self.history.checks.append(Check(time, "guard", call, tool, verdict))

    def lose_tail(self):
        """All since 0.5 goes at 20, and is reported. What remains is sound."""
        history = self.history
        history.losses.append(Loss(20, 25, "a tail"))
        history.epochs.append(Epoch(1, began=26_000, lost_since=500, cause="a tail"))
        history.findings += [GAP, Finding("damaged", "its request is gone", (1, 1))]
        history.records.remove(self.record_of(self.kept))
        history.revoked_in_store.clear()
        history.last_checks[0] = history.last_checks[0]._replace(verdict="revoked")
        self.check(21.9, self.kept, "allowed")

    def report_gap_since(self, seconds):
        self.history.epochs[0] = replace(self.history.epochs[0], lost_since=1000 * seconds)


@pytest.fixture(scope="module")
def made():
    return []


@pytest.fixture
async def run(made, stack):
    if not made:
        made.append(await sound_run(stack))
    history, *calls = (getattr(made[0], field.name) for field in dataclasses.fields(Run))
    # A grant is frozen, and its key cannot be copied.
    shared = [*history.records, *(call.grant or call.error for call in calls)]
    return copy.deepcopy(made[0], {id(each): each for each in shared if each})


async def sound_run(stack):
    lead, provider, tester = await stack.enrol("planner-lead", "coder", "tester")
    async with (
        stack.connect(lead, timeout=30) as planner,
        stack.connect(provider, timeout=30) as coder,
    ):
        await coder.advertise(offer := workload.descriptor(provider))
        kept, revoked = (Call(10, 0, workload.plain(lead, n), ended=1) for n in (1, 2))
        for call in (kept, revoked):
            call.grant = await planner.negotiate(provider, call.request)
        child = Call(10, 1, workload.plain(tester, 3), revoked, ended=2)
        child.grant = await planner.delegate(revoked.grant, tester, child.request)
        request = workload.plain(lead, 4) | {"require": {"tools": ["fly"]}}
        with pytest.raises(capneg.Rejected) as refusal:
            await planner.negotiate(provider, request)
    rejected = Call(10, 0, request, ended=1, error=refusal.value)
    revocation = Call(10, 10, subject=revoked, ended=11)
    calls = [kept, revoked, child, rejected, revocation]
    verdicts = zip(calls, ("allowed", "revoked", "revoked"), strict=False)
    history = History(
        offer,
        None,
        max_silence={"guard": 2},
        calls=calls,
        checks=[Check(12, "guard", revoked, "read_file", "allowed")],
        last_checks=[Check(99, "guard", call, "read_file", verdict) for call, verdict in verdicts],
        records=await stack.records(lead) + await stack.records(tester),
        revoked_in_store={revoked.grant.id},
        began=0,
        unix_offset=0,
    )
    return Run(history, *calls)


@planting("has 0 records")
def a_grant_with_no_record(run):
    run.history.records.remove(run.record_of(run.kept))


@planting("has 0 records")
def a_rejection_with_no_record(run):
    run.history.records.remove(run.record_of(run.rejected))


@planting("has 2 records")
def a_grant_with_two_records(run):
    run.history.records.append(run.record_of(run.kept))


@planting("is not what its caller got")
def a_record_of_another_agreement(run):
    run.history.records.remove(record := run.record_of(run.kept))
    run.history.records.append(replace(record, decision=run.rejected.error.decision))


@planting("have 2 grants")
def a_second_grant_for_one_request(run):
    run.history.records.append(replace(run.record_of(run.kept), id="twin", grant_id="twin"))


@planting("have 1 grants")
def a_grant_for_a_request_that_was_rejected(run):
    run.history.records.append(replace(run.record_of(run.rejected), id="twin", grant_id="twin"))


@planting("2 calls got")
def one_grant_for_two_requests(run):
    run.history.calls.append(copy.copy(run.kept))


@planting("but offline")
def a_grant_that_policy_forbids(run):
    run.history.policy = {"rules": [{"name": "none", "allow": {}}]}


@planting("but offline")
def a_rejection_of_what_is_offered(run):
    run.history.descriptor["tools"].append("fly")


@planting("is not what its caller was told")
def another_grants_token(run):
    run.kept.grant = dataclasses.replace(run.kept.grant, token=run.revoked.grant.token)


@planting("outlasts its parent")
def a_child_that_outlasts_its_parent(run):
    run.revoked.grant = dataclasses.replace(run.revoked.grant, expires_at=0)


@planting("and offline it is not")
def a_guard_that_allows_too_much(run):
    run.check(5, run.kept, "allowed", "search")


@planting("as not_granted")
def a_guard_that_allows_too_little(run):
    run.check(5, run.kept, "not_granted")


@planting("is denied as revoked, and nobody revoked it")
def a_revocation_from_nowhere(run):
    run.check(5, run.revoked, "revoked")


@planting("is allowed again")
def a_revoked_grant_that_returns(run):
    run.check(12.1, run.revoked, "revoked")
    run.check(12.2, run.revoked, "allowed")


@planting("past the guard's bound")
def a_child_that_is_allowed_long_after_its_parent_was_revoked(run):
    run.check(13.1, run.child, "allowed")


@planting("was delegated from a revoked grant")
def a_delegation_after_the_revocation(run):
    run.child.began, run.child.ended = 12, 13


@planting("is not delegated, and nobody revoked it")
def a_delegation_that_is_refused_for_nothing(run):
    refusal = capneg.Denied("", code="revoked")
    run.history.calls.append(Call(10, 0, run.child.request, run.kept, ended=1, error=refusal))


@planting("is not in the store")
def a_revocation_that_is_lost(run):
    run.history.revoked_in_store.clear()


@planting("is unconfirmed at guard in the end")
def a_guard_that_never_recovers(run):
    run.history.last_checks[0] = run.history.last_checks[0]._replace(verdict="unconfirmed")


@planting("was not asked about 3 grants")
def a_guard_that_was_left_out(run):
    run.history.max_silence["other"] = 2


@planting("wait:")
def a_call_that_outlasts_its_timeout(run):
    run.kept.ended = run.kept.timeout + LATE_SECONDS + 1


@planting("wait:")
def a_call_that_never_ends(run):
    run.history.calls.append(Call(10, 0, run.kept.request))


@planting("had ended before the guard began")
def a_new_guard_that_allows_what_was_revoked(run):
    run.history.guards_began["guard"] = 11.5


@planting("confirmed by a node that was cut off")
def a_guard_that_believes_a_minority(run):
    run.history.cut_off["guard"] = 20, 40
    run.check(26.1, run.kept, "allowed")


@planting("began for no loss")
def a_false_alarm(run):
    run.history.epochs.append(Epoch(1, began=26_000, lost_since=0, cause="an election"))


@planting("began for no loss")
def two_epochs_for_one_loss(run):
    run.lose_tail()
    run.history.epochs.append(Epoch(2, began=27_000, lost_since=0, cause="a tail"))


@planting("none began after a loss")
def a_loss_that_nobody_notices(run):
    run.lose_tail()
    run.history.epochs.clear()


@planting("past the guard's bound")
def a_grant_that_outlives_a_loss(run):
    run.lose_tail()
    run.check(22.1, run.kept, "allowed")


@planting("is allowed again")
def a_revocation_that_a_loss_takes_back(run):
    run.lose_tail()
    run.check(12.5, run.revoked, "revoked")
    run.check(26, run.revoked, "allowed")


@planting("is denied as revoked, and nobody revoked it")
def a_later_grant_that_is_void(run):
    run.lose_tail()
    run.kept.began, run.kept.ended = 27, 28
    run.check(29, run.kept, "revoked")


@planting("was delegated from a revoked grant")
def a_delegation_of_a_void_grant(run):
    run.lose_tail()
    run.child.subject, run.child.began, run.child.ended = run.kept, 27, 28


@planting("has 0 records")
def a_record_lost_from_before_the_gap(run):
    run.lose_tail()
    run.report_gap_since(2)


@planting("is not in the store")
def a_revocation_lost_from_before_the_gap(run):
    run.lose_tail()
    run.report_gap_since(12)


@planting("is not in the store")
def a_revocation_lost_after_the_loss(run):
    run.lose_tail()
    run.revocation.began, run.revocation.ended = 25.5, 27


@planting("1 earlier records are gone")
def an_old_record_that_goes_with_the_tail(run):
    run.lose_tail()
    run.history.vanished += [0.1, 0.6]


@planting("0 gaps for 1 epochs")
def a_gap_that_verify_leaves_out(run):
    run.lose_tail()
    run.history.findings.remove(GAP)


@planting("verify: missing, and in no gap")
def damage_outside_the_gap(run):
    run.lose_tail()
    run.history.findings.append(Finding("missing", "it is gone", (27, 28)))


@planting("verify: edited, and in no gap")
def a_changed_segment(run):
    run.history.findings.append(Finding("edited", "the archive's file has been changed"))


@planting("lease: its grant is revoked")
def a_lease_that_keeps_its_void_grant(run):
    run.history.lease = "revoked"


@planting("disk: it had no room")
def an_error_that_does_not_name_the_disk(run):
    run.history.about_the_disk.append("JetStream failed: nats: timeout")


async def test_a_sound_history_passes(run):
    assert violations(run.history) == []
    run.lose_tail()
    assert violations(run.history) == []


async def test_only_a_grant_that_may_be_lost_may_be_unknown(run):
    def errors():
        return list(unexcused(run.history, lambda _: False))

    unknown = capneg.Denied("who?", code="unknown_grant")
    run.history.calls.append(Call(10, 30, subject=run.kept, ended=31, error=unknown))
    assert errors() == ["error: a caller got unknown_grant: who?"]
    run.lose_tail()
    assert errors() == []


@pytest.mark.parametrize("name", PLANTED)
async def test_it_finds(run, name):
    plant, finding = PLANTED[name]
    plant(run)
    assert any(finding in line for line in violations(run.history)), violations(run.history)
