"""`capneg check`, `matrix` and `describe`, which need no broker."""

from __future__ import annotations

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple

from capneg._messages import printable
from capneg_ops.cli._flags import (
    AddCommand,
    json_flag,
    label_flag,
    provider_flags,
    provider_reading,
    read_labels,
    read_policy,
    read_provider,
)
from capneg_ops.output import (
    Exit,
    call_terms,
    describe_decision,
    describe_findings,
    print_json,
    table,
)
from capneg_schemas.errors import Denied, InvalidInput

if TYPE_CHECKING:
    from capneg_ops.offline import OfflineBroker
    from capneg_ops.policy.expectations import Expected
    from capneg_schemas.decision import Decision
    from capneg_schemas.documents import Descriptor


_MAX_TIMEOUT: Final = 3600
_ABOUT_CALLS: Final = ("arguments:", "budgets:", "confirm:")


def add_commands(add: AddCommand) -> None:
    _check_flags(add("check", "show the decision for two documents, with no servers", run_check))
    _matrix_flags(add("matrix", "show the outcome of each request with each provider", run_matrix))
    _describe_flags(
        add("describe", "show the descriptor for a file or a live server", run_describe)
    )


def _check_flags(command: ArgumentParser) -> None:
    command.add_argument("request", metavar="REQUEST", help="a file, or - for standard input")
    command.add_argument("provider", metavar="PROVIDER", help="any file that `describe` reads")
    command.add_argument("--tool", metavar="NAME", help="also try a call of that tool")
    command.add_argument("--arguments", metavar="JSON", help="the arguments of that call")
    _offline_flags(command)


def run_check(arguments: Namespace) -> Exit:
    from capneg.engine import Row

    if [arguments.request, arguments.provider, arguments.policy].count("-") > 1:
        raise InvalidInput("only one document can come from standard input", code="usage")
    given = _call_arguments(arguments)
    broker = _offline_broker(arguments)
    request, offer = broker.request(arguments.request), broker.provider(arguments.provider)
    broker.check_fit(request, offer, arguments.request)
    decision = broker.decide(request, offer)
    call = None if arguments.tool is None else _try_call(decision, arguments.tool, given)
    if arguments.json:
        print_json(decision.to_dict() | ({"call": call._asdict()} if call else {}))
    else:
        outcome, *details = describe_decision(decision)
        print(f"{request.agent} asks {offer.agent}: {outcome}")
        if rows := broker.survey(request, offer, decision):
            print("", *(f"  {line}" for line in table([Row._fields, *rows])), "", sep="\n")
        print(*details, sep="\n")
        if call:
            print(printable(f"  {'call':<9} {call.message}"))
    return Exit.SUCCESS if (call.allowed if call else decision.agreed) else Exit.REFUSED


class _CallVerdict(NamedTuple):
    allowed: bool
    message: str


def _call_arguments(arguments: Namespace) -> object:
    from capneg._readers import parse_json_file

    if arguments.arguments is None:
        return {}
    if arguments.tool is None:
        raise InvalidInput(
            "are those of a tool: give --tool too", field="--arguments", code="usage"
        )
    if not isinstance(given := parse_json_file(arguments.arguments, "--arguments", float), dict):
        raise InvalidInput("must be a JSON object", field="--arguments", code="usage")
    return given


def _try_call(decision: Decision, tool: str, given: object) -> _CallVerdict:
    """As the first call under the grant, with nothing spent."""
    from capneg_schemas.arguments import describe_budget
    from capneg_schemas.calls import check_call
    from capneg_schemas.decision import holds

    if not (decision.agreed and holds(decision.agreed, "tool", tool)):
        return _CallVerdict(False, f"denied: the tool {tool!r} is not granted")
    try:
        dues = check_call(decision.agreed, tool, given)
    except Denied as denial:
        return _CallVerdict(False, f"denied: {denial}")
    if dues is None:
        return _CallVerdict(True, "allowed")
    words = ["allowed once a person confirms it" if dues.needs_confirmation else "allowed"]
    for budget in dues.budgets:
        amount = dues.amounts[budget.sum] if budget.sum else 1
        if float(amount) > budget.most:
            return _CallVerdict(
                False, f"denied: it is over the budget of {describe_budget(budget)}"
            )
        words.append(f"it spends {amount} of {describe_budget(budget)}")
    return _CallVerdict(True, "; ".join(words))


def _matrix_flags(command: ArgumentParser) -> None:
    command.add_argument("requests", metavar="REQUESTS", help="a folder of requests, or one")
    command.add_argument("providers", metavar="PROVIDERS", help="a folder of providers, or one")
    expect = "has the agents' labels, and the pairs that must agree; all others must be refused"
    command.add_argument("--expect", metavar="FILE", help=expect)
    _offline_flags(command)


class _MatrixCell(NamedTuple):
    request: str
    provider: str
    decision: Decision
    expected: Expected

    @property
    def is_met(self) -> bool:
        return (self.decision.agreed is not None) == (self.expected == "agree")


def run_matrix(arguments: Namespace) -> Exit:
    from capneg._readers import load_as
    from capneg_ops.offline import read_documents
    from capneg_ops.policy.expectations import ALL, Expectations, Side

    is_stated = arguments.expect is not None
    stated = load_as(arguments.expect, Expectations) if is_stated else Expectations(agree=(ALL,))
    broker = _offline_broker(arguments)
    broker.labels = stated.labels
    skipped = [Path(each).resolve() for each in (arguments.policy, arguments.expect) if each]
    faults: list[InvalidInput] = []
    requests = read_documents(arguments.requests, skipped, broker.request, faults)
    offers = read_documents(arguments.providers, skipped, broker.provider, faults)
    if faults:
        raise faults[0] if len(faults) == 1 else InvalidInput("\ncapneg: ".join(map(str, faults)))
    asking = {Side(file, request.agent): request for file, request in requests.items()}
    serving = {Side(file, offer.agent): offer for file, offer in offers.items()}
    stated.check_names(asking, serving, arguments.expect)
    pairs = [
        _MatrixCell(ours.file, theirs.file, broker.decide(request, offer), stated.of(ours, theirs))
        for ours, request in asking.items()
        for theirs, offer in serving.items()
    ]
    if arguments.json:
        print_json(
            [{"request": r, "provider": p, "expected": e, **d.to_dict()} for r, p, d, e in pairs]
        )
    else:
        describe = _describe_expected if is_stated else _describe_matrix
        print(*describe(pairs, list(offers)), sep="\n")
    return Exit.SUCCESS if all(pair.is_met for pair in pairs) else Exit.REFUSED


def _outcomes(pairs: list[_MatrixCell], providers: list[str]) -> list[str]:
    rows: dict[str, list[str]] = {}
    for pair in pairs:
        rows.setdefault(pair.request, [pair.request]).append(pair.decision.outcome)
    return list(table([["", *providers], *rows.values()]))


def _describe_matrix(pairs: list[_MatrixCell], providers: list[str]) -> Iterator[str]:
    yield from _outcomes(pairs, providers)
    for request, provider, decision, _ in pairs:
        if lines := list(_matrix_details(decision)):
            yield from (f"\n{request} with {provider}:", *lines)
    yield f"\n{sum(not pair.is_met for pair in pairs)} of {len(pairs)} pairs refused"


def _describe_expected(pairs: list[_MatrixCell], providers: list[str]) -> Iterator[str]:
    yield from _outcomes(pairs, providers)
    for request, provider, decision, _ in (wrong := [pair for pair in pairs if not pair.is_met]):
        outcome, *details = describe_decision(decision)
        must = "be refused" if decision.agreed else "agree"
        yield from (f"\n{request} with {provider} must {must}, but is {outcome}:", *details)
    yield f"\n{len(pairs) - len(wrong)} of {len(pairs)} pairs as expected"


def _matrix_details(decision: Decision) -> Iterator[str]:
    """Why a pair is refused, or else how its calls are restricted."""
    if decision.agreed is None:
        yield from describe_findings([f for f in decision.findings if f.severity == "error"])
        return
    yield from (printable(f"  {label:<9} {text}") for label, text in call_terms(decision.agreed))
    yield from describe_findings(
        [
            each
            for each in decision.findings
            if each.item.startswith(_ABOUT_CALLS) or each.code == "no_arguments_pass"
        ]
    )


def _offline_flags(command: ArgumentParser) -> None:
    command.add_argument("--policy", metavar="FILE", help="without one, nothing is restricted")
    for side in ("requester", "provider"):
        label_flag(command, f"--{side}-label", f"a label that the {side} was enrolled with")
    command.add_argument("--at", metavar="DATE", help="decide as on that day, to try a sunset")
    command.add_argument("--skill", metavar="NAME", help="decide an exchange, by its skill_tools")
    command.add_argument(
        "--verified", action="store_true", help="decide as if a probe had verified the provider"
    )
    provider_flags(command)
    json_flag(command)


def _offline_broker(arguments: Namespace) -> OfflineBroker:
    from capneg_ops.offline import OfflineBroker

    return OfflineBroker(
        read_policy(arguments),
        read_labels(arguments.requester_label, "--requester-label"),
        read_labels(arguments.provider_label, "--provider-label"),
        partial(read_provider, arguments),
        at=arguments.at,
        skill=arguments.skill,
        verified=arguments.verified,
    )


def _describe_flags(command: ArgumentParser) -> None:
    command.usage = "%(prog)s [options] FILE|URL\n       %(prog)s [options] --mcp -- COMMAND..."
    command.add_argument(
        "target",
        metavar="FILE|URL|COMMAND",
        nargs="+",
        help="a descriptor, an A2A card, MCP replies or a manifest; or a server to ask",
    )
    provider_flags(command)
    json_flag(command)
    live = command.add_argument_group("to ask a live server")
    live.add_argument(
        "--mcp", action="store_true", help="start COMMAND as an MCP server, or take URL for one"
    )
    live.add_argument(
        "--header",
        metavar="'NAME: VALUE'",
        action="append",
        default=[],
        help="sent to the URL's origin alone; repeatable [CAPNEG_HEADERS, one to a line]",
    )
    live.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=20.0,
        help="how long to wait for each reply; default: 20",
    )


def run_describe(arguments: Namespace) -> Exit:
    from capneg_schemas.encoding import plain

    fields = plain(_descriptor(arguments))
    if arguments.json:
        print_json(fields)
    else:
        _print_yaml(fields)
    return Exit.SUCCESS


def _descriptor(arguments: Namespace) -> Descriptor:
    target, *more = arguments.target
    is_url = re.match("https?://", target, re.IGNORECASE) is not None
    if more and (is_url or not arguments.mcp):
        problem = "describe takes one FILE or URL; to start a server, write --mcp -- COMMAND"
        raise InvalidInput(problem, code="usage")
    if arguments.header and not is_url:
        raise InvalidInput("goes only with a URL", field="--header", code="usage")
    if not 0 < arguments.timeout <= _MAX_TIMEOUT:
        problem = f"must be above 0 and at most {_MAX_TIMEOUT} seconds"
        raise InvalidInput(problem, field="--timeout", code="usage")
    if not (is_url or arguments.mcp):
        return read_provider(arguments, target)
    return _ask_server(arguments, is_url=is_url)


def _ask_server(arguments: Namespace, *, is_url: bool) -> Descriptor:
    from capneg._upstream import describe_command, describe_url
    from capneg_ops.cli._serving import upstream_headers

    reading = provider_reading(arguments)
    if not is_url:
        return describe_command(arguments.target, reading, arguments.timeout)
    url, headers = arguments.target[0], upstream_headers(arguments.header)
    return describe_url(url, reading, arguments.timeout, headers, only_mcp=arguments.mcp)


def _print_yaml(fields: object) -> None:
    import yaml

    class IndentingDumper(yaml.SafeDumper):
        def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
            super().increase_indent(flow, indentless=False)

    # With escapes for all but ASCII, it reads back the same whatever the terminal's encoding.
    print(yaml.dump(fields, Dumper=IndentingDumper, sort_keys=False, width=4096), end="")
