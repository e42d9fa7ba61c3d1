"""What `guard.check` costs, in CPU time of the calling thread, on a real stack.

Each figure is the median over short rounds, taken in turn with its baseline. No path comes twice,
and each token is a new copy of its text, as if it had just been read from a request.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any, Final, NamedTuple

import capneg
from capneg._client import verifier_of
from capneg_ops.bench.harness import Measurement, Target, running_testbed, show_step
from capneg_ops.bench.workload import Workload
from capneg_schemas.errors import Denied

_URL: Final = "https://coder.test/mcp"
_ROUNDS: Final = 20
_REPORTING_SECONDS: Final = 120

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


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    async with running_testbed(workload.policy, ["planner", "thief"]) as testbed:
        coder = await testbed.provide(workload.descriptor("coder"))
        planner, thief = await testbed.connect("planner"), await testbed.connect("thief")
        grant = await planner.negotiate("coder", workload.whole_request("planner"))
        return [
            await _known_token(await coder.guard(), grant, workload, quick),
            _fresh_proof(await coder.guard(), grant, thief, workload, quick),
        ]


async def _known_token(
    guard: capneg.Guard, grant: capneg.Grant, workload: Workload, quick: bool
) -> Measurement:
    def prepare(call: SampleCall) -> tuple[str, str, SampleCall]:
        return _copy(grant.token), _copy(grant.holder) if call.is_from_holder else "thief", call

    def check(sent: tuple[str, str, SampleCall]) -> object:
        token, caller, (tool, path, _) = sent
        return guard.check(token, caller=caller, tool=tool, read=path)

    show_step("checks of a known token")
    theirs = _installed(_biscuit_checker, workload.tools, workload.roots)
    rounds, size = (1, 20) if quick else (_ROUNDS, 1000)
    sides, calls = [Checker(prepare, check), theirs], _calls(workload.plain_tools, workload.roots)
    value, baseline = _time_interleaved(sides, calls, rounds, size)
    started = time.thread_time()
    await _close_and_report(guard)
    reporting = 1e6 * (time.thread_time() - started) / (rounds * size)
    peer = "biscuit-python, authorise only", baseline if theirs else None, Target("at most", 0.2)
    details = {"reporting_cpu_us": reporting}
    return Measurement("guard.check, a known token", "µs", value, *peer, details)


def _fresh_proof(
    guard: capneg.Guard, grant: capneg.Grant, thief: capneg.Agent, workload: Workload, quick: bool
) -> Measurement:
    def prepare(call: SampleCall) -> tuple[str, str, SampleCall]:
        if call.is_from_holder:
            return _copy(grant.token), grant.proof("POST", _URL), call
        return grant.token, thief.proof(grant.token, "POST", _URL), call

    def check(sent: tuple[str, str, SampleCall]) -> object:
        token, proof, (tool, path, _) = sent
        return guard.check(token, proof=proof, method="POST", url=_URL, tool=tool, read=path)

    show_step("checks with a proof")
    theirs = _installed(_tenuo_checker, workload.tools, workload.roots[0])
    rounds, size = (1, 5) if quick else (10, 200)
    calls = _calls(workload.plain_tools, workload.roots[:1])
    value, baseline = _time_interleaved([Checker(prepare, check), theirs], calls, rounds, size)
    peer = "tenuo, authorize_one with proof", baseline if theirs else None, Target("at most", 1)
    return Measurement("guard.check, a fresh proof", "µs", value, *peer)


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


async def _close_and_report(guard: capneg.Guard) -> None:
    # Closing waits only briefly, so let the guard send its records first.
    async with asyncio.timeout(_REPORTING_SECONDS):
        while verifier_of(guard).calls.waiting:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    await guard.close()
    if guard.lost_calls:
        raise RuntimeError("the guard could not report all its calls")


def _calls(tools: Sequence[str], folders: Sequence[str]) -> Iterator[SampleCall]:
    for tool, folder, n in zip(itertools.cycle(tools), itertools.cycle(folders), _serials):
        yield SampleCall(tool, f"{folder}/src/package_{n % 97}/module_{n:06}.py")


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


def _tenuo_checker(tools: Sequence[str], folder: str) -> Checker:
    """The warrant is parsed once. It has one folder and no forbid."""
    import tenuo
    from tenuo.exceptions import TenuoError

    root, holder, thief = (tenuo.SigningKey.generate() for _ in range(3))
    granted = {tool: {"path": tenuo.Subpath(folder)} for tool in tools}
    warrant = tenuo.Warrant.mint(
        keypair=root, capabilities=granted, ttl_seconds=900, holder=holder.public_key
    )
    authorizer = tenuo.Authorizer(trusted_roots=[root.public_key])

    def prepare(call: SampleCall) -> tuple[str, dict[str, Any], bytes]:
        key, arguments = holder if call.is_from_holder else thief, {"path": call.path}
        return call.tool, arguments, warrant.sign(key, call.tool, arguments, int(time.time()))

    def check(call: Any) -> object:
        try:
            return authorizer.authorize_one(warrant, *call)
        except TenuoError as error:
            raise Denied(str(error)) from None

    return Checker(prepare, check)
