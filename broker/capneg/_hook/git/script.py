"""Check each command of a script, in the folder and the state that those before it leave."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Final

from capneg._environment import child_environment
from capneg._hook.call import Session
from capneg._hook.files import ProjectFiles
from capneg._hook.git import reading, writing
from capneg._hook.git.call import Call, Earlier, UnknownRevision
from capneg._hook.git.shell import SUBSTITUTED, Pipeline, Simple, read_script, refusal
from capneg._hook.git.syntax import check_filter, check_literal, parse_git
from capneg._paths import GitScope, Listings, Repository, check_controls, check_program
from capneg_schemas.errors import Denied

_RULES: Final[dict[str, Callable[[Call], None]]] = {
    "add": writing.add,
    "blame": reading.blame,
    "branch": writing.branch,
    "cat-file": reading.cat_file,
    "check-ignore": reading.check_ignore,
    "checkout": writing.checkout,
    "commit": writing.commit,
    "config": reading.config,
    "describe": reading.about_commits,
    "diff": reading.diff,
    "for-each-ref": reading.list_refs,
    "grep": reading.grep,
    "log": reading.log,
    "ls-files": reading.ls_files,
    "ls-tree": reading.ls_tree,
    "merge-base": reading.about_commits,
    "mv": writing.mv,
    "reflog": reading.reflog,
    "remote": reading.remote,
    "reset": writing.reset,
    "restore": writing.restore,
    "rev-list": reading.log,
    "rev-parse": reading.about_commits,
    "rm": writing.rm,
    "shortlog": reading.log,
    "show": reading.show,
    "show-ref": reading.list_refs,
    "stash apply": writing.stash_apply,
    "stash list": reading.without_operands,
    "stash pop": writing.stash_apply,
    "stash push": writing.stash_push,
    "stash show": reading.stash_show,
    "status": reading.status,
    "switch": writing.switch,
    "symbolic-ref": reading.symbolic_ref,
    "tag": reading.tag,
    "worktree list": reading.worktree_list,
}
_BUILT_IN: Final = ("echo", "pwd", "true")


def check_git(text: str, files: ProjectFiles, session: Session) -> list[str]:
    """Returns its simple commands. A word that the shell substitutes is a glob there: unknown."""
    pipelines = read_script(text)
    if files.cwd is None:
        raise Denied("the call has no working directory to run git in", code="bad_path")
    # A shell and the system disagree on where `..` leads after a link.
    if ".." in files.cwd.split("/"):
        raise refusal("needs a working directory with no '..' in it")
    if any(re.fullmatch(r"GIT_\w+_PATHSPECS", name) for name in os.environ):
        raise refusal("cannot tell how git reads a path while a GIT_…_PATHSPECS variable is set")
    script = _Script(files, files.cwd, session)
    for number, pipeline in enumerate(pipelines):
        # After any other joint, what follows may run although the `cd` did not.
        if pipeline.commands[0].words[0] == "cd" and (
            len(pipeline.commands) > 1
            or (number and any(each.joint != "&&" for each in pipelines[1:]))
        ):
            raise refusal("takes `cd` first, or among commands that are all joined by `&&`")
        script.check(pipeline)
    return [
        " ".join("*" if SUBSTITUTED in word else shlex.quote(word) for word in command.words)
        for pipeline in pipelines
        for command in pipeline.commands
    ]


class _Script:
    def __init__(self, files: ProjectFiles, cwd: str, session: Session) -> None:
        self._files = files
        self._session = session
        self._cwd = cwd
        self._earlier = Earlier()
        self._opened: dict[str, tuple[Repository, GitScope]] = {}

    def check(self, pipeline: Pipeline) -> None:
        first, *filters = pipeline.commands
        earlier = self._earlier
        # It is sure that a command has worked only where nothing else lets the next one run.
        if pipeline.joint != "&&" and earlier.staged:
            earlier.staged = False
        for each in filters:
            check_filter(each)
            check_program(each.words[0], self._cwd, self._files, refusal)
        if (program := first.words[0]) == "git":
            self._git(first)
        elif program == "cd":
            self._cd(first)
        elif program in _BUILT_IN:
            check_literal(first)
        else:
            others = ", ".join(("cd", *_BUILT_IN))
            raise refusal(f"runs only git and {others}, and not {program[:40]!r}")
        if (pipeline.joint == "||" or filters) and earlier.staged:
            earlier.staged = False

    def _cd(self, simple: Simple) -> None:
        check_literal(simple)
        if len(simple.words) != 2 or simple.words[1].startswith(("-", "+")):
            raise refusal("takes one folder for cd")
        folder = simple.words[1]
        if os.environ.get("CDPATH") and folder.partition("/")[0] not in ("", ".", ".."):
            raise refusal("needs a folder that starts with `./` or `/` for cd, as CDPATH is set")
        place = self._enter(self._cwd, folder)
        # The shell may know its working directory by either name.
        starts = (self._cwd, os.path.realpath(self._cwd))
        if any(os.path.realpath(os.path.normpath(Path(s, folder))) != place for s in starts):
            raise refusal("takes no '..' after a symbolic link for cd")
        self._cwd = os.path.normpath(Path(self._cwd, folder))

    def _enter(self, start: str, folder: str) -> str:
        """Its real path."""
        place = os.path.realpath(Path(start, folder))
        if place != os.path.realpath(start):
            self._files.checker.check(folder, "read", base=start)
        if not (Path(start, folder).is_dir() and os.access(place, os.X_OK)):
            raise Denied(f"there is no folder {folder[:200]!r} to enter", code="bad_path")
        # Git replaces nothing above the top.
        is_above = os.path.normpath(Path(start, folder)) == self._earlier.top
        if self._earlier.changed_files and not (is_above and ".." not in folder):
            raise refusal("enters no folder after git has changed files; use a call of its own")
        return place

    def _git(self, simple: Simple) -> None:
        for program in ("git", "cat") if SUBSTITUTED in "".join(simple.words) else ("git",):
            check_program(program, self._cwd, self._files, refusal)
        if simple.words[1:] in (["--version"], ["version"]):
            return
        command, folder = parse_git(simple), os.path.realpath(self._cwd)
        for each in command.folders:
            folder = self._enter(folder, each)
        if folder not in self._opened:
            # GIT_* stays, since the command itself would inherit it.
            repository = Repository(folder, child_environment(), refusal)
            check_controls(repository, self._files)
            listings = Listings(repository.top, repository.variables)
            self._opened[folder] = repository, GitScope(self._files, listings)
        repository, scope = self._opened[folder]
        call = Call(command, repository, self._files, scope, self._earlier, self._session)
        if self._earlier.changed_rules or self._earlier.top not in (None, repository.top):
            raise call.too_late()
        with contextlib.suppress(UnknownRevision):
            _RULES[command.name](call)
