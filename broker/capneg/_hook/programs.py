"""What the words of a command are to its program, for the few programs that the hook knows.

Each has a list of everyday flags. Any other flag may run or write anything, so it is not guessed.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Final, Literal, NamedTuple

Role = Literal["text", "test", "read", "list", "write", "unknown"]
"""A `test` is a path or a name, and `list` a folder whose entries are shown."""
Word = tuple[Role, str]


class _Runner(NamedTuple):
    """Each is a regular expression. The last four are for flags that take a value."""

    name: str
    switches: str = ""
    operands: str = ""
    selects: str = ""
    sets: str = ""
    reads: str = ""
    writes: str = ""


_TEST: Final = r"(?![+-])[\w./+-]+(::[\w\[\]:.,+ -]+)?"
_SELECTION: Final = r"(?!-)([\w .,:/|^*+()\[\]-]|\$(?=[|)/]|\Z))+"
_SETTING: Final = r"\w[\w,.-]*"
_LAUNCHER: Final = r"((uv|poetry|pdm|pipenv|hatch) run )?([\w./-]*bin/)?(python[\d.]* -m )?"
_JEST: Final = _Runner(
    "((pnpm|npm) exec |(npx|yarn|pnpm) )?(jest|vitest)",
    switches=r"-i|--(ci|run|runInBand|silent|verbose|passWithNoTests|no-colors?|no-coverage"
    r"|bail(=\d+)?|watch(All)?=false|reporter=(dot|verbose))",
    operands=rf"(?!init\Z){_TEST}",
    selects="-t|--testNamePattern",
    sets="--(maxWorkers|testTimeout)",
)
_RUNNERS: Final = (
    _Runner(
        "pytest",
        switches=r"-[lqsvx]+|-r[AENPXafpsx]+|-n(\d+|auto)|--(co|collect-only|cov|cov-branch|ff|lf"
        r"|cov-report=term(-missing)?|disable-warnings|exitfirst|failed-first|last-failed|no-cov"
        r"|no-header|no-summary|quiet|showlocals|strict-config|strict-markers|verbose)",
        operands=_TEST,
        selects="-[km]",
        sets="-n|--(capture|color|durations|log-cli-level|log-level|maxfail|tb|timeout)",
        reads="--(cov|deselect|ignore)",
        writes="--junit-?xml",
    ),
    _Runner(
        "unittest",
        switches="-[bfqv]+|--(buffer|failfast|locals|quiet|verbose)",
        operands=_TEST,
        selects="-k",
        reads="-s|--start-directory",
    ),
    _Runner(
        "go test",
        switches="-(cover|failfast|json|race|short|v)",
        operands=_TEST,
        selects="-(run|skip)",
        sets="-(count|parallel|tags|timeout)",
    ),
    _Runner(
        "cargo test",
        switches="-q|--(all|all-features|all-targets|doc|exact|ignored|lib|locked|no-fail-fast"
        "|nocapture|offline|quiet|release|tests|workspace)?",
        operands=_TEST,
        sets="-p|--(features|package|test|test-threads)",
    ),
    _JEST,
    # Before `--`, a flag is npm's own.
    _JEST._replace(name=r"npm (run )?test(:[\w:-]+)? --|(pnpm|yarn) (run )?test(:[\w:-]+)?( --)?"),
    _Runner(
        "mypy",
        switches="--(check-untyped-defs|ignore-missing-imports|no-error-summary|pretty"
        "|show-error-codes|strict)",
        operands=_TEST,
        sets="--python-version",
    ),
    _Runner(
        "ruff check",
        switches="-q|--(diff|no-cache|no-fix|quiet|statistics)",
        operands=_TEST,
        sets="--(extend-select|ignore|output-format|select)",
    ),
    # A further word would be another target, or a variable.
    _Runner(r"(npm|make|just|rake|(\./)?(mvn|gradle)w?) test|npm run test(:[\w:-]+)?|tox|nox"),
)
_READERS: Final = {
    "cat": r"-[AbEnsTv]+",
    "echo": r"-n",
    "grep": r"-[EFHhIiLlcnoqRrsvwx]+|-[ABCm]\d+",
    "head": r"-[cn]?\d*",
    "ls": r"-[1AFSadhlrt]+",
    "tail": r"-[cn]?\d*",
    "wc": r"-[Lclmw]+",
}
"""With the flags that make each read no more than its operands."""

_WRITER: Final = r"(.*/)?(chmod|chown|ln|mkdir|mv|rm|rmdir|shred|tee|touch|truncate|unlink)"
_NAMES_OUTPUT: Final = r"(?i)-o|--?[\w-]*(out|output|temp|tmp|(cache|out|output|target)-?dir)"
_SHELL: Final = r"(.*/)?((ba|da|fi|k|z)?sh|pwsh|python[\d.]*|node|perl|ruby)"
_SEARCH: Final = r"(.*/)?(ag|du|egrep|fd|fgrep|find|grep|rg|tree)"


def is_known(words: Sequence[str]) -> bool:
    """Whether they start with a test runner or a reader."""
    return bool(words) and (words[0] in _READERS or _runner(words) is not None)


def needs_operand(words: Sequence[str]) -> bool:
    """With none, a shell takes commands from its input, and a reader may read the whole folder."""
    last = next((word for word in reversed(words) if not word.startswith("-")), "")
    return words[0] in _READERS or bool(
        re.fullmatch(_SHELL, last) or re.fullmatch(_SEARCH, words[0])
    )


def roles(words: Sequence[str], chosen: int) -> list[Word]:
    """Those of the words after the first `chosen`, which the entry's author vouches for.

    All of a reader's words count, as what it reads by default depends on them.
    """
    if words[0] in _READERS:
        return [*_of_reader(words[0], words[1:])]
    runner, start = _runner(words) or (None, chosen)
    # The entry's last word may be a flag whose value follows.
    may_take_value = chosen > 0 and re.fullmatch("-[^=]*", words[chosen - 1]) is not None
    start = max(start, chosen - may_take_value)
    if runner:
        return [*_of_runner(runner, words[start:])]
    is_writer = re.fullmatch(_WRITER, words[0])
    pairs = [*pairwise(("", *words))][max(chosen, 1) :]
    return [("write", word) if is_writer else _unknown(before, word) for before, word in pairs]


def _runner(words: Sequence[str]) -> tuple[_Runner, int] | None:
    """With the number of words that name it."""
    text = shlex.join(words)
    for runner in _RUNNERS:
        if found := re.match(rf"{_LAUNCHER}({runner.name})(?= |\Z)", text):
            return runner, len(found[0].split())
    return None


def _of_runner(runner: _Runner, words: Sequence[str]) -> Iterator[Word]:
    def is_in(pattern: str, word: str) -> bool:
        return bool(pattern and re.fullmatch(pattern, word))

    valued: tuple[tuple[str, str, Role], ...] = (
        (runner.selects, _SELECTION, "text"),
        (runner.sets, _SETTING, "text"),
        (runner.reads, _TEST, "test"),
        (runner.writes, _TEST, "write"),
    )
    rest, before = iter(words), ""
    for word in rest:
        flag, equals, value = word.partition("=")
        if is_in(runner.switches, word):
            pass
        elif word == "-p" and runner.name == "pytest":
            value = next(rest, "")
            yield "text" if is_in(r"no:\w+", value) else "unknown", value
        elif found := next((each for each in valued if is_in(each[0], flag)), None):
            value = value if equals else next(rest, "")
            yield found[2] if is_in(found[1], value) else "unknown", value
        elif is_in(runner.operands, word) and not is_in(_NAMES_OUTPUT, before):
            # After a flag that is not listed, it may be that flag's value.
            yield "unknown" if before.startswith("-") and "=" not in before else "test", word
        else:
            yield "unknown", ""
            yield _unknown(before, word)
            before = word
            continue
        before = ""


def _of_reader(program: str, words: Sequence[str]) -> Iterator[Word]:
    flags = [word for word in words if word.startswith("-")]
    operands = [word for word in words if not word.startswith("-")]
    yield from (("unknown", flag) for flag in flags if not re.fullmatch(_READERS[program], flag))
    if program == "grep" and not {"-f", "--file"}.intersection(flags):
        operands = operands[1:]
    if program != "echo":
        yield from (("list" if program == "ls" else "read", path) for path in operands or ["."])


def _unknown(before: str, word: str) -> Word:
    flag, _, value = word.partition("=")
    if value and re.fullmatch(_NAMES_OUTPUT, flag):
        return "write", value
    return "write" if re.fullmatch(_NAMES_OUTPUT, before) else "unknown", word
