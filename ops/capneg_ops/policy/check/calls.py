"""Statements, budgets and confirm rules that have no effect, or less than they seem to."""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from msgspec.structs import asdict, replace

from capneg._hook import own_names
from capneg.engine import Rules, difference
from capneg_ops.policy.check.context import (
    PolicyFinding,
    RuleContext,
    admits,
    allowances,
    meet_tools,
    rules_named,
)
from capneg_ops.policy.check.dead_rules import unused_patterns
from capneg_schemas.arguments import conjoin, includes, meet, rule_for
from capneg_schemas.calls import counts_calls
from capneg_schemas.decision import AgreedBudget, AgreedScope, Agreement, PathSet
from capneg_schemas.documents import OTHERS, ArgumentRule, Rule, Statement, applies_to
from capneg_schemas.encoding import encode
from capneg_schemas.scopes import Algebra
from capneg_schemas.values import command_entry

_ANYTHING: Final[Statement] = {OTHERS: "any"}
_AN_AMOUNT: Final = ArgumentRule(min=0)
_EXCHANGEABLE: Final = Agreement(None, {}, (), {}, (), ("*",), 0, AgreedScope(PathSet(), PathSet()))
"""With a skill, an agreement's restrictions reach every tool that they match."""

_RUNS_ANYTHING: Final = re.compile(
    r"(?:\S*/)?(?:(?:ba|z|da|k|fi)?sh|env|eval|exec|command|sudo|xargs|nohup|nice|timeout"
    r"|python[\d.]*|node|perl|ruby|npx|uvx|uv run|npm exec)(?: -[a-z]*[ce])?"
)
_LIKE_A_URL: Final = re.compile(r"[\w*]+://[^/]*\*|\w+://.+/.*\*")
_LIKE_AN_ADDRESS: Final = re.compile(r"[^@\s]*\*[^@\s]*@[\w*-]+\.[\w.*-]+")
_LIKE_A_PATH: Final = re.compile(r"(?:~|\.\.?)?/(?:[^*]*/)?[^\s/*]*\*")
_NAMED_AS_PATH: Final = re.compile(r"(?i)(?:path|file|filename|dir|directory|folder)s?$")
_MCP_SERVER: Final = re.compile(r"mcp__(?:(?!__)[^*:])+")


class _Restriction(NamedTuple):
    field: str
    pattern: str
    agreed: Agreement
    """One that has this restriction alone."""


def _restrictions(rule: Rule) -> Iterator[_Restriction]:
    for pattern, statement in rule.arguments.items():
        alone = replace(_EXCHANGEABLE, arguments={pattern: statement})
        yield _Restriction(f"arguments.{pattern}", pattern, alone)
    for place, budget in enumerate(rule.budgets):
        alone = replace(_EXCHANGEABLE, budgets=(AgreedBudget(**asdict(budget)),))
        yield _Restriction(f"budgets[{place}]", budget.tool, alone)
    for place, confirm in enumerate(rule.confirm):
        alone = replace(_EXCHANGEABLE, confirm=(confirm,))
        yield _Restriction(f"confirm[{place}]", confirm.tool, alone)


def idle(context: RuleContext) -> Iterator[PolicyFinding]:
    stated = list(_restrictions(context.rule))
    unused = unused_patterns(context, [each.pattern for each in stated], is_inherited=True)
    named = {(field[0], pattern) for field, pattern, _ in stated}
    for field, pattern, _ in stated:
        meant = _in_the_hook(pattern)
        # Another provider may have a tool of that very name.
        if meant and (field[0], meant) not in named and pattern not in _allowed_tools(context):
            message = f"{pattern!r} is Claude Code's own name, which no call has in the hook"
            fix = f"write {meant!r}"
        elif pattern in unused:
            message = f"{pattern!r} fits no tool that a pair of this rule can be granted"
            fix = "check its spelling, or remove it; a skill is no tool"
        else:
            continue
        yield PolicyFinding("idle_restriction", context.rule.name, field, message, fix)


def _in_the_hook(pattern: str) -> str | None:
    """What to write for a name from Claude Code's permissions, such as `Bash(npm test)`."""
    if _MCP_SERVER.fullmatch(pattern):
        return f"{pattern}__*"
    own = re.split(r"[(:]", pattern, maxsplit=1)[0]
    return None if (name := own_names().get(own, own)) == own else name


def _allowed_tools(context: RuleContext) -> Iterator[str]:
    """As the rules for the same pairs write them."""
    for rule in context.overlapping(admits):
        for each in allowances(rule):
            context.budget.spend(len(each.gives.tools) // 8)
            yield from each.gives.tools


def _has_statements(rule: Rule) -> bool:
    return bool(rule.arguments)


def clashes(context: RuleContext) -> Iterator[PolicyFinding]:
    """Two statements that clash are reported at the later one."""
    rule, algebra = context.rule, Algebra(context.budget)
    earlier: list[tuple[Rule, str, Statement]] = []
    for other in context.overlapping(_has_statements) if rule.arguments else ():
        if other is rule:
            break
        earlier += ((other, *entry) for entry in other.arguments.items())
    for pattern, statement in rule.arguments.items():
        field = f"arguments.{pattern}"
        if isinstance(name := meet([statement], algebra), str):
            message = f"no value passes the rule for {name!r}, so {pattern!r} is never granted"
            fix = "a value must pass every key of a rule: remove one"
            yield PolicyFinding("unsatisfiable", rule.name, field, message, fix)
            continue
        for other, their_pattern, theirs in earlier:
            context.budget.spend(1)
            tool = meet_tools(pattern, their_pattern)
            if not tool or isinstance(meet([theirs], algebra), str):
                continue
            if isinstance(name := meet([statement, theirs], algebra), str):
                yield PolicyFinding(
                    "unsatisfiable",
                    rule.name,
                    field,
                    f"no {name!r} passes both this and the statement for {their_pattern!r} of rule "
                    f"{other.name!r}, so {tool!r} is not granted where both apply",
                    "every statement holds, and they do not add up: make them overlap, or keep "
                    "them apart",
                    context.witness(next(context.pairs_with(other)), tool=tool),
                    (other.name,),
                )
                break
        earlier.append((rule, pattern, statement))


def against_statements(context: RuleContext) -> Iterator[PolicyFinding]:
    """A `sum` that calls cannot have, or an `unless` that the statements leave nothing to do."""
    rule, algebra = context.rule, Algebra(context.budget)

    def stated(tool: str) -> list[Statement]:
        return [_statement_for(context, rules, tool) for rules in context.pair_rules]

    def never(tool: str, test: Statement) -> bool:
        return all(
            isinstance(meet([each, test | _ANYTHING], algebra), str)
            and not isinstance(meet([each], algebra), str)
            for each in stated(tool)
        )

    for place, budget in enumerate(rule.budgets):
        if budget.sum and never(budget.tool, {budget.sum: _AN_AMOUNT}):
            message = (
                f"it sums {budget.sum!r}, which the statements for {budget.tool!r} do not let be a "
                "number from 0 up, so every call is denied"
            )
            fix = "check the argument's name, or allow it in the statement"
            yield PolicyFinding("unsatisfiable", rule.name, f"budgets[{place}]", message, fix)
        elif budget.sum and budget.tool == "*" and _may_have_several_tools(context):
            message = f"it names no tool, so every call that has no {budget.sum!r} is denied"
            fix = f"add `tool`, with a name or a pattern for those that take {budget.sum!r}"
            yield PolicyFinding("sum_without_tool", rule.name, f"budgets[{place}]", message, fix)
    for place, confirm in enumerate(rule.confirm):
        if (unless := confirm.unless) is None:
            continue
        if never(confirm.tool, unless):
            message = "no call that the statements allow meets it, so a person is asked every time"
        elif all(includes(unless | _ANYTHING, each, algebra) for each in stated(confirm.tool)):
            message = "every call that the statements allow meets it, so nobody is ever asked"
        else:
            continue
        field, fix = f"confirm[{place}].unless", "check the argument's name and its rule"
        yield PolicyFinding("idle_restriction", rule.name, field, message, fix)


def _may_have_several_tools(context: RuleContext) -> bool:
    tools = _allowed_tools(context)
    first = next(tools, "*")
    return "*" in first or any(tool != first for tool in tools)


def _statement_for(context: RuleContext, rules: Rules, pattern: str) -> Statement:
    every = [entry for rule in rules.matching for entry in rule.arguments.items()]
    context.budget.spend(1 + len(every))
    return conjoin([_ANYTHING, *(each for key, each in every if applies_to(key, pattern))])


def redundant(context: RuleContext) -> Iterator[PolicyFinding]:
    for ours in _restrictions(context.rule):
        found = [_stricter(context, rules, ours) for rules in context.pair_rules]
        if all(found):
            names = tuple(dict.fromkeys(filter(None, found)))
            message = f"it adds nothing to what {rules_named(names)} states for the same pairs"
            fix = "remove it; to allow more, loosen the other, as all that is stated holds"
            yield PolicyFinding(
                "redundant", context.rule.name, ours.field, message, fix, others=names
            )


def _stricter(context: RuleContext, rules: Rules, ours: _Restriction) -> str | None:
    """The rule with a restriction that implies ours. Of two equal ones, the later is redundant."""
    is_earlier = True
    for rule in rules.matching:
        for theirs in _restrictions(rule):
            context.budget.spend(2)
            if rule is context.rule and theirs.field == ours.field:
                is_earlier = False
            elif theirs.field[0] == ours.field[0] and applies_to(theirs.pattern, ours.pattern):
                context.budget.spend(len(encode([theirs.agreed, ours.agreed])))
                lost, gained, unknown = difference(theirs.agreed, ours.agreed)
                if not (lost or unknown) and (gained or is_earlier):
                    return rule.name
    return None


def loose(context: RuleContext) -> Iterator[PolicyFinding]:
    rule = context.rule
    statements = {f"arguments.{pattern}": each for pattern, each in rule.arguments.items()}
    statements |= {f"confirm[{n}].unless": c.unless for n, c in enumerate(rule.confirm) if c.unless}
    for field, statement in statements.items():
        for place, message, fix in _loose_rules(field, statement):
            yield PolicyFinding("loose_restriction", rule.name, place, message, fix)
    for key in filter(counts_calls, rule.limits):
        message = "a limit bounds one call, so nothing counts calls against it"
        fix = f"write budgets: [{{calls: {int(rule.limits[key])}, per: 1d}}], with the span meant"
        yield PolicyFinding("loose_restriction", rule.name, f"limits.{key}", message, fix)


def _loose_rules(field: str, statement: Statement) -> Iterator[tuple[str, str, str]]:
    for name in statement:
        if not isinstance(rule := rule_for(statement, name), ArgumentRule):
            continue
        place, parts = f"{field}.{name}", rule.parts
        is_parsed = any(part.url or part.email or part.command or part.path for part in parts)
        for pattern in () if is_parsed else (p for part in parts for p in part.like or ()):
            if found := _meant_by(name, pattern):
                yield place, f"`like` reads {pattern!r} as plain text, {found[1]}", found[0]
                break
        for entry in (entry for part in parts for entry in part.command or ()):
            words, is_open = command_entry(entry)
            if is_open and (not words or _RUNS_ANYTHING.fullmatch(" ".join(words))):
                yield (
                    place,
                    f"{entry!r} lets any program be run",
                    "name each command that is needed",
                )
                break
        for part in parts:
            yield from _loose_rules(f"{place}.fields", part.fields or {})


def _meant_by(name: str, pattern: str) -> tuple[str, str] | None:
    """The fix, and what gets through."""
    if _LIKE_A_URL.match(pattern):
        return "write `url` in place of `like`", "so a `*` can take in another host or a `..`"
    if _LIKE_AN_ADDRESS.fullmatch(pattern):
        return "write `email` in place of `like`", "so a `*` can take in a second address"
    if name in ("command", "cmd") and "*" in pattern:
        return "write `command` in place of `like`", "so a `*` can take in a second command"
    if _LIKE_A_PATH.match(pattern) or (
        _NAMED_AS_PATH.search(name) and re.search(r"/.*\*", pattern)
    ):
        return "write `path` in place of `like`, and the folder in `scope`", "so a `..` passes"
    return None
