"""Paths: granted = (asked ∩ offered ∩ allowed) less forbidden, exactly."""

from collections.abc import Iterator
from functools import partial
from typing import Final, Literal

from capneg.engine._findings import Reason, asked
from capneg.engine._parts import fingerprint_of, remembered
from capneg.engine._rules import Rules, denial
from capneg.engine._tier import Tier, parties
from capneg_schemas.decision import AgreedScope, Change, PathSet, Who
from capneg_schemas.documents import ACCESSES, Access, Descriptor
from capneg_schemas.memo import fingerprint, per_document
from capneg_schemas.scopes import Patterns, forbids_near, total_size

_NONE: Final = PathSet()
_WITHHELD: Final = PathSet((), ("/**",))


def agree_scope(tier: Tier, *, has_tools: bool) -> AgreedScope:
    """A tool may touch files, so its grant says whether paths are withheld or never came up."""
    read, write = _agree_paths(tier, "read"), _agree_paths(tier, "write")
    request = tier.request
    if has_tools and not (read.within or write.within):
        asked_for = (part.scope.of(a) for part in (request.require, request.want) for a in ACCESSES)
        if request.forbid or any(asked_for) or who_restricts_paths(tier.offer, tier.rules):
            return AgreedScope(_WITHHELD, _WITHHELD)
    return AgreedScope(read, write)


def who_restricts_paths(offer: Descriptor, rules: Rules) -> Who | None:
    """Who states a forbid, or a scope that is less than everything."""
    allowed = [rules.allowed_paths(access) for access in ACCESSES]
    if any(rules.pool.denied_paths.values()) or _is_partial(allowed):
        return "policy"
    offered = [patterns for access in ACCESSES for patterns in offer.scope.lists(access)]
    if any(map(offer.scope.forbidden, ACCESSES)) or _is_partial(offered):
        return "provider"
    return None


def _is_partial(lists: list[Patterns]) -> bool:
    return any(lists) and not all("/**" in patterns for patterns in lists)


def _agree_paths(tier: Tier, access: Access) -> PathSet:
    required, wanted = tier.request.require.scope.of(access), tier.request.want.scope.of(access)
    if not (required or wanted):
        return _NONE
    # In an exchange, the offer has been cut down to the caller's paths.
    terms = fingerprint((access, tier.request.forbid, fingerprint_of(tier.offer)))
    lists = required, wanted, tier.report.failed
    return remembered(tier, (terms, lists), _agree_lists, tier, access, terms, *lists)


def _agree_lists(
    tier: Tier, access: Access, terms: bytes, required: Patterns, wanted: Patterns, failed: bool
) -> PathSet:
    """`terms` stands for what each pattern is judged by. `failed` says if the tier already has."""
    agreement, report = _PathAgreement(tier, access), tier.report
    grants = {
        item[0]: remembered(tier, (terms, item), _PathAgreement.agree, agreement, *item)
        for item in asked(required, wanted).items()
    }
    kept = tuple(sorted([pattern for pattern, share in grants.items() if share != "none"]))
    if not kept or failed or report.failed:
        return _NONE
    return agreement.paths(kept, is_narrowed="part" in grants.values())


class _PathAgreement:
    def __init__(self, tier: Tier, access: Access) -> None:
        self._tier = tier
        self._access = access
        self._find, self._has = tier.algebra.find_path, tier.algebra.has_path
        self._offered = _offered_lists(tier.offer)[access]
        self._allowed = tier.rules.allowed_paths(access)
        self._denied = tier.rules.pool.denied_paths[access]
        self._forbidden = _distinct(
            tier.request.forbid, *self._denied.values(), tier.offer.scope.forbidden(access)
        )

    def agree(self, pattern: str, required: bool) -> Literal["all", "part", "none"]:
        """How much of the pattern is granted."""
        item, one = f"{self._access}:{pattern}", (pattern,)
        if not self._has(one, forbidden=self._forbidden):
            reason = self._explained(self._why_forbidden(one), pattern)
            self._tier.report.unmet(item, reason, required=required)
            return "none"
        if (excess := self._excess(one)) is None:
            self._tier.report.met(item)
            return "all"
        in_part = not required and self._overlap(one, *self._offered, self._allowed)
        reason = self._explained(excess, pattern)
        self._tier.report.unmet(item, reason, required=required, in_part=in_part)
        return "part" if in_part else "none"

    def paths(self, kept: Patterns, *, is_narrowed: bool) -> PathSet:
        within = self._shortest(kept) if is_narrowed else (kept,)
        forbids = self._forbidden
        for patterns in within:
            self._tier.budget.spend(total_size(patterns + forbids) // 4)
            forbids = forbids_near(patterns, forbids)
        return PathSet(within, forbids)

    def _explained(self, reason: Reason, pattern: str) -> Reason:
        return self._tier.explained(reason, partial(_with_path_fix, reason, self._access, pattern))

    def _overlap(self, *lists: Patterns) -> bool:
        return self._has(*lists, forbidden=self._forbidden)

    def _excess(self, one: Patterns) -> Reason | None:
        """Why some of the pattern cannot be granted. Policy first, as for names."""
        if path := self._find(one, outside=self._allowed, forbidden=self._forbidden):
            return self._not_allowed(path)
        for offered in self._offered:
            if path := self._find(one, outside=offered, forbidden=self._forbidden):
                provider = self._tier.offer.agent
                fix = f"ask for less, or add it to {provider}'s scope.{self._access}"
                message = f"{provider} does not offer {path!r}"
                return Reason("not_offered", message, fix, ("provider",), public=True, example=path)
        return None

    def _not_allowed(self, path: str) -> Reason:
        return self._tier.rules.no_allow(f"scope.{self._access}", repr(path))._replace(example=path)

    def _why_forbidden(self, one: Patterns) -> Reason:
        own, fix = self._tier.request.forbid, "ask for a path that is not forbidden"
        if not self._has(one, forbidden=own):
            message = "the request's own forbid covers it"
            return Reason("forbidden", message, fix, ("requester",), public=True)
        withheld = _distinct(own, *self._denied.values())
        if not self._has(one, forbidden=withheld):
            covered = own
            for rule, patterns in self._denied.items():
                covered += patterns
                if not self._has(one, forbidden=covered):
                    return denial(rule, "it")
        if path := self._find(one, outside=self._allowed, forbidden=withheld):
            return self._not_allowed(path)
        message = f"{self._tier.offer.agent} forbids it"
        return Reason("forbidden", message, fix, ("provider",), public=True)

    def _shortest(self, granting: Patterns) -> tuple[Patterns, ...]:
        """What is asked, allowed and offered, less the patterns and lists that add nothing."""
        offered = [
            tuple(p for p in patterns if self._overlap((p,), granting, self._allowed))
            for patterns in self._offered
        ]
        allowed = tuple(p for p in self._allowed if self._overlap((p,), granting, *offered))
        # The provider's list is the first to go, as it may name more than policy allows.
        lists = list(dict.fromkeys((granting, allowed, *offered)))
        for candidate in lists[::-1]:
            rest = [patterns for patterns in lists if patterns != candidate]
            if rest and not self._has(*rest, outside=candidate, forbidden=self._forbidden):
                lists = rest
        return tuple(lists)


@per_document
def _offered_lists(offer: Descriptor) -> dict[Access, list[Patterns]]:
    return {each: [*dict.fromkeys(map(_distinct, offer.scope.lists(each)))] for each in ACCESSES}


def _distinct(*lists: Patterns) -> Patterns:
    return tuple(sorted(set().union(*lists)))


def _with_path_fix(reason: Reason, access: Access, pattern: str, tier: Tier) -> Reason:
    """The reason, with a path that was refused and the changes that meet the pattern."""
    has, one = tier.algebra.has_path, (pattern,)
    example = reason.example or tier.algebra.find_path(one)
    if example is None:
        return reason
    removals = list(dict.fromkeys(_forbid_removals(tier, access)))
    tier.budget.spend(len(removals))
    kept = tuple(removal.value for removal in removals)
    changes = []
    if not has(one, forbidden=kept):
        # Keep each forbid that still leaves some of the pattern.
        kept = ()
        for removal in removals:
            if has(one, forbidden=(*kept, removal.value)):
                kept += (removal.value,)
            else:
                changes.append(removal)
    for index, offered in enumerate(tier.offer.scope.lists(access), start=-1):
        if has(one, outside=offered, forbidden=kept):
            place = ("scope", access) if index < 0 else ("scope", "within", index, access)
            changes.append(Change("provider", "add", place, pattern))
    if has(one, outside=tier.rules.allowed_paths(access), forbidden=kept):
        path = (*tier.rules.allow_path, "scope", access)
        changes.append(Change("policy", "add", path, pattern, tier.rules.allowing_rule))
    return reason._replace(
        message=reason.message + ("" if reason.example else f", as with {example!r}"),
        who=parties((*reason.who, *(change.who for change in changes))),
        example=example,
        changes=tuple(changes),
        instead="ask for less" if reason.example else None,
    )


def _forbid_removals(tier: Tier, access: Access) -> Iterator[Change]:
    """The removal of each forbid, those that should stay most coming first."""
    for rule in tier.rules.matching:
        for pattern in rule.deny.scope.of(access):
            yield Change("policy", "remove", ("deny", "scope", access), pattern, rule.name)
    for key in ("forbid", f"forbid_{access}"):
        for pattern in getattr(tier.offer.scope, key):
            yield Change("provider", "remove", ("scope", key), pattern)
    for pattern in tier.request.forbid:
        yield Change("requester", "remove", ("forbid",), pattern)
