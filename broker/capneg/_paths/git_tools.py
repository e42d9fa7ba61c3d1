"""Check an MCP tool that runs a git command on this machine, by what that command would reach."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from capneg._paths.checker import TreeDenied
from capneg._paths.files import Files
from capneg._paths.free_text import Schema
from capneg._paths.git_controls import check_controls
from capneg._paths.git_listing import Listings, Pathspec
from capneg._paths.git_repository import Repository
from capneg._paths.git_scope import GitScope
from capneg._paths.history import plain_environment
from capneg._paths.maps import GitCommand
from capneg_schemas.documents import ACCESSES
from capneg_schemas.errors import Denied


def check_git_tool(
    command: GitCommand,
    place: str,
    files: Files,
    revisions: Sequence[str],
    paths: Sequence[str],
    schema: Schema,
) -> None:
    """`place` is the repository, and `paths` are the pathspecs to stage, as they were given."""
    files.checker.check(place, "read")
    files.checker.check_repository(place, "read", revisions=revisions)
    check_git_settings(place, files)
    history = files.checker.history_of(place)
    scope = GitScope(files, Listings(history.top, plain_environment()))
    # A server may collapse `..` before it follows a link, or after.
    if os.path.realpath(os.path.normpath(place)) != os.path.realpath(place):
        raise _unchecked(place, "it has '..' after a symbolic link")
    match command:
        case "status":
            scope.status()
        case "diff" | "diff --cached":
            _diff(scope, revisions, staged=command != "diff")
        case "show":
            _show(scope, revisions[0])
        case "add":
            _add(paths, place, files, scope, schema)
        case "commit" | "reset":
            if not scope.commit():
                scope.write_something()
        case "branch":
            scope.write_something()
        case "checkout":
            # Git would take any other word for a path, and discard its changes.
            if not (commits := history.commits_named(revisions[0])):
                raise _no_commit(revisions[0])
            scope.write_something()
            scope.check_out(commits)
            files.check_checkout(place, revisions)


def check_git_settings(place: str, files: Files) -> None:
    """For any tool that works in that repository, whichever command it runs."""
    repository = Repository(
        place, plain_environment(), lambda problem: Denied(f"this tool {problem}", code="bad_path")
    )
    check_controls(repository, files)


def refuse_pathspecs(paths: Sequence[str]) -> None:
    """On another machine, git cannot be asked what a wildcard or its magic would name."""
    for path in paths:
        if path.startswith(":") or Pathspec((path,)).has_glob:
            raise _unchecked(path, "git would take it for a pattern")


def _add(paths: Sequence[str], place: str, files: Files, scope: GitScope, schema: Schema) -> None:
    pathspec = Pathspec(tuple(_name_of(path, place, files, scope) for path in paths))
    scope.select(pathspec)
    # mcp-server-git runs `git add` from 2026.1 on, and asks for at least one file from 2026.10 on.
    # Before that, the version that it states is the MCP library's.
    if schema.member("files").fewest_items != 1:
        for path in paths:
            _check_as_on_disk(path, place, files, scope)
    scope.stage(pathspec, untracked=True)


def _check_as_on_disk(path: str, place: str, files: Files, scope: GitScope) -> None:
    """GitPython's `index.add` takes all that is there, ignored or not, and through a link."""
    name = _name_of(path, place, files, scope)
    is_literal = os.path.lexists(scope.path_of(name))
    folder = name if path.endswith(("/", "/.")) else name.rpartition("/")[0]
    is_linked = os.path.realpath(scope.path_of(folder)) != scope.path_of(folder)
    if is_linked or (not is_literal and Pathspec((folder,)).has_glob):
        raise _unchecked(path, "this server may follow a symbolic link in it; name the files")
    tree = name if is_literal else Pathspec((name,)).trees[0]
    try:
        for access in ACCESSES:
            files.checker.check(scope.path_of(tree), access, tree=True, follows_links=False)
    except TreeDenied as denial:
        remedy = (
            "this server may stage ignored files too, so name the files, or ask for a newer one"
        )
        raise Denied(f"{denial}; {remedy}", code=denial.code) from None


def _diff(scope: GitScope, revisions: Sequence[str], *, staged: bool) -> None:
    if scope.may_read_all():
        return
    commits = []
    for revision in revisions:
        # Git would compare a commit's folder with the top, under the wrong names.
        if ":" in revision or (commit := scope.git.id_of(revision)) is None:
            raise _no_commit(revision)
        commits.append(commit)
    names = scope.diff(commits, staged=staged)
    if scope.git.setting("diff.submodule") == "diff":
        scope.stay_out_of_submodules(names, "that is because of its setting diff.submodule")


def _show(scope: GitScope, word: str) -> None:
    if scope.may_read_all():
        return
    revision, colon, path = word.partition(":")
    if colon and {"..", "."} & {*path.split("/")}:
        raise _unchecked(word, "it has '.' or '..' after the colon")
    if (commit := _commit_of(scope.git, revision)) is None:
        scope.read_history(scope.git.ever_held(Pathspec()))
    elif colon:
        scope.entry(commit, path.strip("/"))
    else:
        scope.read_history(scope.git.shown_by([commit]))


def _commit_of(git: Listings, revision: str) -> str | None:
    """None where git and a library such as GitPython could take it for different commits."""
    plain = re.fullmatch(r"([\w./+-]+)([~^]\d*)*", revision)
    if plain is None or re.search(r"-g[0-9a-fA-F]{4,}", plain[1]):
        return None
    is_like_an_id = re.fullmatch(r"[0-9a-fA-F]{4,}", plain[1])
    if is_like_an_id and git.ask("rev-parse", "--symbolic-full-name", plain[1]).strip():
        return None
    return git.id_of(revision)


def _name_of(path: str, place: str, files: Files, scope: GitScope) -> str:
    if path.startswith(":") or ".." in path.split("/"):
        raise _unchecked(path, "it starts with ':' or has '..'; give it from the repository's top")
    files.checker.check(path, "read", base=place)
    tops = (top for top in (scope.git.top, place) if Path(top, path).is_relative_to(top))
    if (top := next(tops, None)) is None:
        raise _unchecked(path, "it is outside the repository")
    return "/".join(Path(top, path).relative_to(top).parts)


def _no_commit(revision: str) -> Denied:
    return Denied(f"the revision {revision[:200]!r} must name a commit", code="not_granted")


def _unchecked(path: str, cause: str) -> Denied:
    return Denied(f"the path {path[:200]!r} cannot be checked: {cause}", code="bad_path")
