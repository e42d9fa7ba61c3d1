"""Turn YAML, JSON or TOML into plain data, and that into a checked document."""

import os
import re
from pathlib import PurePath
from typing import Any, Final, TypeVar

from capneg._readers.files import read_text
from capneg._readers.json_text import parse_json, parse_json_file, parse_json_values
from capneg._readers.project import with_absolute_patterns
from capneg_schemas.documents import Request, Unquoted, convert
from capneg_schemas.encoding import Canonical, canonical
from capneg_schemas.errors import InvalidInput

T = TypeVar("T")

MAX_YAML_OR_TOML_SIZE: Final = 8 * 1024 * 1024
MAX_TOML_DEPTH: Final = 64

_LARGEST_REMEMBERED: Final = 16 << 10
_SYNTAXES: Final = {".toml": "toml", ".yaml": "yaml", ".yml": "yaml"} | dict.fromkeys(
    (".json", ".jsonc", ".jsonl", ".ndjson"), "json"
)
_JSON_START: Final = re.compile(r'\s*+(?:\[\s*+)?(?:/[/*]|\{\s*+(?:"|/[/*]))')
_FIRST_LINE: Final = re.compile(r"^[ \t]*([^#\s].*)", re.MULTILINE)
_TOML_LINE: Final = re.compile(r"""\[\[?[\w. -]+]]?\s*(#|$)|[\w."'-]+\s*=""")
_DEEP_TOML_KEY: Final = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)"""
    f"{{{MAX_TOML_DEPTH}}}"
)
_TOML_REPEAT: Final = re.compile(
    r"(Cannot (?:overwrite|declare|redefine|mutate)|Duplicate).*\(at line (\d+),"
)


def load_as(path: str | os.PathLike[str], kind: type[T], **defaults: str) -> T:
    """A file that must be a document of this kind. `defaults` stand in for keys that it lacks."""
    text, source = read_text(path)
    data = parse(text, source)
    return convert_file(defaults | data if isinstance(data, dict) else data, kind, path, source)


def convert_file(data: Any, kind: type[T], path: str | os.PathLike[str], source: str) -> T:
    """Like `convert`, but a request in a file may have `~` and relative patterns."""
    if kind is Request:
        data = with_absolute_patterns(data, path, source)
    return convert(data, kind, source)


def read_document(data: bytes, kind: type[T], source: str) -> Canonical[T]:
    """A document as it arrives in a message or from storage, in its canonical form."""
    is_small = len(data) <= _LARGEST_REMEMBERED
    return canonical(convert(parse_json(data, source), kind, source, remember=is_small))


def parse(text: str, source: str) -> Any:
    """One of our own documents, with text and `1.10` kept as they were typed."""
    syntax = syntax_of(text, source)
    if syntax == "json":
        return parse_json_file(text, source, fraction=Unquoted)
    if syntax == "toml":
        return _parse_toml(text, source)
    # Imported on use, like tomllib: start-up time counts in a command-line tool.
    from capneg._readers.yaml_events import parse_yaml

    return parse_yaml(text, source)


def parse_with_types(text: str, source: str) -> list[Any]:
    """The values in a foreign file, with the numbers and booleans that a digest depends on."""
    if syntax_of(text, source) == "json":
        return parse_json_values(text, source)
    from capneg._readers.yaml_events import parse_yaml

    return [parse_yaml(text, source, as_json=True)]


def syntax_of(text: str, source: str) -> str:
    """The file's suffix tells the syntax; without a known one, its first line does."""
    if not text.strip():
        raise InvalidInput("is empty", source=source)
    if text.startswith("```"):
        raise InvalidInput("line 1: starts with a Markdown fence; remove the fences", source=source)
    named = _SYNTAXES.get(PurePath(source).suffix.lower())
    if named == "json" or (not named and _JSON_START.match(text)):
        return "json"
    if len(text) > MAX_YAML_OR_TOML_SIZE:
        problem = f"is larger than {MAX_YAML_OR_TOML_SIZE >> 20} MiB, the limit for all but JSON"
        raise InvalidInput(problem, source=source)
    if named:
        return named
    first = _FIRST_LINE.search(text)
    return "toml" if first and _TOML_LINE.match(first[1]) else "yaml"


def _parse_toml(text: str, source: str) -> Any:
    import tomllib

    too_deep = InvalidInput(f"is nested more than {MAX_TOML_DEPTH} levels deep", source=source)
    # tomllib takes time and memory quadratic in the parts of a dotted key.
    if _DEEP_TOML_KEY.search(text):
        raise too_deep
    try:
        # Without a final newline, a fault on the last line is reported with no line.
        return tomllib.loads(text + "\n", parse_float=Unquoted)
    except ValueError as error:
        problem = _repeated_key(text, str(error)) or f"not valid TOML: {error}"
        raise InvalidInput(problem, source=source) from None
    except RecursionError:
        raise too_deep from None


def _repeated_key(text: str, complaint: str) -> str | None:
    found = _TOML_REPEAT.match(complaint)
    if not found:
        return None
    lines = text.split("\n")[: int(found[2])]
    # tomllib names the line on which the value ends.
    for number in range(len(lines), 0, -1):
        line = lines[number - 1].strip()
        if _TOML_LINE.match(line):
            inline = re.search("table key (.*) [(]at", complaint)
            key = inline[1] if inline else repr(re.split("[=#]", line)[0].strip("[] ")[:60])
            return f"line {number}: duplicate key {key}"
    return f"line {found[2]}: duplicate key"
