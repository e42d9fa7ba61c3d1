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
from typing import Final
from urllib.parse import unquote

import msgspec
from msgspec import Raw

from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.memo import Memo

FORMAT: Final = 1
REDACTED: Final = "[redacted]"

_ENCODER: Final = msgspec.json.Encoder(enc_hook=str)
_ONE_LEVEL: Final = msgspec.json.Decoder(dict[str, Raw] | list[Raw] | str | float | bool | None)
_MEMO_BYTES: Final = 2 << 20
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
_HINTS: Final = (
    *("eyj", "private key", "@", "=", "bearer ", "dpop ", "basic "),
    *('password":', 'passwd":', 'secret":', 'token":', 'key":'),
)
"""JSON in lower case has one of these if it has one of the shapes but a seed, or a secret key."""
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
        self._hints = (*_HINTS, *(_encode(each)[1:-1].decode().lower() for each in self._secrets))
        self._cleaned: Memo[bytes, Raw] = Memo(_MEMO_BYTES)

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level = record.levelname.lower()
        head = {"time": moment, "level": level, "logger": record.name, "format": FORMAT}
        body = {"message": record.getMessage(), **getattr(record, "facts", {})}
        if record.exc_info:
            body["exception"] = self.formatException(record.exc_info).splitlines()
        documents = {name: bytes(value) for name, value in body.items() if type(value) is Raw}
        others = _encode(body | dict.fromkeys(documents))
        if len(others) + sum(map(len, documents.values())) <= _LONGEST_LINE:
            facts = _ONE_LEVEL.decode(self._clean(others, _LONGEST_LINE, _LONGEST_LINE))
            for name, document in documents.items():
                facts[name] = self._cleaned.get(document) or self._clean_document(document)
            if len(line := _line(head | facts)) <= _LONGEST_LINE:
                return line
        for cut in _CUTS:
            line = _line(head | {k: self._clean(_encode(v), *cut) for k, v in body.items()})
            if len(line) <= _LONGEST_LINE:
                break
        return line

    def _clean_document(self, document: bytes) -> Raw:
        """Most are those of an earlier line."""
        cleaned = self._clean(document, _LONGEST_LINE, _LONGEST_LINE)
        return self._cleaned.keep(document, cleaned, 2 * len(document))

    def _clean(self, value: bytes | Raw, items: int, characters: int) -> Raw:
        """Redact and cut JSON. It descends only into what is too long or may hold a secret."""
        data = bytes(value)
        if len(data) <= items and not self._may_hold_secret(data.decode()):
            return Raw(data)
        cleaned: object
        match _ONE_LEVEL.decode(data):
            case str(text):
                cleaned = self._clean_text(text, characters)
            case list(values):
                kept = [self._clean(each, items, characters) for each in values[:items]]
                cleaned = kept + ([f"... {len(values) - items} more"] if values[items:] else [])
            case dict(members):
                left = len(members) - 2 * items
                cleaned = {
                    self._clean_text(key, characters): (
                        REDACTED if names_a_secret(key) else self._clean(each, items, characters)
                    )
                    for key, each in islice(members.items(), 2 * items)
                } | ({"...": f"{left} more"} if left > 0 else {})
            case _:
                return Raw(data)
        return Raw(_encode(cleaned))

    def _may_hold_secret(self, text: str) -> bool:
        lowered = text.lower()
        return bool([hint for hint in self._hints if hint in lowered] or _SEED_HINT.search(text))

    def _clean_text(self, text: str, characters: int) -> str:
        text = text[:_LONGEST_SEARCHED]
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        text = redact(text)
        return text if len(text) <= characters else text[:characters] + "..."


def _encode(value: object) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:
        # Half of a surrogate pair, in an error's text.
        return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace")


def _line(entry: Mapping[str, object]) -> str:
    line = _ENCODER.encode(entry).decode()
    return line if line.isascii() else json.dumps(json.loads(line), separators=(",", ":"))
