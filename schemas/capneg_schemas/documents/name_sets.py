"""The names that some patterns cover together. In a pattern, `*` is the only wildcard.

A tool is NAME or NAME:QUALIFIER, and so are the features `prompts` and `resources`. The plain name
covers each of its qualified forms, never the reverse. A tool with a digest of its own is a tool in
its own right: its name is read whole, and a colon in it is a character like any other. Only a deny
still reaches it through the part before the colon.
"""

import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Final
from urllib.parse import unquote

from capneg_schemas.documents.names import matches

QUALIFIED_FEATURES: Final = ("prompts", "resources")

_QUERY: Final = re.compile(r"[?#].*", re.DOTALL)
_DEFAULTS: Final = re.compile(r"(:https://.*):443$|(:http://.*):80$|(:file:)//(?:localhost)?$")
_ORIGIN: Final = re.compile(r"[^/]*(?://[^/]*)?")


def composed(name: str) -> str:
    """The name in NFC, so that a deny holds however its accents were encoded."""
    return unicodedata.normalize("NFC", name)


def plain_feature(feature: str) -> str:
    """`prompts` for `prompts:NAME` and `resources` for `resources:URI`. Others are plain."""
    stem, _, qualifier = feature.partition(":")
    return stem if qualifier and stem in QUALIFIED_FEATURES else feature


def applies_to(pattern: str, tool: str) -> bool:
    """Whether a restriction on the pattern holds for a call of the tool, as a deny would."""
    if not (pattern.isascii() and tool.isascii()):
        pattern, tool = composed(pattern), composed(tool)
    if ":" not in tool:
        return matches(pattern, tool)
    return (
        matches(pattern, tool)
        or matches(pattern, tool.partition(":")[0])
        or matches(_unspaced(pattern), _unspaced(tool))
    )


class PinnedTools:
    """An offer's `tool_digests`, which tell how to read a name that has a colon."""

    def __init__(self, pins: Mapping[str, str]) -> None:
        self.pins = pins

    def is_whole(self, name: str) -> bool:
        """Whether it is a tool in its own right, and no qualified form of another."""
        return ":" in name and self._next_from(name) == name

    def some_start_with(self, prefix: str) -> bool:
        """Whether a name that is read whole does."""
        return self._next_from(prefix).startswith(prefix)

    @property
    def has_whole_names(self) -> bool:
        return bool(self._whole)

    def definition_of(self, name: str) -> str:
        """The tool whose pin, if it has one, a grant of the name carries."""
        return name if name in self.pins else name.partition(":")[0]

    @cached_property
    def _whole(self) -> list[str]:
        return sorted(
            {form for name in self.pins if ":" in name for form in (name, composed(name))}
        )

    def _next_from(self, text: str) -> str:
        place = bisect_left(self._whole, text)
        return self._whole[place] if place < len(self._whole) else ""


NO_PINS: Final = PinnedTools({})


class NameSet:
    """For names that have no qualifier."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = tuple(patterns)
        self._exact: set[str] = set()
        self._wildcards: list[str] = []
        prefixes = []
        self.cost = 1
        """About how many comparisons one look-up takes."""
        for pattern in self._patterns:
            self.cost += (stars := pattern.count("*"))
            if not stars:
                self._exact.add(pattern)
            elif stars == 1 and pattern.endswith("*"):
                prefixes.append(pattern[:-1])
            else:
                self._wildcards.append(pattern)
        self._prefixes = tuple(prefixes)

    def covers(self, item: str, pinned: PinnedTools = NO_PINS) -> bool:
        """Whether all of the item lies in the set."""
        return self._matches(item)

    def touches(self, item: str, pinned: PinnedTools = NO_PINS) -> bool:
        """Whether any of the item lies in the set, as `bash` does in a set that has `bash:rm`."""
        return self._matches(item)

    def _matches(self, text: str) -> bool:
        if text in self._exact or text.startswith(self._prefixes):
            return True
        return bool(self._wildcards) and any(matches(each, text) for each in self._wildcards)


class ToolSet(NameSet):
    def covers(self, item: str, pinned: PinnedTools = NO_PINS) -> bool:
        if ":" not in item or pinned.is_whole(item):
            return self._matches(item)
        return self._matches(item.partition(":")[0]) or self._qualified.covers(item)

    def touches(self, item: str, pinned: PinnedTools = NO_PINS) -> bool:
        # A provider must not get round a deny of `bash` by giving `bash:rm` a digest.
        if self.covers(item, pinned) or (":" in item and self.covers(item)):
            return True
        if ":" in item:
            return not pinned.is_whole(item) and self._unspaced.covers(_unspaced(item))
        return self._stems.covers(item)

    @cached_property
    def _stems(self) -> NameSet:
        """Of the patterns that have a qualifier."""
        return NameSet(each.partition(":")[0].rstrip() for each in self._patterns if ":" in each)

    @cached_property
    def _qualified(self) -> NameSet:
        return NameSet(pattern for pattern in self._patterns if ":" in pattern)

    @cached_property
    def _unspaced(self) -> NameSet:
        return NameSet(_unspaced(pattern) for pattern in self._patterns if ":" in pattern)


def _unspaced(tool: str) -> str:
    """So that a deny of `bash: rm` holds for `bash:rm`."""
    return ":".join(part.strip() for part in tool.split(":", 1))


class FeatureSet(NameSet):
    """A resource lies in it wholly if its URI does both as written and as resolved, and in part if
    either does. So `docs/../secret` neither passes for `docs/*` nor gets round `secret`."""

    def covers(self, item: str, pinned: PinnedTools = NO_PINS) -> bool:
        if self._matches(plain := plain_feature(item)):
            return True
        return plain != item and self._matches(item) and self._resolved.covers(_resolved(item))

    def touches(self, item: str, pinned: PinnedTools = NO_PINS) -> bool:
        if self._matches(plain := plain_feature(item)):
            return True
        if plain == item:
            return item in QUALIFIED_FEATURES and any(
                _may_match_after(f"{item}:", pattern) for pattern in self._patterns
            )
        spellings = (
            _resolved(item),
            _resolved(_QUERY.sub("", item) if plain == "resources" else item),
        )
        return self._matches(item) or any(map(self._resolved.covers, spellings))

    @cached_property
    def _resolved(self) -> NameSet:
        return NameSet(map(_resolved, self._patterns))


def _may_match_after(prefix: str, pattern: str) -> bool:
    start, star, _ = pattern.partition("*")
    return start.startswith(prefix) or (bool(star) and prefix.startswith(start))


def _resolved(feature: str) -> str:
    """With a URI's escapes decoded, no dot segments or default port, and its host in lower case."""
    if not feature.startswith("resources:"):
        return feature
    text = composed(unquote(feature)).replace("\\", "/")
    path = _ORIGIN.sub("", text, count=1)
    origin = _DEFAULTS.sub(
        lambda found: found[1] or found[2] or found[3], text.removesuffix(path).lower()
    )
    return origin + posixpath.normpath(f"/{path.lstrip('/')}") if path else origin
