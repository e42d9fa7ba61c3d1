"""Hold the calls over the bus against what their functions wrote down, and against their grants."""

import math
from collections import Counter, defaultdict

import capneg
from tests.faults import workload
from tests.faults.checker import LATE_SECONDS, earliest, offline_decision

_PERHAPS_RAN = ("revoked", "expired", "unconfirmed", "timeout", "replica_lost", "closing")
_LEASE = "the lease"


def call_violations(history):
    """Each is a line that starts with the name of the promise."""
    steps = defaultdict(list)
    for step in history.steps:
        steps[step.serial].append(step)
    asked, done = (history.endings(acknowledged=each) for each in (False, True))
    found = [*_budgets(history, steps), *_voided_renewals(history)]
    for call in history.tool_calls:
        own = steps.pop(call.serial, [])
        problems = [
            *_once(call, own),
            *_answers(call, own),
            *_authority(history, call, own),
            *_endings(history, call, own, asked, done),
            *_wait(call),
        ]
        found += [f"{problem} ({call.tool} {call.serial})" for problem in problems]
    found += [f"once: {serial} ran, and nobody called it" for serial in steps]
    return found + [f"recovery: no {kind} worked after the fault" for kind in unproven(history)]


def _once(call, steps):
    if (runs := len({step.run for step in steps})) > 1:
        yield f"once: a call ran {runs} times"
    may_have_run = not call.error or isinstance(call.error, capneg.CallFailed)
    if steps and not (may_have_run or call.error.code in _PERHAPS_RAN):
        yield f"did not run: a call ran, and its caller got {call.error.code}: {call.error}"


def _answers(call, steps):
    if not set(call.values) <= set(steps) or any(step.tool != call.tool for step in steps):
        yield "result: a caller got what its call did not give"
    if [each.index for each in call.values] != list(range(len(call.values))):
        yield "stream: its items are out of order, repeated or missing"
    if call.ended and not call.error and len(call.values) != call.arguments.get("items", 1):
        yield f"stream: it ended with no error after {len(call.values)} items"


def _authority(history, call, steps):
    if call.under:
        request, decision = call.under.request, offline_decision(history, call.under)
    else:
        request = workload.brief(history.lease_holder)
        decision = capneg.decide(request, history.descriptor, history.policy)
    is_granted = call.tool in decision.agreed.tools
    fits = "arguments" not in request or call.arguments.get("amount", 0) <= workload.MOST_AMOUNT
    if steps and not (is_granted and fits):
        yield "grant: a call ran that it does not allow"
    for step in steps:
        if step.caller != request["agent"] or (call.under and step.grant_id != call.under.grant.id):
            yield "grant: a call ran as another holder, or under another grant"
    if call.error and call.error.code == "not_granted" and is_granted and fits:
        yield "grant: a call that it allows is denied"


def _endings(history, call, steps, asked, done):
    """A replica checks a value after the function has made it, so one that arrives was made in
    time. For any other step, the check came first, and a busy machine may lie between them."""
    ended = earliest(done, call.under) if call.under else math.inf
    for step in steps:
        time = step.time - (0 if step in call.values else LATE_SECONDS)
        if time > ended + history.replicas[step.replica]:
            yield f"revocation: a call ran or yielded past the bound of {step.replica}"
        # Under a lease, a replica holds a value back while it checks the next grant, which then
        # covers it.
        if history.unix(time if call.under else step.time - LATE_SECONDS) > step.expires_at:
            yield "expiry: a call ran or yielded after its grant had expired"
    if call.error and call.error.code == "revoked":
        losses = (loss.began for loss in history.losses)
        since = earliest(asked, call.under) if call.under else min(losses, default=math.inf)
        if call.ended < since:
            yield "revocation: a call is denied as revoked, and nobody revoked it"


def _voided_renewals(history):
    """The history does not have the lease's grants, but one that was used before a loss is void."""
    for loss in history.losses:
        void = {step.grant_id for step in history.steps if step.time < loss.began}
        for call in history.tool_calls:
            for step in () if call.under else call.values:
                if (
                    step.grant_id in void
                    and step.time > loss.began + history.replicas[step.replica]
                ):
                    yield "revocation: a call ran or yielded under a lease's grant that was void"


def _budgets(history, steps):
    """A call that failed may have spent. A loss suspends the budgets from before it."""
    spenders = defaultdict(list)
    for call in history.tool_calls:
        if call.tool == "write_file" and not (call.under and "budgets" not in call.under.request):
            spenders[call.under.grant.id if call.under else _LEASE].append(call)
    for account, calls in spenders.items():
        if (ran := sum(call.serial in steps for call in calls)) > workload.BUDGET:
            yield f"budget: {ran} calls ran under {account}, which has {workload.BUDGET}"
        codes = Counter(call.error and call.error.code for call in calls)
        most_spent = len(calls) - codes["over_budget"] - codes["not_granted"]
        if codes["over_budget"] and most_spent < workload.BUDGET and not history.losses:
            yield f"budget: that of {account} is denied after {most_spent} calls"


def _wait(call):
    if (waited := (call.ended or math.inf) - call.began) > call.longest + LATE_SECONDS:
        yield f"wait: a call with a timeout of {call.timeout} took {waited:.1f} s"


def unproven(history):
    """The kinds of call that have not worked since the fault was mended."""
    living = history.replicas.keys() - history.killed_replicas
    kinds = {f"{tool} at {name}" for tool in ("read_file", "search") for name in living}
    kinds |= {"call under the lease", "call under a budget"}
    for call in history.tool_calls:
        if call.began >= history.mended and call.ended and call.values and not call.error:
            kinds.discard(f"{call.tool} at {call.values[0].replica}")
            if not call.under:
                kinds.discard("call under the lease")
            elif call.tool == "write_file" and "budgets" in call.under.request:
                kinds.discard("call under a budget")
    return sorted(kinds)


def unexcused_calls(history, excuses, spares_calls):
    """The errors that the fault does not explain. A busy machine is enough to leave the strict
    replica unconfirmed, or the brief lease with no grant."""
    for call in history.tool_calls:
        if not call.has_failed or (error := call.error).code == "unconfirmed":
            continue
        is_of_lease = not call.under and (error.code in ("expired", "renewing") or excuses(error))
        if not (is_of_lease or (isinstance(error, capneg.Unavailable) and not spares_calls)):
            yield f"error: a call over the bus got {error.code}: {error}"
