"""The kinds of value that documents are made of, each with its checks and its JSON Schema."""

import re
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Annotated, Final, Literal

from msgspec import Meta

from capneg_schemas.documents.conversion import Check, Lines, Prepare, Weigh, convert, to_text
from capneg_schemas.documents.names import (
    AGENT_NAME,
    check_agent_name,
    check_literal,
    check_tool,
    is_agent_name,
    parse_term,
    rank,
)
from capneg_schemas.scopes import check_pattern, expanded_size

LAST_MOMENT: Final = 253_402_300_799
"""The end of the year 9999."""

_EARLIEST_NUMBER: Final = 100_000_000
_DATE: Final = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME: Final = r"[Tt ][0-9:.]{5,18} ?([Zz]|[+-][0-9:]{2,5})"

MAX_DURATION: Final = 365 * 86400
LEAST_SIZE: Final = 1 << 20
_LARGEST_SIZE: Final = 1 << 50
ALSO: Final = "x-also"
"""Names a second JSON type that a value may be written as, for the schema generator."""

_UNITS: Final = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PROFILE: Final = r"[a-z0-9][a-z0-9_.-]*@[0-9]+(\.[0-9]+)*"
_SIZE: Final = r"([0-9]{1,16}(?:\.[0-9]{1,6})?) ?(?:([MGT])(i?)B)?"
_DURATION: Final = r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?([smhd]?)"


def _to_moment(value: object) -> int:
    text = to_text(value)
    # A smaller number is a year or a date without its dashes, and not a time in 1970.
    if re.fullmatch("[0-9]{1,12}", text) and _EARLIEST_NUMBER <= int(text) <= LAST_MOMENT:
        return int(text)
    if re.fullmatch(f"{_DATE}({_TIME})?", text):
        zoned = text.upper() if len(text) > len("2027-06-30") else f"{text}T00:00Z"
        try:
            seconds = int(datetime.fromisoformat(zoned).timestamp())
        except ValueError as error:
            raise ValueError(f"{text!r} is not a date: {error}") from None
        return min(max(seconds, _EARLIEST_NUMBER), LAST_MOMENT)
    raise ValueError(
        f"{text!r} is not a date such as 2027-06-30, a time with its zone such as "
        "2027-06-30T12:00:00Z, or Unix seconds"
    )


def format_moment(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}".removesuffix("T00:00:00Z")


def _seconds(value: object) -> int:
    if value is None or isinstance(value, bool | list | dict):
        raise ValueError("expected a duration such as 90, 90s, 15m or 1h")
    text = to_text(value)
    found = re.fullmatch(_DURATION, text)
    if found is None:
        raise ValueError(f"{text!r} is not a duration such as 90, 90s, 15m or 1h")
    seconds = round(float(found[1]) * _UNITS[found[2]], 6)
    if not (1 <= seconds <= MAX_DURATION and seconds.is_integer()):
        raise ValueError(f"{text!r} is not a whole number of seconds between 1s and 365d")
    return int(seconds)


def _bytes(value: object) -> int:
    is_scalar = not (value is None or isinstance(value, bool | list | dict))
    if not (is_scalar and (found := re.fullmatch(_SIZE, to_text(value)))):
        raise ValueError("expected a size such as 500MiB, 20GB or 1TiB")
    power = "MGT".index(found[2]) + 2 if found[2] else 0
    size: int = round(float(found[1]) * (1024 if found[3] else 1000) ** power)
    if not LEAST_SIZE <= size <= _LARGEST_SIZE:
        raise ValueError(f"{found[0]!r} is not between 1MiB and 1024TiB")
    return size


def _not_empty(values: Collection[object] | None) -> None:
    if not values:
        raise ValueError("lists nothing; name at least one value, or leave the key out")


def _check_option_key(key: str) -> None:
    if "=" in key:
        raise ValueError(f"{key!r} has a '=', which a constraint could not name")


def _check_profile_name(name: str) -> None:
    if not re.fullmatch(_PROFILE, name):
        raise ValueError(f"{name!r} is not a profile's name and version, such as coder@2")


NOT_EMPTY: Final = Check(_not_empty)

Access = Literal["read", "write"]
ACCESSES: Final[tuple[Access, ...]] = ("read", "write")

AgentName = Annotated[str, Meta(pattern=f"^{AGENT_NAME}$"), Check(check_agent_name)]
ProfileName = Annotated[str, Meta(pattern=f"^{_PROFILE}$"), Check(_check_profile_name)]
Exact = Annotated[str, Check(check_literal)]
Tool = Annotated[Exact, Check(check_tool)]
ToolPattern = Annotated[str, Check(check_tool)]
TermText = Annotated[str, Meta(pattern="^(feature|option|protocol):"), Check(parse_term)]
PathPattern = Annotated[str, Weigh(expanded_size), Check(check_pattern)]
Label = Annotated[str, Meta(extra_json_schema={ALSO: "number"})]
Pin = Annotated[
    str,
    Meta(
        description="A digest, or several: a list, or one to a line.",
        extra_json_schema={ALSO: "array"},
    ),
    Lines(),
]
Version = Annotated[Label, Check(rank)]
Duration = Annotated[
    int,
    Meta(
        ge=1,
        le=MAX_DURATION,
        description="Seconds, or text such as 90s, 15m or 1h.",
        extra_json_schema={ALSO: "string", "pattern": f"^{_DURATION}$"},
    ),
    Prepare(_seconds),
]
Size = Annotated[
    int,
    Meta(
        ge=LEAST_SIZE,
        le=_LARGEST_SIZE,
        description="Bytes, or text such as 500MiB, 20GB or 1TiB.",
        extra_json_schema={ALSO: "string", "pattern": f"^{_SIZE}$"},
    ),
    Prepare(_bytes),
]
Moment = Annotated[
    int,
    Meta(
        ge=0,
        le=LAST_MOMENT,
        description="Unix seconds, a date (its start in UTC), or a time with its zone.",
        extra_json_schema={ALSO: "string"},
    ),
    Prepare(_to_moment),
]
OptionKey = Annotated[Exact, Check(_check_option_key)]
Options = dict[OptionKey, Annotated[tuple[Annotated[Label, Check(check_literal)], ...], NOT_EMPTY]]
Limits = dict[Exact, int | float]
Labels = dict[Exact, Label]


def agent_name(value: object, source: str) -> str:
    """Raises InvalidInput unless the value can be an agent's name, and so one subject token."""
    if type(value) is str and is_agent_name(value):
        return value
    return convert(value, AgentName, source)
