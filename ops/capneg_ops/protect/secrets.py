"""Tell which parts of a server's entry may be secret, and show it without them."""

import json
import re
from collections.abc import Iterable
from typing import Any, Final

from capneg._messages import printable

HIDDEN: Final = "***"

_SECRET_NAME: Final = r"(?i:token|secret|passw|pwd|key|auth|credential|cookie|header|\bpat\b|dsn)"
_PLAIN_HEADER: Final = re.compile(
    r"accept(-\w+)?|content-type|user-agent|x-mcp-(toolsets|tools|readonly)|.*-version",
    re.IGNORECASE,
)
_ONLY_VARIABLES: Final = re.compile(r"((?i:bearer|basic|token) )?([\s:]*\$\{[^}]+})+")
_WITH_DEFAULT: Final = re.compile(r"(\$\{\w+:-)(?!\.?})[^}]+")
_IN_TEXT: Final = (
    r"(://)[^/\s]*(?=@)",
    r"([?&#][^=&\s]+=)(?!\$\{)[^&\s]+",
    rf"({_SECRET_NAME}[\w-]*[\"']?[=:] *)(?!\$\{{)\S.*",
    rf"((?:^|\s)-[\w-]*{_SECRET_NAME}[\w-]* +|(?i:bearer) +)(?!\$\{{)\S+",
    r"(^[A-Z][A-Z\d_]*=)(?!\$\{).+",
    r"()\b(?:sk|pk|gh[pousr]|github_pat|glpat|xox\w)[-_][\w-]{6,}",
    # A long run of letters and digits, as in a key that is part of a URL.
    r"()(?<![^\W_])(?=[A-Za-z]*\d)[A-Za-z\d]{20,}[\w=+-]*",
)


def is_secret_header(name: str, value: str) -> bool:
    """Whether it is unfit for a file that is committed."""
    is_filled_in_later = _ONLY_VARIABLES.fullmatch(value) and not _WITH_DEFAULT.search(value)
    return not (is_filled_in_later or _PLAIN_HEADER.fullmatch(name))


def shown_entry(entry: dict[str, Any]) -> list[str]:
    """A line for each member that says how the server is reached. Comments are left out too."""
    shown: dict[str, Any] = {}
    for key, value in entry.items():
        if key in ("env", "headers") and isinstance(value, dict):
            shown[key] = {name: _shown_value(str(each)) for name, each in value.items()}
        elif key == "args" and isinstance(value, list):
            shown[key] = _shown_words(list(map(str, value)))
        elif key in ("type", "command", "url"):
            shown[key] = shown_text(str(value))
    return [
        printable(f'"{key}": {json.dumps(value, ensure_ascii=False)}')
        for key, value in shown.items()
    ]


def shown_text(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for pattern in (_WITH_DEFAULT.pattern, *_IN_TEXT):
        text = re.sub(pattern, rf"\1{HIDDEN}", text)
    return text


def secrets_among(words: list[str], values: Iterable[str]) -> set[str]:
    """What a failing server may repeat, of its arguments and its variables or headers."""
    hidden = (word for word, shown in zip(words, _shown_words(words), strict=True) if word != shown)
    parts = (part for each in (*hidden, *values) for part in (each, re.split("[ =]", each)[-1]))
    return {part for part in parts if len(part) > 3}


def _shown_value(value: str) -> str:
    return HIDDEN if is_secret_header("", value) else value


def _shown_words(words: list[str]) -> list[str]:
    flag = re.compile(rf"-[\w-]*{_SECRET_NAME}[\w-]*(?<!-file)|-[Hkpt]")
    return [
        _shown_value(word) if flag.fullmatch(before) and word[:1] != "-" else shown_text(word)
        for before, word in zip(["", *words], words, strict=False)
    ]
