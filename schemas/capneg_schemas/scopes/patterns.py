"""Parse a scope pattern into chains of steps, one chain for each alternative of its braces.

What a shell would silently take as plain text (an unclosed bracket, say) is an error here,
because a forbid that matches nothing protects nothing.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Final, NamedTuple

MAX_ALTERNATIVES: Final = 1024


class CharClass(NamedTuple):
    """A `[…]` or a `?`. It never matches a slash."""

    ranges: tuple[tuple[str, str], ...]
    negated: bool

    def has(self, char: str) -> bool:
        listed = any(low <= char <= high for low, high in self.ranges)
        return char != "/" and listed != self.negated


class Loop(Enum):
    NONE = ""
    SEGMENT = "*"
    ANYTHING = "**"


class Step(NamedTuple):
    """Take one character, then any number that `loop` allows."""

    takes: str | CharClass
    loop: Loop = Loop.NONE
    optional: bool = False


Chain = tuple[Step, ...]

ANY_DEPTH: Final = Step("/", Loop.ANYTHING, optional=True)
"""`/**` as a whole segment: the only optional step. Two never stand in a row."""

TREE_ENDINGS: Final = ("/**", "/")
"""After a stem, either stands for that folder and all beneath it."""

_ANY_CHAR: Final = CharClass((), negated=True)
_ASCII_LETTERS: Final = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
# Left as text, to be compiled when a pattern first needs them.
_TOKEN: Final = r"(?s)\*+|\[[!^]?+.[^]]*]|."
_SEQUENCE: Final = r"\{(-?\d+\.\.-?\d+|[a-zA-Z]\.\.[a-zA-Z])(\.\.-?\d+)?}"
_NAMED_CLASS: Final = r"\[:\w+:]"
# Whole segments of printable ASCII, none of them `.` or `..`: without `[{`, and without `*?` too.
_SIMPLE: Final = re.compile(r"(?:/(?!\.\.?(?:/|\Z))[ -.0-Z\\-z|-~]++)++/?|/")
_STEM: Final = re.compile(r"(?:/(?!\.\.?(?:/|\Z))[ -)+-.0->@-Z\\-z|-~]++(?![^/]))*+")


def is_simple(pattern: str) -> bool:
    """Whether it is spelled as its paths are, but for `*` and `?`. If so, it is well formed."""
    return _SIMPLE.fullmatch(pattern) is not None


def split_stem(pattern: str) -> tuple[str, str]:
    """The opening segments that stand for themselves, and the rest."""
    found = _STEM.match(pattern)
    stem = found[0] if found else ""
    return stem, pattern[len(stem) :]


def check_pattern(pattern: str) -> None:
    """Raises what `parse` would."""
    if not _SIMPLE.fullmatch(pattern) and not _has_simple_alternatives(pattern):
        parse(pattern)


def _has_simple_alternatives(pattern: str) -> bool:
    try:
        return all(map(_SIMPLE.fullmatch, set(expand_braces(pattern))))
    except ValueError:
        return False


def expanded_size(pattern: str) -> int:
    return sum(map(len, expand_braces(pattern))) if "{" in pattern else len(pattern)


def total_size(patterns: tuple[str, ...]) -> int:
    text = "".join(patterns)
    return sum(map(expanded_size, patterns)) if "{" in text else len(text)


def parse(pattern: str) -> tuple[Chain, ...]:
    """Raises ValueError, with the cause, for a pattern that is malformed."""
    try:
        return tuple(map(_chain, expand_braces(pattern)))
    except ValueError as error:
        raise ValueError(f"bad pattern {pattern!r}: {error}") from None


def escape(path: str) -> str:
    """A pattern that matches the path, and to which more segments can be appended.

    It matches that path alone, unless the path's braces could form a choice. Braces are expanded
    before classes are read, so no spelling is exact then, and each brace matches either brace.
    """
    exact = re.sub(r"[*?\[{]", r"[\g<0>]", path)
    if not _operators(exact + ",}"):
        return exact
    return re.sub("[{}]", "[{}]", re.sub(r"[*?\[]", r"[\g<0>]", path))


def split_literal(pattern: str) -> tuple[str, str]:
    """The path that its opening segments stand for, with `escape` undone; and the rest."""
    # `[{}]` is either brace, but it is how `escape` writes a pair of them.
    found = re.match(r"(?:/(?:[^/*?\[{]|\[[*?\[{]]|\[\{}][^/*?\[{}]*\[\{}])+(?![^/]))*", pattern)
    start = found[0] if found else ""
    paired = re.sub(r"\[\{}](.*?)\[\{}]", r"{\1}", start)
    return re.sub(r"\[([*?\[{])]", r"\1", paired), pattern[len(start) :]


def with_descendants(chain: Chain) -> Chain:
    return chain if chain[-1:] == (ANY_DEPTH,) else (*chain, ANY_DEPTH)


def caseless_trees(patterns: Iterable[str], *, widen_classes: bool) -> Iterator[Chain]:
    """Each pattern with its descendants, and each of its ASCII letters in either case."""

    def loosened(takes: str | CharClass) -> str | CharClass:
        if isinstance(takes, CharClass):
            return _ANY_CHAR if widen_classes else takes
        if not (takes.isascii() and takes.isalpha()):
            return takes
        return CharClass(((takes.upper(),) * 2, (takes.lower(),) * 2), negated=False)

    for pattern in patterns:
        for chain in parse(pattern):
            yield with_descendants(tuple(s._replace(takes=loosened(s.takes)) for s in chain))


def stretched(chains: Iterable[Chain]) -> Iterator[Chain]:
    """With `?` and negated classes taking any number of characters: `ß` is also `ss`."""

    def stretch(step: Step) -> Step:
        is_open = isinstance(step.takes, CharClass) and step.takes.negated
        return step._replace(loop=Loop.SEGMENT) if is_open and step.loop is Loop.NONE else step

    return (tuple(map(stretch, chain)) for chain in chains)


def trees_in_any_case(patterns: Iterable[str]) -> Iterator[Chain]:
    """Like `caseless_trees`, but exact for classes too, and with the cases of other letters."""
    for pattern in patterns:
        for chain in parse(pattern):
            yield with_descendants(tuple(s._replace(takes=_in_any_case(s.takes)) for s in chain))


def _in_any_case(takes: str | CharClass) -> str | CharClass:
    if isinstance(takes, str):
        cases = {case for case in (takes, takes.lower(), takes.upper()) if len(case) == 1}
        return CharClass(tuple((c, c) for c in sorted(cases)), False) if len(cases) > 1 else takes
    added = [c for c in _ASCII_LETTERS if takes.has(c.swapcase()) and not takes.has(c)]
    if not takes.negated:
        return takes._replace(ranges=(*takes.ranges, *((c, c) for c in added)))
    ranges = list(takes.ranges)
    for letter in added:
        before, after = chr(ord(letter) - 1), chr(ord(letter) + 1)
        parts = (((low, min(high, before)), (max(low, after), high)) for low, high in ranges)
        ranges = [(low, high) for pair in parts for low, high in pair if low <= high]
    return takes._replace(ranges=tuple(ranges))


def _chain(text: str) -> Chain:
    if not text.startswith("/"):
        raise ValueError("it must be absolute, so start it with '/'")
    if "{" in text and re.search(_SEQUENCE, text):
        raise ValueError("there are no {1..3} sequences; write {1,2,3} or [1-3]")
    if text.endswith("/"):
        text += "**"
    steps: list[Step] = []
    for segment in unicodedata.normalize("NFC", text).split("/"):
        if segment == "..":
            raise ValueError("'..' never matches, as paths are normalised before a check")
        if segment.startswith("**") and not segment.strip("*"):
            if steps[-1:] != [ANY_DEPTH]:
                steps.append(ANY_DEPTH)
        elif segment not in ("", "."):
            steps += _segment(segment)
    return tuple(steps)


def _segment(segment: str) -> list[Step]:
    if set(segment).isdisjoint("*?[{"):
        return list(map(Step, f"/{segment}"))
    steps = [Step("/")]
    open_braces = 0
    for token in re.findall(_TOKEN, segment):
        if token[0] == "*":
            steps[-1] = Step(steps[-1].takes, Loop(token[:2]))
        elif token == "?":
            steps.append(Step(_ANY_CHAR))
        elif token[0] == "[":
            steps.append(Step(_char_class(token)))
        else:
            open_braces = max(0, open_braces + (token == "{") - (token == "}"))
            steps.append(Step(token))
    if open_braces:
        raise ValueError("a '{' is not closed; write [{] for the character itself")
    return steps


def _char_class(token: str) -> CharClass:
    if token == "[":
        raise ValueError("a '[' is not closed; write [[] for the character itself")
    if re.search(_NAMED_CLASS, token):
        raise ValueError("there are no named classes; write a range such as [a-z]")
    negated = token[1] in "!^"
    members = token[1 + negated : -1]
    ranges = tuple((low, high or low) for low, high in re.findall(r"(.)(?:-(.))?", members))
    for low, high in ranges:
        if low > high:
            raise ValueError(f"the range {low}-{high} runs backwards")
    return CharClass(ranges, negated)


def expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    # One entry for each open group: the text before it, and its alternatives so far.
    groups: list[tuple[list[str], list[str]]] = []
    texts = [""]
    start = 0
    has_space = pattern.split() != [pattern]
    for position in _operators(pattern):
        if piece := pattern[start:position]:
            texts = [text + piece for text in texts]
        start = position + 1
        if has_space:
            _check_unpadded(pattern, position)
        if pattern[position] == "{":
            groups.append((texts, []))
            texts = [""]
            continue
        before, alternatives = groups[-1]
        alternatives += texts
        if len(before) * len(alternatives) > MAX_ALTERNATIVES:
            raise ValueError(f"its braces expand to more than {MAX_ALTERNATIVES} patterns")
        if pattern[position] == "}":
            groups.pop()
            texts = _joined(before, alternatives)
        else:
            texts = [""]
    return [text + pattern[start:] for text in texts]


def _joined(heads: list[str], tails: list[str]) -> list[str]:
    # To copy what does not change would make deep nesting take quadratic time.
    return tails if heads == [""] else [head + tail for head in heads for tail in tails]


def _check_unpadded(pattern: str, position: int) -> None:
    before, sign, after = pattern[position - 1], pattern[position], pattern[position + 1 :][:1]
    if (sign != "{" and before.isspace()) or (sign != "}" and after.isspace()):
        raise ValueError(f"the space next to {sign!r} counts; remove it, or write [ ] to mean it")


def _operators(pattern: str) -> list[int]:
    """The positions of the braces and commas that form groups."""
    found: list[int] = []
    unclosed: list[list[int]] = []
    for position, char in enumerate(pattern):
        if char == "{":
            unclosed.append([position])
        elif char == "," and unclosed:
            unclosed[-1].append(position)
        elif char == "}" and unclosed and len(group := unclosed.pop()) > 1:
            found += [*group, position]
    return sorted(found)
