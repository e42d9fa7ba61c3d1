"""Intersect, compare and widen statements.

An intersection passes exactly the calls that pass each statement. The two tests err only towards
safety, and only where keys of different kinds meet, such as `like` and `url`: `meet` may keep a
rule that nothing passes, and `includes` may say no where the answer is yes.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from msgspec.structs import asdict, replace

from capneg_schemas.arguments.checking import Checker, is_for_text, is_required, rules_for
from capneg_schemas.arguments.entries import (
    KEYS,
    Entries,
    Key,
    common,
    common_patterns,
    least_length,
    outline,
    share_a_url,
    within,
)
from capneg_schemas.documents import OTHERS, AnyRule, ArgumentRule, Statement
from capneg_schemas.encoding import encode
from capneg_schemas.scopes import Algebra

_NOTHING: Final = ArgumentRule(one_of=(True,), all_of=(ArgumentRule(one_of=(False,)),))
"""No value passes it, and it must be present."""


def conjoin(statements: Sequence[Statement]) -> Statement:
    """Their intersection as they wrote it, which takes no search and can be read as a document."""
    joined: Statement = {OTHERS: "any"} if all(OTHERS in each for each in statements) else {}
    for name, *rules in _side_by_side(*statements):
        tests = list(dict.fromkeys(rule for rule in rules if isinstance(rule, ArgumentRule)))
        is_needed = any(map(is_required, tests))
        if None in rules or "absent" in rules:
            # Not naming it denies even a null, as a statement does that restricts a look-alike.
            is_unnamed = OTHERS not in joined and any(
                rule != "any" and name not in each
                for rule, each in zip(rules, statements, strict=True)
            )
            if is_needed or not is_unnamed:
                joined[name] = _NOTHING if is_needed else "absent"
        elif len(tests) > 1:
            parts = dict.fromkeys(part for rule in tests for part in _bare_parts(rule))
            joined[name] = ArgumentRule(all_of=tuple(parts), optional=not is_needed)
        else:
            joined[name] = tests[0] if tests else "any"
    return dict(sorted(joined.items()))


def meet(statements: Sequence[Statement], algebra: Algebra) -> Statement | str:
    """Their intersection in its simplest form, or the name of an argument that none could give."""
    size, names = len(encode(statements)), len({name for each in statements for name in each})
    algebra.budget.spend(size // 16 + names * (16 + len(statements) // 2))
    met: Statement = {}
    for name, rule in conjoin(statements).items():
        if isinstance(rule, str):
            met[name] = rule
        elif merged := _merged(rule, algebra):
            met[name] = merged
        elif rule.optional:
            met[name] = "absent"
        else:
            return name
    return met


def includes(outer: Statement, inner: Statement, algebra: Algebra) -> bool:
    """Whether every call that passes `inner` passes `outer`."""
    simplest = meet([inner], algebra)
    return isinstance(simplest, str) or _includes(outer, simplest, algebra)


def narrowed(outer: Statement, inner: Statement, algebra: Algebra) -> list[str]:
    """The arguments that keep `outer` from including `inner`, with `*` for those not named."""
    simplest = meet([inner], algebra)
    return [] if isinstance(simplest, str) else list(_narrowed(outer, simplest, algebra))


def widen(outer: Statement, inner: Statement, algebra: Algebra) -> Statement:
    """`outer`, loosened to include `inner` too, in only the keys that stand in the way."""
    simplest = meet([inner], algebra)
    if isinstance(simplest, str):
        return outer
    wider: Statement = {**outer, OTHERS: "any"} if OTHERS in simplest else dict(outer)
    for name, ours, theirs in _side_by_side(outer, simplest):
        if not _rule_includes(ours, theirs, algebra):
            wider[name] = _wider_rule(ours, theirs, algebra)
    return dict(sorted(wider.items()))


def _side_by_side(*statements: Statement) -> Iterator[tuple[Any, ...]]:
    """Each name that any of them has, followed by the rule that each of them has for it."""
    names = sorted({name for statement in statements for name in statement} - {OTHERS})
    return zip(names, *(rules_for(statement, names) for statement in statements), strict=True)


def _includes(outer: Statement, inner: Statement, algebra: Algebra) -> bool:
    return next(_narrowed(outer, inner, algebra), None) is None


def _narrowed(outer: Statement, inner: Statement, algebra: Algebra) -> Iterator[str]:
    algebra.budget.spend(1 + 2 * (len(outer) + len(inner)))
    if OTHERS in inner and OTHERS not in outer:
        yield OTHERS
    for name, ours, theirs in _side_by_side(outer, inner):
        if not _rule_includes(ours, theirs, algebra):
            yield name


def _wider_rule(outer: AnyRule | None, inner: AnyRule | None, algebra: Algebra) -> AnyRule:
    if "any" in (outer, inner):
        return "any"
    if not (isinstance(outer, ArgumentRule) and isinstance(inner, ArgumentRule)):
        rules = [each for each in (outer, inner) if isinstance(each, ArgumentRule)]
        return replace(rules[0], optional=True) if rules else "absent"
    parts = [keys for part in _bare_parts(outer) if (keys := _wider_keys(part, inner, algebra))]
    if not parts:
        return "any"
    further = tuple(ArgumentRule(**keys) for keys in parts[1:])
    return ArgumentRule(
        **parts[0], all_of=further or None, optional=outer.optional or inner.optional
    )


def _wider_keys(outer: ArgumentRule, inner: ArgumentRule, algebra: Algebra) -> dict[str, Any]:
    """Each key grows to take in the same key of `inner`, and is dropped if there is none."""
    keys: dict[str, Any] = {}
    for key in ("one_of", *KEYS, "max_length", "path", "fields"):
        ours, theirs = getattr(outer, key), getattr(inner, key)
        if ours is None:
            continue
        if _part_includes(ArgumentRule(**{key: ours}), inner, algebra):
            keys[key] = ours
        elif theirs is None or key == "path":
            continue
        elif key == "fields":
            keys[key] = widen(ours, theirs, algebra)
        elif key == "max_length":
            keys[key] = theirs
        else:
            keys[key] = tuple({encode(each): each for each in (*ours, *theirs)}.values())
    numbers = inner.one_of or _range([inner])
    if (span := _range([outer])) and numbers and all(type(n) in (int, float) for n in numbers):
        ends: list[Any] = [*span, *numbers]
        keys |= _range_keys(min(ends), max(ends))
    return keys


def _rule_includes(outer: AnyRule | None, inner: AnyRule | None, algebra: Algebra) -> bool:
    if inner is None or (inner == "absent" and outer is not None):
        return not is_required(outer)
    if not (isinstance(outer, ArgumentRule) and isinstance(inner, ArgumentRule)):
        return outer == "any"
    if inner.optional and not outer.optional:
        return False
    return all(_part_includes(part, inner, algebra) for part in outer.parts)


def _part_includes(outer: ArgumentRule, inner: ArgumentRule, algebra: Algebra) -> bool:
    if outer.path and outer.path not in {part.path for part in inner.parts}:
        return False
    if values := _finite_values(inner):
        return len(_passing(values, [outer], algebra)) == len(values)
    if outer.one_of or (is_for_text(outer) and not is_for_text(inner)):
        return False
    if ours := _range([outer]):
        theirs = _range([inner])
        if not (theirs and ours[0] <= theirs[0] and theirs[1] <= ours[1]):
            return False
    if outer.max_length is not None and _most_length(inner) > outer.max_length:
        return False
    if outer.fields is not None and not (
        inner.fields is not None and _includes(outer.fields, inner.fields, algebra)
    ):
        return False
    for key in KEYS:
        if entries := getattr(outer, key):
            is_within = within(key, entries, algebra)
            lists = _lists(key, inner.parts) or ([("*",)] if key == "like" else [])
            if not any(all(map(is_within, each)) for each in lists):
                return False
    return True


def _merged(rule: ArgumentRule, algebra: Algebra) -> ArgumentRule | None:
    """With each key once, as far as that can be. None if no value passes."""
    parts = _bare_parts(rule)
    accesses = sorted({part.path for part in parts if part.path})
    span = _range(parts)
    objects = [part.fields for part in parts if part.fields is not None]
    if bool(span) + bool(objects) + any(map(is_for_text, parts)) > 1:
        return None
    keys: dict[str, Any] | None
    if choices := next((part.one_of for part in parts if part.one_of), None):
        left = () if objects else _passing(choices, parts, algebra)
        keys = {"one_of": left} if left else None
    elif span:
        keys = _range_keys(*span) if span[0] <= span[1] else None
    elif objects:
        keys = None if isinstance(fields := meet(objects, algebra), str) else {"fields": fields}
    else:
        keys = _text_keys(parts, algebra)
    if keys is None:
        return None
    further = (*keys.pop("all_of", ()), *(ArgumentRule(path=each) for each in accesses[1:]))
    path = accesses[0] if accesses else None
    return ArgumentRule(**keys, path=path, all_of=further or None, optional=rule.optional)


def _text_keys(parts: Sequence[ArgumentRule], algebra: Algebra) -> dict[str, Any] | None:
    most = min((part.max_length for part in parts if part.max_length is not None), default=None)
    lists: dict[Key, Entries] = {}
    further: list[Entries] = []
    for key in KEYS:
        for entries in _lists(key, parts):
            both = common(key, lists[key], entries, algebra) if key in lists else entries
            if both is None:
                further.append(entries)
            else:
                lists[key] = both
    for key, entries in lists.items():
        lists[key] = tuple(e for e in entries if _may_pass(key, e, most, lists, parts, algebra))
    if not all(lists.values()) or ("email" in lists and "url" in lists):
        return None
    if further and not share_a_url([lists["url"], *further], algebra):
        return None
    all_of = [ArgumentRule(url=each) for each in further]
    return dict([*lists.items(), ("max_length", most), ("all_of", all_of)])


def _may_pass(
    key: Key,
    entry: str,
    most: int | None,
    lists: dict[Key, Entries],
    parts: Sequence[ArgumentRule],
    algebra: Algebra,
) -> bool:
    """False only if no value that the entry admits passes the keys of other kinds."""
    algebra.budget.spend(1)
    if most is not None and least_length(key, entry) > most:
        return False
    if len(lists) == 1:
        return True
    if key == "like" and "*" not in entry:
        checker = Checker(lambda *_: True, algebra.budget)
        return not any(checker.problem_with(part, entry) for part in parts)
    if key == "command":
        return True
    ours = outline(key, entry)
    return all(
        any(common_patterns(ours, outline(other, each), algebra.budget) for each in entries)
        for other, entries in lists.items()
        if other not in (key, "command")
    )


def _bare_parts(rule: ArgumentRule) -> list[ArgumentRule]:
    """Its own keys, if it has any, and its `all_of`."""
    own = asdict(rule) | {"all_of": None, "optional": None}
    has_keys = any(value is not None for value in own.values())
    first = [replace(rule, all_of=None, optional=False)] if has_keys else []
    return [*first, *(rule.all_of or ())]


def _passing(
    values: Sequence[Any], parts: Sequence[ArgumentRule], algebra: Algebra
) -> tuple[Any, ...]:
    """Those of the scalars that pass, wherever a path may lie."""
    algebra.budget.spend(len(encode(parts)) // 16)
    problem_with = Checker(lambda *_: True, algebra.budget).problem_with
    return tuple(each for each in values if not any(problem_with(part, each) for part in parts))


def _finite_values(rule: ArgumentRule) -> Sequence[Any] | None:
    if rule.one_of:
        return rule.one_of
    if rule.max is not None and rule.max == (rule.min or 0):
        return (rule.max,)
    if rule.max_length == 0:
        return ("",)
    return rule.like if rule.like and not any("*" in each for each in rule.like) else None


def _range(parts: Iterable[ArgumentRule]) -> tuple[float, float] | None:
    bounded = [part for part in parts if part.min is not None or part.max is not None]
    if not bounded:
        return None
    most = min(float("inf") if part.max is None else part.max for part in bounded)
    return max(part.min or 0 for part in bounded), most


def _range_keys(least: float, most: float) -> dict[str, Any]:
    return {"min": least} if most == float("inf") else {"min": least or None, "max": most}


def _most_length(rule: ArgumentRule) -> float:
    lengths = [float("inf") if rule.max_length is None else rule.max_length]
    if rule.email and not any("*" in entry for entry in rule.email):
        lengths.append(max(map(len, rule.email)))
    return min(lengths)


def _lists(key: Key, parts: Iterable[ArgumentRule]) -> list[Entries]:
    return [entries for part in parts if (entries := getattr(part, key))]
