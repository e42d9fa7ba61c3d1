"""Make one result of a probe's surveys and of the result before it.

What an outage left unchecked keeps the verification that it has, and that one's expiry, so an
outage neither ends nor prolongs anything. Any other finding ends it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from capneg.engine import definitions_in
from capneg_ops.probe.survey import Severity, Survey
from capneg_schemas.decision import Verified, pin_of
from capneg_schemas.wire import MAX_KEPT_RESULTS


class _Seen(NamedTuple):
    """What counts as served at the place of one survey."""

    survey: Survey
    tools: dict[str, frozenset[str]]
    skills: set[str]


def verified_by(surveys: Sequence[Survey], expires_at: int) -> Verified:
    seen = [_Seen(each, each.tools, each.skills) for each in surveys if each.is_reached]
    return _everywhere(surveys, seen, expires_at)


def kept_of(
    earlier: Sequence[Verified], surveys: Sequence[Survey], fresh: Verified, until: int
) -> tuple[Verified, ...]:
    """Each earlier result as this probe has left it, if it has more than the next to expire."""
    kept: list[Verified] = []
    for old in reversed(earlier):
        new = _brought_up_to_date(old, surveys, min(old.expires_at, until))
        if not _is_within(new, kept[0] if kept else fresh):
            kept.insert(0, new)
    # The first is in force, and the last lasts longest.
    return (*kept[: MAX_KEPT_RESULTS - 1], *kept[MAX_KEPT_RESULTS - 1 :][-1:])


def _brought_up_to_date(old: Verified, surveys: Sequence[Survey], expires_at: int) -> Verified:
    refuted = {item for each in surveys for item in each.items_with(Severity.FAILURE)}
    a2a_urls = {each.url for each in surveys if each.protocol == "a2a"}
    seen = []
    for survey in surveys:
        tools, skills = _still_claimed(old, survey, refuted)
        now = _Seen(survey, *((survey.tools, survey.skills) if survey.is_reached else ({}, set())))
        was_seen = survey.url in old.endpoints if survey.url else a2a_urls >= set(old.endpoints)
        # A doubt is about one place, so one at a new place takes nothing from the others.
        ended = survey.items_with(Severity.DOUBT)
        if was_seen and survey.whole not in ended:
            tools, skills = _still_claimed(old, survey, refuted | ended)
            tools |= {name: pins | tools.get(name, pins) for name, pins in now.tools.items()}
            seen.append(_Seen(survey, tools, skills | now.skills))
        elif survey.is_reached and now.tools.keys() >= tools.keys() and now.skills >= skills:
            seen.append(now)  # A new place joins only if that takes no item from the others.
    return _everywhere(surveys, seen, expires_at)


def _still_claimed(
    old: Verified, survey: Survey, refuted: Collection[str]
) -> tuple[dict[str, frozenset[str]], set[str]]:
    if survey.protocol == "a2a":
        skills = set(old.skills).intersection(survey.offer.skills)
        return {}, {name for name in skills if f"skill:{name}" not in refuted}
    tools = {
        name: definitions_in(old.tools.get(name)) & definitions_in(survey.pins.get(name, ""))
        for name in survey.claimed_tools
        if f"tool:{name}" not in refuted
    }
    return {name: pins for name, pins in tools.items() if pins}, set()


def _everywhere(surveys: Sequence[Survey], seen: list[_Seen], expires_at: int) -> Verified:
    """A grant may lead to any verified endpoint, so an item must have passed at each."""
    if not seen:
        return Verified()
    passed = {id(each.survey) for each in seen}
    missed = {each.url for each in surveys if id(each) not in passed}
    urls = dict.fromkeys(each.url for each in surveys if each.url and each.url not in missed)
    with_tools = [each.tools for each in seen if each.survey.protocol != "a2a"]
    with_skills = [each.skills for each in seen if each.survey.protocol == "a2a"]
    tools = {
        tool: pin_of(digest for each in with_tools for digest in each[tool])
        for tool in (with_tools[0] if with_tools else ())
        if all(tool in each for each in with_tools)
    }
    skills = tuple(sorted(set.intersection(*with_skills))) if with_skills else ()
    return Verified(expires_at, tools, skills, tuple(urls))


def _is_within(one: Verified, other: Verified) -> bool:
    return (
        set(one.skills) <= set(other.skills)
        and set(one.endpoints) <= set(other.endpoints)
        and all(
            definitions_in(pin) <= definitions_in(other.tools.get(tool))
            for tool, pin in one.tools.items()
        )
    )
