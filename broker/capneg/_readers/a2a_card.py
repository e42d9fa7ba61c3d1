"""An A2A Agent Card, of any version from 0.1 to 1.0, as the fields of a descriptor.

Skills and capabilities become names. Each protocol version stays tied to the transports and URLs
that it came with. Each alternative of the security requirements is one value of the option `auth`:
the kinds of scheme that it needs, sorted and joined by `+`. A requirement that cannot be read is an
error, since to skip it would offer a way in that the card does not.
"""

import re
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from capneg._readers.foreign import Origin, camel_case, quoted, spelled, truth
from capneg_schemas.documents import NONE, Exact, Rank, TermText, convert, rank
from capneg_schemas.errors import InvalidInput

MAX_EXTENSIONS: Final = 256

_EXTENDED_CARD: Final = ("supportsAuthenticatedExtendedCard", "supportsExtendedAgentCard")

MAX_INTERFACES: Final = 64
MAX_VERSIONS: Final = 16

_JSONRPC: Final = "JSONRPC"
_BINDINGS: Final = {
    **dict.fromkeys(("jsonrpc", "jsonrpc2", "jsonrpc20", "jsonrpchttp", "httpjsonrpc"), _JSONRPC),
    **dict.fromkeys(("httpjson", "rest", "httprest", "resthttp", "httpjsonrest"), "HTTP+JSON"),
    "grpc": "GRPC",
}
_SINCE_0_2: Final = {
    "securitySchemes",
    "security",
    "securityRequirements",
    "supportedInterfaces",
    "additionalInterfaces",
    "preferredTransport",
    "supportsAuthenticatedExtendedCard",
}
_ADDRESS: Final = re.compile(
    r"[a-z][a-z\d+.-]*:///?[^\s/?#:]\S*|(?:[\w.-]+|\[[\da-f:]+]):\d+(?:/\S*)?", re.IGNORECASE
)
_PLACEHOLDER: Final = re.compile(
    r"[<>{}]|\$[A-Z(]|YOUR[_-]|REPLACE|CHANGE_?ME|PLACEHOLDER|(?i:[/.]your[_-])|__[A-Z_]+__"
)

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


def read_card(data: dict[str, Any], origin: Origin) -> dict[str, Any]:
    card = members(data, origin)
    fields = connection_fields(card, origin)
    if auth := auth_values(card, origin):
        fields["options"]["auth"] = auth
    skills = card_skills(card, origin)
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


def card_skills(card: dict[str, Any], origin: Origin) -> list[dict[str, Any]]:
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
    declared = extension_entries(capabilities.get("extensions"), origin)
    # At the top, where no version has it, this key also holds vendors' data of any shape.
    misplaced = extension_entries(card.get("extensions"), origin)
    declared += [e for e in misplaced if _is_required(e) or ":" in spelled(e.get("uri"))]
    for entry in sorted(declared, key=_is_required):
        uri = entry.get("uri")
        try:
            feature = f"extension:{convert(uri, Exact, 'its uri')}"
            convert(f"feature:{feature}", TermText, "its uri")
        except InvalidInput as error:
            cause = f"its uri {quoted(uri)} cannot be used: {error.problem[-120:]}"
            if _is_required(entry):
                raise origin.error(f"one is required, but {cause}", "extensions") from None
            origin.warn(f"an extension is left out, as {cause}")
            continue
        if truth(entry.get("required", False)) is None:
            origin.warn(f"'required' of {quoted(uri)} is neither true nor false; assuming true")
        yield feature, _is_required(entry)


def extension_entries(listed: object, origin: Origin) -> list[dict[str, Any]]:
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


class _DeclaredInterface(NamedTuple):
    """An interface as the card states it, with its gaps."""

    url: object
    transport: object
    versions: list[str]


class _Interface(NamedTuple):
    version: str
    transport: str
    url: str | None


def connection_fields(card: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """A descriptor's protocols, transport option, constraints and endpoints."""
    interfaces = list(dict.fromkeys(_interfaces(card, origin)))
    if not interfaces:
        raise origin.error("has no interface with a transport that can be named")
    versions: dict[Rank, str] = {}
    for interface in interfaces:
        versions.setdefault(rank(interface.version), interface.version)
    origin.entries(list(versions), "protocolVersion", MAX_VERSIONS)
    transports = list(dict.fromkeys(interface.transport for interface in interfaces))
    paired = {(rank(interface.version), interface.transport) for interface in interfaces}
    reachable = dict.fromkeys((versions[rank(i.version)], i.transport, i.url) for i in interfaces)
    return {
        "protocols": [{"name": "a2a", "versions": list(versions.values())}],
        "options": {"transport": transports},
        "constraints": [
            {"conflict": [f"protocol:a2a=={version}", f"option:transport={transport}"]}
            for place, version in versions.items()
            for transport in transports
            if (place, transport) not in paired
        ],
        "endpoints": [
            {"url": url, "protocol": "a2a", "version": version, "options": {"transport": transport}}
            for version, transport, url in reachable
            if url
        ],
    }


def _interfaces(card: dict[str, Any], origin: Origin) -> Iterator[_Interface]:
    for declared in _declarations(card, origin):
        transport = _transport(declared.transport, origin)
        if transport is None:
            continue
        url = _url(declared.url, origin)
        for version in declared.versions or [_assumed_version(card, origin)]:
            yield _Interface(version, transport, url)
            # From 0.3 on, peers compare major and minor alone.
            release, final, _ = rank(version)
            if final and len(release) > 2 and release >= (0, 3):
                yield _Interface(f"{release[0]}.{release[1]}", transport, url)


def _declarations(card: dict[str, Any], origin: Origin) -> list[_DeclaredInterface]:
    versions = _versions(card, origin)
    listed = _listed_interfaces(card, "supportedInterfaces", versions, origin)
    listed += _listed_interfaces(card, "interfaces", versions, origin)
    additional = _listed_interfaces(card, "additionalInterfaces", versions, origin)
    transport = card.get("preferredTransport") or spelled(
        first_of(card, "protocolBinding", "transport")
    )
    top = _DeclaredInterface(card.get("url", card.get("endpoint")), transport, versions)
    return [*listed, *([top] if _adds_to(listed, top) else []), *additional]


def _adds_to(listed: list[_DeclaredInterface], top: _DeclaredInterface) -> bool:
    """Whether the top level says more than the list. Where it does not, its gaps need no guess."""
    alike = [entry for entry in listed if entry.url == top.url or not top.url]
    if top.url and top.transport and top.versions:
        return True
    covered = {rank(version) for entry in alike for version in entry.versions}
    return not alike or not covered.issuperset(map(rank, top.versions))


def _listed_interfaces(
    card: dict[str, Any], key: str, versions: list[str], origin: Origin
) -> list[_DeclaredInterface]:
    found = []
    for entry in origin.entries(card.get(key), key, MAX_INTERFACES):
        stated = members({"url": entry} if isinstance(entry, str) else entry, origin)
        url = first_of(stated, "url", "baseUrl", "endpoint")
        transport = first_of(stated, "protocolBinding", "transport", "type", "protocol")
        if not (transport or _ADDRESS.fullmatch(spelled(url))):
            origin.warn(f"an entry of {key} is left out: it has no URL and no transport")
            continue
        if stated.get("tenant"):
            origin.warn(f"the tenant {quoted(stated['tenant'])} is no part of its endpoint")
        found.append(_DeclaredInterface(url, transport, _versions(stated, origin) or versions))
    return found


def _versions(stated: dict[str, Any], origin: Origin) -> list[str]:
    found = []
    for key in ("protocolVersion", "protocolVersions"):
        for value in origin.entries(stated.get(key), key, MAX_VERSIONS):
            version = re.sub(r"(?i)^a2a[ /_-]?", "", spelled(value).strip())
            if _is_a2a_version(version):
                found.append(version)
            elif loose := re.fullmatch(
                r"[v^~>=\s]*(\d\d?(?:\.\d\d?)?)(?:\.[x*]|\+|\.\d+|\s.*)*", version[:64]
            ):
                origin.warn(f"{key} {quoted(value)} is no exact version; assuming {loose[1]}")
                found.append(loose[1])
            elif value != "":
                origin.warn(f"{key} {quoted(value)} is left out: it is no version of A2A")
    return found


def _is_a2a_version(version: str) -> bool:
    try:
        # A date, such as an MCP revision, would pass every floor.
        return rank(version).release < (100,)
    except ValueError:
        return False


def _assumed_version(card: dict[str, Any], origin: Origin) -> str:
    if "schemes" in members(card.get("authentication"), origin) and not _SINCE_0_2 & card.keys():
        origin.warn("states no protocolVersion; assuming 0.1, as it has that version's shape")
        return "0.1"
    origin.warn("states no protocolVersion for an interface; assuming 0.3")
    return "0.3"


def _transport(stated: object, origin: Origin) -> str | None:
    if stated in (None, ""):
        origin.warn(f"states no transport for an interface; assuming {_JSONRPC}")
        return _JSONRPC
    name = spelled(stated).strip()
    if standard := _BINDINGS.get(re.sub(r"[\s._+/-]", "", name.lower())):
        return standard
    if name.lower() == NONE or name.startswith("=") or not origin.names([name], "transport"):
        origin.warn(f"the interface with the transport {quoted(stated)} is left out")
        return None
    origin.warn(f"the transport {quoted(name)} is no standard A2A binding; it is kept as written")
    return name


def _url(stated: object, origin: Origin) -> str | None:
    url = spelled(stated).strip()
    if not url:
        origin.warn("an interface has no URL, and so no endpoint")
    elif re.match(r"[^/]*//[^/?#]*@", url):
        origin.warn("a URL with credentials in it gives no endpoint")
    elif _PLACEHOLDER.search(url) or not _ADDRESS.fullmatch(url):
        origin.warn(f"the URL {quoted(url)} is a placeholder or incomplete, and gives no endpoint")
    elif origin.names([url], "URL", str):
        return url
    return None


def auth_values(card: dict[str, Any], origin: Origin) -> list[str]:
    """Empty for a card that knows no authentication."""
    values = list(dict.fromkeys(_auth_alternatives(card, origin)))
    return [] if values == [NONE] else values


def declared_kinds(card: dict[str, Any], origin: Origin) -> list[str]:
    kinds = {
        name: _scheme_kind(scheme, origin)
        for name, scheme in _security_schemes(card, origin).items()
    }
    for name in (name for name, kind in kinds.items() if kind is None):
        origin.warn(f"the security scheme {quoted(name)} is left out: its kind is not stated")
    return [kind for kind in kinds.values() if kind]


def _auth_alternatives(card: dict[str, Any], origin: Origin) -> list[str]:
    if keys := [key for key in ("securityRequirements", "security") if card.get(key)]:
        schemes = _security_schemes(card, origin)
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
    if legacy := _legacy_auth(card, origin):
        return legacy
    kinds = declared_kinds(card, origin)
    if [] in (card.get("security"), card.get("securityRequirements")):
        return [*kinds, NONE]
    if kinds:
        origin.warn("has security schemes but no requirement; assuming that any one is needed")
    elif _security_schemes(card, origin):
        raise origin.error("has no scheme whose kind is stated", "securitySchemes")
    return kinds


def _security_schemes(card: dict[str, Any], origin: Origin) -> dict[str, Any]:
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
    if kind := _scheme_kind(schemes.get(name), origin):
        return kind
    if kind := _KINDS.get(_squeezed(name)):
        origin.warn(f"does not define the security scheme {quoted(name)}; assuming {kind}")
        return kind
    problem = f"needs the scheme {quoted(name)}, but securitySchemes does not say what kind it is"
    raise origin.error(problem, key)


def _legacy_auth(card: dict[str, Any], origin: Origin) -> list[str]:
    """`authentication`, which lists schemes in 0.1, and holds much else in cards made by hand."""
    key = next((key for key in _LEGACY_KEYS if key in card), "auth")
    stated = card.get(key)
    details = members(stated, origin)
    listed = first_of(details, "schemes", "methods", "types")
    required = truth(details.get("required") if isinstance(stated, dict) else stated)
    if listed is None and (_scheme_kind(details, origin) or not isinstance(stated, dict | bool)):
        listed = stated or None
    if isinstance(listed, dict) and not _scheme_kind(listed, origin):
        listed = [
            scheme if _scheme_kind(scheme, origin) else name for name, scheme in listed.items()
        ]
    kinds = [_scheme_kind(scheme, origin) for scheme in origin.entries(listed, key, MAX_SCHEMES)]
    known = [kind for kind in kinds if kind and not (required and kind == NONE)]
    if required is False:
        return [*known, NONE]
    says_something = required or any(details[name] for name in details.keys() - {"description"})
    if None in kinds or (says_something and not known):
        raise origin.error("does not say what kind of scheme it needs", key)
    return known


def _scheme_kind(scheme: object, origin: Origin) -> str | None:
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
