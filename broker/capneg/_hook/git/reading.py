"""What each of git's reading commands shows."""

import os
import re
from pathlib import Path
from typing import Final

from capneg._hook.git.call import Call
from capneg._hook.git.shell import refusal
from capneg._hook.git.syntax import SEARCHING, SHOWING, WALKING
from capneg._paths import WHOLE, Pathspec
from capneg_schemas.errors import Denied

_STARTS: Final = "--all --branches --tags --remotes"
_COUNTS: Final = {"-n=", "--max-count=", "--skip="}
_KINDS_OF_FILE: Final = "-c --cached -m --modified -d --deleted -o --others --exclude-standard"
_TAKE_A_COMMIT: Final = ("--contains", "--no-contains", "--merged", "--no-merged", "--points-at")
_PLAIN_SETTING: Final = re.compile(r"user\.(name|email)|init\.default[bB]ranch|core\.autocrlf")
# A user's name is harmless only before an SSH host. Over HTTP, it is often the token itself.
_PLAIN_URL: Final = re.compile(r"(ssh://[\w.-]+@|[\w.-]+@(?=[\w.-]+:))?[^@?#\s]*")


def status(call: Call) -> None:
    modes = call.command.values("-u", "--untracked-files")
    call.scope.status(call.paths(), untracked=modes[-1] != "no" if modes else None)


def ls_files(call: Call) -> None:
    if not call.command.operands:
        call.from_here()
    paths, flags = call.paths(), call.command.among(_KINDS_OF_FILE)
    if call.scope.may_read_all(paths):
        return
    if call.command.has("-o", "--others"):
        call.scope.untracked(paths)
    if call.command.has("-s", "--stage", "-u", "--unmerged", "--error-unmatch"):
        flags.append("--cached")
    remedy = "name the granted paths that you need, and with -o give --exclude-standard"
    call.scope.read(call.scope.git.files(flags, paths), remedy)


def ls_tree(call: Call) -> None:
    first, *words = call.command.operands or [""]
    commit, git = call.commit(first), call.scope.git
    paths = call.pathspec(words + (call.command.paths or []) or ["."])
    if not paths.is_plain:
        raise refusal("takes plain paths for git ls-tree")
    if call.scope.may_read_all(paths):
        return
    if not call.are_known([commit]):
        raise call.too_late()
    if call.command.has("-r"):
        call.scope.read(git.held_by(commit, paths))
    else:
        for name in paths.included:
            call.scope.read(git.children(commit, name.rstrip("/")))


def grep(call: Call) -> None:
    command, scope = call.command, call.scope
    # Git takes a bracket for a flag, and with no pattern so far the first word after `--`.
    if {"(", ")"} & {*command.operands} or not (command.has("-e") or command.operands):
        raise refusal("needs the pattern of git grep first, or after -e")
    if not command.has("-e"):
        call.command = command._replace(operands=command.operands[1:])
    if call.revisions() == call.command.operands:
        call.from_here()
    commits, paths = call.commits_and_paths()
    if call.earlier.changed_files or not call.are_known(commits):
        raise call.too_late()
    names = set().union(*(scope.git.held_by(commit, paths) for commit in commits))
    names = names if commits else scope.git.tracked(paths)
    scope.read(names, "name the granted paths that you need, or exclude it with ':!PATH'")
    if not command.has("--no-recurse-submodules") and scope.git.is_on("submodule.recurse"):
        scope.stay_out_of_submodules(names, "give --no-recurse-submodules")
    # Git opens a tracked file even through a folder that has become a link.
    folders = {os.path.dirname(name) for name in names if not commits}  # noqa: PTH120
    if linked := {f for f in folders if os.path.realpath(scope.path_of(f)) != scope.path_of(f)}:
        for name in (name for name in names if name.rpartition("/")[0] in linked):
            call.files.checker.check(scope.path_of(name), "read")


def diff(call: Call) -> None:
    commits, paths = call.commits_and_paths()
    scope, staged = call.scope, call.command.has("--cached", "--staged")
    if scope.may_read_all(paths):
        return
    if len(commits) > 2:
        raise refusal("takes at most two commits for git diff")
    from_base = call.command.has("--merge-base") or any("..." in w for w in call.revisions())
    if not call.are_known(commits):
        names = scope.git.ever_held(paths)
        scope.read_history(names)
    elif from_base and commits:
        bases = scope.git.merge_bases(commits[0], [*commits, "HEAD"][1])
        names = set().union(*(scope.diff([b, *commits[1:]], paths, staged=staged) for b in bases))
    else:
        names = scope.diff(commits, paths, staged=staged)
    _check_submodules(call, names)


def log(call: Call) -> None:
    """Also for `show`, `rev-list` and `shortlog`. Without files, a commit is only its message."""
    command, scope = call.command, call.scope
    commits, paths = call.commits_and_paths()
    shows = command.name in ("log", "show") and bool(command.among(SHOWING))
    if command.name == "show" and not command.has("-s", "--no-patch", "--quiet"):
        shows = True
    searches = bool(command.among(SEARCHING)) or paths.has_glob
    if not (shows or searches):
        return
    # Git then follows a file to the names that it had before.
    is_followed = command.has("--follow") or scope.git.is_on("log.follow")
    reach = WHOLE if is_followed and len(paths.included) == 1 else paths
    if scope.may_read_all(reach):
        return
    is_shifted = call.earlier.moved_refs and (
        call.earlier.rewrote_head or command.has("--skip") or command.among(_STARTS)
    )
    if is_shifted or not call.are_known(commits):
        names = scope.git.ever_held(reach)
    elif not (commits or scope.git.head or command.among(_STARTS)):
        return
    else:
        # What a search passes over tells as much as what it finds, so it is given no limit.
        is_exact = not searches and reach is paths and paths.is_plain
        walk = command.among(_steady(call) if is_exact else f"{_STARTS} --first-parent")
        limits = paths.limits if is_exact else ["--"]
        # Given a count, `git show` walks as `git log` does.
        name = "show" if command.name == "show" and not command.has("-n") else "log"
        found = scope.git.commits(name, [*walk, *call.revisions(), *limits])
        list_names = scope.git.shown_by if command.name == "show" else scope.git.changed_by
        names = list_names(found, reach)
    scope.read_history(names)
    _check_submodules(call, names)


def _steady(call: Call) -> str:
    """The flags for choosing commits that will let no more through when the command runs."""
    # A date is read by the clock, and a name by a mailmap that an earlier command may change.
    shifting = {"--until=", "--before="}
    shifting |= {"--author=", "--committer="} if call.earlier.kinds else set()
    if call.command.among(" ".join((*shifting, "--since=", "--after="))):
        shifting |= _COUNTS
    return " ".join({*WALKING.split()} - shifting)


def show(call: Call) -> None:
    words = call.command.operands
    if not any(":" in word[1:] for word in words):
        log(call)
    elif call.command.paths is not None or not all(":" in word for word in words):
        raise refusal("takes COMMIT:PATH with no other kind of operand for git show")
    else:
        for word in words:
            call.entry(word)


def cat_file(call: Call) -> None:
    call.no_paths()
    if len(call.command.operands) != 1:
        raise refusal("takes one commit or COMMIT:PATH for git cat-file")
    if ":" in (word := call.command.operands[0]):
        call.entry(word)
    else:
        call.commit(word)
        call.read_top()


def blame(call: Call) -> None:
    commits, paths = call.commits_and_paths()
    # Given `-- A B`, git blame takes B for a revision.
    if len(paths.included) != 1 or paths.excluded:
        raise refusal("takes one file for git blame")
    call.scope.read(paths.included)
    if call.scope.may_read_all():
        return
    if call.earlier.changed_files or call.earlier.rewrote_head or not call.are_known(commits):
        raise call.too_late()
    if not (commits or call.scope.git.tracked(paths)):
        raise refusal(f"finds that git does not track {paths.included[0][:200]!r}")
    arguments = [*call.command.among("-L -w"), *call.revisions(), "--", *paths.included]
    call.scope.read_history(call.scope.git.blamed(arguments))


def stash_show(call: Call) -> None:
    git, stash = call.scope.git, stash_of(call)
    names = git.between(f"{stash}^", stash)
    # The third parent holds the untracked files, which a setting makes git show.
    if untracked := git.id_of(f"{stash}^3"):
        names |= git.held_by(untracked, WHOLE)
    call.scope.read(names, "`git diff STASH^ STASH -- PATHS` shows the rest")
    _check_submodules(call, names)


def stash_of(call: Call) -> str:
    """The commit that the command names, or else the latest stash."""
    call.no_paths()
    call.read_top()
    word, *others = call.command.operands or ["0"]
    if others:
        raise refusal(f"takes one stash for git {call.command.name}")
    stash = call.commit(f"refs/stash@{{{word}}}" if re.fullmatch("[0-9]+", word) else word)
    if not call.are_known([stash]):
        raise call.too_late()
    return stash


def about_commits(call: Call) -> None:
    """For a command that prints only ids, and the names of refs."""
    call.no_paths()
    for word in call.command.operands:
        call.commit_or_nothing(word)
        # Git tells whether a word that is no revision names a file.
        if call.command.name == "rev-parse":
            call.refuse_if_a_path(word)
    call.read_top()


def list_refs(call: Call) -> None:
    """Each operand is a pattern, or the commit of the flag before it."""
    call.no_paths()
    for word in (*call.command.operands, *filter(None, call.command.values(*_TAKE_A_COMMIT))):
        if not re.fullmatch(r"[\w.+-]*[*?\[/][\w./*?\[\]+-]*", word):
            call.commit_or_nothing(word)
    call.read_top()


def only_lists(call: Call) -> bool:
    """Whether `git branch` or `git tag` would not create what an operand names."""
    return not call.command.operands or call.command.has("-l", "--list", "-n", *_TAKE_A_COMMIT)


def tag(call: Call) -> None:
    if not only_lists(call):
        raise refusal("only lists tags; give a pattern after -l")
    list_refs(call)


def symbolic_ref(call: Call) -> None:
    if len(call.command.operands) != 1:
        raise refusal("only reads with git symbolic-ref; give one name")
    list_refs(call)


def reflog(call: Call) -> None:
    words = call.command.operands
    # Any other first word could be one of the subcommands that change it.
    if words and words[0] not in ("show", "HEAD"):
        raise refusal("takes `git reflog` or `git reflog show REF`")
    call.no_paths()
    for word in words[words[:1] == ["show"] :]:
        call.refuse_if_a_path(call.commit(word))
    call.read_top()


def without_operands(call: Call) -> None:
    if call.command.operands or call.command.paths is not None:
        raise refusal(f"takes no operand for git {call.command.name}")
    call.read_top()


def worktree_list(call: Call) -> None:
    without_operands(call)
    listed = call.scope.git.ask("worktree", "list", "--porcelain")
    if any(path not in call.files.scope.read for path in re.findall("(?m)^worktree (.*)", listed)):
        raise Denied("git would name a worktree that the grant does not cover", code="not_granted")


def remote(call: Call) -> None:
    words = call.command.operands
    call.no_paths()
    if words and (words[0] != "get-url" or len(words) != 2):
        raise refusal("takes `git remote`, `git remote -v` or `git remote get-url NAME`")
    call.read_top()
    if words or call.command.flags:
        listed = call.scope.git.ask("remote", "-v")
        _check_urls(call, re.findall(r"(?m)^[^\t]*\t(.*?)(?: \((?:fetch|push)\).*)?$", listed))


def config(call: Call) -> None:
    call.no_paths()
    call.read_top()
    key = call.command.operands[0] if len(call.command.operands) == 1 else ""
    if re.fullmatch(r"remote\.[\w-]+\.url", key):
        _check_urls(call, [value for _, name, value in call.repository.config if name == key])
    elif not _PLAIN_SETTING.fullmatch(key):
        keys = "user.name, user.email, init.defaultBranch, core.autocrlf or remote.NAME.url"
        raise refusal(f"only reads one of these with git config: {keys}")


def check_ignore(call: Call) -> None:
    """It prints the paths that it is given, so a forbidden one will do if its folder is granted."""
    words = call.command.operands + (call.command.paths or [])
    if any(word.startswith((":", "~")) or Pathspec((word,)).has_glob for word in words):
        raise refusal("takes plain paths for git check-ignore")
    names = [call.repository.name_of(word) for word in words]
    for name in names:
        call.files.checker.check(call.scope.path_of(str(Path(name).parent)), "read")
    if call.command.has("-v", "--verbose"):
        asked = (f"{n}/" if w.endswith("/") else n for n, w in zip(names, words, strict=True))
        for source, _ in call.scope.git.ignore_rules(asked):
            if str(Path(call.repository.top, source)) not in call.files.scope.read:
                problem = "git would quote an ignore file that is not granted; leave out -v"
                raise Denied(problem, code="not_granted")


def _check_urls(call: Call, urls: list[str]) -> None:
    call.scope.read([".git/config"], "`git remote` lists the names of the remotes")
    if not all(map(_PLAIN_URL.fullmatch, urls)):
        problem = "a remote's URL may hold a password or a token; `git remote` lists their names"
        raise Denied(problem, code="not_granted")


def _check_submodules(call: Call, names: set[str]) -> None:
    if names & call.scope.git.submodules:
        formats = call.command.values("--submodule") or [call.scope.git.setting("diff.submodule")]
        if formats[-1] == "diff":
            call.scope.stay_out_of_submodules(names, "give --submodule=short")
