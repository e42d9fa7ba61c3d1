"""The card that a gateway shows: built anew, with its own address and only what it carries."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Self

import httpx

from capneg._gateway.a2a import media
from capneg._gateway.a2a.protocol import BINDING, EXTENDED_CARD, LEGACY, PUSH, STREAMING
from capneg._readers import (
    Origin,
    card_skills,
    extension_entries,
    find_card,
    members,
    read_card,
    spelled,
)
from capneg._upstream import ErrorAnswer, HttpClient, Message, fetch_json, shown
from capneg_schemas.errors import InvalidInput, Unavailable

Keeps = Callable[[str, str], bool]
"""Whether a skill or a feature is shown, given its kind and its name."""

_FLAGS: Final = (STREAMING, PUSH, EXTENDED_CARD)
_DIRECTIONS: Final = ("input", "output")
_SCHEME: Final = {"scheme": "DPoP", "description": "A capneg grant, with a proof of its key."}
_SECURITY: Final = {
    "securitySchemes": {"capneg": {"httpAuthSecurityScheme": _SCHEME}},
    "securityRequirements": [{"schemes": {"capneg": {"list": []}}}],
}
_LEGACY_SECURITY: Final = {
    "securitySchemes": {"capneg": {"httpAuthSecurityScheme": _SCHEME, "type": "http", **_SCHEME}},
    "security": [{"capneg": []}],
}


@dataclass(frozen=True)
class Card:
    """`fields` are those of its descriptor. `skills` also has those that no grant could name."""

    fields: Message
    about: Message
    modes: dict[str, list[str]]
    skills: dict[str, Message]
    extensions: dict[str, Message]

    @classmethod
    def read(cls, data: Message, origin: Origin, hidden: Iterable[str] = ()) -> Self:
        """Its links to the hosts in `hidden`, and to those of its own endpoints, are removed."""
        card = members(data, origin)
        skills = [_tidy_skill(skill, origin) for skill in card_skills(card, origin)]
        defaults = {way: f"default{way.title()}Modes" for way in _DIRECTIONS}
        modes = {
            way: _modes(card.get(key) or card.get(f"{way}Modes") or media.TEXT, origin)
            for way, key in defaults.items()
        }
        tidy = {"skills": skills} | {key: modes[way] for way, key in defaults.items()}
        fields = read_card(card | tidy | {"inputModes": None, "outputModes": None}, origin)
        hosts = (re.sub(r".*//", "", e["url"], count=1).split("/")[0] for e in fields["endpoints"])
        hide = _hiding({*hidden, *hosts})
        by_id = {skill["id"]: hide(skill) | {"id": skill["id"]} for skill in skills}
        return cls(
            fields, _about(card, hide), modes, by_id, _extensions(card, fields, origin, hide)
        )

    @property
    def features(self) -> list[str]:
        carried = ("input:", "output:", "extension:")
        return [f for f in self.fields["features"] if f in _FLAGS or f.startswith(carried)]

    @property
    def required_extensions(self) -> list[str]:
        return [uri for uri, extension in self.extensions.items() if extension["required"]]

    def with_skills_of(self, other: "Card") -> Self:
        modes = [f for f in other.features if f.startswith(("input:", "output:"))]
        added = {"skills": other.fields["skills"], "features": modes}
        more = {key: list(dict.fromkeys(self.fields[key] + added[key])) for key in added}
        return replace(self, fields=self.fields | more, skills=other.skills | self.skills)

    def with_outputs(self, modes: Iterable[str]) -> Self:
        added = media.offered_types(modes)
        features = dict.fromkeys([*self.fields["features"], *(f"output:{t}" for t in added)])
        outputs = dict.fromkeys([*self.modes["output"], *added])
        fields = self.fields | {"features": list(features)}
        return replace(self, fields=fields, modes=self.modes | {"output": list(outputs)})

    def shown(self, url: str, versions: Sequence[str], keeps: Keeps, *, guarded: bool) -> Message:
        """In the shape of 1.0, and also in that of 0.3 if that is among the versions."""

        def kept(way: str, modes: Iterable[str]) -> list[str]:
            return [mode for mode in modes if keeps("feature", f"{way}:{mode}")]

        def narrowed(skill: Message) -> Message:
            ways = (way for way in _DIRECTIONS if f"{way}Modes" in skill)
            return skill | {f"{way}Modes": kept(way, skill[f"{way}Modes"]) for way in ways}

        flags = {flag: flag in self.features and keeps("feature", flag) for flag in _FLAGS}
        extensions = [self.extensions[uri] for uri in kept("extension", self.extensions)]
        card = self.about | {
            "supportedInterfaces": [
                {"url": url, "protocolBinding": BINDING, "protocolVersion": version}
                for version in versions
            ],
            "capabilities": {**flags, "extensions": extensions},
            "defaultInputModes": kept("input", self.modes["input"]),
            "defaultOutputModes": kept("output", self.modes["output"]),
            "skills": [narrowed(s) for name, s in self.skills.items() if keeps("skill", name)],
            **(_SECURITY if guarded else {}),
        }
        if LEGACY in versions:
            card |= {"url": url, "preferredTransport": BINDING, "protocolVersion": "0.3.0"}
            card["supportsAuthenticatedExtendedCard"] = flags[EXTENDED_CARD]
            card |= _LEGACY_SECURITY if guarded else {}
        return card


async def fetch_card(http: HttpClient, url: httpx.URL) -> Message | None:
    """None if the server has no card at that address."""
    try:
        return find_card(await fetch_json(http, url))
    except ErrorAnswer as refusal:
        status = refusal.status or 0
    if status in (401, 403):
        problem = f"answered HTTP {status}; give its credentials with --headers-file"
        raise InvalidInput(problem, source=shown(url))
    if status >= 500 or status in (408, 429):
        raise Unavailable(f"the request for the card got HTTP {status}", code="upstream")
    return None


def card_in(reply: Message, hidden: Iterable[str] = ()) -> Card:
    """The extended card that a reply holds."""
    try:
        if data := find_card(reply.get("result")):
            return Card.read(data, Origin("the extended card", quiet=True), hidden)
    except InvalidInput:
        pass  # Its text could quote the agent's address.
    raise Unavailable("the agent's extended card cannot be read", code="upstream")


def _modes(stated: object, origin: Origin) -> list[str]:
    return media.offered_types(origin.entries(stated, "modes"))


def _tidy_skill(skill: Message, origin: Origin) -> Message:
    name = spelled(skill.get("id")) or spelled(skill.get("name"))
    tidy: Message = {
        "id": name,
        "name": spelled(skill.get("name")) or name,
        "description": spelled(skill.get("description")),
    }
    for key in ("tags", "examples"):
        tidy[key] = [each for each in origin.entries(skill.get(key), key) if isinstance(each, str)]
    keys = (f"{way}Modes" for way in _DIRECTIONS)
    return tidy | {key: _modes(skill[key], origin) for key in keys if skill.get(key)}


def _about(card: Message, hide: Callable[[Any], Any]) -> Message:
    about = {key: hide(spelled(card.get(key))) for key in ("name", "description", "version")}
    links = {key: spelled(card.get(key)) for key in ("documentationUrl", "iconUrl")}
    about |= {key: link for key, link in links.items() if link and hide(link) == link}
    if isinstance(provider := card.get("provider"), dict):
        stated = {key: spelled(provider.get(key)) for key in ("organization", "url")}
        if all(stated.values()) and hide(stated) == stated:
            about["provider"] = stated
    return about


def _extensions(
    card: Message, fields: Message, origin: Origin, hide: Callable[[Any], Any]
) -> dict[str, Message]:
    listed = extension_entries(members(card.get("capabilities"), origin).get("extensions"), origin)
    entries = {spelled(entry.get("uri")): entry for entry in listed}
    needed = {term for constraint in fields["constraints"] for term in constraint.get("needs", ())}
    found = {}
    for feature in fields["features"]:
        kind, _, uri = feature.partition(":")
        if kind == "extension":
            entry = entries.get(uri, {})
            details = {"description": spelled(entry.get("description"))}
            if isinstance(entry.get("params"), dict):
                details["params"] = entry["params"]
            found[uri] = {"uri": uri, "required": f"feature:{feature}" in needed, **hide(details)}
    return found


def _hiding(hosts: Collection[str]) -> Callable[[Any], Any]:
    # A host with no port could be an ordinary word, so it counts only within a URL.
    each = (rf"(?:https?://){'?' * (':' in host)}{re.escape(host)}" for host in hosts if host)
    link = re.compile(rf"(?:{'|'.join(each) or '(?!)'})(?![\w-])\S*", re.IGNORECASE)

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hide(member) for key, member in value.items()}
        if isinstance(value, list):
            return [hide(member) for member in value]
        return link.sub("(hidden)", value) if isinstance(value, str) else value

    return hide
