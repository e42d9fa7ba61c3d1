"""Write out a document that names a profile: the profile, less its removals, plus its own keys.

A removal that would leave its item in, as a slip or under another entry, is an error.
"""

from collections.abc import Collection, Iterable
from typing import Final, TypeVar

from msgspec.structs import replace

from capneg.engine._order import joined
from capneg.engine._report import listing
from capneg_schemas.budget import Budget, TooComplex
from capneg_schemas.documents import ACCESSES, Descriptor, Profile, Removals, Request, Requirements
from capneg_schemas.errors import InvalidInput
from capneg_schemas.names import NameSet
from capneg_schemas.policy import Policy
from capneg_schemas.scopes.algebra import Algebra, Patterns

_STEPS_FOR_REMOVALS: Final = 20_000

_Document = TypeVar("_Document", Descriptor, Request)


def expand(document: _Document, policy: Policy | None, source: str) -> _Document:
    """Raises InvalidInput if the policy lacks the profile, or the profile lacks a removal."""
    if document.profile is None:
        return document
    whole = _find(document.profile, policy, source)
    profile: Profile = _Remover(document.profile, source).apply(whole, document.remove)
    keys = sorted({*profile.options, *document.options})
    # The document's own come first, as these lists are best first.
    spoken = replace(
        document,
        profile=None,
        remove=Removals(),
        protocols=joined(document.protocols, profile.protocols),
        options={
            key: joined(document.options.get(key, ()), profile.options.get(key, ())) for key in keys
        },
        limits=dict(sorted((profile.limits | document.limits).items())),
        constraints=joined(document.constraints, profile.constraints),
    )
    if isinstance(spoken, Request):
        require = replace(spoken.require, **_capabilities(spoken.require, profile))
        return replace(spoken, require=require, forbid=joined(spoken.forbid, profile.scope.forbid))
    scope = replace(spoken.scope, forbid=joined(spoken.scope.forbid, profile.scope.forbid))
    return replace(spoken, **_capabilities(replace(spoken, scope=scope), profile))


def _capabilities(own: Descriptor | Requirements, profile: Profile) -> dict[str, object]:
    paths = {access: joined(own.scope.of(access), profile.scope.of(access)) for access in ACCESSES}
    return {
        "features": joined(own.features, profile.features),
        "tools": joined(own.tools, profile.tools),
        "skills": joined(own.skills, profile.skills),
        "scope": replace(own.scope, **paths),
    }


def _find(name: str, policy: Policy | None, source: str) -> Profile:
    if policy is None:
        problem = f"{name} can only be defined in a policy, and none is given"
    elif name in policy.profiles:
        return policy.profiles[name]
    else:
        stem = name.partition("@")[0]
        others = [other for other in policy.profiles if other.partition("@")[0] == stem]
        problem = f"the policy does not define {name}"
        problem += f"; it has {listing(others)}" if others else ""
    raise InvalidInput(problem, source=source, field="profile", code="unknown_profile")


class _Remover:
    def __init__(self, name: str, source: str) -> None:
        self._name = name
        self._source = source

    def apply(self, profile: Profile, gone: Removals) -> Profile:
        names = [entry.name for entry in profile.protocols]
        spoken = set(self._less("protocols", names, gone.protocols))
        options = {
            key: self._less(f"options.{key}", profile.options.get(key, ()), values)
            for key, values in gone.options.items()
        }
        paths = {
            access: self._less(f"scope.{access}", profile.scope.of(access), gone.scope.of(access))
            for access in ACCESSES
        }
        tools = self._less("tools", profile.tools, gone.tools)
        if covered := next(filter(NameSet(tools, qualified=True).covers, gone.tools), None):
            raise self._error("tools", f"still has a tool that covers {covered!r}; remove that too")
        for access in ACCESSES:
            self._check_gone(access, paths[access], gone.scope.of(access))
        return replace(
            profile,
            protocols=tuple(entry for entry in profile.protocols if entry.name in spoken),
            options={key: values for key, values in (profile.options | options).items() if values},
            features=self._less("features", profile.features, gone.features),
            tools=tools,
            skills=self._less("skills", profile.skills, gone.skills),
            scope=replace(profile.scope, **paths),
        )

    def _less(self, key: str, values: Collection[str], gone: Iterable[str]) -> tuple[str, ...]:
        removed = set(gone)
        if strays := removed.difference(values):
            problem = f"does not list {min(strays)!r}; it has {listing(values)}"
            if key.startswith("scope"):
                problem += ". To leave out a part of a pattern, use forbid"
            raise self._error(key, problem)
        return tuple(value for value in values if value not in removed)

    def _check_gone(self, access: str, kept: Patterns, gone: Patterns) -> None:
        """A pattern that stays may lie within what is removed, but may not take it in."""
        find = Algebra(Budget(_STEPS_FOR_REMOVALS)).find_path
        try:
            wider = tuple(p for p in kept if gone and find((p,), outside=gone))
            path = find(wider, gone) if wider else None
        except TooComplex:
            problem = f"takes more than {_STEPS_FOR_REMOVALS:,} steps to compare; use forbid"
            raise self._error(f"scope.{access}", problem) from None
        if path:
            raise self._error(
                f"scope.{access}", f"still has {path!r} by another pattern; use forbid"
            )

    def _error(self, key: str, problem: str) -> InvalidInput:
        return InvalidInput(f"{self._name} {problem}", source=self._source, field=f"remove.{key}")
