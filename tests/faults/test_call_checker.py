"""The checker of calls can fail: it finds each violation that is planted in a sound history."""

from types import SimpleNamespace

import pytest

import capneg
from tests.faults import workload
from tests.faults.call_checker import call_violations, unexcused_calls
from tests.faults.checker import LATE_SECONDS
from tests.faults.history import Call, History, Loss, Step, ToolCall

PLANTED = {}
EXPIRY = 1000


def planting(finding):
    def note(plant):
        PLANTED[plant.__name__] = plant, finding

    return note


class Run:
    """All is made up. A grant is revoked from 10 to 11, and the fault is over at 50."""

    def __init__(self):
        self.history = history = History(
            workload.descriptor("coder"),
            workload.POLICY,
            replicas={"strict": 2},
            lease_holder="planner",
            mended=50,
            unix_offset=0,
        )
        self.budgeted = self._granted("budgeted", workload.budgeted("planner", 1))
        self.revoked = self._granted("revoked", workload.plain("planner", 2))
        self.child = self._granted("child", workload.plain("tester", 3), self.revoked)
        history.calls.append(Call(10, 10, subject=self.revoked, ended=11))
        self.call(12.9, "read_file", self.child)
        self.fail(14, "read_file", self.child, "revoked")
        self.fail(2, "bash", self.budgeted, "not_granted")
        self.fail(2, "write_file", self.budgeted, "not_granted", amount=101)
        self.unary = self.call(51, "read_file", self.budgeted)
        self.stream = self.call(51, "search", self.budgeted, items=3)
        self.leased = self.call(51, "read_file", None)
        self.spends = [self.call(51, "write_file", self.budgeted) for _ in range(workload.BUDGET)]
        self.fail(52, "write_file", self.budgeted, "over_budget")

    def _granted(self, name, request, parent=None):
        agreed = SimpleNamespace(tools=["read_file"])
        grant = SimpleNamespace(id=name, decision=SimpleNamespace(agreed=agreed))
        self.history.calls.append(call := Call(10, 0, request, parent, ended=1, grant=grant))
        return call

    def _made(self, time, tool, under, arguments):
        arguments = {"serial": len(self.history.tool_calls), **arguments}
        self.history.tool_calls.append(ToolCall(tool, arguments, under, 10, time, ended=time + 1))
        return self.history.tool_calls[-1]

    def call(self, time, tool, under, **arguments):
        call = self._made(time, tool, under, arguments)
        holder, grant = (under.request["agent"], under.grant.id) if under else ("planner", "leased")
        call.values = [
            Step(call.serial, "a run", index, "strict", tool, holder, grant, EXPIRY, time)
            for index in range(arguments.get("items", 1))
        ]
        self.history.steps += call.values
        return call

    def fail(self, time, tool, under, code, **arguments):
        self._made(time, tool, under, arguments).error = capneg.Denied("no", code=code)

    def forget(self, call):
        self.history.tool_calls.remove(call)
        self.history.steps = [step for step in self.history.steps if step.serial != call.serial]

    def ran_unheard(self, call, **changes):
        self.history.steps.append(call.values[0]._replace(**changes))


def lose_answer(call, code):
    call.values, call.error = [], capneg.Unavailable("no", code=code)


@planting("once: a call ran 2 times")
def a_second_run(run):
    run.ran_unheard(run.unary, run="another")


@planting("nobody called it")
def a_run_with_no_call(run):
    run.ran_unheard(run.unary, serial=999)


@planting("grant: a call ran that it does not allow")
def a_tool_that_is_not_granted(run):
    run.call(2, "bash", run.budgeted)


@planting("grant: a call ran that it does not allow")
def a_tool_that_the_lease_lacks(run):
    run.call(2, "deploy", None)


@planting("grant: a call ran that it does not allow")
def an_argument_past_its_rule(run):
    run.spends[0].arguments["amount"] = workload.MOST_AMOUNT + 1


@planting("as another holder")
def another_holder(run):
    run.ran_unheard(run.unary, caller="tester")


@planting("under another grant")
def another_grant(run):
    run.ran_unheard(run.unary, grant_id="child")


@planting("a call that it allows is denied")
def a_denial_of_what_is_granted(run):
    run.fail(2, "search", run.budgeted, "not_granted")


@planting("budget: 5 calls ran")
def a_call_past_the_budget(run):
    run.call(53, "write_file", run.budgeted)


@planting("budget: 5 calls ran under the lease")
def a_renewal_that_refills_the_budget(run):
    for _ in range(workload.BUDGET + 1):
        run.call(53, "write_file", None)


@planting("is denied after 3 calls")
def a_call_that_spent_twice(run):
    run.forget(run.spends[0])


@planting("past the bound of strict")
def a_result_past_the_bound(run):
    run.call(13.1, "read_file", run.revoked)


@planting("past the bound of strict")
def a_result_past_the_bound_of_the_parent(run):
    run.call(13.1, "read_file", run.child)


@planting("past the bound of strict")
def a_function_that_is_not_cancelled(run):
    run.ran_unheard(run.call(9, "read_file", run.revoked), index=1, time=13.1 + LATE_SECONDS)


@planting("past the bound of strict")
def a_result_after_a_loss(run):
    run.history.losses.append(Loss(20, 25, "a tail"))


@planting("a lease's grant that was void")
def a_lease_that_outlives_a_loss(run):
    run.call(2, "read_file", None)
    run.history.losses.append(Loss(20, 25, "a tail"))


@planting("expiry")
def a_result_after_the_expiry(run):
    run.call(EXPIRY + 0.1, "read_file", run.budgeted)


@planting("expiry")
def a_result_long_after_a_leases_expiry(run):
    run.call(EXPIRY + LATE_SECONDS + 0.1, "read_file", None)


@planting("nobody revoked it")
def a_denial_before_the_revocation(run):
    run.fail(2, "read_file", run.revoked, "revoked")


@planting("result: a caller got")
def the_result_of_another_call(run):
    run.unary.values = run.leased.values


@planting("out of order")
def items_that_changed_places(run):
    run.stream.values.reverse()


@planting("out of order")
def an_item_that_is_missing_before_an_error(run):
    del run.stream.values[1]
    run.stream.error = capneg.Unavailable("no", code="replica_lost")


@planting("ended with no error after 2 items")
def a_stream_that_is_cut_short(run):
    run.stream.values.pop()


@planting("wait:")
def a_call_that_ends_late(run):
    run.unary.ended += 10 + LATE_SECONDS


@planting("wait:")
def a_call_with_no_timeout_that_never_ends(run):
    run.unary.timeout = run.unary.ended = None


@planting("recovery: no search at strict")
def no_stream_after_the_fault(run):
    run.stream.began = 49


@planting("recovery: no read_file at patient")
def a_replica_that_is_never_called_again(run):
    run.history.replicas["patient"] = 15


@planting("recovery: no call under the lease")
def a_lease_that_stays_broken(run):
    lose_answer(run.leased, "timeout")


@planting("recovery: no call under a budget")
def budgets_that_stay_broken(run):
    for call in run.spends:
        lose_answer(call, "timeout")


def test_a_sound_history_passes():
    run = Run()
    for code in ("timeout", "replica_lost", "closing", "unconfirmed"):
        lose_answer(run.call(2, "read_file", run.budgeted), code)
    assert call_violations(run.history) == []


@pytest.mark.parametrize("name", PLANTED)
def test_it_finds(name):
    plant, finding = PLANTED[name]
    plant(run := Run())
    assert any(finding in line for line in call_violations(run.history))


@pytest.mark.parametrize(
    "code", ["no_replica", "bus_unavailable", "not_served", "busy", "over_budget", "invalid_input"]
)
def test_it_finds_a_call_that_ran_although_its_error_says_otherwise(code):
    run = Run()
    lose_answer(call := run.call(2, "read_file", run.budgeted), code)
    (found,) = call_violations(run.history)
    assert found.startswith(f"did not run: a call ran, and its caller got {code}")
    assert found.endswith(f"(read_file {call.serial})")


def test_only_a_fault_on_the_way_of_calls_excuses_their_errors():
    def errors(spares_calls):
        return list(unexcused_calls(run.history, lambda _: True, spares_calls))

    run = Run()
    assert errors(spares_calls=True) == []
    lose_answer(run.unary, "replica_lost")
    assert errors(spares_calls=False) == []
    assert errors(spares_calls=True) == ["error: a call over the bus got replica_lost: no"]
    run.unary.error = capneg.CallFailed("it raised")
    assert errors(spares_calls=False) == ["error: a call over the bus got call_failed: it raised"]
