"""Turn YAML, JSON or TOML into plain data, with text kept as it was typed."""

import re
from pathlib import PurePath
from typing import Any, Final

from capneg_schemas.canonical import parse_json
from capneg_schemas.errors import InvalidInput

_FIRST_LINE: Final = re.compile(r"^[ \t]*([^#\s].*)", re.MULTILINE)
_TOML_LINE: Final = re.compile(r"""\[\[?[\w. -]+]]?\s*(#|$)|[\w."'-]+\s*=""")
_DEEP_TOML_KEY: Final = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}"""
)


def parse(text: str, source: str) -> Any:
    """The file's suffix tells the syntax; without a known one, its first line does."""
    if not text.strip():
        raise InvalidInput("is empty", source=source)
    suffix = PurePath(source).suffix.lower()
    if suffix not in (".json", ".toml", ".yaml", ".yml"):
        suffix = _guess(text)
    if suffix == ".json":
        return parse_json(text, source)
    if suffix == ".toml":
        return _parse_toml(text, source)
    # Imported on use, like tomllib: start-up time counts in a command-line tool.
    from capneg._readers.yaml_events import parse_yaml

    return parse_yaml(text, source)


def _guess(text: str) -> str:
    if re.match(r'\s*\{\s*"', text):
        return ".json"
    first = _FIRST_LINE.search(text)
    return ".toml" if first and _TOML_LINE.match(first[1]) else ".yaml"


def _parse_toml(text: str, source: str) -> Any:
    import tomllib

    # tomllib takes time and memory quadratic in the parts of a dotted key.
    if _DEEP_TOML_KEY.search(text):
        raise InvalidInput("is nested too deeply", source=source)
    try:
        return tomllib.loads(text, parse_float=str)
    except ValueError as error:
        raise InvalidInput(f"not valid TOML: {error}", source=source) from None
    except RecursionError:
        raise InvalidInput("is nested too deeply", source=source) from None
