"""Where a policy gives more than its author is likely to think."""

from collections.abc import Iterator

from capneg.engine import Rules
from capneg.engine._pool import KINDS, name_set, names_of
from capneg_ops.lint.dead import denied_paths, deniers
from capneg_ops.lint.flaws import Flaw
from capneg_ops.lint.globs import instances
from capneg_ops.lint.pairs import Allowance, Pair, Site, allowances
from capneg_schemas.documents import ACCESSES, Access, Capabilities
from capneg_schemas.policy import Rule


def everything(site: Site) -> Iterator[Flaw]:
    for allowance in allowances(site.rule):
        opened = dict(_opened(site, allowance.gives))
        if not opened:
            continue
        words = (f"{key} of every path" if key in ACCESSES else f"every {key}" for key in opened)
        is_grave = bool(opened.keys() - {"skill", "feature"})
        key, (pair, example) = next(iter(opened.items()))
        yield Flaw(
            "grants_everything" if is_grave else "open_names",
            site.rule.name,
            allowance.field,
            f"it allows {', '.join(words)}, bar what is denied, whatever a provider comes to offer",
            "list what is needed; `capneg policy suggest` shows what is used",
            site.witness(pair, allowance.skill, **{key: example}),
        )


def _opened(site: Site, gives: Capabilities) -> Iterator[tuple[str, tuple[Pair, str]]]:
    """Each kind that is allowed whole, with a pair that gets some of it, and an example."""
    cells = list(zip(site.pairs, site.cells, strict=True))
    for kind in KINDS:
        if name_set(kind, names_of(kind, gives)).covers("*"):
            for pair, cell in cells:
                names = instances("*", ("anything", "x", "q7"))
                if name := next((n for n in names if not deniers(cell, kind, n, site.budget)), ""):
                    yield kind, (pair, name)
                    break
    for access in ACCESSES:
        patterns = gives.scope.of(access)
        # The root itself is left aside: `/*/**` is as good as everything.
        if patterns and not site.find_path(("/*/**",), outside=patterns):
            for pair, cell in cells:
                if path := site.find_path(("/*/**",), forbidden=denied_paths(cell, access)):
                    yield access, (pair, path)
                    break


def denied_qualifiers(site: Site) -> Iterator[Flaw]:
    for denied in site.rule.deny.tools:
        tool, colon, _ = denied.partition(":")
        if colon and (found := next(_allowing_other_forms(site, tool), None)):
            other, allowance, pair, form = found
            yield Flaw(
                "denied_qualifier",
                site.rule.name,
                "deny.tools",
                f"{denied!r} is denied, but rule {other.name!r} allows {tool!r} under any other "
                f"qualifier, which is a label that a provider may ignore; and a request for plain "
                f"{tool!r} is refused",
                f"allow only the qualified forms that are needed, or deny {tool!r} whole",
                site.witness(pair, allowance.skill, tool=form),
                (other.name,),
            )


def _allowing_other_forms(site: Site, tool: str) -> Iterator[tuple[Rule, Allowance, Pair, str]]:
    for other in site.neighbours:
        for allowance in allowances(other):
            site.budget.spend(1 + len(allowance.gives.tools))
            if not name_set("tool", allowance.gives.tools).covers(f"{tool}:*"):
                continue
            for pair in site.pairs_with(other):
                rules = site.rules_for(pair, allowance.skill)
                for form in instances(f"{tool}:*"):
                    if rules.objection("tool", form, site.budget) is None:
                        yield other, allowance, pair, form


def pooled(site: Site) -> Iterator[Flaw]:
    """This rule's tools with another's paths."""
    for ours in allowances(site.rule):
        for other in site.neighbours if ours.gives.tools else ():
            theirs = _gives(other, ours.skill)
            if other is site.rule or not (theirs.scope.read or theirs.scope.write):
                continue
            found = (_pool(site, ours, other, pair) for pair in site.pairs_with(other))
            if flaw := next(filter(None, found), None):
                yield flaw


def _gives(rule: Rule, skill: str | None) -> Capabilities:
    return next((each.gives for each in allowances(rule) if each.skill == skill), Capabilities())


def _pool(site: Site, ours: Allowance, other: Rule, pair: Pair) -> Flaw | None:
    rules, theirs = site.rules_for(pair, ours.skill), _gives(other, ours.skill)
    everyone = [_gives(rule, ours.skill) for rule in rules.matching]
    givers = [(name_set("tool", gives.tools), gives) for gives in everyone]
    for tool in _live_tools(site, rules, ours.gives):
        site.budget.spend(sum(names.cost for names, _ in givers))
        with_tool = [gives for names, gives in givers if names.covers(tool)]
        # An access that the rule itself bounds makes the better example.
        for access in sorted(ACCESSES, key=lambda each: not ours.gives.scope.of(each)):
            given = tuple(path for gives in with_tool for path in gives.scope.of(access))
            wider = theirs.scope.of(access)
            if wider and (
                path := site.find_path(wider, outside=given, forbidden=denied_paths(rules, access))
            ):
                return _pooling(site, ours, other, pair, tool, access, path)
    return None


def _live_tools(site: Site, rules: Rules, gives: Capabilities) -> Iterator[str]:
    """For each pattern, a name of it that the pair can be granted."""
    for pattern in gives.tools:
        forms = [*instances(pattern), *(() if ":" in pattern else instances(f"{pattern}:*"))]
        live = (form for form in forms if not rules.objection("tool", form, site.budget))
        if tool := next(live, None):
            yield tool


def _pooling(
    site: Site, ours: Allowance, other: Rule, pair: Pair, tool: str, access: Access, path: str
) -> Flaw:
    has_paths = bool(ours.gives.scope.read or ours.gives.scope.write)
    return Flaw(
        "pooled_allows" if has_paths else "borrowed_paths",
        site.rule.name,
        f"{ours.field}.tools",
        f"allows pool, so {tool!r} of this rule comes with {access} access to {path!r} of rule "
        f"{other.name!r}, and no one rule gives both",
        "keep the two matches apart, or give both in one rule if that is meant",
        site.witness(pair, ours.skill, tool=tool, **{access: path}),
        (other.name,),
    )
