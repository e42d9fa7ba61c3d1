"""A worker's log: one JSON object a line, in ASCII, of bounded length and with no secret.

No code logs a secret on purpose. But agents' documents and libraries' errors may hold one, so the
formatter redacts this worker's own secrets and whatever is shaped like a credential.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Final
from urllib.parse import unquote

import msgspec

from capneg_schemas.credentials import WorkerCredentials

FORMAT: Final = 1
REDACTED: Final = "[redacted]"

_ENCODER: Final = msgspec.json.Encoder(enc_hook=str)
_LONGEST_LINE: Final = 8192
_CUTS: Final = ((32, 2000), (8, 200), (2, 80), (0, 80))
"""The items to keep of a list and the characters of a text, tried in turn until a line fits."""
_LONGEST_SEARCHED: Final = 16_384
_SHORTEST_SECRET: Final = 4
_NAMES: Final = ("password", "passwd", "secret", "token", "api_key", "api-key", "apikey")
_SHAPES: Final = re.compile(
    r"eyJ[\w-]{8,}+(?:\.[\w-]*+){0,2}"  # A JWT: a grant, a proof or a NATS user.
    r"|\bS[OAU][A-Z2-7]{56}"  # A NATS seed.
    r"|-----BEGIN [A-Z ]{0,32}PRIVATE KEY(?s:.*)"
    r"|(?<=://)[^/\s]+(?=@)"
    r"|(?i:\b(?:bearer|dpop|basic) +[\w.~+/=-]{8,})"
    rf"|(?i:(?:{'|'.join(_NAMES)}|private_key)=[^\s&]+)"
)
_HINTS: Final = ("eyj", "private key", "private_key", "://", "bearer ", "dpop ", "basic ", *_NAMES)
_SEED_HINT: Final = re.compile(r"S[OAU][A-Z2-7]{56}")
_PASSWORDS: Final = re.compile(r"://[^:@]*:(.*)@|password=([^&]*)")
_SECRET_KEY: Final = re.compile(rf"(?:{'|'.join(_NAMES)}|private_key)$", re.IGNORECASE)


def start_json_logs(level: str, secrets: Iterable[str]) -> logging.Handler:
    handler, number = logging.StreamHandler(), logging.getLevelNamesMapping()[level.upper()]
    handler.setFormatter(JsonFormatter(secrets))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, number))
    logging.captureWarnings(True)
    logging.getLogger("capneg").setLevel(number)
    # It warns of each malformed `tracestate`, so an agent could fill the log.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
    return handler


def secrets_in(credentials: WorkerCredentials, environment: Mapping[str, str]) -> Iterator[str]:
    yield from (credentials.signing_key, *credentials.later_keys)
    urls = [credentials.redis_url]
    for access in (credentials.bus, credentials.store):
        yield from (access.seed, access.jwt)
        urls += access.url.split(",")
    values = [a or b for url in urls for a, b in _PASSWORDS.findall(url)]
    for name, value in environment.items():
        # The SDK quotes a header that it cannot read.
        if re.fullmatch(r"OTEL_EXPORTER_OTLP_\w*HEADERS", name):
            for header in value.split(","):
                values += (header.strip(), header.split("=", 1)[-1].strip())
    for value in values:
        yield from (value, unquote(value))


def redact(text: str) -> str:
    """Redact whatever is shaped like a credential."""
    return _SHAPES.sub(REDACTED, text)


def names_a_secret(key: str) -> bool:
    return bool(_SECRET_KEY.search(key))


class JsonFormatter(logging.Formatter):
    """A record's `facts`, given in `extra`, become members of its line."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        super().__init__()
        long_enough = {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET}
        self._secrets = sorted(long_enough, key=len, reverse=True)
        self._hints = (*_HINTS, *(json.dumps(secret)[1:-1].lower() for secret in self._secrets))

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level = record.levelname.lower()
        head = {"time": moment, "level": level, "logger": record.name, "format": FORMAT}
        body = {"message": record.getMessage(), **getattr(record, "facts", {})}
        if record.exc_info:
            body["exception"] = self.formatException(record.exc_info).splitlines()
        line = _dump(head | body)
        if len(line) <= _LONGEST_LINE and not self._may_hold_secret(line):
            return line
        body = json.loads(_dump(body))
        whole = [(_LONGEST_LINE, _LONGEST_LINE)] if len(line) <= _LONGEST_LINE else []
        for items, characters in (*whole, *_CUTS):
            cleaned = {key: self._clean(value, items, characters) for key, value in body.items()}
            line = _dump(head | cleaned)
            if len(line) <= _LONGEST_LINE:
                break
        return line

    def _may_hold_secret(self, line: str) -> bool:
        """A cheap test, which spares most lines the search of each value."""
        lowered = line.lower()
        return any(map(lowered.__contains__, self._hints)) or bool(_SEED_HINT.search(line))

    def _clean(self, value: Any, items: int, characters: int) -> Any:
        match value:
            case str():
                text = self._redact(value[:_LONGEST_SEARCHED])
                return text if len(text) <= characters else text[:characters] + "..."
            case list() | tuple():
                kept = [self._clean(each, items, characters) for each in value[:items]]
                return kept + ([f"... {len(value) - items} more"] if len(value) > items else [])
            case dict():
                members = {
                    self._clean(key, items, characters): (
                        REDACTED if names_a_secret(key) else self._clean(v, items, characters)
                    )
                    for key, v in islice(value.items(), 2 * items)
                }
                left = len(value) - 2 * items
                return members | ({"...": f"{left} more"} if left > 0 else {})
        return value

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return redact(text)


def _dump(entry: dict[str, Any]) -> str:
    try:
        line = _ENCODER.encode(entry).decode()
    except UnicodeEncodeError:
        # Half of a surrogate pair, in an error's text.
        return json.dumps(entry, separators=(",", ":"), default=str)
    return line if line.isascii() else json.dumps(json.loads(line), separators=(",", ":"))
