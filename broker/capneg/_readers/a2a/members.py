"""The members of a card's objects, whichever way their names are spelled."""

from typing import Any

from capneg._readers.foreign import Origin, camel_case


def members(value: object, origin: Origin) -> dict[str, Any]:
    """An object's members by their camelCase names, less the nulls. Anything else has none."""
    found: dict[str, Any] = {}
    for key, member in value.items() if isinstance(value, dict) else ():
        name = camel_case(key)
        if member is not None and found.setdefault(name, member) != member:
            raise origin.error("is stated twice, in two spellings and with two values", name[:60])
    return found


def first_of(stated: dict[str, Any], *names: str) -> Any:
    return next((stated[name] for name in names if stated.get(name)), None)
