"""What Claude Code's Grep and Glob reach. Both run ripgrep, on hidden files and through no link.

For each entry ripgrep takes the last `--glob` that matches, then the ignore files, then `--type`.
The agent can write the ignore files, and ripgrep's versions read them differently from git and
from each other. So a rule leaves an entry out only if it must match in every version, and brings
one back if it may match in any.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cache, partial
from itertools import chain, groupby
from pathlib import Path
from typing import Final, NamedTuple, Self

from capneg._paths import (
    MOST_GLOBS,
    UNKNOWN,
    Reach,
    fixed_start,
    narrowed,
    read_glob,
    text_on_disk,
    widened,
)
from capneg_schemas.scopes import Patterns, is_matched

_STORES: Final = ("!.git", "!.svn", "!.hg", "!.bzr")
_SPACE: Final = r"[\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]"
"""White space to JavaScript."""
_LONGEST_FILE: Final = 32 << 10
_MOST_BRACES: Final = 16
"""In one rule. Ripgrep drops a whole file whose rules are too long or too deep to compile."""
_TYPES: Final = {
    name: globs
    for names, globs in {
        "c": "*.{c,h,H,cats,in}",
        "cpp": "*.{C,h,H,cc,hh,cpp,hpp,cxx,hxx,inl,in}",
        "cs csharp": "*.cs",
        "css": "*.{css,scss}",
        "go": "*.go",
        "html": "*.{ejs,htm,html}",
        "java": "*.{java,jsp,jspx,properties}",
        "js": "*.{cjs,js,jsx,mjs,vue}",
        "json": "*.{json,sarif,lock}",
        "kotlin": "*.{kt,kts}",
        "markdown md": "*.{markdown,md,mdown,mdwn,mdx,mkd,mkdn}",
        "php": "*.{php*,pht,phtml}",
        "py python": "*.{py,pyi}",
        "ruby": "{*.gemspec,*.rake,*.rb,*.rbw,.irbrc,Gemfile,Rakefile,config.ru}",
        "rust": "*.rs",
        "sql": "*.{psql,sql}",
        "swift": "*.swift",
        "toml": "*.{toml,lock}",
        "ts typescript": "*.{cts,mts,ts,tsx}",
        "yaml": "*.{yaml,yml}",
    }.items()
    for name in names.split()
}
"""All that a type takes in. Any other type is taken to match every file."""


class _Rule(NamedTuple):
    """It brings in what it may match, or leaves out what it must."""

    includes: bool
    files: Patterns
    folders: Patterns


_Rules = list[_Rule]
"""The last one first."""


class Ripgrep(Reach):
    """`cwd` is the other place at which Claude Code may anchor the globs."""

    has_our_rights = True

    def __init__(
        self, globs: Sequence[str], cwd: str | None, *, obeys_ignores: bool, kind: str = ""
    ) -> None:
        rules = [_rule(glob, is_override=True) for glob in globs]
        everything = [_Rule(True, UNKNOWN.may, UNKNOWN.may)]
        self._globs = _merged(rules) if len(globs) <= MOST_GLOBS else everything
        self._selects = any(rule.includes for rule in self._globs)
        self._cwd = cwd
        self._ignores = cache(_IgnoreFiles) if obeys_ignores else None
        self._kind = (read_glob(f"**/{_TYPES[kind]}") if kind in _TYPES else UNKNOWN).may
        self._starts = {fixed_start(each) for rule in self._globs for each in _selected(rule)}

    def enters(self, root: str, relative: str) -> bool:
        views = self._views(root, relative)
        if self._selects and not any(_are_in_line(s, v) for s in self._starts for v in views):
            return False
        verdict = _verdict(self._globs, views, is_folder=True)
        return not self._is_ignored(root, relative, True) if verdict is None else verdict

    def shows(self, root: str, relative: str, entry: os.DirEntry[str]) -> bool:
        if not entry.is_file(follow_symlinks=False):
            return False
        verdict = _verdict(self._globs, self._views(root, relative), is_folder=False)
        if verdict is not None or self._selects:
            return bool(verdict)
        return is_matched(self._kind, relative) and not self._is_ignored(root, relative, False)

    def coarse(self) -> Self:
        wider = copy(self)
        wider._globs = _coarse(self._globs)
        wider._ignores = self._ignores and cache(partial(_IgnoreFiles, adjust=_coarse))
        return wider

    def remedy(self, relative: str) -> str:
        return "give a `path` beside it, or end the pattern with a whole name or an extension"

    def _views(self, root: str, relative: str) -> set[str]:
        if self._cwd is None or not f"{root}/".startswith(f"{self._cwd}/"):
            return {relative, root + relative}
        return {relative, root.removeprefix(self._cwd) + relative}

    def _is_ignored(self, root: str, relative: str, is_folder: bool) -> bool:
        return self._ignores is not None and self._ignores(root).leave_out(relative, is_folder)


class Grep(Ripgrep):
    reads_content = True

    def __init__(self, glob: str, kind: str, cwd: str | None) -> None:
        words = re.split(_SPACE, glob)
        globs = chain.from_iterable(map(_split_at_commas, words))
        super().__init__([*_STORES, *map(_anchored, globs)], cwd, obeys_ignores=True, kind=kind)

    def remedy(self, relative: str) -> str:
        glob = f"!{relative.rpartition('/')[2]}"
        if re.search(rf"{_SPACE}|[,\[{{\\]", glob):
            return super().remedy(relative)
        return f"end `glob` with {glob[:200]!r}, or give a `path` beside it"


class Glob(Ripgrep):
    """It lists ignored files too, unless the user has told Claude Code not to."""

    is_listing = True

    def __init__(self, pattern: str, cwd: str | None) -> None:
        switch = os.environ.get("CLAUDE_CODE_GLOB_NO_IGNORE")
        super().__init__([_anchored(pattern)], cwd, obeys_ignores=switch in ("0", "false"))


def _split_at_commas(word: str) -> list[str]:
    parts, depth = [""], 0
    for char in word:
        depth = max(0, depth + (char == "{") - (char == "}"))
        if char == "," and not depth:
            parts.append("")
        else:
            parts[-1] += char
    return list(filter(None, parts))


def _anchored(glob: str) -> str:
    return re.sub(r"\A(!?)(?:\./+)+(?=[^/])", r"\1/", glob)


def _selected(rule: _Rule) -> Patterns:
    return rule.files if rule.includes else ()


def _are_in_line(one: str, other: str) -> bool:
    """Whether one of the folders is at or beneath the other."""
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


class _IgnoreFiles:
    """Those that bear on a search from one root."""

    def __init__(self, root: str, adjust: Callable[[_Rules], _Rules] = list) -> None:
        self._root = os.path.realpath(root).rstrip("/")
        self._sources_in = cache(
            lambda folder: [(top, adjust(rules)) for top, rules in self._sources(folder)]
        )
        self._read = cache(_rules_in)

    def leave_out(self, relative: str, is_folder: bool) -> bool:
        path = self._root + relative
        folder, _, name = path.rpartition("/")
        # From above the root, ripgrep 14 takes each entry to lie in the root itself, and drops
        # the leading dot of one that does.
        misread = name.removeprefix(".") if folder == self._root else name
        for top, rules in self._sources_in(folder):
            is_above = len(top) < len(self._root)
            views = {path, *(f"{self._root}/{n}" for n in (name, misread) if is_above)}
            verdict = _verdict(rules, {each.removeprefix(top) for each in views}, is_folder)
            if verdict is not None:
                return not verdict
        return False

    def _sources(self, folder: str) -> list[tuple[str, _Rules]]:
        """Each file's folder and rules, by precedence."""
        tops = [folder, *(str(each).rstrip("/") for each in Path(folder or "/").parents)]
        sources = [
            (top, self._read(f"{top}/{name}")) for name in (".rgignore", ".ignore") for top in tops
        ]
        # Git's files count only in a repository, and up to its top.
        inside = next((n for n, top in enumerate(tops, 1) if _is_repository(top)), 0)
        if not (inside and Path(f"{tops[inside - 1]}/.git").exists()):
            return sources
        sources += [(top, self._read(f"{top}/.gitignore")) for top in tops[:inside]]
        if Path(store := f"{tops[inside - 1]}/.git").is_dir():
            sources.append((tops[inside - 1], self._read(f"{store}/info/exclude")))
            sources.append((folder, _global_rules()))
        return [(top, rules) for top, rules in sources if rules]


def _is_repository(folder: str) -> bool:
    return any(Path(f"{folder}/{name}").exists() for name in (".git", ".jj"))


def _global_rules() -> _Rules:
    """The user's own ignore file. Only its rules for a name at any depth have one meaning."""
    if os.environ.keys() & {"GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"}:
        return []
    home = Path.home()
    config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git")
    settings = "\n".join(
        text_on_disk(str(p)) or "" for p in (home / ".gitconfig", config / "config")
    )
    named = re.search(r"(?im)^\s*excludesfile\s*=\s*(\S.*?)\s*$", settings)
    if "excludesfile" in (text_on_disk("/etc/gitconfig") or "").lower() and not named:
        return []
    path = named[1].replace("~", str(home)) if named else str(config / "ignore")
    return _rules_in(path, names_only=True) if re.fullmatch(r'/[^\s"]+', path) else []


def _rules_in(path: str, *, names_only: bool = False) -> _Rules:
    if not os.path.exists(path):  # noqa: PTH110  Unlike `Path`, it raises nothing.
        return []
    try:
        is_small = Path(path).is_file() and Path(path).stat().st_size <= _LONGEST_FILE
        lines = Path(path).read_bytes().decode().split("\n") if is_small else None
    except (OSError, UnicodeDecodeError):
        lines = None
    if lines is None or any(line.count("{") > _MOST_BRACES for line in lines):
        return [_Rule(True, UNKNOWN.may, UNKNOWN.may)]
    if names_only:
        lines = list(_for_names(lines))
    return _merged(_rule(line, is_override=False) for line in lines)


def _for_names(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if "/" not in line.removeprefix("**/").rstrip().removesuffix("/"):
            yield line
        elif "!" in line[:2]:
            yield "!*"


def _rule(line: str, *, is_override: bool) -> _Rule | None:
    """A `!` leaves out in a `--glob`, and brings back in an ignore file."""
    text = line if line.endswith("\\ ") else line.rstrip(" \t\r")
    if not text or text.startswith("#"):
        return None
    includes = text.startswith("!" if is_override else ("!", "\ufeff!")) != is_override
    # Ripgrep trims other white space too, and its later versions a byte order mark.
    if not (text[0].isprintable() and text[-1].isprintable()):
        return _Rule(True, UNKNOWN.may, UNKNOWN.may) if includes else None
    text = text.removeprefix("!")
    body = text.removesuffix("/")
    anchored = body.removeprefix("/") if "/" in body else f"**/{body}"
    glob = read_glob(anchored) if body.strip("/") else UNKNOWN
    patterns = glob.may if includes else glob.must
    return _Rule(includes, patterns if body == text or glob is UNKNOWN else (), patterns)


def _merged(rules: Iterable[_Rule | None]) -> _Rules:
    """Neighbours of one kind are matched together."""
    merged = []
    for includes, run in groupby(filter(None, rules), lambda rule: rule.includes):
        _, files, folders = zip(*run, strict=True)
        merged.append(_Rule(includes, tuple(chain(*files)), tuple(chain(*folders))))
    return merged[::-1]


def _coarse(rules: _Rules) -> _Rules:
    return [
        _Rule(includes, *map(widened if includes else narrowed, patterns))
        for includes, *patterns in rules
    ]


def _verdict(rules: _Rules, views: set[str], is_folder: bool) -> bool | None:
    """Whether the entry is in or out, if a rule says. `views` are the paths it may be known by."""
    for includes, files, folders in rules:
        matches = (is_matched(folders if is_folder else files, view) for view in views)
        # In ripgrep 13, `**` takes no line break.
        if any(matches) if includes else all(matches) and "\n" not in "".join(views):
            return includes
    return None
