"""An absolute URL with a host, and the entries that it is matched against."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Final, NamedTuple
from urllib.parse import unquote

from capneg_schemas.scopes import check_pattern, escape, expanded_size, normalise

_MAX_LENGTH: Final = 65_536
_MAX_HOST_LENGTH: Final = 253
_DEFAULT_PORTS: Final = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}

_NAME: Final = r"[\w-]++(?:\.[\w-]++)*+"
_ORIGIN: Final = (
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*+)://"
    r"(?P<host>%s|\[[0-9A-Fa-f:.]++])(?::(?P<port>[0-9]{1,5}))?"
)
_URL: Final = re.compile(_ORIGIN % _NAME + r"(?P<path>/[^?#]*+)?(?:[?#].*)?", re.ASCII)
_ENTRY: Final = re.compile(_ORIGIN % rf"(?:\*\.)?{_NAME}" + r"(?P<path>/[^?#]*+)?", re.ASCII)
_NUMERIC_LABEL: Final = re.compile(r"[0-9]+|0x[0-9a-f]*")
_NOT_PLAIN: Final = re.compile(r"[^\w/.-]", re.ASCII)

_NEVER: Final = re.compile(r"[\s\\\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# A dot, a slash, a backslash or a control, also when encoded again, or in the way of IIS.
_ENCODED: Final = re.compile(r"%(?:25)*+(?:2[ef]|5c|[01][0-9a-f]|7f|u[0-9a-f]{4})", re.IGNORECASE)
# Tomcat reads `..;x` as `..`, and Windows `.. `.
_DISGUISED_DOTS: Final = re.compile(r"/\.\.?[; ]")


class Url(NamedTuple):
    scheme: str
    host: str
    port: int | None
    path: str
    """Decoded and normalised, as scope patterns read it."""


class UrlEntry(NamedTuple):
    scheme: str
    host: str
    """It may start with `*.`."""
    port: int | None
    path: str
    """A scope pattern."""
    written: tuple[str, str]
    """The origin and the path as they were typed."""
    head: str
    """What every path that it matches starts with."""
    size: int
    """Of the path, with its braces expanded."""


class UrlSet:
    def __init__(self, entries: Iterable[str]) -> None:
        self._by_origin: dict[tuple[str, str, int | None], list[UrlEntry]] = {}
        for entry in map(url_entry, entries):
            self._by_origin.setdefault(entry[:3], []).append(entry)
        self._wildcard_lengths = sorted({len(h) - 1 for _, h, _ in self._by_origin if h[0] == "*"})

    def at(self, origin: Url | UrlEntry) -> list[UrlEntry]:
        """The entries whose scheme, host and port take in all of the origin."""
        scheme, host, port = origin[:3]
        found = [] if host[0] == "*" else [*self._by_origin.get((scheme, host, port), ())]
        for length in self._wildcard_lengths:
            if length < len(host) and host[-length] == ".":
                found += self._by_origin.get((scheme, f"*{host[-length:]}", port), ())
        return found


def parse_url(text: str) -> Url:
    if len(text) > _MAX_LENGTH or _NEVER.search(text):
        raise ValueError("has white space, a backslash or a control character, or is too long")
    if (found := _URL.fullmatch(text)) is None:
        raise ValueError("is not an absolute URL with an ASCII host and no credentials")
    path = found["path"] or "/"
    if "%" in path:
        path = _decoded(path)
    # `/a//../b` is `/a/b` to a browser, and `/b` to a server that merges slashes first.
    is_ambiguous = "//" in path and (path.startswith("//") or "/../" in f"{path}/")
    if is_ambiguous or _DISGUISED_DOTS.search(path):
        raise ValueError("has a path that servers resolve in different ways")
    if (normal := normalise(path)) is None:
        raise ValueError("has a path that cannot be normalised")
    return Url(*_origin(found), normal)


def url_entry(text: str) -> UrlEntry:
    if _NEVER.search(text) or (found := _ENTRY.fullmatch(text)) is None:
        raise ValueError(
            f"{text!r} is not SCHEME://HOST[:PORT]/PATH, as in https://*.example.com/docs/**; "
            "it has no credentials, query or white space, and its host is in ASCII (punycode)"
        )
    written = found["path"] or "/"
    try:
        scheme, host, port = _origin(found)
        _decoded(written)
        path = re.sub(r"(?:%[0-9A-Fa-f]{2})+", lambda run: escape(_decoded(run[0])), written)
        check_pattern(path)
    except ValueError as error:
        raise ValueError(f"{text!r}: {error}") from None
    # Less the last character: `/a/**` matches `/a`, and an accent may follow it.
    head = _NOT_PLAIN.split(path, maxsplit=1)[0][:-1]
    origin = text.removesuffix(found["path"] or "")
    return UrlEntry(scheme, host, port, path, (origin, written), head, expanded_size(path))


def _origin(found: re.Match[str]) -> tuple[str, str, int | None]:
    scheme, host = found["scheme"].lower(), found["host"].lower()
    if len(host) > _MAX_HOST_LENGTH:
        raise ValueError(f"has a host of more than {_MAX_HOST_LENGTH} characters")
    # To a browser `127.1`, `0x7f.0.0.1` and `0177.0.0.1` are all 127.0.0.1, and to others names.
    if _NUMERIC_LABEL.fullmatch(host.rpartition(".")[2]):
        try:
            ipaddress.IPv4Address(host)
        except ValueError:
            raise ValueError("has a host that ends in a number and is no IPv4 address") from None
    elif host[0] == "[":
        try:
            host = f"[{ipaddress.IPv6Address(host[1:-1])}]"
        except ValueError:
            raise ValueError("has a malformed IPv6 address") from None
    port = int(found["port"]) if found["port"] else _DEFAULT_PORTS.get(scheme)
    if port is not None and not 0 < port < 1 << 16:
        raise ValueError("has a port that is not from 1 to 65535")
    return scheme, host, port


def _decoded(path: str) -> str:
    try:
        decoded = unquote(path, errors="strict")
    except UnicodeError:
        raise ValueError("has a path whose escapes are not UTF-8") from None
    if _ENCODED.search(path) or _ENCODED.search(decoded):
        raise ValueError("has an encoded dot, slash, backslash or control character in its path")
    return decoded
