"""What each subcommand reads and writes."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Final

from capneg._hook.files import ProjectFiles
from capneg._hook.git import operands
from capneg._hook.git.programs import controls
from capneg._hook.git.repository import Repository
from capneg._hook.git.syntax import Command, parse, refusal, split
from capneg._hook.git.trees import Trees, beneath
from capneg._paths import TreeDenied, text_on_disk
from capneg_schemas.documents import Access
from capneg_schemas.errors import Denied


def check_git(text: str, files: ProjectFiles) -> None:
    command = parse(split(text))
    if files.cwd is None:
        raise Denied("the call has no working directory to run git in", code="bad_path")
    repository = Repository(files.cwd)
    # The agent may be unable to write a link, and yet able to write its target.
    readings = (
        read(each) for each in set(controls(repository)) for read in (str, os.path.realpath)
    )
    for control in sorted(set(readings)):
        if files.is_writable(control):
            raise refusal(
                f"would be a shell here: git obeys {control!r}, which the grant can write"
            )
    try:
        _RULE_OF[command.name](_Rules(command, repository, files))
    except TreeDenied as error:
        problem = f"{error}; if the command takes paths, name granted ones after `--`"
        raise Denied(problem, code=error.code) from None


class _Rules:
    """It has a method for each listed subcommand."""

    def __init__(self, command: Command, repository: Repository, files: ProjectFiles) -> None:
        self._command = command
        self._repository = repository
        self._files = files
        self._trees = Trees(repository, files)

    def status(self) -> None:
        self._trees.read(self._names())

    def ls_files(self) -> None:
        self._trees.read(self._names() or [self._repository.name_of(".")])

    def grep(self) -> None:
        words, has_pattern = self._command.operands, self._command.has("-e")
        # Git takes a bracket for a flag, and with no pattern so far the first word after `--`.
        if {"(", ")"} & {*words} or not (has_pattern or words):
            raise refusal("needs the pattern of git grep first, or after -e")
        if not has_pattern:
            self._command = self._command._replace(operands=words[1:])
        commits, names = self._commits_and_names()
        self._trees.read(names or [self._repository.name_of(".")], commits)

    def diff(self) -> None:
        commits, names = self._commits_and_names()
        if any("..." in word for word in self._command.operands):
            self._trees.read_history(names)
        else:
            self._trees.read(names, commits)

    def log(self) -> None:
        _, names = self._commits_and_names()
        # With that setting, git follows a file to the names that it had before.
        follows = len(names) == 1 and self._repository.is_set("log.follow")
        self._trees.read_history([] if follows else names)

    def show(self) -> None:
        words = self._command.operands
        if not any(":" in word for word in words):
            self.log()
            return
        if len(words) > 1 or self._command.paths is not None:
            raise refusal("takes COMMIT:PATH as the only operand of git show")
        commit, path = operands.entry(self._repository, words[0])
        (name,) = self._names_of([path])
        self._trees.read([name], [commit])
        # Git tries other readings first: to it, `HEAD:a-g1234abc` may be the commit 1234abc.
        if not self._repository.is_entry(words[0], commit, name):
            raise refusal(f"finds that git reads {words[0][:200]!r} as no file or folder there")

    def blame(self) -> None:
        _, names = self._commits_and_names()
        # Given `-- A B`, git blame takes B for a revision.
        if len(names) != 1:
            raise refusal("takes one file for git blame")
        self._trees.read_history(names)

    def rev_parse(self) -> None:
        self._no_paths()
        for word in self._command.operands:
            operands.commit(self._repository, word)
        self._files.check(self._repository.top, "read")

    def add(self) -> None:
        self._trees.record(self._names())

    def commit(self) -> None:
        command = self._command
        if command.operands or command.paths is not None:
            raise refusal("takes no paths for git commit; stage them with git add")
        if not command.has("-m", "--message", "--no-edit"):
            raise refusal("opens no editor; give the message with -m")
        staged = self._repository.staged()
        if command.has("--amend"):
            self._trees.read_history([])
        # With nothing staged, git prints the status of the whole tree.
        if not self._repository.has_staged_files() or command.has("-a", "--all", "--amend"):
            self._trees.record([])
        if not all(self._trees.are_granted(access, staged) for access in ("read", "write")):
            problem = "the grant does not cover read and write of all that is staged"
            raise Denied(problem, code="not_granted")
        self._files.check_autostash(self._repository.top)

    def reset(self) -> None:
        commits, names = self._commits_and_names()
        self._at_most_one(commits)
        self._trees.record(names, commits)
        if not self._command.has("-q", "--quiet"):
            # It lists what is left unstaged, anywhere.
            self._trees.read([], commits)

    def restore(self) -> None:
        command = self._command
        sources = [operands.commit(self._repository, s) for s in command.flags.get("--source", [])]
        if command.has("-S", "--staged") and not command.has("-W", "--worktree"):
            self._trees.record(self._names(), sources)
        else:
            # With --staged, what is restored comes from HEAD, and otherwise from the index.
            head = self._repository.head if command.has("-S", "--staged") else []
            self._trees.replace(self._names(), sources or head)

    def rm(self) -> None:
        names = self._names()
        self._trees.remove(names)
        # Git also takes a submodule's section out of that file, and stages it.
        if not self._command.has("--cached") and beneath(names, self._repository.gitlinks):
            self._trees.remove([".gitmodules"])

    def mv(self) -> None:
        names = self._names("write")
        if len(names) < 2:
            raise refusal("needs a source and a destination for git mv")
        *sources, target = map(self._trees.path_of, names)
        arrivals = {}
        for source in map(Path, sources):
            if source.is_symlink() or not source.is_file():
                raise refusal("moves only regular files; name each one")
            self._files.check(str(source), "read")
            self._files.check(str(source), "write")
            landing = Path(target, source.name) if Path(target).is_dir() else target
            self._files.check(str(landing), "write")
            if Path(target).is_symlink():
                raise refusal("moves nothing to a symbolic link")
            arrivals[str(landing)] = partial(text_on_disk, str(source))
        self._files.check_replaced(arrivals)

    def branch(self) -> None:
        self._no_paths()
        command = self._command
        if command.has("-d", "--delete", "-D"):
            self._trees.record([])
        elif command.operands:
            for start in command.operands[1:]:
                operands.commit(self._repository, start)
            self._new_branch(command.operands[:1])
        self._files.check(self._repository.top, "read")

    def checkout(self) -> None:
        if self._command.paths:
            commits, names = self._commits_and_names()
            if self._command.has("-b"):
                raise refusal("takes no paths for git checkout -b")
            self._trees.replace(names, self._targets(commits))
        else:
            self.switch()

    def switch(self) -> None:
        self._no_paths()
        command, repository = self._command, self._repository
        created = [
            name for flag in ("-b", "-c", "--create") for name in command.flags.get(flag, [])
        ]
        if created:
            self._new_branch(created)
            # In any other spelling, git checkout lists what is modified anywhere.
            is_silent = command.name == "switch" or command.words == ["-b", *created]
            if is_silent and not command.operands:
                return
        commits = [operands.commit(repository, word) for word in command.operands]
        targets = self._targets(commits)
        for word in command.operands if command.name == "checkout" else ():
            operands.refuse_if_a_path(repository, word)
        self._trees.record([], targets)
        self._files.check_checkout(repository.top, commits)

    def _targets(self, commits: list[str]) -> list[str]:
        """In a checkout a branch wins over a tag of the same name, and elsewhere the tag does."""
        self._at_most_one(commits)
        branches = (f"refs/heads/{word}" for word in commits)
        return commits + [branch for branch in branches if self._repository.kind_of(branch)]

    def _at_most_one(self, commits: list[str]) -> None:
        # Git would take the second for a path, even if a branch has its name.
        if len(commits) > 1:
            raise refusal(f"takes one commit for git {self._command.name}; paths go after `--`")

    def _new_branch(self, names: list[str]) -> None:
        for name in names:
            # One named like an object or a full ref would change what later commands mean.
            if not re.fullmatch(r"(?!refs/|[0-9a-fA-F]{40,}$)\w[\w./+-]*", name):
                raise refusal(f"takes a plain name for a branch, unlike {name[:200]!r}")
        self._files.check(self._repository.top, "read")
        held = ("", *self._repository.names_in(()))
        if not any(self._trees.are_granted("write", [name]) for name in held):
            raise Denied("the grant covers no write in this repository", code="not_granted")

    def _names(self, access: Access = "read") -> list[str]:
        """For a command whose every operand is a path."""
        return self._names_of(self._command.operands + (self._command.paths or []), access)

    def _commits_and_names(self) -> tuple[list[str], list[str]]:
        commits, paths = operands.commits_and_paths(self._repository, self._command)
        return commits, self._names_of(paths)

    def _names_of(self, paths: list[str], access: Access = "read") -> list[str]:
        """Each path must also be granted as it is written, should git hand it to the system."""
        names = operands.names(self._repository, paths)
        for path in paths:
            self._files.checker.check(path, access, base=self._repository.cwd)
        return names

    def _no_paths(self) -> None:
        if self._command.paths is not None:
            raise refusal(f"takes no `--` here for git {self._command.name}")


_RULE_OF: Final = {
    "add": _Rules.add,
    "blame": _Rules.blame,
    "branch": _Rules.branch,
    "checkout": _Rules.checkout,
    "commit": _Rules.commit,
    "diff": _Rules.diff,
    "grep": _Rules.grep,
    "log": _Rules.log,
    "ls-files": _Rules.ls_files,
    "mv": _Rules.mv,
    "reset": _Rules.reset,
    "restore": _Rules.restore,
    "rev-parse": _Rules.rev_parse,
    "rm": _Rules.rm,
    "show": _Rules.show,
    "status": _Rules.status,
    "switch": _Rules.switch,
}
