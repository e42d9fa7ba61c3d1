"""An absolute URL with a host, and the entries that it is matched against."""

import ipaddress
import re
from functools import lru_cache
from typing import Final, NamedTuple
from urllib.parse import unquote

from capneg_schemas.scopes import check_pattern, escape, is_matched, normalise

_MAX_LENGTH: Final = 65_536
_DEFAULT_PORTS: Final = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}

_NAME: Final = r"[\w-]++(?:\.[\w-]++)*+"
_ORIGIN: Final = (
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*+)://"
    r"(?P<host>%s|\[[0-9A-Fa-f:.]++])(?::(?P<port>[0-9]{1,5}))?"
)
_URL: Final = re.compile(_ORIGIN % _NAME + r"(?P<path>/[^?#]*+)?(?:[?#].*)?", re.ASCII)
_ENTRY: Final = re.compile(_ORIGIN % rf"(?:\*\.)?{_NAME}" + r"(?P<path>/[^?#]*+)?", re.ASCII)
_NUMERIC_LABEL: Final = re.compile(r"(?:.*\.)?(?:[0-9]+|0x[0-9a-f]*)")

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

    def has_origin(self, other: "Url | UrlEntry") -> bool:
        if self.scheme != other.scheme or self.port != other.port:
            return False
        host = self.host
        return host == other.host or (host[0] == "*" and other.host.endswith(host[1:]))

    def admits(self, url: Url) -> bool:
        return self.has_origin(url) and is_matched((self.path,), url.path)


def parse_url(text: str) -> Url:
    if len(text) > _MAX_LENGTH or _NEVER.search(text):
        raise ValueError("has white space, a backslash or a control character, or is too long")
    if (found := _URL.fullmatch(text)) is None:
        raise ValueError("is not an absolute URL with an ASCII host and no credentials")
    path = found["path"] or "/"
    if "%" in path:
        path = _decoded(path)
    # `/a//../b` is `/a/b` to a browser, and `/b` to a server that merges slashes first.
    if "/." in path and (_DISGUISED_DOTS.search(path) or ("//" in path and "/../" in f"{path}/")):
        raise ValueError("has a path that servers resolve in different ways")
    if (normal := normalise(path)) is None:
        raise ValueError("has a path that cannot be normalised")
    return Url(*_origin(found), normal)


@lru_cache(maxsize=4096)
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
    if host[0] == "*" and _NUMERIC_LABEL.fullmatch(host):
        raise ValueError(
            f"{text!r}: `*.` stands for labels of a name, not for a part of an address"
        )
    return UrlEntry(scheme, host, port, path, (text.removesuffix(found["path"] or ""), written))


def _origin(found: re.Match[str]) -> tuple[str, str, int | None]:
    scheme, host = found["scheme"].lower(), found["host"].lower()
    if host[0] == "[":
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
