"""Rules and budgets in words, for denials, findings and the descriptions of tools."""

import json
from collections.abc import Iterator, Sequence
from typing import Final

from capneg_schemas.documents import OTHERS, AnyRule, ArgumentRule, CallBudget, Statement

_MOST_LISTED: Final = 20
_UNITS: Final = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def describe_statement(statement: Statement) -> str:
    named = [f"{name}: {describe_rule(rule)}" for name, rule in statement.items() if name != OTHERS]
    if OTHERS in statement:
        return "; ".join(named) or "anything"
    return "; ".join([*named, "nothing else"]) if named else "nothing"


def describe_rule(rule: AnyRule) -> str:
    """What passes, to follow the words "must be"."""
    if isinstance(rule, str):
        return "anything" if rule == "any" else "left out"
    text = " and ".join(phrase for part in rule.parts for phrase in _phrases(part))
    return f"{text}, or left out" if rule.optional else text


def describe_budget(budget: CallBudget) -> str:
    what = f"{budget.most} in total of {budget.sum}" if budget.sum else f"{budget.most} calls"
    what = "1 call" if what == "1 calls" else what
    tools = "all tools" if budget.tool == "*" else budget.tool
    if (per := budget.per) is None:
        return f"{what} for {tools}"
    span = next(f"{per // seconds}{unit}" for unit, seconds in _UNITS if per % seconds == 0)
    return f"{what} for {tools} in any {span}"


def _phrases(rule: ArgumentRule) -> Iterator[str]:
    if rule.one_of:
        yield _either(rule.one_of)
    if rule.max is not None:
        yield f"a number from {rule.min or 0} to {rule.max}"
    elif rule.min is not None:
        yield f"a number from {rule.min} up"
    if rule.like:
        yield f"text like {_either(rule.like)}"
    if rule.max_length is not None:
        yield f"text of at most {rule.max_length} characters"
    if rule.email:
        yield f"an address that matches {_either(rule.email)}"
    if rule.url:
        yield f"a URL that matches {_either(rule.url)}"
    if rule.command:
        yield f"one simple command that matches {_either(rule.command)}"
    if rule.path:
        yield f"a path that the grant allows to {rule.path}"
    if rule.fields is not None:
        yield f"an object with ({describe_statement(rule.fields)})"


def _either(values: Sequence[object]) -> str:
    shown = " or ".join(json.dumps(each, ensure_ascii=False) for each in values[:_MOST_LISTED])
    return f"{shown} or {more} more" if (more := len(values) - _MOST_LISTED) > 0 else shown
