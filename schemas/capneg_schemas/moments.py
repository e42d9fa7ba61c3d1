"""Points in time as documents state them and as findings show them. Inside, Unix seconds."""

import re
from datetime import UTC, datetime
from typing import Final

from capneg_schemas.scalars import to_text

LAST: Final = 253_402_300_799
"""The end of the year 9999."""

_EARLIEST_NUMBER: Final = 100_000_000
_DATE: Final = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME: Final = r"[Tt ][0-9:.]{5,18} ?([Zz]|[+-][0-9:]{2,5})"


def to_seconds(value: object) -> int:
    text = to_text(value)
    # A smaller number is a year or a date without its dashes, and not a time in 1970.
    if re.fullmatch("[0-9]{1,12}", text) and _EARLIEST_NUMBER <= int(text) <= LAST:
        return int(text)
    if re.fullmatch(f"{_DATE}({_TIME})?", text):
        zoned = text.upper() if len(text) > len("2027-06-30") else f"{text}T00:00Z"
        try:
            seconds = int(datetime.fromisoformat(zoned).timestamp())
        except ValueError as error:
            raise ValueError(f"{text!r} is not a date: {error}") from None
        return min(max(seconds, _EARLIEST_NUMBER), LAST)
    raise ValueError(
        f"{text!r} is not a date such as 2027-06-30, a time with its zone such as "
        "2027-06-30T12:00:00Z, or Unix seconds"
    )


def spell(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}".removesuffix("T00:00:00Z")
