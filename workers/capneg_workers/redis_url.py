"""The URLs of a Redis that has several servers, for which redis-py has no form of its own.

redis[s]+sentinel://[USER:PASSWORD@]HOST[:PORT],…/MASTER[/DB][?OPTIONS]
redis[s]+cluster://[USER:PASSWORD@]HOST[:PORT],…[?OPTIONS]
"""

import re
from typing import Any, Final, NamedTuple
from urllib.parse import parse_qsl, unquote

from capneg_schemas.errors import InvalidInput

_URL: Final = re.compile(
    r"redis(?P<tls>s?)\+(?P<kind>sentinel|cluster)://"
    r"((?P<username>[^:@/?]*)(:(?P<password>[^/?]*))?@)?"
    r"(?P<hosts>[^/?@]+)(/((?P<master>[^/?@]+)(/(?P<db>[0-9]{1,4}))?)?)?(\?(?P<query>.*))?"
)
_HOST: Final = re.compile(r"([\w.-]+|\[[\da-fA-F:]+])(?::([0-9]{1,5}))?")
_FORMS: Final = {
    "sentinel": "redis+sentinel://host:26379,host:26379/MASTER",
    "cluster": "redis+cluster://host:6379,host:6379",
}
_PORTS: Final = {"sentinel": 26379, "cluster": 6379}
_TLS_OPTIONS: Final = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS: Final = ("sentinel_username", "sentinel_password")

Options = dict[str, Any]


class Group(NamedTuple):
    hosts: list[tuple[str, int]]
    master: str | None
    """The name that the sentinels know it by. None for a cluster."""
    options: Options
    sentinel_options: Options


def read_group(url: str) -> Group | None:
    """None for any other kind of URL."""
    kind = url.partition("://")[0].partition("+")[2]
    if kind not in _FORMS:
        return None
    found = _URL.fullmatch(url)
    hosts = [_HOST.fullmatch(host) for host in found["hosts"].split(",")] if found else []
    addresses = [(host[1].strip("[]"), int(host[2] or _PORTS[kind])) for host in hosts if host]
    if (
        not found
        or len(addresses) < len(hosts)
        or not all(0 < port < 65536 for _, port in addresses)
        or bool(found["master"]) != (kind == "sentinel")
    ):
        raise InvalidInput(f"is not a URL such as {_FORMS[kind]}", field="redis_url")
    # A plus sign in a password is no space.
    query = dict(parse_qsl((found["query"] or "").replace("+", "%2B"), keep_blank_values=True))
    known = _TLS_OPTIONS * bool(found["tls"]) + _SENTINEL_OPTIONS * (kind == "sentinel")
    if not query.keys() <= set(known):
        # It is not named: it may be the tail of a password.
        problem = f"has an unknown option; this kind of URL takes {', '.join(known) or 'none'}"
        raise InvalidInput(problem, field="redis_url")
    tls: Options = {name: query[name] for name in _TLS_OPTIONS if name in query}
    tls["ssl"] = bool(found["tls"])
    login: Options = {name: unquote(found[name] or "") or None for name in ("username", "password")}
    return Group(
        addresses,
        found["master"] and unquote(found["master"]),
        tls | login | {"db": int(found["db"] or 0)},
        tls | {name: query.get(f"sentinel_{name}") for name in login},
    )


def for_display(url: str) -> str:
    """Without its passwords."""
    place, _, query = url.partition("?")
    # With an "@" after the "?", either could be part of a password.
    return re.sub(r"//.*", "//…", place) if "@" in query else re.sub(r"//.*@", "//", place)
