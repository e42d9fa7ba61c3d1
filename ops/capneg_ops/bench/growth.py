"""How the time of a decision grows with ten times the tools, the patterns or the policy's rules."""

import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Final

from capneg import decide, engine
from capneg._readers import read_document
from capneg_ops.bench import workload
from capneg_ops.bench.harness import Measurement, Target
from capneg_ops.bench.workload import Document
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from capneg_schemas.encoding import encode

_FACTOR: Final = 10
_TARGET: Final = Target("at most", 12)
_USUAL: Final = {"tools": workload.TOOLS, "patterns": workload.SCOPES, "rules": workload.RULES}
_PAIR: Final = engine.Party("planner", {}), engine.Party("coder", {})
_SERIALS: Final = count()


class _SizedWorkload:
    """The workload at one size. Each request has a tool and a pattern that no other has."""

    def __init__(self, tools: int, patterns: int, rules: int) -> None:
        self._sizes = {"tools": tools, "scopes": patterns}
        self._descriptor = workload.descriptor("coder", **self._sizes)
        self._policy = workload.policy(rules=rules)
        self._offer = convert(self._descriptor, Descriptor, "descriptor")
        self._parsed_policy = convert(self._policy, Policy, "policy")
        self._rules = engine.Rules(self._parsed_policy, *_PAIR)

    def request(self) -> Document:
        serial = next(_SERIALS)
        request = workload.request("planner", serial, **self._sizes)
        request["require"]["tools"][0] += f":job-{serial}"
        return request

    def in_a_worker(self, request: Document) -> Decision:
        """The descriptor and the policy have been read before."""
        return self._judge(request, self._rules)

    def for_a_new_pair(self, request: Document) -> Decision:
        """In a worker that must first find the rules that match."""
        return self._judge(request, engine.Rules(self._parsed_policy, *_PAIR))

    def _judge(self, request: Document, rules: engine.Rules) -> Decision:
        asking = read_document(encode(request), Request, "request").value
        return engine.judge(asking, self._offer, rules, 0).for_requester(None)

    def offline(self, request: Document) -> Decision:
        return decide(request, self._descriptor, self._policy)


_Decide = Callable[[_SizedWorkload, Document], Decision]


def measure(quick: bool) -> list[Measurement]:
    return list(_rows(*((1, 1) if quick else (9, 12))))


def _rows(rounds: int, requests: int) -> Iterator[Measurement]:
    for what, usual in _USUAL.items():
        worker = _SizedWorkload.for_a_new_pair if what == "rules" else _SizedWorkload.in_a_worker
        ways: dict[str, _Decide] = {"in a worker": worker, "capneg.decide": _SizedWorkload.offline}
        loads = _SizedWorkload(**_USUAL), _SizedWorkload(**_USUAL | {what: usual * _FACTOR})
        for name, way in ways.items():
            turns = [[_micros(way, load, requests) for load in loads] for _ in range(rounds)]
            small, large = map(min, zip(*turns, strict=True))
            yield Measurement(
                name=f"ten times the {what}, {name}",
                unit="µs",
                value=large,
                baseline=f"{usual} {what}",
                baseline_value=small,
                target=_TARGET,
            )


def _micros(way: _Decide, load: _SizedWorkload, number: int) -> float:
    """The CPU time of one decision."""
    requests = [load.request() for _ in range(number)]
    start = time.process_time()
    outcomes = {way(load, request).outcome for request in requests}
    spent = time.process_time() - start
    if outcomes != {"agreed"}:
        raise RuntimeError(f"the workload should be agreed, and was {', '.join(outcomes)}")
    return spent / number * 1e6
