"""`capneg policy check`: what a policy says in vain, and where it gives more than it seems to."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

from capneg._clock import now_millis
from capneg._messages import printable
from capneg._readers import load_as
from capneg_ops.lint import CODES, Flaw, check
from capneg_ops.output import Exit, paint, print_json
from capneg_schemas.errors import InvalidInput
from capneg_schemas.policy import Policy


def run(arguments: Namespace) -> Exit:
    ignored = set(map(_exemption, arguments.ignore))
    found = check(load_as(arguments.file, Policy), now_millis() // 1000)
    flaws = [
        each for each in found if ignored.isdisjoint({(each.code, ""), (each.code, each.rule)})
    ]
    counts = Counter(flaw.severity for flaw in flaws)
    passes = not (counts["error"] or counts["warn"])
    hidden = len(found) - len(flaws)
    if arguments.json:
        findings = [flaw.to_dict() for flaw in flaws]
        print_json({"format": 1, "ok": passes, "findings": findings, "ignored": hidden})
    else:
        for flaw in flaws:
            print("\n".join(_describe(flaw)), end="\n\n")
        tally = ", ".join(f"{counts[each]} {each}" for each in sorted(counts)) or "no findings"
        print(tally + (f"; {hidden} ignored" if hidden else ""))
    return Exit.SUCCESS if passes else Exit.REFUSED


def _exemption(text: str) -> tuple[str, str]:
    code, colon, rule = text.partition(":")
    if code not in CODES or (colon and not rule):
        problem = f"{text!r} is not CODE or CODE:RULE; the codes are {', '.join(sorted(CODES))}"
        raise InvalidInput(problem, field="--ignore", code="usage")
    return code, rule


def _describe(flaw: Flaw) -> Iterator[str]:
    severity = flaw.severity if flaw.severity == "info" else paint(flaw.severity)
    place = f"rule {flaw.rule!r}, {flaw.field}" if flaw.rule else flaw.field
    yield f"{severity} {flaw.code}: {printable(place)}"
    yield printable(f"  {flaw.message}")
    if flaw.witness:
        facts = (
            f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in flaw.witness.items()
        )
        yield printable(f"  witness: {' '.join(facts)}")
    yield printable(f"  fix: {flaw.fix}")
