"""The policies that have been in force, and how two policies differ."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, Literal

import yaml
from msgspec import Struct

from capneg._readers import read_document
from capneg_ops.audit.changes import kept_policy, recorded_changes
from capneg_ops.audit.keys import AuditKeys
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import Canonical, plain
from capneg_schemas.errors import InvalidInput
from capneg_workers import Registry, Store


class _Dumper(yaml.SafeDumper):
    """It also quotes text that is a number only to our reader, such as `1e3` and `09`."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d][-+.\d_eE]*$"), None)


class FieldChange(Struct, frozen=True):
    """`before` or `after` is None where the field is not given."""

    field: str
    before: Any
    after: Any


class Difference(Struct, frozen=True):
    kind: Literal["rule", "profile"]
    name: str
    change: Literal["added", "removed", "changed", "moved"]
    fields: list[FieldChange]


async def stored_policy(store: Store, keys: AuditKeys, prefix: str | None) -> Canonical[Policy]:
    """The one in force, or the one whose digest begins so."""
    registry = Registry(store)
    if prefix is None:
        return await registry.policy()
    in_force = await registry.policy() if await registry.has_policy() else None
    names = {change.entry.policy async for change in recorded_changes(store, keys)}
    names.add(in_force.digest if in_force else None)
    found = [name for name in names if name and name.startswith(prefix)]
    if len(found) > 1:
        raise InvalidInput(f"several policies have a digest that begins {prefix}", code="usage")
    if in_force and found == [in_force.digest]:
        return in_force
    if found and (data := await kept_policy(store, found[0])):
        return read_document(data, Policy, found[0])
    problem = f"no recorded policy has the digest {prefix}; see `capneg policy history`"
    raise InvalidInput(problem, code="not_found")


def as_yaml(policy: Policy) -> str:
    """With escapes for all but ASCII, it reads back the same whatever the terminal's encoding."""
    fields: dict[str, Any] = {"rules": []} | plain(policy)
    return yaml.dump(fields, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=100)


def differences(before: Policy, after: Policy) -> Iterator[Difference]:
    old, new = ({rule.name: plain(rule) for rule in each.rules} for each in (before, after))
    yield from _by_name("rule", old, new)
    yield from (Difference("rule", name, "moved", []) for name in _moved(old, new))
    old, new = (plain(each.profiles) for each in (before, after))
    yield from _by_name("profile", old, new)


def _by_name(
    kind: Literal["rule", "profile"], old: dict[str, Any], new: dict[str, Any]
) -> Iterator[Difference]:
    for name in old | new:
        fields = [f for f in _fields(old.get(name, {}), new.get(name, {})) if f.field != "name"]
        if name not in old:
            yield Difference(kind, name, "added", fields)
        elif name not in new:
            yield Difference(kind, name, "removed", fields)
        elif fields:
            yield Difference(kind, name, "changed", fields)


def _fields(old: dict[str, Any], new: dict[str, Any], path: str = "") -> Iterator[FieldChange]:
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _fields(before, after, f"{path}{key}.")
        elif (before, type(before)) != (after, type(after)):
            yield FieldChange(path + key, before, after)


def _moved(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The rules that are out of step with the others."""
    first, second = [name for name in old if name in new], [name for name in new if name in old]
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    kept = {name for block in blocks for name in first[block.a : block.a + block.size]}
    return [name for name in second if name not in kept]
