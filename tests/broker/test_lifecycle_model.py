"""Random lives of grants on a real stack: every guard answers as a plain model does.

For a longer run, set LIFECYCLE_SEEDS and LIFECYCLE_ROUNDS. Keep a seed under half an hour, past
which the lifetimes that it draws no longer lie far apart.
"""

import asyncio
import collections
import contextlib
import os
import time

import pytest

import capneg
from capneg_ops.admin import policy as policies
from capneg_ops.admin.control import controlling
from capneg_ops.admin.enrolment import label_agent
from capneg_schemas.documents import Policy, convert
from tests.model.lifecycle import CALLS, Dice, World
from tests.support.stack import running_stack
from tests.support.sweep import FEW_SEEDS, seeds
from tests.support.waiting import PATIENCE

SEEDS = int(os.environ.get("LIFECYCLE_SEEDS", "1"))
ROUNDS = int(os.environ.get("LIFECYCLE_ROUNDS", seeds(4, full=4, few=2)))
GROUPS = seeds(4, full=4, few=2)
STEPS_IN_A_ROUND = 25

# No grant bounds this, so only the grant's standing decides it.
ANY_CALL = {"limits": {"unbounded": 1}}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("lifecycle")) as running:
        yield running


def answer(guard, token, caller, call):
    try:
        guard.check(token, caller=caller, **call)
    except capneg.Denied as denial:
        return denial.code
    return "allowed"


async def outcome_of(call):
    try:
        return await call
    except capneg.Error as error:
        return error


class Group:
    """A provider with its clients. Groups share the policy and the servers, and nothing else."""

    def __init__(self, seed, provider, clients, control, seen):
        self.dice = Dice(seed)
        self.provider = provider
        self.clients = {client.name: client for client in clients}
        self.control = control
        self.seen = seen
        self.world = World(self.dice.descriptor(provider.name), self.draw_rules())
        self.other_dice = Dice(f"{seed} relabelled")
        self.other_rules = self.other_dice.rules(provider.name, list(self.clients))
        self.sides = dict.fromkeys(self.clients, 0)
        self.real = {}
        self.story = [f"seed {seed}"]
        self.guard = None

    def draw_rules(self):
        return self.dice.rules(self.provider.name, list(self.clients))

    def note(self, step, *details):
        self.seen[step] += 1
        self.story.append(" ".join(map(str, [step, *details])))

    def explain(self, *details):
        return "\n".join(map(str, [*self.story[:1], *self.story[1:][-12:], *details]))

    async def start(self):
        await self.provider.advertise(self.world.descriptor)
        self.guard = await self.provider.guard()

    async def play(self):
        steps = [self.negotiate, self.delegate, self.revoke, self.change_descriptor]
        for step in self.dice.choices(steps, [6, 10, 4, 2], k=STEPS_IN_A_ROUND):
            await (step() if self.world.grants else self.negotiate())
            await self.settle()

    def pick(self):
        """Mostly a recent grant that stands, so that chains grow."""
        grants = self.world.grants
        # By the kind of lifetime and not by the clock, so that a seed mostly repeats its steps.
        standing = [g for g in grants if g is grants[-1] or not g.is_brief]
        standing = [g for g in standing if g.is_brief or not g.is_revoked]
        return self.dice.choice(standing[-2:] if standing and self.dice.chance(0.8) else grants)

    async def negotiate(self):
        name = self.dice.choice(list(self.clients))
        request = self.dice.request(name, greed=0.4)
        result = await outcome_of(self.clients[name].negotiate(self.provider.name, request))
        self.expect(request, None, result)

    async def delegate(self):
        parent, name = self.pick(), self.dice.choice(list(self.clients))
        sender = self.dice.choice([parent.holder] * 14 + list(self.clients))
        request, began = self.dice.request(name, greed=0.7), time.time()
        result = await outcome_of(self.clients[sender].delegate(self.real[parent], name, request))
        code = getattr(result, "code", None)
        if sender != parent.holder:
            self.note("delegation by a stranger")
            assert code == "not_holder", self.explain(result)
        elif began >= parent.expires_at or (code and time.time() >= parent.expires_at - 1):
            self.note("delegation of an expired grant")
            assert isinstance(result, capneg.Denied | capneg.Rejected), self.explain(result)
        elif parent.is_revoked:
            self.note("delegation of a revoked grant")
            assert code == "revoked", self.explain(result)
        else:
            self.expect(request, parent, result)

    def expect(self, request, parent, result):
        held = self.world.decide(request, parent)
        if held is None:
            self.note("rejected delegation" if parent else "rejected negotiation", request)
            assert isinstance(result, capneg.Rejected), self.explain(result)
            return
        self.note(f"grant at depth {min(len(held.lineage) - 1, 2)}", request)
        assert isinstance(result, capneg.Grant), self.explain(result)
        latest = time.time() + held.agreed["ttl_seconds"]
        due = min(latest, parent.expires_at) if parent else latest
        assert due - PATIENCE < result.expires_at <= due, self.explain(result)
        held.expires_at = result.expires_at
        self.real[held] = result
        self.world.grants.append(held)
        self.compare(self.guard, held, CALLS)

    async def revoke(self):
        held = self.pick()
        delegators = {each.holder for each in held.lineage} - {held.holder}
        roles = {
            "holder": [held.holder],
            "delegator": sorted(delegators),
            "stranger": sorted(self.clients.keys() - delegators - {held.holder}),
            "provider": [None],
            "operator": [None],
        }
        role = self.dice.choice(
            [role for role in [*roles, "delegator", "delegator"] if roles[role]]
        )
        agent = self.clients.get(self.dice.choice(roles[role]), self.provider)
        revoker = self.control if role == "operator" else agent
        self.note(f"revocation by the {role}", self.real[held].id)
        result = await outcome_of(revoker.revoke(self.real[held].id, "at random"))
        if role == "stranger":
            assert getattr(result, "code", None) == "unknown_grant", self.explain(result)
        elif isinstance(result, capneg.Error):
            assert time.time() >= held.expires_at, self.explain(result)
        else:
            held.ended_by = role

    async def change_descriptor(self):
        self.world.descriptor = self.dice.descriptor(self.provider.name)
        self.note("descriptor change", self.world.descriptor)
        await self.provider.advertise(self.world.descriptor)
        self.review("descriptor")

    def change_rules(self):
        self.world.policy = {"rules": self.draw_rules()}
        self.note("policy change", self.world.policy)

    def labelled_rules(self):
        """Each client has a rule for each value of its label. The model sees the one in force."""
        for flip, rules in enumerate((self.world.policy["rules"], self.other_rules)):
            for rule in rules:
                side = self.sides[rule["match"]["requester"]] ^ flip
                match = rule["match"] | {"requester_labels": {"side": f"s{side}"}}
                yield rule | {"name": f"{rule['name']}-{side}", "match": match}

    async def relabel(self):
        number, name = self.other_dice.choice(list(enumerate(self.clients)))
        rules, others = self.world.policy["rules"], self.other_rules
        rules[number], others[number] = others[number], rules[number]
        self.sides[name] ^= 1
        self.note("label change", name, rules[number])
        _, effect = await label_agent(self.control, name, {"side": f"s{self.sides[name]}"}, [])
        assert effect.is_settled
        self.review("label")
        await self.settle()

    async def block_or_lift(self):
        if self.world.blocked:
            self.note("lift")
            await self.control.lift(self.world.blocked.pop(), self.provider.name)
        elif self.dice.chance(0.5):
            name = self.dice.choice(list(self.clients))
            self.note("block", name)
            self.world.blocked.add(name)
            await self.control.hold(name, self.provider.name, "at random")

    def review(self, cause):
        for held in self.world.review(cause, time.time()):
            fate = "ended" if held.ended_by else "orphaned" if held.is_revoked else "spared"
            self.seen[f"{fate} by a {held.ended_by or cause} change"] += 1

    async def settle(self):
        """A revocation may take a moment to arrive. No other difference is waited out."""
        deadline = time.monotonic() + PATIENCE
        for held in self.world.grants:
            token = self.real[held].token
            while held.is_revoked and answer(self.guard, token, held.holder, ANY_CALL) == "allowed":
                assert time.monotonic() < deadline, self.explain("never revoked:", held)
                await asyncio.sleep(0.01)
            self.compare(self.guard, held, [ANY_CALL])

    def compare(self, guard, held, calls):
        for call in calls:
            before = time.time()
            got = answer(guard, self.real[held].token, held.holder, call)
            expected = "revoked" if held.is_revoked else held.answer(call)
            if before >= held.expires_at or (got == "expired" and time.time() >= held.expires_at):
                expected = "expired"
            got = "beyond" if got in ("not_granted", "over_limit") else got
            assert got == expected, self.explain(call, held, self.real[held].decision.to_dict())
            self.seen[got] += 1

    async def compare_with_a_new_guard(self):
        """It starts with all that the store has, so here nothing is waited for."""
        guard = await self.provider.guard()
        for held in self.world.grants:
            is_over = held.is_revoked or time.time() >= held.expires_at
            self.compare(guard, held, [ANY_CALL] if is_over else CALLS)
            other = next(name for name in self.clients if name != held.holder)
            assert answer(guard, self.real[held].token, other, ANY_CALL) != "allowed"
        await guard.close()
        await self.settle()
        # Keep the long runs linear. What is dropped has been compared in its final state.
        grants = self.world.grants
        grants[:-40] = [g for g in grants[:-40] if not g.is_revoked and time.time() < g.expires_at]


async def all_of(calls):
    async with asyncio.TaskGroup() as tasks:
        for call in calls:
            tasks.create_task(call)


async def set_policy(control, groups):
    rules = [rule for group in groups for rule in group.labelled_rules()]
    _, effect = await policies.set_policy(control, convert({"rules": rules}, Policy, "policy"))
    assert effect.is_settled


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.sampled
async def test_guards_allow_exactly_the_calls_that_the_model_allows(stack, seed):
    seen, groups = collections.Counter(), []
    async with contextlib.AsyncExitStack() as exits:
        control = await exits.enter_async_context(controlling(stack.operator))
        for number in range(GROUPS):
            names = await stack.enrol(
                "coder", "planner", "tester", "reviewer", "writer", labels={"side": "s0"}
            )
            connections = (stack.connect(name, timeout=PATIENCE) for name in names)
            provider, *clients = [await exits.enter_async_context(c) for c in connections]
            groups.append(Group(f"{seed}.{number}", provider, clients, control, seen))
        await all_of([set_policy(control, groups), *(group.start() for group in groups)])

        for round_ in range(ROUNDS):
            await all_of(group.play() for group in groups)
            if round_ % 2 == 1:
                await all_of(group.relabel() for group in groups)
            if round_ % 3 == 1:
                # Here, the wait for the providers' heartbeats overlaps that for the policy.
                stack.redis().flushall()
                seen["flush"] += 1
            for group in groups:
                group.change_rules()
            await all_of([set_policy(control, groups), *(g.block_or_lift() for g in groups)])
            for group in groups:
                group.review("policy")
            await all_of(group.compare_with_a_new_guard() for group in groups)

    revokers = ["holder", "delegator", "stranger", "provider", "operator"]
    least = {
        **dict.fromkeys(["allowed", "beyond", "revoked"], 1000),
        **dict.fromkeys(["expired", "needs_authorize"], 100),
        **{f"grant at depth {depth}": 6 for depth in range(3)},
        **{f"revocation by the {role}": 3 for role in revokers},
        **{f"{fate} by a policy change": 6 for fate in ("ended", "spared")},
        **{f"{fate} by a descriptor change": 6 for fate in ("ended", "spared")},
        **{f"{fate} by a label change": 2 for fate in ("ended", "spared")},
        **dict.fromkeys(["rejected negotiation", "rejected delegation"], 3),
        **dict.fromkeys(["delegation by a stranger", "delegation of a revoked grant"], 3),
        "delegation of an expired grant": 1,
        **dict.fromkeys(["descriptor change", "policy change"], 15),
        **dict.fromkeys(["flush", "block", "lift"], 1),
    }
    if FEW_SEEDS:
        # The rarest steps need all the groups and rounds.
        least = {key: count // 10 for key, count in least.items()}
    assert {key: seen[key] for key in least if seen[key] < least[key]} == {}, seen
