"""Scopes by brute force: a pattern is a regex, and a set of paths is a bit for each path."""

import functools
import itertools
import posixpath
import re
import unicodedata

INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
TOKEN = re.compile(r"/\*{2,}(?=/|$)|\*+|\[!?[^\]]+\]|.")


def expand_braces(pattern):
    braces = INNERMOST_BRACES.search(pattern)
    if not braces:
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [each for one in braces[1].split(",") for each in expand_braces(before + one + after)]


def tokenise(pattern):
    """Return a tuple of tokens for each alternative. A `**` segment takes its slash with it."""
    plains = expand_braces(unicodedata.normalize("NFC", pattern))
    return [tuple(TOKEN.findall(each + "**" if each.endswith("/") else each)) for each in plains]


def translate_token(token, any_case):
    if token.startswith("/*"):
        return "(?:/.*)?"
    if token.startswith("**"):
        return ".*"
    if token in ("*", "?"):
        return "[^/]*" if token == "*" else "[^/]"
    if token.startswith("[!"):
        members = class_members(token[2:-1])
        # A letter escapes only if the class lists it in both cases.
        return f"(?:[^/{members}]|[^/{members.swapcase()}])" if any_case else f"[^/{members}]"
    regex = f"(?!/)[{class_members(token[1:-1])}]" if len(token) > 1 else re.escape(token)
    return f"(?i:{regex})" if any_case else regex


def class_members(text):
    return "-".join(re.escape(part) for part in text.split("-"))


@functools.cache
def matcher(pattern, beneath=False, any_case=False):
    """Return a test for a normalised path."""
    alternatives = [
        "".join(translate_token(token, any_case) for token in tokens)
        for tokens in tokenise(pattern)
    ]
    regex = re.compile(f"(?:{'|'.join(alternatives)})" + ("(?:/.*)?" if beneath else ""))
    # The root has no segment, so it is matched as the empty text.
    return lambda path: regex.fullmatch("" if path == "/" else path) is not None


def scope_allows(scope, path):
    """Check a path, as a caller typed it, against a `within`/`except` pair."""
    if not path.startswith("/") or "\0" in path or not scope["within"]:
        return False
    path = posixpath.normpath("/" + unicodedata.normalize("NFC", path).lstrip("/"))
    if any(matcher(pattern, beneath=True, any_case=True)(path) for pattern in scope["except"]):
        return False
    return all(any(matcher(pattern)(path) for pattern in each) for each in scope["within"])


class Universe:
    """Finitely many paths that stand for all of them. Its subsets are integers."""

    def __init__(self, paths):
        self.paths = list(paths)
        self._subsets = {}

    @classmethod
    def of_segments(cls, segments, depth):
        return cls(
            "/" + "/".join(chosen)
            for count in range(depth + 1)
            for chosen in itertools.product(segments, repeat=count)
        )

    @classmethod
    def of_letters(cls, letters, length):
        texts = (
            "".join(chosen)
            for count in range(1, length)
            for chosen in itertools.product(letters + "/", repeat=count)
        )
        return cls(["/", *("/" + text for text in texts if is_normalised(text))])

    def matching(self, patterns, beneath=False):
        subset = 0
        for pattern in patterns:
            if (pattern, beneath) not in self._subsets:
                bits = map(matcher(pattern, beneath), reversed(self.paths))
                self._subsets[pattern, beneath] = int("".join(["01"[bit] for bit in bits]), 2)
            subset |= self._subsets[pattern, beneath]
        return subset

    def granted(self, scope):
        if not scope["within"]:
            return 0
        subset = ~self.matching(scope["except"], beneath=True)
        for patterns in scope["within"]:
            subset &= self.matching(patterns)
        return subset

    def example(self, subset):
        """Return the first path of a subset, or None if it is empty."""
        return self.paths[(subset & -subset).bit_length() - 1] if subset else None


def is_normalised(relative_path):
    return not {"", ".", ".."} & set(relative_path.split("/"))
