"""Enough paths to settle any question about some patterns.

No bound on length is both enough and affordable: three patterns of four characters can differ only
on a path of ten. So all paths are walked, shortest first, and one is extended no further if it
leaves every pattern with the same remainders as an earlier path did.
"""

import functools
import re

from tests.model.paths import Universe, is_normalised, tokenise, translate_token


def skipping_stars(remainders):
    found = set()
    for tokens in remainders:
        stars = next((i for i, token in enumerate(tokens) if "*" not in token), len(tokens))
        found.update(tokens[skipped:] for skipped in range(stars + 1))
    return frozenset(found)


@functools.cache
def after(remainders, letter):
    """Return what is left to match, as tuples of tokens, once a letter has been read."""
    left = []
    for tokens in filter(None, remainders):
        if tokens[0].startswith("/*"):
            left += [("**", *tokens[1:])] if letter == "/" else []
        elif re.fullmatch(translate_token(tokens[0], any_case=False), letter):
            left.append(tokens if "*" in tokens[0] else tokens[1:])
    return skipping_stars(left)


def witnesses(patterns, forbids, letters):
    """Return a path for each combination of matches that any path over these letters has."""
    starts = [tokenise(pattern) for pattern in patterns]
    starts.append([(*tokens, "/**") for pattern in forbids for tokens in tokenise(pattern)])
    queue = [("/", tuple(after(skipping_stars(start), "/") for start in starts))]
    seen = set()
    for text, states in queue:
        for letter in letters + "/" * is_normalised(text[1:]):
            following = tuple([after(state, letter) for state in states])
            last = (text + letter).rpartition("/")[2]
            key = following, is_normalised(last) or last
            if key not in seen:
                seen.add(key)
                queue.append((text + letter, following))
    return Universe(["/", *(text for text, _ in queue if is_normalised(text[1:]))])
