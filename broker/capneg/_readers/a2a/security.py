"""A card's security requirements as the values of the option `auth`.

Each alternative is one value: the kinds of scheme that it needs, sorted and joined by `+`. What
cannot be read is an error, since to skip it would offer a way in that the card does not.
"""

import re
from typing import Any, Final

from capneg._readers.a2a.members import first_of, members
from capneg._readers.foreign import Origin, quoted, spelled, truth
from capneg_schemas.terms import NONE

MAX_SCHEMES: Final = 64

_LEGACY_KEYS: Final = ("authentication", "authSchemes", "authenticationSchemes", "authMethods")
_WRAPPER: Final = "SecurityScheme"
_HTTP: Final = ("http", "httpauth")
_KINDS: Final = {
    **{kind: kind for kind in ("apikey", "basic", "bearer", "digest", "oauth2", "mtls", NONE)},
    **dict.fromkeys(("bearertoken", "bearerauth", "httpbearer", "jwt"), "bearer"),
    **dict.fromkeys(("basicauth", "httpbasic"), "basic"),
    **dict.fromkeys(("apikeyauth", "xapikey"), "apikey"),
    **dict.fromkeys(("oauth", "oauth20", "oauth21"), "oauth2"),
    **dict.fromkeys(("openidconnect", "oidc", "openid"), "openidconnect"),
    **dict.fromkeys(("public", "anonymous", "noauth"), NONE),
    "mutualtls": "mtls",
}


def auth_values(card: dict[str, Any], origin: Origin) -> list[str]:
    """Empty for a card that knows no authentication."""
    values = list(dict.fromkeys(_alternatives(card, origin)))
    return [] if values == [NONE] else values


def declared_kinds(card: dict[str, Any], origin: Origin) -> list[str]:
    kinds = {name: _kind(scheme, origin) for name, scheme in _schemes(card, origin).items()}
    for name in (name for name, kind in kinds.items() if kind is None):
        origin.warn(f"the security scheme {quoted(name)} is left out: its kind is not stated")
    return [kind for kind in kinds.values() if kind]


def _alternatives(card: dict[str, Any], origin: Origin) -> list[str]:
    if keys := [key for key in ("securityRequirements", "security") if card.get(key)]:
        schemes = _schemes(card, origin)
        first, *other = (
            [
                _requirement(e, schemes, key, origin)
                for e in origin.entries(card[key], key, MAX_SCHEMES)
            ]
            for key in keys
        )
        if not other or set(first) == set(other[0]):
            return first
        origin.warn("securityRequirements and security differ; assuming the stricter")
        both = [value for value in first if value in other[0]]
        return both or [value for value in first if value != NONE] or other[0]
    if legacy := _legacy(card, origin):
        return legacy
    kinds = declared_kinds(card, origin)
    if [] in (card.get("security"), card.get("securityRequirements")):
        return [*kinds, NONE]
    if kinds:
        origin.warn("has security schemes but no requirement; assuming that any one is needed")
    elif _schemes(card, origin):
        raise origin.error("has no scheme whose kind is stated", "securitySchemes")
    return kinds


def _schemes(card: dict[str, Any], origin: Origin) -> dict[str, Any]:
    stated = card.get("securitySchemes") or {}
    if not isinstance(stated, dict):
        stated = {
            spelled(first_of(members(scheme, origin), "id", "name", "type") or scheme): scheme
            for scheme in origin.entries(stated, "securitySchemes", MAX_SCHEMES)
        }
    elif isinstance(stated.get("type"), str):
        stated = {stated["type"]: stated}
    return dict(origin.entries(list(stated.items()), "securitySchemes", MAX_SCHEMES))


def _requirement(entry: object, schemes: dict[str, Any], key: str, origin: Origin) -> str:
    if isinstance(entry, dict) and "schemes" not in schemes and entry.keys() == {"schemes"}:
        entry = entry["schemes"]
    if isinstance(entry, dict) and isinstance(entry.get("type"), str):
        # A scheme, written where its name should be.
        schemes, entry = {"type": entry}, "type"
    names = [entry] if isinstance(entry, str) else entry
    if not isinstance(names, dict | list) or not all(isinstance(name, str) for name in names):
        raise origin.error(f"the requirement {quoted(entry)} names no schemes", key)
    kinds = {_named_kind(name, schemes, key, origin) for name in names}
    return "+".join(sorted(kinds - {NONE})) or NONE


def _named_kind(name: str, schemes: dict[str, Any], key: str, origin: Origin) -> str:
    if kind := _kind(schemes.get(name), origin):
        return kind
    if kind := _KINDS.get(_squeezed(name)):
        origin.warn(f"does not define the security scheme {quoted(name)}; assuming {kind}")
        return kind
    problem = f"needs the scheme {quoted(name)}, but securitySchemes does not say what kind it is"
    raise origin.error(problem, key)


def _legacy(card: dict[str, Any], origin: Origin) -> list[str]:
    """`authentication`, which lists schemes in 0.1, and holds much else in cards made by hand."""
    key = next((key for key in _LEGACY_KEYS if key in card), "auth")
    stated = card.get(key)
    details = members(stated, origin)
    listed = first_of(details, "schemes", "methods", "types")
    required = truth(details.get("required") if isinstance(stated, dict) else stated)
    if listed is None and (_kind(details, origin) or not isinstance(stated, dict | bool)):
        listed = stated or None
    if isinstance(listed, dict) and not _kind(listed, origin):
        listed = [scheme if _kind(scheme, origin) else name for name, scheme in listed.items()]
    kinds = [_kind(scheme, origin) for scheme in origin.entries(listed, key, MAX_SCHEMES)]
    known = [kind for kind in kinds if kind and not (required and kind == NONE)]
    if required is False:
        return [*known, NONE]
    says_something = required or any(details[name] for name in details.keys() - {"description"})
    if None in kinds or (says_something and not known):
        raise origin.error("does not say what kind of scheme it needs", key)
    return known


def _kind(scheme: object, origin: Origin) -> str | None:
    stated = members({"type": scheme} if isinstance(scheme, str) else scheme, origin)
    label = first_of(stated, "type", "scheme", "method")
    if wrappers := [key for key in stated if key.endswith(_WRAPPER)]:
        label, stated = wrappers[0].removesuffix(_WRAPPER), members(stated[wrappers[0]], origin)
    if not isinstance(label, str) or len(wrappers) > 1:
        return None
    if _squeezed(label) in _HTTP:
        label = spelled(stated.get("scheme")) or "http"
    if kind := _KINDS.get(_squeezed(label)):
        return kind
    if not re.fullmatch(r"[A-Za-z\d][\w .:/-]{0,63}", label, re.ASCII):
        return None
    kind = label.strip().lower()
    origin.warn(f"the kind of security scheme {quoted(kind)} is not standard; it is kept")
    return kind


def _squeezed(label: str) -> str:
    return re.sub(r"[\s._-]", "", label.lower())
