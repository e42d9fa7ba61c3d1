"""What `guard.check` costs, in CPU time of the calling thread, on a real stack.

Each figure is the median over short rounds, taken in turn with its baseline. No path comes twice,
and each token is a new copy of its text, as if it had just been read from a request.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any, Final, cast

from msgspec.structs import replace

import capneg
from capneg._guard.tokens import Jws, unverified_claims
from capneg_ops.bench import checks_peers, workload
from capneg_ops.bench.checks_peers import Call, Checker
from capneg_ops.bench.rows import Effort, Row, Target
from capneg_ops.bench.stage import Stage, run, say, staged
from capneg_ops.stack.folder import State
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied
from capneg_schemas.signing import PrivateKey

_FOLDERS: Final = [f"/work/area-{number}" for number in range(workload.SCOPES)]
_URL: Final = "https://coder.test/mcp"
_GRANTS_OF_A_HOLDER: Final = 10
_ROUNDS: Final = 20
_PATIENCE_SECONDS: Final = 60

_serials: Final = itertools.count()


def measure(effort: Effort) -> list[Row]:
    return run(_measure(effort))


async def _measure(effort: Effort) -> list[Row]:
    async with staged(workload.policy(), ["coder", "planner", "thief"]) as stage:
        coder, planner = await stage.connect("coder"), await stage.connect("planner")
        await coder.advertise(workload.descriptor("coder"))
        grant = await planner.negotiate("coder", workload.request("planner"))
        return [
            await _known_token(await coder.guard(), grant, effort),
            await _fresh_proof(await coder.guard(), grant, await stage.connect("thief"), effort),
            await _many_tokens(stage, coder, grant, effort, own_paths=False),
            await _many_tokens(stage, coder, grant, effort, own_paths=True),
        ]


async def _known_token(guard: capneg.Guard, grant: capneg.Grant, effort: Effort) -> Row:
    say("checks of a known token")
    ours = _by_caller(guard, [(grant.token, grant.holder)])
    theirs = _installed(checks_peers.biscuit, _tools(grant), _FOLDERS)
    rounds, size = (1, 20) if effort.quick else (_ROUNDS, 1000)
    value, baseline = _in_turn([ours, theirs], _calls(grant, _FOLDERS), rounds, size)
    started = time.thread_time()
    await _reported(guard)
    reporting = 1e6 * (time.thread_time() - started) / (rounds * size)
    return Row(
        name="guard.check, a token seen before",
        unit="µs",
        value=value,
        baseline="biscuit-python, authorise only",
        baseline_value=baseline if theirs else None,
        target=Target("at most", 0.25),
        details={"reporting_cpu_us": reporting},
    )


async def _fresh_proof(
    guard: capneg.Guard, grant: capneg.Grant, thief: capneg.Agent, effort: Effort
) -> Row:
    def prepare(call: Call) -> tuple[str, str, Call]:
        if call.is_holders:
            return _copy(grant.token), grant.proof("POST", _URL), call
        return grant.token, thief.proof(grant.token, "POST", _URL), call

    def check(sent: tuple[str, str, Call]) -> object:
        token, proof, (tool, path, _) = sent
        return guard.check(token, proof=proof, method="POST", url=_URL, tool=tool, read=path)

    say("checks with a proof")
    theirs = _installed(checks_peers.tenuo, _tools(grant), _FOLDERS[0])
    rounds, size = (1, 5) if effort.quick else (10, 200)
    sides, calls = [Checker(prepare, check), theirs], _calls(grant, _FOLDERS[:1])
    value, baseline = _in_turn(sides, calls, rounds, size)
    return Row(
        name="guard.check, a fresh proof",
        unit="µs",
        value=value,
        baseline="tenuo, authorize_one with proof",
        baseline_value=baseline if theirs else None,
        target=Target("at most", 1.0),
    )


async def _many_tokens(
    stage: Stage, coder: capneg.Agent, grant: capneg.Grant, effort: Effort, *, own_paths: bool
) -> Row:
    """Each guard verifies all its tokens. Those that are timed are spread evenly among them."""
    many, few = (100, 10) if effort.quick else (10_000 if own_paths else 100_000, 1000)
    terms = "each with its own path" if own_paths else "with equal terms"
    rounds = 2 if effort.quick else _ROUNDS
    say(f"checks of {many:,} tokens {terms}")
    key = PrivateKey(cast("State", stage.folder.read_state()).signing_key)
    guards, sides = [], []
    for count in (many, few):
        guards.append(guard := await coder.guard())
        held, stride = [], max(1, count // (rounds * few))
        tokens = itertools.islice(_like(grant, key, own_paths), count)
        for number, (token, holder) in enumerate(tokens):
            await guard.load(token)
            await asyncio.sleep(0)
            if number % stride == 0:
                held.append((token, holder))
        sides.append(_by_caller(guard, held))
    if own_paths:
        # A token's first check builds its matcher, which is left out as its verification is.
        _in_turn(sides, _calls(grant, _FOLDERS), many // few, few)
    value, baseline = _in_turn(sides, _calls(grant, _FOLDERS), rounds, few)
    await _reported(*guards)
    return Row(
        name=f"guard.check, {many:,} live tokens {terms}",
        unit="µs",
        value=value,
        baseline=f"{few:,} live tokens",
        baseline_value=baseline,
        target=Target("at most", 1.1),
    )


def _like(grant: capneg.Grant, key: PrivateKey, own_paths: bool) -> Iterator[tuple[str, str]]:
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

    def prepare(call: Call) -> tuple[str, str, Call]:
        token, holder = next(turns)
        return _copy(token), _copy(holder) if call.is_holders else "thief", call

    def check(sent: tuple[str, str, Call]) -> object:
        token, caller, (tool, path, _) = sent
        return guard.check(token, caller=caller, tool=tool, read=path)

    return Checker(prepare, check)


def _in_turn(
    sides: Sequence[Checker | None], calls: Iterator[Call], rounds: int, size: int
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


def _require_sound(side: Checker, call: Call) -> None:
    side.check(side.prepare(call))
    for wrong in (
        call._replace(tool="bash"),
        call._replace(path="/etc/passwd"),
        call._replace(is_holders=False),
    ):
        try:
            side.check(side.prepare(wrong))
        except Denied:
            continue
        raise RuntimeError(f"{side.check.__qualname__} allows {wrong}")


async def _reported(*guards: capneg.Guard) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not all(guard._calls.is_all_sent for guard in guards):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    if any(guard.lost_calls for guard in guards):
        raise RuntimeError("a guard could not report all its calls")


def _calls(grant: capneg.Grant, folders: Sequence[str]) -> Iterator[Call]:
    for tool, folder, n in zip(itertools.cycle(_tools(grant)), itertools.cycle(folders), _serials):
        yield Call(tool, f"{folder}/src/package_{n % 97}/module_{n:06}.py")


def _tools(grant: capneg.Grant) -> Sequence[str]:
    return grant.decision.agreed.tools if grant.decision.agreed else ()


def _installed(peer: Callable[..., Checker], *terms: Any) -> Checker | None:
    try:
        return peer(*terms)
    except ImportError:
        return None


def _copy(text: str) -> str:
    return text.encode().decode()
