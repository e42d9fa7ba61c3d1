"""Tell which parts of a server's entry may be secret, and show it without them."""

import io
import json
import logging
import os
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Final

from dotenv import dotenv_values

from capneg._messages import printable
from capneg._readers import read_text

HIDDEN: Final = "***"

_log = logging.getLogger(__name__)

_SECRET_NAME: Final = r"(?i:token|secret|passw|pwd|key|auth|credential|cookie|header|\bpat\b|dsn)"
_PLAIN_HEADER: Final = re.compile(
    r"accept(-\w+)?|content-type|user-agent|x-mcp-(toolsets|tools|readonly)|.*-version",
    re.IGNORECASE,
)
_ONLY_VARIABLES: Final = re.compile(r"((?i:bearer|basic|token) )?([\s:]*\$\{[^}]+})+")
_WITH_DEFAULT: Final = re.compile(r"(\$\{\w+:-)(?!\.?})[^}]+")
_USER_AND_PASSWORD: Final = r"[^\s/:]*:(?!\d+/)\S+"
_TOKEN: Final = r"\b(?:sk|pk|gh[pousr]|github_pat|glpat|xox\w)[-_][\w-]{6,}"
_URL: Final = re.compile(r"(://[^/\s]*)(/[^\s?#]*)")
_KEY_IN_PATH: Final = re.compile(r"(?<=/)(?=[^/]*(?:\d|[a-z][A-Z]))[\w.~=+%-]{16,}(?![^/])")
_NAMED_VALUE: Final = re.compile(
    r"(?:([\w-]+)[\"']?\s*[=:]\s*|(?:^|\s)(-[\w-]+) +)(?=[\"']?([^\s\"'&;]+))"
)
# These three are for a name's words, in lower case and joined by `_`.
_OF_A_SECRET: Final = re.compile(
    r"(token|secret|passw(or)?d|passphrase|key|credential|cookie|dsn|(?<![a-z])(pat|pwd?|pass))s?"
    r"(id|base|value|json)?(_|$)|auth(orization)?(_(value|json|header|\d+))?$"
)
_ABOUT_A_SECRET: Final = re.compile(
    r"_(file|path|dir|ur[il]|endpoint|host|port|domain|region|name|user(name)?|type|mode|method"
    r"|provider|format|algorithm|prefix|scope|limit|budget|count|size|length|ttl|timeout|expiry"
    r"|seconds|enabled)s?$"
)
_OF_NO_SECRET: Final = re.compile(
    r"(?<![a-z])((project|issue|space|team|board|partition|sort|primary|cache|public)_keys?"
    r"|(max|min|num)(_[a-z]+)?_tokens)(?![a-z])"
)
_OF_AN_ID: Final = re.compile(r"(?i)(?!.*session).*_(ids?|sha|commit|revision)")
_NO_SECRET: Final = re.compile(
    r"(?i)true|false|none|null|yes|no|on|off|auto|oauth2?|oidc|sso|basic|bearer|token|api[-_]?key"
    r"|\d{0,3}|([~.]{0,2}/|--).*"
)
_VARIABLE: Final = re.compile(r"((?i:bearer|basic|token) )?(\$\{[^}]+}|\$[A-Z_]+\b|\$\(.*\))")
_IN_TEXT: Final = (
    rf"(://)(?:{_USER_AND_PASSWORD}|[^/\s]*)(?=@)",
    r"([?&#][^=&\s]+=)(?!\$\{)[^&\s]+",
    rf"({_SECRET_NAME}[\w-]*[\"']?[=:] *)(?!\$\{{)\S.*",
    rf"((?:^|\s)-[\w-]*{_SECRET_NAME}[\w-]* +|(?i:bearer) +)(?!\$\{{)\S+",
    r"(^[A-Z][A-Z\d_]*=)(?!\$\{).+",
    rf"(){_TOKEN}",
    # A long run of letters and digits, as in a key that is part of a URL.
    r"()(?<![^\W_])(?=[A-Za-z]*\d)[A-Za-z\d]{20,}[\w=+-]*",
)


def is_secret_header(name: str, value: str) -> bool:
    """Whether it is unfit for a file that is committed."""
    is_filled_in_later = _ONLY_VARIABLES.fullmatch(value) and not _WITH_DEFAULT.search(value)
    return not (is_filled_in_later or _PLAIN_HEADER.fullmatch(name))


def has_secret(text: str) -> bool:
    """Whether it plainly holds one. What is hidden from view is more: all that might be one."""
    text = _VARIABLE.sub("", re.sub(r"\$\{\w+:-([^}]*)}", r"\1", text))
    values = (value for *names, value in _NAMED_VALUE.findall(text) if _names_secret(*names))
    return bool(
        re.search(rf"://{_USER_AND_PASSWORD}@|{_TOKEN}|(?i:bearer) \S|PRIVATE KEY", text)
        or any(_KEY_IN_PATH.search(path) for _, path in re.findall(f"https?{_URL.pattern}", text))
        or not all(map(_NO_SECRET.fullmatch, values))
    )


def is_secret_variable(name: str, value: object) -> bool:
    is_random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d+_=]{24,}", str(value))
    return isinstance(value, str) and bool(
        (is_random and not _OF_AN_ID.fullmatch(name)) or has_secret(f"{name}={value}")
    )


def entry_has_secret(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    env, headers, oauth, auth = (
        each if isinstance(each := entry.get(key), dict) else {}
        for key in ("env", "headers", "oauth", "auth")
    )
    words = entry["args"] if isinstance(entry.get("args"), list) else []
    addresses = (entry.get(key) or "" for key in ("url", "serverUrl", "command"))
    return (
        any(is_secret_variable(*each) for part in (env, oauth, auth) for each in part.items())
        or any(is_secret_header(name, str(value)) for name, value in headers.items())
        or any(has_secret(str(each)) for each in (*addresses, *words))
        or any(has_secret(f"{a} {b}") for a, b in pairwise(words) if str(a).startswith("-"))
    )


def read_variables(path: str | os.PathLike[str]) -> dict[str, str]:
    found = dotenv_values(stream=io.StringIO(read_text(path)[0]), interpolate=False)
    return {name: value or "" for name, value in found.items()}


def load_variables(path: str | os.PathLike[str]) -> None:
    """Into the environment. A value that is there wins, as the entry may have a newer token."""
    for name, value in read_variables(path).items():
        if not os.environ.get(name):
            os.environ[name] = value
        elif os.environ[name] != value:
            _log.warning("%s is set, so its value in %s is not used", printable(name), path)


def as_variables(variables: dict[str, str]) -> str:
    """What `read_variables` reads."""
    return "".join(f"{k}={json.dumps(v, ensure_ascii=False)}\n" for k, v in variables.items())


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
    return _URL.sub(lambda url: url[1] + _KEY_IN_PATH.sub(HIDDEN, url[2]), text)


def secrets_among(words: list[str], values: Iterable[str]) -> set[str]:
    """What a failing server may repeat, of its arguments and its variables or headers."""
    hidden = (word for word, shown in zip(words, _shown_words(words), strict=True) if word != shown)
    parts = (part for each in (*hidden, *values) for part in (each, re.split("[ =]", each)[-1]))
    return {part for part in parts if len(part) > 3}


def _names_secret(*names: str) -> bool:
    words = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", " ".join(names))).lower()
    return bool(
        _OF_A_SECRET.search(_OF_NO_SECRET.sub("", words)) and not _ABOUT_A_SECRET.search(words)
    )


def _shown_value(value: str) -> str:
    return HIDDEN if value and is_secret_header("", value) else value


def _shown_words(words: list[str]) -> list[str]:
    flag = re.compile(rf"-[\w-]*{_SECRET_NAME}[\w-]*(?<!-file)|-[Hkpt]")
    return [
        _shown_value(word) if flag.fullmatch(before) and word[:1] != "-" else shown_text(word)
        for before, word in zip(["", *words], words, strict=False)
    ]
