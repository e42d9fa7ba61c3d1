"""Brace expansion as in a shell: `{a,b}` nests, and braces with no comma are plain text."""

from typing import Final

MAX_ALTERNATIVES: Final = 1024


def expand(pattern: str) -> list[str]:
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
