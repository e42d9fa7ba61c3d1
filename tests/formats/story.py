"""Traffic that leaves one of everything that a broker stores."""

import contextlib

import msgspec
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import capneg
from tests.support.documents import needing
from tests.support.guards import denial, verdict
from tests.support.waiting import take

FILES = {"tools": ["read_file"], "scope": {"read": ["/project/**"]}}
POLICY = {
    "profiles": {"files@1": FILES},
    "rules": [
        {
            "name": "blue-team",
            "match": {"requester_labels": {"team": "blue"}},
            "allow": {"tools": ["*"], "skills": ["*"], "scope": FILES["scope"]},
            "max_delegation_depth": 1,
        },
        {"name": "vetting", "match": {"provider": "vetted"}, "approve_changes": ["*"]},
        {"name": "skills", "match": {"requester": "reviewer"}, "skill_tools": {"review": FILES}},
        {"name": "baseline", "deny": {"scope": ["/project/secrets"]}, "rate_limit": {"burst": 99}},
    ],
}
NO_SHELL = {"name": "no-shell", "deny": {"tools": ["bash"]}}
OFFERS = {
    "coder": {"profile": "files@1", "tools": ["bash"]},
    "reviewer": {"skills": ["review"]},
    "vetted": {"tools": ["kept", "approved", "waiting"]},
}
BLUE = ["planner", "tester", "blocked", "suspended", "removed"]


async def tell(stack):
    """Returns what its agents would have kept: their tokens, offers and events."""
    stack.command("enroll", *BLUE, "--label", "team=blue")
    stack.command("enroll", *OFFERS)
    _enrol_with_own_key(stack, "keeper")
    async with _connected(stack) as agents:
        retired = await agents["planner"].negotiate("coder", needing(agents["planner"]))
    stack.command("rotate", "broker", "--after", "0")
    stack.command("rotate", "broker", "--retire", "--force")

    async with _connected(stack) as agents:
        planner = agents["planner"]
        events = planner.events()
        grants = {"retired key": retired} | await _negotiate(agents)
        await _take_back(stack, agents, grants)
        offers = OFFERS | {"vetted": await _change_tools(stack, agents)}
        heard = await _until_a_notice(events)

    stack.command("rotate", "agent", "planner")
    stack.command("rotate", "broker", "--after", "0")
    async with stack.connect("coder") as coder, stack.connect("planner") as planner:
        await coder.advertise({"agent": "coder"} | OFFERS["coder"])
        grants["new keys"] = await planner.negotiate("coder", needing(planner))
        guard = await coder.guard()
        verdicts = {
            name: {"id": each.id, "token": each.token, "holder": each.holder}
            | {"verdict": verdict(guard, each)}
            for name, each in grants.items()
        }
    return {"grants": verdicts, "offers": offers, "events": msgspec.to_builtins(heard)}


def _enrol_with_own_key(stack, name):
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    stack.command("enroll", name, "--label=team=blue", "--public-key", "-", input=public.decode())
    stack.creds(name).with_suffix(".pem").write_bytes(private)


def _vetted(**digests):
    pins = dict.fromkeys(OFFERS["vetted"]["tools"], "one")
    return OFFERS["vetted"] | {"tool_digests": pins | digests}


@contextlib.asynccontextmanager
async def _connected(stack):
    async with contextlib.AsyncExitStack() as opened:
        agents = {
            name: await opened.enter_async_context(stack.connect(name, timeout=30))
            for name in (*BLUE, *OFFERS)
        }
        for name, offer in (OFFERS | {"vetted": _vetted()}).items():
            await agents[name].advertise({"agent": name} | offer)
        yield agents


async def _negotiate(agents):
    planner = agents["planner"]

    def ask(name="planner", provider="coder", **request):
        request = {"agent": name} | (request or {"require": FILES})
        return agents[name].negotiate(provider, request)

    grants = {"agreed": await ask(), "revoked": await ask()}
    grants["partial"] = await ask(want={"tools": ["read_file", "deploy"]})
    grants["too broad"] = await ask(require={"tools": ["read_file", "bash"]})
    with contextlib.suppress(capneg.Rejected):
        await ask(require={"tools": ["deploy"]})
    await (await planner.query("coder", needing(planner))).reject("no use")
    for name, parent in ("delegated", "agreed"), ("child of revoked", "revoked"):
        grants[name] = await planner.delegate(grants[parent], "tester", {"require": FILES})
    task = await ask(provider="reviewer", require={"skills": ["review"]})
    grants["exchanged"] = await agents["reviewer"].exchange(task, "coder", {"require": FILES})
    for name in ("blocked", "suspended", "removed"):
        grants[name] = await ask(name)
    return grants


async def _take_back(stack, agents, grants):
    guard = await agents["coder"].guard()
    await agents["planner"].revoke(grants["revoked"], "the task is done")
    await denial(guard, grants["revoked"])
    stack.set_policy(POLICY | {"rules": [*POLICY["rules"], NO_SHELL]})
    stack.command("revoke", grants["blocked"].id, "--block", "--reason", "kept from coder")
    stack.command("revoke", "--agent", "suspended", "--reason", "under review")
    stack.command("remove", "removed")
    with contextlib.suppress(capneg.Rejected):
        await agents["suspended"].negotiate("coder", needing(agents["suspended"]))


async def _change_tools(stack, agents):
    planner, offer = agents["planner"], _vetted(approved="two", waiting="two")
    await planner.negotiate("vetted", needing(planner, "kept"))
    await agents["vetted"].advertise({"agent": "vetted"} | offer)
    stack.command("approve", "vetted", "approved")
    return offer


async def _until_a_notice(events):
    heard = []
    while not heard or heard[-1].type != "capabilities_changed":
        heard += await take(events, 1)
    return heard
