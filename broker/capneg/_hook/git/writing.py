"""What each of git's writing commands changes, and what that means for the commands after it."""

import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from capneg._hook.git import reading
from capneg._hook.git.call import Call
from capneg._hook.git.shell import refusal
from capneg._paths import WHOLE, Pathspec, absolute, text_on_disk


def add(call: Call) -> None:
    command = call.command
    # The shell may expand a glob, and git then repeats the names that it finds in that folder.
    for folder, _, name in (w.rpartition("/") for w in command.operands + (command.paths or [])):
        if folder and "*" in name and not folder.startswith(":"):
            if call.earlier.changed_files:
                raise call.too_late()
            call.files.checker.check(folder, "read", base=call.repository.cwd)
    staging = call.scope.stage(call.paths(), untracked=not command.has("-u", "--update"))
    is_real = not command.has("-n", "--dry-run", "-N", "--intent-to-add") and bool(
        command.operands or command.paths or command.has("-A", "--all", "-u", "--update")
    )
    before = call.earlier.staged
    _note_index(call, staging.names)
    call.earlier.staged = (staging.is_sure and is_real) if before is None else before


def commit(call: Call) -> None:
    command, scope, earlier = call.command, call.scope, call.earlier
    if not command.has("-m", "--message", "-F", "--file", "--no-edit"):
        raise refusal("opens no editor; give the message with -m")
    for path in filter("-".__ne__, command.values("-F", "--file")):
        if earlier.changed_files:
            raise call.too_late()
        place = absolute(path, call.repository.cwd)
        call.files.for_tool(place, call.session).checker.check(place, "read")
    is_sure = scope.git.has_staged_files() if earlier.staged is None else earlier.staged
    names = scope.commit()
    if command.operands or command.paths or command.has("-a", "--all"):
        staging = scope.stage(call.paths(), untracked=False)
        names |= staging.names
        is_sure = staging.is_sure and earlier.staged is None
    if command.has("--amend"):
        if earlier.rewrote_head:
            raise call.too_late()
        scope.write(scope.git.changed_by(scope.git.head), "make a new commit instead")
    # With nothing to commit, git prints the status of the whole tree.
    if not is_sure or command.has("--amend"):
        call.read_top()
        scope.status()
    if not (names or is_sure):
        scope.write_something()
    _note_index(call, names)
    earlier.moved_refs = True
    if command.has("--amend") or scope.git.id_of("MERGE_HEAD"):
        earlier.rewrote_head = True
    if autostashed := call.files.checker.history_of(call.repository.top).autostashed():
        _note_files(call, autostashed)


def reset(call: Call) -> None:
    _must_be_first(call)
    commits, paths = call.commits_and_paths()
    _at_most_one(call, commits)
    call.scope.write_something()
    git = call.scope.git
    names = git.staged(paths, *commits)
    if commits and not paths.included:
        names |= git.between("HEAD", commits[0])
        call.earlier.moved_refs = call.earlier.rewrote_head = True
    call.scope.write(names)
    if not call.command.has("-q", "--quiet", "--soft"):
        # It lists what is left unstaged, anywhere.
        call.scope.diff([], staged=False)
    _note_files(call, names, is_unstaging={*commits} <= {"HEAD"} and not call.earlier.moved_refs)


def restore(call: Call) -> None:
    command, paths = call.command, call.paths()
    sources = [call.commit(word) for word in command.values("--source")[-1:]]
    if command.has("-S", "--staged") and not command.has("-W", "--worktree"):
        _must_be_first(call)
        names = call.scope.git.staged(paths, *sources)
        call.scope.write(names)
        _note_files(call, names, is_unstaging={*sources} <= {"HEAD"})
    else:
        # With --staged, what is restored comes from HEAD, and otherwise from the index.
        head = call.scope.git.head if command.has("-S", "--staged") else []
        _replace(call, paths, sources or head)


def rm(call: Call) -> None:
    _must_be_first(call, but_for="rm")
    names = call.scope.git.tracked(call.paths())
    # Git also takes a submodule's section out of that file, and stages it.
    if not call.command.has("--cached") and names & call.scope.git.submodules:
        names.add(".gitmodules")
    call.scope.write(names)
    # Git deletes a file even through a folder that has become a link.
    for path in map(Path, map(call.scope.path_of, names)):
        if (folder := path.parent.resolve()) != path.parent:
            call.files.check(str(folder / path.name), "write")
    call.files.check_unprotected(*map(call.scope.path_of, sorted(names)))
    _note_files(call, names)


def mv(call: Call) -> None:
    _must_be_first(call)
    words = call.command.operands + (call.command.paths or [])
    if len(words) < 2:
        raise refusal("needs a source and a destination for git mv")
    for word in words:
        call.files.checker.check(word, "write", base=call.repository.cwd)
    *sources, target = (call.scope.path_of(call.repository.name_of(word)) for word in words)
    arrivals = {}
    for source in map(Path, sources):
        if source.is_symlink() or not source.is_file():
            raise refusal("moves only regular files; name each one")
        call.files.check(str(source), "read")
        call.files.check(str(source), "write")
        landing = Path(target, source.name) if Path(target).is_dir() else target
        call.files.check(str(landing), "write")
        if Path(target).is_symlink():
            raise refusal("moves nothing to a symbolic link")
        arrivals[str(landing)] = partial(text_on_disk, str(source))
    call.files.check_replaced(arrivals)
    names = {call.repository.name_of(path) for path in (*sources, *arrivals)}
    call.scope.write(names)
    _note_files(call, names)


def branch(call: Call) -> None:
    command = call.command
    call.no_paths()
    if command.has("-d", "--delete", "-D"):
        call.read_top()
        call.scope.write(call.scope.git.tracked(WHOLE), "deleting a branch needs write on all")
        call.scope.write_something()
        _note_refs(call)
    elif reading.only_lists(call):
        reading.list_refs(call)
    else:
        for start in command.operands[1:]:
            call.commit(start)
        _new_branch(call, command.operands[:1])


def checkout(call: Call) -> None:
    words = call.command.operands
    if "-" not in words and (call.command.paths or call.revisions() != words):
        commits, paths = call.commits_and_paths()
        if call.command.has("-b"):
            raise refusal("takes no paths for git checkout -b")
        _replace(call, paths, _targets(call, commits))
    else:
        switch(call)


def switch(call: Call) -> None:
    command = call.command
    call.no_paths()
    if command.operands:
        _must_be_first(call)
    if created := command.values("-b", "-c", "--create"):
        _new_branch(call, created)
        # In any other spelling, git checkout lists what is modified anywhere.
        is_silent = command.name == "switch" or command.words == ["-b", *created]
        if is_silent and not command.operands:
            return
    previous = partial(call.scope.git.ask, "check-ref-format", "--branch", "@{-1}")
    commits = [call.commit(previous()[:-1] if word == "-" else word) for word in command.operands]
    for word in command.operands if command.name == "checkout" else ():
        call.refuse_if_a_path(word)
    call.read_top()
    call.scope.write_something()
    names = call.scope.check_out(_targets(call, commits))
    call.files.check_checkout(call.repository.top, commits)
    _note_refs(call)
    _note_files(call, names)
    call.earlier.rewrote_head = True


def stash_push(call: Call) -> None:
    _must_be_first(call)
    reading.without_operands(call)
    call.scope.write_something()
    _replace(call, WHOLE, call.scope.git.head)
    _note_refs(call)


def stash_apply(call: Call) -> None:
    """Also for `pop`. Git merges the stash's changes into the index and the disk."""
    _must_be_first(call)
    git, stash = call.scope.git, reading.stash_of(call)
    base = f"{stash}^"
    kept = git.tracked(WHOLE) & git.held_by(stash, WHOLE)
    # A merge follows renames, of files and of folders, to names that neither side lists.
    ours = git.staged(WHOLE, base)
    if ours and git.held_by(base, WHOLE) - kept:
        raise refusal(
            "cannot tell where this stash would land, as files were moved or removed; apply it "
            "on the commit that it was made on, with nothing staged, or ask the user"
        )
    names = git.between(base, stash) | git.between(base, f"{stash}^2")
    sources = dict.fromkeys(names, stash)
    if untracked := git.id_of(f"{stash}^3"):
        sources |= dict.fromkeys(git.held_by(untracked, WHOLE), untracked)
    names = set(sources)
    merged = {name: partial(_merged, call, source, name) for name, source in sources.items()}
    call.scope.write_something()
    call.scope.write(names, "ask the user to apply the stash")
    # Git settles such a conflict under a new name, such as `x~Updated upstream`.
    if (
        ours & _folders_of(names)
        or names & _folders_of(ours)
        or any(_is_no_file(call, stash, name) for name in ours & names)
    ):
        raise refusal(
            "cannot tell where this stash would land, as a file meets a folder or a link; apply "
            "it on the commit that it was made on, with nothing staged, or ask the user"
        )
    call.files.check_replaced({call.scope.path_of(name): each for name, each in merged.items()})
    _note_refs(call)
    _note_files(call, names)
    if not call.command.has("-q", "--quiet"):
        if call.earlier.changed_rules:
            raise refusal("cannot tell which status git prints under the stash's rules; give -q")
        call.scope.status()


def _merged(call: Call, stash: str, name: str) -> str | None:
    """Every line that the file may hold once the stash is applied. None if that cannot be told."""
    if _is_no_file(call, stash, name):
        return None
    path, history = call.scope.path_of(name), call.files.checker.history_of(call.repository.top)
    ours = text_on_disk(path) if os.path.lexists(path) else ""
    theirs = history.content(stash, name)
    if not (isinstance(ours, str) and isinstance(theirs, str)):
        return None
    if ours in ("", theirs):
        return theirs
    # What a file of this name starts with decides whether its folder is a repository.
    return None if Path(name).name.casefold() == "head" else f"{ours}\n{theirs}"


def _is_no_file(call: Call, stash: str, name: str) -> bool:
    """Whether it is a link or a folder on the disk, or a link in the stash."""
    path = Path(call.scope.path_of(name))
    theirs = call.files.checker.history_of(call.repository.top).content(stash, name)
    return path.is_symlink() or path.is_dir() or not isinstance(theirs, str)


def _folders_of(names: set[str]) -> set[str]:
    return {str(folder) for name in names for folder in Path(name).parents}


def _replace(call: Call, paths: Pathspec, commits: list[str]) -> None:
    """Put on disk what the commits hold of the paths, or with none what the index does."""
    _must_be_first(call, but_for="unstage")
    git, history = call.scope.git, call.files.checker.history_of(call.repository.top)
    sources: list[str | None] = [*commits] or [None]
    if call.earlier.kinds:
        sources += git.head
    # Git leaves a file alone if it is as the index last saw it, and the index keeps its entry.
    names = git.unstaged(paths) | git.unwatched(paths)
    if git.is_on("submodule.recurse"):
        names |= git.tracked(paths) & git.submodules
    names = names.union(*(git.staged(paths, commit) for commit in sources if commit))
    call.scope.write(names)
    for source in sources:
        call.files.check_replaced(
            {call.scope.path_of(name): partial(history.content, source, name) for name in names}
        )
    _note_files(call, names)


def _targets(call: Call, commits: list[str]) -> list[str]:
    """In a checkout a branch wins over a tag of the same name, and elsewhere the tag does."""
    _at_most_one(call, commits)
    branches = (f"refs/heads/{word}" for word in commits if "@{" not in word)
    return commits + [name for name in branches if call.repository.kind_of(name)]


def _at_most_one(call: Call, commits: list[str]) -> None:
    # Git would take the second for a path, even if a branch has its name.
    if len(commits) > 1:
        raise refusal(f"takes one commit for git {call.command.name}; paths go after `--`")


def _new_branch(call: Call, names: list[str]) -> None:
    for name in names:
        # One named like an object or a full ref would change what later commands mean.
        if not re.fullmatch(r"(?!refs/|[0-9a-fA-F]{40,}$)\w[\w./+-]*", name):
            raise refusal(f"takes a plain name for a branch, unlike {name[:200]!r}")
    call.read_top()
    call.scope.write_something()
    _note_refs(call)


def _must_be_first(call: Call, but_for: str = "") -> None:
    """What this command overwrites depends on the index and the branches as they then are."""
    if call.earlier.kinds - {but_for}:
        raise call.too_late()


def _note_refs(call: Call) -> None:
    call.earlier.top = call.repository.top
    call.earlier.kinds.add(call.command.name)
    call.earlier.moved_refs = True


def _note_index(call: Call, names: Iterable[str], *, is_unstaging: bool = False) -> None:
    call.earlier.top = call.repository.top
    call.earlier.kinds.add("unstage" if is_unstaging else call.command.name)
    call.earlier.staged = False
    # Git would run in that repository too, under settings that have not been checked.
    nested = (name for name in names if name not in call.repository.gitlinks)
    if any(os.path.lexists(Path(call.scope.path_of(name), ".git")) for name in nested):
        call.earlier.changed_rules = True


def _note_files(call: Call, names: set[str], *, is_unstaging: bool = False) -> None:
    _note_index(call, names, is_unstaging=is_unstaging)
    call.earlier.changed_files = True
    rules = [Path(each.casefold()) for each in call.scope.git.rule_files()]
    for path in map(call.scope.path_of, names):
        # It may also be a link on the way to such a file.
        real = os.path.realpath(path).casefold()
        is_named = any(each.is_relative_to(real) for each in rules)
        if is_named or Path(path).name.casefold().startswith(".git"):
            call.earlier.changed_rules = True
