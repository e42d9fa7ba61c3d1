"""The programs, subcommands and flags that `bash:git` admits.

None of them runs a program, reaches a network, or names a file to write. A flag that ends in `=`
needs a value, and one in `=?` may have one attached.
"""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from capneg._hook.git.shell import SUBSTITUTED, Simple, refusal

SHOWING: Final = """
    -p --patch --stat=? --shortstat --numstat --compact-summary --summary --raw --name-only
    --name-status --check --word-diff=? --color-words --unified=? -U=? -W --function-context
    -w -b --ignore-all-space --ignore-space-change --ignore-blank-lines -M=? --find-renames=?
    --patience --histogram --minimal --submodule=?
"""
"""With one of these, `git log` is taken to print files."""
SEARCHING: Final = "-S= -G= --diff-filter="
"""With one of these, which commits it prints depends on their files."""
WALKING: Final = """
    -n= --max-count= --skip= --since= --after= --until= --before= --author= --committer= --grep=
    -i -E -F --all-match --invert-grep --all --branches --tags --remotes --graph --reverse
    --topo-order --date-order --first-parent --merges --no-merges --left-right
"""
"""These choose and order commits."""
_OUTPUT: Final = "-s --no-patch --color=? --no-color --no-ext-diff --no-textconv --no-renames -z"
_FORMAT: Final = """
    --oneline --abbrev-commit --abbrev=? --decorate=? --no-decorate --date= --format=? --pretty=?
"""
_REFS: Final = (
    "--contains=? --no-contains=? --merged=? --no-merged=? --points-at= --sort= --format="
)
_LISTED: Final = {
    "add": "-A --all -u --update -N --intent-to-add -n --dry-run -v --verbose",
    "blame": "-L= -w -s -e -l --date= --porcelain --line-porcelain",
    "branch": f"""
        {_REFS} --show-current -l --list -a --all -r --remotes -v --verbose --no-color
        -d --delete -D
    """,
    "cat-file": "-p -t -s -e",
    "check-ignore": "-v --verbose -q --quiet -n --non-matching",
    "checkout": "-b= -q --quiet",
    "commit": """
        -m= --message= -F= --file= -a --all --amend --no-edit --allow-empty -s --signoff -q --quiet
    """,
    "config": "--get",
    "describe": "--tags --all --always --long --exact-match --contains --dirty --abbrev=? --match=",
    "diff": f"""
        {SHOWING} {_OUTPUT} --diff-filter= --cached --staged --merge-base --quiet --exit-code
    """,
    "for-each-ref": f"{_REFS} --count=",
    "grep": """
        -e= -n --line-number -i --ignore-case -w --word-regexp -v --invert-match -l
        --files-with-matches --name-only -L -c --count -o -h -H -q -E --extended-regexp -F
        --fixed-strings -P --perl-regexp -I -A= -B= -C= -W -p --heading --break --full-name
        --all-match --color=? --no-color --cached --no-recurse-submodules
    """,
    "log": f"{SHOWING} {_OUTPUT} {_FORMAT} {WALKING} {SEARCHING} --follow",
    "ls-files": """
        -c --cached -m --modified -d --deleted -o --others --exclude-standard -s --stage
        -u --unmerged --error-unmatch --full-name -z
    """,
    "ls-tree": "-r -d -l --long --name-only --full-name -z",
    "merge-base": "-a --all --is-ancestor --fork-point",
    "mv": "-v --verbose",
    "reflog": f"{_FORMAT} -n= --max-count= --all",
    "remote": "-v --verbose",
    "reset": "--soft --mixed -q --quiet",
    "restore": "--source= -S --staged -W --worktree -q --quiet",
    "rev-list": f"{_FORMAT} {WALKING} --count --max-parents=?",
    "rev-parse": """
        --abbrev-ref --symbolic-full-name --short=? --verify -q --quiet --show-toplevel
        --show-prefix --show-cdup --git-dir --git-common-dir --absolute-git-dir
        --is-inside-work-tree --is-bare-repository --is-shallow-repository
    """,
    "rm": "-r -f --force --cached -q --quiet",
    "shortlog": """
        -s --summary -n --numbered -e --email --all --no-merges --since= --until= --author=
    """,
    "show": f"{SHOWING} {_OUTPUT} {_FORMAT} -n= --first-parent --diff-filter= --quiet",
    "show-ref": "--head --heads --tags --verify -q --quiet",
    "stash apply": "-q --quiet",
    "stash list": f"{_FORMAT} -n= --max-count=",
    "stash pop": "-q --quiet",
    "stash push": "-m= --message= -q --quiet",
    "stash show": f"{SHOWING} {_OUTPUT}",
    "status": "-s --short --long -b --branch --porcelain=? -u=? --untracked-files=? -z",
    "switch": "-c= --create= --detach -q --quiet",
    "symbolic-ref": "--short -q --quiet",
    "tag": f"{_REFS} -l --list -n=?",
    "worktree list": "--porcelain",
}
FLAGS: Final = {name: frozenset(flags.split()) for name, flags in _LISTED.items()}
FILTERS: Final = {
    "cat": "-n",
    "grep": "-e= -i -v -w -x -c -n -o -q -E -F -m= -A= -B= -C=",
    "head": "-n= -c=",
    "sort": "-n -r -u -V -k=",
    "tail": "-n= -c=",
    "uniq": "-c -d",
    "wc": "-l -w -c -m",
}
"""What git's output may be piped into. Given no file, each reads only that."""

_TAKE_A_COUNT: Final = ("log", "reflog", "rev-list", "show", "stash list", "head", "tail")
_MESSAGE: Final = ("-m", "--message")
_HARMLESS_OPTION: Final = ("--no-pager", "-P", "--no-optional-locks")
_HARMLESS_SETTING: Final = re.compile(r"(?i:color\.ui|core\.quotepath)=\w+|core\.pager=(cat)?")
# Any other field may print a tagged blob or a URL, or run gpg.
_REF_FIELD: Final = re.compile(
    r"""
    -?(version:|v:)?\*?
    ( refname | objectname | objecttype | upstream | push | symref | HEAD | subject | color | align
    | end | if | then | else | (author|committer|creator|tagger)(date|name|email)? )
    (:(?!.*remotename).*)?
    """,
    re.VERBOSE,
)


class Command(NamedTuple):
    name: str
    words: list[str]
    flags: list[tuple[str, str | None]]
    """In their order, each with its value."""
    operands: list[str]
    paths: list[str] | None
    """What follows `--`, if that is there."""
    folders: tuple[str, ...] = ()
    """Those of `git -C`."""

    def has(self, *flags: str) -> bool:
        return bool(self.values(*flags))

    def values(self, *flags: str) -> list[str]:
        return [value or "" for flag, value in self.flags if flag in flags]

    def among(self, listed: str) -> list[str]:
        """Its flags that are in such a list, as words to give to git."""
        wanted = {flag.rstrip("=?") for flag in listed.split()}
        words = []
        for flag, value in self.flags:
            if flag in wanted and value is not None:
                words += [f"{flag}={value}"] if flag.startswith("--") else [flag, value]
            elif flag in wanted:
                words.append(flag)
        return words


def parse_git(simple: Simple) -> Command:
    waiting, folders = iter(simple.words[1:]), []
    while (name := next(waiting, "")).startswith("-"):
        if name == "-C":
            folders.append(_value(name, waiting))
        elif name not in _HARMLESS_OPTION and not (
            name == "-c" and _HARMLESS_SETTING.fullmatch(next(waiting, ""))
        ):
            admitted = " ".join(("-C", *_HARMLESS_OPTION))
            raise refusal(f"does not admit `git {name[:40]}` here; it admits: {admitted}")
    rest = list(waiting)
    if name == "stash" and (not rest or rest[0].startswith("-")):
        name = "stash push"
    elif name in ("stash", "worktree") and rest:
        name = f"{name} {rest.pop(0)}"
    if name not in FLAGS or name.partition(" ")[0] not in simple.words:
        raise refusal(f"does not admit `git {name[:40]}`; it admits: {', '.join(FLAGS)}")
    command = _parse(name, rest, FLAGS[name], f"git {name}")
    messages = command.values(*_MESSAGE) if name == "commit" else []
    if "".join(simple.words).count(SUBSTITUTED) > "".join(messages).count(SUBSTITUTED):
        raise refusal("takes `$(cat <<…)` only as the message of git commit -m")
    if simple.has_here_document and "-" not in command.values("-F", "--file"):
        raise refusal("takes a here-document only for git commit -F -")
    _check_formats(command)
    return command._replace(folders=tuple(folders))


def check_filter(simple: Simple) -> None:
    name, *rest = simple.words
    if name not in FILTERS:
        raise refusal(f"pipes nothing into {name[:40]!r}; it admits: {', '.join(FILTERS)}")
    command = _parse(name, rest, frozenset(FILTERS[name].split()), name)
    patterns = 1 if name == "grep" and not command.has("-e") else 0
    if len(command.operands) + len(command.paths or ()) > patterns:
        raise refusal(f"gives {name} no file: it may only read what is piped into it")
    check_literal(simple)


def check_literal(simple: Simple) -> None:
    if simple.has_here_document or SUBSTITUTED in "".join(simple.words):
        raise refusal("takes a here-document only as the message of git commit")


def _parse(name: str, rest: list[str], listed: frozenset[str], shown: str) -> Command:
    cut = rest.index("--") if "--" in rest else None
    command = Command(name, rest, [], [], None if cut is None else rest[cut + 1 :])
    waiting = iter(rest[:cut])
    for word in waiting:
        if not word.startswith("-") or (word == "-" and name in ("checkout", "switch")):
            command.operands.append(word)
        elif name == "grep" and command.operands:
            # From its first operand on, git grep takes each word for a revision or a path.
            raise refusal(f"takes the flags of {shown} before its pattern")
        elif name in _TAKE_A_COUNT and re.fullmatch("-[0-9]+", word):
            command.flags.append(("-n", word[1:]))
        else:
            command.flags.extend(_flags(word, waiting, listed, shown))
    return command


def _flags(
    word: str, waiting: Iterator[str], listed: frozenset[str], shown: str
) -> Iterator[tuple[str, str | None]]:
    while True:
        if word.startswith("--"):
            flag, equals, rest = word.partition("=")
        else:
            flag, equals, rest = word[:2], "", word[2:]
        if f"{flag}=" in listed:
            yield flag, rest if rest or equals else _value(flag, waiting)
        elif f"{flag}=?" in listed:
            yield flag, rest if rest or equals else None
        elif flag in listed and not equals and "=" not in flag:
            yield flag, None
            if rest and not rest.startswith("-"):
                word = f"-{rest}"
                continue
            if rest:
                raise refusal(f"does not admit {word[:40]!r}")
        else:
            admitted = " ".join(sorted(each.rstrip("=?") for each in listed))
            raise refusal(f"does not admit `{shown} {word[:40]}`; it admits: {admitted}")
        return


def _value(flag: str, waiting: Iterator[str]) -> str:
    value = next(waiting, None)
    # Some of git's parsers look for their flags before they see that one is a value.
    if value is None or (
        value.startswith("-") and value != "-" and flag not in (*_MESSAGE, "-e", "--sort")
    ):
        raise refusal(f"needs a value after {flag}, and one that does not start with '-'")
    return value


def _check_formats(command: Command) -> None:
    formats = command.values("--format", "--pretty")
    if command.name in ("branch", "for-each-ref", "tag"):
        fields = [field for each in formats for field in re.findall(r"%\(([^)]*)", each)]
        for field in fields + command.values("--sort"):
            if not _REF_FIELD.fullmatch(field):
                raise refusal(f"does not admit the field {field[:40]!r}")
    elif any(re.search("%[-+ ]?G", each) for each in formats):
        raise refusal("does not admit a format that runs gpg")
