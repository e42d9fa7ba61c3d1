"""`capneg policy`: set, read, compare, check, test and suggest a policy."""

from __future__ import annotations

import json
import re
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import aclosing, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from capneg._messages import printable
from capneg_ops.cli._flags import (
    AddCommand,
    commands_of,
    json_flag,
    operator_credentials,
    operator_flags,
)
from capneg_ops.cli._operator import (
    OutputSpool,
    exit_after,
    operate,
    operator_store,
    report_effect,
    selection_flags,
    selection_of,
)
from capneg_ops.output import Exit, clock_time, counted, paint, print_json, progress, table
from capneg_ops.process import run_async
from capneg_schemas.errors import InvalidInput, Unavailable

if TYPE_CHECKING:
    from capneg_ops.policy.check import PolicyFinding
    from capneg_ops.policy.impact import ChangeGroup, RevokedGroup
    from capneg_ops.policy.suggest.evidence import Evidence
    from capneg_ops.policy.versions import Difference
    from capneg_schemas.credentials import OperatorCredentials
    from capneg_schemas.documents import Policy
    from capneg_schemas.encoding import Canonical
    from capneg_workers import RecordDecoder


_MOST_ON_A_LINE: Final = 12
_DIGEST: Final = re.compile(r"(?:sha256:)?([0-9a-f]{8,64})")
_REASONS: Final = {
    "required": "a request requires it, and would be rejected without",
    "covers_a_call": "it was asked for whole, though only a qualified form was called",
    "constraint": "a constraint needs it",
    "delegated": "a delegate needs it",
    "exchanged": "it was exchanged for a tool grant",
    "no_reports": "the provider reports no calls",
    "lost_calls": "call records were lost",
    "clipped": "a call's record was cut short",
    "not_path_checked": "a call's paths were not checked",
    "relative_path": "a call named a relative path",
    "not_recorded": "a gateway or the hook checks it without recording it",
    "folded": "too many paths to list",
    "as_in_force": "no narrower pattern is sure to pass and to lie within the policy",
}
_NO_STATEMENT: Final = {
    "few_calls": "too few to draw a statement from",
    "not_recorded": "no statement, as some were checked without their arguments",
    "lost_calls": "no statement, as records of other calls may be lost",
    "would_fail": "no statement, as a recorded request would fail under it",
    "nothing_to_add": "their arguments allow no tighter statement",
}
_NOTES: Final = {
    "idle_rejected": "grants had no call, and their requests would be rejected; see --keep-idle",
    "rejected_now": "grants are left aside, as the policy in force would not issue them",
    "denied_now": "calls are left aside, as the policy in force would not pass them",
    "no_reports": "grants are kept as granted, as the provider reports no calls",
    "lost_calls": "grants are kept as granted, as records of their calls may be lost",
    "not_tightened": "grants passed under nothing tighter, so the allows in force stay",
}


def add_commands(add: AddCommand) -> None:
    add = commands_of(add("policy", "manage the stored policy"))
    _set_flags(add("set", "replace the policy, and revoke what it no longer allows", run_set))
    _get_flags(add("get", "print the policy in force, or an earlier one", run_get))
    operator_flags(add("history", "list who has set which policy, and when", run_history))
    _diff_flags(add("diff", "compare two policies, rule by rule", run_diff))
    _check_flags(add("check", "find a policy's mistakes, with no servers", run_check))
    _test_flags(add("test", "try a policy on the recorded negotiations", run_test))
    _suggest_flags(add("suggest", "write the tightest policy for the calls made", run_suggest))


def _set_flags(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE")
    summary = "change nothing unless the policy in force has that digest"
    command.add_argument("--if-digest", metavar="DIGEST", type=_whole_digest_type, help=summary)
    operator_flags(command)


def _digest_type(text: str) -> str:
    if not (found := _DIGEST.fullmatch(text)):
        raise ArgumentTypeError(f"{text!r} is not a digest, or its first 8 or more digits")
    return f"sha256:{found[1]}"


def _whole_digest_type(text: str) -> str:
    if not re.fullmatch(r"(sha256:)?[0-9a-f]{64}", text):
        raise ArgumentTypeError(f"{text!r} is not a whole digest, as `capneg policy get` prints it")
    return _digest_type(text)


def run_set(arguments: Namespace) -> Exit:
    from capneg._readers import load_as
    from capneg_ops.admin.policy import set_policy
    from capneg_schemas.documents import Policy

    policy = load_as(arguments.file, Policy)
    digest, effect = operate(arguments, lambda it: set_policy(it, policy, arguments.if_digest))
    return report_effect(arguments, effect, f"policy {digest} is in force", digest=digest)


def _get_flags(command: ArgumentParser) -> None:
    summary = "or its first 8 or more digits; default: the policy in force"
    command.add_argument("digest", metavar="DIGEST", nargs="?", type=_digest_type, help=summary)
    operator_flags(command)


def run_get(arguments: Namespace) -> Exit:
    from capneg_ops.policy.versions import as_yaml
    from capneg_schemas.encoding import plain

    policy = run_async(_stored(arguments, arguments.digest))
    if arguments.json:
        print_json({"digest": policy.digest, "policy": plain(policy.value)})
    else:
        print(f"# {policy.digest}", as_yaml(policy.value), sep="\n", end="")
    return Exit.SUCCESS


async def _stored(arguments: Namespace, prefix: str | None) -> Canonical[Policy]:
    from capneg_ops.audit.keys import known_keys
    from capneg_ops.policy.versions import stored_policy

    async with operator_store(arguments) as store:
        keys = await known_keys(store, operator_credentials(arguments))
        return await stored_policy(store, keys, prefix)


def run_history(arguments: Namespace) -> Exit:
    from capneg_workers import RecordDecoder

    in_force, versions = run_async(_history(arguments, decoder := RecordDecoder()))
    current = next((each for each in reversed(versions) if each["digest"] == in_force), None)
    for each in versions:
        each["in_force"] = each is current
    if arguments.json:
        print_json(versions)
    elif versions:
        rows = [("TIME", "OPERATOR", "DIGEST", "STATE")]
        for each in versions:
            state = "in force" if each is current else each["outcome"].replace("done", "replaced")
            rows.append((clock_time(each["time"] / 1000), each["operator"], each["digest"], state))
        print(*table(rows, wrap=False), sep="\n")
    if versions and in_force and current is None:
        print(
            f"capneg: warning: no recorded change set {in_force}, which is in force",
            file=sys.stderr,
        )
    return exit_after(decoder)


async def _history(
    arguments: Namespace, decoder: RecordDecoder
) -> tuple[str | None, list[dict[str, Any]]]:
    from capneg_ops.audit.changes import recorded_changes
    from capneg_ops.audit.keys import known_keys
    from capneg_workers import Registry

    async with operator_store(arguments) as store:
        registry, keys = Registry(store), await known_keys(store, operator_credentials(arguments))
        in_force = (await registry.policy()).digest if await registry.has_policy() else None
        entries = (change.entry async for change in recorded_changes(store, keys, decoder))
        return in_force, [
            {"time": e.time, "operator": e.operator, "digest": e.policy, "outcome": e.outcome}
            async for e in entries
            if e.policy and e.outcome != "refused"
        ]


def _diff_flags(command: ArgumentParser) -> None:
    command.add_argument("first", metavar="POLICY", help="a file, - or a digest")
    command.add_argument("second", metavar="POLICY", nargs="?", help="default: the one in force")
    operator_flags(command)
    command.epilog = (
        "With only a file, it shows what `policy set` would change; with only a digest, what has "
        "changed since. Exits with 1 if they differ."
    )


def run_diff(arguments: Namespace) -> Exit:
    from capneg_ops.policy.versions import differences
    from capneg_schemas.encoding import plain

    names = [arguments.first, arguments.second]
    if names == ["-", "-"]:
        raise InvalidInput("only one file can come from standard input", code="usage")
    if arguments.second is None and not _is_digest(arguments.first):
        names.reverse()
    before, after = (_named_policy(arguments, name) for name in names)
    found = list(differences(before.value, after.value))
    if arguments.json:
        print_json(
            {"from": before.digest, "to": after.digest, "differences": list(map(plain, found))}
        )
    elif before.digest == after.digest:
        print(f"no difference: both are {before.digest}")
    else:
        lines = (line for each in found for line in _describe_difference(each))
        print(f"--- {before.digest}", f"+++ {after.digest}", *map(printable, lines), sep="\n")
    return Exit.SUCCESS if before.digest == after.digest else Exit.REFUSED


def _is_digest(name: str) -> bool:
    return name.startswith("sha256:") or bool(_DIGEST.fullmatch(name) and not Path(name).exists())


def _named_policy(arguments: Namespace, name: str | None) -> Canonical[Policy]:
    from capneg._readers import load_as, read_document
    from capneg_schemas.documents import Policy
    from capneg_schemas.encoding import encode

    if name is None or _is_digest(name):
        return run_async(_stored(arguments, name and f"sha256:{name.removeprefix('sha256:')}"))
    return read_document(encode(load_as(name, Policy)), Policy, name)


def _describe_difference(difference: Difference) -> Iterator[str]:
    yield f"{difference.change} {difference.kind} {difference.name!r}"
    for each in difference.fields:
        for sign, value in (("-", each.before), ("+", each.after)):
            if value is not None:
                yield f"  {sign} {each.field}: {json.dumps(value, ensure_ascii=False)}"


def _check_flags(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a policy, or - for standard input")
    summary = "leave out findings with that code, or only that rule's; repeatable"
    command.add_argument(
        "--ignore", metavar="CODE[:RULE]", action="append", default=[], help=summary
    )
    json_flag(command)
    command.epilog = "Exits with 1 for an error or a warning, and with 2 if FILE is no policy."


def run_check(arguments: Namespace) -> Exit:
    from capneg._clock import now_millis
    from capneg._readers import load_as
    from capneg_ops.policy.check import check
    from capneg_schemas.documents import Policy

    ignored = set(map(_exemption, arguments.ignore))
    found = check(load_as(arguments.file, Policy), now_millis() // 1000)
    shown = [
        each for each in found if ignored.isdisjoint({(each.code, ""), (each.code, each.rule)})
    ]
    counts = Counter(finding.severity for finding in shown)
    passes = not (counts["error"] or counts["warn"])
    hidden = len(found) - len(shown)
    if arguments.json:
        findings = [finding.to_dict() for finding in shown]
        print_json({"format": 1, "ok": passes, "findings": findings, "ignored": hidden})
    else:
        for finding in shown:
            print("\n".join(_describe_finding(finding)), end="\n\n")
        tally = ", ".join(f"{counts[each]} {each}" for each in sorted(counts)) or "no findings"
        print(tally + (f"; {hidden} ignored" if hidden else ""))
    return Exit.SUCCESS if passes else Exit.REFUSED


def _exemption(text: str) -> tuple[str, str]:
    from capneg_ops.policy.check import CODES

    code, colon, rule = text.partition(":")
    if code not in CODES or (colon and not rule):
        problem = f"{text!r} is not CODE or CODE:RULE; the codes are {', '.join(sorted(CODES))}"
        raise InvalidInput(problem, field="--ignore", code="usage")
    return code, rule


def _describe_finding(finding: PolicyFinding) -> Iterator[str]:
    severity = finding.severity if finding.severity == "info" else paint(finding.severity)
    place = f"rule {finding.rule!r}, {finding.field}" if finding.rule else finding.field
    yield f"{severity} {finding.code}: {printable(place)}"
    yield printable(f"  {finding.message}")
    if finding.witness:
        facts = (
            f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in finding.witness.items()
        )
        yield printable(f"  witness: {' '.join(facts)}")
    yield printable(f"  fix: {finding.fix}")


def _test_flags(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a policy, or - for standard input")
    summary = "apply the sunsets up to that day (default: up to now)"
    command.add_argument("--at", metavar="DATE", help=summary)
    summary = "do not fail for records that cannot be tested"
    command.add_argument("--allow-untested", action="store_true", help=summary)
    selection_flags(command)
    operator_flags(command)
    command.epilog = "Exits with 1 if any agreement would change or a record cannot be tested."


def run_test(arguments: Namespace) -> Exit:
    return run_async(_test(arguments))


async def _test(arguments: Namespace) -> Exit:
    from capneg._readers import load_as, read_document
    from capneg_ops.audit.selection import scratch_database, selected_records
    from capneg_ops.policy.impact import TABLES, ImpactAnalysis, revocations
    from capneg_schemas.documents import Moment, Policy, convert
    from capneg_schemas.encoding import encode, plain
    from capneg_workers import History, RecordDecoder, Registry

    # Read back, as a worker would get it from the store.
    policy = read_document(encode(load_as(arguments.file, Policy)), Policy, "policy")
    selection, decoder = selection_of(arguments), RecordDecoder()
    at = int(time.time() if arguments.at is None else convert(arguments.at, Moment, "--at"))
    with scratch_database(TABLES) as tables:
        with progress("testing") as advance:
            async with operator_store(arguments) as store:
                registry, history = Registry(store), History(store, decoder)
                in_force = (
                    await registry.policy(fresh=True) if await registry.has_policy() else None
                )
                analysis = ImpactAnalysis(history, tables, policy, in_force, at)
                async with aclosing(selected_records(history, selection, advance)) as records:
                    async for _, record in records:
                        await analysis.add(record)
                await analysis.add_calls()
                revoked = await revocations(store, policy, selection)
        counts, total = analysis.counts, sum(analysis.counts.values())
        if arguments.json:
            with OutputSpool() as spool:
                for group in analysis.groups():
                    calls = {
                        "denied_calls": group.denied_calls,
                        "doubtful_calls": group.doubtful_calls,
                    }
                    spool.add_item(
                        plain(group.change) | {"count": group.size, "ids": group.ids} | calls
                    )
                facts = {"policy": policy.digest, "records": total, **counts}
                spool.print_within(facts | {"revoked": list(map(plain, revoked))}, "groups")
        else:
            for group in analysis.groups():
                print(*map(printable, _describe_change(group)), "", sep="\n")
            for each in revoked:
                print(*map(printable, _describe_revoked(each)), "", sep="\n")
            effects = ", ".join(f"{n:,} {name}" for name, n in counts.items() if n)
            print(counted(total, "record") + (f": {effects}" if effects else ""))
    if counts["untested"] or not total:
        lack = f"{counted(counts['untested'], 'record')} could not be" if total else "nothing was"
        print(f"capneg: warning: {lack} tested", file=sys.stderr)
    strictly = exit_after(decoder, is_well=counts["unchanged"] == total)
    is_excused = arguments.allow_untested and counts["unchanged"] + counts["untested"] == total
    return Exit.SUCCESS if is_excused else strictly


def _describe_change(group: ChangeGroup) -> Iterator[str]:
    change = group.change
    how_many = counted(group.size, "negotiation")
    yield f"{change.effect:<9}{change.requester} -> {change.provider}: {how_many}"
    parts = {"loses": change.lost, "gains": change.gained, "changes": change.other}
    parts |= {"because": change.reasons, "assumes": change.assumed}
    for label, items in parts.items():
        yield from (f"  {label:<9}{item}" for item in items)
    if group.denied_calls:
        yield f"  {'denies':<9}{counted(group.denied_calls, 'recorded call')}"
    if group.doubtful_calls:
        calls = counted(group.doubtful_calls, "recorded call")
        yield f"  {'may deny':<9}{calls}, of whose arguments the audit shows too little"
    yield f"  {'such as':<9}{group.ids[0]}"


def _describe_revoked(group: RevokedGroup) -> Iterator[str]:
    how_many = counted(group.count, "live grant")
    yield f"{'revoke':<9}{group.requester} -> {group.provider}: {how_many}"
    yield f"  {'for':<9}{group.because}"
    yield f"  {'such as':<9}{group.ids[0]}"


def _suggest_flags(command: ArgumentParser) -> None:
    summary = "also keep what is required by requests whose grants had no call"
    command.add_argument("--keep-idle", action="store_true", help=summary)
    operator_flags(command)


def run_suggest(arguments: Namespace) -> Exit:
    import sqlite3

    from capneg_ops.policy.suggest.evidence import Evidence
    from capneg_ops.policy.suggest.tighten import suggest
    from capneg_ops.policy.versions import as_yaml
    from capneg_schemas.encoding import plain
    from capneg_workers import RecordDecoder

    operator = operator_credentials(arguments)
    decoder = RecordDecoder()
    try:
        with closing(Evidence()) as evidence:
            in_force = run_async(_read_evidence(operator, evidence, decoder))
            policy, pairs = suggest(in_force.value, evidence, keep_idle=arguments.keep_idle)
            totals = {"calls": evidence.calls, "lost_calls": evidence.lost}
    except sqlite3.OperationalError as error:
        problem = f"the temporary database failed: {error}; set TMPDIR to a folder with room"
        raise Unavailable(problem, code="store_unavailable") from None
    totals["grants"] = sum(pair["grants"] for pair in pairs)
    totals["unmatched_calls"] = totals["calls"] - sum(sum(p["calls"].values()) for p in pairs)
    if all(pair["suggested"] is None for pair in pairs):
        print("capneg: warning: the audit shows no use, so this admits nobody", file=sys.stderr)
    fields: dict[str, Any] = {"rules": []} | plain(policy)
    if arguments.json:
        facts = {"format": 1, "based_on": in_force.digest, **totals}
        print_json(facts | {"pairs": pairs, "policy": fields})
        return exit_after(decoder)
    for line in _describe_usage(pairs, totals):
        print(printable(line), file=sys.stderr)
    print(f"# Suggested by capneg, within the policy {in_force.digest}.")
    print(as_yaml(policy), end="")
    return exit_after(decoder)


async def _read_evidence(
    operator: OperatorCredentials, evidence: Evidence, decoder: RecordDecoder
) -> Canonical[Policy]:
    from capneg_ops.policy.suggest.evidence import gather
    from capneg_workers import Registry, open_store

    async with open_store(operator.store, "capneg-operator") as store:
        await gather(store, evidence, decoder)
        return await Registry(store).policy(fresh=True)


def _describe_usage(pairs: Sequence[dict[str, Any]], totals: dict[str, int]) -> Iterator[str]:
    for pair in pairs:
        serving = f", serving {pair['skill']}" if pair["skill"] else ""
        calls = ", ".join(f"{count} {result}" for result, count in pair["calls"].items())
        dropped = "; no longer admitted" if pair["suggested"] is None else ""
        agents = f"{pair['requester']} -> {pair['provider']}{serving}"
        yield f"{agents}: grants: {pair['grants']}; calls: {calls}{dropped}"
        for key in ("granted", "used", "unused"):
            yield f"  {key:<8} {_listed(pair[key])}"
        told: set[str] = set()
        for reason, words in _REASONS.items():
            if items := [item for item in pair["kept"].get(reason, ()) if item not in told]:
                told.update(items)
                yield f"  {'kept':<8} {_listed(items)} ({words})"
        for tool, seen in pair["arguments"].items():
            words = _NO_STATEMENT.get(seen["no_statement"], "a statement is drawn from them")
            yield f"  {'calls':<8} {seen['calls']} of {tool}: {words}"
        for note in pair["notes"]:
            yield f"  {'note':<8} {note['count']} of its {_NOTES[note['code']]} ({note['example']})"
    yield (
        "in all: grants: {grants}; calls: {calls}, of which {unmatched_calls} name no recorded "
        "grant; lost calls: {lost_calls}".format(**totals)
    )


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_ON_A_LINE
    return (", ".join(items[:_MOST_ON_A_LINE]) or "-") + (f" and {more} more" if more > 0 else "")
