"""What a card offers: its skills and features, with its interfaces and its authentication."""

from collections.abc import Iterator
from typing import Any, Final

from capneg._readers.a2a.interfaces import connection_fields
from capneg._readers.a2a.members import first_of, members
from capneg._readers.a2a.security import auth_values
from capneg._readers.foreign import Origin, camel_case, quoted, spelled, truth
from capneg_schemas.convert import convert
from capneg_schemas.errors import InvalidInput
from capneg_schemas.fields import Exact, Term

MAX_EXTENSIONS: Final = 256

_EXTENDED_CARD: Final = ("supportsAuthenticatedExtendedCard", "supportsExtendedAgentCard")


def read_card(data: dict[str, Any], origin: Origin) -> dict[str, Any]:
    card = members(data, origin)
    fields = connection_fields(card, origin)
    if auth := auth_values(card, origin):
        fields["options"]["auth"] = auth
    skills = _skills(card, origin)
    extensions = dict(_extensions(card, origin))
    features = [*sorted(_capabilities(card, origin)), *_modes(card, skills, origin), *extensions]
    fields["constraints"] += [
        {"needs": [f"feature:{feature}"]} for feature, required in extensions.items() if required
    ]
    return fields | {
        "agent": card.get("name"),
        "version": origin.own_version(card.get("version")),
        "features": origin.names(dict.fromkeys(features), "feature"),
        "skills": _skill_ids(skills, origin),
    }


def _skills(card: dict[str, Any], origin: Origin) -> list[dict[str, Any]]:
    listed = card.get("skills")
    if isinstance(listed, dict) and not {"id", "name"} & listed.keys():
        listed = [{"id": key} | members(skill, origin) for key, skill in listed.items()]
    return [
        members(skill, origin) if isinstance(skill, dict) else {"name": skill}
        for skill in origin.entries(listed, "skills")
    ]


def _skill_ids(skills: list[dict[str, Any]], origin: Origin) -> list[str]:
    if not skills:
        origin.warn("lists no skills")
    if unidentified := [skill for skill in skills if skill.get("id", "") == ""]:
        origin.warn(
            f"{len(unidentified)} of {len(skills)} skills have no id; assuming that their names, "
            f"such as {quoted(unidentified[0].get('name'))}, stand for it"
        )
    if guarded := [s for s in skills if first_of(s, "securityRequirements", "security")]:
        origin.warn(
            f"{len(guarded)} of {len(skills)} skills, such as {quoted(guarded[0].get('id'))}, "
            "have security requirements of their own, which the option 'auth' does not express"
        )
    ids = (skill.get("name") if skill.get("id", "") == "" else skill["id"] for skill in skills)
    return origin.names(ids, "skill")


def _capabilities(card: dict[str, Any], origin: Origin) -> Iterator[str]:
    stated = card.get("capabilities", {})
    flags = members(stated, origin)
    if not isinstance(stated, dict):
        listed = origin.entries(stated, "capabilities")
        flags = {camel_case(name): True for name in listed if isinstance(name, str)}
        origin.warn("capabilities is not an object; assuming that each text in it is a true flag")
    if any(truth(card.get(name)) for name in _EXTENDED_CARD):
        flags.setdefault("extendedAgentCard", True)
    for name, value in flags.items():
        if truth(value):
            yield name
        elif truth(value) is None and name != "extensions":
            origin.warn(f"the capability {quoted(name)} is left out: it is neither true nor false")


def _modes(card: dict[str, Any], skills: list[dict[str, Any]], origin: Origin) -> Iterator[str]:
    for direction in ("input", "output"):
        key = f"default{direction.title()}Modes"
        others = (part.get(f"{direction}Modes") for part in (card, *skills))
        for modes in (card.get(key), *others):
            for mode in origin.entries(modes, key):
                if isinstance(mode, str) and mode.strip():
                    yield f"{direction}:{mode.strip()}"
                else:
                    origin.warn(f"the {direction} mode {quoted(mode)} is left out: it is no text")


def _extensions(card: dict[str, Any], origin: Origin) -> Iterator[tuple[str, bool]]:
    """Each extension's feature, and whether it is required. The required come last, and so win."""
    capabilities = members(card.get("capabilities"), origin)
    declared = _extension_entries(capabilities.get("extensions"), origin)
    # At the top, where no version has it, this key also holds vendors' data of any shape.
    misplaced = _extension_entries(card.get("extensions"), origin)
    declared += [e for e in misplaced if _is_required(e) or ":" in spelled(e.get("uri"))]
    for entry in sorted(declared, key=_is_required):
        uri = entry.get("uri")
        try:
            feature = f"extension:{convert(uri, Exact, 'its uri')}"
            convert(f"feature:{feature}", Term, "its uri")
        except InvalidInput as error:
            cause = f"its uri {quoted(uri)} cannot be used: {error.problem[-120:]}"
            if _is_required(entry):
                raise origin.error(f"one is required, but {cause}", "extensions") from None
            origin.warn(f"an extension is left out, as {cause}")
            continue
        if truth(entry.get("required", False)) is None:
            origin.warn(f"'required' of {quoted(uri)} is neither true nor false; assuming true")
        yield feature, _is_required(entry)


def _extension_entries(listed: object, origin: Origin) -> list[dict[str, Any]]:
    if isinstance(listed, dict) and not {"uri", "required"} & listed.keys():
        listed = [
            {"uri": key, "required": str(entry).lower() in ("required", "mandatory")}
            | members(entry, origin)
            for key, entry in listed.items()
            if truth(entry) is not False
        ]
    entries = origin.entries(listed, "extensions", MAX_EXTENSIONS)
    if any(isinstance(entry, list) for entry in entries):
        raise origin.error("has a list where an extension should be", "extensions")
    return [members(e, origin) if isinstance(e, dict) else {"uri": e} for e in entries]


def _is_required(extension: dict[str, Any]) -> bool:
    return truth(extension.get("required", False)) is not False
