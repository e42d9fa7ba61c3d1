"""What a statement says about paths, as entries of a path map.

Only a statement of whoever runs the gateway may be given here. A grant does not tell who stated a
rule, and a requester must not open a forbidden file by restricting an argument to its name.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from capneg._paths import TEXTS, Argument, Entry, Schema, guessed_entry
from capneg._tools import fields_of, objects_of
from capneg._upstream import Message
from capneg_schemas.documents import ArgumentRule, Statement


def ruled_entry(tool: str, statement: Statement, given: Sequence[Message], schema: Schema) -> Entry:
    """`given` has the call's arguments, or the objects in one of them."""
    guesses = guessed_entry(tool, schema, is_local=True)
    entry: Entry = {}
    for name, rule in statement.items():
        if isinstance(rule, str):
            continue
        values, guess = [each.get(name) for each in given], guesses.get(name)
        accesses = {part.path for part in rule.parts}
        shape = {"is_list": any(isinstance(each, list) for each in values), "optional": True}
        is_path = guess is not None and not guess.text
        if fields := fields_of(rule):
            inner = objects_of(schema, name)
            if found := ruled_entry(tool, fields, objects_among(values), inner):
                entry[name] = Argument(fields=found, optional=True)
        elif accesses != {None}:
            read, write = "read" in accesses, "write" in accesses
            tree = Argument(read="tree" if read else None, write="tree" if write else None)
            entry[name] = replace(tree, **shape)
        elif guess and is_path and any(map(_choices, rule.parts)):
            entry[name] = replace(guess, relative_to=None, **shape)
        elif not is_path and any(map(_is_confined, rule.parts)):
            entry[name] = TEXTS["no-path"]
    return entry


def objects_among(values: Sequence[object]) -> list[Message]:
    items = (item for each in values for item in (each if isinstance(each, list) else [each]))
    return [item for item in items if isinstance(item, dict)]


def _choices(rule: ArgumentRule) -> Sequence[object]:
    return rule.one_of or (rule.like if rule.like and "*" not in "".join(rule.like) else ())


def _is_confined(rule: ArgumentRule) -> bool:
    """To values that leave no room for a command or a query, which could name any file."""
    if rule.url and all(each.lower().startswith(("http:", "https:")) for each in rule.url):
        return True
    return bool(_choices(rule) or rule.email)
