"""Turn the `~` and the relative patterns of a request file into absolute ones.

The project is found from where the file lies, and never from the working directory: a client may
start a gateway anywhere, and a forbid that landed there would protect nothing.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Final

from capneg._messages import warn
from capneg_schemas.documents import ACCESSES
from capneg_schemas.errors import InvalidInput
from capneg_schemas.scopes import check_pattern, escape, expand_braces, is_forbidden, split_literal

OWN_FOLDER: Final = ".capneg"
PROJECT_VARIABLE: Final = "CAPNEG_PROJECT"

_MARKERS: Final = (OWN_FOLDER, ".git", ".mcp.json")
# A variable, another user's home, a Windows path, a URI or a negation.
_ANOTHER_NOTATION: Final = re.compile(r"[$%!\s]|~[^/]|[A-Za-z]+:|.*\\|.*\$\{")


def project_of(path: str | os.PathLike[str]) -> Path | None:
    """The nearest marked folder above the file. A home is none, though it may have the marks."""
    if os.fspath(path) == "-" or not Path(path).is_file():
        return None
    written = Path(path).absolute()
    folder = written.parent.resolve() if ".." in written.parts else written.parent
    # Whatever `.capneg` itself holds, such as a submodule's `.git`, it belongs to its parent.
    own = next((each for each in (folder, *folder.parents) if each.name == OWN_FOLDER), None)
    return next(filter(_is_marked, _upwards(own.parent if own else folder)), None)


def locate(name: str) -> str:
    """The file that a client's configuration names, on whichever machine it is used.

    Clients expand no `~`. And a `.capneg/…` is sought upwards, as one may start in a subfolder.
    """
    path = Path(name)
    if path.parts[:1] == ("~",):
        return str(path.expanduser())
    if path.parts[:1] == (OWN_FOLDER,) and not path.exists():
        return find_in_project(name) or name
    return name


def find_in_project(name: str) -> str | None:
    """In the folder that the client has open or above it, up to the top of the repository."""
    for folder in _upwards(_open_project() or Path.cwd()):
        if os.path.lexists(folder / name):
            return str(folder / name)
        if (folder / ".git").exists():
            break
    return None


def with_absolute_patterns(request: Any, path: str | os.PathLike[str], source: str) -> Any:
    """For a request's unchecked data. What is malformed is left for `convert` to report."""
    if not isinstance(request, dict):
        return request

    scopes: list[Any] = []

    def anchored(owner: Any, keys: tuple[str, ...], place: str) -> Any:
        if not (isinstance(owner, dict) and (key := keys[0]) in owner):
            return owner
        if keys[1:]:
            return owner | {key: anchored(owner[key], keys[1:], f"{place}{key}.")}
        patterns, roots = [], _roots(scopes) if key == "forbid" else None
        for index, pattern in enumerate(_as_list(owner[key])):
            try:
                patterns += _absolute(pattern, partial(_anchored, path=path, roots=roots))
            except ValueError as error:
                field = f"{place}{key}[{index}]"
                raise InvalidInput(str(error), source=source, field=field) from None
        if roots is None:
            scopes.extend(patterns)
        else:
            _warn_of_strays(_as_list(owner[key]), roots, path, source)
        return owner if patterns == _as_list(owner[key]) else owner | {key: patterns}

    def tier(data: Any, place: str) -> Any:
        for keys in ((part, "scope", each) for part in ("require", "want") for each in ACCESSES):
            data = anchored(data, keys, place)
        return data

    request = tier(request, "")
    if isinstance(later := request.get("fallback"), list | dict):
        tiers = [tier(each, f"fallback[{index}].") for index, each in enumerate(_as_list(later))]
        request = request | {"fallback": tiers if isinstance(later, list) else tiers[0]}
    return anchored(request, ("forbid",), "")


def all_but(names: Collection[str]) -> list[str]:
    """Patterns for one segment, which as forbids match every name but these."""
    names = {name.lower() for name in names}
    patterns = []
    for start in sorted({name[:end] for name in names for end in range(len(name) + 1)}):
        after = {name[len(start)] for name in names - {start} if name.startswith(start)}
        # In a class, `]` is itself only at the start, and `-` at the end.
        order = sorted(after | set("".join(after).upper()), key=lambda c: (c != "]", c == "-", c))
        patterns.append(escape(start) + (f"[!{''.join(order)}]*" if after else "?*"))
        patterns += [escape(start)] if start and start not in names else []
    return patterns


def _roots(scopes: list[Any]) -> list[Path]:
    """The folders in which the scope's patterns start."""
    splits = (split_literal(each) for each in scopes if isinstance(each, str) and each[:1] == "/")
    roots = (Path(fixed or "/") if rest else Path(fixed).parent for fixed, rest in splits)
    return list(dict.fromkeys(roots))


def _warn_of_strays(
    forbids: list[Any], roots: list[Path], path: str | os.PathLike[str], source: str
) -> None:
    """`/private` starts at the root of the file system, though .gitignore reads it otherwise."""
    for pattern in (each for each in forbids if isinstance(each, str)):
        if not (name := split_literal(pattern)[0]):
            continue
        place = Path(name)
        in_scope = any(place.is_relative_to(each) or each.is_relative_to(place) for each in roots)
        if in_scope and os.path.lexists(place):
            continue
        folders = filter(None, (project_of(path) or _open_project(), *roots))
        if meant := next((f"{f}{name}" for f in folders if os.path.lexists(f"{f}{name}")), None):
            problem = (
                f"the forbid {pattern!r} starts at the root of the file system, and matches "
                f"nothing in the scope. For {meant}, write {pattern[1:]!r}"
            )
            warn(source, problem)


def _absolute(pattern: Any, anchored: Callable[[str], Iterator[str]]) -> list[Any]:
    if not isinstance(pattern, str) or pattern[:1] in ("", "/"):
        return [pattern]
    alternatives = expand_braces(pattern) if pattern[0] == "{" else [pattern]
    if all(each.startswith("/") for each in alternatives):
        return [pattern]
    found = [each for text in alternatives for each in anchored(text)]
    for each in found:
        check_pattern(each)
    return list(dict.fromkeys(found))


def _anchored(text: str, path: str | os.PathLike[str], roots: list[Path] | None) -> Iterator[str]:
    """`roots` are those of the scope if this is a forbid, and otherwise None."""
    if text.startswith("/"):
        yield text
        return
    if not text or _ANOTHER_NOTATION.match(text):
        raise ValueError(
            f"bad pattern {text!r}: it must be absolute, or start with '~/' for the home folder "
            "or './' for the project"
        )
    first, *rest = segments = text.split("/")
    others: list[Path] = []
    if first == "~":
        folders, segments = [Path.home()], rest
    else:
        is_dotted = first in (".", "..")
        # A file that is in no project has none that `./` could single out.
        if roots and first != ".." and not (is_dotted and project_of(path)):
            others = roots
        folders = _projects(path, is_forbid=roots is not None)
        if not folders and (is_dotted or not others):
            raise ValueError(
                f"{text!r} is relative, but this file lies in no project: make the pattern "
                f"absolute, keep the file in the project's {OWN_FOLDER} folder, or set "
                f"{PROJECT_VARIABLE}"
            )
        if roots is not None and not any(rest) and not is_dotted:
            # As in .gitignore, whose readers would otherwise forbid less than they think.
            segments = ["**", *segments]
    while segments and segments[0] in (".", ".."):
        if segments.pop(0) == "..":
            folders = [folder.resolve().parent for folder in folders]
    tops = [Path(spelling) for each in folders for spelling in spellings(each)]
    for top in tops:
        yield _beneath(top, segments)
    for root in (each for each in others if segments and not any(map(each.is_relative_to, tops))):
        pattern = _beneath(root, segments)
        check_pattern(pattern)
        project = next((top for top in tops if is_forbidden((pattern,), str(top))), None)
        yield from (
            _around(project, root, segments) if project and segments[0] == "**" else [pattern]
        )


def _beneath(folder: Path, segments: list[str]) -> str:
    return "/".join([escape(str(folder)).rstrip("/"), *segments]) or "/."


def _around(project: Path, root: Path, segments: list[str]) -> Iterator[str]:
    """A forbid for any depth of the root, less the folders that lead to the project."""
    for name in project.relative_to(root).parts:
        yield from (_beneath(root, [other, *segments]) for other in all_but([name]))
        if not is_forbidden((here := _beneath(root, segments[1:]),), str(project)):
            yield here
        root /= name


def _projects(path: str | os.PathLike[str], *, is_forbid: bool) -> list[Path]:
    own, opened = project_of(path), _open_project()
    if own and opened and is_forbid and not opened.resolve().is_relative_to(own.resolve()):
        # The file is kept in one repository and used in another, so its author may mean either.
        return [own, opened]
    return [project] if (project := own or opened) else []


def spellings(folder: Path) -> list[str]:
    """Its real path, and the paths through links by which this user is known to reach it."""
    real = folder.resolve()
    known = [folder, Path.home(), _open_project(), Path(os.environ.get("PWD", ""))]
    found = {str(real): None}
    for start in (each for each in known if each and each.is_absolute()):
        for above in (start, *start.parents):
            if ".." not in above.parts and real.is_relative_to(target := above.resolve()):
                found[str(above / real.relative_to(target))] = None
    return list(found)


def _open_project() -> Path | None:
    """What the user or the client says. A client that has none open leaves a placeholder."""
    named = (os.environ.get(name, "") for name in (PROJECT_VARIABLE, "CLAUDE_PROJECT_DIR"))
    folder = next(filter(None, named), "")
    return Path(folder).expanduser() if folder.startswith(("/", "~/")) else None


def _upwards(start: Path) -> Iterator[Path]:
    home = Path.home().resolve()
    for folder in (start, *start.parents)[:-1]:
        if folder.resolve() == home:
            return
        yield folder


def _is_marked(folder: Path) -> bool:
    return any(os.path.lexists(folder / marker) for marker in _MARKERS)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
