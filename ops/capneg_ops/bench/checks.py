"""What `guard.check` costs, in CPU time of the calling thread, on a real stack.

Each figure is the median over short rounds, taken in turn with its baseline. No path comes twice,
and each token is a new copy of its text, as if it had just been read from a request.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any, Final, NamedTuple, cast

from msgspec.structs import replace

import capneg
from capneg._client import Jws, unverified_claims, verifier_of
from capneg_ops.admin.folder import FolderState
from capneg_ops.bench import workload
from capneg_ops.bench.harness import (
    Measurement,
    Target,
    Testbed,
    run_on_uvloop,
    running_testbed,
    show_step,
)
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied
from capneg_schemas.signing import PrivateKey

_FOLDERS: Final = [f"/work/area-{number}" for number in range(workload.SCOPES)]
_URL: Final = "https://coder.test/mcp"
_GRANTS_OF_A_HOLDER: Final = 10
_ROUNDS: Final = 20
_REPORTING_SECONDS: Final = 120

_SHOP: Final = "https://shop.test"
_THREE_RULES: Final = {
    "amount": {"max": 100},
    "currency": {"one_of": ["USD", "EUR"]},
    "receipt": {"url": [f"{_SHOP}/work/**"]},
}

_serials: Final = itertools.count()


_BISCUIT_TERMS = """check if call("planner", $tool, $path, $now), {tools}.contains($tool),
    %s, !$path.contains("/.env"), $now < {end};"""


class SampleCall(NamedTuple):
    tool: str
    path: str
    is_from_holder: bool = True


class Checker(NamedTuple):
    """`prepare` does the caller's part, untimed. `check` takes what it made, and may deny."""

    prepare: Callable[[SampleCall], Any]
    check: Callable[[Any], object]


def measure(quick: bool) -> list[Measurement]:
    return run_on_uvloop(_measure(quick))


async def _measure(quick: bool) -> list[Measurement]:
    async with running_testbed(workload.policy(), ["coder", "planner", "thief"]) as testbed:
        coder, planner = await testbed.connect("coder"), await testbed.connect("planner")
        await coder.advertise(workload.descriptor("coder"))
        grant = await planner.negotiate("coder", workload.request("planner"))
        return [
            await _known_token(await coder.guard(), grant, quick),
            await _fresh_proof(await coder.guard(), grant, await testbed.connect("thief"), quick),
            await _three_rules(await coder.guard(), planner, quick),
            await _many_tokens(testbed, coder, grant, quick, own_paths=False),
            await _many_tokens(testbed, coder, grant, quick, own_paths=True),
        ]


async def _known_token(guard: capneg.Guard, grant: capneg.Grant, quick: bool) -> Measurement:
    show_step("checks of a known token")
    ours = _by_caller(guard, [(grant.token, grant.holder)])
    theirs = _installed(_biscuit_checker, _tools(grant), _FOLDERS)
    rounds, size = (1, 20) if quick else (_ROUNDS, 1000)
    value, baseline = _time_interleaved([ours, theirs], _calls(grant, _FOLDERS), rounds, size)
    started = time.thread_time()
    await _close_and_report(guard)
    reporting = 1e6 * (time.thread_time() - started) / (rounds * size)
    return Measurement(
        name="guard.check, a token seen before",
        unit="µs",
        value=value,
        baseline="biscuit-python, authorise only",
        baseline_value=baseline if theirs else None,
        target=Target("at most", 0.25),
        details={"reporting_cpu_us": reporting},
    )


async def _fresh_proof(
    guard: capneg.Guard, grant: capneg.Grant, thief: capneg.Agent, quick: bool
) -> Measurement:
    def prepare(call: SampleCall) -> tuple[str, str, SampleCall]:
        if call.is_from_holder:
            return _copy(grant.token), grant.proof("POST", _URL), call
        return grant.token, thief.proof(grant.token, "POST", _URL), call

    def check(sent: tuple[str, str, SampleCall]) -> object:
        token, proof, (tool, path, _) = sent
        return guard.check(token, proof=proof, method="POST", url=_URL, tool=tool, read=path)

    show_step("checks with a proof")
    theirs = _installed(_tenuo_paths, _tools(grant), _FOLDERS[0])
    rounds, size = (1, 5) if quick else (10, 200)
    sides, calls = [Checker(prepare, check), theirs], _calls(grant, _FOLDERS[:1])
    value, baseline = _time_interleaved(sides, calls, rounds, size)
    return Measurement(
        name="guard.check, a fresh proof",
        unit="µs",
        value=value,
        baseline="tenuo, authorize_one with proof",
        baseline_value=baseline if theirs else None,
        target=Target("at most", 1.0),
    )


async def _three_rules(guard: capneg.Guard, planner: capneg.Agent, quick: bool) -> Measurement:
    """Tenuo always verifies a proof, so the details have our time with one."""
    request = workload.request(planner.name) | {"arguments": {"*": _THREE_RULES}}
    grant = await planner.negotiate("coder", request)

    def checker(holder: Callable[[SampleCall], dict[str, Any]]) -> Checker:
        return Checker(
            lambda call: (_copy(grant.token), holder(call), call.tool, _refund(call)),
            lambda sent: guard.check(sent[0], **sent[1], tool=sent[2], arguments=sent[3]),
        )

    def proof(call: SampleCall) -> dict[str, Any]:
        made_for = _URL if call.is_from_holder else _SHOP
        return {"proof": grant.proof("POST", made_for), "method": "POST", "url": _URL}

    show_step("checks of three argument rules")
    ours = checker(lambda call: {"caller": grant.holder if call.is_from_holder else "thief"})
    theirs = _installed(_tenuo_rules, _tools(grant))
    rounds, size = (1, 5) if quick else (_ROUNDS, 200)
    sides, calls = [ours, checker(proof), theirs], _calls(grant, _FOLDERS)
    value, with_proof, baseline = _time_interleaved(sides, calls, rounds, size)
    await _close_and_report(guard)
    return Measurement(
        name="guard.check, three argument rules",
        unit="µs",
        value=value,
        baseline="tenuo, authorize_one with the same rules",
        baseline_value=baseline if theirs else None,
        target=Target("at most", 0.5),
        details={"with_a_proof_us": with_proof},
    )


def _refund(call: SampleCall) -> dict[str, Any]:
    amount = next(_serials) % 10_000 / 100
    return {"amount": amount, "currency": "EUR", "receipt": _SHOP + call.path}


async def _many_tokens(
    testbed: Testbed, coder: capneg.Agent, grant: capneg.Grant, quick: bool, *, own_paths: bool
) -> Measurement:
    """Each guard verifies all its tokens. Those that are timed are spread evenly among them."""
    many, few = (100, 10) if quick else (10_000 if own_paths else 100_000, 1000)
    terms = "each with its own path" if own_paths else "with equal terms"
    rounds = 2 if quick else _ROUNDS
    show_step(f"checks of {many:,} tokens {terms}")
    key = PrivateKey(cast("FolderState", testbed.folder.read_state()).signing_key)
    guards, sides = [], []
    for count in (many, few):
        guards.append(guard := await coder.guard())
        held, stride = [], max(1, count // (rounds * few))
        tokens = itertools.islice(_tokens_like(grant, key, own_paths), count)
        for number, (token, holder) in enumerate(tokens):
            await guard.load(token)
            await asyncio.sleep(0)
            if number % stride == 0:
                held.append((token, holder))
        sides.append(_by_caller(guard, held))
    if own_paths:
        # A token's first check builds its matcher, which is left out as its verification is.
        _time_interleaved(sides, _calls(grant, _FOLDERS), many // few, few)
    value, baseline = _time_interleaved(sides, _calls(grant, _FOLDERS), rounds, few)
    await _close_and_report(*guards)
    return Measurement(
        name=f"guard.check, {many:,} live tokens {terms}",
        unit="µs",
        value=value,
        baseline=f"{few:,} live tokens",
        baseline_value=baseline,
        target=Target("at most", 1.1),
    )


def _tokens_like(
    grant: capneg.Grant, key: PrivateKey, own_paths: bool
) -> Iterator[tuple[str, str]]:
    """Tokens with its terms, and their holders. With `own_paths`, each may read one more tree."""
    header, claims = Jws.split(grant.token).header(dict), unverified_claims(grant.token)
    for number in itertools.count():
        holder = f"planner-{number // _GRANTS_OF_A_HOLDER:05}"
        agreed = _with_own_path(cast("Agreement", claims.agreed)) if own_paths else claims.agreed
        yield (
            key.jws(header, replace(claims, jti=f"{number:032x}", sub=holder, agreed=agreed)),
            holder,
        )


def _with_own_path(agreed: Agreement) -> Agreement:
    own, read = f"/work/job-{next(_serials)}/**", agreed.scope.read
    within = tuple((*patterns, own) for patterns in read.within)
    return replace(agreed, scope=replace(agreed.scope, read=replace(read, within=within)))


def _by_caller(guard: capneg.Guard, held: Sequence[tuple[str, str]]) -> Checker:
    turns = itertools.cycle(held)

    def prepare(call: SampleCall) -> tuple[str, str, SampleCall]:
        token, holder = next(turns)
        return _copy(token), _copy(holder) if call.is_from_holder else "thief", call

    def check(sent: tuple[str, str, SampleCall]) -> object:
        token, caller, (tool, path, _) = sent
        return guard.check(token, caller=caller, tool=tool, read=path)

    return Checker(prepare, check)


def _time_interleaved(
    sides: Sequence[Checker | None], calls: Iterator[SampleCall], rounds: int, size: int
) -> list[float]:
    """Microseconds a check, or 0 for a missing side."""
    times: dict[Checker, list[float]] = {side: [] for side in sides if side}
    for side in times:
        _require_sound(side, next(calls))
    for _ in range(rounds):
        batch = list(itertools.islice(calls, size))
        for (prepare, check), taken in times.items():
            prepared = list(map(prepare, batch))
            started = time.thread_time()
            for sent in prepared:
                check(sent)
            taken.append(1e6 * (time.thread_time() - started) / size)
    return [median(times[side]) if side else 0 for side in sides]


def _require_sound(side: Checker, call: SampleCall) -> None:
    side.check(side.prepare(call))
    for wrong in (
        call._replace(tool="bash"),
        call._replace(path="/etc/passwd"),
        call._replace(is_from_holder=False),
    ):
        try:
            side.check(side.prepare(wrong))
        except Denied:
            continue
        raise RuntimeError(f"{side.check.__qualname__} allows {wrong}")


async def _close_and_report(*guards: capneg.Guard) -> None:
    # Closing waits only briefly, so let the guards send their records first.
    async with asyncio.timeout(_REPORTING_SECONDS):
        while any(verifier_of(guard).calls.waiting for guard in guards):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    for guard in guards:
        await guard.close()
    if any(guard.lost_calls for guard in guards):
        raise RuntimeError("a guard could not report all its calls")


def _calls(grant: capneg.Grant, folders: Sequence[str]) -> Iterator[SampleCall]:
    for tool, folder, n in zip(itertools.cycle(_tools(grant)), itertools.cycle(folders), _serials):
        yield SampleCall(tool, f"{folder}/src/package_{n % 97}/module_{n:06}.py")


def _tools(grant: capneg.Grant) -> Sequence[str]:
    return grant.decision.agreed.tools if grant.decision.agreed else ()


def _installed(peer: Callable[..., Checker], *terms: Any) -> Checker | None:
    try:
        return peer(*terms)
    except ImportError:
        return None


def _copy(text: str) -> str:
    return text.encode().decode()


def _biscuit_checker(tools: Sequence[str], folders: Sequence[str]) -> Checker:
    """The token is parsed and verified once. One fact and one check is the fastest form found."""
    import biscuit_auth

    within = " || ".join(f'$path.starts_with("{folder}/")' for folder in folders)
    values: Any = {"tools": set(tools), "end": int(time.time()) + 900}
    builder = biscuit_auth.BiscuitBuilder(_BISCUIT_TERMS % within, values)
    token = builder.build(biscuit_auth.KeyPair().private_key)
    policy = biscuit_auth.Policy("allow if true")

    def prepare(call: SampleCall) -> dict[str, str]:
        return {
            "who": "planner" if call.is_from_holder else "x",
            "tool": call.tool,
            "path": call.path,
        }

    def check(call: Any, retries: int = 10) -> object:
        call["now"] = int(time.time())
        authorizer = biscuit_auth.AuthorizerBuilder()
        authorizer.add_fact(biscuit_auth.Fact("call({who}, {tool}, {path}, {now})", call))
        authorizer.add_policy(policy)
        try:
            return authorizer.build(token).authorize()
        except biscuit_auth.AuthorizationError as error:
            # It raises the same when a busy machine takes it past its limit of a millisecond.
            if retries:
                return check(call, retries - 1)
            raise Denied(str(error)) from None

    return Checker(prepare, check)


def _tenuo_paths(tools: Sequence[str], folder: str) -> Checker:
    """The warrant has one folder and no forbid."""
    import tenuo

    return _tenuo_checker(tools, {"path": tenuo.Subpath(folder)}, lambda call: {"path": call.path})


def _tenuo_rules(tools: Sequence[str]) -> Checker:
    import tenuo

    rules = {
        "amount": tenuo.Range(0, 100),
        "currency": tenuo.OneOf(["USD", "EUR"]),
        "receipt": tenuo.UrlPattern(f"{_SHOP}/work/*"),
    }
    return _tenuo_checker(tools, rules, _refund)


def _tenuo_checker(
    tools: Sequence[str],
    rules: dict[str, Any],
    arguments_of: Callable[[SampleCall], dict[str, Any]],
) -> Checker:
    """The warrant is parsed once."""
    import tenuo
    from tenuo.exceptions import TenuoError

    root, holder, thief = (tenuo.SigningKey.generate() for _ in range(3))
    granted = dict.fromkeys(tools, rules)
    warrant = tenuo.Warrant.mint(
        keypair=root, capabilities=granted, ttl_seconds=900, holder=holder.public_key
    )
    authorizer = tenuo.Authorizer(trusted_roots=[root.public_key])

    def prepare(call: SampleCall) -> tuple[str, dict[str, Any], bytes]:
        key, arguments = holder if call.is_from_holder else thief, arguments_of(call)
        return call.tool, arguments, warrant.sign(key, call.tool, arguments, int(time.time()))

    def check(call: Any) -> object:
        try:
            return authorizer.authorize_one(warrant, *call)
        except TenuoError as error:
            raise Denied(str(error)) from None

    return Checker(prepare, check)
